"""The lists of messages, and the page of one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from starlette.responses import Response

from bridge.contracts import digest
from bridge.errors import BridgeError
from bridge.message import Message
from bridge.operations import rows
from bridge.operations.rows import Stored
from bridge.store.browse import Selection
from bridge.web.console import bodies
from bridge.web.console.listings import Listing, listing_of, queue_name
from bridge.web.console.session import Visit, route
from bridge.web.errors import HttpError, http_error_for

PAGE = 50
BROWSED = 500  # messages that a search reads on a broker
PAGE_TIMEOUT = 0.07  # seconds that a page waits for a count; the script fetches a slower one
GROUPS = 50


def _from_broker(visit: Visit, name: str) -> Iterator[Stored]:
    """Browses a queue on a broker. A message there has no row and perhaps no id, so a digest stands for its row."""
    for message in rows.peek(visit.context, name, None, BROWSED):
        assert isinstance(message, Message)
        size = None if message.body is None else len(message.body)
        key = digest(f"{message.id!a}", message).hex()
        yield Stored(message, key, name, "ready", size, None, None, False, None, [])


def _look_at_broker(visit: Visit, listing: Listing) -> list[Stored]:
    wanted = listing.selection.search
    found = (
        replace(item, message=item.message.replace(body=(item.message.body or b"")[:200]))
        for item in _from_broker(visit, listing.queue or "")
        if wanted in (None, (m := item.message).id, m.correlation_id, m.origin and m.origin.id)
    )
    return list(islice(found, PAGE))


def _resolved(listing: Listing, text: str) -> Listing:
    """Decides whether the text of the search box is an id or part of an error.

    The page's address then says which, so that an action on the results does not have to guess.
    """
    selection = replace(listing.selection, search=text)
    if listing.tab != "backlog" and not rows.page(listing.rows_here(), selection, 1, 0)[0]:
        selection = replace(listing.selection, error=text)
    return replace(listing, selection=selection)


def _groups(visit: Visit, listing: Listing) -> list[dict[str, Any]] | None:
    context, selection = visit.context, listing.unfiltered().selection
    key = "groups", listing.queue, listing.tab
    return visit.service.cache.get(key, lambda: rows.summary(context, selection), fresh=0.5, timeout=PAGE_TIMEOUT)


def _list(visit: Visit) -> Response:
    listing, config = listing_of(visit), visit.context.config
    if (text := visit.term("q")) is not None:
        listing = listing.unfiltered()
        return visit.go((_resolved(listing, text.strip()) if text.strip() else listing).link("messages"))
    after, fault = visit.number("after") or 0, None
    try:
        if listing.database:
            found, following = rows.page(listing.database, replace(listing.selection, after=after), PAGE, 200)
        else:
            found, following = _look_at_broker(visit, listing), None
    except BridgeError as error:
        if not listing.at_source:
            raise
        found, following, fault = [], None, http_error_for(error).reason
    groups = _groups(visit, listing) if listing.tab != "backlog" and not (listing.filters or after) else []
    snapshot = visit.service.snapshot_soon(PAGE_TIMEOUT)
    queues, rules = (snapshot.of("queue", "topic"), snapshot.of("rule")) if snapshot else ({}, {})
    stored = listing.queue and config.stored_as(listing.queue)
    reader = next((rules.get(rule.name) for rule in config.rules.values() if rule.queue == stored), None)
    own = queues.get(listing.queue or "") or reader
    counted = [own] if own else [] if listing.queue else [*queues.values(), *_dead_letter_rules(visit, rules)]
    backlog = "backlog" if listing.queue else "in_store"
    totals = {
        tab: None if not snapshot or any(row[name] is None for row in counted) else sum(row[name] for row in counted)
        for tab, name in (("backlog", backlog), ("retrying", "retrying"), ("dead", "dead"))
    }
    queue = config.queues.get(listing.queue or "")
    return visit.page(
        "messages.html",
        listing=listing,
        found=found,
        after=after,
        following=following,
        fault=fault,
        groups=groups and groups[:GROUPS],
        more_groups=len((groups or [])[GROUPS:]),
        totals=totals,
        reader=reader,
        own=queues.get(listing.queue or ""),
        page_size=PAGE,
        is_counting=snapshot is None or groups is None,
        is_outside=queue is not None and not config.in_store(queue),
        name_of=lambda stored: queue_name(config, stored),
        preview=bodies.preview,
        browsed=BROWSED,
    )


def _dead_letter_rules(visit: Visit, rules: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the status rows of rules that read dead letters. Their own failures are counted under no queue."""
    return [row for name, row in rules.items() if visit.context.config.rules[name].source is None]


def message_of(visit: Visit, listing: Listing, body_bytes: int | None) -> Stored:
    row = visit.term("row") or ""
    try:
        if listing.database:
            return rows.one(listing.database, Selection("any", listing.selection.queues, [row]), body_bytes)
        return next(item for item in _from_broker(visit, listing.queue or "") if item.row == row)
    except (rows.NotFound, StopIteration):
        raise HttpError(404, "this message is no longer here: it has been delivered, or deleted") from None


def _show(visit: Visit) -> Response:
    listing = listing_of(visit)
    item = message_of(visit, listing, bodies.SHOWN)
    listing = replace(listing.unfiltered(), tab={"ready": "backlog", "retry": "retrying"}.get(item.state, "dead"))
    view = bodies.view(item.message, item.size or 0, visit.term("view"))
    return visit.page("message.html", listing=listing, item=item, view=view, typed=bodies.typed)


def _download(visit: Visit) -> Response:
    """Sends the body as a file. With the message's own content type, a browser might run it as a page."""
    item = message_of(visit, listing_of(visit), None)
    headers = {"Content-Disposition": f'attachment; filename="{item.row}.bin"'}
    return Response(item.message.body or b"", headers=headers, media_type="application/octet-stream")


ROUTES = [route("/messages", _list), route("/message", _show), route("/body", _download)]
