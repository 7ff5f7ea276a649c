"""Decides where reading goes on in a partition, from the group's commit and the store's position. No I/O.

Every commit of ours carries the whole position as its metadata. Kafka's tools write none, so a commit without it is an
operator's reset, while one with it may merely lag behind what was delivered.
"""

import time

import msgspec
from confluent_kafka import TopicPartition
from msgspec.structs import replace

from bridge.store.positions import Position, Reader, Saved


class CommitMetadata(msgspec.Struct, tag_field="by", tag="queue-bridge"):
    """The metadata of our commits. Later releases must go on reading it."""

    topic_id: str
    position: Position


_decode = msgspec.json.Decoder(CommitMetadata).decode


def commit_for(reader: Reader, partition: int, position: Position) -> TopicPartition:
    """The commit for this position."""
    metadata = msgspec.json.encode(CommitMetadata(reader.topic_id, position)).decode()
    return TopicPartition(reader.topic, partition, position.offset, metadata)


def metadata_of(commit: TopicPartition) -> CommitMetadata | None:
    """None if another program made this commit, also if it kept our metadata beside an offset of its own."""
    try:
        metadata = _decode(commit.metadata or "")
    except msgspec.DecodeError:
        return None
    return metadata if metadata.position.offset == commit.offset else None


def reset(offset: int, current: Position, *others: Position | None) -> Position:
    """A position from which records are delivered again. It outranks all of these, whatever the clock says."""
    reset_at = max(int(time.time() * 1000), *(before.reset_at + 1 for before in (current, *others) if before))
    return replace(current, offset=offset, leader_epoch=-1, reset_at=reset_at, began=offset, former_end=0)


def after_restore(committed: Position, stored: Position | None) -> Position:
    """The store has lost the rows and retries that came after its own position, so those records are read again."""
    if stored and stored.reset_at == committed.reset_at:
        return stored
    offset = min(committed.began, stored.offset) if stored else committed.began
    return replace(stored or Position(0), offset=offset, leader_epoch=-1, reset_at=committed.reset_at, began=offset)


def resume(partition: int, committed: Position | None, saved: Saved, *, is_fresh: bool) -> Position | None:
    """The position by our own records, or None if there are none.

    `is_fresh` if `saved` was read after `committed`. An older reading cannot show that the store has lost something.
    """
    stored = saved.positions.get(partition)
    if committed is None or (stored and stored.reset_at > committed.reset_at):
        return stored
    if is_fresh and saved.has_lost(partition, committed):
        return after_restore(committed, stored)
    if is_fresh and committed.store not in ("", saved.store):  # that store has told of the skipped records
        committed = replace(committed, skipped=stored.skipped if stored else 0, revision=0, store="")
    return stored if stored and stored.rank >= committed.rank else committed
