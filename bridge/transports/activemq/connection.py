"""A logged-in STOMP connection that several queues share, and each queue's hold on one."""

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Callable, Hashable, Iterator
from time import monotonic
from typing import Literal

from stomp.protocol import Protocol12
from stomp.utils import calculate_heartbeats

from bridge.common.secrets import Address, redact
from bridge.common.settings import Tls
from bridge.errors import ConfigError, Down
from bridge.transports.activemq.frames import Frame, StompError, StompParser
from bridge.transports.activemq.settings import ActiveMQQueue, Role
from bridge.transports.activemq.versions import BrokerVersion
from bridge.transports.activemq.wire import StompSocket
from bridge.transports.kit.connections import Shared

ANSWER_TIMEOUT = 10.0
_PORTS = {"stomp": 61613, "stomp+ssl": 61614}
_USERS = 50
_WORN = 64 * 2**20
_ARTEMIS_REFUSAL = "AMQ339011"  # It goes on to quote the message, and gives no cause.

Route = Callable[[list[Frame]], None]


class StompRefusal(StompError):
    """The broker answered with an ERROR frame."""


class StompTimeout(StompError):
    """The broker did not answer in time."""


def error_text(frame: Frame) -> str:
    """An ERROR frame in one line."""
    text = frame[1].get("message") or frame[2].decode(errors="replace").strip().partition("\n")[0]
    if text.startswith(_ARTEMIS_REFUSAL):
        return "it is full, or the login has no permission to send; the broker's log says which"
    return " ".join(redact(text).split())[:300] or "no reason given"


class Mailbox:
    """Frames for a thread that waits for them."""

    def __init__(self, connection: "StompConnection") -> None:
        self._wire = connection.wire
        self._frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()

    def put(self, frames: list[Frame]) -> None:
        for frame in frames:
            self._frames.put(frame)
        if self._wire.fault:
            self._frames.put(None)

    def backlog(self) -> int:
        """Empties the mailbox, and returns how many bytes were in it."""
        return sum(frame[3] for _ in range(self._frames.qsize()) if (frame := self._frames.get()))

    def get(self, timeout: float = ANSWER_TIMEOUT) -> Frame:
        try:
            frame = self._frames.get(not self._wire.fault, timeout)
        except queue.Empty:
            frame = None
        if frame is None:
            raise (
                StompError(self._wire.fault) if self._wire.fault else StompTimeout(f"no answer within {timeout:.3g} s")
            )
        if frame[0] == "ERROR":
            raise StompRefusal(error_text(frame))
        return frame


class StompConnection(Protocol12):  # type: ignore[misc]
    """Hands each frame to the route that its subscription or receipt id names.

    Routes run on the connection's thread. They also get an empty list at every tick, and when the connection ends.
    """

    def __init__(self, wire: StompSocket) -> None:
        super().__init__(wire)
        self.wire = wire
        self.handlers: dict[str, Route] = {}
        self.server = BrokerVersion(is_artemis=False, version=None)
        self.is_artemis = False
        self.network: tuple[float, bool] | None = None  # When Classic was asked whether it is in one, and the answer.
        self.links = 0  # users that it has ever had
        self.turn = threading.Lock()  # for users who must have the connection to themselves for a moment
        self.abandoned = 0  # bytes delivered to subscriptions that ended; Classic keeps them until we disconnect
        self.spare_transactions: list[str] = []  # Artemis keeps a session for each id that it has ever seen
        self._mark = f"bridge-{os.urandom(8).hex()}"
        self._serials = itertools.count()
        self._parser = StompParser(self._mark)
        self._greeting: Mailbox | None = Mailbox(self)
        self._nudge: str | None = None
        wire.listen(self._receive, self._tick)

    def log_in(self, address: Address, heartbeat: float, client_id: str | None, timeout: float) -> None:
        # We promise half the pace that we keep, since Classic allows no slack.
        pace = round(heartbeat * 2000), round(heartbeat * 1000)
        greeting = self._greeting
        assert greeting
        headers = {"heart-beat": f"{pace[0]},{pace[1]}", "client-id": client_id}
        self.connect(address.user, address.password, headers=headers, with_connect_command=True)
        answer = greeting.get(timeout)[1]
        self._greeting = None
        if answer.get("version") != "1.2":
            raise StompError("the server does not speak STOMP 1.2")
        self.server = BrokerVersion.from_greeting(answer)
        self.is_artemis = self.server.is_artemis
        if fault := self.server.fault(reads_topic=False):
            raise StompError(fault)
        ours, theirs = calculate_heartbeats(answer.get("heart-beat", "0,0").replace(" ", "").split(","), pace)
        asked = int(answer.get("heart-beat", "0,0").partition(",")[2])
        if ours:
            self.wire.beat_every = min(heartbeat, asked / 2000)
        if theirs:
            self.wire.silence_limit = 3 * theirs / 1000

    def new_name(self) -> str:
        return f"{self._mark}-{next(self._serials)}"

    @contextlib.contextmanager
    def mailbox(self) -> Iterator[tuple[str, Mailbox]]:
        name, mailbox = self.new_name(), Mailbox(self)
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

    def echo(self, receipt: str) -> None:
        """Makes the broker send a receipt, and do nothing else."""
        self.wire.send(f"BEGIN\ntransaction:echo\n\n\0ABORT\ntransaction:echo\nreceipt:{receipt}\n\n\0".encode())

    def is_broken(self) -> bool:
        """Also true of one that should get no new users."""
        return bool(self.wire.fault) or self.abandoned > _WORN

    def close(self) -> None:
        if self._greeting is None:
            with contextlib.suppress(StompError):
                self.ask("DISCONNECT", {}, 1)
        self.wire.end("the connection was closed")
        self.wire.join()

    def _receive(self, data: bytes) -> None:
        frames = self._parser.feed(data)
        if greeting := self._greeting:
            greeting.put(frames)
            return
        routed: dict[str, list[Frame]] = {}
        for frame in frames:
            if frame[0] == "MESSAGE":
                name = frame[1].get("subscription", "")
            else:
                name = frame[1].get("receipt-id", "").partition(".")[0]
            if name in routed:
                routed[name].append(frame)
            elif name.startswith(self._mark):
                routed[name] = [frame]
            else:  # nobody's frame: going on could acknowledge past it
                self._deliver({name: some for name, some in routed.items() if some[0][0] != "MESSAGE"})
                raise StompError(error_text(frame) if frame[0] == "ERROR" else "the broker sent a frame for nobody")
        self._deliver(routed)
        if self._nudge in routed:
            self._nudge = None
        if self._nudge is None and self._parser.is_unsure():
            self._nudge = self.new_name()
            self.echo(self._nudge)

    def _deliver(self, routed: dict[str, list[Frame]]) -> None:
        for name, frames in routed.items():
            if route := self.handlers.get(name):
                route(frames)

    def _tick(self) -> None:
        if greeting := self._greeting:
            greeting.put([])
        for route in list(self.handlers.values()):
            route([])


def _connect(settings: ActiveMQQueue, address: Address, client_id: str | None) -> StompConnection:
    """To the first host that lets us in."""
    if settings.tls and address.scheme != "stomp+ssl":
        raise StompError("tls is set, but a stomp:// url is not encrypted; write stomp+ssl://")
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
            causes.append(f"{host}:{port}: {_explain(error, client_id)}")
    raise StompError("; ".join(causes))


def _explain(error: StompError, client_id: str | None) -> str:
    if not isinstance(error, StompRefusal):
        return str(error)
    if client_id and "already connected" in str(error):
        return f"another consumer has the durable subscription (client id {client_id}); waiting for it to leave"
    return f"login refused: {error}"


_shared: Shared[StompConnection] = Shared(_USERS)


class ConnectionHolder:
    """One user's hold on a connection. Users share one only with others of the same purpose."""

    def __init__(
        self,
        settings: ActiveMQQueue,
        purpose: Literal["consume", "produce", "look"],
        beside: "ConnectionHolder | None" = None,
    ) -> None:
        """Of the url's hosts, a link `beside` another uses only the one that the other is connected to."""
        self._settings, self._purpose, self._beside = settings, purpose, beside
        self._held: tuple[Hashable, StompConnection] | None = None
        self.alone = False  # set after a refusal, since a broker may hang up on everyone with it

    def connect(self) -> StompConnection:
        """The connection in use, or a new one in place of one that is broken."""
        if self._held and not self._held[1].is_broken():
            return self._held[1]
        self.release()
        settings = self._settings
        address = settings.url.address()
        if self._beside and self._beside._held:
            address = _only_host_of(self._beside._held[1], address)
        client_id = settings.owner if self._purpose == "consume" and settings.topic is not None else None
        key = address, settings.tls, settings.heartbeat, self._purpose, id(self) if self.alone or client_id else None
        connection = _shared.acquire(key, lambda: _connect(settings, address, client_id))
        self._held = key, connection
        if connection.is_artemis and connection.links and self._purpose == "consume" and not self.alone:
            self.release()  # the more consumers a dropped connection had, the likelier Artemis is to mislay a message
            self.alone = True
            return self.connect()
        connection.links += 1
        return connection

    def is_sole_user(self) -> bool:
        return self._held is not None and self._held[1].links == 1

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            _shared.release(*held)


def _only_host_of(connection: StompConnection, address: Address) -> Address:
    return address._replace(hosts=(connection.wire.current_host_and_port,))


@contextlib.contextmanager
def private_connection(settings: ActiveMQQueue, beside: StompConnection | None = None) -> Iterator[StompConnection]:
    """For trying what the broker may refuse, since it then hangs up."""
    address = settings.url.address()
    with contextlib.closing(_connect(settings, _only_host_of(beside, address) if beside else address, None)) as private:
        yield private


@contextlib.contextmanager
def as_outage(settings: ActiveMQQueue) -> Iterator[None]:
    try:
        yield
    except StompError as error:
        raise Down(f"{settings.key}: {error}") from None
    except ConfigError as error:
        raise Down(str(error)) from None


def require_sound(settings: ActiveMQQueue, role: Role) -> None:
    """For callers that skipped `check`: a name with a comma or a wildcard would reach other queues."""
    if faults := settings.faults(role):
        raise StompError(faults[0])
