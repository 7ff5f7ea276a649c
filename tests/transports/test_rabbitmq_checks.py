"""What `check` finds out about RabbitMQ queues, and what keeps a running rule in step with its broker."""

import pika
import pytest

from bridge.contracts import Done
from bridge.errors import BridgeError
from bridge.message import Message
from tests.support import eventually, hand_over, make_queue, reading
from tests.transports import test_rabbitmq
from tests.transports.test_rabbitmq import ORDERED, SHARED, fill, outage

pytestmark = test_rabbitmq.pytestmark
plain, make = test_rabbitmq.plain, test_rabbitmq.make


def exists(plain, kind, name):
    try:
        return bool(getattr(plain.connection.channel(), f"{kind}_declare")(name, passive=True))
    except pika.exceptions.ChannelClosedByBroker:
        return False


def test_each_missing_right_is_named(rabbitmq, make, plain, name):
    """The login has each right on the names that hold its word."""
    rabbitmq.ctl(
        "eval",
        f'rabbit_auth_backend_internal:add_user(<<"{name}">>, <<"pass-{name}">>, <<"tests">>), '
        f'rabbit_auth_backend_internal:set_permissions(<<"{name}">>, <<"/">>, '
        '<<"configure">>, <<"write">>, <<"read">>, <<"tests">>).',
    )
    url = rabbitmq.url.replace(f"{rabbitmq.user}:{rabbitmq.password}", f"{name}:pass-{name}")
    for suffix in "-read", "-write", "-read-write":
        fill(make(suffix), 1)
        plain.exchange_declare(name + suffix, "topic", durable=True)

    def refused(right, subject, check, *arguments):
        with pytest.raises(BridgeError, match=rf"^queues\.Q: .*{right} access to .*{subject}' .*refused") as caught:
            check(*arguments)
        assert f"pass-{name}" not in str(caught.value)

    refused("read", "-write", make("-write", url).check_source, SHARED)
    refused("read", "-configure", make("-configure", url).check_source, SHARED)
    refused("configure", "-new-read", make("-new-read", url).check_source, SHARED)
    refused("configure", "bridge-lock", make("-read", url).check_source, ORDERED)
    refused("write", "-read", make("-read", url, exchange=name + "-read").check_source, SHARED)
    refused("read", "-write", make("-read-write", url, exchange=name + "-write").check_source, SHARED)
    refused("write", "amq.default", make("-write", url).check_destination, SHARED)
    refused("write", "-read", make("", url, exchange=name + "-read").check_destination, SHARED)
    refused(
        "configure",
        "-new",
        make("", url, exchange=name + "-write-new", exchange_type="topic").check_destination,
        SHARED,
    )
    assert make("", url, exchange=name + "-write").check_destination(SHARED) == []
    assert "does not show this login" in make("-read-write", url, exchange=name + "-read").check_source(SHARED)[0]
    assert [message.body for message in make("-read", url).peek(SHARED)] == [b"0"]


def test_a_check_creates_consumes_binds_and_leaves_nothing(make, plain, name):
    new = make("new", exchange=name + "new", exchange_type="topic", queue_type="quorum")
    assert new.check_source(ORDERED) == new.check_destination(SHARED) == make("new").check_destination(SHARED) == []
    assert not any(exists(plain, kind, name + "new") for kind in ("queue", "exchange"))
    assert not exists(plain, "queue", name + "new.bridge-lock")
    with pytest.raises(BridgeError, match="x-message-ttl"):
        make("new", arguments={"x-message-ttl": "1h"}).check_destination(SHARED)

    with reading((bound := make(exchange=name, exchange_type="direct", queue_type="quorum")).source(ORDERED)) as take:
        fill(bound, 1)
        take(1)
        assert bound.check_source(ORDERED) == bound.check_destination(SHARED) == make().check_destination(SHARED) == []
    assert make(exchange=name, binding_keys=["other"]).check_source(SHARED) == []
    assert hand_over(make(exchange=name, routing_key="other").destination(SHARED), [Message()]) != [Done.DELIVERED]
    fill(bound, 1)
    eventually(lambda: bound.probe(SHARED) == 2)
    assert plain.basic_get(name)[1].headers["x-delivery-count"] == 1  # from the reader above, and not from a check


@pytest.mark.parametrize(
    ("declared", "warnings"),
    [
        ({"arguments": {"x-max-length": 5, "x-message-ttl": 60000}}, ["drops its oldest", "x-message-ttl = 60000"]),
        ({"arguments": {"x-max-length-bytes": 500, "x-overflow": "reject-publish"}}, []),
        ({"arguments": {"x-max-length": 5, "x-dead-letter-exchange": ""}}, ["dead-letters its oldest"]),
        ({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": 3}}, ["x-delivery-limit = 3"]),
        (
            {"durable": False, "auto_delete": True, "arguments": {"x-expires": 600000}},
            ["transient", "auto-d", "unused"],
        ),
    ],
)
def test_what_the_broker_will_discard_is_said(make, plain, name, declared, warnings):
    plain.queue_declare(name, **{"durable": True} | declared)
    for found in make().check_source(SHARED), make().check_destination(SHARED):
        assert len(found) == len(warnings) and all(map(str.__contains__, found, warnings)), found
    assert make().probe(SHARED) == 0 and exists(plain, "queue", name)


def test_check_connect_names_an_alternate_exchange_and_refuses_a_stream(site, rabbitmq, plain, name):
    plain.exchange_declare(name, "direct", arguments={"alternate-exchange": "elsewhere"})
    plain.queue_declare(name, durable=True, arguments={"x-queue-type": "stream"})
    site.configure(
        f"""
        queues.IN = {{ url = "{rabbitmq.url}", name = "{name}" }}
        queues.OUT = {{ url = "{rabbitmq.url}", exchange = "{name}" }}
        rules.copy = {{ from = "IN", to = "OUT" }}
        """
    )
    done = site.cli("check", "--connect", status=1)
    assert "is a stream" in done.stdout + done.stderr and "alternate exchange 'elsewhere'" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"arguments": {"message-ttl": 1000}}, "must start with x-"),
        ({"arguments": {"x-queue-type": "stream"}}, "a stream cannot be a source"),
        ({"arguments": {"x-delivery-limit": 0}}, "at its first return"),
        ({"queue_type": "quorum", "arguments": {"x-overflow": "reject-publish-dlx"}}, "drops its oldest"),
    ],
)
def test_a_setting_that_can_only_be_a_mistake_is_refused(keys, fault):
    (found,) = make_queue("amqp://127.0.0.1", "orders", **keys).faults("source")
    assert fault in found


def test_a_source_binds_again_to_an_exchange_that_was_made_anew(make, plain, name, monkeypatch):
    monkeypatch.setattr("bridge.transports.rabbitmq.source.BIND_EVERY", 0.2)  # only to shorten the wait
    bound = make(exchange=name, exchange_type="fanout")
    with reading(source := bound.source(SHARED)) as take:
        assert source.read(1, 1) == []
        plain.exchange_delete(name)
        plain.exchange_declare(name, "fanout", durable=True)
        eventually(
            lambda: source.backlog() == 0 and hand_over(bound.destination(SHARED), [Message()]) == [Done.DELIVERED]
        )
        assert len(take(1)) == 1


def test_an_idempotency_key_holds_for_a_queue_however_its_server_is_spelt(site, rabbitmq, make, name):
    def post(url, suffix):
        site.configure(f'queues.IN = {{ url = "{url}", name = "{name}{suffix}" }}')
        with site.api() as bridge:
            bridge.post("IN", Message(b"order"), idempotency_key="7")

    post(rabbitmq.url, "a")
    post(rabbitmq.url.replace("127.0.0.1", "localhost").removesuffix("/%2F"), "a")
    post(rabbitmq.url, "b")
    assert (make("a").probe(SHARED), make("b").probe(SHARED)) == (1, 1)


def test_an_error_on_the_connection_thread_is_an_outage_that_a_new_connection_ends(make):
    with reading(source := make().source(SHARED)):
        source._channel.connection.call(lambda: 1 / 0)
        assert "ZeroDivisionError" in outage(source)
    fill(make(), 1)
    with reading(source) as take:
        assert len(take(1)) == 1
