"""A source's channel: receives messages, sends acknowledgements, and sizes the prefetch."""

import tempfile
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from bridge.contracts import WINDOW, WINDOW_BYTES
from bridge.errors import Down
from bridge.transports.context import TransportContext
from bridge.transports.kit.acks import CumulativeAcks
from bridge.transports.kit.inbox import Inbox
from bridge.transports.kit.overflow import BytesOnDisk, Overflow
from bridge.transports.rabbitmq import frames
from bridge.transports.rabbitmq.channel import Channel, Reply, ignore
from bridge.transports.rabbitmq.mapping import earlier_deliveries
from bridge.transports.rabbitmq.settings import RabbitMQSettings

MEMORY_BYTES = 2 * WINDOW_BYTES  # beyond this, what the broker has already sent waits in a temporary file
PREFETCH_GROWTH = 16  # the most by which one change multiplies the prefetch
COLLECT_PREFETCH = 1024  # the largest prefetch while returned messages are collected
ACK_DELAY = 0.05
ACK_BURST, COMMIT_TIME = 16, 0.25  # after so many acknowledgements within so many seconds, `close` waits that long

Prefetched = tuple[bytes, bytes | BytesOnDisk, bytes | BytesOnDisk]  # as frames.Content


def _size(item: Prefetched) -> int:
    return len(item[1]) + len(item[2])


class ConsumerChannel(Channel):
    """The broker limits a prefetch by count only, and fixes it when a consumer starts. So the first consumer gets one
    message, and as the sizes and the rule's pace become known, it is replaced by consumers with a fitting prefetch.

    A consumer is replaced only while it is full, since a quorum queue requeues what is on its way to a cancelled
    consumer, out of order and at the price of a delivery.
    """

    def __init__(self, queue: RabbitMQSettings, context: TransportContext, wake: Callable[[], None]) -> None:
        self._wake = wake
        # The worker's thread writes these.
        self.wanted = WINDOW  # the prefetch that the rule asks for
        self.is_starved = False  # the last read took all there was, so a larger prefetch would help
        self.cancels_first = False  # the old consumer must be gone before the new one starts
        self.may_be_quorum = True  # then a message's count of deliveries is the broker's own
        self.is_collecting = False  # all returned messages are wanted, however many there are
        # The I/O thread writes these.
        self.fresh: Inbox[Prefetched] = Inbox(_size)
        self.returned: Inbox[Prefetched] = Inbox(_size)  # what a quorum queue has delivered before
        self._overflow = Overflow()
        self._recent_count = self._recent_bytes = 0.0  # fading sums, which give the usual size of a message
        self._last_tag = 0
        self._unacked: CumulativeAcks[int] = CumulativeAcks()
        self._unsent_acks: list[int] = []
        self._ack_times: deque[float] = deque(maxlen=ACK_BURST)
        self._consumer = 0  # the number of the present consumer; 0 if there is none
        self._prefetch = 0
        self._consumer_after = 0  # the tags above this one are the present consumer's
        self._consumer_unacked = 0
        self._is_replacing = self._is_delaying = self._is_unsubscribing = False
        super().__init__(queue, context, "consumer")

    def subscribe(self) -> None:
        def start(reply: Reply) -> None:
            cause = f"queue {self.queue.name!r} is deleted or down, or a message has passed the consumer timeout"
            self.raw.add_on_cancel_callback(lambda _: self.fail(f"the broker cancelled the consumer: {cause}"))
            self._consume(1, reply)

        self.check()
        self.wait(start)

    def fetch_one(self) -> list[frames.Content]:
        """Gets the queue's first message, if there is one, without a consumer."""

        def start(reply: Reply) -> None:
            frames.get(self.raw, self.queue.name)
            self.raw.basic_qos(callback=reply)  # a channel answers in order, so this reply follows the message

        self.check()
        self.wait(start)
        return self.take(self.fresh, 1, 1)

    @staticmethod
    def take(inbox: Inbox[Prefetched], count: int, size: int) -> list[frames.Content]:
        return [
            item if type(item[2]) is bytes else (item[0], bytes(item[1]), bytes(item[2]))  # type: ignore[misc]
            for item in inbox.take(count, size)
        ]

    def count_ready(self) -> int:
        """How many messages wait at the broker, not counting those that consumers hold."""
        return int(self.request("queue_declare", self.queue.name, passive=True).message_count)

    def has_all(self) -> bool:
        """Asks twice, since messages that have just left the queue for us can arrive after the first answer."""
        return not (self.count_ready() or self.count_ready())

    def unsubscribe(self, deadline: float) -> None:
        """Cancels the consumer once nothing is on its way to it. Acknowledgements, which draw more, wait until then."""

        def cancel(reply: Reply) -> None:
            self.raw.basic_cancel(_consumer_tag(self._consumer), reply)
            self._consumer, self._is_unsubscribing = 0, False
            self._send_acks()

        if self._consumer:
            self._is_unsubscribing = True
            while not self.has_all() and self._consumer_unacked < self._prefetch and time.monotonic() < deadline:
                time.sleep(ACK_DELAY)
            self.wait(cancel)

    def review_prefetch(self) -> None:
        if self._fitting_prefetch() != self._prefetch:
            self.connection.call(self._advance)

    def ack(self, tags: list[int]) -> None:
        def add() -> None:
            self._unsent_acks += tags
            self._advance()

        self.connection.call(add)

    def close(self) -> None:
        with suppress(Down):
            self.wait(self._finish_acks, 1)
        super().close()
        self.fresh.clear()
        self.returned.clear()

    def _finish_acks(self, reply: Reply) -> None:
        """The broker holds acknowledgements back while a quorum queue has 32 to commit, and drops them if the channel
        closes. AMQP has no way to ask about them, so after a burst the queue is given a moment.
        """
        self._is_replacing, self._is_unsubscribing = True, False  # no new consumer may start, and no ack may wait
        self._send_acks()
        times = self._ack_times
        if len(times) == ACK_BURST and time.monotonic() - times[0] < COMMIT_TIME and not self.fault:
            self.raw.basic_qos(callback=lambda _: self.connection.loop.call_later(COMMIT_TIME, lambda: reply(None)))
        else:
            reply(None)

    def on_fault(self) -> None:
        self._wake()

    def on_content(self, arrived: list[frames.Content]) -> None:
        count = len(arrived)
        self._unacked.add(range(self._last_tag + 1, self._last_tag + 1 + count))  # a channel numbers its deliveries
        self._last_tag += count
        self._consumer_unacked += count
        try:
            size = self._keep(arrived)
        except OSError as error:
            return self.fail(f"cannot keep prefetched messages in {tempfile.gettempdir()}: {error.strerror}")
        weight = 1 / (1 + count / WINDOW + size / WINDOW_BYTES)
        self._recent_count = self._recent_count * weight + count
        self._recent_bytes = self._recent_bytes * weight + size
        self._advance()
        self._wake()

    def _keep(self, arrived: list[frames.Content]) -> int:
        """Puts each message in its inbox, and returns the size of them all."""
        items: list[Prefetched] = list(arrived)
        if self.fresh.size + self.returned.size > MEMORY_BYTES:
            store = self._overflow.store
            items = [(method, store(header), store(body)) for method, header, body in arrived]
        again = {method for method, header, _ in frames.redelivered(arrived) if earlier_deliveries(header) > 0}
        if not (again and self.may_be_quorum):
            return self.fresh.put(items)
        size = self.returned.put([item for item in items if item[0] in again])
        return size + self.fresh.put([item for item in items if item[0] not in again])

    def _fitting_prefetch(self) -> int:
        """The prefetch to have now. It differs from the present one only if that is worth a new consumer."""
        if not (self._recent_bytes and self._consumer):
            return self._prefetch
        need = min(self.wanted, max(2, int(WINDOW_BYTES * self._recent_count / self._recent_bytes)))
        if self._prefetch > need * 3 // 2:
            return need
        if self._prefetch < need and self.is_starved:
            return min(self._prefetch * PREFETCH_GROWTH, need * 5 // 4)
        return self._prefetch

    def _advance(self) -> None:
        """Replaces the consumer if its prefetch does not fit, and otherwise sends the acknowledgements."""
        if self._is_replacing or self._is_unsubscribing or not self.is_usable:
            return
        is_full = self._consumer_unacked >= self._prefetch
        if self.is_collecting:
            if is_full and not self.fresh:
                self._replace_consumer(min(self._prefetch * 4, COLLECT_PREFETCH))
        elif (prefetch := self._fitting_prefetch()) == self._prefetch:
            self._send_acks()
        elif is_full:
            self._replace_consumer(prefetch)
        elif self._unsent_acks and not self._is_delaying:  # without acknowledgements, the consumer fills up
            self._is_delaying = True
            self.connection.loop.call_later(ACK_DELAY, self._end_delay)

    def _end_delay(self) -> None:
        self._is_delaying = False
        if not self._is_replacing:
            self._send_acks()

    def _replace_consumer(self, prefetch: int) -> None:
        def done(_: object) -> None:
            self._is_replacing = False
            self._advance()

        earlier, self._is_replacing = _consumer_tag(self._consumer), True
        if self.cancels_first:
            self.raw.basic_cancel(earlier, ignore)
            self._consume(prefetch, done)
        else:
            self._consume(prefetch, ignore)  # first, or an auto-delete queue would be deleted
            self.raw.basic_cancel(earlier, done)

    def _consume(self, prefetch: int, reply: Reply) -> None:
        self._prefetch, self._consumer_after, self._consumer_unacked = prefetch, self._last_tag, 0
        self._consumer += 1
        self.raw.basic_qos(prefetch_count=prefetch)
        # The default priority is spelt out so that a stream refuses us. There we would skip what came in our absence.
        self.raw.basic_consume(
            self.queue.name, ignore, False, False, _consumer_tag(self._consumer), {"x-priority": 0}, reply
        )

    def _send_acks(self) -> None:
        """One acknowledgement for the settled run, and one each beyond it, so that a slow message stalls no others."""
        if self._is_unsubscribing or not (self._unsent_acks and self.raw and self.raw.is_open):
            return
        tags, self._unsent_acks = sorted(self._unsent_acks), []
        run = bisect(tags, self._unacked.settle(tags) or 0)
        if run:
            self.raw.basic_ack(tags[run - 1], multiple=True)  # the run may end with a tag that is acknowledged already
        for tag in tags[run:]:
            self.raw.basic_ack(tag)
        self._ack_times += [time.monotonic()] * (len(tags) - run + bool(run))
        self._consumer_unacked -= len(tags) - bisect(tags, self._consumer_after)


def _consumer_tag(number: int) -> str:
    """RabbitMQ 3 requeues a channel's messages consumer by consumer, in the order of their tags as text."""
    return f"{number:08x}"
