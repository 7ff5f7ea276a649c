"""A rule's counters and drain reports, gathered in memory until the heartbeat writes them to the store."""

import threading
import time
import uuid
from bisect import bisect_left
from collections import Counter

from bridge.common import log
from bridge.engine.events import Event, Fate
from bridge.store.progress import DrainReport

LINGER = 1.0  # seconds of quiet that end a drain, so that a trickle is not a report for each message
MAX_UNWRITTEN = 1000  # reports that are kept while the store is away
COUNTS = ("delivered", "duplicates", "dropped", "retried", "dead")
BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)  # seconds from reading a message to its delivery
BUCKET_NAMES = (*(f"within {limit:g}" for limit in BUCKETS), "within inf")
TOTAL_TIME = "microseconds"  # of all deliveries


class RuleStats:
    """Listens to the events of a rule's workers. A drain is a stretch of work without a pause, and gets one report."""

    def __init__(self, rule: str, instance: str) -> None:
        self.rule = rule
        self.instance = instance
        self.totals: Counter[str] = Counter()  # since the start
        self._lock = threading.Lock()
        self._unwritten: Counter[str] = Counter()
        self._ended: list[DrainReport] = []
        self._drain: Counter[str] = Counter()
        self._drain_id = ""
        self._began_at: float | None = None  # of the drain under way
        self._active_at = 0.0

    @property
    def done(self) -> int:
        """Messages that the rule has finished with since the start."""
        return sum(self.totals[name] for name in COUNTS if name != "retried")

    @property
    def is_draining(self) -> bool:
        return self._began_at is not None

    def begin_drain(self) -> None:
        """Begins a drain, unless one is under way."""
        if self._began_at is None:
            with self._lock:
                self._drain_id, self._drain, self._began_at = uuid.uuid4().hex, Counter(), time.time()
        self._active_at = time.time()

    def listen(self, event: Event) -> None:
        self.begin_drain()
        name, count = event.fate.value, len(event.deliveries)
        with self._lock:
            for counter in (self.totals, self._drain, self._unwritten):
                counter[name] += count
            if event.fate is Fate.DELIVERED:
                seconds = time.monotonic() - event.deliveries[0].fetch.at
                self._unwritten[BUCKET_NAMES[bisect_left(BUCKETS, seconds)]] += count
                self._unwritten[TOTAL_TIME] += int(seconds * 1e6 * count)

    def end_drain_if_quiet(self) -> None:
        if time.time() - self._active_at >= LINGER:
            self.end_drain()

    def end_drain(self, status: str | None = None) -> None:
        """Without a status, the report says "ok" or "failures", by how the drain went."""
        if self._began_at is None:
            return
        with self._lock:
            report = self._report(status or ("failures" if self._drain["retried"] or self._drain["dead"] else "ok"))
            self._began_at = None
            if not self._drain:
                return
            self._ended.append(report)
            del self._ended[:-MAX_UNWRITTEN]
        seconds = (report.ended_at - report.started_at) / 1000
        log.info("drained", rule=self.rule, **self._drain, seconds=seconds, status=report.status)

    def _report(self, status: str) -> DrainReport:
        counts = dict.fromkeys(COUNTS, 0) | self._drain
        times = int((self._began_at or 0) * 1000), int(self._active_at * 1000)
        return DrainReport(self._drain_id, self.rule, self.instance, *times, counts, status)

    def unwritten(self) -> tuple[Counter[str], list[DrainReport]]:
        with self._lock:
            running = [self._report("running")] if self.is_draining and self._drain and self._unwritten else []
            return self._unwritten.copy(), [*self._ended, *running]

    def note_written(self, counts: Counter[str], reports: list[DrainReport]) -> None:
        """Takes what `unwritten` gave, once the store has it."""
        with self._lock:
            self._unwritten -= counts
            self._ended = [report for report in self._ended if report not in reports]
