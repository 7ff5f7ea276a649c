"""Reads a queue or a durable subscription."""

import contextlib
from collections.abc import Callable, Sequence
from time import monotonic

from bridge.contracts import Delivery, Source, Unavailable
from bridge.message import Origin
from bridge.transports.stomp import artemis, classic, mapping
from bridge.transports.stomp.classic import Verdict
from bridge.transports.stomp.connection import Link, Refused, as_outage, require_sound
from bridge.transports.stomp.frames import Broken, Frame
from bridge.transports.stomp.intake import Intake
from bridge.transports.stomp.settings import StompQueue
from bridge.transports.stomp.subscription import Subscription

_QUIET = 1.0
_BEHIND_OBJECT = "it shows no body, and an ObjectMessage in this subscription keeps the broker from telling more"
_STRANDED = "Artemis mislaid it when a connection dropped, and will deliver it once the broker is restarted"
_UNVERIFIED = (
    "Artemis does not tell whether a text from JMS is a garbled StreamMessage (that takes the manage permission and "
    "room on its disk; if none is ever sent, set verify_text = false)"
)
_UNSEEN = "Artemis cannot convert it for STOMP and never showed it; it may be a JMS StreamMessage"


class StompSource(Source):
    def __init__(self, settings: StompQueue, exclusive: bool) -> None:
        self._settings, self._exclusive = settings, exclusive
        self._link = Link(settings, "consume")
        self._inspector = classic.Inspector(settings)
        self._counters = artemis.Counters(settings)
        self._impostors = artemis.Impostors(settings)
        self._intake: Intake | None = None
        self._wanted: int | None = None
        self._held: dict[str, tuple[str, int]] = {}  # by id: why, and how much of a window it takes up
        self._unseen = 0
        self._stranded = 0, 0  # at the last two looks; one alone may fall in the middle of a handover
        self._quiet: tuple[object, float] = None, 0.0  # a state of the subscription, and since when
        # A durable subscription has no browser, so it asks for the transformation itself once there is a need.
        self._transform_breaks = self._transform_untried = False

    def open(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._held, self._unseen, self._stranded = {}, 0, (0, 0)
        with as_outage(self._settings):
            require_sound(self._settings, "source")
            self._intake = Intake(self._settings, self._exclusive, self._link, self._counters, wake)
            self._transform_breaks, self._transform_untried = self._transform_untried, False
            if self._wanted:
                self.want(self._wanted)
            try:
                self._intake.start()
            except Refused as error:
                self._link.alone = True
                raise Broken(f"cannot read {self._settings.address()}: {error}") from None

    def want(self, count: int) -> None:
        self._wanted = max(1, count)
        if self._intake:
            self._intake.pace.wanted = self._wanted

    def take(self, count: int, size: int) -> list[Delivery]:
        with as_outage(self._settings):
            intake = self._opened()
            subscription = intake.ready()
            if not subscription or not (frames := subscription.pop(count, size)):
                return []
            intake.pace.saw(len(frames), sum([frame[3] for frame in frames]))
            try:
                impostors = self._impostors.among(frames) if intake.on_artemis else {}
            except Broken as error:  # the subscription stays, since a reconnect would count as a delivery
                subscription.put_back(frames)
                raise Unavailable(f"{self._settings.key}: {_UNVERIFIED}: {error}") from None
            try:
                deliveries = self._read(subscription, frames, impostors)
            except Broken as error:
                subscription.blocked = True  # or a cumulative ack could cover the frames in hand
                raise Broken(f"cannot look at a message that shows no body: {error}") from None
            if len(deliveries) < len(frames):
                intake.held_room = sum(room for _, room in self._held.values())
                self._wake()  # there may be more behind them
            intake.stir(subscription, at_once=len(deliveries) < len(frames))
            return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with as_outage(self._settings):
            intake = self._opened()
            if subscription := intake.current():
                intake.pace.acked(len(deliveries), subscription.ack([delivery.handle for delivery in deliveries]))
                if not subscription.unsettled and (subscription.inbox or subscription.is_waiting()):
                    self._wake()  # a change of terms may have been waiting for this

    def close(self) -> None:
        intake, self._intake = self._intake, None
        if intake:
            intake.stop()
        self._link.release()
        self._inspector.close()
        self._counters.close()
        self._impostors.close()

    def held(self) -> list[str]:
        lines = [f"{name}: {reason}" for name, (reason, _) in list(self._held.items())]
        return lines + [f"a message: {_UNSEEN}"] * self._unseen + [f"a message: {_STRANDED}"] * min(self._stranded)

    def backlog(self) -> int | None:
        counts = self._intake and self._intake.on_artemis and self._counters.read("messageCount")
        self._look_for_stranded(bool(counts and counts[0]))
        return counts[0] if counts else None

    def _look_for_stranded(self, has_messages: bool) -> None:
        self._stranded = self._stranded[1], self._counters.stranded() if has_messages else 0

    def drained(self) -> bool:
        with as_outage(self._settings):
            intake = self._opened()
            intake.ready()
            subscription = intake.current()
            if subscription and not self._is_idle(subscription):
                return False
            if intake.on_classic_queue:
                return self._is_queue_drained(intake)
            if not subscription or intake.on_artemis:
                return self._is_artemis_drained(subscription)
            classic.fence(intake.connection)  # the broker refills a durable subscription as it takes each ack
            return self._is_idle(subscription)

    def _opened(self) -> Intake:
        if not self._intake:
            raise Broken("not connected")
        return self._intake

    def _read(self, subscription: Subscription, frames: list[Frame], impostors: dict[str, str]) -> list[Delivery]:
        on_artemis, label = subscription.connection.artemis, self._settings.label
        bodies: dict[str, bytes] = {}
        if on_artemis or subscription.terms.transformed or not all([frame[2] for frame in frames]):  # noqa: C419
            frames = self._sift(subscription, frames, bodies, impostors)
        address = self._settings.address(on_artemis)
        place = f"{address} {self._settings.owner}" if self._settings.subscription else address
        handle_header = "message-id" if on_artemis else "ack"  # on Artemis a property can hide `ack`
        deliveries = []
        for _, headers, body, size in frames:
            handle, stamp = headers[handle_header], headers.get("timestamp", "0")
            name = artemis.number(headers) if on_artemis else headers.get("message-id", "")
            message = mapping.to_message(headers, body, on_artemis)
            if bodies and handle in bodies:
                classic.fill(message, bodies[handle])
                size += len(bodies[handle])
            if message.origin is None:
                message.origin = Origin(label, name, address)
            # Artemis numbers its messages, and only the time tells those of two brokers apart.
            is_unique = stamp != "0" if on_artemis else name[:3] == "ID:"
            deliveries.append(Delivery(message, handle, size, f"{place} {name} {stamp}" if is_unique else None))
        subscription.hand_out([delivery.handle for delivery in deliveries])
        return deliveries

    def _sift(
        self, subscription: Subscription, frames: list[Frame], bodies: dict[str, bytes], impostors: dict[str, str]
    ) -> list[Frame]:
        """The frames to deliver now; `bodies` gets those that had to be looked up."""
        connection, terms = subscription.connection, subscription.terms
        if connection.artemis:
            names = [
                artemis.number(f[1])
                if artemis.is_doubtful(f) or (impostors and artemis.number(f[1]) in impostors)
                else None
                for f in frames
            ]
        else:
            names = [f[1].get("message-id", "") if classic.is_doubtful(f, terms.transformed) else None for f in frames]
        doubtful = {name: frame for name, frame in zip(names, frames, strict=True) if name is not None}
        if not doubtful:
            return frames
        verdicts = self._judge(subscription, {name: doubtful[name] for name in doubtful if name not in self._held})
        verdicts |= impostors
        passed = []
        for index, (name, frame) in enumerate(zip(names, frames, strict=True)):
            if name is not None:
                handle = frame[1]["message-id" if connection.artemis else "ack"]
                verdict = self._held[name][0] if name in self._held else verdicts.get(name)
                room = frame[3] + 2 if connection.artemis else 1
                if isinstance(verdict, str):
                    self._held[name] = verdict, room
                if verdict is None or (isinstance(verdict, str) and terms.cumulative):
                    subscription.blocked = verdict is not None or self._opened().transform != terms.transformed
                    subscription.put_back(frames[index:])
                    break
                if isinstance(verdict, str):
                    subscription.held[handle] = room
                    continue
                bodies[handle] = verdict
            passed.append(frame)
        return passed

    def _judge(self, subscription: Subscription, doubtful: dict[str, Frame]) -> dict[str, Verdict]:
        settings = self._settings
        if subscription.connection.artemis:
            return {name: artemis.verdict(frame, settings) for name, frame in doubtful.items()}
        if settings.topic is None:
            return self._inspector.judge(list(doubtful))
        if subscription.terms.transformed:
            self._transform_untried &= not doubtful
            return {name: classic.verdict(frame, settings) for name, frame in doubtful.items()}
        if self._transform_breaks:
            return dict.fromkeys(doubtful, _BEHIND_OBJECT)
        if doubtful:
            self._opened().transform = self._transform_untried = True
        return {}

    def _is_idle(self, subscription: Subscription) -> bool:
        """Has it nothing in hand, and room for more?"""
        if subscription.inbox or subscription.unsettled or subscription.is_waiting():
            return False
        return sum(subscription.held.values()) < subscription.terms.window + subscription.terms.spare

    def _is_queue_drained(self, intake: Intake) -> bool:
        connection, left = intake.connection, set()
        with contextlib.closing(classic.browse(connection, self._settings.address(), 1 + len(self._held))) as frames:
            for frame in frames:
                name = frame[1].get("message-id", "")
                if frame[2] or name not in self._held:
                    return False
                left.add(name)
        self._held = {name: why for name, why in self._held.items() if name in left}
        intake.held_room = len(left)
        return True

    def _is_artemis_drained(self, subscription: Subscription | None) -> bool:
        if subscription:
            with subscription.connection.mailbox() as (name, mailbox):
                subscription.connection.echo(name)  # our acknowledgements have been counted
                mailbox.get()
        counts = self._counters.read("messageCount", "scheduledCount", "deliveringCount", "consumerCount")
        self._look_for_stranded(bool(counts and counts[0]))
        stranded = min(self._stranded)
        if not subscription:
            return bool(stranded or (counts and counts[0] == counts[1]))
        state = subscription.name, subscription.received, counts
        if state != self._quiet[0]:
            self._quiet = state, monotonic()
        is_quiet = monotonic() - self._quiet[1] > _QUIET and self._is_idle(subscription)
        if counts is None:
            return is_quiet
        total, scheduled, delivering, consumers = counts
        extra = total - scheduled - len(subscription.held) - stranded
        # What counts as delivered to the only consumer, yet never came, is what the broker failed to convert.
        if extra > 0 and not (is_quiet and consumers == 1 and delivering == total - scheduled):
            return False
        self._unseen = max(0, extra)
        return True
