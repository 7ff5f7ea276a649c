"""Produces to queues and topics, through the destinations that rules use."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from bridge.common.supervisor import start_thread
from bridge.config import Config
from bridge.config.aliases import with_store_aliases
from bridge.contracts import WINDOW_BYTES, Delivery, Outcome, digest, error_of
from bridge.engine.ends import writer_to
from bridge.errors import BridgeError, ConfigError, DeliveryError, Down, OutageError
from bridge.message import Message, validate
from bridge.operations.context import Context
from bridge.operations.receipts import Receipts, place_of
from bridge.registry.writers import write_refusals, written_queues
from bridge.store import registry
from bridge.transports.database import DatabaseQueue
from bridge.transports.kit.writer import Writer
from bridge.transports.queue import Queue

BATCH = 1000
BATCHES_IN_FLIGHT = 3


class BadMessage(BridgeError, ValueError):
    """The message is ill typed or past a limit."""


class PartlyPosted(BridgeError):
    """The first `posted` messages are durable; some after them may be too."""

    def __init__(self, posted: int, cause: BridgeError) -> None:
        super().__init__(f"{cause} (the first {posted:,} messages were posted; some later ones may have been)")
        self.posted = posted


def prepare(message: Message, idempotency_key: str | None = None) -> Delivery:
    try:
        validate(message)
    except ValueError as error:
        raise BadMessage(str(error)) from None
    if message.failure or message.attempt != 1:  # a dead letter that is posted again starts afresh
        message = message.replace(failure=None, attempt=1)
    delivery = Delivery(message, size=len(message.body or b""))
    if idempotency_key == "":  # it would merge all messages that look alike
        raise BadMessage("idempotency_key is empty; for no key, give None")
    if idempotency_key is not None:
        delivery.identify(f"posted {idempotency_key}")
        delivery.content = _content(message)
    return delivery


def _content(message: Message) -> bytes:
    """A digest of what the message means. It leaves out the id and the times, which a sender may renew on a resend."""
    further = (message.content_encoding, message.reply_to, message.priority, message.group_seq)
    shown = repr(further) if any(value is not None for value in further) else ""
    return digest((message.content_type or "") + shown, message)


@dataclass(eq=False)
class _Call:
    left: int
    failures: dict[Delivery, DeliveryError] | None = None  # given if one failure is not to fail the whole call
    future: "Future[None]" = field(default_factory=Future)

    def fail(self, delivery: Delivery, cause: DeliveryError) -> None:
        if self.failures is not None:
            self.failures[delivery] = cause
        elif not self.future.done():
            self.future.set_exception(cause)


class Poster:
    """One destination for any number of threads. What they submit at about the same time shares a commit.

    `admit` is called each time that the destination has been opened, and raises if it must not be written to.
    """

    def __init__(
        self, writer: Writer, receipts: Receipts | None = None, admit: Callable[[], None] = lambda: None
    ) -> None:
        self._admit = admit
        self._writer = writer
        self._woken = threading.Event()
        self._receipts = receipts
        self._using = threading.Lock()
        self._lock = threading.Lock()
        self._calls: dict[Delivery, _Call] | None = None  # None while it must be opened

    def submit(self, deliveries: Sequence[Delivery]) -> "Future[None]":
        """Done once all are durable, or failed with the first DeliveryError. Blocks only to connect."""
        return self._submit(deliveries, _Call(len(deliveries)))

    def post_each(self, deliveries: Sequence[Delivery]) -> dict[Delivery, DeliveryError]:
        """Waits for messages that have nothing to do with each other, and returns why those that failed did."""
        if self._receipts:
            return self._receipts.once(deliveries, self._post_each)
        return self._post_each(deliveries)

    def _post_each(self, deliveries: Sequence[Delivery]) -> dict[Delivery, DeliveryError]:
        failures: dict[Delivery, DeliveryError] = {}
        try:
            if deliveries:
                self._submit(deliveries, _Call(len(deliveries), failures)).result()
        except BridgeError as error:
            return dict.fromkeys(deliveries, error if isinstance(error, DeliveryError) else Down(str(error)))
        return failures

    def _submit(self, deliveries: Sequence[Delivery], call: _Call) -> "Future[None]":
        call.future.set_running_or_notify_cancel()
        with self._using:
            calls = self._ready()
            with self._lock:
                if calls is not self._calls:
                    raise Down("the connection has just broken")
                calls.update(dict.fromkeys(deliveries, call))
            self._writer.write(deliveries)
        return call.future

    def _ready(self) -> dict[Delivery, _Call]:
        if (calls := self._calls) is not None:
            try:
                self._writer.check()
                return calls
            except Down as error:
                self._give_up(calls, error)
        self._writer.close()
        fresh: dict[Delivery, _Call] = {}
        woken = self._woken = threading.Event()
        self._writer.open(lambda deliveries, outcome: self._report(fresh, deliveries, outcome), woken.set)
        self._admit()
        self._calls = fresh
        start_thread("poster", lambda: self._advance(fresh, woken))
        return fresh

    def _advance(self, calls: dict[Delivery, _Call], woken: threading.Event) -> None:
        """Lets the writer send what it has held back and watch its timeout, for as long as this opening lasts."""
        while calls is self._calls:
            woken.wait(1)
            woken.clear()
            with self._using:
                if calls is self._calls:
                    self._writer.advance()

    def _report(self, calls: dict[Delivery, _Call], deliveries: Sequence[Delivery], outcome: Outcome) -> None:
        error = error_of(outcome)
        if isinstance(error, OutageError):
            return self._give_up(calls, error)
        with self._lock:
            for delivery in deliveries:
                if call := calls.pop(delivery, None):
                    call.left -= 1
                    if error is not None:
                        call.fail(delivery, error)
                    if not call.left and not call.future.done():
                        call.future.set_result(None)

    def _give_up(self, calls: dict[Delivery, _Call], error: OutageError) -> None:
        with self._lock:
            if calls is self._calls:
                self._calls = None
                self._woken.set()
            for delivery, call in calls.items():
                call.fail(delivery, error)
            for call in set(calls.values()):
                if not call.future.done():
                    call.future.set_result(None)
            calls.clear()

    def close(self) -> None:
        with self._using:
            self._give_up(self._calls or {}, Down("closed before it was confirmed"))
            self._calls = None
            self._writer.close()


class Posters:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._posters: dict[str, Poster] = {}

    def to(self, name: str) -> Poster:
        with self._lock:
            if name not in self._posters:
                config, databases = self._context.config, self._context.writing
                target, receipts = config.target(name), None
                if isinstance(target, Queue) and not target.has_receipts:
                    receipts = Receipts(databases, f"broker {name}", config.store.dedupe_window, place_of(target))
                # A new store that is written under another spelling would get only the tables of a queue's database.
                elif (
                    isinstance(target, DatabaseQueue)
                    and databases.at(target.url).dialect.is_local
                    and databases.is_store(target.url)
                ):
                    config = with_store_aliases(config, {target.url})
                    target = config.target(name)
                writer = writer_to(target, config, self._context.for_writing())
                self._posters[name] = Poster(writer, receipts, lambda: self._admit(config, name))
            return self._posters[name]

    def _admit(self, config: Config, name: str) -> None:
        if queues := written_queues(config, config.target(name)):
            with self._context.writing.store.connect() as connection:
                readers = registry.all_readers(connection)
            if refusals := write_refusals(config, {name: queues}, readers):
                raise ConfigError(refusals[name])

    def post_many(self, name: str, messages: Iterable[Message]) -> int:
        poster, posted = self.to(name), 0
        in_flight: deque[tuple[Future[None], int]] = deque()

        def confirm(down_to: int) -> None:
            nonlocal posted
            while len(in_flight) > down_to:
                in_flight[0][0].result()
                posted += in_flight.popleft()[1]

        try:
            try:
                for batch in _batches(messages):
                    confirm(BATCHES_IN_FLIGHT - 1)
                    in_flight.append((poster.submit(batch), len(batch)))
            finally:
                confirm(0)
        except BridgeError as error:
            if posted or sum(count for _, count in in_flight) > 1:
                raise PartlyPosted(posted, error) from error
            raise
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"the first {posted:,} messages were posted; some later ones may have been")
            raise
        return posted

    def close(self) -> None:
        for poster in self._posters.values():
            poster.close()


def _batches(messages: Iterable[Message]) -> Iterator[list[Delivery]]:
    batch, size = [], 0
    for message in messages:
        batch.append(prepare(message))
        size += batch[-1].size
        if len(batch) == BATCH or size > WINDOW_BYTES // BATCHES_IN_FLIGHT:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
