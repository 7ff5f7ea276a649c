"""Who is asking: a token's secret, or a session that the secret has signed."""

import hashlib
import hmac
import secrets
import time
from base64 import b64decode
from dataclasses import dataclass, field
from typing import Literal

from bridge.config.server import ServerSettings
from bridge.web.errors import HttpError

SESSION_LASTS = 12 * 3600
NO_TOKENS = "no token is configured, so only /healthz and /readyz are open; add one under [server.tokens]"
Role = Literal["viewer", "operator"]


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role | None
    post: frozenset[str]
    key: bytes = field(repr=False)  # a digest of the secret, so that comparisons do not depend on its length

    def require(self, role: Role) -> "Caller":
        if self.role not in (role, "operator"):
            raise HttpError(403, f"the token {self.name} is not {'an operator' if role == 'operator' else 'a viewer'}")
        return self

    def sign(self, purpose: str, text: str) -> str:
        return hmac.new(self.key, f"{purpose} {self.name!a} {text!a}".encode(), "sha256").hexdigest()

    def has_signed(self, purpose: str, text: str, signature: str) -> bool:
        return hmac.compare_digest(self.sign(purpose, text).encode(), signature.encode(errors="replace"))

    def new_session(self) -> str:
        """Returns a signed session. Any server with this token accepts it, until it expires or the secret changes."""
        terms = f"{int(time.time()) + SESSION_LASTS}.{secrets.token_hex(12)}"
        return f"{terms}.{self.sign('session', terms)}"


def _key(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Access:
    def __init__(self, server: ServerSettings) -> None:
        self.callers = [
            Caller(name, token.role, frozenset(token.post), _key(token.secret.reveal()))
            for name, token in server.tokens.items()
        ]

    def by_secret(self, secret: str) -> Caller:
        key = _key(secret)
        matching = [caller for caller in self.callers if hmac.compare_digest(caller.key, key)]
        if not matching:
            raise HttpError(401, "unknown token" if self.callers else NO_TOKENS)
        return matching[0]

    def by_header(self, authorization: str | None, *, basic: bool = False) -> Caller:
        """Finds the caller of a bearer token. With `basic`, the secret may also be the password of a Basic login."""
        scheme, _, secret = (authorization or "").partition(" ")
        if basic and scheme.lower() == "basic":
            try:
                secret = b64decode(secret).decode().partition(":")[2]
            except ValueError:
                raise HttpError(401, "the Basic login cannot be read") from None
        elif scheme.lower() != "bearer":
            raise HttpError(401, "send a token, as Authorization: Bearer SECRET" if self.callers else NO_TOKENS)
        return self.by_secret(secret.strip())

    def by_session(self, session: str) -> Caller | None:
        terms, _, signature = session.rpartition(".")
        matching = [caller for caller in self.callers if caller.has_signed("session", terms, signature)]
        return matching[0] if matching and int(terms.partition(".")[0]) > time.time() else None
