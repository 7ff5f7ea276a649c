"""Replaces stomp.py's socket loop, which cannot time out a write, hides why a connect failed, spins when a TLS peer
closes, and counts only whole frames as signs of life. One thread serves a connection, heartbeats included."""

import contextlib
import select
import socket
import ssl
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from stomp.transport import BaseTransport
from stomp.utils import convert_frame, pack

from bridge.common import log
from bridge.common.settings import tls_cause
from bridge.common.supervisor import start_thread
from bridge.transports.activemq.frames import StompError

TICK = 0.25
_CHUNK = 2**18
_TLS_RECORD = 2**14
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def _cause(error: OSError) -> str:
    return tls_cause(error) if isinstance(error, ssl.SSLError) else str(error.strerror or error).lower()


class StompSocket(BaseTransport):  # type: ignore[misc]
    vhost = None

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float) -> None:
        super().__init__()
        self.current_host_and_port = host, port
        try:
            self._socket = socket.create_connection((host, port), timeout)
        except OSError as error:
            raise StompError(f"unreachable: {_cause(error)}") from None
        except UnicodeError:
            raise StompError("unreachable: this is not a valid host name") from None
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_hostname=host)
        except OSError as error:
            self._socket.close()
            raise StompError(_cause(error)) from None
        self._socket.setblocking(False)
        self._tls = tls is not None
        self._wake_in, self._wake_out = socket.socketpair()  # A byte on it ends the thread's wait.
        self._wake_out.setblocking(False)
        self._lock = threading.Lock()  # A TLS socket allows one call at a time.
        self._outgoing: deque[memoryview] = deque()
        self._sent_at = monotonic()
        self.queued = self.written = 0  # how many bytes were given to `send`, and how many the socket has taken
        self.beat_every = self.silence_limit = float("inf")
        self.fault: str | None = None

    def listen(self, receive: Callable[[bytes], None], tick: Callable[[], None]) -> None:
        """Both are called on the connection's thread; `tick` every TICK seconds and once after the end."""
        self._thread = start_thread("stomp", lambda: self._run(receive, tick))

    def transmit(self, frame: Any) -> None:
        self.send(pack(convert_frame(frame)))  # stomp.py's own method would log the password at debug level.

    def send(self, data: bytes) -> None:
        """Never waits and never raises: a failure shows as `fault`."""
        with self._lock:
            if self.fault or not data:
                return
            self._outgoing.append(memoryview(data))
            self.queued += len(data)
            self._sent_at = monotonic()
            if len(self._outgoing) == 1:
                self._flush()
                if self._outgoing:
                    self._wake()

    def close(self) -> None:
        self._end("the connection was closed")
        self._thread.join(0.5)

    def _end(self, reason: str) -> None:
        with self._lock:
            self.fault = self.fault or reason
            self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_out.send(b"!")

    def _flush(self) -> None:
        with contextlib.suppress(OSError):  # Reading meets a real fault too, after any last ERROR frame.
            while self._outgoing:
                data = self._outgoing[0]
                sent = self._socket.send(data[:_CHUNK])
                self.written += sent
                if sent < len(data):
                    self._outgoing[0] = data[sent:]
                else:
                    self._outgoing.popleft()

    def _read(self, buffer: memoryview) -> bytes:
        size = 0
        with self._lock:
            try:
                while got := self._socket.recv_into(buffer[size:]):
                    size += got
                    if not self._tls or size > _CHUNK - _TLS_RECORD:
                        break
                if not size:
                    raise StompError("the broker closed the connection")
            except _WOULD_BLOCK:
                pass
            except OSError:
                if not size:
                    raise
        if sys.platform == "linux":  # Classic holds a small frame back until TCP acknowledges the one before.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return bytes(buffer[:size])

    def _run(self, receive: Callable[[bytes], None], tick: Callable[[], None]) -> None:
        try:
            self._serve(receive, tick)
        except StompError as error:
            self._end(str(error))
        except OSError as error:
            self._end(_cause(error))
        except Exception as error:
            log.exception("internal error in a STOMP connection")
            self._end(f"internal error: {type(error).__name__}")
        finally:
            self._end("the connection's thread failed")
            with self._lock:
                self._outgoing.clear()
                for each in (self._socket, self._wake_in, self._wake_out):
                    each.close()
            tick()

    def _serve(self, receive: Callable[[bytes], None], tick: Callable[[], None]) -> None:
        buffer = memoryview(bytearray(_CHUNK))
        poll = select.poll()
        poll.register(self._wake_in, select.POLLIN)
        wake_in = self._wake_in.fileno()
        heard = ticked = monotonic()
        while not self.fault:
            poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._outgoing else 0))
            for descriptor, events in poll.poll(TICK * 1000):
                if descriptor == wake_in:
                    self._wake_in.recv(4096)
                    continue
                if events != select.POLLOUT and (data := self._read(buffer)):
                    receive(data)
                    heard = monotonic()
                if events & select.POLLOUT:
                    with self._lock:
                        self._flush()
            now = monotonic()
            if now - ticked >= TICK:
                ticked = now
                if now - heard > self.silence_limit:
                    raise StompError(f"no heartbeat from the broker for {self.silence_limit:g} s")
                if now - self._sent_at >= self.beat_every - TICK and not self._outgoing:
                    self.send(b"\n")
                tick()
