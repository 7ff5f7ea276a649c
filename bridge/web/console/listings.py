"""The rows that an address of the console stands for."""

from dataclasses import dataclass, replace
from typing import Any

from bridge.config import Config
from bridge.operations import rows
from bridge.store.browse import Selection, State
from bridge.store.database import Database
from bridge.transports.database import DatabaseQueue
from bridge.web.console.render import link
from bridge.web.console.session import Visit
from bridge.web.errors import HttpError

TABS: dict[str, State] = {"backlog": "backlog", "retrying": "retry", "dead": "dead"}
NOUNS = {"backlog": "message", "retrying": "retry", "dead": "dead letter"}
FILTERS = ("search", "error", "cause", "rule")


def queue_name(config: Config, stored: str) -> str:
    """The config's name for what the store calls this."""
    if stored in config.queues or stored in config.topics:
        return stored
    return next((name for name in config.queues if config.stored_as(name) == stored), stored)


@dataclass
class Listing:
    """One tab of a queue, or of every queue in the store, as far as the filters let through."""

    queue: str | None
    tab: str
    at_source: bool  # the backlog on the queue's own server, rather than what the store has of it
    database: Database | None  # None on a broker
    selection: Selection

    @property
    def noun(self) -> str:
        return NOUNS[self.tab]

    @property
    def filters(self) -> dict[str, str]:
        return {name: value for name in FILTERS if (value := getattr(self.selection, name)) is not None}

    def link(self, path: str, /, **terms: Any) -> str:
        own = {"queue": self.queue, "tab": self.tab, "source": 1 if self.at_source else None}
        return link(path, **own | self.filters | terms)

    def unfiltered(self) -> "Listing":
        return replace(self, selection=Selection(self.selection.state, self.selection.queues))

    def rows_here(self) -> Database:
        if self.database is None:
            raise HttpError(400, f"{self.queue} is on a broker, where the console only looks")
        return self.database


def listing_of(visit: Visit) -> Listing:
    context, name, tab = visit.context, visit.term("queue") or None, visit.term("tab") or "backlog"
    if tab not in TABS:
        raise HttpError(404, "there is no such tab")
    queue = context.config.queues.get(name or "")
    at_source = bool(visit.term("source") and queue and not context.config.in_store(queue)) and tab == "backlog"
    database, queues = context.store, context.stored_names([name] if name else [])
    terms = {word: visit.term(word) for word in FILTERS}
    terms |= {word: terms[word] or None for word in ("search", "error")}
    selection = Selection(TABS[tab], queues, **terms)  # type: ignore[arg-type]
    if at_source and name:
        location = rows.location_of(context, name) if isinstance(queue, DatabaseQueue) else None
        return Listing(name, tab, True, location and location[0], replace(selection, queues=location and location[1]))
    return Listing(name, tab, False, database, selection)
