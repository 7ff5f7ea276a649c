"""Many rules divide the instance's memory."""

import pytest

from bridge import Message
from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery
from bridge.engine import budget as share
from bridge.engine.window import Window


def fill(own, window, size):
    """Takes as a worker would, from a source that never runs dry."""
    while (room := min(own.of(WINDOW), WINDOW_BYTES // size) - len(window)) > 0:
        deliveries = [Delivery(Message(), size=size)] * room
        window.enter(deliveries)
        window.waiting.extend(deliveries)
        own.took(WINDOW)


@pytest.mark.parametrize("size", [100, 10_000, 100_000])
def test_300_busy_rules_hold_no_more_than_a_few(size, monkeypatch):
    monkeypatch.setattr(share, "_holders", [])
    monkeypatch.setattr(share, "IDLE_AFTER", 0)
    windows = [Window() for _ in range(300)]
    shares = [share.MemoryBudget(window, 300, 1) for window in windows]
    for own, window in zip(shares, windows, strict=True):
        fill(own, window, size)
    assert sum(map(len, windows)) <= 10 * WINDOW and sum(window.size for window in windows) <= 6 * WINDOW_BYTES
    assert [own.of(WINDOW) == WINDOW for own in shares[:3]] == [True, True, False]

    windows[0].clear()  # it has run out of work, so another may have its place
    shares[2].took(WINDOW)
    assert [own.of(WINDOW) == WINDOW for own in shares[:3]] == [False, True, True]
