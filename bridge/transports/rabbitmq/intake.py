"""A source's channel: receives messages, sends acknowledgements, and sizes the prefetch."""

import os
import tempfile
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from bridge.contracts import WINDOW, WINDOW_BYTES
from bridge.errors import Down
from bridge.transports.kit.acks import CumulativeAcks
from bridge.transports.rabbitmq import RabbitMQQueue, wire
from bridge.transports.rabbitmq.link import Channel
from bridge.transports.rabbitmq.mapping import earlier_deliveries
from bridge.transports.rabbitmq.queues import ignore

INBOX_BYTES = 2 * WINDOW_BYTES  # beyond this, what the broker has already sent waits in a temporary file
GROWTH = 16
ACK_DELAY = 0.05
BURST = 16
COMMIT_TIME = 0.25
GATHER_STEP = 1024

Waiting = tuple[bytes, Any, Any]  # a wire.Content, or its method and two places in the temporary file


class Intake(Channel):
    """The broker limits a prefetch by count only, and fixes it when a consumer starts. So the first consumer gets one
    message, and as sizes and the rule's pace become known, consumers with a fitting prefetch take over from each other.

    One takes over only while the other is full, since a quorum queue requeues what is on its way to a cancelled
    consumer, out of order and at the price of a delivery.
    """

    def __init__(self, queue: RabbitMQQueue, wake: Callable[[], None]) -> None:
        self._wake = wake
        # The worker writes these.
        self.wanted = WINDOW
        self.hungry = False  # it has just taken all there was
        # On RabbitMQ 3, a classic queue with a single active consumer sends nothing to one that it has just promoted.
        self.cancels_first = False
        self.is_counted = False  # the queue may be one that counts deliveries
        self.gathering = False  # it wants all the returned messages, however many there are
        self._bytes_out = 0
        # The I/O thread writes these.
        self.inbox: deque[Waiting] = deque()
        self.returned: deque[tuple[int, Waiting]] = deque()  # from a quorum queue, with their earlier deliveries
        self.prefetch = 0
        self._bytes_in = 0
        self._file: IO[bytes] | None = None
        self._recent_count = self._recent_bytes = 0.0
        self._last_tag = 0
        self._unacked: CumulativeAcks[int] = CumulativeAcks()
        self._acks: list[int] = []
        self._ack_times: deque[float] = deque(maxlen=BURST)
        self._consumer = ""
        self._consumers = 0
        self._consumer_after = 0  # tags above this are the current consumer's
        self._consumer_has = 0
        self._switching = self._delaying = self._holding = False
        super().__init__(queue, "consumer")

    def subscribe(self) -> None:
        def start(reply: Callable[[Any], None]) -> None:
            cause = f"queue {self.queue.name!r} is deleted or down, or a message has passed the consumer timeout"
            self.raw.add_on_cancel_callback(lambda _: self.fail(f"the broker cancelled the consumer: {cause}"))
            self._consume(1, reply)

        self.check()
        self.wait(start)

    def fetch_one(self) -> None:
        """Brings the queue's first message, if there is one, into the inbox without a consumer."""

        def start(reply: Callable[[Any], None]) -> None:
            wire.get(self.raw, self.queue.name)
            self.raw.basic_qos(callback=reply)  # a channel answers in order, so this reply follows the message

        self.check()
        self.wait(start)

    def ready(self) -> int:
        """How many messages wait at the broker, not counting those that consumers hold."""
        return int(self.ask("queue_declare", self.queue.name, passive=True).message_count)

    def has_all(self) -> bool:
        # Messages that have just left the queue for us can arrive after the first answer, but not after the second.
        return not (self.ready() or self.ready())

    def take(self, count: int, size: int) -> list[wire.Content]:
        taken = self._take(self.inbox.popleft, min(count, len(self.inbox)), size)
        self.hungry = not self.inbox
        return taken

    def take_returned(self, count: int, size: int) -> list[wire.Content]:
        return self._take(lambda: self.returned.popleft()[1], min(count, len(self.returned)), size)

    def _take(self, pop: Callable[[], Waiting], count: int, size: int) -> list[wire.Content]:
        taken, total = [], 0
        for _ in range(count):
            content = pop()
            if type(content[2]) is not bytes:
                assert self._file
                content = (content[0], *(os.pread(self._file.fileno(), *place) for place in content[1:]))  # type: ignore[assignment]
            taken.append(content)
            total += len(content[1]) + len(content[2])
            if total >= size:
                break
        self._bytes_out += total
        return taken

    def end_gathering(self) -> None:
        """Puts the returned messages back in the order in which they were published.

        A quorum queue puts a returned message behind those that were returned before it, and counts one more delivery.
        With one reader at a time, an older message has therefore been delivered more often than any that got ahead.
        """

        def end(reply: Callable[[Any], None]) -> None:
            self.returned = deque(sorted(self.returned, key=lambda entry: -entry[0]))
            self.gathering = False
            reply(None)

        self.wait(end)

    def unsubscribe(self, deadline: float) -> None:
        """Cancels the consumer once nothing is on its way to it. Acknowledgements, which draw more, wait until then."""

        def cancel(reply: Callable[[Any], None]) -> None:
            consumer, self._consumer, self._holding = self._consumer, "", False
            self.raw.basic_cancel(consumer, reply)
            self._send_acks()

        if self._consumer:
            self._holding = True
            while not self.has_all() and self._consumer_has < self.prefetch and time.monotonic() < deadline:
                time.sleep(ACK_DELAY)
            self.wait(cancel)

    def steer(self) -> None:
        if self._fitting() != self.prefetch:
            self.link.call(self._steer)

    def ack(self, tags: list[int]) -> None:
        def add() -> None:
            self._acks += tags
            self._steer()

        self.link.call(add)

    def close(self) -> None:
        with suppress(Down):
            self.wait(self._finish_acks, 1)
        super().close()
        if self._file and not self.link.call(self._file.close):
            self._file.close()

    def _finish_acks(self, reply: Callable[[Any], None]) -> None:
        """A channel saves up acknowledgements while a quorum queue has 32 to commit, and drops them when it closes.

        AMQP has no way to ask, so after a burst the queue gets a moment.
        """
        self._switching, self._holding = True, False
        self._send_acks()
        if len(self._ack_times) == BURST and time.monotonic() - self._ack_times[0] < COMMIT_TIME and not self.fault:
            self.raw.basic_qos(callback=lambda _: self.link.loop.call_later(COMMIT_TIME, lambda: reply(None)))
        else:
            reply(None)

    def on_fault(self) -> None:
        self._wake()

    def on_content(self, arrived: list[wire.Content]) -> None:
        count = len(arrived)
        size = sum([len(header) + len(body) for _, header, body in arrived])
        self._unacked.add(range(self._last_tag + 1, self._last_tag + 1 + count))  # a channel numbers its deliveries
        self._last_tag += count
        self._consumer_has += count
        weight = 1 / (1 + count / WINDOW + size / WINDOW_BYTES)
        self._recent_count = self._recent_count * weight + count
        self._recent_bytes = self._recent_bytes * weight + size
        waiting = self._bytes_in - self._bytes_out
        self._bytes_in += size
        try:
            if self._file and not waiting and self._file.seek(0, os.SEEK_END):
                self._file.truncate(0)
            counts = {method: earlier_deliveries(head) for method, head, _ in wire.redelivered(arrived)}
            kept: list[Waiting] = arrived
            if waiting > INBOX_BYTES:
                kept = [(method, self._spill(head), self._spill(body)) for method, head, body in arrived]
            if counts and self.is_counted:
                self.returned.extend([(earlier, item) for item in kept if (earlier := counts.get(item[0], 0)) > 0])
                kept = [item for item in kept if counts.get(item[0], 0) <= 0]
            self.inbox.extend(kept)
        except OSError as error:
            self.fail(f"cannot keep prefetched messages in {tempfile.gettempdir()}: {error.strerror}")
        self._steer()
        self._wake()

    def _spill(self, data: bytes) -> tuple[int, int]:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        self._file.flush()
        return len(data), start

    def _fitting(self) -> int:
        """The prefetch to have now; it differs from the present one only if that is worth a new consumer."""
        if not (self._recent_bytes and self._consumer):
            return self.prefetch
        need = min(self.wanted, max(2, int(WINDOW_BYTES * self._recent_count / self._recent_bytes)))
        if self.prefetch > need * 3 // 2:
            return need
        if self.prefetch < need and self.hungry:
            return min(self.prefetch * GROWTH, need * 5 // 4)
        return self.prefetch

    def _steer(self) -> None:
        if self._switching or self._holding or self.fault or not (self.raw and self.raw.is_open):
            return
        if self.gathering:
            if self._consumer_has >= self.prefetch and not self.inbox:
                self._switch(min(self.prefetch * 4, GATHER_STEP))
            return
        prefetch = self._fitting()
        if prefetch == self.prefetch:
            self._send_acks()
        elif self._consumer_has >= self.prefetch:
            self._switch(prefetch)
        elif self._acks and not self._delaying:  # lets the consumer fill up
            self._delaying = True
            self.link.loop.call_later(ACK_DELAY, self._end_delay)

    def _end_delay(self) -> None:
        self._delaying = False
        if not self._switching:
            self._send_acks()

    def _switch(self, prefetch: int) -> None:
        def done(_: object) -> None:
            self._switching = False
            self._steer()

        earlier, self._switching = self._consumer, True
        if self.cancels_first:
            self.raw.basic_cancel(earlier, ignore)
            self._consume(prefetch, done)
        else:
            self._consume(prefetch, ignore)  # first, or an auto-delete queue would go
            self.raw.basic_cancel(earlier, done)

    def _consume(self, prefetch: int, reply: Callable[[Any], None]) -> None:
        self.prefetch, self._consumer_after, self._consumer_has = prefetch, self._last_tag, 0
        self.raw.basic_qos(prefetch_count=prefetch)
        # The default priority, spelt out because a stream refuses it: there we would skip what came while we were away.
        arguments = {"x-priority": 0}
        self._consumers += 1
        # RabbitMQ 3 returns a channel's messages consumer by consumer, in the order of their tags as text.
        tag = f"{self._consumers:08x}"
        self._consumer = self.raw.basic_consume(self.queue.name, ignore, False, False, tag, arguments, reply)

    def _send_acks(self) -> None:
        """One acknowledgement for the settled run, and one each beyond it, so that a slow message stalls no others."""
        if self._holding:
            return
        tags, self._acks = self._acks, []
        if not (tags and self.raw and self.raw.is_open):
            return
        tags.sort()
        reach = self._unacked.settle(tags) or 0
        run = bisect(tags, reach)
        if run:
            self.raw.basic_ack(tags[run - 1], multiple=True)  # not `reach`, which may be acknowledged already
        for tag in tags[run:]:
            self.raw.basic_ack(tag)
        self._ack_times += [time.monotonic()] * (len(tags) - run + bool(run))
        self._consumer_has -= len(tags) - bisect(tags, self._consumer_after)
