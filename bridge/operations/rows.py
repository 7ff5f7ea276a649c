"""Looks at messages without consuming them, and acts on retries and dead letters."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any, Literal

import sqlalchemy as sa

from bridge.common.body import UnreadableBody
from bridge.common.display import iso_time, read_time
from bridge.common.settings import parse_duration
from bridge.common.values import is_unicode
from bridge.config import Topic
from bridge.config.model import staged
from bridge.errors import BridgeError, ConfigError
from bridge.message import EPOCH, Failure, Message, encoding_of, plain_declaration, to_json, to_millis
from bridge.operations.context import Context
from bridge.operations.post import prepare
from bridge.store import browse, counts, rows
from bridge.store.browse import Selection, State
from bridge.store.database import Database, NoStore
from bridge.store.failures import read_history
from bridge.transports.database import DatabaseQueue

# What `Stored.to_json` adds to a message's JSON form; `post --jsonl` passes over them.
ROW_KEYS = ("row", "queue", "state", "size", "created_at", "due_at", "in_work", "detail", "history")


class NotFound(BridgeError):
    """No message has that id. Another operator may just have replayed or deleted it."""


@dataclass
class Stored:
    """A message and its place in a database. `size` is the whole body's, also where the body was cut short."""

    message: Message
    row: str
    queue: str
    state: str
    size: int | None
    created_at: str | None
    due_at: str | None
    in_work: bool
    detail: str | None
    history: list[dict[str, Any]]

    @property
    def is_whole(self) -> bool:
        return len(self.message.body or b"") == (self.size or 0)

    def to_json(self) -> dict[str, Any]:
        return to_json(self.message) | {name: getattr(self, name) for name in ROW_KEYS}


def _stored(row: Any) -> Stored:
    message = rows.decode(row)[0]
    # The columns are unpacked in the order of `browse.read`. Reading them by name would double the cost of a row.
    *_, id, queue, state, claim, created_at, due_at, attempts, rule, error, failed_at, detail, history, size = row
    attempts = attempts if type(attempts) is int else 0  # SQLite lets a producer put any type in any column
    message.attempt = attempts + (state != "dead")
    if state != "ready":
        at = read_time(iso_time(failed_at)) or EPOCH
        message.failure = Failure(str(rule or ""), str(error or ""), attempts, at)
    queue, times = str(queue).removesuffix(staged("")), (iso_time(created_at), iso_time(due_at))
    return Stored(
        message, f"row-{id}", queue, state, size, *times, bool(claim), detail and str(detail), _tries(history)
    )


def _tries(history: str | None) -> list[dict[str, Any]]:
    """Reads a row's history of tries. Values that get displayed are made text, whatever the column holds."""
    return [{**each, **{key: str(each[key]) for key in ("at", "kind", "error")}} for each in read_history(history)]


def find(database: Database, selection: Selection, body_bytes: int | None = None) -> Iterator[Stored]:
    with suppress(NoStore):
        yield from (_stored(row) for row in browse.find(database, selection, body_bytes))


def page(database: Database, selection: Selection, size: int, body_bytes: int) -> tuple[list[Stored], int | None]:
    """Returns one page of rows, and the `after` of the next page if there is one.

    Only so many rows are looked at in one call, so a search may give a short page that is not the last.
    """
    try:
        ids, after = browse.page(database, selection, size)
    except NoStore:
        return [], None
    return [_stored(row) for row in browse.read(database, ids, body_bytes, skim=True)], after


def one(database: Database, selection: Selection, body_bytes: int | None = None) -> Stored:
    """The row that the selection's id names. Raises NotFound."""
    for item in find(database, _with_row_ids(database, selection), body_bytes):
        return item
    raise NotFound("someone else has just dealt with that message")


def still_there(database: Database, selection: Selection) -> Selection:
    """The selection without those of its ids that have moved on."""
    ids = [f"row-{row}" for piece in browse.pieces(database, selection, browse.PIECE) for row in piece]
    if not ids:
        raise NotFound("those messages have moved on, or someone else has dealt with them first")
    return replace(selection, ids=ids, limit=len(ids))


def location_of(context: Context, name: str) -> tuple[Database, list[str]] | None:
    """Returns the database with a queue's rows, and the queue's names there. None if the queue is on a broker."""
    if isinstance(context.config.queues.get(name), DatabaseQueue):
        context.identified()  # its URL may name the store in other words
    queue = context.config.queues.get(name)
    if isinstance(topic := context.config.topics.get(name), Topic):
        raise ConfigError(f"{name} is a topic; its messages are in its subscriptions: {', '.join(topic.subscriptions)}")
    if queue is None or context.config.in_store(queue):
        return context.store, context.stored_names([name]) or []
    return (context.looking.at(queue.url), [queue.name]) if isinstance(queue, DatabaseQueue) else None


def peek(context: Context, name: str, wanted: str | None, limit: int | None) -> Iterator[Stored | Message]:
    """The messages that wait in a queue, oldest first."""
    if location := location_of(context, name):
        yield from find(location[0], Selection("live", location[1], [wanted] if wanted else [], limit=limit))
        return
    messages = context.config.queues[name].peek(context.for_looking_at(context.config.queues[name]))
    matching = (m for m in messages if wanted is None or wanted in (m.id, m.origin and m.origin.id))
    try:
        yield from islice(matching, limit)
    finally:
        getattr(messages, "close", lambda: None)()


def delete_from(context: Context, name: str, ids: Sequence[str], who: str) -> int:
    location = location_of(context, name)
    if location is None:
        raise ConfigError(f"{name} is on a broker; only messages in a database queue can be deleted")
    return delete(location[0], Selection("live", location[1], ids), who)


def delete(database: Database, selection: Selection, who: str) -> int:
    return _change(database, selection, who, "delete", lambda c, ids: browse.delete(c, selection.state, ids))


def select(
    context: Context,
    state: State,
    *,
    ids: Iterable[str] = (),
    rules: Iterable[str] = (),
    queues: Iterable[str] = (),
    since: str | datetime | None = None,
    **more: Any,
) -> Selection:
    """Builds a Selection from a user's terms. `since` is a time or a duration ago; `more` are further fields."""
    ids, rules, queues = ([names] if isinstance(names, str) else list(names) for names in (ids, rules, queues))
    return Selection(state, context.stored_names(queues, rules), ids, since=millis_of(since) if since else None, **more)


def millis_of(since: str | datetime) -> int:
    try:
        if isinstance(since, str) and not re.match(r"\d{4}-", since):
            return int((time.time() - parse_duration(since)) * 1000)
        return to_millis((datetime.fromisoformat(since) if isinstance(since, str) else since).astimezone())
    except (ValueError, OverflowError):
        raise ConfigError(
            f'{since!r} is neither a duration, such as "2h", nor a time, such as "2030-01-31T08:00"'
        ) from None


def summary(context: Context, selection: Selection) -> list[dict[str, Any]]:
    """Retries or dead letters, grouped by queue, rule and the kind of error."""
    try:
        groups = browse.summary(context.store, selection)
    except NoStore:
        return []
    return [
        {"queue": g.queue.removesuffix(staged("")), "rule": g.rule, "error": g.cause, "count": g.total} for g in groups
    ]


def count(context: Context, selection: Selection) -> int:
    """How many rows an action on this selection would take."""
    try:
        return browse.count(context.store, _with_row_ids(context.store, selection))
    except NoStore:
        return 0


def count_in(database: Database, selection: Selection) -> int:
    """As `count`, but passing over ids that have moved on."""
    return browse.count(database, selection)


def act(context: Context, action: Literal["delete", "now", "reject"], selection: Selection, who: str) -> int:
    if action == "delete":
        return delete(context.store, selection, who)
    if action == "now":
        return _change(context.store, selection, who, "retry now", browse.retry_now)
    return _change(context.store, selection, who, action, lambda connection, ids: browse.reject(connection, ids, who))


def replay(
    context: Context,
    selection: Selection,
    who: str,
    rate: float | None = None,
    edit: Callable[[Message], Message] | None = None,
) -> int:
    """Makes dead letters due again for their own rule: spread out at `rate` a second, or one after an `edit`."""
    changed = None
    if edit:
        if len(selection.ids) != 1:
            raise ConfigError("an edit needs exactly one dead letter, chosen by its id")
        selection = _with_row_ids(context.store, selection)
        for row in browse.find(context.store, selection):
            message = _stored(row).message
            changed = prepare(edit(message)).message.replace(failure=rows.decode(row)[0].failure)
        if changed is None:
            raise NotFound("someone else has just dealt with that dead letter")
    started, done = time.monotonic(), 0

    def change(connection: sa.Connection, ids: list[int]) -> list[str]:
        nonlocal done
        spent = time.monotonic() - started
        waits = [round(((done + at) / rate - spent) * 1000) for at in range(len(ids))] if rate else None
        done += len(ids)
        return browse.replay(connection, ids, waits, changed)

    return _change(context.store, selection, who, "edit and replay" if edit else "replay", change)


def edited(message: Message, body: bytes | str | None, parameters: dict[str, Any]) -> Message:
    """Returns the message with these parameters, and this body if there is one. A text stays a text if it can.

    Text is stored as plain UTF-8. Bytes stay as declared, unless they are UTF-8 text in place of a compressed body.
    """
    if body is None:
        return message.replace(parameters=parameters)
    if isinstance(body, str):
        return message.replace(parameters=parameters, body=body).replace(is_text=message.is_text)
    is_text = message.is_text and is_unicode(body.decode(errors="surrogateescape"))
    message = message.replace(parameters=parameters, body=body, is_text=is_text)
    try:
        encoding_of(message).decompress(body)
    except UnreadableBody:
        if is_unicode(body.decode(errors="surrogateescape")):
            return message.replace(**plain_declaration(message))
    return message


def _with_row_ids(database: Database, selection: Selection) -> Selection:
    """Replaces each id by that of its row. An id that several messages share is refused, never guessed at."""
    found = []
    for wanted in selection.ids:
        matches = next(browse.pieces(database, replace(selection, ids=[wanted], limit=None), 10), [])
        if not matches:
            kind = {"dead": "dead letter", "retry": "waiting retry"}.get(selection.state, "message")
            raise NotFound(f"no {kind} has the id {wanted!r}; someone else may have dealt with it first")
        if len(matches) > 1:
            raise BridgeError(
                f"several messages have the id {wanted!r}; choose among {', '.join(f'row-{row}' for row in matches)}"
            )
        found.append(f"row-{matches[0]}")
    return replace(selection, ids=found)


def _change(
    database: Database,
    selection: Selection,
    who: str,
    action: str,
    change: Callable[[sa.Connection, list[int]], list[str]],
) -> int:
    try:
        selection = _with_row_ids(database, selection)
        last = browse.last_row(database)  # what fails while we work is not what the operator chose
    except NoStore as error:
        if selection.ids:
            raise NotFound(str(error)) from None
        return 0
    total, entry = 0, None
    for ids in browse.pieces(database, selection, browse.PIECE):
        with database.transaction() as connection:
            queues = change(connection, [row for row in ids if row <= last])
            if queues:
                total += len(queues)
                entry = browse.record(connection, who, action, _describe(selection), total, entry)
                counts.forget_census(connection)
        if queues:
            database.announce(*set(queues))
        if ids[-1] >= last:
            break
    if total < len(set(selection.ids)) and not selection.limit:
        raise NotFound(f"{total} of {len(selection.ids)} done: the others are in work, or someone else was first")
    return total


def _describe(selection: Selection) -> str:
    queues = ", ".join(name for name in selection.queues or () if not name.endswith(staged("")))
    terms = {
        "in": queues,
        "ids": ", ".join(selection.ids),
        "matching": selection.error or selection.cause or selection.search,
    }
    return " ".join([selection.state, *(f"{word} {text}" for word, text in terms.items() if text)])
