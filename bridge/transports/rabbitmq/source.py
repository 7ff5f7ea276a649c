"""A RabbitMQ queue as a source."""

import time
from collections.abc import Callable, Sequence

from bridge.contracts import WINDOW, Delivery, Source
from bridge.errors import Down
from bridge.transports.rabbitmq import RabbitMQQueue, wire
from bridge.transports.rabbitmq.declared import queue_settings, queue_type, warn_of_first_return
from bridge.transports.rabbitmq.intake import Intake
from bridge.transports.rabbitmq.mapping import decode
from bridge.transports.rabbitmq.queues import ensure_exchange, ensure_queue, lock

POLL = 0.5  # seconds between looks for the lock, or for a message where there is no consumer
BIND_EVERY = 5.0
STOP_WITHIN = 2.0
_CHANNEL_SPAN = 2**48


class RabbitMQSource(Source):
    """Subscribes only when first asked for messages. So when the broker's consumer timeout takes messages back in a
    long outage, they are not fetched again, at the price of another delivery each, until they can go somewhere.

    A quorum queue discards a message that has been returned too often, and a policy can set that limit unseen. So a
    message that has been returned even once is at risk. Where the first return would discard it, nothing is
    prefetched: the source fetches one message at a time, each at risk, and the next only once that one is secured.
    """

    _intake: Intake

    def __init__(self, queue: RabbitMQQueue, exclusive: bool) -> None:
        self._queue = queue
        self._exclusive = exclusive
        self._is_open = False
        self._wanted = WINDOW
        self._base = 0  # added to delivery tags, which start anew on each channel

    def open(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._base += _CHANNEL_SPAN
        self._next_try = 0.0
        self._is_started = self._awaits_ack = False
        self._intake = intake = Intake(self._queue, wake)
        self._is_open = True
        intake.reopen()
        ensure_queue(intake)
        settings = queue_settings(intake)
        self._singly = warn_of_first_return(intake, settings) or self._queue.delivery_limit == 0
        if settings and settings.get("x-single-active-consumer") and not settings["auto_delete"]:
            intake.cancels_first = True
        # In a classic queue, a count of deliveries is a header that a producer has copied, and must not affect order.
        self._is_classic = self._exclusive and queue_type(intake) == "classic"
        self._bind()

    def _bind(self) -> None:
        queue = self._queue
        self._bound_at = time.monotonic()
        if queue.exchange:
            if not self._is_started:  # looking for a missing exchange costs the channel
                ensure_exchange(self._intake)
            for key in queue.binding_keys or [queue.route]:
                self._intake.ask("queue_bind", queue.name, queue.exchange, key)

    def check(self) -> None:
        self.read(0, 0)

    def read(self, count: int, size: int) -> list[Delivery]:
        intake = self._intake
        intake.check()
        if count <= 0:
            intake.hungry = False
            return []
        if not (self._is_started or self._start()):
            return []
        if self._singly:
            return self._fetch_one()
        if not self._has_gathered():
            return []
        if intake.returned:
            taken = self._deliveries(intake.take_returned(count, size), at_risk=True)
            intake.hungry = not (intake.returned or intake.inbox)
        else:
            taken = self._deliveries(intake.take(count, size), at_risk=False)
        self.set_prefetch(self._wanted)
        return taken

    def read_at_risk(self, size: int) -> list[Delivery]:
        intake = self._intake
        if not intake.returned or intake.fault or not self._has_gathered():
            return []
        return self._deliveries(intake.take_returned(WINDOW, size), at_risk=True)

    def _deliveries(self, contents: list[wire.Content], *, at_risk: bool) -> list[Delivery]:
        label, name, base = self._queue.label, self._queue.name, self._base
        taken = []
        for content in contents:
            tag, message, error = decode(content, label, name)
            taken.append(Delivery(message, base + tag, len(content[1]) + len(content[2]), None, error, at_risk))
        return taken

    def _start(self) -> bool:
        if self._exclusive and not self._has_turn():
            return False
        if not self._singly:
            self._intake.is_counted = not self._is_classic
            self._intake.gathering = self._exclusive and not self._is_classic
            self._intake.subscribe()
        self._is_started = True
        return True

    def _has_gathered(self) -> bool:
        """An exclusive source gives nothing until it has every returned message, since they can come out of order.

        A quorum queue sends those first, so they are all here once another has come, or the queue is empty.
        """
        intake = self._intake
        if intake.gathering and (intake.inbox or (intake.returned and intake.has_all())):
            intake.end_gathering()
        return not intake.gathering

    def _fetch_one(self) -> list[Delivery]:
        if self._awaits_ack or time.monotonic() < self._next_try:
            return []
        try:
            self._intake.fetch_one()
        except Down as error:
            if "single active consumer" not in str(error):
                raise
            cause = "it discards a message at its first return, and has a single active consumer, which must prefetch"
            raise Down(self._intake.line(f"queue {self._queue.name!r} cannot be read without loss: {cause}")) from None
        taken = self._deliveries(self._intake.take(1, 1), at_risk=True)
        self._awaits_ack = bool(taken)
        if not taken:
            self._try_later()
        return taken

    def _has_turn(self) -> bool:
        if time.monotonic() < self._next_try:
            return False
        if self._is_unused() and lock(self._intake):
            if self._is_unused():  # the last holder's messages are back only once its consumer is gone
                return True
            self._intake.reopen()
        self._try_later()
        return False

    def _try_later(self) -> None:
        self._next_try = time.monotonic() + POLL
        link = self._intake.link
        link.call(lambda: link.loop.call_later(POLL, self._wake))

    def _is_unused(self) -> bool:
        return not self._intake.ask("queue_declare", self._queue.name, passive=True).consumer_count

    def set_prefetch(self, count: int) -> None:
        self._wanted = min(max(count, 1), WINDOW)
        if self._is_open:
            self._intake.wanted = self._wanted
            self._intake.steer()

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._intake.check()
        base = self._base
        tags = [delivery.handle - base for delivery in deliveries if delivery.handle > base]
        self._intake.ack(tags)
        if tags and self._awaits_ack:
            self._awaits_ack = False
            self._wake()

    def backlog(self) -> int:
        intake = self._intake
        if time.monotonic() > self._bound_at + BIND_EVERY:
            self._bind()  # deleting an exchange takes its bindings with it, and the broker tells no consumer
        return intake.ready() + len(intake.inbox) + len(intake.returned)

    def drained(self) -> bool:
        intake = self._intake
        return intake.has_all() and not (intake.inbox or intake.returned)

    def stop_receiving(self) -> None:
        """An exclusive source keeps its consumer: no other reader returns messages to it, and a message that was on
        its way to a cancelled consumer would go back to the queue ahead of older ones.
        """
        intake, deadline = self._intake, time.monotonic() + STOP_WITHIN
        if not self._exclusive:
            intake.unsubscribe(deadline)
        while intake.gathering and (intake.returned or not intake.has_all()) and not self._has_gathered():
            if time.monotonic() > deadline:
                return

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._intake.close()
