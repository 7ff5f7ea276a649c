"""Idempotency keys for queues on a broker, which cannot take part in the store's transaction."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import unquote

from bridge.contracts import Delivery
from bridge.errors import BridgeError, DeliveryError, Down
from bridge.store import enqueue
from bridge.store.databases import Databases
from bridge.transports.database.destination import Conflict
from bridge.transports.queue import Queue

Failures = dict[Delivery, DeliveryError]


def place_of(queue: Queue) -> str:
    """Where a queue is on its broker. The hosts and the login are left out, since they have many spellings."""
    return f"{unquote(queue.url.address().path).strip('/')} {queue.place('destination').partition(' ')[2]}"


class Receipts:
    """Remembers in the store which idempotency keys have been posted to one queue.

    A receipt is written after the broker's confirmation, so a crash in between can repeat a message but not lose it.

    It holds for one `place`, so a key is new again once the config sends that name's messages somewhere else.
    """

    def __init__(self, databases: Databases, scope: str, keep: float, place: str = "") -> None:
        self._databases = databases
        self._scope = scope
        self._keep = keep
        self._place = place

    def once(self, deliveries: Sequence[Delivery], send: Callable[[Sequence[Delivery]], Failures]) -> Failures:
        """Sends the deliveries that have no key or a new one. A known key with other content fails as a Conflict."""
        keys = {d: enqueue.receipt_key(f"{self._scope} at {self._place}", d.key) for d in deliveries if d.content}
        if not keys:
            return send(deliveries)
        # The receipts that 0.1.0 stored name no place.
        stored_as = {enqueue.receipt_key(self._scope, d.key): key for d, key in keys.items()}
        try:
            with self._databases.store.connect() as connection:
                found = enqueue.contents_of(connection, [*keys.values(), *stored_as])
        except BridgeError as error:
            return send([d for d in deliveries if d not in keys]) | dict.fromkeys(keys, Down(str(error)))
        known = {stored_as.get(key, key): content for key, content in found.items()}
        first = {key: d for d, key in reversed(keys.items()) if key not in known}
        failures = send([d for d in deliveries if d not in keys or first.get(keys[d]) is d])
        sent = {key: d.content for key, d in first.items() if d.content and d not in failures}
        if sent:
            with suppress(BridgeError), self._databases.store.transaction() as connection:  # the broker has them anyway
                enqueue.first_times(connection, list(sent), self._keep, sent)
        known |= sent
        for delivery, key in keys.items():
            if key not in known:
                failures[delivery] = failures[first[key]]
            elif known[key] != delivery.content:
                failures[delivery] = Conflict()
        return failures
