"""A logged-in STOMP connection, which several queues can share."""

import itertools
import os
import queue
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from time import monotonic
from typing import Literal

from stomp.protocol import Protocol12
from stomp.utils import calculate_heartbeats

from bridge.common.secrets import Address, redact
from bridge.common.settings import Tls
from bridge.errors import ConfigError, Down
from bridge.transports.activemq.frames import Frame, StompError, StompParser, StompRefusal, StompTimeout
from bridge.transports.activemq.settings import NOT_ENCRYPTED, ActiveMQSettings
from bridge.transports.activemq.versions import BrokerVersion
from bridge.transports.activemq.wire import StompSocket
from bridge.transports.context import TransportContext
from bridge.transports.kit.connections import SharedConnections
from bridge.transports.queue import Role

ANSWER_TIMEOUT = 10.0
_PORTS = {"stomp": 61613, "stomp+ssl": 61614}
_MAX_HOLDERS = 50
_MAX_ABANDONED = 64 * 2**20
_ARTEMIS_REFUSAL = "AMQ339011"  # The text goes on to quote the message, and gives no cause.
_LOGIN = ""  # The answer to CONNECT names no receipt, so its handler has this name.
_FOR_NOBODY = "the broker sent a frame for nobody"

FrameHandler = Callable[[list[Frame]], None]


def error_text(frame: Frame) -> str:
    """An ERROR frame in one line."""
    text = frame.headers.get("message") or frame.body.decode(errors="replace").strip().partition("\n")[0]
    if text.startswith(_ARTEMIS_REFUSAL):
        return "it is full, or the login has no permission to send; the broker's log says which"
    return " ".join(redact(text).split())[:300] or "no reason given"


class Mailbox:
    """Frames for a thread that waits for them. `put` is the handler."""

    def __init__(self, wire: StompSocket) -> None:
        self._wire = wire
        self._frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()

    def put(self, frames: list[Frame]) -> None:
        for frame in frames:
            self._frames.put(frame)
        if self._wire.fault:
            self._frames.put(None)

    def clear(self) -> int:
        """Returns how many bytes were in it."""
        return sum(frame.size for _ in range(self._frames.qsize()) if (frame := self._frames.get()))

    def get(self, timeout: float = ANSWER_TIMEOUT) -> Frame:
        try:
            frame = self._frames.get(not self._wire.fault, timeout)
        except queue.Empty:
            frame = None
        if frame is None:
            fault = self._wire.fault
            raise StompError(fault) if fault else StompTimeout(f"no answer within {timeout:.3g} s")
        if frame.command == "ERROR":
            raise StompRefusal(error_text(frame))
        return frame


class StompConnection(Protocol12):  # type: ignore[misc]
    """Gives each frame to the handler that its subscription names, or its receipt id up to the first dot.

    Handlers run on the connection's thread. They also get an empty list at every tick, and when the connection ends.
    """

    def __init__(self, wire: StompSocket) -> None:
        super().__init__(wire)
        self.wire = wire
        self.handlers: dict[str, FrameHandler] = {}
        self.holders = 0  # how many it has ever had
        self.lock = threading.Lock()  # for a holder that must keep the other holders out for a moment
        self.in_network: tuple[float, bool] | None = None  # when Classic was last asked that, and its answer
        self.abandoned = 0  # bytes delivered to subscriptions that have ended; Classic keeps them until we disconnect
        self.spare_transaction_ids: list[str] = []
        self._mark = f"bridge-{os.urandom(8).hex()}"
        self._serials = itertools.count()
        self._parser = StompParser(self._mark)
        self._awaited_echo: str | None = None
        wire.listen(self._receive, self._tick)

    def log_in(self, address: Address, heartbeat: float, client_id: str | None, timeout: float) -> None:
        self.handlers[_LOGIN] = (mailbox := Mailbox(self.wire)).put
        # We promise heartbeats only half as often as we send them, since Classic allows no slack.
        intervals = round(heartbeat * 2000), round(heartbeat * 1000)
        headers = {"heart-beat": f"{intervals[0]},{intervals[1]}", "client-id": client_id}
        self.connect(address.user, address.password, headers=headers, with_connect_command=True)
        answer = mailbox.get(timeout).headers
        del self.handlers[_LOGIN]
        if answer.get("version") != "1.2":
            raise StompError("the server does not speak STOMP 1.2")
        self.broker = BrokerVersion.from_greeting(answer)
        self.is_artemis = self.broker.is_artemis
        if fault := self.broker.fault(reads_topic=False):
            raise StompError(fault)
        offered = answer.get("heart-beat", "0,0").replace(" ", "").split(",")
        ours, theirs = calculate_heartbeats(offered, intervals)
        if ours:
            self.wire.beat_every = min(heartbeat, int(offered[1]) / 2000)
        if theirs:
            self.wire.silence_limit = 3 * theirs / 1000

    def new_name(self) -> str:
        return f"{self._mark}-{next(self._serials)}"

    def new_transaction_id(self) -> str:
        """Uses the ids of ended transactions again, because Artemis keeps a session for each id that it has seen."""
        with self.lock:
            return self.spare_transaction_ids.pop() if self.spare_transaction_ids else self.new_name()

    @contextmanager
    def mailbox(self) -> Iterator[tuple[str, Mailbox]]:
        name, mailbox = self.new_name(), Mailbox(self.wire)
        self.handlers[name] = mailbox.put
        try:
            yield name, mailbox
        finally:
            del self.handlers[name]

    def ask(self, command: str, headers: dict[str, str], timeout: float = ANSWER_TIMEOUT) -> None:
        """Sends a frame and waits for its receipt."""
        with self.mailbox() as (name, mailbox):
            self.send_frame(command, {**headers, "receipt": name})
            mailbox.get(timeout)

    def round_trip(self) -> None:
        """Returns once the broker has handled all that was sent before."""
        with self.mailbox() as (name, mailbox):
            self._echo(name)
            mailbox.get()

    def is_broken(self) -> bool:
        """Also true if the broker keeps so much memory for the connection that it should be replaced."""
        return bool(self.wire.fault) or self.abandoned > _MAX_ABANDONED

    def close(self) -> None:
        if _LOGIN not in self.handlers:
            with suppress(StompError):
                self.ask("DISCONNECT", {}, 1)
        self.wire.close()

    def _echo(self, receipt: str) -> None:
        """Makes the broker send a receipt, and do nothing else."""
        self.wire.send(f"BEGIN\ntransaction:echo\n\n\0ABORT\ntransaction:echo\nreceipt:{receipt}\n\n\0".encode())

    def _receive(self, data: bytes) -> None:
        by_name: dict[str, list[Frame]] = {}
        for frame in self._parser.feed(data):
            if frame.command == "MESSAGE":
                name = frame.headers.get("subscription", "")
            else:
                name = frame.headers.get("receipt-id", "").partition(".")[0]
            if name in by_name:
                by_name[name].append(frame)
            elif name.startswith(self._mark) or name in self.handlers:
                by_name[name] = [frame]
            else:  # If we went on, a cumulative ack could cover this frame.
                self._dispatch({name: some for name, some in by_name.items() if some[0].command != "MESSAGE"})
                raise StompError(error_text(frame) if frame.command == "ERROR" else _FOR_NOBODY)
        self._dispatch(by_name)
        if self._awaited_echo in by_name:
            self._awaited_echo = None
        if self._awaited_echo is None and self._parser.needs_next_frame():
            self._awaited_echo = self.new_name()
            self._echo(self._awaited_echo)

    def _dispatch(self, by_name: dict[str, list[Frame]]) -> None:
        for name, frames in by_name.items():
            if handler := self.handlers.get(name):
                handler(frames)

    def _tick(self) -> None:
        for handler in list(self.handlers.values()):
            handler([])


def _address(settings: ActiveMQSettings, beside: StompConnection | None) -> Address:
    """Of the url's hosts, a connection `beside` another may use only the one that the other is connected to."""
    address = settings.url.address()
    return address._replace(hosts=(beside.wire.current_host_and_port,)) if beside else address


def _connect(settings: ActiveMQSettings, address: Address, client_id: str | None) -> StompConnection:
    """Connects to the first host that lets us in."""
    if settings.tls and address.scheme != "stomp+ssl":
        raise StompError(NOT_ENCRYPTED)
    if not address.hosts or not f"{address.user}{address.password}".isprintable():
        raise StompError("the url needs a host, and a login without control characters")
    tls = (settings.tls or Tls.model_validate({})).context(settings.key) if address.scheme == "stomp+ssl" else None
    timeout = min(max(3 * settings.heartbeat, 3), 8, 16 / len(address.hosts))
    causes = []
    for host, given_port in address.hosts:
        port = given_port or _PORTS[address.scheme]
        deadline, connection = monotonic() + timeout, None
        try:
            connection = StompConnection(StompSocket(host, port, tls, timeout))
            connection.log_in(address, settings.heartbeat, client_id, max(1, round(deadline - monotonic())))
            return connection
        except StompError as error:
            if connection:
                connection.close()
            causes.append(f"{host}:{port}: {_explain(error, client_id) if isinstance(error, StompRefusal) else error}")
    raise StompError("; ".join(causes))


def _explain(error: StompRefusal, client_id: str | None) -> str:
    if client_id and "already connected" in str(error):
        return f"another consumer has the durable subscription (client id {client_id}); waiting for it to leave"
    return f"login refused: {error}"


def _connection_pool() -> SharedConnections[StompConnection]:
    return SharedConnections(_MAX_HOLDERS)


class ConnectionHolder:
    """One user's hold on a pooled connection, which it shares only with holders of the same purpose."""

    def __init__(
        self,
        settings: ActiveMQSettings,
        context: TransportContext,
        purpose: Literal["consume", "produce", "inspect"],
        beside: "ConnectionHolder | None" = None,
    ) -> None:
        self._settings, self._purpose, self._beside = settings, purpose, beside
        self._pool = context.shared.get(_connection_pool)
        self._key: Hashable = None
        self._connection: StompConnection | None = None
        self.is_private = False  # Set it after a refusal, since a broker that hangs up does so on all holders.

    def connect(self) -> StompConnection:
        """The connection in use, or a new one in place of one that is broken."""
        if self._connection and not self._connection.is_broken():
            return self._connection
        self.release()
        settings = self._settings
        address = _address(settings, self._beside._connection if self._beside else None)
        client_id = settings.owner if self._purpose == "consume" and settings.topic is not None else None
        sole_holder = id(self) if self.is_private or client_id else None
        self._key = address, settings.tls, settings.heartbeat, self._purpose, sole_holder
        self._connection = connection = self._pool.acquire(self._key, lambda: _connect(settings, address, client_id))
        if connection.is_artemis and connection.holders and self._purpose == "consume" and not self.is_private:
            self.release()  # The more consumers a dropped connection had, the likelier Artemis is to mislay a message.
            self.is_private = True
            return self.connect()
        connection.holders += 1
        return connection

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._pool.release(self._key, connection)


def private_connection(settings: ActiveMQSettings, beside: StompConnection | None = None) -> closing[StompConnection]:
    """For trying what the broker may refuse, since it then hangs up."""
    return closing(_connect(settings, _address(settings, beside), None))


@contextmanager
def as_outage(settings: ActiveMQSettings, role: Role | None = None) -> Iterator[None]:
    """Turns errors into Down. Given a role, it checks the settings first, since a wildcard would reach other queues."""
    try:
        if role and (faults := settings.faults(role)):
            raise StompError(faults[0])
        yield
    except StompError as error:
        raise Down(f"{settings.key}: {error}") from None
    except ConfigError as error:
        raise Down(str(error)) from None
