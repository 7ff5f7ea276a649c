"""The messages that the transport suite sends."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

from bridge.contracts import Delivery
from bridge.message import Failure, Message, Origin


def numbered(numbers: Iterable[int], size: int = 0) -> list[Message]:
    """Messages whose bodies are these numbers, padded with spaces to `size` bytes."""
    return [Message((b"%d" % number).ljust(size)) for number in numbers]


def numbers_of(deliveries: Iterable[Delivery]) -> list[int]:
    return [int(delivery.message.body or b"") for delivery in deliveries]


def varied() -> list[Message]:
    """Between them, these set every field that travels and have a parameter of every type. `n` numbers them."""
    moment = datetime(2024, 2, 29, 12, 30, 15, 123456, timezone(timedelta(hours=2)))
    typed: dict[str, object] = {"text": "é日本", "empty": "", "digits": "1", "lines": "a:b\r\nc\\", "long": "é" * 9000}
    typed |= {"int": -1, "huge": 2**70, "float": 1.0, "nan": float("nan"), "decimal": Decimal("1.10")}
    typed |= {"true": True, "null": None, "bytes": b"\0\xff", "not_utf8": "\udcff", "time": moment}
    typed |= {"list": [1, "two", [b"3"]], "table": {"a": {"b": None}}, "like_a_tag": {"$bytes": "text"}}
    every_field = Message(
        b"\x1f\x8b",
        id="m-1",
        correlation_id="c-1",
        reply_to="answers",
        type="order.created",
        content_type="application/xml",
        content_encoding="gzip",
        priority=7,
        timestamp=moment,
        expires_at=datetime.now(UTC) + timedelta(days=1),
        group="customer 7",
        group_seq=3,
        extras={"amqp.app_id": "shop", "other.flag": True},
        hops=2,
        failure=Failure("rule", "it failed", 3, moment),
    )
    copies = [
        every_field,
        Message(b"typed", typed),
        Message(b"awkward names", dict.fromkeys(("", "a b", "a:b", "😀", "content-length", "bridge_meta"), "x")),
        Message("é text".encode(), is_text=True),
        Message(bytes(range(256)) * 400),
        Message(b""),
        Message(None),
    ]
    origin = Origin("FIRST", "id there", "address there")
    messages = [*(message.replace(origin=origin) for message in copies), Message(b"posted", typed)]
    return [message.replace(parameters=message.parameters | {"n": n}) for n, message in enumerate(messages)]
