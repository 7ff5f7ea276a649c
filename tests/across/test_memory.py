"""The in-memory transport passes the suite, and no broken version of it does."""

import re
import time
from dataclasses import replace
from pathlib import Path
from threading import Event
from uuid import uuid4

import pytest

import bridge
from bridge import ConfigError, Message
from bridge.common.clock import Clock
from bridge.config import load
from bridge.contracts import Done
from bridge.errors import Down, Reject, Unconfirmed
from bridge.testing import Harness, ServerControl, TransportSuite, eventually
from bridge.transports.memory import MemoryBroker, MemoryDestination, MemoryQueue, MemorySource
from tests.engine.rig import Service, rig


class MemoryServer(ServerControl):
    def __init__(self, broker):
        self.restart, self.blocked = broker.restart, broker.blocked

    def unreachable(self, queue):
        (stopped := MemoryBroker()).stop()
        return queue.model_copy(update={"broker": stopped})


class TestMemory(TransportSuite):
    @pytest.fixture
    def queue(self):
        return MemoryQueue.on(MemoryBroker(), deadline="1500ms")

    @pytest.fixture
    def server(self, queue):
        return MemoryServer(queue.broker)


def on_memory(**keys):
    queue = MemoryQueue.on(broker := MemoryBroker(keys.pop("clock", Clock())), **keys)
    return Harness(queue, MemoryServer(broker))


def test_no_config_can_choose_it(tmp_path):
    (tmp_path / "bridge.toml").write_text('[queues.Q]\nurl = "memory://"')
    with pytest.raises(ConfigError, match="unknown scheme 'memory'"):
        load(tmp_path / "bridge.toml")


def test_the_product_imports_nothing_that_is_for_tests():
    package = Path(bridge.__file__).parent
    for_tests = re.compile(r"^\s*(from|import) .*\b(pytest|testing|memory)\b", re.M)
    importers = {
        path.relative_to(package).parts[0] for path in package.rglob("*.py") if for_tests.search(path.read_text())
    }
    assert importers == {"testing"}


def test_a_message_that_is_not_renewed_goes_to_another_reader():
    clock = Clock()
    clock.monotonic = lambda: now
    harness, now = on_memory(clock=clock, deadline="30s"), 0
    harness.send([Message(b"slow")])
    with harness.reader() as first, harness.reader() as second:
        late = first.take(1)
        now = 29
        assert not second.read()
        now = 30
        taken = second.take(1)
        first.ack(late)
        assert [message.body for message in harness.queue.peek(None)] == [b"slow"]
        second.ack(taken)
    assert harness.queue.probe(None) == 0


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_blocked_broker_confirms_nothing_until_it_goes_on(is_restarted):
    harness = on_memory()
    with harness.writer() as writer:
        with harness.server.blocked():
            started = writer.start([Message(b"waits")])
            assert harness.queue.probe(None) == 0
            if is_restarted:
                harness.server.restart()
        (outcome,) = writer.wait_for(started)
    assert isinstance(outcome, Unconfirmed) if is_restarted else outcome is Done.DELIVERED
    assert harness.queue.probe(None) == (not is_restarted)


def test_the_worker_renews_a_slow_message_so_that_it_is_delivered_once(site):
    """The destination takes twice the deadline, and all that time another reader is ready to take the message."""
    harness, service, in_work = on_memory(deadline="1500ms"), Service(), []
    service.write = in_work.extend
    harness.send([Message(b"slow")])
    with rig(site, broker=harness.source(), service=service) as running, harness.reader() as rival:
        running.until(lambda: in_work)
        end = time.monotonic() + 2 * harness.queue.deadline

        def has_waited():
            assert not rival.read()
            return time.monotonic() > end

        running.until(has_waited)
        service.report(in_work, Done.DELIVERED)
        running.until(lambda: harness.queue.probe(None) == 0)
    assert [delivery.message.body for delivery in in_work] == [b"slow"]


# Each of the following breaks the transport in one way, by wrapping one method. `real` is that method.
FAULTS = []


def breaks(case, owner, method):
    """`case` is a part of the name of the case that must notice."""

    def note(wrapper):
        FAULTS.append(pytest.param(case, owner, method, wrapper, id=wrapper.__name__))

    return note


@breaks("every_field", MemoryQueue, "message_of")
def loses_a_field(real, queue, entry):
    return real(queue, entry).replace(group_seq=None)


@breaks("every_field", MemoryQueue, "message_of")
def turns_true_into_one(real, queue, entry):
    message = real(queue, entry)
    return message.replace(parameters={name: 1 if v is True else v for name, v in message.parameters.items()})


@breaks("every_field", MemoryQueue, "message_of")
def turns_a_tombstone_into_an_empty_body(real, queue, entry):
    message = real(queue, entry)
    return message.replace(body=message.body or b"")


@breaks("every_field", MemoryQueue, "message_of")
def gives_no_origin(real, queue, entry):
    message = real(queue, entry)
    return message if entry.form["origin"] else message.replace(origin=None)


@breaks("groups_are_shown", MemoryQueue, "message_of")
def hides_groups(real, queue, entry):
    return real(queue, entry).replace(group=None)


@breaks("long_run", MemoryDestination, "write")
def writes_out_of_order(real, destination, batch):
    real(destination, batch[::-1])


@breaks("long_run", MemoryDestination, "write")
def confirms_what_it_has_lost(real, destination, batch):
    real(destination, batch[:1000])
    destination.report(batch[1000:], Done.DELIVERED)


@breaks("long_run", MemoryDestination, "write")
def leaves_a_message_unanswered(real, destination, batch):
    real(destination, batch[:-1])


@breaks("count_and_size", MemorySource, "read")
def reads_one_too_many(real, source, count, size):
    return real(source, count + 1, size)


@breaks("count_and_size", MemorySource, "read")
def ignores_the_size(real, source, count, size):
    return real(source, count, 2**30)


@breaks("count_and_size", MemorySource, "read")
def never_gives_a_message_over_the_size(real, source, count, size):
    return real(source, count, size - 1000)


@breaks("does_not_wait", MemorySource, "read")
def waits_for_messages(real, source, count, size):
    return real(source, count, size) or Event().wait(0.01) or []


@breaks("wakes_the_worker", MemorySource, "open")
def wakes_only_when_it_opens(real, source, wake):
    real(source, lambda: None)
    wake()


@breaks("not_acknowledged", MemorySource, "read")
def acknowledges_on_reading(real, source, count, size):
    source.ack(deliveries := real(source, count, size))
    return deliveries


@breaks("not_acknowledged", MemorySource, "ack")
def loses_acknowledgements(real, source, deliveries):
    pass


@breaks("later_acknowledgements", MemorySource, "ack")
def acknowledges_all_that_came_before(real, source, deliveries):
    entries = source.broker.queues[source.queue.name]
    while deliveries[-1].handle in entries:
        del entries[next(iter(entries))]


@breaks("identity", MemorySource, "read")
def changes_the_identity_on_redelivery(real, source, count, size):
    return [with_identity(delivery, uuid4().hex) for delivery in real(source, count, size)]


@breaks("identity", MemoryDestination, "write")
def reuses_identities_once_the_queue_is_empty(real, destination, batch):
    real(destination, batch)
    for place, entry in enumerate(destination.broker.queues[destination.queue.name]):
        entry.identity = str(place)


def with_identity(delivery, identity):
    delivery.identity = identity
    return delivery


@breaks("drained", MemorySource, "drained")
def is_always_drained(real, source):
    return True


@breaks("backlog", MemoryQueue, "probe")
def consumes_when_it_counts(real, queue, context):
    count = real(queue, context)
    queue.broker.queues.clear()
    return count


@breaks("released", MemorySource, "release")
def keeps_what_it_releases(real, source, deliveries):
    pass


@breaks("released", MemorySource, "release")
def spends_an_attempt_on_release(real, source, deliveries):
    real(source, deliveries)
    for delivery in deliveries:
        delivery.handle.form["attempt"] += 1


@breaks("renewed", MemorySource, "renew")
def renews_nothing(real, source, deliveries):
    pass


@breaks("exclusive", MemorySource, "read")
def ignores_exclusive(real, source, count, size):
    source.exclusive = False
    return real(source, count, size)


@breaks("exclusive", MemorySource, "open")
def takes_over_and_leaves_the_old_reader_running(real, source, wake):
    real(source, wake)
    for entry in source.broker.queues[source.queue.name]:
        entry.holder = None


@breaks("open_again", MemorySource, "close")
def cannot_read_after_close(real, source):
    real(source)
    source.read = lambda count, size: []


@breaks("open_again", MemoryDestination, "open")
def keeps_its_first_report(real, destination, report):
    real(destination, getattr(destination, "report", report))


@breaks("restart", MemoryBroker, "stop")
def is_not_durable(real, broker):
    real(broker)
    broker.queues.clear()


@breaks("restart", MemorySource, "read")
def hides_a_broken_connection(real, source, count, size):
    return real(source, count, size) if source in source.broker.readers else []


@breaks("restart", MemoryDestination, "check")
def blames_the_message_for_a_restart(real, destination):
    if destination not in destination.broker.writers:
        destination.write = lambda batch: destination.report(batch, Reject("not connected"))


@breaks("restart", MemoryBroker, "stop")
def changes_identities_in_a_restart(real, broker):
    real(broker)
    for entry in broker.queues["Q"]:
        entry.identity += " restarted"


@breaks("close_returns", MemorySource, "close")
def source_waits_for_the_server_to_close(real, source):
    eventually(lambda: not source.broker.is_blocked)
    real(source)


@breaks("close_returns", MemoryDestination, "close")
def destination_waits_for_its_confirms_to_close(real, destination):
    eventually(lambda: not destination.broker.writers[destination])
    real(destination)


@breaks("close_returns", MemorySource, "close")
def close_raises(real, source):
    if source.broker.is_blocked:
        raise Down("no answer")
    real(source)


@breaks("unreachable", MemorySource, "open")
def lets_the_drivers_error_through(real, source, wake):
    raise ConnectionRefusedError


@breaks("unreachable", MemoryDestination, "open")
def does_not_name_its_key(real, destination, report):
    destination.report = report
    raise Down("refused")


CASES = [name for name in vars(TransportSuite) if name.startswith("test_")]


@pytest.mark.parametrize(("words", "owner", "method", "wrapper"), FAULTS)
def test_a_broken_transport_fails_its_case(monkeypatch, words, owner, method, wrapper):
    """With short waits, since a broken transport lets them all run out."""
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: wrapper(real, *arguments))
    (case,) = [name for name in CASES if words in name]
    harness = on_memory(deadline="150ms" if words == "renewed" else "1m")
    harness = replace(harness, timeout=0.25, quiet=0.1, close_within=0.25)
    with pytest.raises(AssertionError):
        getattr(TransportSuite(), case)([harness] if words == "restart" else harness)


def test_every_case_catches_some_fault():
    assert [name for name in CASES if not any(fault.values[0] in name for fault in FAULTS)] == []
