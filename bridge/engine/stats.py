"""A rule's counts, gathered in memory as reports and counters until the heartbeat writes them."""

import threading
import time
import uuid
from bisect import bisect_left
from collections import Counter

from bridge.common import log
from bridge.store.progress import DrainReport

LINGER = 1.0  # seconds of quiet that end a drain, so that a trickle is not a report for each message
COUNTS = ("delivered", "duplicates", "dropped", "retried", "dead")
BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)  # seconds from taking a message to its delivery
BUCKET_NAMES = (*(f"within {limit:g}" for limit in BUCKETS), "within inf")
TOTAL_TIME = "microseconds"  # of all deliveries


class RuleStats:
    def __init__(self, rule: str, instance: str) -> None:
        self.rule = rule
        self.instance = instance
        self.totals: Counter[str] = Counter()  # since the start
        self.started: float | None = None  # of the drain under way
        self._lock = threading.Lock()
        self._unwritten: Counter[str] = Counter()
        self._drain: Counter[str] = Counter()
        self._id = ""
        self._last = 0.0
        self._ended: list[DrainReport] = []

    @property
    def done(self) -> int:
        """Messages that the rule has finished with since the start."""
        return sum(self.totals[name] for name in COUNTS if name != "retried")

    def begin(self) -> None:
        if self.started is None:
            with self._lock:
                self._id, self._drain, self.started = uuid.uuid4().hex, Counter(), time.time()
        self._last = time.time()

    def add(self, name: str, count: int, seconds: float | None = None) -> None:
        self.begin()
        with self._lock:
            for counter in (self.totals, self._drain, self._unwritten):
                counter[name] += count
            if seconds is not None:
                self._unwritten[BUCKET_NAMES[bisect_left(BUCKETS, seconds)]] += count
                self._unwritten[TOTAL_TIME] += int(seconds * 1e6 * count)

    def end(self, status: str | None = None) -> None:
        """Ends the drain: without a status, only once it has been quiet for a while; with "", by how it went."""
        if self.started is None or (status is None and time.time() - self._last < LINGER):
            return
        with self._lock:
            report = self._report(status or ("failures" if self._drain["retried"] or self._drain["dead"] else "ok"))
            self.started = None
            if not self._drain:
                return
            self._ended.append(report)
            del self._ended[:-1000]  # while the store is away
        seconds = (report.ended_at - report.started_at) / 1000
        log.info("drained", rule=self.rule, **self._drain, seconds=seconds, status=report.status)

    def _report(self, status: str) -> DrainReport:
        counts = dict.fromkeys(COUNTS, 0) | self._drain
        times = int((self.started or 0) * 1000), int(self._last * 1000)
        return DrainReport(self._id, self.rule, self.instance, *times, counts, status)

    def unwritten(self) -> tuple[Counter[str], list[DrainReport]]:
        with self._lock:
            running = [self._report("running")] if self.started and self._drain and self._unwritten else []
            return self._unwritten.copy(), [*self._ended, *running]

    def written(self, counts: Counter[str], reports: list[DrainReport]) -> None:
        with self._lock:
            self._unwritten -= counts
            self._ended = [report for report in self._ended if report not in reports]
