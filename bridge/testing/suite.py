"""What every transport must do. A case is skipped unless the transport declares or has what the case is about."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest

from bridge.common.supervisor import in_background
from bridge.contracts import Delivery, Done, Drainable, Measuring, Releasing, Renewing
from bridge.errors import Down, OutageError, Unavailable
from bridge.testing.harness import Harness, ServerControl
from bridge.testing.helpers import eventually, exact
from bridge.testing.runners import TURN, SourceRunner, WriterRunner
from bridge.testing.samples import numbered, numbers_of, varied
from bridge.transports.queue import Queue

LAST = 999_999  # the number of a message that a case sends to learn that nothing is left in front of it


class TransportSuite:
    """Subclass it under a name that starts with Test, and give it the fixture `queue` and, if you can, `server`."""

    @pytest.fixture
    def queue(self) -> Queue:
        """The settings of an empty queue that no other test uses."""
        raise NotImplementedError("a subclass of TransportSuite needs a `queue` fixture")

    @pytest.fixture
    def server(self) -> ServerControl:
        return ServerControl()

    @pytest.fixture
    def harness(self, queue: Queue, server: ServerControl) -> Harness:
        """Override it for other timeouts, or for a transport that needs more of its context."""
        return Harness(queue, server)

    @pytest.fixture
    def restarted(self, harness: Harness) -> list[Harness]:
        """Override it to let several kinds of queue on one server share a slow restart."""
        return [harness]

    def test_every_field_and_typed_parameter_comes_back(self, harness: Harness) -> None:
        harness.write(sent := varied())
        with harness.reader() as reader:
            reader.ack(taken := reader.take(len(sent)))
        assert [delivery.error for delivery in taken] == [None] * len(sent)
        received = sorted((delivery.message for delivery in taken), key=lambda message: message.parameters["n"])
        for message, copy in zip(sent, received, strict=True):
            if message.origin is None:  # it enters the bridge here, so the server may fill in its own defaults
                assert copy.origin and copy.origin.queue == harness.queue.label
                copy = copy.replace(origin=None, id=None, timestamp=None, priority=None)
            assert exact(copy) == exact(message)

    def test_other_producers_groups_are_shown(self, harness: Harness) -> None:
        harness.require_capability("groups")
        harness.send([message.replace(group="customer 7") for message in numbered([0])])
        with harness.reader() as reader:
            assert reader.take(1)[0].message.group == "customer 7"

    def test_a_long_run_arrives_once_and_in_the_declared_order(self, harness: Harness) -> None:
        harness.write(numbered(range(1500)))
        seen: list[Delivery] = []
        with harness.reader() as reader:
            while len(seen) < 1500:
                batch = reader.take(1) + reader.read(100, 2**20)
                reader.ack(batch)
                seen += batch
        assert_numbers(harness, seen, range(1500))

    def test_a_read_keeps_to_its_count_and_size(self, harness: Harness) -> None:
        harness.send(numbered(range(30), size=1000))
        with harness.reader() as reader:
            for count, size, most in 2 * [(1, 10**6, 1), (4, 10**6, 4), (100, 2500, 3), (100, 1, 1)]:
                batch = reader.next_batch(count, size)
                assert 1 <= len(batch) <= most, f"read({count}, {size}) gave {len(batch)} messages of 1000 bytes"
                assert all(delivery.size >= 1000 for delivery in batch)
                reader.ack(batch)

    def test_a_read_does_not_wait_for_messages(self, harness: Harness) -> None:
        with harness.reader() as reader:
            assert reader.read() == []  # the first may have to subscribe
            started = time.monotonic()
            assert not any(reader.read() for _ in range(20))
            assert time.monotonic() - started < harness.quiet

    def test_an_arrival_wakes_the_worker(self, harness: Harness) -> None:
        harness.require_capability("wake")
        with harness.reader() as reader:
            for number in range(3):  # connecting can cause a `wake` too, which would hide a fault the first time
                reader.woken.clear()
                assert reader.read() == []
                harness.send(numbered([number]))
                assert reader.woken.wait(harness.timeout), "`wake` was not called"
                reader.ack(reader.take(1))

    def test_what_is_not_acknowledged_comes_again(self, harness: Harness) -> None:
        harness.send(numbered(range(6)))
        with harness.reader() as reader:
            reader.ack(by_number(reader.take(6))[:2])
        assert_left(harness, reader, [2, 3, 4, 5])

    def test_later_acknowledgements_never_cover_an_unsettled_message(self, harness: Harness) -> None:
        harness.send(numbered(range(6)))
        with harness.reader() as reader:
            first = by_number(reader.take(6))
            for group in [5], [1], [4, 2], [0]:
                reader.ack([first[number] for number in group])
        assert_left(harness, reader, [3, 4, 5] if harness.queue.capabilities.cumulative_ack else [3])

    def test_identity_lasts_through_redelivery_and_is_never_reused(self, harness: Harness) -> None:
        """All the messages have the same content, so only the identity can tell them apart."""
        harness.require_capability("identity")
        harness.send(numbered([0] * 6))
        with harness.reader() as reader:
            first = reader.take(6)
            reader.ack(first[:2])
        with harness.reader() as reader:
            again = reader.take(4)
            arrange = list if harness.queue.capabilities.order else sorted
            assert arrange(delivery.key for delivery in again) == arrange(delivery.key for delivery in first[2:])
            reader.ack(again)
            harness.send(numbered([0]))
            assert len({delivery.identity for delivery in first + reader.take(1)} - {None}) == 7

    def test_drained_only_when_nothing_is_left(self, harness: Harness) -> None:
        harness.require_protocol(Drainable)
        with harness.reader() as reader:
            source = reader.source
            assert isinstance(source, Drainable)
            eventually(source.drained, harness.timeout)
            harness.send(numbered(range(2)))
            for _ in range(2):
                assert not source.drained()
                reader.ack(reader.take(1))
            eventually(source.drained, harness.timeout)

    def test_the_backlog_is_told_and_looking_consumes_nothing(self, harness: Harness) -> None:
        harness.require_capability("backlog")
        harness.send(numbered(range(3)))
        context = harness.new_context()
        eventually(lambda: harness.queue.probe(context) == 3, harness.timeout, "a backlog of 3 from `probe`")
        with harness.reader() as reader:
            reader.ack(reader.take(3))
            if isinstance(source := reader.source, Measuring):
                eventually(lambda: source.backlog() == 0, harness.timeout, "a backlog of 0 from the source")

    def test_released_messages_go_to_any_reader_at_no_cost(self, harness: Harness) -> None:
        harness.require_protocol(Releasing)
        harness.send(numbered(range(4)))
        with harness.reader() as reader:
            first = by_number(reader.take(4))
            reader.release(first[2:])
            with harness.reader() as other:
                assert_numbers(harness, again := other.take(2), [2, 3])
                other.release(again)
                assert_numbers(harness, last := other.take(2), [2, 3])
                other.ack(last)
            reader.ack(first[:2])
        assert {(each.message.attempt, each.crashes, each.at_risk) for each in again + last} == {(1, 0, False)}
        assert_left(harness, reader, [])

    def test_a_renewed_message_goes_to_no_other_reader(self, harness: Harness) -> None:
        """It takes five times `renew_every`, so give the queue a short deadline."""
        harness.require_protocol(Renewing)
        harness.send(numbered([0]))
        with harness.reader() as reader:
            assert isinstance(reader.source, Renewing)
            taken, end = reader.take(1), time.monotonic() + 5 * reader.source.renew_every
            with harness.reader() as other:
                while time.monotonic() < end:
                    reader.idle()
                    assert other.read() == [], "the deadline passed although it was renewed"
                    time.sleep(TURN)
            reader.ack(taken)
        assert_left(harness, reader, [])

    def test_an_exclusive_reader_never_passes_an_unsettled_message(self, harness: Harness) -> None:
        """The second reader must wait for the first, or else take over from the oldest unacknowledged message."""
        harness.require_capability("exclusive")
        harness.send(numbered(range(3)))
        with ExitStack() as stack:
            first = stack.enter_context(harness.reader(exclusive=True))
            stack.callback((second := harness.reader(exclusive=True)).close)
            first.take(2)
            harness.send(numbered(range(3, 6)))
            taken: list[Delivery] = []
            end = time.monotonic() + harness.quiet
            while time.monotonic() < end:
                if first.is_open:
                    first.attempt(first.idle)
                read_on(second, taken)
                time.sleep(TURN)
            assert numbers_of(taken) == list(range(len(taken))), "it passed messages that the first reader holds"
            if taken:
                wanted = "Down from `check` or `renew` of the reader that was replaced"
                eventually(partial(is_cut_off, first), harness.timeout, wanted)
            first.close()
            eventually(lambda: read_on(second, taken) and len(taken) >= 6, harness.timeout, lambda: numbers_of(taken))
            assert_numbers(harness, taken, range(6))

    def test_both_ends_open_again_after_close(self, harness: Harness) -> None:
        writer, reader = harness.writer(), harness.reader()
        for number in range(2):
            with writer:
                assert writer.write(numbered([number])) == [Done.DELIVERED]
            with reader:
                reader.ack(taken := reader.take(1))
            assert numbers_of(taken) == [number]

    def test_a_restart_of_the_server_loses_nothing(self, restarted: list[Harness]) -> None:
        with ExitStack() as stack:
            checks = [prepare_for_restart(harness, stack) for harness in restarted]
            restarted[0].server.restart()
            for check in checks:
                check()

    def test_close_returns_in_time_while_the_server_is_blocked(self, harness: Harness) -> None:
        """The source has unsettled messages, and the destination has unconfirmed ones."""
        blocked = harness.server.blocked()
        with harness.writer() as writer, harness.reader() as reader:
            assert set(writer.write(numbered(range(3)))) == {Done.DELIVERED}
            reader.take(3)
            with blocked:

                def write_and_close() -> None:
                    writer.start(numbered(range(3, 6)))
                    writer.close()

                closing = {in_background(reader.close): "source", in_background(write_and_close): "destination"}
                late = sorted(closing[future] for future in wait(closing, harness.close_within).not_done)
            wait(closing, harness.timeout)
        assert not late, f"not closed within {harness.close_within:g} s"
        assert [future.exception(0) for future in closing] == [None, None]

    def test_an_unreachable_server_is_an_outage_that_names_its_key(self, harness: Harness) -> None:
        away = replace(harness, queue=harness.server.unreachable(harness.queue))

        def read() -> None:
            with away.reader() as reader:
                reader.read()

        calls: dict[str, Future[object]] = {
            "source": in_background(read),
            "destination": in_background(partial(away.write, numbered([0]))),
            "probe": in_background(partial(away.queue.probe, away.new_context())),
        }
        wait(calls.values(), harness.timeout)
        for name, call in calls.items():
            assert call.done(), f"the {name} raised nothing within {harness.timeout:g} s"
            error = call.exception()
            assert isinstance(error, Down | Unavailable), f"the {name} must raise Down, not {error!r}"
            assert away.queue.key in str(error)


def by_number(deliveries: Iterable[Delivery]) -> list[Delivery]:
    return sorted(deliveries, key=lambda delivery: numbers_of([delivery]))


def assert_numbers(harness: Harness, deliveries: Sequence[Delivery], expected: Iterable[int]) -> None:
    """The order counts only if the transport declares it."""
    assert numbers_of(deliveries if harness.queue.capabilities.order else by_number(deliveries)) == list(expected)


def assert_left(harness: Harness, reader: SourceRunner, expected: list[int]) -> None:
    """Opens the closed reader again, and checks that the queue has these messages and no others."""
    harness.send(numbered([LAST]))
    with reader:
        left = reader.take(len(expected) + 1)
        assert_numbers(harness, left, [*expected, LAST])
        reader.ack(left)
        if isinstance(reader.source, Drainable):
            eventually(reader.source.drained, harness.timeout)


def read_on(reader: SourceRunner, taken: list[Delivery]) -> bool:
    """Adds what one read gives to `taken`, or empties it if the source had to be closed. False in an outage."""
    has_read = reader.attempt(lambda: taken.extend(reader.read()))
    if not reader.is_open:
        taken.clear()
    return has_read


def is_cut_off(reader: SourceRunner) -> bool:
    if reader.is_open:
        reader.attempt(reader.idle)
    return not reader.is_open


def is_delivered(writer: WriterRunner, number: int) -> bool:
    """Tries once to write that message. After an outage the destination is closed, and the next try opens it."""
    try:
        if not writer.is_open:
            writer.open()
        writer.writer.check()
        (outcome,) = writer.write(numbered([number]))
    except (Down, Unavailable) as error:
        outcome = error
    if outcome is not Done.DELIVERED:
        assert isinstance(outcome, OutageError), "a restart must not count against a message"
        writer.close()
    return outcome is Done.DELIVERED


def prepare_for_restart(harness: Harness, stack: ExitStack) -> Callable[[], None]:
    """Leaves both ends open, with two messages acknowledged and four unsettled. Returns the check for afterwards."""
    writer, reader = stack.enter_context(harness.writer()), harness.reader()
    assert set(writer.write(numbered(range(6)))) == {Done.DELIVERED}
    with reader:  # only `close` promises that acknowledgements have reached the server
        reader.ack(by_number(reader.take(6))[:2])
    before = by_number(stack.enter_context(reader).take(4))

    def check() -> None:
        taken = list(before)  # a source that never raises Down keeps its deliveries

        def has_all() -> bool:
            return read_on(reader, taken) and set(numbers_of(taken)) >= {2, 3, 4, 5, 6}

        eventually(partial(is_delivered, writer, 6), 2 * harness.timeout, "a delivery after the restart")
        eventually(has_all, 2 * harness.timeout, lambda: f"2 to 6 among {numbers_of(taken)}")
        assert set(numbers_of(taken)) == {2, 3, 4, 5, 6}, "acknowledged messages came again"
        if harness.queue.capabilities.identity:
            assert {each.key for each in taken if numbers_of([each]) != [6]} == {each.key for each in before}

    return check
