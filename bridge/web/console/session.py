"""Signing in and out, and the checks that stand before every page."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from bridge.common import log
from bridge.errors import BridgeError
from bridge.operations.context import Context
from bridge.web import uploads
from bridge.web.access import SESSION_LASTS, Caller, Role
from bridge.web.console.render import link, templates
from bridge.web.errors import HttpError, http_error_for
from bridge.web.service import Service, service_of

MAX_FIELD = 8 * 2**20


def _cookie(request: Request, name: str) -> str:
    """Returns a cookie's name, with the port in it. Browsers share cookies between the ports of a host.

    Without the port, two bridges that are reached through tunnels on localhost would sign each other out.
    """
    port = re.search(r":(\d{1,5})$", request.headers.get("host", ""))
    return f"bridge_{name}_{port[1]}" if port else f"bridge_{name}"


def _set_cookie(request: Request, response: Response, name: str, value: str, lasts: int) -> None:
    secure = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
    response.set_cookie(_cookie(request, name), value, lasts, secure=secure, httponly=True, samesite="lax")


def own_page(address: Any) -> str:
    """The address if it is one of the console's, so that no link can use us to send a person elsewhere."""
    return address if isinstance(address, str) and re.fullmatch(r"[a-z]+(\?[!-~]*)?", address) else "."


def _here(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    return own_page(request.scope["path"][1:] + (f"?{query}" if query else ""))


async def _read_form(request: Request, limit: int) -> FormData:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HttpError(403, "this form was sent from another site")
    timeout = service_of(request).config.server.timeout
    receive = uploads.bounded(request.receive, request.headers.get("content-length"), limit, timeout)
    return await Request(request.scope, receive).form(max_files=1, max_part_size=MAX_FIELD)


@dataclass
class Visit:
    """One request for a page by a caller who is signed in."""

    request: Request
    service: Service
    caller: Caller
    session: str
    form: FormData

    @property
    def context(self) -> Context:
        return self.service.context

    def term(self, name: str) -> str | None:
        return self.request.query_params.get(name)

    def number(self, name: str) -> int | None:
        text = self.term(name)
        if text and not re.fullmatch(r"[0-9]{1,18}", text):
            raise HttpError(400, f"{name} must be a number")
        return int(text) if text else None

    def field(self, name: str) -> str:
        value = self.form.get(name)
        return value if isinstance(value, str) else ""

    def page(self, template: str, code: int = 200, /, **values: Any) -> Response:
        request = self.request
        given = "" if "x-refresh" in request.headers else request.cookies.get(_cookie(request, "notice"), "")
        signature, _, notice = given.partition(".")
        common = {
            "caller": self.caller,
            "may_act": self.caller.role == "operator",
            "csrf": self.caller.sign("form", self.session),
            "here": _here(request),
            "notice": unquote(notice) if self.caller.has_signed("notice", notice, signature) else "",
        }
        response = HTMLResponse(templates.get_template(template).render(common | values), code)
        if given:
            _set_cookie(request, response, "notice", "", 0)
        return response

    def go(self, address: str, notice: str = "", *, good: bool = True) -> Response:
        response = RedirectResponse(address, 303)
        if notice:
            text = quote(("+" if good else "-") + notice[:300], safe="", errors="replace")
            _set_cookie(self.request, response, "notice", f"{self.caller.sign('notice', text)}.{text}", 60)
        return response


def route(path: str, show: Callable[[Visit], Response], method: str = "GET", role: Role = "viewer") -> Route:
    async def endpoint(request: Request) -> Response:
        service, session = service_of(request), request.cookies.get(_cookie(request, "session"), "")
        caller = service.access.by_session(session)
        if caller is None:
            return RedirectResponse(link("login", next=_here(request) if method == "GET" else None), 303)
        visit = Visit(request, service, caller, session, FormData())
        try:
            caller.require(role)
            if method == "POST":
                visit.form = await _read_form(request, service.config.server.max_body + MAX_FIELD)
                if not caller.has_signed("form", session, visit.field("csrf")):
                    raise HttpError(403, "this form is not from your present session; load the page again")
            return await run_in_threadpool(show, visit)
        except (HttpError, BridgeError, HTTPException) as error:
            refusal = http_error_for(error)
            return visit.page("error.html", refusal.status, refusal=refusal, is_get=method == "GET")
        finally:
            await visit.form.close()

    return Route(path, endpoint, methods=[method])


async def _login(request: Request) -> Response:
    access, fault, status = service_of(request).access, "", 200
    destination = own_page(request.query_params.get("next"))
    if request.method == "POST":
        try:
            form = await _read_form(request, 4096)
            caller = access.by_secret(str(form.get("token", "")).strip()).require("viewer")
        except HttpError as refusal:
            fault, status = refusal.reason, refusal.status
            log.warning("sign-in refused", reason=fault, client=request.client and request.client.host)
        else:
            response = RedirectResponse(destination, 303)
            _set_cookie(request, response, "session", caller.new_session(), SESSION_LASTS)
            return response
    is_open = any(caller.role for caller in access.callers)
    page = templates.get_template("login.html").render(fault=fault, is_open=is_open, next=destination)
    return HTMLResponse(page, status)


def _logout(visit: Visit) -> Response:
    response = visit.go("login")
    _set_cookie(visit.request, response, "session", "", 0)
    return response


ROUTES = [Route("/login", _login, methods=["GET", "POST"]), route("/logout", _logout, "POST")]
