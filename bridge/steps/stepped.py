"""Takes messages through a rule's steps, and hands the results to its writer."""

import threading
import traceback
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from bridge.common import log
from bridge.contracts import NOT_STARTED, WINDOW, Delivery, Done, Limits, Outcome, Report
from bridge.errors import Down, OutageError, Reject, describe
from bridge.message import Message
from bridge.steps.base import Edit, SlowStep, Step
from bridge.steps.split import MAX_CHILDREN, SecuredChildren, Split, children_of
from bridge.tasks.base import one_line, presentable
from bridge.transports.kit.blocking import BlockingDestination
from bridge.transports.kit.writer import Writer


class _Job(msgspec.Struct, eq=False):
    """One delivery on its way through the steps.

    Steps work on `parts`, and never on the delivery itself, so a recall can give that back at once and ignore what
    comes of the parts later. There is one part until a step splits or drops it. A child has a fingerprint.
    """

    delivery: Delivery
    parts: list[Delivery]
    in_step: int = 0  # parts that a slow step has yet to answer for
    is_ready: bool = False  # it has passed all the steps


class Stepped:
    """Has the methods of the Writer that it stands in front of. Each try starts from the message as it was read.

    Each slow step has `consumers` threads, and the edits after it run on those threads. The children of a split pass
    each step together, so none is written before all have passed.

    With one consumer, messages reach the writer in order. `ordered` keeps that so with several, at the price that a
    slow message holds up those behind it. Either way a message that fails steps aside.
    """

    def __init__(
        self, steps: Sequence[Step], writer: Writer, consumers: int, ordered: bool, *, children_singly: bool = False
    ) -> None:
        self._writer = writer
        self._consumers, self._ordered, self._children_singly = consumers, ordered, children_singly
        self._pools: list[BlockingDestination] = []  # one for each slow step
        self._edits: list[list[Edit]] = [[]]  # before the first slow step, and after each
        for step in steps:
            if isinstance(step, SlowStep):
                self._pools.append(step.pool(consumers))
                self._edits.append([])
            elif isinstance(step, Edit):
                self._edits[-1].append(step)
        self._lock = threading.RLock()  # guards all below, and gives the writer one call at a time
        self._jobs: OrderedDict[_Job, None] = OrderedDict()
        self._halted = False  # after an outage in a step, nothing is handed on until the worker's recall
        self._splits: dict[Delivery, Split] = {}  # by each child that is with the writer
        self._child_outcomes: deque[tuple[Delivery, Outcome]] = deque()
        self._straggling: set[Split] = set()  # tries that an outage or a recall ended with children in flight
        self._awaits_stragglers = False  # ready jobs are held back, since one is the next try of such a parent
        self._secured = SecuredChildren()
        self._children_each = 1.0  # how many messages the steps have made of one, of late

    def open(self, report: Report, wake: Callable[[], None]) -> None:
        self._report, self._wake, self._halted = report, wake, False
        try:
            self._writer.open(self._on_written, wake)
            for number, pool in enumerate(self._pools):
                pool.open(partial(self._on_stepped, number))
        except BaseException:
            self.close()
            raise

    def write(self, deliveries: Sequence[Delivery]) -> None:
        jobs = [_Job(each, [Delivery(each.taken, size=each.size)]) for each in deliveries]
        with self._lock:
            self._jobs.update(dict.fromkeys(jobs))
        self._run_edits(0, jobs)

    def _run_edits(self, number: int, jobs: Sequence[_Job]) -> None:
        """Applies the edits before the slow step of that number, and goes on to that step, or else to the writer."""
        passed: list[_Job] = []
        dropped: list[_Job] = []
        for job in jobs:
            for edit in self._edits[number]:
                try:
                    self._apply(job, edit.apply)
                except Exception as error:
                    self._finish([job], _rejection(edit, error))
                    break
            else:
                (passed if job.parts else dropped).append(job)
        self._finish(dropped, Done.DROPPED)
        with self._lock:
            passed = [job for job in passed if job in self._jobs]
            if number == len(self._pools):
                return self._hand_on(passed)
            for job in passed:
                job.in_step = len(job.parts)
                for part in job.parts:
                    part.handle, part.alone = job, job.delivery.alone
            self._pools[number].write([part for job in passed for part in job.parts])

    def _apply(self, job: _Job, step: Callable[[Message], Message | list[Message]]) -> None:
        if len(job.parts) != 1:
            self._take_results(job, [step(part.message) for part in job.parts])
        elif isinstance(result := step(job.parts[0].message), Message):  # the usual case, which needs no new list
            job.parts[0].decoded = result
        else:
            self._take_results(job, [result])

    def _take_results(self, job: _Job, results: list[Message | list[Message]]) -> None:
        """Replaces each part by what a step has made of it. Raises Reject."""
        parts = []
        for part, result in zip(job.parts, results, strict=True):
            if isinstance(result, Message):
                part.decoded = result
                parts.append(part)
            elif len(parts) + len(result) > MAX_CHILDREN:
                raise Reject(f"it splits into more than the limit of {MAX_CHILDREN:,} messages")
            elif result:
                parts += children_of(part.fingerprint or job.delivery.key, result)
        job.parts = parts

    def _on_stepped(self, number: int, parts: Sequence[Delivery], outcome: Outcome) -> None:
        """Called on a thread of the slow step of that number."""
        jobs = [part.handle for part in parts]
        for part in parts:
            part.handle = None  # or only the garbage collector could free the job and its parts
        try:
            if outcome is Done.DELIVERED:
                self._go_past_step(number, jobs)
            elif not self._finish(jobs, outcome) and isinstance(outcome, OutageError):
                self._pools[number].recall()  # it has halted over a message that was recalled, so nobody else will
        except Exception as error:  # after a fault of ours, these messages must not stay without an outcome
            log.exception("internal error")
            self._report([job.delivery for job in dict.fromkeys(jobs)], Down(f"internal error: {describe(error)}"))

    def _go_past_step(self, number: int, jobs: list[_Job]) -> None:
        """A job is in the list once for each of its parts that has passed the slow step of that number."""
        passed = []
        with self._lock:
            for job in jobs:
                job.in_step -= 1
            complete = [job for job in dict.fromkeys(jobs) if not job.in_step and job in self._jobs]
        for job in complete:
            try:
                self._take_results(job, [_result_of(part) for part in job.parts])
                passed.append(job)
            except Reject as error:
                self._finish([job], error)
        self._run_edits(number + 1, passed)

    def _finish(self, jobs: Sequence[_Job], outcome: Outcome) -> bool:
        """Reports an outcome that the steps have decided. False if all these jobs had one already."""
        with self._lock:
            deliveries = [job.delivery for job in jobs if self._jobs.pop(job, False) is None]
            if deliveries:
                self._halted |= isinstance(outcome, OutageError)
                self._report(deliveries, outcome)
                self._hand_on([])
        return bool(deliveries)

    def _hand_on(self, ready: list[_Job]) -> None:
        """Writes the jobs that have passed all the steps, as far as their order allows."""
        for job in ready:
            job.is_ready = True
        if self._halted:
            return
        if self._ordered:
            ready = []
            for job in self._jobs:
                if not job.is_ready:
                    break
                ready.append(job)
        elif self._awaits_stragglers:
            ready = [job for job in self._jobs if job.is_ready]
        self._awaits_stragglers = self._would_repeat_children(ready)
        if self._awaits_stragglers:
            return
        results = []
        for job in ready:
            del self._jobs[job]
            delivery, first = job.delivery, job.parts[0]
            if first.fingerprint:
                results += self._begin_split(delivery, job.parts)
            else:
                delivery.original, delivery.decoded = delivery.taken, first.decoded
                results.append(delivery)
        if ready:
            made = sum([len(job.parts) for job in ready]) / len(ready)
            self._children_each = max(made, (self._children_each + made) / 2)
        if results:
            self._writer.write(results)

    def _would_repeat_children(self, jobs: list[_Job]) -> bool:
        if not self._straggling:
            return False
        parents = {split.parent.key for split in self._straggling}
        return any(job.delivery.key in parents for job in jobs)

    def _begin_split(self, parent: Delivery, children: list[Delivery]) -> list[Delivery]:
        for child in children:
            child.identity, child.alone, child.fetch = parent.identity, parent.alone, parent.fetch
        split = Split(parent, children, self._secured.of(parent, len(children)), self._children_singly)
        return self._go_on(split, split.outcome())

    def _go_on(self, split: Split, outcome: Outcome | None) -> list[Delivery]:
        """Reports the parent's outcome, if there is one. Returns the children to write next."""
        if isinstance(outcome, Done):
            self._secured.forget(split.parent)
        if outcome is not None:
            self._report([split.parent], outcome)
        if split.has_stragglers:
            self._straggling.add(split)
        else:
            self._straggling.discard(split)
        children = split.next_children()
        self._splits.update(dict.fromkeys(children, split))
        return children

    def _on_written(self, deliveries: Sequence[Delivery], outcome: Outcome) -> None:
        """Called on a driver's thread, which must not wait for the lock. So children's outcomes wait for `advance`."""
        if self._splits:
            children = [(delivery, outcome) for delivery in deliveries if delivery in self._splits]
            deliveries = [delivery for delivery in deliveries if delivery not in self._splits]
            self._child_outcomes += children
            self._wake()
        if deliveries:
            self._report(deliveries, outcome)

    def advance(self) -> bool:
        """As `Writer.advance`. The outcome of a child is progress too, even while its parent has none."""
        with self._lock:
            moved, following = self._writer.advance() or bool(self._child_outcomes), []
            while self._child_outcomes:
                child, outcome = self._child_outcomes.popleft()
                if split := self._splits.pop(child, None):
                    if split.is_over and isinstance(outcome, OutageError):
                        self._writer.recall()  # the writer has halted, and the worker will not hear of this outage
                    following += self._go_on(split, split.note(child, outcome))
            if following:
                self._writer.write(following)
            if moved and self._awaits_stragglers:
                self._hand_on([])
            return moved

    def recall(self) -> None:
        with self._lock:
            self._writer.recall()
            for split in set(self._splits.values()):
                split.recall()
            self._finish(list(self._jobs), NOT_STARTED)
            self._halted = False
            for pool in self._pools:
                pool.recall()

    def close(self) -> None:
        with self._lock:
            self._jobs.clear()
        for pool in self._pools:
            pool.close()
        self._writer.close()
        self._splits.clear()
        self._straggling.clear()

    def check(self) -> None:
        with self._lock:
            self._writer.check()

    @property
    def limits(self) -> Limits:
        """The window is enough for the slowest part, with a few more for those that are in the others meanwhile."""
        every = [self._writer.limits, *(pool.limits for pool in self._pools)]
        window = min(limits.window for limits in every) + self._consumers * len(self._pools)
        window = min(window, max(self._consumers, int(WINDOW / self._children_each)))  # children need memory too
        return Limits(window, stall_timeout=sum(limits.stall_timeout for limits in every))


def _result_of(part: Delivery) -> Message | list[Message]:
    """What a slow step has made of the part."""
    return part.message if part.children is None else part.children


def _rejection(edit: Edit, error: Exception) -> Reject:
    step = edit.key.rpartition(".")[2]
    if isinstance(error, Reject):
        return Reject(one_line(f"{step}: {error}"))
    return Reject(one_line(f"{step}: {type(error).__name__}: {error}"), detail=presentable(traceback.format_exc()))
