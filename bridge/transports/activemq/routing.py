"""Finds the Artemis queue that a name in the config means, and makes sure that what is sent there reaches a queue.

Artemis sends to an address, and reads from a queue, which may have another name than its address. It confirms a message
that no queue takes, and discards it. Over STOMP it also creates a queue that is named like the address, even if the
address has a queue already; the two then take turns.
"""

import json
from typing import Any, NamedTuple

import msgspec

from bridge.transports.activemq.connection import FrameHandler, StompConnection, error_text
from bridge.transports.activemq.frames import Frame, StompError, StompRefusal
from bridge.transports.activemq.management import RIGHTS, Management, answer_in, managing
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.queue import Role

ANYCAST, MULTICAST = "ANYCAST", "MULTICAST"
_MAX_QUEUES = 1000
_NO_SUBSCRIPTION = "it has no subscription yet (a rule that reads the topic creates one when it first runs)"
_UNCHECKED = "to send all the same and let the broker discard what no queue takes, set verify_routing = false"
_UNVERIFIED = f"Artemis does not tell whether a queue takes the messages (that needs {RIGHTS}; {_UNCHECKED})"


class RoutingError(StompError):
    """The name in the config does not lead to one queue that can be used."""


class BrokerQueue(msgspec.Struct, rename="camel"):
    """One row of the broker's `listQueues`."""

    id: int
    name: str
    address: str
    routing_type: str
    filter: str
    durable: bool
    enabled: bool
    auto_created: bool
    purge_on_no_consumers: bool
    consumer_count: int
    ring_size: int
    last_value: bool
    last_value_key: str

    @property
    def full_name(self) -> str:
        return f"{self.address}::{self.name}"

    def refusal(self) -> str | None:
        """Why the queue takes no message at all now."""
        if not self.enabled:
            return f"{self.name} is disabled"
        if self.purge_on_no_consumers and not self.consumer_count:
            return f"{self.name} has purge-on-no-consumers and no consumer"
        return None


class _QueueListing(msgspec.Struct):
    data: list[BrokerQueue]


class Route(NamedTuple):
    address: str
    queue: str  # What a source reads. A destination reaches only this queue if the route is qualified.
    routing_type: str
    is_qualified: bool = False

    @property
    def destination(self) -> str:
        return f"{self.address}::{self.queue}" if self.is_qualified else self.address

    def send_headers(self) -> dict[str, str]:
        return {"destination": self.destination, "destination-type": self.routing_type}

    def subscribe_headers(self) -> dict[str, str]:
        return {"destination": self.destination, "subscription-type": self.routing_type}

    def of_lock(self) -> "Route":
        """The queue through which ordered rules agree which of them reads this one."""
        return Route(name := f"queue-bridge.lock.{self.queue}", name, ANYCAST)

    def reached(self, queues: list[BrokerQueue]) -> list[BrokerQueue]:
        """Those of the address's queues that a message on this route is offered to."""
        if self.is_qualified:
            return [queue for queue in queues if queue.name == self.queue]
        return [queue for queue in queues if queue.routing_type == self.routing_type]


def as_written(settings: ActiveMQSettings) -> Route:
    """The route to use when the broker cannot be asked."""
    name = settings.physical_name
    if settings.topic is not None:
        return Route(name, f"{settings.owner}.{settings.subscription}", MULTICAST)
    address, separator, queue = name.partition("::")
    return Route(address, queue or name, ANYCAST, bool(separator))


def _listing(field: str, value: str) -> tuple[str, str, list[Any]]:
    condition = json.dumps({"field": field, "operation": "EQUALS", "value": value})
    return "broker", "listQueues", [condition, 1, _MAX_QUEUES]


def _queues_in(answer: str) -> list[BrokerQueue]:
    return msgspec.json.decode(answer, type=_QueueListing, strict=False).data  # The broker writes every value as text.


def queues_with(management: Management, field: str, value: str) -> list[BrokerQueue]:
    return _queues_in(management.ask(*_listing(field, value)))


def address_settings(management: Management, address: str) -> dict[str, Any]:
    """Leaves out the settings that have their default."""
    return msgspec.json.decode(management.ask("broker", "getAddressSettingsAsJSON", [address]), type=dict[str, Any])


def resolve(management: Management, settings: ActiveMQSettings, role: Role) -> Route:
    """Raises RoutingError, with the form that works, or what `Management.ask` raises."""
    route = as_written(settings)
    neighbours = queues_with(management, "address", route.address)
    if settings.topic is not None:
        return _resolve_topic(management, route, role)
    anycast = [queue for queue in neighbours if queue.routing_type == ANYCAST]
    found = [queue for queue in neighbours if queue.name == route.queue] or queues_with(management, "name", route.queue)
    if found and route.is_qualified and found[0].address != route.address:
        raise RoutingError(f"the queue {route.queue} is on another address; write name = {found[0].full_name!r}")
    if found and found[0] in anycast and not route.is_qualified:
        # A queue that the broker made by itself beside the owner's is most likely a mistake. It gets only a share of
        # the address's messages, so a source would miss the rest, and a destination would split what it sends.
        if found[0].auto_created and len(anycast) > 1:
            raise RoutingError(_choice(route, anycast))
        return route
    if found:
        return _to_queue(found[0], role)
    if route.is_qualified:
        return route
    if len(anycast) == 1:
        return _to_queue(anycast[0], role)
    if anycast and (role == "source" or address_settings(management, route.address).get("autoCreateQueues", True)):
        raise RoutingError(_choice(route, anycast))
    if not anycast and _routing_types(management, route.address) == [MULTICAST]:
        other = f", or name = {neighbours[0].full_name!r} for one of its queues" if neighbours else ""
        raise RoutingError(f"{route.address} is a multicast address; write topic = {route.address!r}{other}")
    return route


def _resolve_topic(management: Management, route: Route, role: Role) -> Route:
    types = _routing_types(management, route.address)
    if types == [ANYCAST]:
        raise RoutingError(f"{route.address} is an anycast address, not a topic; write name = {route.address!r}")
    if role == "destination":
        return route
    for queue in queues_with(management, "name", route.queue):
        if queue.address != route.address:
            raise RoutingError(f"{route.queue} is a subscription to {queue.address}; give this one another name")
    # Where the address has both types, the broker would ignore the subscription and read the anycast queue.
    return route._replace(is_qualified=ANYCAST in types)


def _routing_types(management: Management, address: str) -> list[str]:
    try:
        return list(management.ask(f"address.{address}", "routingTypes"))
    except ValueError:  # The address does not exist.
        return []


def _to_queue(queue: BrokerQueue, role: Role) -> Route:
    if role == "source" and queue.routing_type == MULTICAST and not queue.durable:
        raise RoutingError(
            f"{queue.full_name} is not durable, so the broker would delete it when a STOMP consumer leaves"
        )
    return Route(queue.address, queue.name, queue.routing_type, is_qualified=True)


def _choice(route: Route, queues: list[BrokerQueue]) -> str:
    forms = " or ".join(sorted(repr(queue.full_name) for queue in queues)[:5])
    return f"the address {route.address} has several queues that share its messages; write name = {forms}"


def _sure_queues(route: Route, queues: list[BrokerQueue]) -> set[int]:
    """The ids of the queues that are sure to take every message on the route. Raises RoutingError if there is none."""
    offered = route.reached(queues)
    refusals = [reason for queue in offered if (reason := queue.refusal())]
    sure = {queue.id for queue in offered if not queue.filter and not queue.refusal()}
    # Anycast queues take turns, and one that takes nothing still uses up its turn.
    if sure and not (refusals and route.routing_type == ANYCAST):
        return sure
    filters = [f"{queue.name} has the filter {queue.filter!r:.100}" for queue in offered if queue.filter]
    nobody = _NO_SUBSCRIPTION if route.routing_type == MULTICAST else "it has no queue"
    reason = (refusals or filters or [nobody])[0]
    raise RoutingError(f"no queue is sure to take what is sent to {route.destination}: {reason}; {_UNCHECKED}")


class RouteCheck:
    """Asks, between a batch's last SEND and its COMMIT, whether a queue was there to take the whole batch.

    The broker's count of unrouted messages cannot serve: 2.40 counts a message that every filter turned down as routed.
    """

    def __init__(self, connection: StompConnection, settings: ActiveMQSettings, handler: FrameHandler) -> None:
        """Raises StompError if messages could be discarded. `handler` gets the frames for `passed`."""
        try:
            with managing(connection) as management:
                self.route = resolve(management, settings, "destination")
                queues = queues_with(management, "address", self.route.address)
        except (StompRefusal, ValueError) as error:
            raise StompRefusal(f"{_UNVERIFIED}: {error}") from None
        # A missing queue is no fault yet, since the first SEND may create it.
        is_missing = settings.topic is None and not self.route.reached(queues)
        self._sure = set() if is_missing else _sure_queues(self.route, queues)
        self._management = Management(connection, handler)

    def ask(self) -> None:
        self._management.send(*_listing("address", self.route.address))

    def passed(self, frame: Frame) -> bool | None:
        """False if the batch must be sent again, and None if the frame does not tell. Raises StompError."""
        if frame.command == "ERROR":
            raise StompRefusal(f"{_UNVERIFIED}: {error_text(frame)}")
        if not self._management.is_answer(frame):
            return None
        try:
            queues = _queues_in(answer_in(frame))
        except ValueError as error:
            raise StompError(f"{_UNVERIFIED}: {error}") from None
        before, self._sure = self._sure, _sure_queues(self.route, queues)
        if before:  # A queue with a new id may have been made after the batch was routed.
            return bool(before & self._sure)
        return all(queue.auto_created for queue in self.route.reached(queues))

    def close(self) -> None:
        self._management.close()
