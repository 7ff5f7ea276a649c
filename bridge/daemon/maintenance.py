"""Expiry, alerts, counts and pruning. Every instance does all of these, so none depends on another."""

import threading
import time
from contextlib import suppress

from bridge.common import log
from bridge.common.display import plural, span
from bridge.config import Config
from bridge.config.model import ALERTS, staged
from bridge.errors import BridgeError
from bridge.registry.orphans import by_queue, orphans
from bridge.store import alerts, counts, overview, sweeps
from bridge.store.alerts import Condition
from bridge.store.counts import Counts
from bridge.store.databases import Databases

PRUNE_EVERY = 60.0
VACUUM_EVERY = 10.0  # or longer, so that it takes a twentieth of the time at most
GRACE = 600.0  # seconds after a start in which no receipt is pruned, since a long stop is followed by redeliveries


class Maintenance:
    def __init__(self, config: Config, databases: Databases) -> None:
        self.config = config
        self.database = databases.store
        self._databases = databases
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._census_at = self._prune_at = 0.0
        self._vacuum_at = self._started + VACUUM_EVERY

    def run(self, stopped: threading.Event) -> None:
        while True:
            try:
                self.look()
                with suppress(BridgeError):
                    self._tidy()
            except Exception:
                log.exception("internal error")
            if stopped.wait(self._rest()):
                return

    def _rest(self) -> float:
        """Seconds between looks: a quarter of the shortest clock, within bounds."""
        clocks = [clock for queue in self.config.queues.values() for clock in (queue.overdue_after, queue.expire_after)]
        quarters = [clock / 4 for clock in (*clocks, self.config.alerts.outage_after) if clock]
        return max(0.1, min([5.0, *quarters]))

    def look(self) -> None:
        with self._lock, suppress(BridgeError):  # a store outage is logged once, by the heartbeat
            self._expire()
            self._alert()

    def _expire(self) -> None:
        config = self.config
        readers = {rule.queue: rule.name for rule in config.rules.values()}
        for name, queue in config.queues.items():
            if queue.expire_after:
                stored = config.stored_as(name)
                error = f"expired: not delivered within {span(queue.expire_after)}"
                for rows in (stored, staged(stored)):
                    rule, discard = readers.get(stored, ""), queue.on_expiry == "delete"
                    if total := sweeps.expire(self.database, rows, queue.expire_after, rule, error, discard=discard):
                        log.warning("expired", queue=name, count=total, on_expiry=queue.on_expiry)

    def _alert(self) -> None:
        config = self.config
        by_rows = counts.of_all(self.database)
        found, conditions = by_queue(by_rows), orphans(self.database, config, by_rows)
        escalated = {rule.dead_of for rule in config.rules.values()}
        for name, counted in found.items():
            # Dead letters that a rule reads are its work, unless it leaves them lying.
            if counted.dead and (name not in escalated or (counted.oldest_dead or 0) > config.alerts.outage_after):
                text = f"{name} has {plural(counted.dead, 'dead letter')}"
                conditions.append(Condition("dead", name, text, counted.dead))
        watched = {config.stored_as(name): queue.overdue_after for name, queue in config.queues.items()}
        for name, limit in watched.items():
            counted = found.get(name, Counts())
            if limit and (counted.oldest or 0) > limit:
                waiting = counted.backlog + counted.retrying
                text = f"{name} is overdue: of {waiting:,} waiting, the oldest has waited {span(counted.oldest or 0)}"
                conditions.append(Condition("overdue", name, text, waiting))
        for worker in overview.in_trouble(self.database, config.alerts.outage_after):
            conditions.append(Condition("outage", worker.rule, f"{worker.rule} is not moving: {worker.reason}"))
        to = ALERTS if config.alerts.to else None
        for status, alert in alerts.reconcile(self.database, conditions, watched.keys(), config.alerts.repeat, to):
            (log.info if status == "cleared" else log.error)(f"alert {status}", kind=alert.kind, text=alert.text)

    def _tidy(self) -> None:
        store, now = self.config.store, time.monotonic()
        if now > self._census_at:
            counts.take_census(self.database)
            self._census_at = now + min(counts.CENSUS_LASTS / 2000, 200 * (time.monotonic() - now))
        if now > self._prune_at:
            self._prune_at = now + min(PRUNE_EVERY, store.dedupe_window / 4, store.keep_reports / 4)
            self.prune(receipts=now - self._started > min(GRACE, store.dedupe_window))
        if now > self._vacuum_at:
            for database in self._databases.in_use():
                with suppress(BridgeError):
                    sweeps.vacuum(database)
            self._vacuum_at = now + max(VACUUM_EVERY, 20 * (time.monotonic() - now))

    def prune(self, *, receipts: bool) -> None:
        for database in self._databases.in_use() if receipts else ():
            with suppress(BridgeError):
                sweeps.prune_receipts(database)
        config = self.config
        for database in list(self._databases.leases):
            with suppress(BridgeError):  # the role of a queue's database need not have the right to delete leases
                sweeps.prune_leases(database, config.store.keep_reports)
        with suppress(BridgeError):
            sweeps.prune_records(self.database, config.store.keep_reports, [*config.rules, *config.topics])
