"""Replaces pika's inner loops for the frames of messages. All use of pika's private parts is in this file.

pika makes a dozen objects for each message, and rejects one with deeply nested headers unseen, which deletes it.
Every frame that is not part of a message is still left to pika.
"""

import struct
from collections.abc import Callable
from typing import Any

from pika import SelectConnection, exceptions, spec
from pika.channel import Channel

from bridge.transports.rabbitmq.properties import HEADER_START, short_string

Content = tuple[bytes, bytes, bytes]  # the payloads of the method frame and the header frame, and the body

WRITE_BYTES = 512 * 1024  # pika copies the rest of a buffer after each partial write, so no buffer may be huge
FRAME_OVERHEAD = 8

_METHOD, _HEADER, _BODY = 1, 2, 3  # the kinds of frame
_DELIVER = 60  # the last byte of the id of the method Basic.Deliver
_WITH_CONTENT = {kind.INDEX.to_bytes(4) for kind in (spec.Basic.Deliver, spec.Basic.Return, spec.Basic.GetOk)}
_frame = struct.Struct(">BHI")  # kind, channel and size
_header_frame = struct.Struct(">BHIHxxQ").pack
_read_u64 = struct.Struct(">Q").unpack_from


class BatchingConnection(SelectConnection):
    """Hands whole messages, undecoded and in batches, to `receivers[channel number]`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.receivers: dict[int, Callable[[list[Content]], None]] = {}
        self._rest = b""
        self._partial: dict[int, list[bytes]] = {}  # by channel: the frames so far of an incomplete message
        self._missing: dict[int, int] = {}  # by channel: how many bytes that message's body lacks
        super().__init__(*args, **options)

    def write(self, frames: bytes) -> None:
        for start in range(0, len(frames), WRITE_BYTES):
            self._adapter_emit_data(frames[start : start + WRITE_BYTES])

    def abort(self) -> None:
        if not self.is_closed:
            self._terminate_stream(exceptions.ConnectionClosedByClient(200, "closed"))

    def _proto_connection_made(self, transport: Any) -> None:
        # Each system call gives up the GIL, and getting it back from a busy worker takes milliseconds.
        transport._MAX_RECV_BYTES = transport._MAX_CONSUME_BYTES = 2**20
        super()._proto_connection_made(transport)

    def _on_data_available(self, data_in: bytes) -> None:
        if not self._opened:
            super()._on_data_available(data_in)
            self._rest = bytes(self._frame_buffer) if self._opened else b""
            del self._frame_buffer[: len(self._rest)]
            return
        self.bytes_received += len(data_in)  # pika's heartbeat check reads this
        buffer = self._rest + data_in
        at, end = 0, len(buffer)
        unpack, partial, missing = _frame.unpack_from, self._partial, self._missing
        arrived: list[Content] = []
        arrived_on = 0
        while at + FRAME_OVERHEAD <= end:
            kind, channel, size = unpack(buffer, at)
            stop = at + 7 + size
            if stop >= end:
                break
            if buffer[stop] != 0xCE:
                raise exceptions.InvalidFrameError("a frame lacks its end marker")
            payload = buffer[at + 7 : stop]
            start, at = at, stop + 1
            if kind == _BODY:
                left = missing[channel] - size
            elif kind == _HEADER:
                left = _read_u64(payload, 4)[0]
            elif kind == _METHOD and payload[:4] in _WITH_CONTENT:
                partial[channel] = [payload]
                continue
            else:
                arrived = self._hand_over(arrived_on, arrived)  # first, since a Return must precede its Ack
                super()._on_data_available(buffer[start:at])
                continue
            parts = partial[channel]
            parts.append(payload)
            if left > 0:
                missing[channel] = left
                continue
            if channel != arrived_on:
                arrived, arrived_on = self._hand_over(arrived_on, arrived), channel
            arrived.append((parts[0], parts[1], payload if len(parts) == 3 else b"".join(parts[2:])))
            parts.clear()
        self._rest = buffer[at:]
        self._hand_over(arrived_on, arrived)

    def _hand_over(self, channel: int, arrived: list[Content]) -> list[Content]:
        if arrived and (receiver := self.receivers.get(channel)):
            receiver(arrived)
        return []


def close(channel: Channel) -> None:
    """pika would first cancel the consumers, which makes a quorum queue requeue later messages before earlier ones."""
    channel._consumers.clear()
    channel.close()


def get(channel: Channel, queue: str) -> None:
    """Sends Basic.Get without pika's bookkeeping, which would wait for content that it never sees."""
    channel._send_method(spec.Basic.Get(queue=queue))


def publish_frame(channel: int, exchange: bytes, routing_key: bytes) -> bytes:
    """The frame of a mandatory Basic.Publish."""
    method = b"\0\x3c\0\x28\0\0" + short_string(exchange) + short_string(routing_key) + b"\1"
    return _frame.pack(_METHOD, channel, len(method)) + method + b"\xce"


def add_content(frames: list[bytes], channel: int, properties: bytes, body: bytes, frame_room: int) -> None:
    """Appends the header frame and the body frames of one message."""
    size = len(body)
    frames += (_header_frame(_HEADER, channel, HEADER_START + len(properties), 60, size), properties, b"\xce")
    if size > frame_room:
        for start in range(0, size, frame_room):
            part = body[start : start + frame_room]
            frames += (_frame.pack(_BODY, channel, len(part)), part, b"\xce")
    elif size:
        frames += (_frame.pack(_BODY, channel, size), body, b"\xce")


def read_delivery(method: bytes) -> tuple[int, int, bytes]:
    """From Basic.Deliver or Basic.GetOk: the tag, the redelivered flag, and the rest for `read_route`."""
    at = 5 + method[4] if method[3] == _DELIVER else 4
    return _read_u64(method, at)[0], method[at + 8], method[at + 9 :]


def redelivered(arrived: list[Content]) -> list[Content]:
    """Those of a consumer's deliveries that the broker has delivered before."""
    return [content for content in arrived if (method := content[0])[3] == _DELIVER and method[13 + method[4]]]


def read_route(route: bytes) -> tuple[bytes, bytes]:
    """The exchange and the routing key."""
    at = 1 + route[0]
    return route[1:at], route[at + 1 : at + 1 + route[at]]


def returned_key(method: bytes) -> bytes:
    """The routing key in a Basic.Return."""
    return read_route(method[7 + method[6] :])[1]
