"""Registers an instance's rules in the store, so that each reads its own rows and no others.

A rule is refused if the name of its rows, or of a queue that it writes to, is in use for another rule. It takes over
the rows and the pause that it left under an earlier name. If it keeps order, it waits while another instance still runs
it with other settings.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from bridge.common import log
from bridge.config import Config, Rule
from bridge.config.model import staged, unstaged
from bridge.registry.profiles import profiles_of, rule_ids, summary_of
from bridge.registry.writers import read_refusal, write_refusals, written_queues
from bridge.store import alerts, counts, moves, progress, registry
from bridge.store.database import Database
from bridge.store.registry import Profile, RegisteredRule

MOVE_FOR = 0.5  # seconds that one update may spend on moving rows, since the heartbeat waits for it


class Obstacle(NamedTuple):
    """Why a rule must not work now."""

    state: str
    reason: str
    passing: bool = False  # it ends soon, with no help from an operator or another instance


class _Index:
    """A snapshot of the recorded rules and configs, and of which queues have rows."""

    def __init__(self, connection: sa.Connection) -> None:
        self.readers = registry.all_readers(connection)
        self.configs = registry.all_configs(connection)
        self.filled = {unstaged(queue) for queue in counts.queues(connection)}
        self.by_id = self._by(lambda reader: reader.rule_id)
        self.by_queue = self._by(lambda reader: reader.profile.queue)
        self.by_name = self._by(lambda reader: reader.profile.rule)

    def _by(self, key: Callable[[RegisteredRule], str]) -> dict[str, list[RegisteredRule]]:
        grouped = defaultdict(list)
        for reader in self.readers:
            grouped[key(reader)].append(reader)
        return grouped


class Registration:
    """For one config on one instance. `rules` are those of its rules that the instance runs."""

    def __init__(self, store: Database, config: Config, rules: Iterable[Rule]) -> None:
        self._store = store
        self._summary = summary_of(config)
        self._profiles = profiles_of(config)
        self._config = config
        self._rules = {rule.name: rule for rule in rules}
        self._wanted = {profile.rule: profile for profile in self._profiles if profile.rule in self._rules}
        self._obstacles: dict[str, Obstacle] = {}
        self._started: set[str] = set()  # the rules that have been free to work
        self._settled_for: object = None  # the lease and the live configs for which nothing is left to do

    def refusals(self, token: str | None) -> list[str]:
        """Why this config must not start, if it must not. Changes nothing."""
        with self._store.connect(reserved=True) as connection:
            index = _Index(connection)
        ids = rule_ids(self._profiles, index.readers)
        return list(self._refusals(ids, token, index).values())

    def _refusals(self, ids: dict[str, str], token: str | None, index: _Index) -> dict[str, str]:
        """The reason for each rule that must not start."""
        writers = {name: written_queues(self._config, rule.target) for name, rule in self._rules.items()}
        misdirected = write_refusals(self._config, writers, index.readers)
        refusals = {name: f"{self._rules[name].key}: {refusal}" for name, refusal in misdirected.items()}
        # A file that has one of this config's rules is a version of this config.
        versions = {self._summary.file, *(reader.profile.file for id in ids.values() for reader in index.by_id[id])}
        others = [config for config in index.configs if config.summary.file not in versions]
        for name, profile in self._wanted.items():
            is_new = all(reader.rule_id != ids[name] for reader in index.by_queue[profile.queue])
            taken = read_refusal(profile, others, index.filled) if is_new else None
            if refusal := _refusal(profile, ids[name], token, index) or taken:
                refusals[name] = refusal
        return refusals

    def update(self, token: str) -> dict[str, Obstacle]:
        """Brings the store up to date, and returns the rules that must not work. It is cheap if nothing has changed."""
        with self._store.connect(reserved=True) as connection:
            situation = token, registry.configs_in_force(connection)
        if situation == self._settled_for:
            return self._obstacles
        deadline = time.monotonic() + MOVE_FOR
        while True:
            with self._store.transaction(reserved=True) as connection:
                self._store.lock(connection, "readers")
                self._obstacles = self._register(connection, token)
                pending = self._take_over(connection, token)
            if not pending or not self._move(pending, token, deadline):
                break
        self._started |= self._wanted.keys() - self._obstacles.keys()
        self._settled_for = None if pending or self._obstacles else situation
        return self._obstacles

    def _register(self, connection: sa.Connection, token: str) -> dict[str, Obstacle]:
        """Records the config and the rules that are not recorded yet. Returns those that are refused."""
        registry.register_config(connection, token, self._summary)
        index = _Index(connection)
        own = [reader for reader in index.readers if reader.instance == token]
        registry.detach_readers(connection, [r for r in own if self._wanted.get(r.profile.rule) != r.profile])
        recorded = {reader.profile for reader in own}
        missing = [profile for profile in self._wanted.values() if profile not in recorded]
        ids = rule_ids(self._profiles, index.readers) if missing else {}
        pauses = progress.paused_rules(connection)
        refusals = self._refusals(ids, token, index) if missing else {}
        refused, added = {}, []
        for profile in missing:
            if refusal := refusals.get(profile.rule):
                refused[profile.rule] = Obstacle("outage", refusal)
                continue
            added.append((ids[profile.rule], profile))
            former_names = [reader.profile.rule for reader in index.by_id[ids[profile.rule]]]
            if former_names and profile.rule not in former_names:
                alerts.rename_skipped(connection, former_names[-1], profile.rule)
                if former_names[-1] in pauses:
                    progress.set_paused(connection, profile.rule, pauses[former_names[-1]])
        registry.add_readers(connection, token, added)
        return refused

    def _take_over(self, connection: sa.Connection, token: str) -> list[tuple[Profile, str]]:
        """Retires the records that this instance's rules replace. Returns each rule that has rows in another queue."""
        index, pending = _Index(connection), []
        replaced: set[RegisteredRule] = set()
        # A record says nothing any more once its instance is forgotten and its queue is empty.
        void = {r for r in index.readers if r.instance_name is None and r.profile.queue not in index.filled}
        for own in (reader for reader in index.readers if reader.instance == token):
            profile, versions = own.profile, index.by_id[own.rule_id]
            void.update(r for r in index.by_queue[profile.queue] if r.rule_id != own.rule_id and not r.live)
            if ahead := next(
                (r for r in versions if r.live and r.id < own.id and _would_break_order(profile, r.profile)), None
            ):
                self._obstacles[profile.rule] = _waiting_for(ahead)
                continue
            for former in (reader for reader in versions if not reader.live):
                queue = former.profile.queue
                in_use = any(reader.live for reader in index.by_queue[queue])
                # A database queue's rows stay under its name, since producers write to that.
                if in_use or queue not in index.filled or former.profile.in_store:
                    replaced.add(former)
                    continue
                pending.append((profile, queue))
                if profile.order or profile.rule not in self._started:
                    self._obstacles[profile.rule] = Obstacle("standby", f"taking over the rows of {queue}", True)
        names_in_use = {r.profile.rule for r in index.readers if r not in replaced} | {p.rule for p in self._profiles}
        for name in {reader.profile.rule for reader in replaced} - names_in_use:
            progress.set_paused(connection, name, None)  # the pause has followed the rule to its new name
        registry.delete_readers(connection, replaced | void)
        return pending

    def _move(self, pending: Sequence[tuple[Profile, str]], token: str, deadline: float) -> bool:
        """True if rows were moved and time is left."""
        total = 0
        for profile, old in pending:
            moved = moves.move_piece(self._store, old, profile.queue, token)
            moved += moves.move_piece(self._store, staged(old), staged(profile.queue), token)
            if moved:
                log.info("rows follow their rule", rule=profile.rule, count=moved, former_source=old)
            total += moved
            if time.monotonic() > deadline:
                return False
        return total > 0


def _waiting_for(other: RegisteredRule) -> Obstacle:
    theirs = other.profile
    version = f"as {theirs.rule}, from {theirs.queue}, in mode {theirs.order or 'shared'}"
    return Obstacle("standby", f"to keep the order, it waits while {other.instance_name} runs it {version}")


def _would_break_order(one: Profile, other: Profile) -> bool:
    """Would two versions of a rule break its order if they ran at the same time?"""
    differ = any(getattr(one, trait) != getattr(other, trait) for trait in ("rule", "queue", "order"))
    return differ and bool(one.order or other.order)


def _refusal(profile: Profile, rule_id: str, token: str | None, index: _Index) -> str | None:
    def is_running(reader: RegisteredRule) -> bool:
        return reader.is_running and reader.instance != token

    def both(other: Profile) -> str:
        return (
            f"rules.{profile.rule}: this rule of {profile.file} reads {profile.source}, "
            f"and the rule {other.rule} of {other.file} reads {other.source}"
        )

    for reader in index.by_queue[profile.queue]:
        if reader.rule_id != rule_id and (is_running(reader) or profile.queue in index.filled):
            adopt = f"; if they are one rule, stop the other and run `queue-bridge adopt {profile.rule}`"
            return (
                f"{both(reader.profile)}. The store would keep the messages of both under the name {profile.queue!r}: "
                f"give this queue another name, or this config a [store] of its own{adopt}"
            )
    for reader in index.by_name[profile.rule]:
        if reader.rule_id != rule_id and is_running(reader) and (profile.order or reader.profile.order):
            return f"{both(reader.profile)}. Only one ordered rule of a name can be active in a store: rename one"
    return None
