"""What is recorded of a failed try."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from bridge.common.secrets import redact
from bridge.store.rows import cause_of, storable

MAX_CRASHES = 3  # the first, and two more tries alone
MAX_ERROR = 2000
MAX_DETAIL = 20_000
MAX_WAIT = 100 * 365 * 86400.0  # seconds; a task or a server may ask for a wait that no column holds
MAX_HISTORY = 50  # the first try and the latest ones

_decode_history = msgspec.json.Decoder(list[dict[str, str | int]]).decode


@dataclass(slots=True)
class FailedAttempt:
    rule: str
    error: str
    wait: float | None = None  # seconds until the next try; None makes a dead letter
    detail: str | None = None
    attempts: int = 1
    crashes: int = 0
    kind: str = "rejected"  # or failed, crashed, expired, unavailable

    def columns(self, fingerprint: bytes | None = None, history: str | None = None) -> dict[str, Any]:
        error = storable(redact(self.error))[:MAX_ERROR]
        at = datetime.now(UTC).isoformat(timespec="milliseconds")
        tries = [*read_history(history), {"attempt": self.attempts, "at": at, "kind": self.kind, "error": error[:300]}]
        del tries[1 : max(1, len(tries) - MAX_HISTORY + 1)]
        return {
            "state": "dead" if self.wait is None else "retry",
            "wait": round(min(self.wait, MAX_WAIT) * 1000) if self.wait and self.wait > 0 else None,
            "rule": self.rule and storable(self.rule),
            "error": error,
            "cause": cause_of(error),
            "detail": self.detail and storable(redact(self.detail))[-MAX_DETAIL:],
            "attempts": self.attempts,
            "crashes": self.crashes,
            "fingerprint": fingerprint,
            "history": json.dumps(tries),
        }


def read_history(history: str | None) -> list[dict[str, Any]]:
    """Empty if the column holds anything but our own record, as it may after an edit by hand."""
    try:
        tries = _decode_history(history) if history else []
    except (ValueError, RecursionError):
        return []
    return [each for each in tries if each.keys() >= {"attempt", "at", "kind", "error"}]
