"""Finds a reader's positions in Kafka and in the store, for reading, `peek`, `seek` and the backlog alike."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from bridge.common import log
from bridge.common.supervisor import in_background
from bridge.errors import BridgeError, Down
from bridge.store import positions
from bridge.store.database import NoStore
from bridge.store.positions import Past, Position, Reader, Saved
from bridge.transports.context import TransportContext
from bridge.transports.kafka.cluster import TIMEOUT, Cluster, OffsetRange, TopicInfo
from bridge.transports.kafka.resume import commit_for, metadata_of, reset, resume
from bridge.transports.kafka.settings import KafkaQueue

STORE_TIMEOUT = 2.0  # seconds to wait for the store where reading can go on without it


class PartitionState(NamedTuple):
    """A reader in one partition."""

    position: Position
    log: OffsetRange  # what the partition holds
    stored: Position | None
    committed: Position | None  # by the group's commit, if that is ours
    is_foreign: bool  # another program made the group's commit: an operator's tool, or 0.1.0
    is_restored: bool  # the store has lost what it once saved

    @property
    def unread(self) -> OffsetRange:
        start, end = self.log
        return OffsetRange(self.position.offset if start <= self.position.offset <= end else start, end)


class Locator:
    """Remembers what the store last said, so that a rule that has started can reconnect while the store is down.

    Methods raise KafkaException or BridgeError. Without a context there is no store, and only the commits count.
    """

    def __init__(self, queue: KafkaQueue, context: TransportContext | None) -> None:
        self.queue = queue
        self.context = context
        self.left_unread = "", 0  # a topic id, and how much of that topic was unread when the source last closed
        self._saved: dict[Reader, Saved] = {}
        self._past: Past | None = None

    def reader(self, cluster: Cluster, topic: TopicInfo | None) -> Reader:
        return Reader(cluster.id, self.queue.group, self.queue.name, topic.id if topic else "")

    def locate(
        self, cluster: Cluster, topic: TopicInfo, timeout: float = TIMEOUT, *, ask_store: bool = True
    ) -> dict[int, PartitionState]:
        """For each partition. Changes nothing."""
        reader = self.reader(cluster, topic)
        commits = cluster.committed(self.queue, topic.partitions, timeout)
        markers = {n: marker for n, commit in commits.items() if (marker := metadata_of(commit))}
        is_fresh = ask_store and self._ask_store(reader, can_do_without=bool(markers))
        saved, past = self._saved.get(reader, Saved("", {})), self._past or Past()
        logs = cluster.ranges(reader.topic, topic.partitions, timeout)

        foreign = commits.keys() - markers.keys()
        is_new = not (markers or past.in_cluster)
        starts = {n: 0 if past.in_cluster else log.start for n, log in logs.items()}
        if is_new and not (foreign or past.elsewhere) and self.queue.start == "latest":
            starts = cluster.stable_ends(reader.topic, topic.partitions)
        is_inherited = is_new and (past.rule_upgraded or (past.upgraded and bool(foreign)))

        located = {}
        for n, (start, end) in logs.items():
            stored, marker = saved.positions.get(n), markers.get(n)
            # A consumer that has not noticed yet commits its place in a deleted topic to the new one of that name.
            committed = marker.position if marker and marker.topic_id == topic.id else None
            if n not in foreign:
                first = Position(starts[n], began=starts[n], former_end=end if is_inherited else 0)
                position = resume(n, committed, saved, is_fresh=is_fresh) or first
            elif stored:
                # Unread records that Kafka has deleted stay ahead of the position, so that they raise their alert.
                oldest = min(start, stored.offset)
                position = reset(min(max(oldest, commits[n].offset), end), stored)
            elif past.upgraded:
                position = Position(commits[n].offset, began=commits[n].offset, former_end=end)
            else:
                position = reset(commits[n].offset, Position(0))
            is_restored = is_fresh and committed is not None and saved.has_lost(n, committed)
            located[n] = PartitionState(position, logs[n], stored, committed, n in foreign, is_restored)
        return located

    def _ask_store(self, reader: Reader, *, can_do_without: bool) -> bool:
        """False if the store did not answer, and its last answer or the commits must do."""
        if (context := self.context) is None:
            return False
        can_do_without |= self._past is not None
        asked = in_background(
            lambda: (
                positions.past(context.store, reader, context.rule),
                positions.load(context.store, reader),
            )
        )
        try:
            self._past, self._saved[reader] = asked.result(STORE_TIMEOUT if can_do_without else TIMEOUT)
        except NoStore:
            return False
        except (BridgeError, TimeoutError) as error:
            if can_do_without:
                return False
            cause = str(error) or "it gives no answer"
            raise Down(f"only the store can tell where to read topic {reader.topic}: {cause}") from None
        return True

    def begin(self, cluster: Cluster, topic: TopicInfo | None) -> None:
        """Fixes where reading starts in partitions that have no position, before any of them is assigned.

        Otherwise, with start = "latest", each restart before the first record would skip to a newer end.
        """
        cluster.confirm_id(self.queue.name)
        if cluster.fault:
            raise Down(f"{self.queue.key}: {cluster.fault}")
        reader = self.reader(cluster, topic)
        self.require_id(topic)
        self.alert_if_deleted(reader)
        if topic is None:  # all that the topic will ever hold is new
            self._begin_in_store(reader, {0: Position(0)})
            return
        located = self.locate(cluster, topic)
        new = {n: at.position for n, at in located.items() if not (at.stored or at.committed or at.is_foreign)}
        if len(new) == len(located) and self._past and self._past.in_cluster:
            log.info("the topic is new, so it is read from its beginning", queue=self.queue.label)
        if new or not any(at.stored for at in located.values()):
            saved = self._begin_in_store(reader, new)
        if new:
            cluster.commit(self.queue, [commit_for(reader, n, saved.get(n, position)) for n, position in new.items()])

    def alert_if_deleted(self, reader: Reader) -> None:
        """Raises the alert if the topic that the source last read is gone, and had unread records."""
        (topic_id, count), self.left_unread = self.left_unread, ("", 0)
        if count and topic_id != reader.topic_id and (context := self.context):
            log.error("the topic was deleted before all its records were read", queue=self.queue.label, records=count)
            with suppress(BridgeError, TimeoutError):  # with the store down, the log has to do
                asked = in_background(lambda: positions.note_deleted(context.store, reader, context.rule, count))
                asked.result(STORE_TIMEOUT)

    def require_id(self, topic: TopicInfo | None) -> None:
        if topic and not topic.id and self.queue.require_topic_id:
            raise Down(
                f"{self.queue.key}: this cluster gives topic {self.queue.name} no id, as Kafka does from 2.8 on, so "
                "records would be skipped if the topic were deleted and made again; upgrade the cluster, or accept "
                "that with require_topic_id = false"
            )

    def _begin_in_store(self, reader: Reader, new: Mapping[int, Position]) -> dict[int, Position]:
        if (context := self.context) is None:
            return {}
        with suppress(BridgeError, TimeoutError):  # the commit has them meanwhile, and they are saved when assigned
            asked = in_background(lambda: positions.begin(context.store, reader, context.rule, new))
            self._saved[reader] = asked.result(STORE_TIMEOUT)
            self._past = (self._past or Past())._replace(in_cluster=True)
        return self._saved.get(reader, Saved("", {})).positions

    def start_of(self, partition: int, at: PartitionState) -> Position:
        """Where the member that has been assigned this partition starts."""
        position, stored = at.position, at.stored
        fields = {"queue": self.queue.label, "partition": partition, "offset": position.offset}
        if at.committed and stored and at.committed.store not in ("", stored.store):
            log.warning("an instance with another store has read in this group, and so took its records", **fields)
        if at.is_restored:
            log.warning("the store has been restored, so reading goes back to its position", **fields)
        elif at.is_foreign and stored:
            log.info("the group's offset has been reset, so reading goes on from there", **fields)
        elif stored and not at.committed:
            log.info("the group has no offset, so reading goes on from the store's position", **fields)
        elif stored and stored.reset_at == position.reset_at and stored.offset >= at.log.start and self._to_database:
            # The store may have been restored to just before the commit. Receipts make it safe to read that again.
            return stored
        return position

    @property
    def _to_database(self) -> bool:
        return self.context is not None and self.context.to_database

    def save(self, reader: Reader, changed: Mapping[int, Position]) -> Saved:
        """Returns all of the reader's positions, as the store has them afterwards."""
        if (context := self.context) is None:
            return Saved("", dict(changed))
        store = context.store
        saved = positions.advance(store, reader, context.rule, changed) if changed else positions.load(store, reader)
        self._saved[reader] = saved
        return saved
