"""A RabbitMQ queue or exchange as a destination: persistent, mandatory, with pipelined confirms."""

import re
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from pika import spec

from bridge.contracts import WINDOW, Delivery, Destination, Done, Limits, Outcome, Report
from bridge.errors import Down, Reject, Retry, Unavailable, Unconfirmed
from bridge.transports.rabbitmq import RabbitMQQueue, wire
from bridge.transports.rabbitmq.declared import queue_settings, warn_of_first_return
from bridge.transports.rabbitmq.link import Channel
from bridge.transports.rabbitmq.mapping import encode
from bridge.transports.rabbitmq.queues import ensure_exchange, ensure_queue

WRITE_BYTES = 256 * 1024  # pika copies the rest of a buffer after each partial write, so none may be huge

Sent = tuple[Delivery, bytes, bytes, bytes]  # with its routing key, properties and body

_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


def _too_large(queue: RabbitMQQueue, size: int, limit: int) -> Reject:
    return Reject(f"{queue.key}: the body has {size:,} bytes, but max_message_size is {limit:,}")


class Outlet(Channel):
    """A destination's channel. Its state belongs to the I/O thread.

    During an alarm the broker reads nothing, but what was sent still arrives afterwards. So the outlet outlives
    `close` until then: no new connection sends the same again, and `landed` tells what need not be sent at all.
    """

    def __init__(self, queue: RabbitMQQueue, report: Report) -> None:
        self._report = report
        self.landed: set[Delivery] = set()
        self.window = WINDOW
        self._pending: dict[int, Sent] = {}
        self._last_tag = self._last_returned = 0
        self._returned: dict[int, Outcome] = {}
        self._reported = 0  # tags up to this got their report when an alarm began
        self._progress = 0.0
        self._watching = self.lingering = False
        super().__init__(queue, "publisher")

    def start(self) -> None:
        self.check_alarm()
        self.reopen()
        ensure_exchange(self)
        if self.queue.is_direct:
            ensure_queue(self)
            if self.link.version < (4,):
                warn_of_first_return(self, queue_settings(self))
        self.ask("confirm_delivery", self._on_confirm)

    def check_alarm(self) -> None:
        if alarm := self.link.alarm:
            raise Down(self.line(alarm))
        if self._reported in self._pending:
            raise Down(self.line(f"waiting for {self.link.server} to confirm what was sent before its alarm"))

    def size_limit(self) -> int | None:
        """The broker's, if it has closed the channel over that."""
        stated = self.fault and _TOO_LARGE.search(str(self.fault))
        return int(stated[1]) if stated else None

    def send(self, batch: list[Sent], buffers: list[bytes]) -> None:
        def run() -> None:
            if self.fault or self.link.alarm or not (self.raw and self.raw.is_open):
                self._report([sent[0] for sent in batch], self._outage())
                return
            if not self._pending:
                self._progress = time.monotonic()
            self._pending.update(enumerate(batch, self._last_tag + 1))
            self._last_tag += len(batch)
            for buffer in buffers:
                self.link.connection.write(buffer)
            if not self._watching:
                self._watch()

        if not self.link.call(run):
            self._report([sent[0] for sent in batch], self._outage())

    def _outage(self) -> Down:
        return self.fault or Down(self.line(self.link.alarm or self.link.loss()))

    def close(self) -> None:
        self._report = lambda deliveries, outcome: None
        if (self.link.alarm and self._last_tag) or self._reported in self._pending:
            self.lingering = True
            if not self.link.call(self._end_lingering):
                self._end_lingering()
        else:
            self.link.call(self._pending.clear)
            super().close()

    def _end_lingering(self) -> None:
        if self.lingering and (self.fault or self.link.fault or not (self.link.alarm or self._pending)):
            self.lingering = False
            self.release()

    def _watch(self) -> None:
        if self.link.alarm:
            self._progress = time.monotonic()
        timeout = self.queue.confirm_timeout
        if self._pending and time.monotonic() - self._progress > timeout:
            self.fail(f"no confirmation from {self.link.server} in {timeout:g} s")
        self._watching = bool(self._pending)
        if self._watching:
            self.link.loop.call_later(1, self._watch)

    def _on_confirm(self, frame: Any) -> None:
        confirm, pending = frame.method, self._pending
        self._progress = time.monotonic()
        if confirm.multiple:
            tags = list(takewhile(confirm.delivery_tag.__ge__, pending))
        else:
            tags = [confirm.delivery_tag] if confirm.delivery_tag in pending else []
        outcome: Outcome = Done.DELIVERED
        if isinstance(confirm, spec.Basic.Ack):
            self.window = min(WINDOW, self.window + len(tags))
        else:
            self.window = 1  # behind an exchange, the queues that have room get a copy of each try
            target = f"queue {self.queue.name!r}" if self.queue.is_direct else "a queue that it is routed to"
            outcome = Unavailable(self.line(f"the broker refused the message: {target} is full or unavailable"))
        if self._returned or (tags and tags[0] <= self._reported):
            for tag in tags:
                delivery, own = pending.pop(tag)[0], self._returned.pop(tag, outcome)
                if tag > self._reported:
                    self._report([delivery], own)
                elif own is Done.DELIVERED:
                    self.landed.add(delivery)
        elif tags:
            self._report([pending.pop(tag)[0] for tag in tags], outcome)
        self._end_lingering()

    def on_content(self, arrived: list[wire.Content]) -> None:
        """Unroutable messages come back in order and ahead of their confirms, but without their tags."""
        for method, header, body in arrived:
            key, properties = wire.returned_key(method), header[wire.HEADER_START :]
            alike = []
            for tag in range(max(self._last_returned + 1, next(iter(self._pending), 0)), self._last_tag + 1):
                sent = self._pending.get(tag)
                if sent and sent[1] == key and sent[3] == body:
                    if sent[2] == properties:
                        alike, self._last_returned = [tag], tag
                        break
                    alike.append(tag)  # the broker has added a header: better to repeat some than to lose one
            self._returned.update(dict.fromkeys(alike, self._unroutable(key.decode(errors="replace"))))

    def _unroutable(self, key: str) -> Outcome:
        if self.queue.is_direct:  # no message is to blame, and opening again creates it
            return Down(self.line(f"queue {key!r} has been deleted"))
        exchange = f"exchange {self.queue.exchange!r}" if self.queue.exchange else "the default exchange"
        return Retry(self.line(f"unroutable: {exchange} has no queue for the routing key {key!r}"))

    def _unreported(self) -> list[Sent]:
        unreported = [sent for tag, sent in self._pending.items() if tag > self._reported]
        self._reported = self._last_tag
        return unreported

    def on_alarm(self) -> None:
        if self.link.alarm:
            outage = Down(self.line(self.link.alarm))
            self.interrupt(outage)
            if unreported := self._unreported():
                self._report([sent[0] for sent in unreported], outage)
        self._end_lingering()

    def on_fault(self) -> None:
        unreported = self._unreported()
        self._pending.clear()
        if limit := self.size_limit():
            for delivery, _, _, body in unreported:
                if len(body) > limit:
                    self._report([delivery], _too_large(self.queue, len(body), limit))
            unreported = [sent for sent in unreported if len(sent[3]) <= limit]
        if unreported:
            self._report([sent[0] for sent in unreported], Unconfirmed(str(self.fault)))
        self._end_lingering()


class RabbitMQDestination(Destination):
    def __init__(self, queue: RabbitMQQueue) -> None:
        self._queue = queue
        self._outlet: Outlet | None = None
        self._previous: Outlet | None = None
        self._landed: set[Delivery] = set()
        self._size_limit = queue.max_message_size
        self._render = queue.routing_key.render if queue.routing_key and queue.is_templated else None

    def open(self, report: Report) -> None:
        if previous := self._previous:
            if previous.lingering:
                previous.check_alarm()
            self._landed = previous.landed or self._landed
            self._size_limit = previous.size_limit() or self._size_limit
            self._previous = None
        self._report = report
        self._outlet = outlet = Outlet(self._queue, report)
        outlet.start()

    def check(self) -> None:
        if (outlet := self._outlet) and not outlet.size_limit():  # that was one message's fault, and is no outage
            outlet.check()
            outlet.check_alarm()

    @property
    def limits(self) -> Limits:  # type: ignore[override]
        outlet = self._outlet or self._previous
        return Limits(outlet.window if outlet else WINDOW)

    def write(self, deliveries: Sequence[Delivery]) -> None:
        try:
            if self._outlet and self._outlet.size_limit():
                self.close()
                self.open(self._report)
            self.check()
            if not self._outlet:
                raise Down(f"{self._queue.key}: not connected")
        except Down as outage:
            self._report(deliveries, outage)
            return
        if landed := self._landed or self._outlet.landed:
            if arrived := [delivery for delivery in deliveries if delivery in landed]:
                self._report(arrived, Done.DELIVERED)
            deliveries = [delivery for delivery in deliveries if delivery not in landed]
            landed.difference_update(arrived)
        self._publish(self._outlet, deliveries)

    def _publish(self, outlet: Outlet, deliveries: Sequence[Delivery]) -> None:
        queue, render = self._queue, self._render
        channel, room = outlet.raw.channel_number, outlet.link.connection.params.frame_max - 8
        exchange, key = queue.exchange.encode(), b"" if render else queue.route.encode()
        method = wire.publish_frame(channel, exchange, key)
        batch: list[Sent] = []
        frames: list[bytes] = []
        size = 0
        for delivery in deliveries:
            message = delivery.message
            body = message.body or b""
            try:
                if len(body) > self._size_limit:
                    raise _too_large(queue, len(body), self._size_limit)
                properties = encode(message)
                if len(properties) + wire.HEADER_START > room:
                    raise Reject(f"{queue.key}: the headers have {len(properties):,} bytes, but a frame holds {room:,}")
                if render:
                    key = self._routing_key(render(message))
                    method = wire.publish_frame(channel, exchange, key)
            except Reject as reason:
                self._report([delivery], reason)
                continue
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                self._report([delivery], Reject(f"{queue.key}: the message cannot be encoded: {error}"))
                continue
            frames.append(method)
            wire.add_content(frames, channel, properties, body, room)
            batch.append((delivery, key, properties, body))
            size += len(properties) + len(body)
            if size >= WRITE_BYTES:  # the broker can start on these while we encode the rest
                outlet.send(batch, _buffers(frames))
                batch, frames, size = [], [], 0
        if batch:
            outlet.send(batch, _buffers(frames))

    def _routing_key(self, text: str) -> bytes:
        key = wire.to_bytes(text)
        if len(key) > 255:
            raise Reject(f"{self._queue.key}: routing_key comes to {len(key):,} bytes, but RabbitMQ allows 255")
        return key

    def close(self) -> None:
        if self._outlet:
            self._previous, self._outlet = self._outlet, None
            self._previous.close()


def _buffers(frames: list[bytes]) -> list[bytes]:
    joined, step = b"".join(frames), 2 * WRITE_BYTES
    return [joined[start : start + step] for start in range(0, len(joined), step)]
