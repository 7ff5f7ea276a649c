"""What an operator's buttons do."""

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from starlette.datastructures import UploadFile
from starlette.responses import Response

from bridge.common import log, values
from bridge.common.display import plural
from bridge.common.supervisor import in_background
from bridge.config.timing import parse_replay_rate
from bridge.errors import BridgeError
from bridge.message import to_millis
from bridge.operations import control, records, rows
from bridge.operations.post import BadMessage
from bridge.store.browse import Selection
from bridge.web.console import bodies
from bridge.web.console.listings import Listing, listing_of
from bridge.web.console.messages import PAGE_TIMEOUT, message_of
from bridge.web.console.session import Visit, own_page, route
from bridge.web.errors import HttpError, http_error_for

WAIT = 3.0  # seconds, after which a large action goes on by itself
DONE = {"replay": "Replayed {}.", "delete": "Deleted {}.", "now": "Made {} due now.", "reject": "Gave up on {}."}
ALLOWED = {"backlog": ("delete",), "retrying": ("now", "reject", "delete"), "dead": ("replay", "delete")}


def _checked(listing: Listing, action: str | None) -> Any:
    if action not in ALLOWED[listing.tab]:
        raise HttpError(400, "that cannot be done to these messages")
    return action


def _act(visit: Visit) -> Response:
    """Handles a list's buttons. A deletion, a rejection and any action on all matches go to the confirmation page."""
    listing = listing_of(visit)
    verb, _, everything = visit.field("do").partition(" ")
    action, back = _checked(listing, verb), listing.link("messages")
    ids = [] if everything else [row for row in visit.form.getlist("id") if isinstance(row, str)]
    if not (ids or everything):
        return visit.go(back, "Tick the messages first.", good=False)
    if everything:
        return visit.go(listing.link("confirm", do=action, until=records.clock(visit.context)))
    if action in ("delete", "reject"):
        return visit.go(listing.link("confirm", do=action, id=ids))
    return _carry_out(visit, listing, action, replace(listing.selection, ids=ids))


def _proposal(visit: Visit) -> tuple[Listing, Any, Selection]:
    """Reads the action to confirm. `until` is when it was asked for, so messages that fail later are left out."""
    listing, ids, until = listing_of(visit), visit.request.query_params.getlist("id"), visit.number("until")
    if not (ids or until):
        raise HttpError(400, "no messages are chosen")
    return listing, _checked(listing, visit.term("do")), replace(listing.selection, ids=ids, until=until)


def _ask(visit: Visit) -> Response:
    listing, action, selection = _proposal(visit)
    database, key = listing.rows_here(), ("count", visit.request.url.query)
    total = visit.service.cache.get(key, lambda: rows.count_in(database, selection), fresh=30, timeout=PAGE_TIMEOUT)
    return visit.page("confirm.html", listing=listing, action=action, total=total, ids=selection.ids)


def _confirmed(visit: Visit) -> Response:
    listing, action, selection = _proposal(visit)
    text = visit.field("rate").strip()
    try:
        rate = parse_replay_rate(text) if text else None
    except ValueError as error:
        raise HttpError(400, str(error)) from None
    return _carry_out(visit, listing, action, selection, rate)


def _carry_out(
    visit: Visit, listing: Listing, action: Any, selection: Selection, rate: float | None = None
) -> Response:
    context, who, database = visit.context, visit.caller.name, listing.rows_here()

    def work() -> str:
        chosen = rows.still_there(database, selection) if selection.ids else selection
        if action == "delete":
            total = rows.delete(database, chosen, who)
        elif action == "replay":
            total = rows.replay(context, chosen, who, rate)
        else:
            total = rows.act(context, action, chosen, who)
        missed = len(selection.ids) - total
        note = f" {missed:,} had moved on, or someone else was first." if missed > 0 else ""
        return DONE[action].format(plural(total, listing.noun)) + note

    return _finish(visit, (listing if selection.ids else listing.unfiltered()).link("messages"), work)


def _finish(visit: Visit, back: str, work: Callable[[], str]) -> Response:
    job = in_background(lambda: visit.service.change(work))
    if not wait([job], WAIT).done:
        job.add_done_callback(lambda _: job.exception() and log.error("action failed", reason=str(job.exception())))
        return visit.go("activity", "That is taking a while and goes on by itself; its count here keeps up.")
    try:
        return visit.go(back, job.result())
    except BridgeError as error:
        return visit.go(back, f"Not done: {http_error_for(error).reason}.", good=False)


def _edit(visit: Visit) -> Response:
    listing = replace(listing_of(visit), tab="dead")
    item = message_of(visit, listing, bodies.SHOWN)
    message, seen = item.message, visit.number("seen")
    if item.state != "dead" or not message.failure or (seen and seen != to_millis(message.failure.at)):
        raise HttpError(409, "someone else has just dealt with that dead letter, so your edit was not used")
    body = bodies.editable_body(message, item.size or 0)
    parameters = bodies.editable_parameters(message.parameters)
    shown = {"listing": listing, "item": item, "seen": to_millis(message.failure.at)}
    if visit.request.method != "POST":
        return visit.page("edit.html", **shown, body=body, parameters=parameters, fault="")
    body, parameters = body if body is None else visit.field("body"), parameters and visit.field("parameters")
    try:
        table = message.parameters if parameters is None else _parameters(parameters)
        new: bytes | str | None = _upload(visit)
        if new is None and body is not None:
            new = bodies.edited_body(message, body)
        selection, who = Selection("dead", ids=[item.row], until=seen), visit.caller.name
        visit.service.change(
            lambda: rows.replay(visit.context, selection, who, edit=lambda old: rows.edited(old, new, table))
        )
    except BadMessage as error:
        return visit.page("edit.html", 400, **shown, body=body, parameters=parameters, fault=str(error))
    return visit.go(listing.unfiltered().link("messages"), f"Edited and replayed {message.id or item.row}.")


def _parameters(text: str) -> dict[str, Any]:
    try:
        table = values.loads(text.strip() or "{}")
    except ValueError as error:
        raise BadMessage(f"The parameters cannot be read: {error}") from None
    if not isinstance(table, dict):
        raise BadMessage('The parameters must be a JSON object, such as {"name": 1}')
    return table


def _upload(visit: Visit) -> bytes | None:
    upload = visit.form.get("file")
    return upload.file.read() if isinstance(upload, UploadFile) and upload.filename else None


def _pause(visit: Visit) -> Response:
    rule, paused = visit.field("rule"), visit.field("do") == "pause"
    if rule not in visit.context.config.rules:
        raise HttpError(404, "there is no such rule")
    _, behind = visit.service.change(
        lambda: control.set_paused(visit.context, [rule], visit.caller.name, paused=paused)
    )
    waiting = f" Not confirmed yet by {', '.join(behind)}." if behind else ""
    return visit.go(own_page(visit.field("back")), f"{'Paused' if paused else 'Resumed'} {rule}.{waiting}")


ROUTES = [
    route("/act", _act, "POST", "operator"),
    route("/confirm", _ask, "GET", "operator"),
    route("/confirm", _confirmed, "POST", "operator"),
    route("/edit", _edit, "GET", "operator"),
    route("/edit", _edit, "POST", "operator"),
    route("/pause", _pause, "POST", "operator"),
]
