"""The error that refuses a request, and the HTTP status for each of the bridge's errors."""

from starlette.exceptions import HTTPException

from bridge.common.secrets import redact
from bridge.common.values import printable
from bridge.errors import BridgeError, ConfigError, OutageError
from bridge.operations.rows import NotFound
from bridge.store.database import NoStore

RETRY_AFTER = 5


class HttpError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = printable(redact(reason.replace("\n", "; ")))[:1000]
        self.headers = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            503: {"Retry-After": str(RETRY_AFTER)},
        }.get(status, {})


def http_error_for(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        refusal = HttpError(error.status_code, error.detail.lower())
        refusal.headers |= error.headers or {}
        return refusal
    assert isinstance(error, BridgeError)
    statuses = ((NotFound, 404), (OutageError | NoStore, 503), (ConfigError | ValueError, 400))
    return HttpError(next((status for kind, status in statuses if isinstance(error, kind)), 409), str(error))
