"""Where each Kafka reader stands in each partition. Kafka forgets that when a group expires or is deleted."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from bridge.store import alerts, rows, schema
from bridge.store.database import Database

_TEXTS = ("cluster", "consumer_group", "topic", "topic_id", "rule")
_NUMBERS = ("next_offset", "leader_epoch", "gap_from", "reset_at", "began", "former_end", "skipped", "revision")
table = sa.table(
    "bridge_positions",
    *(sa.column(name, sa.Text) for name in _TEXTS),
    *(sa.column(name, sa.BigInteger) for name in ("partition_id", *_NUMBERS)),
)
upgraded = sa.table("bridge_upgraded", sa.column("rule", sa.Text))


class Reader(NamedTuple):
    """A consumer group on one topic. Neither the rule's name nor the cluster's URL is part of it."""

    cluster: str
    consumer_group: str
    topic: str
    topic_id: str  # empty while the topic does not exist, and on a service that has no topic ids


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """A reader's place in one partition."""

    offset: int  # every record before it is secured
    leader_epoch: int = -1  # of the last record; Kafka tells by this whether the log has been cut short
    gap_from: int = 0  # the offset after that record, if only transaction markers and the like have followed it
    reset_at: int = 0  # the time of the last reset or seek; records get new keys with each one
    began: int = 0  # the offset at which reading began, at first or with that reset
    former_end: int = 0  # 0.1.0 may have read the records before this offset
    skipped: int = 0  # how many records Kafka has deleted unread, in all
    revision: int = 0  # how often the store had saved this partition's position; a restored store has a lower count
    store: str = ""  # the id of that store

    @property
    def rank(self) -> tuple[int, int]:
        """Of two positions, the later one has the higher rank."""
        return self.reset_at, self.offset


class Saved(NamedTuple):
    """What the store has of one reader."""

    store: str
    positions: dict[int, Position]

    def has_lost(self, partition: int, position: Position) -> bool:
        """Did this store once save more than it has now? Then it has been restored from a backup."""
        found = self.positions.get(partition)
        return position.store == self.store and position.revision > (found.revision if found else 0)


class Past(NamedTuple):
    """What the store knows of a reader besides its positions."""

    in_cluster: bool = False  # the group has read, or waited for, a topic of this name in this cluster
    elsewhere: bool = False  # the rule has read one in another cluster
    upgraded: bool = False  # 0.1.0 has run on this store
    rule_upgraded: bool = False  # and it ran this rule


def _key(reader: Reader) -> dict[str, str]:
    return {name: rows.storable(text) for name, text in reader._asdict().items()}


def _read(connection: sa.Connection, reader: Reader) -> Saved:
    store = str(connection.scalar(sa.select(schema.store.c.id)))
    columns = [table.c[name] for name in ("partition_id", *_NUMBERS)]
    found = connection.execute(sa.select(*columns).filter_by(**_key(reader)))
    return Saved(store, {row[0]: msgspec.structs.replace(Position(*row[1:]), store=store) for row in found})


def load(database: Database, reader: Reader) -> Saved:
    with database.connect() as connection:
        return _read(connection, reader)


def past(database: Database, reader: Reader, rule: str) -> Past:
    key = _key(reader)
    namesakes = sa.select(table.c.cluster, table.c.rule).filter_by(consumer_group=key["consumer_group"])
    with database.connect() as connection:
        readers = connection.execute(namesakes.filter_by(topic=key["topic"]).distinct()).all()
        former = set(connection.scalars(sa.select(upgraded.c.rule).where(upgraded.c.rule.in_(["", "*", rule]))))
    return Past(
        in_cluster=any(row.cluster == key["cluster"] for row in readers),
        elsewhere=any(row.rule == rule for row in readers),
        upgraded=bool(former),
        rule_upgraded=bool(former - {""}),
    )


def begin(database: Database, reader: Reader, rule: str, positions: Mapping[int, Position]) -> Saved:
    """Saves the positions of partitions that have none. If two instances begin at once, the first one counts."""
    with database.transaction() as connection:
        saved = _locked(database, connection, reader)
        for partition in positions.keys() - saved.positions.keys():
            _write(connection, reader, rule, saved, partition, positions[partition])
        connection.execute(sa.delete(upgraded).where(upgraded.c.rule == rule))
    return saved


def advance(database: Database, reader: Reader, rule: str, positions: Mapping[int, Position]) -> Saved:
    """Saves each position that is later than the store's, and raises an alert for records that were deleted unread."""
    with database.transaction() as connection:
        saved = _locked(database, connection, reader)
        for partition, position in positions.items():
            before = saved.positions.get(partition)
            if saved.has_lost(partition, position) or (before and before.rank >= position.rank):
                continue
            _write(connection, reader, rule, saved, partition, position)
            if (skipped := position.skipped - (before.skipped if before else 0)) > 0:
                reason = f"Kafka deleted them from topic {reader.topic} before they were read"
                alerts.note_skipped(database, connection, rule, skipped, reason)
    return saved


def note_deleted(database: Database, reader: Reader, rule: str, count: int) -> None:
    """Raises the alert for records that were still unread when their topic was deleted."""
    with database.transaction() as connection:
        reason = f"topic {reader.topic} was deleted before they were read"
        alerts.note_skipped(database, connection, rule, count, reason)


def _locked(database: Database, connection: sa.Connection, reader: Reader) -> Saved:
    database.lock(connection, f"positions {reader!a}")
    return _read(connection, reader)


def _write(
    connection: sa.Connection, reader: Reader, rule: str, saved: Saved, partition: int, position: Position
) -> None:
    before = saved.positions.get(partition)
    position = saved.positions[partition] = msgspec.structs.replace(
        position, revision=before.revision + 1 if before else 1, store=saved.store
    )
    key = {**_key(reader), "partition_id": partition}
    values = {"rule": rule, **dict(zip(_NUMBERS, msgspec.structs.astuple(position), strict=False))}
    if before:
        connection.execute(sa.update(table).filter_by(**key).values(values))
    else:
        connection.execute(sa.insert(table).values(key | values))
