"""Finds a reader's positions in Kafka and in the store, for reading, `peek`, `seek` and the backlog alike."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from bridge.common import log
from bridge.common.supervisor import in_background
from bridge.errors import BridgeError, Down
from bridge.store import positions
from bridge.store.database import Database
from bridge.store.positions import Past, Position, Reader, Saved
from bridge.store.upgrade import NoStore
from bridge.transports.context import TransportContext
from bridge.transports.kafka.cluster import TIMEOUT, Cluster, OffsetRange, TopicInfo
from bridge.transports.kafka.resume import commit_for, metadata_of, reset, resume
from bridge.transports.kafka.settings import KafkaSettings

T = TypeVar("T")

STORE_TIMEOUT = 2.0  # seconds to wait for the store where reading can go on without it


class PartitionState(NamedTuple):
    """Where a reader stands in one partition, and what that was decided from."""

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

    Methods raise KafkaException or BridgeError. If no rule reads the queue, only the commits count.
    """

    def __init__(self, queue: KafkaSettings, context: TransportContext) -> None:
        self.queue = queue
        self.context, self._rule = context, context.rule
        self.left_unread = "", 0  # a topic id, and how much of that topic was unread when the source last closed
        self._saved: dict[Reader, Saved] = {}
        self._past: Past | None = None

    def reader(self, cluster: Cluster, topic: TopicInfo | None) -> Reader:
        return Reader(cluster.id, self.queue.group, self.queue.name, topic.id if topic else "")

    def locate(
        self, cluster: Cluster, topic: TopicInfo, timeout: float = TIMEOUT, *, ask_store: bool = True
    ) -> dict[int, PartitionState]:
        """The state of each partition. Changes nothing in Kafka or in the store."""
        reader = self.reader(cluster, topic)
        commits = cluster.group(self.queue).committed(reader.topic, topic.partitions, timeout)
        ours = {n: found for n, commit in commits.items() if (found := metadata_of(commit))}
        is_fresh = ask_store and self._ask_store(reader, can_do_without=bool(ours))
        saved, past = self._saved.get(reader, Saved("", {})), self._past or Past()
        logs = cluster.ranges(reader.topic, topic.partitions, timeout)

        foreign = commits.keys() - ours.keys()
        is_new = not (ours or past.in_cluster)
        starts = {n: 0 if past.in_cluster else log.start for n, log in logs.items()}
        if is_new and not (foreign or past.elsewhere) and self.queue.start == "latest":
            starts = cluster.stable_ends(reader.topic, topic.partitions)
        is_inherited = is_new and (past.rule_upgraded or (past.upgraded and bool(foreign)))

        states = {}
        for n, (start, end) in logs.items():
            stored, metadata = saved.positions.get(n), ours.get(n)
            # A consumer that has not noticed yet commits its place in a deleted topic to the new one of that name.
            committed = metadata.position if metadata and metadata.topic_id == topic.id else None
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
            states[n] = PartitionState(position, logs[n], stored, committed, n in foreign, is_restored)
        return states

    def _with_store(self, call: Callable[[Database], T], timeout: float = STORE_TIMEOUT) -> T:
        """Raises BridgeError or TimeoutError."""
        if not self._rule:
            raise NoStore
        return in_background(lambda: call(self.context.store)).result(timeout)

    def _ask_store(self, reader: Reader, *, can_do_without: bool) -> bool:
        """False if the store did not answer, and its last answer or the commits must do."""
        can_do_without |= self._past is not None
        try:
            self._past, self._saved[reader] = self._with_store(
                lambda store: (positions.past(store, reader, self._rule), positions.load(store, reader)),
                STORE_TIMEOUT if can_do_without else TIMEOUT,
            )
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
        require_topic_id(self.queue, topic)
        self.alert_if_deleted(reader)
        if topic is None:  # all that the topic will ever hold is new
            self._begin_in_store(reader, {0: Position(0)})
            return
        states = self.locate(cluster, topic)
        new = {n: s.position for n, s in states.items() if not (s.stored or s.committed or s.is_foreign)}
        if len(new) == len(states) and self._past and self._past.in_cluster:
            log.info("the topic is new, so it is read from its beginning", queue=self.queue.label)
        if new or not any(state.stored for state in states.values()):
            saved = self._begin_in_store(reader, new)
        if new:
            cluster.group(self.queue).commit([commit_for(reader, n, saved.get(n, first)) for n, first in new.items()])

    def alert_if_deleted(self, reader: Reader) -> None:
        """Raises the alert if the topic that the source last read is gone, and had unread records."""
        (topic_id, count), self.left_unread = self.left_unread, ("", 0)
        if count and topic_id != reader.topic_id:
            log.error("the topic was deleted before all its records were read", queue=self.queue.label, records=count)
            with suppress(BridgeError, TimeoutError):  # with the store down, the log has to do
                self._with_store(lambda store: positions.note_deleted(store, reader, self._rule, count))

    def _begin_in_store(self, reader: Reader, new: Mapping[int, Position]) -> dict[int, Position]:
        with suppress(BridgeError, TimeoutError):  # the commit has them meanwhile, and they are saved when assigned
            self._saved[reader] = self._with_store(lambda store: positions.begin(store, reader, self._rule, new))
            self._past = (self._past or Past())._replace(in_cluster=True)
        return self._saved.get(reader, Saved("", {})).positions

    def start_of(self, partition: int, state: PartitionState) -> Position:
        """Where the member that has been assigned this partition starts."""
        position, stored = state.position, state.stored
        fields = {"queue": self.queue.label, "partition": partition, "offset": position.offset}
        if state.committed and stored and state.committed.store not in ("", stored.store):
            log.warning("an instance with another store has read in this group, and so took its records", **fields)
        if state.is_restored:
            log.warning("the store has been restored, so reading goes back to its position", **fields)
        elif state.is_foreign and stored:
            log.info("the group's offset has been reset, so reading goes on from there", **fields)
        elif stored and not state.committed:
            log.info("the group has no offset, so reading goes on from the store's position", **fields)
        elif (
            stored
            and stored.reset_at == position.reset_at
            and stored.offset >= state.log.start
            and self.context.to_database
        ):
            # The store may have been restored to just before the commit. Receipts make it safe to read that again.
            return stored
        return position

    def save(self, reader: Reader, changed: Mapping[int, Position]) -> Saved:
        """Returns all of the reader's positions, as the store has them afterwards."""
        if not self._rule:
            return Saved("", dict(changed))
        store = self.context.store
        saved = positions.advance(store, reader, self._rule, changed) if changed else positions.load(store, reader)
        self._saved[reader] = saved
        return saved


def require_topic_id(queue: KafkaSettings, topic: TopicInfo | None) -> None:
    if topic and not topic.id and queue.require_topic_id:
        raise Down(
            f"{queue.key}: this cluster gives topic {queue.name} no id, as Kafka does from 2.8 on, so records would be "
            "skipped if the topic were deleted and made again; upgrade the cluster, or accept that with "
            "require_topic_id = false"
        )
