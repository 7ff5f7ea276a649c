"""Sends each batch as a transaction, which costs one disk sync and leaves nothing behind if a full broker stalls it."""

import itertools
import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil
from time import monotonic

from bridge.contracts import NOT_STARTED, Delivery, Destination, Done, Limits, Outcome, Report
from bridge.errors import Down, Reject, Unavailable, Unconfirmed
from bridge.transports.activemq import mapping, routing
from bridge.transports.activemq.connection import ConnectionHolder, as_outage, error_text
from bridge.transports.activemq.frames import Frame, StompError, StompRefusal, escape
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.context import TransportContext

_BATCH_COUNT = 500
_BATCH_BYTES = 2**19
_CEILING_LASTS = 600.0  # seconds for which batches stay small after the broker has run out of space

# The brokers give no error codes, so their texts must tell the causes apart.
_FRAME_TOO_LARGE = re.compile(r"maximum (frame size|data length)")
_MESSAGE_TOO_LARGE = re.compile(r"too (big|large)", re.I)
_FULL_OR_DENIED = re.compile(r"not authori[sz]ed|permission|is full|limit reached|usage manager|does not exist", re.I)
_WAITED_FOR_SPACE = "completed while waiting for space"


def _private_connections() -> threading.Semaphore:
    """Counts the destinations that get a connection of their own for speed alone."""
    return threading.Semaphore(8)


@dataclass
class _Transaction:
    id: str
    receipts: str  # how the receipt ids of its SENDs start; each ends with the message's index
    sizes: dict[Delivery, int]  # its messages in order, with the bytes of their frames
    frames: bytes
    has_one_receipt: bool  # only the last SEND asks for a receipt
    is_routed: bool  # false until Artemis has shown a queue that takes these messages
    end: int = 0  # where its frames end in the connection's stream of bytes
    accepted: int = 0  # how many SENDs are known to have passed


class ActiveMQDestination(Destination):
    """A transaction is committed only once its receipts are in, since a broker commits what a refused SEND has left.

    Classic syncs its disk for every SEND that asks for a receipt, so while all goes well only the last of a batch
    asks. That is as safe: a failure of the others either comes ahead of that receipt or fails the commit. But a full
    queue then blocks the whole connection, so it is done only on a connection that is not shared.
    """

    def __init__(self, settings: ActiveMQSettings, context: TransportContext) -> None:
        self._settings = settings
        self._holder = ConnectionHolder(settings, context, "produce")
        self._private_connections = context.shared.get(_private_connections)
        self._opened = ExitStack()
        self._had_trouble = self._is_halted = False
        self._lock = threading.Lock()  # The broker's answers come on the connection's thread.
        self._route_check: routing.RouteCheck | None = None
        self._unsent: _Transaction | None = None  # A transaction passes through these three in turn.
        self._sent: _Transaction | None = None
        self._committing: _Transaction | None = None
        self._serials = itertools.count()
        self._fault: str | None = "not connected"
        self._ceiling, self._ceiling_ends, self._mean_size = _BATCH_BYTES, 0.0, 1.0
        self._progress_at, self._uploaded = 0.0, 0
        self._set_limits(_BATCH_BYTES)

    def open(self, report: Report) -> None:
        settings = self._settings
        with as_outage(settings, "destination"):
            if is_private := self._private_connections.acquire(blocking=False):
                self._opened.callback(self._private_connections.release)
            self._holder.is_private = is_private or self._had_trouble
            self._connection = connection = self._holder.connect()
            self._opened.callback(self._holder.release)
            if connection.is_artemis and settings.verify_routing:
                try:
                    self._route_check = routing.RouteCheck(connection, settings, self._on_route_answer)
                except StompRefusal:
                    self._had_trouble = True
                    raise
                self._opened.callback(self._route_check.close)
        self._report, self._fault, self._is_halted, self._name = report, None, False, connection.new_name()
        connection.handlers[self._name] = self._on_answer
        self._opened.callback(connection.handlers.pop, self._name)
        if connection.is_artemis:
            route = self._route_check.route if self._route_check else routing.as_written(settings)
            self._head = f"SEND\ndestination:{escape(route.destination)}\ndestination-type:{route.routing_type}\n"
        else:
            self._head = f"SEND\ndestination:{escape(settings.address())}\n"

    def write(self, batch: Sequence[Delivery]) -> None:
        if transaction := self._encode(batch):
            with self._lock:
                self._unsent, self._mean_size = transaction, len(transaction.frames) / len(transaction.sizes)
                self._set_limits(self.limits.batch_bytes)
                if self._fault:
                    self._fail(self._fault)
                elif self._is_halted:
                    self._give_back()
                self._advance()

    def close(self) -> None:
        with self._lock:
            self._roll_back()
            self._committing, self._route_check, self._fault = None, None, "not connected"
        self._opened.close()

    def check(self) -> None:
        if fault := self._fault or self._connection.wire.fault:
            raise Down(f"{self._settings.key}: {fault}")

    def recall(self) -> None:
        with self._lock:
            self._is_halted = False
            self._answer(self._take_unsent(), NOT_STARTED)

    def overdue(self) -> bool:
        """The time counts from the last receipt, or from the last bytes of a slow upload."""
        address, timeout = self._settings.address(), self._settings.send_timeout
        with self._lock:
            if (left := self._progress_at + timeout - monotonic()) > 0:
                self.limits = self.limits._replace(confirm_timeout=left)
                return True
            self._had_trouble = True
            self._lower_ceiling()
            self._fail(f"{address} has confirmed nothing for {timeout:g} s; it or the broker may be full")
            return False

    def _set_limits(self, batch_bytes: int) -> None:
        """`Delivery.size` can leave out the headers, so the size of recent frames limits the count as well."""
        self.limits = Limits(
            batch_count=min(_BATCH_COUNT, ceil(batch_bytes / self._mean_size)),
            batch_bytes=batch_bytes,
            batches=2 if batch_bytes == _BATCH_BYTES else 1,
            confirm_timeout=self._settings.send_timeout,
            stall_timeout=max(30.0, self._settings.send_timeout + 5),
        )

    def _encode(self, batch: Sequence[Delivery]) -> _Transaction | None:
        """Rejects the messages that cannot be sent. None if that leaves nothing."""
        connection, max_size = self._connection, self._settings.max_message_size
        is_artemis, has_java_text = connection.is_artemis, connection.broker.has_java_text
        has_one_receipt = self.limits.batch_bytes == _BATCH_BYTES and self._holder.is_private and not is_artemis
        name, receipts = connection.new_transaction_id(), f"{self._name}.{next(self._serials)}."
        head, receipt = f"{self._head}transaction:{name}\n".encode(), f"receipt:{receipts}%d\n".encode()
        parts, sizes = [f"BEGIN\ntransaction:{name}\n\n\0".encode()], dict[Delivery, int]()
        for delivery in batch:
            try:
                body = (message := delivery.message).body or b""
                lines = mapping.to_lines(mapping.to_headers(message, is_artemis, has_java_text))
                if (size := len(head) + len(lines) + len(body)) > max_size:
                    raise Reject(f"it has {size:,} bytes; max_message_size is {max_size:,}")
            except Exception as error:  # Whatever went wrong, this delivery is owed a report.
                self._reject(delivery, str(error))
                continue
            parts += (head, b"" if has_one_receipt else receipt % len(sizes), lines, b"\n", body, b"\0")
            sizes[delivery] = size
        if not sizes:
            connection.spare_transaction_ids.append(name)
            return None
        parts[-5] = receipt % (len(sizes) - 1)
        return _Transaction(name, receipts, sizes, b"".join(parts), has_one_receipt, not self._route_check)

    def _advance(self) -> None:
        """A transaction is sent only behind the COMMIT of the one before, since a full queue blocks all that follows.

        On Artemis it also waits for that commit's receipt. The broker hangs up on a SEND that it refuses, which would
        leave the commit in doubt.
        """
        connection, sent = self._connection, self._sent
        if connection.wire.fault:
            return self._on_connection_lost(connection.wire.fault)
        if sent and sent.accepted == len(sent.sizes) and sent.is_routed and not self._committing:
            self._committing, self._sent = sent, None
            connection.commit(sent.id, receipt=self._name)
        if (unsent := self._unsent) and not self._sent and not (self._committing and connection.is_artemis):
            if not self._committing:
                self._progress_at = monotonic()
            connection.wire.send(unsent.frames)
            self._sent, self._unsent, unsent.frames, unsent.end = unsent, None, b"", connection.wire.queued
            if self._route_check:
                self._route_check.ask()

    def _on_answer(self, frames: list[Frame]) -> None:
        with self._lock:
            if not (oldest := self._committing or self._sent):
                return
            uploaded = self._connection.wire.written
            if frames or self._uploaded < min(uploaded, oldest.end):
                self._progress_at = monotonic()
            self._uploaded = uploaded
            for frame in frames:
                receipt, sent = frame.headers["receipt-id"], self._sent
                if receipt == self._name and self._committing:
                    self._on_commit_answer(self._committing, frame)
                elif not (sent and receipt.startswith(sent.receipts)):
                    continue  # Its transaction has been rolled back.
                elif frame.command == "ERROR":
                    self._on_refusal(sent, int(receipt.removeprefix(sent.receipts)), error_text(frame))
                else:
                    sent.accepted += len(sent.sizes) if sent.has_one_receipt else 1
            self._advance()

    def _on_route_answer(self, frames: list[Frame]) -> None:
        with self._lock:
            for frame in frames:
                if not self._route_check or not self._sent or self._sent.is_routed:
                    return
                try:
                    if passed := self._route_check.passed(frame):
                        self._sent.is_routed = True
                    elif passed is not None:
                        self._give_back()
                except StompError as error:
                    self._fail(str(error))
                self._advance()

    def _on_commit_answer(self, transaction: _Transaction, frame: Frame) -> None:
        if frame.command == "ERROR":
            self._set_limits(1)  # With a receipt for each SEND, the next try finds the cause.
            return self._fail(f"the commit failed: {error_text(frame)}")
        self._committing = None
        self._connection.spare_transaction_ids.append(transaction.id)
        ceiling = self._ceiling if monotonic() < self._ceiling_ends else _BATCH_BYTES
        self._set_limits(min(2 * max(self.limits.batch_bytes, next(iter(transaction.sizes.values()))), ceiling))
        self._answer(transaction.sizes, Done.DELIVERED)

    def _on_refusal(self, transaction: _Transaction, index: int, reason: str) -> None:
        if _WAITED_FOR_SPACE in reason:  # Classic cannot resume a transaction that it has held up.
            self._lower_ceiling()
            return self._give_back()
        self._had_trouble = True
        if _FULL_OR_DENIED.search(reason):
            self._lower_ceiling()
            return self._fail(f"{self._settings.address(self._connection.is_artemis)} refuses messages: {reason}")
        del transaction.sizes[refused := list(transaction.sizes)[index]]
        if _MESSAGE_TOO_LARGE.search(reason):
            self._reject(refused, reason)
        else:
            self._report([refused], Unavailable(f"{self._settings.key}: the broker refused a message: {reason}"))
        self._give_back()

    def _on_connection_lost(self, reason: str) -> None:
        if sizes := {d: size for each in (self._committing, self._sent) if each for d, size in each.sizes.items()}:
            self._committing = self._sent = None
            self._set_limits(1)  # A broker that hangs up on unread frames may lose its own ERROR frame.
            if _FRAME_TOO_LARGE.search(reason):
                # Classic does not say which frame. If the connection was shared, the next one, being private, tells.
                self._had_trouble = True
                if self._connection.holders == 1:
                    largest = max(sizes, key=sizes.__getitem__)
                    self._reject(largest, f"{sizes.pop(largest):,} bytes: {reason}")
        self._answer(sizes, Unconfirmed(f"{self._settings.key}: {reason}"))
        self._fail(self._fault or reason)

    def _lower_ceiling(self) -> None:
        """The broker is short of space, so the batches start again from one message, and double at each commit.

        Uncommitted messages take up space too, so for a while the batches stay well below what has just fitted.
        """
        sent = filter(None, (self._committing, self._sent))
        if fitted := sum(sum([*t.sizes.values()][: None if t.has_one_receipt else t.accepted]) for t in sent):
            self._ceiling, self._ceiling_ends = min(fitted // 2 + 1, _BATCH_BYTES - 1), monotonic() + _CEILING_LASTS
        self._set_limits(1)

    def _give_back(self) -> None:
        """Nothing starts until `recall`, or a batch that is being written just now would overtake these."""
        self._is_halted = True
        self._answer(self._roll_back(), NOT_STARTED)

    def _fail(self, reason: str) -> None:
        """Only a transaction that was being committed can have arrived."""
        self._fault, committing, self._committing = reason, self._committing, None
        self._answer(committing.sizes if committing else (), Unconfirmed(f"{self._settings.key}: {reason}"))
        self._answer(self._roll_back(), Down(f"{self._settings.key}: {reason}"))

    def _roll_back(self) -> list[Delivery]:
        """Ends the transactions that are not being committed, and returns their messages in order."""
        sent, self._sent = self._sent, None
        if sent:
            self._connection.abort(sent.id)
            self._connection.spare_transaction_ids.append(sent.id)
        return [*(sent.sizes if sent else ()), *self._take_unsent()]

    def _take_unsent(self) -> list[Delivery]:
        unsent, self._unsent = self._unsent, None
        if unsent:
            self._connection.spare_transaction_ids.append(unsent.id)
        return list(unsent.sizes) if unsent else []

    def _reject(self, delivery: Delivery, reason: str) -> None:
        self._report([delivery], Reject(f"{self._settings.key}: the broker cannot take this message: {reason}"))

    def _answer(self, deliveries: Iterable[Delivery], outcome: Outcome) -> None:
        if deliveries:
            self._report(list(deliveries), outcome)
