"""What every operation works with."""

import getpass
from collections.abc import Iterable
from functools import lru_cache

from bridge.common.display import iso_time
from bridge.config import Config
from bridge.config.aliases import with_store_aliases
from bridge.config.faults import did_you_mean
from bridge.config.model import staged
from bridge.engine.ends import reading_context
from bridge.errors import ConfigError
from bridge.store import counts
from bridge.store.database import Database, NoStore
from bridge.store.databases import COMPARE_WITHIN, Databases
from bridge.transports.context import SharedObjects, TransportContext
from bridge.transports.queue import Queue


@lru_cache(64)  # rows of one batch have one time
def iso(millis: int | None) -> str | None:
    return iso_time(millis)


def shell_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


class Context:
    """`looking` never creates a store; `writing` does."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.looking = Databases(config.store, create=False)
        self.writing = Databases(config.store)
        self.shared = SharedObjects()

    @property
    def store(self) -> Database:
        return self.looking.store

    def identified(self) -> Config:
        """The config, once it is known which of its queues' URLs name the store. This connects to those databases."""
        config = self.config
        aliases = self.looking.store_aliases(config.outside_urls(config.queues.values()), COMPARE_WITHIN)
        self.config = with_store_aliases(config, aliases)
        return self.config

    def for_looking_at(self, queue: Queue) -> TransportContext:
        """With the rule that reads the queue, if one does, since a transport may keep that rule's position."""
        rule = next((rule for rule in self.config.rules.values() if rule.source is queue), None)
        context = TransportContext(self.looking, self.shared)
        return reading_context(context, rule) if rule else context

    def for_writing(self) -> TransportContext:
        return TransportContext(self.writing, self.shared)

    def stored_names(self, queues: Iterable[str] = (), rules: Iterable[str] = ()) -> list[str] | None:
        """The store's names for the rows of these queues that are also these rules'; None if neither narrows them."""
        queues, rules = list(queues), list(rules)
        config = self.identified() if queues or rules else self.config
        chosen = [{self._stored_name(name) for name in queues}] if queues else []
        chosen += [{rule.queue for rule in config.select(rules)}] if rules else []
        return [rows for name in sorted(set.intersection(*chosen)) for rows in (name, staged(name))] if chosen else None

    def _stored_name(self, name: str) -> str:
        config = self.config
        if name in config.queues or name in config.topics:
            return config.stored_as(name)
        try:
            with self.store.connect() as connection:  # rows can outlive their queue in the config
                stored = counts.queues(connection)
        except NoStore:
            stored = []
        if name in stored or staged(name) in stored or any(rule.queue == name for rule in config.rules.values()):
            return name
        raise ConfigError(f"no queue is named {name!r}{did_you_mean(name, {*config.queues, *stored}, or_list=True)}")

    def close(self) -> None:
        self.looking.close()
        self.writing.close()
