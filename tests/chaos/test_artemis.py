"""What the campaign found of Artemis 2.40: it can mislay a message when a STOMP connection drops."""

from contextlib import ExitStack

from bridge.transports.context import TransportContext
from tests.clients import ArtemisClient
from tests.support import eventually, make_queue, reading


def test_an_ordered_source_waits_until_nobody_else_has_a_message(artemis, name):
    ArtemisClient(artemis.url).send(name, [b"1"])
    queue = make_queue(artemis.url, name)
    ordered = queue.source(TransportContext(exclusive=True))
    with ExitStack() as stack:
        with reading(queue.source(TransportContext())) as take_elsewhere:
            take_elsewhere(1)
            stack.enter_context(reading(ordered))
            ArtemisClient(artemis.url).send(name, [b"%d" % number for number in range(2, 20)])
            eventually(lambda: ordered._subscriber._lock.is_ours)
            assert not ordered.read(1, 1) and not ordered._subscriber.current()
        assert eventually(lambda: ordered.read(1, 1))[0].message.body == b"1"


def test_a_mislaid_message_is_shown_as_held(artemis, name, monkeypatch):
    """The broker's race cannot be ordered up, so this only takes away what it says of the consumers."""
    ArtemisClient(artemis.url).send(name, [b"1"])
    queue = make_queue(artemis.url, name)
    source = queue.source(TransportContext())
    with reading(queue.source(TransportContext())) as take_elsewhere:
        take_elsewhere(1)
        with reading(source):
            assert [source.backlog(), source.backlog(), source.held()] == [1, 1, []]
            monkeypatch.setattr("bridge.transports.activemq.artemis._IN_HAND", ())
            eventually(source.drained)
            (line,) = source.held()
    assert "once the broker is restarted" in line
