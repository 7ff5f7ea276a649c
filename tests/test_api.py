"""What the Python API says to a caller's mistakes."""

from datetime import UTC, datetime
from enum import StrEnum

import pytest
from pydantic import TypeAdapter, ValidationError

from bridge import Bridge, BridgeError, Message, Origin, Unavailable
from bridge.errors import Down, Unconfirmed
from bridge.tasks import child
from bridge.web.errors import http_error_for

MISTAKES = {
    "open one with Bridge.from_file": lambda bridge: Bridge("bridge.toml"),
    "path must be text or a Path": lambda bridge: Bridge.from_file(7),
    "queue must be text": lambda bridge: bridge.post(Message(), "A"),
    "expected a Message, not bytes": lambda bridge: bridge.post("A", b"x"),
    "idempotency_key must be text": lambda bridge: bridge.post("A", Message(), idempotency_key=7),
    "messages must be an iterable": lambda bridge: bridge.post_many("A", Message()),
    "priority must be int, not bool": lambda bridge: bridge.post("A", Message(priority=True)),
    "parameters must be dict": lambda bridge: bridge.post("A", Message(parameters=None)),
    "expires_at needs a time zone": lambda bridge: bridge.post("A", Message(expires_at=datetime(2030, 1, 1))),
    "origin.id .* must be str": lambda bridge: bridge.post("A", Message(origin=Origin("A", 7))),
    "limit must be a whole number": lambda bridge: bridge.peek("A", limit="10"),
    "id must be text": lambda bridge: bridge.delete("A", ["row-1"]),
    "rule must be text": lambda bridge: bridge.pause(None),
    "since must be a datetime": lambda bridge: bridge.dead(since=3600),
    "ids must be text, or a list": lambda bridge: bridge.replay(ids=None),
    "unknown argument 'id'; choose by ids": lambda bridge: bridge.replay(id="row-1"),
    "rate must be so many a second": lambda bridge: bridge.replay(rate=-1),
    "rate must be .*, not nan": lambda bridge: bridge.replay(rate=float("nan")),
    "limit must be .*, not True": lambda bridge: bridge.dead(limit=True),
    r"queues must be .*, not \[b'A'\]": lambda bridge: bridge.retries(queues=[b"A"]),
    "rule must be text, not 7": lambda bridge: bridge.status("a", "b", 7),
    "edit must be a function": lambda bridge: bridge.replay(edit="x"),
    'to must be "earliest"': lambda bridge: bridge.seek("r", 0),
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_wrong_argument_is_named(site, line):
    site.configure("[queues.A]")
    with site.api() as bridge, pytest.raises(BridgeError, match=line):
        MISTAKES[line](bridge)


def test_the_checks_pass_every_collection_and_leave_other_errors_as_they_are(site):
    def messages():
        yield Message()
        TypeAdapter(int).validate_python("the caller's own fault")

    site.configure("[queues.A]")
    with site.api() as bridge:
        for queues in ("A", ("A",), {"A"}, {"A": 1}, {"A": 1}.keys()):
            assert bridge.dead(queues=queues, search=None, since=datetime.now(UTC)) == []
        bridge.post(StrEnum("Queue", {"A": "A"}).A, Message(), idempotency_key="\udcff")
        with pytest.raises(ValidationError, match="the caller's own fault"):
            bridge.post_many("A", messages())
        with pytest.raises(TypeError, match=r"missing .*'message'"):
            bridge.post("A")


def test_a_field_of_a_subclass_is_refused_by_name_and_an_enum_is_its_value(site):
    class Timestamp(datetime):
        pass

    site.configure("[queues.A]")
    with Bridge.from_file(site.path) as bridge:
        with pytest.raises(BridgeError, match="timestamp must be a plain datetime, not Timestamp"):
            bridge.post("A", Message(timestamp=Timestamp(2030, 1, 1, tzinfo=UTC)))
        bridge.post("A", Message(type=StrEnum("Kind", ["order"]).order))
        assert [message.type for message in bridge.peek("A")] == ["order"]


def test_a_config_opens_without_the_variable_of_a_store_that_is_not_used(site):
    site.configure('[store]\nurl = "${NO_SUCH_VARIABLE}"\n[queues.IN]')
    with site.api() as bridge, pytest.raises(BridgeError, match="NO_SUCH_VARIABLE"):
        bridge.status()


def test_a_store_that_cannot_be_reached_is_unavailable(site):
    site.configure('[store]\nurl = "sqlite:///missing/bridge.db"\n[queues.A]')
    with site.api() as bridge, pytest.raises(Unavailable, match=r"^store"):
        bridge.post("A", Message())


@pytest.mark.parametrize("kind", [Unavailable, Down, Unconfirmed])
def test_every_kind_of_outage_is_one_for_the_web_and_for_a_task(kind):
    assert (http_error_for(kind("away")).status, child._failure(kind("away"))[0]) == (503, "unavailable")
