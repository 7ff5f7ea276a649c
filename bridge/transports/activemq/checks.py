"""What `check --connect` tries and asks. It leaves no message behind and takes none."""

import contextlib
from collections.abc import Iterator

from bridge.transports.activemq import artemis, classic, routing
from bridge.transports.activemq.connection import StompConnection, as_outage, private_connection
from bridge.transports.activemq.frames import StompError, StompRefusal
from bridge.transports.activemq.management import RIGHTS, Management, managing
from bridge.transports.activemq.routing import Route
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.context import TransportContext
from bridge.transports.queue import Role

# Artemis ignores the selector on a multicast queue. It then sends one message, which goes back uncounted.
_TAKE_NOTHING = {"consumer-window-size": "0", "selector": "bridge_check = 'no message has this'"}


def probe(settings: ActiveMQSettings) -> None:
    with as_outage(settings), private_connection(settings):
        pass


def check_source(settings: ActiveMQSettings, context: TransportContext) -> list[str]:
    with as_outage(settings, "source"), private_connection(settings) as connection:
        if fault := connection.broker.fault(reads_topic=settings.topic is not None):
            raise StompError(fault)
        if connection.is_artemis:
            return _check_artemis_source(connection, settings, context)
        with _trying(f"read {settings.address()}"):
            _subscribe(connection, {"destination": settings.address(), "activemq.prefetchSize": "0"})
        warnings = []
        if context.group_by == "group":
            warnings.append("Classic hides the JMS group, so only messages that a bridge sent have a `group`")
        if settings.topic is not None and not classic.may_use_temporary_queues(settings):
            warnings.append("the login may not use temporary queues, so a drain ends after a second of silence")
        return warnings


def check_destination(settings: ActiveMQSettings) -> list[str]:
    with as_outage(settings, "destination"), private_connection(settings) as connection:
        if not connection.is_artemis:
            with _trying(f"send to {settings.address()}"):
                _send(connection, {"destination": settings.address()})
            return []
        route, rival, warnings = routing.as_written(settings), None, []
        if settings.verify_routing:
            with contextlib.closing(routing.RouteCheck(connection, settings, lambda frames: None)) as check:
                route = check.route
        else:
            warnings.append("verify_routing is false, so a message that no queue takes counts as delivered")
        tolerated = () if settings.verify_routing else (StompRefusal,)
        with contextlib.suppress(*tolerated), private_connection(settings) as other, managing(other) as management:
            warnings += _artemis_warnings(management, route, "destination")
            rival = _rival_warning(management, route)
        if rival:
            return [*warnings, rival]
        with _trying(f"send to {route.destination}"):
            _send(connection, route.send_headers())
        return warnings


def _check_artemis_source(
    connection: StompConnection, settings: ActiveMQSettings, context: TransportContext
) -> list[str]:
    route, exists, rival = routing.as_written(settings), False, None
    try:
        with private_connection(settings) as other, managing(other) as management:
            route = routing.resolve(management, settings, "source")
            exists = bool(routing.queues_with(management, "name", route.queue))
            warnings = _artemis_warnings(management, route, "source")
            rival = None if exists else _rival_warning(management, route)
    except (StompRefusal, ValueError) as error:
        if settings.verify_text:
            raise StompError(f"{artemis.UNVERIFIED}: {error}") from None
        warnings = [f"without {RIGHTS}, neither the backlog nor the queue's settings can be seen"]
    if settings.topic is not None and not exists:
        # A subscription that this check made would keep messages from now on, whether or not the rule ever runs.
        warnings.append(f"the rights to create and read the subscription {route.queue} were not tried")
    elif rival:
        warnings.append(rival)
    else:
        with _trying(f"read {route.destination}"):
            to_queue = route._replace(is_qualified=route.is_qualified or settings.topic is not None)
            _subscribe(connection, to_queue.subscribe_headers() | _TAKE_NOTHING)
    if context.exclusive:
        lock = route.of_lock()
        with _trying(f"use the queue {lock.address}, which an ordered rule needs"):
            _subscribe(connection, lock.subscribe_headers() | _TAKE_NOTHING)
            _send(connection, lock.send_headers())
    return warnings


def _rival_warning(management: Management, route: Route) -> str | None:
    """Says so if using the route would create a queue that takes a share of other queues' messages.

    The check must not create such a queue: if its name is a slip, nobody will ever read it.
    """
    with contextlib.suppress(ValueError):
        queues = routing.queues_with(management, "address", route.address)
        others = [queue.name for queue in queues if queue.routing_type == routing.ANYCAST]
        is_new = route.routing_type == routing.ANYCAST and all(queue.name != route.queue for queue in queues)
        if is_new and others and routing.address_settings(management, route.address).get("autoCreateQueues", True):
            return (
                f"the address {route.address} has no queue {route.queue}; the rule would create it, and it would take "
                f"a share of the messages that go to {min(others)}, so the rights to it were not tried"
            )
    return None


def _subscribe(connection: StompConnection, headers: dict[str, str]) -> None:
    name = connection.new_name()
    connection.ask("SUBSCRIBE", {"id": name, "ack": "client-individual", **headers})
    connection.ask("UNSUBSCRIBE", {"id": name})


def _send(connection: StompConnection, headers: dict[str, str]) -> None:
    """The broker checks the right at once, and the transaction is never committed."""
    name = connection.new_name()
    connection.ask("BEGIN", {"transaction": name})
    connection.ask("SEND", {"transaction": name, "persistent": "true", **headers})
    connection.ask("ABORT", {"transaction": name})


@contextlib.contextmanager
def _trying(action: str) -> Iterator[None]:
    try:
        yield
    except StompError as error:
        raise StompError(f"cannot {action}: {error}") from None


def _artemis_warnings(management: Management, route: Route, role: Role) -> list[str]:
    try:
        return list(_losses(management, route, role))
    except ValueError as error:
        return [f"the broker does not show its settings: {error}"]


def _losses(management: Management, route: Route, role: Role) -> Iterator[str]:
    if not management.ask("broker", "persistenceEnabled"):
        yield "the broker has persistence turned off, so a restart loses every message"
    elif not management.ask("broker", "journalSyncTransactional"):
        yield "the broker confirms a commit before it is on disk (journal-sync-transactional is false)"
    policy = routing.address_settings(management, route.address)
    for key, name in ("addressFullMessagePolicy", "address-full-policy"), ("pageFullMessagePolicy", "page-full-policy"):
        if policy.get(key) == "DROP":
            yield f"{route.address} has the {name} DROP, so the broker discards what comes while it is full"
    if not policy.get("expiryAddress") and max(policy.get("expiryDelay", -1), policy.get("maxExpiryDelay", -1)) >= 0:
        yield f"{route.address} gives messages an expiry and has no expiry address, so the broker discards old ones"
    limit = policy.get("maxDeliveryAttempts", 10)
    if role == "source" and limit > 0 and not policy.get("deadLetterAddress"):
        yield f"{route.address} has no dead-letter address, so the broker discards a message after {limit} deliveries"
    queues = routing.queues_with(management, "address", route.address)
    for queue in route._replace(is_qualified=route.is_qualified or role == "source").reached(queues):
        if not queue.durable:
            yield f"{queue.name} is not durable, so a restart of the broker empties it"
        if queue.ring_size >= 0:
            yield f"{queue.name} is a ring queue, which keeps only its newest {queue.ring_size:,} messages"
        if queue.last_value or queue.last_value_key:
            yield f"{queue.name} is a last-value queue, where a message replaces an earlier one with the same key"
        if queue.purge_on_no_consumers:
            yield f"{queue.name} has purge-on-no-consumers, so it is emptied when its last consumer leaves"
