"""A destination's channel: sends frames, and turns the broker's confirms, returns and alarms into outcomes."""

import re
from itertools import takewhile
from typing import Any

from pika import spec

from bridge.contracts import Delivery, Done, Outcome, Report
from bridge.errors import Down, Reject, Retry, Unavailable, Unconfirmed
from bridge.transports.context import TransportContext
from bridge.transports.rabbitmq import frames
from bridge.transports.rabbitmq.channel import Channel
from bridge.transports.rabbitmq.properties import HEADER_START
from bridge.transports.rabbitmq.settings import RabbitMQSettings

Published = tuple[Delivery, bytes, bytes, bytes]  # with its routing key, properties and body

_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


def too_large(queue: RabbitMQSettings, size: int, limit: int) -> Reject:
    return Reject(f"{queue.key}: the body has {size:,} bytes, but max_message_size is {limit:,}")


class PublisherChannel(Channel):
    """The I/O thread owns the state of this channel.

    During an alarm the broker reads nothing, but what was sent still arrives afterwards. Those messages get the alarm
    as their outcome at once, and are then called blocked. The channel outlives `close` until the broker has answered
    for them, and adds the confirmed ones to `arrived`, so that the destination does not send them a second time.
    """

    def __init__(
        self, queue: RabbitMQSettings, context: TransportContext, report: Report, arrived: set[Delivery]
    ) -> None:
        self._report, self._arrived = report, arrived
        self.is_lingering = False  # it is closed, but waits for the end of an alarm
        self._unconfirmed: dict[int, Published] = {}  # by delivery tag
        self._unroutable: dict[int, Outcome] = {}  # the outcomes that stand in place of the confirms to come
        self._last_tag = self._last_returned = self._last_blocked = 0
        self._timer: Any = None
        super().__init__(queue, context, "publisher")

    @property
    def _has_blocked(self) -> bool:
        return self._last_blocked in self._unconfirmed

    @property
    def size_limit(self) -> int | None:
        """The broker's limit on a body, if it has closed the channel over a larger one."""
        stated = self.fault and _TOO_LARGE.search(str(self.fault))
        return int(stated[1]) if stated else None

    def check_alarm(self) -> None:
        if alarm := self.connection.alarm:
            raise Down(self.explain(alarm))
        if self._has_blocked:
            raise Down(self.explain(f"waiting for {self.connection.server} to confirm what was sent before its alarm"))

    def send(self, batch: list[Published], data: bytes) -> None:
        connection = self.connection

        def refuse() -> None:
            outage = self.fault or Down(self.explain(connection.alarm or connection.describe_loss()))
            self._report([published[0] for published in batch], outage)

        def run() -> None:
            if connection.alarm or not self.is_usable:
                return refuse()
            self._unconfirmed.update(enumerate(batch, self._last_tag + 1))
            self._last_tag += len(batch)
            connection.client.write(data)

        if not connection.call(run):
            refuse()

    def time_out(self) -> None:
        self.fail(f"no confirmation from {self.connection.server} in {self.queue.confirm_timeout:g} s")

    def close(self) -> None:
        if (self.connection.alarm and self._last_tag) or self._has_blocked:
            self.is_lingering = True
            if not self.connection.call(self._follow_alarm):
                self._follow_alarm()
        else:
            super().close()

    def on_confirm(self, frame: Any) -> None:
        confirm, unconfirmed = frame.method, self._unconfirmed
        if confirm.multiple:
            tags = list(takewhile(confirm.delivery_tag.__ge__, unconfirmed))
        else:
            tags = [confirm.delivery_tag] if confirm.delivery_tag in unconfirmed else []
        outcome: Outcome = Done.DELIVERED
        if not isinstance(confirm, spec.Basic.Ack):
            target = f"queue {self.queue.name!r}" if self.queue.is_direct else "a queue that it is routed to"
            outcome = Unavailable(self.explain(f"the broker refused the message: {target} is full or unavailable"))
        if self._unroutable or (tags and tags[0] <= self._last_blocked):
            for tag in tags:
                delivery, own = unconfirmed[tag][0], self._unroutable.pop(tag, outcome)
                if tag > self._last_blocked:
                    self._report([delivery], own)
                elif own is Done.DELIVERED:
                    self._arrived.add(delivery)
                del unconfirmed[tag]  # last, since a new channel may start as soon as no blocked message is left
            self._follow_alarm()
        elif tags:
            self._report([unconfirmed.pop(tag)[0] for tag in tags], outcome)

    def on_content(self, arrived: list[frames.Content]) -> None:
        """Unroutable messages come back in order and ahead of their confirms, but without their tags."""
        for method, header, body in arrived:
            key, properties = frames.returned_key(method), header[HEADER_START:]
            alike = []
            for tag in range(max(self._last_returned + 1, next(iter(self._unconfirmed), 0)), self._last_tag + 1):
                published = self._unconfirmed.get(tag)
                if published and published[1] == key and published[3] == body:
                    if published[2] == properties:
                        alike, self._last_returned = [tag], tag
                        break
                    alike.append(tag)  # the broker may have added a header: better to repeat some than to lose one
            self._unroutable.update(dict.fromkeys(alike, self._why_unroutable(key.decode(errors="replace"))))

    def _why_unroutable(self, key: str) -> Outcome:
        if self.queue.is_direct:  # no message is to blame, and opening again creates the queue
            return Down(self.explain(f"queue {key!r} has been deleted"))
        exchange = f"exchange {self.queue.exchange!r}" if self.queue.exchange else "the default exchange"
        return Retry(self.explain(f"unroutable: {exchange} has no queue for the routing key {key!r}"))

    def _unreported(self) -> list[Published]:
        return [published for tag, published in self._unconfirmed.items() if tag > self._last_blocked]

    def on_alarm(self) -> None:
        if alarm := self.connection.alarm:
            outage = Down(self.explain(alarm))
            self.interrupt(outage)
            blocked, self._last_blocked = self._unreported(), self._last_tag
            if blocked:
                self._arrived.clear()  # or those of earlier alarms would pile up, if the rule has forgotten them
                self._report([published[0] for published in blocked], outage)
        self._follow_alarm()

    def on_fault(self) -> None:
        unreported, self._unconfirmed = self._unreported(), {}
        if limit := self.size_limit:
            for delivery, _, _, body in unreported:
                if len(body) > limit:
                    self._report([delivery], too_large(self.queue, len(body), limit))
            unreported = [published for published in unreported if len(published[3]) <= limit]
        if unreported:
            self._report([published[0] for published in unreported], Unconfirmed(str(self.fault)))
        self._follow_alarm()

    def _follow_alarm(self) -> None:
        """After an alarm, gives the blocked messages the confirm timeout, and then ends a lingering channel."""
        connection = self.connection
        is_broken = self.fault or connection.fault
        if self._timer and not connection.fault:
            connection.loop.remove_timeout(self._timer)
        self._timer = None
        if connection.alarm and not is_broken:
            return
        if self._has_blocked and not is_broken:
            self._timer = connection.loop.call_later(self.queue.confirm_timeout, self.time_out)
        elif self.is_lingering:
            self.is_lingering = False
            self.release()
