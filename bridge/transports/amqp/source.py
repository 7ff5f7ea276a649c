"""A RabbitMQ queue as a source."""

import time
from collections.abc import Callable, Sequence

from bridge.contracts import WINDOW, Delivery, Source
from bridge.transports.amqp import AmqpQueue
from bridge.transports.amqp.intake import Intake
from bridge.transports.amqp.link import Refused
from bridge.transports.amqp.mapping import decode
from bridge.transports.amqp.queues import ensure_exchange, ensure_queue, ignore

LOCK_SUFFIX = ".bridge-lock"
STANDBY_POLL = 0.5
_CHANNEL_SPAN = 2**48


class AmqpSource(Source):
    """Subscribes only when first asked for messages. So when the broker's consumer timeout takes messages back in a
    long outage, they are not fetched again, at the price of another delivery each, until they can go somewhere.
    """

    _intake: Intake

    def __init__(self, queue: AmqpQueue, exclusive: bool) -> None:
        self._queue = queue
        self._exclusive = exclusive
        self._is_open = False
        self._wanted = WINDOW
        self._wary = False  # the last messages have used up many of their deliveries: risk one at a time
        self._base = 0  # added to delivery tags, which start anew on each channel
        self._next_try = 0.0

    def open(self, wake: Callable[[], None]) -> None:
        queue = self._queue
        self._wake = wake
        self._base += _CHANNEL_SPAN
        self._next_try = 0.0
        self._intake = intake = Intake(queue, wake)
        self._is_open = True
        intake.reopen()
        ensure_queue(intake)
        ensure_exchange(intake)
        for key in (queue.binding_keys or [queue.route]) if queue.exchange else ():
            intake.ask("queue_bind", queue.name, queue.exchange, key)

    def take(self, count: int, size: int) -> list[Delivery]:
        intake = self._intake
        intake.check()
        if count <= 0:
            intake.hungry = False
            return []
        if not intake.prefetch:
            if self._exclusive and not self._has_turn():
                return []
            intake.subscribe()
        label, name, base = self._queue.label, self._queue.name, self._base
        limit, taken, worst = self._queue.delivery_limit, [], 0
        for content in intake.take(count, size):
            tag, message, deliveries, error = decode(content, label, name)
            taken.append(delivery := Delivery(message, base + tag, len(content[1]) + len(content[2]), None, error))
            if deliveries:
                worst = max(worst, deliveries)
                # Well before the last delivery, since a message also uses one up by being prefetched and never taken.
                delivery.at_risk = 0 <= limit * 3 // 4 <= deliveries
        if taken and not self._exclusive:  # handing back only some of the redelivered would put them behind the rest
            self._wary = max(1, limit // 4) <= worst <= limit
        self.want(self._wanted)
        return taken

    def _has_turn(self) -> bool:
        if time.monotonic() < self._next_try:
            return False
        if self._is_unused() and self._lock():
            if self._is_unused():  # the last holder's messages are back only once its consumer is gone
                return True
            self._intake.reopen()
        self._next_try = time.monotonic() + STANDBY_POLL
        link = self._intake.link
        link.call(lambda: link.loop.call_later(STANDBY_POLL, self._wake))
        return False

    def _is_unused(self) -> bool:
        return not self._intake.ask("queue_declare", self._queue.name, passive=True).consumer_count

    def _lock(self) -> bool:
        """Quorum queues ignore a consumer's exclusive flag, so we consume an empty queue that ends with our channel."""
        intake = self._intake
        name = self._queue.name.encode()[: 255 - len(LOCK_SUFFIX)].decode(errors="ignore") + LOCK_SUFFIX
        try:
            intake.ask("queue_declare", name, exclusive=True, auto_delete=True, arguments={"x-queue-type": "classic"})
            intake.ask("basic_consume", name, ignore, exclusive=True)
        except Refused as refusal:
            if refusal.code not in (404, 405) and "exclusive use" not in str(refusal):
                raise
            intake.reopen()
            return False
        return True

    def want(self, count: int) -> None:
        self._wanted = min(max(count, 1), WINDOW)
        if self._is_open:
            self._intake.wanted = 1 if self._wary else self._wanted
            self._intake.steer()

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._intake.check()
        base = self._base
        self._intake.ack([delivery.handle - base for delivery in deliveries if delivery.handle > base])

    def backlog(self) -> int:
        ready: int = self._intake.ask("queue_declare", self._queue.name, passive=True).message_count
        return ready + len(self._intake.inbox)

    def drained(self) -> bool:
        # Messages that have just left the queue for us can arrive after the first answer, but not after the second.
        return not (self.backlog() or self.backlog())

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._intake.close()
