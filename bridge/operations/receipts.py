"""Idempotency keys for queues on a broker, which cannot take part in the store's transaction."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from bridge.contracts import BridgeError, Delivery, Down, Setback
from bridge.engine.databases import Databases
from bridge.store import enqueue
from bridge.transports.database.destination import Conflict

Failures = dict[Delivery, Setback]


class Receipts:
    """A receipt is written only after the broker's confirmation: a crash in between can repeat, but never lose."""

    def __init__(self, databases: Databases, scope: str, keep: float) -> None:
        self._databases = databases
        self._scope = scope
        self._keep = keep

    def once(self, deliveries: Sequence[Delivery], send: Callable[[Sequence[Delivery]], Failures]) -> Failures:
        """Sends those that have no key or a new one."""
        keys = {d: enqueue.receipt_key(self._scope, d.key) for d in deliveries if d.content}
        if not keys:
            return send(deliveries)
        try:
            with self._databases.store.connect() as connection:
                known = enqueue.contents_of(connection, list(keys.values()))
        except BridgeError as error:
            return send([d for d in deliveries if d not in keys]) | dict.fromkeys(keys, Down(str(error)))
        first = {key: d for d, key in reversed(keys.items()) if key not in known}
        failures = send([d for d in deliveries if d not in keys or first.get(keys[d]) is d])
        sent = {key: d.content for key, d in first.items() if d.content and d not in failures}
        if sent:
            with suppress(BridgeError), self._databases.store.transaction() as connection:  # they are durable anyway
                enqueue.first_times(connection, list(sent), self._keep, sent)
        known |= sent
        for delivery, key in keys.items():
            if key not in known:
                failures[delivery] = failures[first[key]]
            elif known[key] != delivery.content:
                failures[delivery] = Conflict()
        return failures
