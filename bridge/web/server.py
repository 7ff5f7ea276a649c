"""The listening server, on a thread of its own, so that the main thread keeps the signals."""

import errno
import ipaddress
import socket
import ssl
import time
from contextlib import suppress
from typing import Self

import uvicorn

from bridge.common import log
from bridge.common.supervisor import start_thread
from bridge.config import Config
from bridge.config.server import parse_listen
from bridge.errors import BridgeError, ConfigError, Down
from bridge.store.databases import Databases
from bridge.web.access import NO_TOKENS
from bridge.web.app import App
from bridge.web.protocol import StrictHttpProtocol
from bridge.web.service import Service

STOP_WITHIN = 3  # seconds for the requests under way
SHORT_SECRET = 16
RETIRE_AFTER = 600.0  # seconds after a reload by which the uploads that began before it have ended


def _bind(address: str, key: str) -> socket.socket:
    try:
        host, port = parse_listen(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((socket.getaddrinfo(host, port, family)[0][4][0], port), family=family)
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from None
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        # A port may come free, so that is no config error, and systemd may try again.
        kind = BridgeError if error.errno == errno.EADDRINUSE else ConfigError
        raise kind(f"{key}: cannot listen on {address}: {cause}") from None


class WebServer:
    """Serves HTTP for the length of a `with` block. `listen` takes the place of the config's address."""

    def __init__(self, config: Config, listen: str | None = None, writing: Databases | None = None) -> None:
        self._databases = Databases(config.store, create=False), writing or Databases(config.store)
        self._own_databases = self._databases[: 1 if writing else 2]  # a daemon releases its own
        self._app = App(Service(config, *self._databases))
        self._store_at = config.store.location()
        self._tls = self._certificate = config.server.tls.context() if config.server.tls else None
        if self._tls:  # each handshake takes the certificate of the latest reload
            self._tls.sni_callback = lambda link, name, context: setattr(link, "context", self._certificate)
        self._socket = _bind(listen or config.server.listen, "--listen" if listen else "server.listen")
        host, port = self._socket.getsockname()[:2]
        self.url = f"{'https' if self._tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        self._turned_at = time.monotonic()
        self._server = uvicorn.Server(self._settings(config, self._tls))

    def _settings(self, config: Config, tls: ssl.SSLContext | None) -> uvicorn.Config:
        return uvicorn.Config(
            self._app,
            http=StrictHttpProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=config.server.timeout,  # type: ignore[arg-type]
            timeout_graceful_shutdown=STOP_WITHIN,
            callback_notify=self._turned,
            timeout_notify=1,
            ssl_context_factory=(lambda config, default: tls) if tls else None,
        )

    def prepare_store(self) -> None:
        """Sets the store up. An outage is no reason not to serve; a store from a newer release is."""
        with suppress(Down):
            self._databases[1].store.prepare()

    def __enter__(self) -> Self:
        self._thread = start_thread("web", lambda: self._server.run([self._socket]))
        log.info("serving", url=self.url)
        self._advise(self._app.service.config)
        if not self._tls and not ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback:
            log.warning("tokens cross the network unencrypted; set server.tls, or put a TLS proxy in front")
        return self

    def _advise(self, config: Config) -> None:
        if not config.server.tokens:
            log.warning(NO_TOKENS)
        for name, token in config.server.tokens.items():
            if len(token.secret.reveal()) < SHORT_SECRET:
                log.warning("a short secret can be guessed; make one with `openssl rand -hex 24`", token=name)

    def is_responsive(self) -> bool:
        """Has the event loop turned lately? Raises BridgeError if it has ended."""
        if not self._thread.is_alive():
            raise BridgeError("the HTTP server has stopped")
        return time.monotonic() - self._turned_at < 30

    async def _turned(self) -> None:
        self._turned_at = time.monotonic()

    def reload(self, config: Config) -> None:
        """Serves new requests under this config. If it raises ConfigError, nothing has changed."""
        old, server = self._app.service, config.server
        service = Service(config, *self._databases)
        fixed = {
            "store": config.store != old.config.store or config.store.location() != self._store_at,
            "server.listen": server.listen != old.config.server.listen,
            "server.tls": bool(server.tls) != bool(self._tls),
        }
        if faults := [f"{key}: a change here needs a restart" for key, changed in fixed.items() if changed]:
            raise ConfigError(*faults)
        self._certificate = server.tls.context() if server.tls else None
        self._server.config.timeout_keep_alive = server.timeout  # type: ignore[assignment]
        self._app.service = service
        self._advise(config)
        start_thread("retire config", lambda: self._retire(old))

    def _retire(self, old: Service) -> None:
        """Closes the connections of the config before a reload, once its requests have had time to end."""
        time.sleep(RETIRE_AFTER)
        old.posters.close()
        config = self._app.service.config
        for databases in self._own_databases:
            databases.release_unused((), config.outside_urls(config.queues.values()))

    def __exit__(self, *exception: object) -> None:
        self._server.should_exit = True
        self._thread.join(STOP_WITHIN + 1)
        start_thread("close web", self._close).join(1)

    def _close(self) -> None:
        self._app.service.posters.close()
        self._app.service.context.close()
