"""Reads a queue or a durable subscription."""

from collections.abc import Callable, Sequence

from bridge.contracts import Delivery, Source
from bridge.errors import Unavailable
from bridge.message import Origin
from bridge.transports.activemq import artemis, classic, compression, mapping, routing
from bridge.transports.activemq.classic import Verdict
from bridge.transports.activemq.connection import (
    ConnectionHolder,
    StompConnection,
    StompRefusal,
    StompTimeout,
    as_outage,
    require_sound,
)
from bridge.transports.activemq.drain import ArtemisDrain, ClassicDrain
from bridge.transports.activemq.frames import Frame, StompError
from bridge.transports.activemq.management import managing
from bridge.transports.activemq.settings import ActiveMQQueue
from bridge.transports.activemq.subscriber import Subscriber
from bridge.transports.activemq.subscription import StompSubscription, is_redelivered

_BEHIND_OBJECT = "it shows no body, and an ObjectMessage in this subscription keeps the broker from telling more"
_CANNOT_ASK = "cannot ask Artemis about the messages that it is delivering"
_DISK_FULL = "AMQ229119"
_LINE_WAITS = "the rule keeps order, so every message behind this one waits until it is removed"


class ActiveMQSource(Source):
    def __init__(self, settings: ActiveMQQueue, exclusive: bool) -> None:
        self._settings, self._exclusive = settings, exclusive
        self._link = ConnectionHolder(settings, "consume")
        self._inspector = classic.BodyInspector(settings, self._link)
        self._counters = artemis.QueueCounters(settings, self._link)
        self._verifier = artemis.TextVerifier(settings, self._counters)
        self._route = routing.as_written(settings)
        self._node = ""  # The id of an Artemis broker, which a backup shares with its primary.
        self._subscriber: Subscriber | None = None
        self._wanted: int | None = None
        self._held: dict[str, tuple[str, int]] = {}  # by id: why, and how much of a window it takes up
        # A durable subscription has no browser, so it asks for the transformation itself once there is a need.
        self._transform_breaks = self._transform_untried = False

    def open(self, wake: Callable[[], None]) -> None:
        settings, self._wake, self._held = self._settings, wake, {}
        self._classic_drain, self._artemis_drain = ClassicDrain(settings), ArtemisDrain(self._counters)
        with as_outage(settings):
            require_sound(settings, "source")
            connection = self._link.connect()
            if fault := connection.server.fault(reads_topic=settings.topic is not None):
                raise StompError(fault)
            if connection.is_artemis:
                self._find_queue()
            self._subscriber = Subscriber(settings, self._exclusive, self._link, self._counters, self._route, wake)
            self._transform_breaks, self._transform_untried = self._transform_untried, False
            if self._wanted:
                self.set_prefetch(self._wanted)
            try:
                self._subscriber.start()
            except StompRefusal as error:
                self._link.alone = True
                raise StompError(f"cannot read {settings.address()}: {error}") from None

    def _find_queue(self) -> None:
        """A broker whose disk is full answers no question, yet must be read. What it said last then still counts."""
        try:
            with self._counters.connected() as connection, managing(connection) as management:
                self._route = routing.resolve(management, self._settings, "source")
                self._node = management.ask("broker", "nodeID")
        except (StompRefusal, StompTimeout, ValueError):
            pass
        except StompError as error:
            if _DISK_FULL not in str(error):
                raise
        self._counters.queue = self._route.queue
        self._counters.close()

    def set_prefetch(self, count: int) -> None:
        self._wanted = max(1, count)
        if self._subscriber:
            self._subscriber.pace.wanted = self._wanted

    @property
    def _line_waits(self) -> bool:
        return self._exclusive and bool(self._held)

    def check(self) -> None:
        self.read(0, 0)

    def read(self, count: int, size: int) -> list[Delivery]:
        with as_outage(self._settings):
            intake = self._opened()
            if self._line_waits:
                intake.current()
                return []
            subscription = intake.ready(is_hungry=count > 0)
            return self._take_from(subscription, count, size) if subscription else []

    def read_at_risk(self, size: int) -> list[Delivery]:
        if self._subscriber and self._subscriber.on_artemis and not self._line_waits:
            for subscription in self._subscriber.subscriptions():
                if count := subscription.count_at_risk():
                    with as_outage(self._settings):
                        return self._take_from(subscription, count, size)
        return []

    def _take_from(self, subscription: StompSubscription, count: int, size: int) -> list[Delivery]:
        intake = self._opened()
        if not (frames := subscription.pop(count, size)):
            return []
        intake.pace.saw(len(frames), sum([frame[3] for frame in frames]))
        try:
            impostors = self._verifier.among(frames, self._exclusive) if intake.on_artemis else {}
        except StompError as error:  # the subscription stays, since a reconnect would count as a delivery
            subscription.put_back(frames)
            is_declined = isinstance(error, StompRefusal | StompTimeout) or _DISK_FULL in str(error)
            reason = artemis.UNVERIFIED if is_declined else _CANNOT_ASK
            raise Unavailable(f"{self._settings.key}: {reason}: {error}") from None
        try:
            deliveries = self._read(subscription, frames, impostors, size)
        except StompError as error:
            subscription.blocked = True  # or a cumulative ack could cover the frames in hand
            raise StompError(f"cannot look at a message that shows no body: {error}") from None
        if len(deliveries) < len(frames):
            if not self._exclusive:
                intake.held_room = sum(room for _, room in self._held.values())
            self._wake()  # there may be more behind them
        intake.stir(subscription, at_once=len(deliveries) < len(frames))
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with as_outage(self._settings):
            self._opened().ack([delivery.handle for delivery in deliveries])

    def close(self) -> None:
        intake, self._subscriber = self._subscriber, None
        if intake:
            intake.stop()
        self._link.release()
        self._inspector.close()
        self._counters.close()
        self._verifier.forget()

    def held(self) -> list[str]:
        lines = [f"{name}: {reason}" for name, (reason, _) in list(self._held.items())]
        if not self._line_waits and self._subscriber:
            lines += self._artemis_drain.held()
        return [f"{line}; {_LINE_WAITS}" for line in lines] if self._exclusive else lines

    def backlog(self) -> int | None:
        if not (intake := self._subscriber):
            return None
        with as_outage(self._settings):
            if self._line_waits:
                self._resume_if_removed(intake)
            return self._artemis_drain.backlog(intake.current()) if intake.on_artemis else None

    def _resume_if_removed(self, intake: Subscriber) -> None:
        """An operator can move or delete the held message in the broker's console, and no consumer is told."""
        if intake.on_classic_queue:
            subscription = intake.current()
            if subscription and not classic.has_message(intake.connection, self._settings.address(), *self._held):
                self._held, subscription.blocked = {}, True
                self._wake()
        elif intake.on_artemis and (first := self._counters.first()) is not None:
            if not intake.is_suspended:
                # The console cannot reach a message that a consumer has, and each lost connection would count.
                intake.suspend()
            elif first not in self._held:
                self._held, intake.is_suspended = {}, False
                self._verifier.forget()
                self._wake()

    def drained(self) -> bool:
        with as_outage(self._settings):
            intake = self._opened()
            if self._line_waits:
                return True
            intake.ready(is_hungry=False)
            subscription = intake.current()
            if len(intake.subscriptions()) > 1 or (subscription and not subscription.is_idle()):
                return False
            if not subscription or intake.on_artemis:
                return self._artemis_drain.is_drained(subscription)
            if not intake.on_classic_queue:
                return self._classic_drain.is_subscription_drained(subscription)
            if (left := self._classic_drain.left_in_queue(subscription, self._held, len(self._held))) is None:
                return False
            self._held = {name: why for name, why in self._held.items() if name in left}
            intake.held_room = len(left)
            return True

    def _opened(self) -> Subscriber:
        if not self._subscriber:
            raise StompError("not connected")
        return self._subscriber

    def _places(self, connection: StompConnection) -> tuple[str, str]:
        """How an identity starts, and how it started in the receipts of release 0.1.0.

        Classic's message ids are unique across brokers, and a message keeps its id when a standby takes over or a
        network forwards it. Artemis numbers its messages, so there the broker's id is a part.
        """
        settings = self._settings
        address = settings.address(connection.is_artemis)
        former = f"{address} {settings.owner}" if settings.subscription else address
        if connection.is_artemis:
            return f"{self._node} {self._route.queue}".lstrip(), former
        if settings.owner == settings.default_owner:  # It holds the subscription's name already.
            return former, former
        return f"{address} {settings.owner!r} {settings.subscription!r}", former

    def _read(
        self, subscription: StompSubscription, frames: list[Frame], impostors: dict[str, artemis.Hold], room: int
    ) -> list[Delivery]:
        connection = subscription.connection
        on_artemis, label, has_java_text = connection.is_artemis, self._settings.label, connection.server.has_java_text
        bodies: dict[str, bytes] = {}
        if on_artemis or subscription.terms.transformed or not all([frame[2] for frame in frames]):  # noqa: C419
            frames = self._sift(subscription, frames, bodies, impostors)
        address = self._settings.address(on_artemis and self._settings.topic is None)
        place, former_place = self._places(connection)
        handle_header = "message-id" if on_artemis else "ack"  # on Artemis a property can hide `ack`
        deliveries = []
        for frame in frames:
            _, headers, body, size = frame
            handle, stamp = headers[handle_header], headers.get("timestamp", "0")
            name = artemis.number(headers) if on_artemis else headers.get("message-id", "")
            is_back = is_redelivered(frame)
            is_compressed = on_artemis and headers.get(compression.MARK) == "true"
            stated_size = headers.get(compression.SIZE) if is_compressed else None
            message = mapping.to_message(headers, body, on_artemis, has_java_text)
            if bodies and handle in bodies:
                classic.fill(message, bodies[handle])
                size += len(bodies[handle])
            if message.origin is None:
                message.origin = Origin(label, name, address)
            # Without the broker's id, only the time tells the messages of two Artemis brokers apart.
            is_unique = (self._node or stamp != "0") if on_artemis else name[:3] == "ID:"
            delivery = Delivery(message, handle, size, f"{place} {name} {stamp}" if is_unique else None)
            deliveries.append(delivery)
            if is_back:
                # Artemis counts a delivery at each lost connection, and its limit cannot be seen from here.
                delivery.at_risk = on_artemis
                if is_unique and place != former_place:
                    delivery.former_identity = f"{former_place} {name} {stamp}"
            if is_compressed:
                compression.inflate(delivery, stated_size)
                if (room := room - delivery.size) < 0:
                    subscription.put_back(frames[len(deliveries) :])
                    if self._line_waits and len(deliveries) < len(frames):  # The line has not reached it yet.
                        self._held = {}
                    break
        subscription.hand_out([delivery.handle for delivery in deliveries], [frame[3] for frame in frames])
        return deliveries

    def _sift(
        self,
        subscription: StompSubscription,
        frames: list[Frame],
        bodies: dict[str, bytes],
        impostors: dict[str, artemis.Hold],
    ) -> list[Frame]:
        """The frames to deliver now; `bodies` gets those that had to be looked up."""
        connection, terms = subscription.connection, subscription.terms
        if connection.is_artemis:
            names = [
                artemis.number(f[1])
                if artemis.may_hide(f) or (impostors and artemis.number(f[1]) in impostors)
                else None
                for f in frames
            ]
        else:
            names = [f[1].get("message-id", "") if classic.may_hide(f, terms.transformed) else None for f in frames]
        doubtful = {name: frame for name, frame in zip(names, frames, strict=True) if name is not None}
        if not doubtful:
            return frames
        verdicts = self._judge(subscription, {name: doubtful[name] for name in doubtful if name not in self._held})
        verdicts |= {name: hold.reason for name, hold in impostors.items()}
        passed = []
        for index, (name, frame) in enumerate(zip(names, frames, strict=True)):
            if name is not None:
                handle = frame[1]["message-id" if connection.is_artemis else "ack"]
                verdict = self._held[name][0] if name in self._held else verdicts.get(name)
                room = frame[3] + 2 if connection.is_artemis else 1
                if isinstance(verdict, str):
                    self._held[impostors[name].number if name in impostors else name] = verdict, room
                if self._line_waits:
                    subscription.put_back(frames[index:])
                    break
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

    def _judge(self, subscription: StompSubscription, doubtful: dict[str, Frame]) -> dict[str, Verdict]:
        settings = self._settings
        if subscription.connection.is_artemis:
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
