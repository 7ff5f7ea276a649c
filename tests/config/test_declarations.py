"""What a transport declares decides which configs are refused."""

import pytest

from bridge import transports
from bridge.transports import Capabilities, Driver, Queue

READ = '[queues.IN]\nurl = "other://"\n[rules.r]\nfrom = "IN"\ntask = "dump"\n'


class OtherQueue(Queue):
    pass


@pytest.fixture
def declare(monkeypatch):
    monkeypatch.setitem(transports.BUILT_IN, "other", f"{__name__}:OtherQueue")
    return lambda name, value: monkeypatch.setattr(OtherQueue, name, value)


@pytest.mark.parametrize("mode", ["exclusive", "failover", "keyed"])
@pytest.mark.parametrize(
    ("declared", "lacks"),
    [({}, "order and no exclusive reading"), ({"order": True}, "exclusive reading"), ({"exclusive": True}, "order")],
)
def test_an_ordered_rule_needs_order_and_exclusive_reading(declare, faults, loaded, mode, declared, lacks):
    declare("capabilities", Capabilities(groups=True, **declared))
    assert faults(f'{READ}mode = "{mode}"') == [
        f'rules.r.mode: "{mode}" promises order, and the transport of IN declares no {lacks}; use mode = "shared"'
    ]
    assert loaded(READ).rules
    declare("capabilities", Capabilities(groups=True, order=True, exclusive=True))
    assert loaded(f'{READ}mode = "{mode}"').rules


def test_dedupe_needs_a_destination_with_receipts(declare, faults, loaded):
    copy = '[queues.IN]\n[rules.r]\nfrom = "IN"\nto = { url = "other://", name = "Q" }\ndedupe = "id"'
    assert "rules.r.dedupe: has no effect" in faults(copy, thorough=True)[0]
    declare("has_receipts", True)
    assert loaded(copy, thorough=True).rules


def test_a_queue_whose_url_is_not_set_is_refused_for_nothing_else(faults):
    text = READ.replace("other://", "${UNSET}").replace('task = "dump"', 'to = { url = "${UNSET}", name = "Q" }')
    assert all("UNSET is not set" in fault for fault in faults(text + 'dedupe = "id"', thorough=True))
    assert all("UNSET is not set" in fault for fault in faults(text + 'mode = "keyed"', thorough=True))


def test_a_missing_driver_is_named_with_its_pip_command(declare, faults, loaded):
    declare("driver", Driver("no_such_driver", "bridge-other[client]"))
    assert faults(READ) == [
        "queues.IN.url: other:// needs the module no_such_driver, which is not installed; "
        "run: pip install 'bridge-other[client]'"
    ]
    declare("driver", Driver("json", "bridge-other[client]"))
    assert loaded(READ).rules
