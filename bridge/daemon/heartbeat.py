"""Once a second: tells the store how the rules are doing, and learns of pauses and of who holds which rule."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from bridge.common import log
from bridge.daemon.rules import RunningRule
from bridge.engine.permit import Permit
from bridge.errors import BridgeError
from bridge.registry.registration import Obstacle, Registration
from bridge.store import progress
from bridge.store.lease import Lease
from bridge.store.progress import Control, WorkerState

TELL_AGAIN = 5.0  # seconds; a store that was restored, or failed over to a standby, may have lost what it was told


class Heartbeat:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.database = lease.database
        self.rules: dict[str, RunningRule] = {}  # replaced, never changed, since other threads read it
        self._registration: Registration | None = None
        self._lock = threading.Lock()
        self._told: dict[str, WorkerState] = {}
        self._told_under: str | None = None
        self._tell_again_at = 0.0
        self._first_seen: dict[str, int | None] = {}  # other holders' renewal times
        self._store_fault: str | None = None

    def add(self, started: dict[str, RunningRule], registration: Registration) -> None:
        """`registration` is that of the config that the instance runs from now on."""
        with self._lock:
            self.rules, self._registration = self.rules | started, registration

    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(min(1.0, self.lease.seconds / 6)):
            self.beat()

    def observe(self) -> None:
        """Updates each rule's state and logs what changed. Never waits for the store."""
        if self.lease.fault != self._store_fault:
            if self.lease.fault:
                log.warning("store outage", reason=self.lease.fault)
            else:
                log.info("store is back")
            self._store_fault = self.lease.fault
        for name, running in self.rules.items():
            before = running.state
            after = running.state = running.judge(before)
            if after.state in ("outage", "stalled"):
                if (after.state, after.reason) != (before.state, before.reason) and after.reason != self._store_fault:
                    log.warning(after.state, rule=name, reason=after.reason)
            elif before.state in ("outage", "stalled"):
                log.info("recovered", rule=name)
            elif after.state != before.state and {after.state, before.state} != {"running", "idle"}:
                if after.reason:
                    log.info(after.state, rule=name, reason=after.reason)
                else:
                    log.info("active", rule=name)
            if after.held > before.held:
                log.warning("messages held at the source", rule=name, reason=after.reason)

    def beat(self) -> None:
        with self._lock, suppress(BridgeError):  # the lease meets the same fault, and `observe` logs it
            if (token := self.lease.token) and not self.lease.fault:
                self._update_permits(token)
                self._publish(token, self.rules.values())

    def retire(self, gone: Sequence[RunningRule], *, forget: bool) -> None:
        """Writes the last counts of rules that have stopped, and lets other instances have them."""
        with self._lock, suppress(BridgeError):
            self.rules = {name: running for name, running in self.rules.items() if running not in gone}
            if token := self.lease.token:
                self._publish(token, gone, forget=forget)
                for running in gone:
                    if running.permit.is_holder() and not any(worker.is_alive() for worker in running.workers):
                        progress.let_go(self.database, token, running.rule.name)

    def _obstacles(self, token: str) -> dict[str, Obstacle] | None:
        """None if the store will not register the rules, as when its disk is full. Those at work then go on."""
        try:
            return self._registration.update(token) if self._registration else {}
        except BridgeError as error:
            for permit in (running.permit for running in self.rules.values()):
                is_outdated = permit.rule.settings.mode != "shared" and permit.standing.registered_under != token
                if is_outdated or not permit.standing.is_known:
                    permit.update(obstacle=Obstacle("outage", str(error)))
            return None

    def _update_permits(self, token: str) -> None:
        obstacles = self._obstacles(token)  # first, since a pause may follow a rule to its new name
        controls = progress.controls(self.database)
        limited = [name for name, running in self.rules.items() if running.rule.settings.rate_limit]
        sharers = progress.sharers(self.database, limited, token) if limited else {}
        for name, running in self.rules.items():
            permit, control = running.permit, controls.get(name) or Control(name, None, None, None, None)
            before = permit.blocked(exclusive=False), permit.blocked(exclusive=True)
            permit.update(paused_by=control.paused_by, sharers=1 + sharers.get(name, 0))
            if obstacles is not None:
                permit.update(obstacle=obstacles.get(name), registered_under=token, is_known=True)
            may_hold = not (permit.is_taken() or permit.standing.obstacle) and permit.standing.registered_under == token
            if permit.needs_holder and may_hold:
                self._try_to_hold(permit, control, token)
            if before != (permit.blocked(exclusive=False), permit.blocked(exclusive=True)):
                running.wake()

    def _try_to_hold(self, permit: Permit, control: Control, token: str) -> None:
        """Makes this instance the one that runs the rule, unless another is."""
        if control.holder == token or (not control.holder and progress.hold(self.database, token, permit.rule.name)):
            permit.update(held_under=token, holder=None, holder_lives=False)
        else:
            first_seen = self._first_seen.setdefault(control.holder or "", control.holder_seen_at)
            lives = first_seen != control.holder_seen_at
            permit.update(held_under=None, holder=control.holder_name, holder_lives=lives)

    def _publish(self, token: str, rules: Iterable[RunningRule], *, forget: bool = False) -> None:
        if token != self._told_under or time.monotonic() > self._tell_again_at:
            self._told, self._told_under, self._tell_again_at = {}, token, time.monotonic() + TELL_AGAIN
        states: dict[str, WorkerState | None] = {}
        amounts: Counter[tuple[str, str]] = Counter()
        unwritten = []
        for running in rules:
            name = running.rule.name
            if forget or running.state != self._told.get(name):
                states[name] = None if forget else running.state
            counts, reports = running.stats.unwritten()
            if counts or reports:
                amounts.update({(name, counter): amount for counter, amount in counts.items()})
                unwritten.append((running.stats, counts, reports))
        if states or unwritten:
            progress.publish(self.database, token, states, amounts, [r for _, _, reports in unwritten for r in reports])
        for stats, counts, reports in unwritten:
            stats.note_written(counts, reports)
        self._told = {name: state for name, state in (self._told | states).items() if state}
