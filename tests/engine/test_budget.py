"""Many rules divide the instance's memory."""

import pytest

from bridge import Message
from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery, Fetch
from bridge.engine import budget
from bridge.engine.budget import Allowance, MemoryBudget
from bridge.engine.window import Batch, Window


def fill(own, window, size):
    """Reads as a worker would, from a source that never runs dry."""
    while (room := min(own.of(WINDOW), WINDOW_BYTES // size) - len(window)) > 0:
        window.add(Batch(Fetch(), [Delivery(Message(), size=size)] * room))
        own.note_read(WINDOW)


@pytest.mark.parametrize("size", [100, 10_000, 100_000])
def test_300_busy_rules_hold_no_more_than_a_few(size, monkeypatch):
    monkeypatch.setattr(budget, "IDLE_AFTER", 0)
    shared, windows = MemoryBudget(), [Window() for _ in range(300)]
    allowances = [Allowance(shared, window, 300, 1) for window in windows]
    for own, window in zip(allowances, windows, strict=True):
        fill(own, window, size)
    assert sum(map(len, windows)) <= 10 * WINDOW and sum(window.size for window in windows) <= 6 * WINDOW_BYTES
    assert [own.of(WINDOW) == WINDOW for own in allowances[:3]] == [True, True, False]

    allowances[0].note_empty()  # it has run out of work, so another may have its place
    allowances[2].note_read(WINDOW)
    assert [own.of(WINDOW) == WINDOW for own in allowances[:3]] == [False, True, True]
