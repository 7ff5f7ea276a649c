"""What is recorded of a failed try."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from bridge.secrets import redact
from bridge.store.rows import cause_of, storable

MAX_CRASHES = 3  # the first, and two more tries alone
MAX_ERROR = 2000
MAX_DETAIL = 20_000
MAX_HISTORY = 50  # the first try and the latest ones


@dataclass(slots=True)
class Verdict:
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
            "wait": round(self.wait * 1000) if self.wait else None,
            "rule": self.rule,
            "error": error,
            "cause": cause_of(error),
            "detail": self.detail and storable(redact(self.detail))[-MAX_DETAIL:],
            "attempts": self.attempts,
            "crashes": self.crashes,
            "fingerprint": fingerprint,
            "history": json.dumps(tries),
        }


def read_history(history: str | None) -> list[dict[str, Any]]:
    tries: list[dict[str, Any]] = json.loads(history) if history else []
    return tries
