"""Writes a member's positions to its group and to the store."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from bridge.common.supervisor import in_background
from bridge.errors import BridgeError, Down
from bridge.store.positions import Position, Saved
from bridge.transports.kafka.client import DENIED, checked
from bridge.transports.kafka.locator import STORE_TIMEOUT, Locator
from bridge.transports.kafka.partition import Partition
from bridge.transports.kafka.resume import commit_for

COMMIT_EVERY = 0.1
SAVE_EVERY = 0.5
POLL_EVERY = 1.0  # with nothing to save, the store is asked this often whether `seek` has moved a position


class Committer:
    """Only the member's thread calls it. It waits for neither Kafka nor the store, except in `flush`."""

    def __init__(self, locator: Locator, partitions: Mapping[int, Partition]) -> None:
        self._locator, self._partitions = locator, partitions
        self._committing: dict[Partition, Position] = {}
        self._refusal: KafkaError | None = None
        self._saving: tuple[Future[Saved], list[Partition]] | None = None
        self._store_is_down = False
        self._commit_at = self._saved_at = 0.0

    def advance(self, consumer: Consumer) -> None:
        """Starts the save and the commit that are due. Raises Down if the store says that reading must move."""
        if self._refusal:
            raise KafkaException(self._refusal)
        now = time.monotonic()
        self._finish_saving(0)
        is_saved = all(partition.is_saved for partition in self._partitions.values())
        if self._partitions and not self._saving and now >= self._saved_at + (POLL_EVERY if is_saved else SAVE_EVERY):
            self._start_saving()
        if not self._committing and now >= self._commit_at and (uncommitted := self._uncommitted()):
            self._committing, self._commit_at = uncommitted, now + COMMIT_EVERY
            consumer.commit(offsets=self._commits(uncommitted), asynchronous=True)

    def on_commit(self, error: KafkaError | None, offsets: list[TopicPartition]) -> None:
        """Any failure but a refusal leaves the position uncommitted, so it is tried again."""
        sent, self._committing = self._committing, {}
        if error and error.code() in DENIED:
            self._refusal = error
        confirmed = {(offset.partition, offset.offset) for offset in offsets if not (error or offset.error)}
        for partition, position in sent.items():
            if (partition.number, position.offset) in confirmed:
                partition.committed = position

    def commit_now(self, consumer: Consumer) -> None:
        """Raises KafkaException."""
        if uncommitted := self._uncommitted():
            checked(consumer.commit(offsets=self._commits(uncommitted), asynchronous=False))
            for partition, position in uncommitted.items():
                partition.committed = position

    def flush(self, consumer: Consumer) -> None:
        """Saves first, so that the commit has the store's last revision. After a failure, a few records come again."""
        if not self._store_is_down:
            with suppress(Down):
                deadline = time.monotonic() + STORE_TIMEOUT
                self._finish_saving(STORE_TIMEOUT)
                if not (self._saving or all(partition.is_saved for partition in self._partitions.values())):
                    self._start_saving()
                    self._finish_saving(deadline - time.monotonic())
        with suppress(KafkaException):
            self.commit_now(consumer)

    def _uncommitted(self) -> dict[Partition, Position]:
        return {
            partition: at
            for partition in self._partitions.values()
            if (at := partition.position()) != partition.committed
        }

    def _commits(self, positions: Mapping[Partition, Position]) -> list[TopicPartition]:
        return [commit_for(partition.reader, partition.number, position) for partition, position in positions.items()]

    def _start_saving(self) -> None:
        partitions = list(self._partitions.values())
        changed = {partition.number: partition.position() for partition in partitions if not partition.is_saved}
        saving = in_background(lambda: self._locator.save(partitions[0].reader, changed))
        self._saving, self._saved_at = (saving, partitions), time.monotonic()

    def _finish_saving(self, timeout: float) -> None:
        if self._saving is None or not wait([self._saving[0]], timeout).done:
            return
        (saving, partitions), self._saving = self._saving, None
        self._store_is_down = isinstance(saving.exception(), BridgeError)
        if self._store_is_down:  # the instance's lease reports the outage, and meanwhile the commits have the positions
            return
        saved = saving.result()
        for partition in partitions:
            if self._partitions.get(partition.number) is not partition:
                continue
            stored = saved.positions.get(partition.number)
            if saved.has_lost(partition.number, partition.position()):
                raise Down("the store has been restored, so reading starts again from its position")
            if stored and stored.reset_at > partition.template.reset_at:
                raise Down("the position has been moved, so reading starts again from there")
            partition.stored = stored or partition.stored
