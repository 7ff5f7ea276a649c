"""A RabbitMQ queue as a source."""

import time
from collections.abc import Callable, Sequence

from bridge.contracts import WINDOW, Delivery, Source
from bridge.errors import Down
from bridge.transports.context import TransportContext
from bridge.transports.rabbitmq import declared, frames, mapping, queues
from bridge.transports.rabbitmq.consumer import ConsumerChannel
from bridge.transports.rabbitmq.settings import RabbitMQSettings

POLL = 0.5  # seconds between tries for the lock, or for a message where there is no consumer
BIND_EVERY = 5.0
STOP_WITHIN = 2.0
_TAGS_PER_CHANNEL = 2**48


class RabbitMQSource(Source):
    """Subscribes only at the first `read`. So when the broker's consumer timeout takes messages back in a long outage,
    they are not fetched again, at the price of another delivery each, until they can go somewhere.

    A quorum queue discards a message that has been returned too often, and a policy can set that limit unseen. So a
    message that has been returned even once is at risk. Where the first return would discard it, nothing is
    prefetched: the source fetches one message at a time, each at risk, and the next only once that one is secured.
    """

    _channel: ConsumerChannel

    def __init__(self, queue: RabbitMQSettings, context: TransportContext) -> None:
        self._queue, self._context = queue, context
        self._is_open = False
        self._tag_offset = 0  # makes handles of delivery tags, which start anew on each channel

    def open(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._tag_offset += _TAGS_PER_CHANNEL
        self._next_try = 0.0
        self._is_started = self._awaits_ack = False
        self._channel = channel = ConsumerChannel(self._queue, self._context, wake)
        self._is_open = True
        channel.open()
        queues.ensure_queue(channel)
        settings = declared.queue_settings(channel)
        self._fetches_singly = declared.warn_of_first_return(channel, settings) or self._queue.delivery_limit == 0
        # On RabbitMQ 3, a classic queue with a single active consumer sends nothing to one that it has just promoted.
        if settings and settings.get("x-single-active-consumer") and not settings["auto_delete"]:
            channel.cancels_first = True
        # In a classic queue, a count of deliveries is a header that a producer has copied, and must not affect order.
        if self._context.exclusive and declared.queue_type(channel) == "classic":
            channel.may_be_quorum = False
        self._bind()

    def check(self) -> None:
        self._channel.check()
        self._channel.is_starved = False  # the rule is not reading, so a larger prefetch would only hoard messages

    def set_prefetch(self, count: int) -> None:
        self._channel.wanted = min(max(count, 1), WINDOW)
        self._channel.review_prefetch()

    def read(self, count: int, size: int) -> list[Delivery]:
        channel = self._channel
        channel.check()
        if not (self._is_started or self._start()):
            return []
        if self._fetches_singly:
            return self._fetch_one()
        if not self._has_collected():
            return []
        at_risk = bool(channel.returned)
        taken = channel.take(channel.returned if at_risk else channel.fresh, count, size)
        channel.is_starved = not (channel.returned or channel.fresh)
        channel.review_prefetch()
        return self._deliveries(taken, at_risk=at_risk)

    def read_at_risk(self, size: int) -> list[Delivery]:
        channel = self._channel
        if not channel.returned or channel.fault or not self._has_collected():
            return []
        return self._deliveries(channel.take(channel.returned, WINDOW, size), at_risk=True)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._channel.check()
        offset = self._tag_offset
        tags = [delivery.handle - offset for delivery in deliveries if delivery.handle > offset]
        self._channel.ack(tags)
        if tags and self._awaits_ack:
            self._awaits_ack = False
            self._wake()

    def backlog(self) -> int:
        channel = self._channel
        if time.monotonic() > self._bound_at + BIND_EVERY:
            self._bind()  # deleting an exchange deletes its bindings, and the broker tells no consumer
        return channel.count_ready() + len(channel.fresh) + len(channel.returned)

    def drained(self) -> bool:
        channel = self._channel
        return channel.has_all() and not (channel.fresh or channel.returned)

    def stop_receiving(self) -> None:
        """An exclusive source keeps its consumer: no other reader returns messages to it, and a message that was on
        its way to a cancelled consumer would go back to the queue ahead of older ones. It finishes collecting the
        returned messages instead, so that the worker can secure them.
        """
        channel, deadline = self._channel, time.monotonic() + STOP_WITHIN
        if not self._context.exclusive:
            channel.unsubscribe(deadline)
        while channel.is_collecting and (channel.returned or not channel.has_all()) and not self._has_collected():
            if time.monotonic() > deadline:
                return

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._channel.close()

    def _bind(self) -> None:
        self._bound_at = time.monotonic()
        if not self._is_started:  # looking for a missing exchange replaces the channel, which would end the consumer
            queues.ensure_exchange(self._channel)
        for key in self._queue.bindings:
            self._channel.request("queue_bind", self._queue.name, self._queue.exchange, key)

    def _start(self) -> bool:
        channel, exclusive = self._channel, self._context.exclusive
        if exclusive and not self._take_lock():
            return False
        if not self._fetches_singly:
            channel.is_collecting = exclusive and channel.may_be_quorum
            channel.subscribe()
        self._is_started = True
        return True

    def _take_lock(self) -> bool:
        if time.monotonic() < self._next_try:
            return False
        if self._has_no_consumer() and queues.lock(self._channel):
            if self._has_no_consumer():  # the last holder's messages are back only once its consumer is gone
                return True
            self._channel.open()  # gives up the lock
        self._try_later()
        return False

    def _has_no_consumer(self) -> bool:
        return not self._channel.request("queue_declare", self._queue.name, passive=True).consumer_count

    def _try_later(self) -> None:
        self._next_try = time.monotonic() + POLL
        connection = self._channel.connection
        connection.call(lambda: connection.loop.call_later(POLL, self._wake))

    def _has_collected(self) -> bool:
        """An exclusive source gives nothing until it has all returned messages, and has put them back in order.

        A quorum queue sends those first, so they are all here once a fresh one has come, or the queue is empty. It
        puts a returned message behind those that were returned before it, and counts one more delivery. With one
        reader at a time, an older message has therefore been delivered more often than any that got ahead of it.
        """
        channel, returned = self._channel, self._channel.returned
        if channel.is_collecting and (channel.fresh or (returned and channel.has_all())):
            returned.put_back(sorted(returned.clear(), key=lambda item: -mapping.earlier_deliveries(bytes(item[1]))))
            channel.is_collecting = False
        return not channel.is_collecting

    def _fetch_one(self) -> list[Delivery]:
        if self._awaits_ack or time.monotonic() < self._next_try:
            return []
        try:
            taken = self._channel.fetch_one()
        except Down as error:
            if "single active consumer" not in str(error):
                raise
            cause = "it discards a message at its first return, and has a single active consumer, which must prefetch"
            line = self._channel.explain(f"queue {self._queue.name!r} cannot be read without loss: {cause}")
            raise Down(line) from None
        self._awaits_ack = bool(taken)
        if not taken:
            self._try_later()
        return self._deliveries(taken, at_risk=True)

    def _deliveries(self, contents: list[frames.Content], *, at_risk: bool) -> list[Delivery]:
        label, name, offset = self._queue.label, self._queue.name, self._tag_offset
        deliveries = []
        for content in contents:
            tag, message, error = mapping.decode(content, label, name)
            deliveries.append(Delivery(message, offset + tag, len(content[1]) + len(content[2]), None, error, at_risk))
        return deliveries
