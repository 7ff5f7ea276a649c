"""The JSON API: the command line's operations, for a bearer token. Cookies count for nothing here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from bridge.common.display import json_line
from bridge.config.timing import parse_replay_rate
from bridge.message import Message, from_json, to_json
from bridge.operations import control, records, rows, status
from bridge.operations.context import Context
from bridge.store.browse import Selection, State
from bridge.web import uploads
from bridge.web.access import Caller
from bridge.web.errors import HttpError
from bridge.web.service import Service, service_of

T = TypeVar("T")
LISTED_BODY = 64 * 2**10
Limit = Annotated[int, msgspec.Meta(ge=1, le=1000)]
Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json_line(content).encode() + b"\n"


class SelectionParams(msgspec.Struct, forbid_unknown_fields=True):
    """The terms that choose rows. An unknown one is refused, since ignoring a misspelt term would widen a deletion."""

    ids: list[str] = []
    rules: list[str] = []
    queues: list[str] = []
    search: str | None = None
    error: str | None = None
    since: str | None = None

    def select(self, context: Context, state: State, **more: Any) -> Selection:
        return rows.select(
            context, state, **{name: getattr(self, name) for name in SelectionParams.__struct_fields__}, **more
        )


class ListParams(SelectionParams):
    limit: Limit = 100
    after: Number = 0


class ActionParams(SelectionParams):
    limit: Annotated[int, msgspec.Meta(ge=1, le=2**62)] | None = None
    all: bool = False
    dry_run: bool = False


class ReplayParams(ActionParams):
    rate: str | int | float | None = None
    edit: dict[str, Any] | None = None


class LatestParams(msgspec.Struct, forbid_unknown_fields=True):
    rules: list[str] = []
    limit: Limit = 50


class PeekParams(msgspec.Struct, forbid_unknown_fields=True):
    search: str | None = None
    limit: Limit = 10
    after: Number = 0


class IdsParams(msgspec.Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], msgspec.Meta(min_length=1)]


@dataclass
class ApiCall:
    service: Service
    caller: Caller
    request: Request
    body: bytes

    @property
    def context(self) -> Context:
        return self.service.context

    @property
    def name(self) -> str:
        return str(self.request.path_params["name"])

    def params(self, kind: type[T]) -> T:
        """Reads the parameters from the query of a GET, or from the JSON body of a POST."""
        query = self.request.query_params
        try:
            if self.request.method == "POST":
                if query:
                    raise HttpError(400, "give the terms as a JSON body, not in the URL")
                return msgspec.json.decode(self.body or b"{}", type=kind)
            given = {name: query.getlist(name) if name in ("ids", "rules", "queues") else query[name] for name in query}
            return msgspec.convert(given, kind, strict=False)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise HttpError(400, str(error)) from None


def _route(method: str, path: str, answer: Callable[[ApiCall], Any]) -> Route:
    def respond(call: ApiCall) -> Response:
        result = call.service.change(lambda: answer(call)) if method == "POST" else answer(call)
        return result if isinstance(result, Response) else Json(result)

    async def endpoint(request: Request) -> Response:
        service, body = service_of(request), b""
        caller, server = service.access.by_header(request.headers.get("authorization")), service.config.server
        caller.require("operator" if method == "POST" else "viewer")
        if method == "POST":
            limit = 2 * server.max_body + 2**20  # an edit has a body in it
            receive = uploads.bounded(request.receive, request.headers.get("content-length"), limit, server.timeout)
            body = await Request(request.scope, receive).body()
        return await run_in_threadpool(respond, ApiCall(service, caller, request, body))

    return Route(path, endpoint, methods=[method])


def _status(call: ApiCall) -> Any:
    patterns = call.params(LatestParams).rules
    found = status.status(call.context, patterns) if patterns else call.service.snapshot().rows
    return {"rows": found, "problems": status.problems(found)}


def _reports(call: ApiCall) -> Any:
    params = call.params(LatestParams)
    return {"reports": status.reports(call.context, params.rules, params.limit)}


def _listed(item: rows.Stored | Message) -> dict[str, Any]:
    message = item if isinstance(item, Message) else item.message
    size = len(message.body or b"") if isinstance(item, Message) else item.size or 0
    if size > LISTED_BODY:
        message = message.replace(body=None)
    form = to_json(message) if isinstance(item, Message) else replace(item, message=message).to_json()
    if size > LISTED_BODY:
        del form["body"]
        form |= {"body_omitted": True, "size": size}
    return form


def _page(found: tuple[list[rows.Stored], int | None]) -> Any:
    return {"messages": [_listed(item) for item in found[0]], "next": found[1]}


def _list(state: State, call: ApiCall) -> Any:
    params = call.params(ListParams)
    selection = params.select(call.context, state, after=params.after)
    return _page(rows.page(call.context.store, selection, params.limit, LISTED_BODY))


def _summary(state: State, call: ApiCall) -> Any:
    params = call.params(ListParams)
    return {"groups": rows.summary(call.context, params.select(call.context, state, limit=params.limit))}


def _show(state: State, call: ApiCall) -> Any:
    return rows.one(call.context.store, Selection(state, ids=[call.request.path_params["id"]])).to_json()


def _peek(call: ApiCall) -> Any:
    params = call.params(PeekParams)
    if location := rows.location_of(call.context, call.name):
        selection = Selection("live", location[1], search=params.search, after=params.after)
        return _page(rows.page(location[0], selection, params.limit, LISTED_BODY))
    found = rows.peek(call.context, call.name, params.search, params.limit)
    return {"messages": [_listed(item) for item in found], "next": None}


def _peek_one(call: ApiCall) -> Any:
    for item in rows.peek(call.context, call.name, call.request.path_params["id"], 1):
        return to_json(item) if isinstance(item, Message) else item.to_json()
    raise rows.NotFound(f"no message in {call.name} has that id")


def _delete(call: ApiCall) -> Any:
    return {"count": rows.delete_from(call.context, call.name, call.params(IdsParams).ids, call.caller.name)}


def _act(state: State, action: Any, call: ApiCall) -> Any:
    params = call.params(ReplayParams if action == "replay" else ActionParams)
    if not (params.all or params.limit or any(getattr(params, name) for name in SelectionParams.__struct_fields__)):
        raise HttpError(400, 'choose by ids, rules, queues, search, error, since or limit, or give "all": true')
    context, who = call.context, call.caller.name
    selection = params.select(context, state, limit=params.limit)
    if params.dry_run:
        return {"count": rows.count(context, selection), "dry_run": True}
    if not isinstance(params, ReplayParams):
        return {"count": rows.act(context, action, selection, who)}
    try:
        rate = None if params.rate is None or params.rate == "" else parse_replay_rate(params.rate)
        edit = _editor(params.edit) if params.edit else None
    except (ValueError, RecursionError) as error:
        raise HttpError(400, str(error)) from None
    return {"count": rows.replay(context, selection, who, rate, edit)}


def _editor(edit: dict[str, Any]) -> Callable[[Message], Message]:
    if edit.keys() - {"body", "body_base64", "parameters"} or not isinstance(edit.get("body", ""), str):
        raise ValueError("edit takes body (as a string) or body_base64, and parameters")
    new = from_json(edit)
    body = new.body if "body_base64" in edit else edit.get("body")
    return lambda old: rows.edited(old, body, old.parameters if edit.get("parameters") is None else new.parameters)


def _pause(paused: bool, call: ApiCall) -> Any:
    names, behind = control.set_paused(call.context, [call.name], call.caller.name, paused=paused)
    return {"rules": names, "not_confirmed_by": behind}


def _failed(path: str, state: State, *actions: str) -> list[Route]:
    return [
        *(_route("POST", f"{path}/{action}", partial(_act, state, action)) for action in actions),
        _route("GET", path, partial(_list, state)),
        _route("GET", f"{path}/summary", partial(_summary, state)),
        _route("GET", f"{path}/{{id:path}}", partial(_show, state)),
    ]


ROUTES = [
    _route("GET", "/status", _status),
    _route("GET", "/reports", _reports),
    _route("GET", "/alerts", lambda call: {"alerts": records.alerts(call.context, call.params(LatestParams).limit)}),
    _route("GET", "/actions", lambda call: {"actions": records.actions(call.context, call.params(LatestParams).limit)}),
    _route("POST", "/rules/{name:path}/pause", partial(_pause, True)),
    _route("POST", "/rules/{name:path}/resume", partial(_pause, False)),
    _route("GET", "/queues/{name:path}/messages", _peek),
    _route("GET", "/queues/{name:path}/messages/{id:path}", _peek_one),
    _route("POST", "/queues/{name:path}/delete", _delete),
    *_failed("/dead", "dead", "replay", "delete"),
    *_failed("/retries", "retry", "now", "reject", "delete"),
]
