"""A RabbitMQ queue or exchange as a destination. Messages are persistent and mandatory, and confirms are pipelined."""

from collections.abc import Sequence
from contextlib import suppress

from bridge.contracts import WINDOW, Delivery, Destination, Done, Limits, Outcome, Report
from bridge.errors import Down, Reject, Retry, Unavailable
from bridge.transports.context import TransportContext
from bridge.transports.rabbitmq import declared, frames, mapping, queues
from bridge.transports.rabbitmq.properties import HEADER_START, to_bytes
from bridge.transports.rabbitmq.publisher import Published, PublisherChannel, too_large
from bridge.transports.rabbitmq.settings import RabbitMQSettings

BATCH_BYTES = 256 * 1024  # the broker can start on one batch while the next is encoded


class RabbitMQDestination(Destination):
    def __init__(self, queue: RabbitMQSettings, context: TransportContext) -> None:
        self._queue, self._context = queue, context
        self._channel: PublisherChannel | None = None
        self._closed: PublisherChannel | None = None  # the last one, which may linger through an alarm
        self._arrived: set[Delivery] = set()  # these were reported as Down in an alarm, and confirmed after it
        self._size_limit = queue.max_message_size
        self.limits = Limits(batch_bytes=BATCH_BYTES, confirm_timeout=queue.confirm_timeout)

    def open(self, report: Report) -> None:
        def follow_and_report(deliveries: Sequence[Delivery], outcome: Outcome) -> None:
            self._adjust_window(len(deliveries), outcome)
            report(deliveries, outcome)

        if self._closed and self._closed.is_lingering:
            self._closed.check_alarm()
        self._report = report
        self._channel = channel = PublisherChannel(self._queue, self._context, follow_and_report, self._arrived)
        self.limits = self.limits._replace(window=WINDOW)
        channel.check_alarm()
        channel.open()
        queues.ensure_exchange(channel)
        if self._queue.is_direct:
            queues.ensure_queue(channel)
            if channel.connection.version < (4,):
                declared.warn_of_first_return(channel, declared.queue_settings(channel))
        channel.request("confirm_delivery", channel.on_confirm)

    def check(self) -> None:
        if not self._channel:
            raise Down(f"{self._queue.key}: not connected")
        if not self._channel.size_limit:  # a channel that was closed over one message's size is no outage
            self._channel.check()
            self._channel.check_alarm()

    def write(self, batch: Sequence[Delivery]) -> None:
        if self._channel and self._channel.size_limit:
            self.close()
            self.open(self._report)
        self.check()
        if self._arrived and (arrived := self._arrived.intersection(batch)):
            self._arrived -= arrived
            self._report([delivery for delivery in batch if delivery in arrived], Done.DELIVERED)
            batch = [delivery for delivery in batch if delivery not in arrived]
        self._publish(batch)

    def overdue(self) -> bool:
        """Fails the channel, so that the outcome names the server."""
        if channel := self._channel:
            with suppress(Down):
                channel.wait(lambda reply: channel.time_out())
        return False

    def close(self) -> None:
        if channel := self._channel:
            self._closed, self._channel = channel, None
            self._size_limit = channel.size_limit or self._size_limit
            channel.close()

    def _adjust_window(self, count: int, outcome: Outcome) -> None:
        if isinstance(outcome, Unavailable):  # a queue is full, and the others behind its exchange get each try's copy
            self.limits = self.limits._replace(window=1)
        elif self.limits.window < WINDOW and isinstance(outcome, Done | Retry):
            self.limits = self.limits._replace(window=min(WINDOW, self.limits.window + count))

    def _publish(self, batch: Sequence[Delivery]) -> None:
        assert self._channel
        queue, raw = self._queue, self._channel.raw
        number, room = raw.channel_number, raw.connection.params.frame_max - frames.FRAME_OVERHEAD
        template = queue.routing_key if queue.is_templated else None
        exchange, key = queue.exchange.encode(), b"" if template else queue.route.encode()
        method = frames.publish_frame(number, exchange, key)
        published: list[Published] = []
        pieces: list[bytes] = []
        for delivery in batch:
            message = delivery.message
            body = message.body or b""
            try:
                if len(body) > self._size_limit:
                    raise too_large(queue, len(body), self._size_limit)
                properties = mapping.encode(message)
                if len(properties) + HEADER_START > room:
                    raise Reject(f"{queue.key}: the headers have {len(properties):,} bytes, but a frame holds {room:,}")
                if template:
                    if len(key := to_bytes(template.render(message))) > 255:
                        raise Reject(f"{queue.key}: routing_key comes to {len(key):,} bytes, but RabbitMQ allows 255")
                    method = frames.publish_frame(number, exchange, key)
            except Reject as reason:
                self._report([delivery], reason)
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                self._report([delivery], Reject(f"{queue.key}: the message cannot be encoded: {error}"))
            else:
                pieces.append(method)
                frames.add_content(pieces, number, properties, body, room)
                published.append((delivery, key, properties, body))
        if published:
            self._channel.send(published, b"".join(pieces))
