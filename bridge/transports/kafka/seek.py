"""Moves a reader's position, whether or not instances are reading."""

import time
from typing import Literal, NamedTuple

from bridge.errors import BridgeError
from bridge.transports.context import TransportContext
from bridge.transports.kafka.cluster import TIMEOUT, connected
from bridge.transports.kafka.locator import Locator
from bridge.transports.kafka.resume import commit_for, metadata_of, reset
from bridge.transports.kafka.settings import KafkaSettings

Target = Literal["earliest", "latest"] | int  # a number is a time, in milliseconds since 1970


class MovedPosition(NamedTuple):
    partition: int
    before: int
    after: int
    end: int


def seek(
    queue: KafkaSettings, context: TransportContext, to: Target, timeout: float
) -> tuple[list[MovedPosition], bool]:
    """Returns the moves, and whether the group has followed. If not, its members do when they next reach the store."""
    locator = Locator(queue, context)
    with connected(queue, context) as cluster:
        if (topic := cluster.topic(queue.name)) is None:
            raise BridgeError(f"{queue.key}: topic {queue.name} does not exist")
        group, reader, states = cluster.group(queue), locator.reader(cluster, topic), locator.locate(cluster, topic)
        if to == "earliest":
            offsets = {n: state.log.start for n, state in states.items()}
        elif to == "latest":
            offsets = cluster.stable_ends(queue.name, topic.partitions)
        else:
            offsets = cluster.offsets_at(queue.name, topic.partitions, to)
        targets = {}
        for n, state in states.items():
            # Going to the oldest record passes over nothing, so unread ones that Kafka has deleted raise their alert.
            is_oldest = to != "latest" and offsets[n] == state.log.start
            offset = min(offsets[n], state.position.offset) if is_oldest else offsets[n]
            targets[n] = reset(offset, state.position, state.stored, state.committed)
        commits = [commit_for(reader, n, position) for n, position in targets.items()]

        # Another program's commit would count as a later reset, so it must be replaced first.
        is_foreign = any(state.is_foreign for state in states.values())
        if is_foreign and not group.commit(commits):
            raise BridgeError(
                f"{queue.key}: another program, or queue-bridge 0.1.0, is reading in the group {queue.group}; "
                "stop it first"
            )
        locator.save(reader, targets)

        def has_followed() -> bool:
            found = group.committed(queue.name, topic.partitions, TIMEOUT)
            times = {n: ours.position.reset_at for n, commit in found.items() if (ours := metadata_of(commit))}
            return all(times.get(n, 0) >= target.reset_at for n, target in targets.items()) or group.commit(commits)

        deadline = time.monotonic() + timeout
        while not (followed := has_followed()) and time.monotonic() < deadline:
            time.sleep(0.1)
    moved = [
        MovedPosition(n, state.unread.start, offsets[n], max(offsets[n], state.log.end)) for n, state in states.items()
    ]
    return moved, followed
