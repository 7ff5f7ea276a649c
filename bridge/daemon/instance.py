"""An instance: starts the rules, and follows signals until it is told to stop or has drained."""

import gc
import math
import os
import queue
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bridge.common import log
from bridge.common.secrets import restore_environment
from bridge.common.supervisor import Supervisor, in_background, start_thread
from bridge.config import Config, Rule
from bridge.config.aliases import with_store_aliases
from bridge.config.loader import code_faults, housekeeping_rules, unresolved
from bridge.daemon.drain import Drain
from bridge.daemon.heartbeat import Heartbeat
from bridge.daemon.maintenance import Maintenance
from bridge.daemon.rules import RunningRule, signature
from bridge.daemon.systemd import Notifier
from bridge.engine.plan import Plan, Planner
from bridge.engine.status import Stop
from bridge.engine.worker import Worker
from bridge.errors import BridgeError, ConfigError, Down
from bridge.registry.registration import Registration
from bridge.store import progress
from bridge.store.databases import COMPARE_WITHIN, Databases
from bridge.transports.context import TransportContext

CLOSE_WITHIN = 6.0  # seconds after stop_timeout, for connections and processes
SIGN_OFF_WITHIN = 3.0  # and then for writing the last counts to the store and ending the leases
EXIT_WITHIN = 3.0  # and then for the interpreter to end
DEAD_AFTER = 120.0  # seconds; once a worker has been silent for this long, systemd's watchdog hears nothing more


class Change(NamedTuple):
    """A config that is ready to be run."""

    config: Config
    rules: list[Rule]  # all that this instance runs of it
    planned: dict[str, list[Plan]]  # those of them that do not run yet in this form
    signatures: dict[str, bytes]  # of the planned ones; made early, since a secret may be gone by their start
    registration: Registration


class Daemon:
    """`load` reads the config, now and at each reload. `patterns` choose among its rules."""

    def __init__(
        self,
        load: Callable[[], Config],
        instance: str | None = None,
        patterns: Sequence[str] = (),
        *,
        drain: bool = False,
    ) -> None:
        self.config = load()
        self.name = instance or f"{socket.gethostname()}-{os.getpid()}"
        self.on_tick: Callable[[], None] = lambda: None
        self.on_reload: Callable[[Config], None] = lambda config: None
        self._load = load
        self._patterns = patterns
        self._choose(self.config)
        self._commands: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe to use from a signal handler
        self._stopped = threading.Event()
        self._notifier = Notifier()
        self._note = ""
        self._stopping = self._reload_wanted = False
        self._change: Future[None] | None = None  # the start or a reload, while it is under way
        self._compare_at = 0.0
        self._store_at = self.config.store.location()
        self.databases = Databases(self.config.store, self.name)
        self.context = TransportContext(self.databases)
        self._supervisor = Supervisor()  # before the first thread starts
        self.heartbeat = Heartbeat(self.databases.lease(self.config.store.url))
        self.maintenance = Maintenance(self.config, self.databases)
        self.drain = Drain(self.maintenance, self.config.daemon.drain_patience) if drain else None

    def _choose(self, config: Config) -> list[Rule]:
        rules = [*config.select(self._patterns), *housekeeping_rules(config)]
        if faults := unresolved([config.store.url, *(secret for rule in rules for secret in rule.secrets())]):
            raise ConfigError(*faults)
        return rules

    @property
    def running(self) -> list[RunningRule]:
        return list(self.heartbeat.rules.values())

    @property
    def workers(self) -> list[Worker]:
        return [worker for running in self.running for worker in running.workers]

    @property
    def _stop_limit(self) -> float:
        return self.config.daemon.stop_timeout + CLOSE_WITHIN + SIGN_OFF_WITHIN + EXIT_WITHIN

    def handle_signals(self) -> None:
        def handle(number: int, frame: object) -> None:
            if number != signal.SIGHUP and not self._stopping:
                # The alarm ends the process even if a driver or a full pipe blocks its exit.
                # The tasks' processes then end by themselves.
                signal.alarm(math.ceil(self._stop_limit))
            self._commands.put(number)

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, handle)
        # If our parent left this signal ignored, every child process would seem to succeed.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def stop(self) -> None:
        """May be called from any thread."""
        self._commands.put(signal.SIGTERM)

    def run(self) -> list[RunningRule]:
        """Returns the rules as they ended."""
        self._begin(self._start_up)
        try:
            while self._tick():
                pass
        finally:
            ended = self._shut_down()
        return ended

    def _begin(self, change: Callable[[], None]) -> None:
        """A change may wait for a silent store, so it has a thread, and signals and the watchdog do not wait for it."""
        self._change = in_background(change)
        self._change.add_done_callback(lambda _: self._commands.put(0))

    def _tick(self) -> bool:
        command = 0
        with suppress(queue.Empty):
            command = self._commands.get(timeout=0.02 if self.drain else 0.5)
        if command in (signal.SIGTERM, signal.SIGINT):
            return False
        self._supervisor.check()
        self._reload_wanted |= command == signal.SIGHUP
        self.heartbeat.observe()
        if self._change and self._change.done():
            self._change.result()
            self._change = None
            self._notifier.status(self._summary(), "READY=1")
        if self._reload_wanted and not self._change:
            self._reload_wanted = False
            self._notifier.reloading()
            self._begin(self._reload)
        if not self._change and time.monotonic() > self._compare_at:
            self._compare_at = time.monotonic() + 1
            # A database that could not be reached at the start may since have turned out to be the store.
            if (identified := self._identified(self.config, timeout=0)) is not self.config:
                self._begin(lambda: self._apply(self._prepare(identified)))
        if all(time.monotonic() - worker.status.turned_at < DEAD_AFTER for worker in self.workers):
            self._notifier.send("WATCHDOG=1")
        if self._change:
            self._notifier.needs(30)  # a migration takes as long as the store is large
            return True
        self._notifier.status(self._summary())
        self.on_tick()
        return not (self.drain and self.drain.is_over(self.workers))

    def _summary(self) -> str:
        states = Counter(running.state.state for running in self.running)
        trouble = next((r for r in self.running if r.state.state in ("outage", "stalled")), None)
        parts = [
            ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "no rules",
            f"{trouble.rule.name}: {trouble.state.reason}" if trouble else "",
            self._note,
        ]
        return "; ".join(filter(None, parts))

    def _start_up(self) -> None:
        self.heartbeat.lease.tried.wait()
        with suppress(Down):  # an outage is no reason not to start; a store from a newer release is
            self.databases.store.prepare()
        change = self._prepare(self._identified(self.config))
        self.config = self.maintenance.config = change.config
        self._start(change)
        start_thread("heartbeat", partial(self.heartbeat.run, self._stopped))
        start_thread("maintenance", partial(self.maintenance.run, self._stopped))
        gc.freeze()  # collections need not walk the modules and the config again and again
        log.info("started", instance=self.name, rules=len(self.config.select(self._patterns)))

    def _identified(self, config: Config, timeout: float = COMPARE_WITHIN) -> Config:
        ends = (end for rule in config.select(self._patterns) for end in (rule.source, rule.target))
        return with_store_aliases(config, self.databases.store_aliases(config.outside_urls(ends), timeout))

    def _prepare(self, config: Config, check: Callable[[list[Rule]], list[str]] = lambda fresh: []) -> Change:
        """Plans the rules that are new or changed, and starts nothing. Raises ConfigError, also for `check`."""
        rules, lease = self._choose(config), self.heartbeat.lease
        signatures = {running.rule.name: running.signature for running in self.running}
        fresh = [rule for rule in rules if signatures.get(rule.name) != signature(rule)]
        registration, faults = Registration(self.databases.store, config, rules), check(fresh)
        if not faults and not lease.fault:
            with suppress(Down):  # the heartbeat asks again once the store is back
                faults = registration.refusals(lease.token)
        if faults:
            raise ConfigError(*faults)
        planner = Planner(config, self.context, drain=self.drain is not None)
        planned = {rule.name: planner.plan(rule) for rule in fresh}
        return Change(config, rules, planned, {rule.name: signature(rule) for rule in fresh}, registration)

    def _start(self, change: Change) -> None:
        after_crash: set[str] = set()
        if not self.heartbeat.lease.fault:
            with suppress(BridgeError):
                after_crash = progress.rules_after_crash(self.databases.store)
        started = {name: RunningRule(plans, change.signatures[name]) for name, plans in change.planned.items()}
        self.heartbeat.add(started, change.registration)
        self.heartbeat.beat()  # so that a paused rule never starts, and a crash leaves a trace of what was running
        for name, running in started.items():
            for worker in running.workers:
                if not self._stopping:  # a stop that comes later finds the worker among the heartbeat's rules
                    worker.start(after_crash=name in after_crash)

    def _stop(self, rules: Sequence[RunningRule], hurry: Callable[[], bool] = lambda: False) -> None:
        workers = [worker for running in rules for worker in running.workers]
        deadline = time.monotonic() + self.config.daemon.stop_timeout
        for worker in workers:
            worker.send(Stop(deadline))
        for worker in workers:
            while worker.is_alive() and time.monotonic() < deadline + CLOSE_WITHIN:
                worker.join(0.1)
                self._notifier.send("WATCHDOG=1")
                if hurry():
                    deadline = time.monotonic()
                    for other in workers:
                        other.send(Stop(deadline))
            if worker.is_alive():
                log.warning("did not stop in time; its unsettled messages will come again", rule=worker.plan.rule.name)

    def _reload(self) -> None:
        environment = dict(os.environ)
        try:
            config = self._load()
            self._choose(config)
            if self.config.queues and not config.queues:  # what a failed or half-done save leaves
                raise ConfigError(f"{config.path}: has no queues; to stop every rule, stop the service")
            if config.store != self.config.store or config.store.location() != self._store_at:
                raise ConfigError("store: a change here needs a restart")
            change = self._prepare(self._identified(config), code_faults)
            self.on_reload(change.config)
        except BridgeError as error:
            # The running rules read their variables again at each reconnect, and the env file has just set them.
            restore_environment(environment)
            for fault in str(error).splitlines():
                log.error("reload refused; the old config stays", fault=fault)
            self._note = f"reload refused: {error}"
            self._notifier.answer_reload(str(error), done=False)
            return self._release_databases()
        before, wanted = set(self.heartbeat.rules), {rule.name for rule in change.rules}
        self._apply(change)
        changes = {"added": wanted - before, "changed": change.planned.keys() & before, "removed": before - wanted}
        unchanged = len(wanted) - len(change.planned)
        log.info("reloaded", **{kind: sorted(names) for kind, names in changes.items()}, unchanged=unchanged)
        self._note = "reloaded: " + ", ".join(f"{len(names)} {kind}" for kind, names in changes.items())
        self._notifier.answer_reload(self._note, done=True)

    def _apply(self, change: Change) -> None:
        kept = {rule.name for rule in change.rules} - change.planned.keys()
        leaving = [running for running in self.running if running.rule.name not in kept]
        self._stop(leaving)
        self.heartbeat.retire(leaving, forget=True)
        for running in leaving:
            if successor := change.planned.get(running.rule.name):
                successor[0].permit.inherit(running.permit)
        self.config = self.maintenance.config = change.config
        self._start(change)
        self._release_databases()

    def _release_databases(self) -> None:
        config = self.config
        read = config.outside_urls(running.rule.source for running in self.running)
        self.databases.release_unused(read, config.outside_urls(config.queues.values()))

    def _shut_down(self) -> list[RunningRule]:
        self._notifier.status("stopping", "STOPPING=1")
        self._notifier.needs(self._stop_limit + 1)
        self._stopping = True
        ended = self.running
        self._stop(ended, hurry=lambda: not self._commands.empty() and self._commands.get() == signal.SIGINT)
        self._stopped.set()

        def sign_off() -> None:
            self.heartbeat.retire(ended, forget=False)
            self.databases.close()

        start_thread("sign-off", sign_off).join(SIGN_OFF_WITHIN)
        log.info("stopped", instance=self.name)
        return ended
