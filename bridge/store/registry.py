"""What instances record of their configs, so that they can tell whose rows are whose and how their configs differ."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy import BigInteger, Text

from bridge.store.processes import has_died
from bridge.store.schema import instances, now

T = TypeVar("T")
i = instances
configs = sa.table(
    "bridge_configs",
    sa.column("id", BigInteger),
    sa.column("instance", Text),
    sa.column("registered_at", BigInteger),
    sa.column("summary", Text),
)
readers = sa.table(
    "bridge_readers",
    sa.column("id", BigInteger),
    sa.column("instance", Text),  # null once a reload has taken the rule from that instance
    sa.column("rule_id", Text),
    sa.column("profile", Text),
)


class ConfigSummary(msgspec.Struct, frozen=True):
    """What other instances need to know of a config. It holds no secret."""

    host: str
    path: str
    digest: str  # equal for two configs with the same queues, topics and rules
    read: list[str]  # the store's names of the queues that its rules read
    unread: list[str]  # its database queues in the store that only other programs read
    topics: dict[str, dict[str, str | None]]  # the filter of each subscription of each topic

    @property
    def file(self) -> str:
        return f"{self.host}:{self.path}"


class Profile(msgspec.Struct, frozen=True):
    """The traits by which a rule is recognised after its config has been edited. It holds no secret."""

    rule: str
    queue: str  # the name of its rows in the store
    in_store: bool  # its source is that database queue itself
    file: str
    text: str  # a digest of its settings as they are written, with variables not filled in
    source: str
    source_name: str  # the queue's name on its server
    handling: str  # a digest of its steps and of its task's settings
    target: str  # a digest of the address of its destination or task
    target_name: str  # the same digest, but without the server of a destination queue
    viewpoint: str  # a digest of the host and of its address for the store
    order: str | None  # its mode and group_by; None if it keeps no order


class RegisteredConfig(NamedTuple):
    id: int
    instance: str
    live: bool
    summary: ConfigSummary


class RegisteredRule(NamedTuple):
    """A rule as one instance runs or ran it. The record outlives the instance, and then says whose the rows are."""

    id: int
    rule_id: str  # stays the same through renames and edits
    profile: Profile
    instance: str | None
    instance_name: str | None
    live: bool  # its instance's lease has not ended, so it may still have claims
    is_running: bool  # and that instance is not known to have died


def _encode(value: msgspec.Struct) -> str:
    return json.dumps(msgspec.structs.asdict(value))  # in ASCII, which can hold any path


def _decode(text: str, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)


def _with_instance(table: sa.TableClause, *columns: Any) -> "sa.Select[*tuple[Any, ...]]":
    joined = table.outerjoin(i, i.c.id == table.c.instance)
    return sa.select(table.c.id, *columns).select_from(joined).order_by(table.c.id)


_LIVE = sa.and_(i.c.id.is_not(None), i.c.ended.is_(None))
_IN_FORCE = _with_instance(configs, configs.c.instance, _LIVE).where(
    _LIVE | (configs.c.registered_at > sa.bindparam("since", type_=BigInteger))
)


def configs_in_force(connection: sa.Connection, since: int = 2**62) -> list[tuple[Any, ...]]:
    """The id, instance and liveness of each config that is running or was registered after `since`. It is cheap."""
    return [tuple(row) for row in connection.execute(_IN_FORCE, {"since": since})]


def all_configs(connection: sa.Connection) -> list[RegisteredConfig]:
    """Oldest first."""
    found = connection.execute(_with_instance(configs, configs.c.instance, _LIVE, configs.c.summary))
    return [RegisteredConfig(id, owner, bool(live), _decode(text, ConfigSummary)) for id, owner, live, text in found]


def register_config(connection: sa.Connection, token: str, summary: ConfigSummary) -> None:
    """Replaces what this instance registered before, and what ended instances did of the same file or config."""
    known = all_configs(connection)
    if any(config.instance == token and config.summary == summary for config in known):
        return
    outdated = [
        config.id
        for config in known
        if config.instance == token
        or (not config.live and (config.summary.file == summary.file or config.summary.digest == summary.digest))
    ]
    pruned = configs.c.instance.not_in(sa.select(i.c.id))
    connection.execute(sa.delete(configs).where(configs.c.id.in_(outdated) | pruned))
    connection.execute(sa.insert(configs).values(instance=token, registered_at=now, summary=_encode(summary)))


def all_readers(connection: sa.Connection) -> list[RegisteredRule]:
    """Oldest first."""
    r = readers
    columns = r.c.rule_id, r.c.profile, r.c.instance, i.c.name, _LIVE, i.c.machine, i.c.pid
    found = connection.execute(_with_instance(r, *columns))
    return [
        RegisteredRule(
            id, rule_id, _decode(text, Profile), token, name, bool(live), bool(live) and not has_died(machine, pid)
        )
        for id, rule_id, text, token, name, live, machine, pid in found
    ]


def add_readers(connection: sa.Connection, token: str, profiles: Iterable[tuple[str, Profile]]) -> None:
    """Each profile comes with its rule's id."""
    if rows := [{"instance": token, "rule_id": rule_id, "profile": _encode(profile)} for rule_id, profile in profiles]:
        connection.execute(sa.insert(readers), rows)


def detach_readers(connection: sa.Connection, gone: Iterable[RegisteredRule]) -> None:
    _for_each(connection, sa.update(readers).values(instance=None), gone)


def delete_readers(connection: sa.Connection, gone: Iterable[RegisteredRule]) -> None:
    _for_each(connection, sa.delete(readers), gone)


def _for_each(connection: sa.Connection, statement: sa.Update | sa.Delete, chosen: Iterable[RegisteredRule]) -> None:
    if ids := [{"reader": reader.id} for reader in chosen]:
        connection.execute(statement.where(readers.c.id == sa.bindparam("reader")), ids)
