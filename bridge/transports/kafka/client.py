"""Builds librdkafka clients, starts their threads, and makes their errors readable."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from bridge.common import log
from bridge.common.secrets import redact
from bridge.common.supervisor import start_thread
from bridge.errors import ConfigError
from bridge.transports.kafka.settings import KafkaSettings

Client = TypeVar("Client")

DENIED = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED)
_DEFAULTS = {"client.id": "queue-bridge", "socket.keepalive.enable": True, "reconnect.backoff.max.ms": 1000}
# librdkafka has two names for these properties. The user's value must replace our default under either name.
_ALIASES = {"queue.buffering.max.ms": "linger.ms", "fetch.message.max.bytes": "max.partition.fetch.bytes"}
_NOISE = re.compile(r"Failed to create \w+: | \(after \d+ms in state [^)]*\)|\w+://|/bootstrap|error:[0-9A-F]+:")


class _Log:
    """Takes librdkafka's log, which would go to stderr. Errors reach the user through Down instead."""

    def __init__(self, queue: KafkaSettings) -> None:
        self._key, self._debug = queue.key, "debug" in queue.options

    def log(self, level: int, form: str, facility: str, client: str, text: str) -> None:
        if self._debug:
            log.info("librdkafka", queue=self._key, detail=redact(text), facility=facility)


def build(kind: Callable[[dict[str, Any]], Client], queue: KafkaSettings, defaults: Mapping[str, Any]) -> Client:
    """Raises ConfigError if librdkafka refuses the settings."""
    chosen = {_ALIASES.get(name, name): value for name, value in queue.properties().items()}
    try:
        return kind({**_DEFAULTS, **defaults, **chosen, "logger": _Log(queue)})
    except KafkaException as error:
        raise ConfigError(f"{queue.key}.options: {explain(error)}") from None


def option_faults(queue: KafkaSettings) -> list[str]:
    """Has librdkafka judge each option's name and value, with no server to connect to and no secret resolved."""
    faults = []
    for name, value in queue.options.items():
        if isinstance(value, str) and name != "debug":
            try:
                Producer({name: value, "log_level": 0})
            except KafkaException as error:
                if "Failed to create" not in error.args[0].str():  # that is about how options combine
                    faults.append(f"{queue.key}.options: {explain(error)}")
    return faults


def explain(error: KafkaError | KafkaException) -> str:
    cause = error.args[0] if isinstance(error, KafkaException) else error
    return redact(" ".join(_NOISE.sub("", cause.str()).split()))


def code(error: KafkaException) -> int:
    return int(error.args[0].code())


def checked(partitions: list[TopicPartition]) -> list[TopicPartition]:
    for partition in partitions:
        if partition.error:
            raise KafkaException(partition.error)
    return partitions


class ClientThread(ABC):
    """The owner of a client that needs a thread. An error on that thread becomes a `fault`, so the rules reconnect."""

    def __init__(self) -> None:
        self.fault: str | None = None
        self._closing = threading.Event()

    @abstractmethod
    def _run(self) -> None: ...

    @abstractmethod
    def _finish(self) -> None:
        """Follows `_run`, however that has ended. It keeps the client for its users until `close` is called."""

    def _start(self, name: str) -> threading.Thread:
        def run() -> None:
            for step in (self._run, self._finish):
                try:
                    step()
                except BaseException as error:
                    self._fail(redact(f"internal error in thread {name}: {type(error).__name__}: {error}"))
                    log.exception("internal error", thread=name)

        return start_thread(name, run)

    def _fail(self, reason: str) -> None:
        self.fault = self.fault or reason

    def is_broken(self) -> bool:
        return self.fault is not None

    def close(self) -> None:
        self._closing.set()
