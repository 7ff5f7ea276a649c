import threading

import pytest

from bridge import Message, Reject, Retry, Unavailable
from bridge.contracts import NOT_STARTED, Destination, Done, Limits
from bridge.errors import Down
from bridge.steps import Stepped
from bridge.transports.kit.writer import Writer
from tests.steps.building import steps
from tests.support import eventually, hand_over
from tests.tasks.driving import Driver


class Inner(Destination):
    def __init__(self):
        self.got, self.calls, self.threads, self.limits = [], [], set(), Limits(100)

    def open(self, report):
        self.report = report

    def write(self, deliveries):
        self.got += [delivery.message for delivery in deliveries]
        self.threads.add(threading.current_thread())
        self.report(deliveries, Done.DELIVERED)

    def close(self):
        self.calls.append("close")

    def recall(self):
        self.calls.append("recall")

    def check(self):
        raise Down("lost")


@pytest.fixture
def inner():
    return Inner()


@pytest.fixture
def gate(service):
    """The service answers with the status in the path, and holds /slow/ requests until this is set."""
    gate = threading.Event()

    def answer(request):
        if request.path.startswith("/slow"):
            gate.wait(30)
        request.reply(int(request.path[-3:]), b"1")

    service.answer = answer
    return gate


def looking_up(service, inner, consumers, ordered=False):
    return Stepped(
        steps({"lookup": service.url + "/{body}", "into": "parameters.found"}), Writer(inner), consumers, ordered
    )


def test_edits_run_on_the_calling_thread_and_start_from_the_original(inner):
    stepped = Stepped(steps({"drop_unless": "keep"}, {"map": "[body]"}), Writer(inner), 4, False)
    keep = Message("1", {"keep": True})
    with Driver(stepped) as driver:
        delivery, *_ = driver.submit(keep, Message("2"), Message("{", {"keep": True}))
        key, outcomes = delivery.key, driver.outcomes(3)
        stepped.write([delivery])
    assert (outcomes["1"], outcomes["2"], type(outcomes["{"])) == (Done.DELIVERED, Done.DROPPED, Reject)
    assert [message.body for message in inner.got] == [b"[1]", b"[1]"]
    assert delivery.taken is keep and keep.body == b"1" and delivery.key == key
    assert inner.threads == {threading.current_thread()}


def test_order_with_one_consumer_through_several_stages(service, inner, tmp_path):
    (tmp_path / "steps.py").write_text("def same(message):\n    return message")
    service.answer = lambda request: request.reply(404 if request.path == "/7" else 200, b"1")
    tables = [{"python": "steps:same"}, {"drop_unless": "id <> 9"}, {"lookup": service.url + "/{id}"}]
    stepped = Stepped(steps(*tables, {"python": "steps:same"}, folder=tmp_path), Writer(inner), 1, False)
    outcomes = hand_over(stepped, [Message(id=str(n)) for n in range(200)])
    assert (type(outcomes[7]), outcomes[9]) == (Retry, Done.DROPPED)
    assert [int(message.id) for message in inner.got] == [n for n in range(200) if n not in (7, 9)]


@pytest.mark.parametrize("ordered", [False, True])
def test_only_ordered_messages_wait_for_a_slow_one(service, gate, inner, ordered):
    with Driver(looking_up(service, inner, 2, ordered)) as driver:
        driver.submit(Message('"slow200"'), Message("200"), Message("404"))
        assert type(driver.outcomes(1 if ordered else 2)["404"]) is Retry
        gate.set()
        driver.outcomes(2 if ordered else 1)
    assert [message.text() for message in inner.got] == ['"slow200"', "200"][:: 1 if ordered else -1]


def test_an_outage_in_a_step_stops_those_behind(service, gate, inner):
    with Driver(looking_up(service, inner, 1)) as driver:
        driver.submit(Message("503"), Message("200"))
        assert type(driver.outcomes(1)["503"]) is Unavailable
        driver.destination.recall()
        assert driver.outcomes(1) == {"200": NOT_STARTED}
        driver.submit(Message("201"))
        assert driver.outcomes(1) == {"201": Done.DELIVERED}
    assert service.paths == ["/503", "/201"]


@pytest.mark.parametrize("slow", ['"slow200"', '"slow503"'])
def test_a_recall_gives_back_what_is_still_in_a_step(service, gate, inner, slow):
    with Driver(looking_up(service, inner, 1)) as driver:
        driver.submit(Message(slow), Message("200"))
        eventually(lambda: service.seen)
        driver.destination.recall()
        assert list(driver.outcomes(2).items()) == [(slow, NOT_STARTED), ("200", NOT_STARTED)]
        gate.set()
        eventually(lambda: driver.submit(Message("201")) and driver.outcomes(1) == {"201": Done.DELIVERED})
    assert [message.text() for message in inner.got] == ["201"]
    assert inner.calls == ["recall", "close"]


def test_the_inner_destination_is_heard(service, inner):
    stepped = looking_up(service, inner, 2)
    assert 2 < stepped.limits.window < 10 and stepped.limits.stall_timeout > inner.limits.stall_timeout
    inner.limits = Limits(1)
    assert stepped.limits.window == 1 + 2  # and one for each consumer of the step
    with pytest.raises(Down, match="lost"):
        stepped.check()


def test_a_step_that_cannot_open_closes_the_rest(inner, tmp_path):
    with pytest.raises(Down, match=r"^rules\.r\.steps\[0\]\.python: "):
        Stepped(steps({"python": "missing:step"}, folder=tmp_path), Writer(inner), 1, True).open(print, print)
    assert inner.calls == ["close"]
