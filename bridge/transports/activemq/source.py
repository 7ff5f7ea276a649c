"""Turns the frames of a queue or a durable subscription into deliveries, and holds those that it cannot read."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from bridge.contracts import Delivery, Source
from bridge.transports.activemq import compression, mapping, routing
from bridge.transports.activemq.artemis_subscriber import ArtemisSubscriber
from bridge.transports.activemq.classic_ordered import OrderedQueueSubscriber
from bridge.transports.activemq.classic_subscriber import ClassicSubscriber
from bridge.transports.activemq.connection import ConnectionHolder, as_outage
from bridge.transports.activemq.frames import Frame, StompError, StompRefusal
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.activemq.subscriber import Inspected, SourceState
from bridge.transports.activemq.subscription import StompSubscription, is_redelivered
from bridge.transports.context import TransportContext

_ALL_WAIT = "the rule keeps order, so every message behind this one waits until it is removed"


class ActiveMQSource(Source):
    def __init__(self, settings: ActiveMQSettings, context: TransportContext) -> None:
        self._settings, self._exclusive = settings, context.exclusive
        self._holder = ConnectionHolder(settings, context, "consume")
        self._state = SourceState(settings, context, self._holder, routing.as_written(settings))
        self._opened = ExitStack()

    def open(self, wake: Callable[[], None]) -> None:
        settings = self._settings
        with as_outage(settings, "source"):
            connection = self._holder.connect()
            self._opened.callback(self._holder.release)
            if fault := connection.broker.fault(reads_topic=settings.topic is not None):
                raise StompError(fault)
            on_classic = OrderedQueueSubscriber if self._exclusive and settings.topic is None else ClassicSubscriber
            self._subscriber = (ArtemisSubscriber if connection.is_artemis else on_classic)(self._state, wake)
            self._opened.callback(self._subscriber.stop)
            try:
                self._subscriber.start()
            except StompRefusal as error:
                self._holder.is_private = True
                raise StompError(f"cannot read {settings.address()}: {error}") from None

    def read(self, count: int, size: int) -> list[Delivery]:
        with as_outage(self._settings):
            subscription = self._subscriber.ready(is_hungry=True)
            return self._read_from(subscription, count, size) if subscription else []

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with as_outage(self._settings):
            self._subscriber.ack([delivery.handle for delivery in deliveries])

    def close(self) -> None:
        self._opened.close()

    def check(self) -> None:
        """Also adjusts the prefetch, so that a rule which reads nothing for a while leaves messages to others."""
        with as_outage(self._settings):
            self._subscriber.ready(is_hungry=False)

    def set_prefetch(self, count: int) -> None:
        self._state.wanted = max(1, count)

    def read_at_risk(self, size: int) -> list[Delivery]:
        if not self._subscriber.is_waiting_for_held:
            for subscription in self._subscriber.subscriptions():
                if count := subscription.count_at_risk():
                    with as_outage(self._settings):
                        return self._read_from(subscription, count, size)
        return []

    def held(self) -> list[str]:
        lines = self._subscriber.held_lines()
        return [f"{line}; {_ALL_WAIT}" for line in lines] if self._exclusive else lines

    def backlog(self) -> int | None:
        with as_outage(self._settings):
            return self._subscriber.backlog()

    def drained(self) -> bool:
        with as_outage(self._settings):
            subscriber = self._subscriber
            if subscriber.is_waiting_for_held:
                return True
            subscriber.ready(is_hungry=False)
            subscription = subscriber.current()
            if len(subscriber.subscriptions()) > 1 or (subscription and not subscription.is_idle()):
                return False
            return subscriber.is_drained(subscription)

    def _read_from(self, subscription: StompSubscription, count: int, size: int) -> list[Delivery]:
        subscriber = self._subscriber
        if not (frames := subscription.inbox.take(count, size)):
            return []
        subscriber.prefetch.note_frames(len(frames), sum([frame.size for frame in frames]))
        try:
            inspected = subscriber.inspect(subscription, frames)
        except Exception:
            subscription.put_back(frames)  # Otherwise a later cumulative ack could cover them.
            raise
        readable = self._without_held(subscription, frames, inspected) if inspected else frames
        deliveries = self._deliveries(readable, inspected, size)
        if len(deliveries) < len(readable):
            subscription.put_back(readable[len(deliveries) :])
            if self._exclusive:
                subscriber.held.clear()  # The rule has not reached the held message yet.
        subscription.hand_out({each.handle: frame.size for each, frame in zip(deliveries, readable, strict=False)})
        if has_kept_some := len(deliveries) < len(frames):
            subscriber.wake()  # There may be more behind them.
        subscriber.after_read(subscription, has_kept_some)
        return deliveries

    def _without_held(
        self, subscription: StompSubscription, frames: list[Frame], inspected: dict[str, Inspected]
    ) -> list[Frame]:
        """The frames to deliver now. The others are held, or go back to the inbox."""
        subscriber, readable = self._subscriber, []
        for index, frame in enumerate(frames):
            found = inspected.get(handle := frame.headers[subscriber.handle_header])
            if not found or isinstance(found.content, bytes):
                readable.append(frame)
                continue
            if found.content is not None:
                subscriber.held[found.message_id] = found
                if not self._exclusive and not subscription.options.cumulative:
                    subscription.held[handle] = found.room
                    continue
                subscription.is_blocked |= not self._exclusive  # A cumulative ack cannot pass a held message.
            subscription.put_back(frames[index:])
            break
        return readable

    def _deliveries(self, frames: list[Frame], inspected: dict[str, Inspected], room: int) -> list[Delivery]:
        """Stops early if inflated bodies have used up `room` bytes.

        It decodes at once. Every destination needs the fields of a STOMP message, so putting that off only adds work.
        """
        subscriber, deliveries = self._subscriber, []
        is_artemis, handle_header = subscriber.connection.is_artemis, subscriber.handle_header
        place, former_place = subscriber.place(), self._settings.former_place(is_artemis)
        decode, unique_id_of = mapping.decoder(self._settings, subscriber.connection.broker), subscriber.unique_id
        for frame in frames:
            headers = frame.headers
            handle, unique_id, is_back = headers[handle_header], unique_id_of(headers), is_redelivered(frame)
            is_compressed = is_artemis and headers.get(compression.MARK) == "true"
            stated_size = headers.get(compression.SIZE) if is_compressed else None
            delivery = Delivery(decode(frame), handle, frame.size, unique_id and f"{place} {unique_id}")
            deliveries.append(delivery)
            if inspected and (found := inspected.get(handle)) and isinstance(found.content, bytes):
                mapping.set_json_body(delivery.message, found.content)
                delivery.size += len(found.content)
            if is_back:
                delivery.at_risk = is_artemis  # It counts a delivery at each lost connection, up to an unknown limit.
                if unique_id and place != former_place:
                    delivery.former_identity = f"{former_place} {unique_id}"
            if is_compressed:
                compression.inflate(delivery, stated_size)
                if (room := room - delivery.size) < 0:
                    break
        return deliveries
