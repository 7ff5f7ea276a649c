"""Sends in transactions: one disk sync a batch, and nothing left behind by a batch that a full broker stalls."""

import re
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from bridge.contracts import NOT_STARTED, Delivery, Destination, Done, Limits, Outcome, Report
from bridge.errors import Down, Reject, Unavailable, Unconfirmed
from bridge.transports.activemq import mapping, routing
from bridge.transports.activemq.connection import (
    ConnectionHolder,
    StompConnection,
    StompRefusal,
    as_outage,
    error_text,
    require_sound,
)
from bridge.transports.activemq.frames import Frame, StompError, escape
from bridge.transports.activemq.settings import ActiveMQQueue

_BATCH = 500
_BATCH_BYTES = 2**19
_CRAMPED_FOR = 600.0
_private = threading.Semaphore(8)  # destinations that get a connection of their own without having had trouble

# The brokers give no error codes.
_TOO_LARGE = re.compile(r"maximum (frame size|data length)")
_NEVER = re.compile(r"too (big|large)", re.I)
_NOT_NOW = re.compile(r"not authori[sz]ed|permission|is full|limit reached|usage manager|does not exist", re.I)
_SPACE_CAME = "completed while waiting for space"


@dataclass
class _Batch:
    name: str
    transaction: str
    deliveries: list[Delivery] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    end: int = 0  # of its frames in the connection's stream
    accepted: int = 0  # SENDs known to have passed
    brisk: bool = False  # only the last asks for a receipt
    is_routed: bool = True  # on Artemis, only once the broker has shown a queue that takes it
    committing: bool = False


class ActiveMQDestination(Destination):
    """A batch is committed once its receipts are in, since a broker commits what is left after a refused SEND.

    Classic syncs its disk for every SEND that asks for a receipt, so while all goes well only the last of a batch
    asks. That is as safe: a failure of the others either comes ahead of that receipt or fails the commit. But a full
    queue then blocks the whole connection, so this takes one that is not shared.
    """

    def __init__(self, settings: ActiveMQQueue) -> None:
        self._settings = settings
        self.limits = Limits(stall_timeout=max(30.0, settings.send_timeout + 5))
        self._link = ConnectionHolder(settings, "produce")
        self._lock = threading.Lock()
        self._connection: StompConnection | None = None
        self._route_check: routing.RouteCheck | None = None
        self._waiting: deque[Delivery] = deque()
        self._batches: deque[_Batch] = deque()
        self._fault: str | None = None
        self._room = self._ceiling = _BATCH_BYTES  # for one batch; less while the destination is short of space
        self._cramped_until = self._moved = 0.0
        self._written = 0
        self._is_private = self._had_trouble = False

    def open(self, report: Report) -> None:
        settings = self._settings
        with as_outage(settings):
            require_sound(settings, "destination")
            self._is_private = self._is_private or _private.acquire(blocking=False)
            self._link.alone = self._is_private or self._had_trouble
            connection = self._link.connect()
            if connection.is_artemis and settings.verify_routing:
                try:
                    self._route_check = routing.RouteCheck(connection, settings, self._hear_route)
                except StompRefusal:
                    self._had_trouble = True
                    raise
        self._report, self._fault, self._connection = report, None, connection
        if connection.is_artemis:
            route = self._route_check.route if self._route_check else routing.as_written(settings)
            self._opening = f"SEND\ndestination:{escape(route.destination)}\ndestination-type:{route.routing_type}\n"
        else:
            self._opening = f"SEND\ndestination:{escape(settings.address())}\n"

    def write(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            self._waiting.extend(deliveries)
            self._advance()

    def recall(self) -> None:
        with self._lock:
            self._give_up_waiting(NOT_STARTED)

    def check(self) -> None:
        if fault := self._fault or (self._connection and self._connection.wire.fault):
            raise Down(f"{self._settings.key}: {fault}")

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._abort()
            while self._batches:
                self._forget(self._batches.pop())
            if self._route_check:
                self._route_check.close()
            self._connection = self._route_check = None
        self._link.release()
        if self._is_private:
            self._is_private = False
            _private.release()

    def _advance(self) -> None:
        connection = self._connection
        if connection and not connection.wire.fault and not self._fault:
            first = self._batches[0] if self._batches else None
            if first and not first.committing and first.accepted == len(first.sizes) and first.is_routed:
                first.committing = True
                connection.commit(first.transaction, receipt=first.name)
            # Artemis hangs up on a SEND that it refuses, which would leave the commit before it in doubt.
            overlap = self._room == _BATCH_BYTES and not connection.is_artemis
            while self._waiting and (not self._batches or (overlap and self._batches[-1].committing)):
                self._send(connection)
        elif connection and connection.wire.fault and self._batches:
            self._lose(connection.wire.fault)
        else:
            fault = self._fault or (connection and connection.wire.fault) or "not connected"
            self._give_up_waiting(Down(f"{self._settings.key}: {fault}"))

    def _send(self, connection: StompConnection) -> None:
        spare = connection.spare_transactions
        with connection.turn:
            batch = _Batch(connection.new_name(), spare.pop() if spare else connection.new_name())
        java_text = connection.server.has_java_text
        batch.brisk = self._room == _BATCH_BYTES and self._link.alone and not connection.is_artemis
        opening = f"{self._opening}transaction:{batch.transaction}\n".encode()
        asking = f"receipt:{batch.name}.%d\n".encode()
        parts, total = [f"BEGIN\ntransaction:{batch.transaction}\n\n\0".encode()], 0
        while self._waiting and len(batch.sizes) < _BATCH and total < self._room:
            delivery = self._waiting.popleft()
            body = delivery.message.body or b""
            try:
                lines = mapping.to_lines(mapping.to_headers(delivery.message, connection.is_artemis, java_text))
                size = len(opening) + len(lines) + len(body)
                if size > self._settings.max_message_size:
                    raise Reject(f"it has {size:,} bytes; max_message_size is {self._settings.max_message_size:,}")
            except Exception as error:  # whatever it is, this delivery is owed a report
                self._reject(delivery, str(error))
                continue
            parts += (opening, b"" if batch.brisk else asking % len(batch.sizes), lines, b"\n", body, b"\0")
            batch.deliveries.append(delivery)
            batch.sizes.append(size)
            total += size
        if not batch.sizes:
            spare.append(batch.transaction)
            return
        parts[-5] = asking % (len(batch.sizes) - 1)
        if not self._batches:
            self._moved = monotonic()
        self._batches.append(batch)
        connection.handlers[batch.name] = lambda frames: self._hear(batch, frames)
        connection.wire.send(b"".join(parts))
        batch.end = connection.wire.queued
        if self._route_check:
            batch.is_routed = False
            self._route_check.ask()
        if connection.wire.fault:  # its last tick may have come before the route was there
            self._lose(connection.wire.fault)

    def _hear(self, batch: _Batch, frames: list[Frame]) -> None:
        with self._lock:
            if not self._connection or not any(batch is each for each in self._batches):
                return
            written = self._connection.wire.written
            if frames or self._written < min(written, self._batches[0].end):  # a slow upload is progress too
                self._moved = monotonic()
            self._written = written
            for frame in frames:
                if frame[0] == "ERROR":
                    self._refused(batch, frame)
                    break
                if batch.committing:
                    self._committed()
                    break
                batch.accepted = len(batch.sizes) if batch.brisk else batch.accepted + 1
            if self._batches and monotonic() - self._moved > self._settings.send_timeout:
                self._stalled()
            self._advance()

    def _hear_route(self, frames: list[Frame]) -> None:
        """On Artemis one batch is under way at a time, and the latest question is about that one."""
        with self._lock:
            for frame in frames:
                if not self._route_check or not self._batches or self._batches[0].is_routed:
                    return
                try:
                    passed = self._route_check.passed(frame)
                except StompError as error:
                    self._fail(str(error))
                    return
                if passed:
                    self._batches[0].is_routed = True
                elif passed is not None:
                    self._waiting.extendleft(reversed(self._abort()))
                self._advance()

    def _committed(self) -> None:
        batch = self._batches.popleft()
        self._forget(batch, reusable=True)
        if monotonic() > self._cramped_until:
            self._ceiling = _BATCH_BYTES
        self._room = min(2 * max(self._room, batch.sizes[0]), self._ceiling)
        self._report(batch.deliveries, Done.DELIVERED)

    def _refused(self, batch: _Batch, frame: Frame) -> None:
        assert self._connection
        reason = error_text(frame)
        if batch.committing:
            self._room = 1  # with a receipt for each SEND, the next try finds the cause
            self._fail(f"the commit failed: {reason}")
            return
        culprit = batch.deliveries[int(frame[1]["receipt-id"].partition(".")[2])]
        if _SPACE_CAME in reason:  # Classic cannot resume a transaction that it has held up
            self._make_room()
            self._waiting.extendleft(reversed(self._abort()))
            return
        self._had_trouble = True
        if _NOT_NOW.search(reason):
            self._make_room()
            self._fail(f"{self._settings.address(self._connection.is_artemis)} refuses messages: {reason}")
            return
        self._waiting.extendleft(delivery for delivery in reversed(self._abort()) if delivery is not culprit)
        if _NEVER.search(reason):
            self._reject(culprit, reason)
        else:
            self._report([culprit], Unavailable(f"{self._settings.key}: the broker refused a message: {reason}"))
            self._give_up_waiting(NOT_STARTED)

    def _stalled(self) -> None:
        self._make_room()
        self._had_trouble = True
        waited = self._settings.send_timeout
        self._fail(f"{self._settings.address()} has confirmed nothing for {waited:g} s; it or the broker may be full")

    def _make_room(self) -> None:
        """Start again from one message. Uncommitted ones take up space too, so stay well below what fitted."""
        if fitted := sum(sum(batch.sizes[: None if batch.brisk else batch.accepted]) for batch in self._batches):
            self._ceiling, self._cramped_until = min(fitted // 2 + 1, _BATCH_BYTES - 1), monotonic() + _CRAMPED_FOR
        self._room = 1

    def _fail(self, reason: str) -> None:
        """Only a batch that was being committed can have arrived."""
        self._fault = reason
        self._waiting.extendleft(reversed(self._abort()))
        if self._batches:
            self._forget(batch := self._batches.pop())
            self._report(batch.deliveries, Unconfirmed(f"{self._settings.key}: {reason}"))
        self._give_up_waiting(Down(f"{self._settings.key}: {reason}"))

    def _lose(self, reason: str) -> None:
        self._room = 1  # a broker that hangs up on unread frames may lose its own ERROR frame
        sent: list[tuple[int, Delivery]] = []
        while self._batches:
            self._forget(batch := self._batches.popleft())
            sent += zip(batch.sizes, batch.deliveries, strict=True)
        if _TOO_LARGE.search(reason):
            # Classic does not say which. If others share the connection, the next try, alone, will tell.
            if self._link.is_sole_user():
                sent.remove(largest := max(sent, key=lambda each: each[0]))
                self._reject(largest[1], f"{largest[0]:,} bytes: {reason}")
            self._had_trouble = True
        if sent:
            self._report([delivery for _, delivery in sent], Unconfirmed(f"{self._settings.key}: {reason}"))
        self._give_up_waiting(Down(f"{self._settings.key}: {reason}"))

    def _abort(self) -> list[Delivery]:
        """Rolls back the batches that are not being committed, and returns their deliveries in order."""
        deliveries: list[Delivery] = []
        while self._connection and self._batches and not self._batches[-1].committing:
            batch = self._batches.pop()
            self._connection.abort(batch.transaction)
            self._forget(batch, reusable=True)
            deliveries[:0] = batch.deliveries
        return deliveries

    def _forget(self, batch: _Batch, reusable: bool = False) -> None:
        assert self._connection
        del self._connection.handlers[batch.name]
        if reusable:
            self._connection.spare_transactions.append(batch.transaction)

    def _reject(self, delivery: Delivery, reason: str) -> None:
        self._report([delivery], Reject(f"{self._settings.key}: the broker cannot take this message: {reason}"))

    def _give_up_waiting(self, outcome: Outcome) -> None:
        if self._waiting:
            self._report(list(self._waiting), outcome)
            self._waiting.clear()
