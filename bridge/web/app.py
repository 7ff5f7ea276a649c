"""The routes, and what every answer has in common."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from bridge.common import log
from bridge.errors import BridgeError
from bridge.web import api, metrics
from bridge.web.console import actions, messages, pages, session
from bridge.web.errors import HttpError, http_error_for
from bridge.web.intake import HttpIntake
from bridge.web.service import Service, service_of
from bridge.web.throttle import LoginThrottle

_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-frame-options", b"DENY"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]


async def _alive(request: Request) -> Response:
    return PlainTextResponse("ok\n")


def _ready(request: Request) -> Response:
    if not service_of(request).is_ready():
        raise HttpError(503, "the store does not answer")
    return PlainTextResponse("ok\n")


async def _only_post(request: Request) -> Response:
    raise HTTPException(405, "messages are sent here with POST", {"Allow": "POST"})


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = http_error_for(error)
    if request.url.path.startswith("/api/"):
        return api.Json({"error": refusal.reason}, refusal.status, refusal.headers)
    return _as_text(refusal)


def _as_text(refusal: HttpError) -> Response:
    return PlainTextResponse(refusal.reason + "\n", refusal.status, refusal.headers)


class App:
    def __init__(self, service: Service) -> None:
        self._intake = HttpIntake()
        self._throttle = LoginThrottle()
        routes = [
            Route("/healthz", _alive),
            Route("/readyz", _ready),
            Route("/metrics", metrics.endpoint(self._intake.answers)),
            Route("/queues/{name:path}/messages", _only_post, methods=["GET", "PUT", "PATCH", "DELETE"]),
            Mount("/api", routes=api.ROUTES),
            Mount("/static", StaticFiles(directory=Path(pages.__file__).with_name("static"))),
            *(route for module in (session, pages, messages, actions) for route in module.ROUTES),
        ]
        handlers = dict.fromkeys((HttpError, BridgeError, HTTPException), _refuse)
        self._rest = Starlette(routes=routes, exception_handlers=handlers)
        self._rest.router.redirect_slashes = False
        self.service = service  # a reload puts another in its place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]

        async def send_guarded(event: Message) -> None:
            if event["type"] == "http.response.start":
                if event["status"] == 401:
                    await self._throttle.delay(scope["client"] and scope["client"][0])
                caching = b"no-cache" if path.startswith("/static/") else b"no-store"
                event["headers"] = [*event["headers"], *_HEADERS, (b"cache-control", caching)]
            await send(event)

        try:
            if scope["method"] == "POST" and path.startswith("/queues/") and path.endswith("/messages"):
                await self._intake.handle(self.service, path[8:-9], scope, receive, send)
            else:
                await self._rest({**scope, "service": self.service}, receive, send_guarded)
        except HttpError as refusal:  # from the intake; sent here so that a delayed 401 takes none of its room
            await _as_text(refusal)(scope, receive, send_guarded)
        except Exception:
            log.exception("internal error", path=path)
            raise
