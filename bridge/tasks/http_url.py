"""URLs that hold both secrets and values from a message. The server is fixed before any message is seen."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from bridge.common import secrets
from bridge.errors import ConfigError, Reject
from bridge.expressions import Scope, Template, double_braces
from bridge.message import Message
from bridge.tasks.base import HOLE

_AS_WRITTEN = "%/?:@!$&'()*+,;=[]"
_EXPECTED = "expected http:// or https://, a host and a path; a login with @, / or # must be percent-encoded"


def with_references(text: str) -> Template:
    """The template, with each ${...} left in its fixed text instead of being read as a hole."""
    return Template(secrets.REFERENCE.sub(lambda found: double_braces(found[0]), text))


def _conceal_in_query(query: str) -> None:
    for name, value in parse_qsl(query):
        if secrets.names_a_secret(name):
            secrets.conceal_unless_plain(value, "")


@dataclass(repr=False)
class ResolvedUrl:
    """A URL with its secrets filled in."""

    secure: bool
    host: str
    port: int
    login: str | None  # user:password
    template: Template  # of the path and query

    @property
    def authority(self) -> str:
        """The value of the Host header."""
        host = f"[{self.host.partition('%')[0]}]" if ":" in self.host else self.host.rstrip(".")
        return host if self.port == (443 if self.secure else 80) else f"{host}:{self.port}"

    def path(self, message: Message, scope: Scope) -> str:
        """Returns the path and query for this message. Raises Reject for a value that cannot stand there."""
        template = self.template
        path = template.texts[0]
        for hole, value, after in zip(template.holes, template.fill(message, scope), template.texts[1:], strict=True):
            # Some servers decode %2F before they resolve dots.
            if "?" not in path and (not value.strip("/\\") or {".", ".."} & {*re.split(r"[/\\;]", value)}):
                raise Reject(f"{hole} is {value!r:.60}, which would change the path of the URL")
            try:
                path += quote(value, safe="", errors="surrogateescape") + after
            except UnicodeError:
                raise Reject(f"{hole} is not valid text") from None
        return path


@dataclass(frozen=True)
class HttpUrl(secrets.Secret):
    def _split(self) -> tuple[str, str]:
        """Splits the URL, with its references unfilled, where the host and port end."""
        server = re.match(r"(?:[^/?]*://)?[^/?]*", secrets.mask(self.template))
        assert server
        return self.template[: server.end()], self.template[server.end() :]

    def written_server(self) -> str:
        return self._split()[0]

    def check(self) -> None:
        """Raises ValueError for what is wrong whatever the secrets are."""
        server, rest = self._split()
        if not with_references(server).is_fixed:
            raise ValueError("a value from the message may go in the path or the query, but not in the host")
        with_references(self.template)
        if not secrets.REFERENCE.search(server):
            self._parse(server, Template(""))
        fixed = secrets.mask("x".join(with_references(rest).texts))
        if "#" in fixed:
            raise ValueError("what follows a # is never meant for the server; for the character itself, write %23")
        if hole := HOLE.search(fixed):
            raise ValueError(f"doubled braces are sent as they are; write {hole[0]} for the message's value")

    def reveal(self) -> str:
        self.resolve()
        return str(self)

    def resolve(self) -> ResolvedUrl:
        """Fills in the secrets. Raises ConfigError if one is missing, or if the result is no valid URL."""
        server, rest = self._split()
        template, in_query = with_references(rest), False
        url = secrets.Url(server, self.folder, self.key).reveal()
        for index, text in enumerate(template.texts):
            before, mark, after = ("", "", text) if in_query else text.partition("?")
            template.texts[index] = self._fill(before, "/") + mark + self._fill(after, "")
            in_query = in_query or bool(mark)
        try:
            return self._parse(url, template)
        except ValueError as error:
            raise ConfigError(f"{self.key}: {error}") from None

    def _fill(self, text: str, safe: str) -> str:
        def fill(reference: re.Match[str]) -> str:
            name = re.split(r"[/?&]", text[: reference.start()])[-1]  # "token=", in a query
            return quote(secrets.conceal_unless_plain(self._look_up(reference), f"{name} {reference[0]}"), safe)

        _conceal_in_query(secrets.REFERENCE.sub("", text))
        return quote(secrets.REFERENCE.sub(fill, text), _AS_WRITTEN)

    @staticmethod
    def _parse(url: str, template: Template) -> ResolvedUrl:
        try:
            parts = urlsplit(url)
            port, host = parts.port, (parts.hostname or "").encode("idna").decode()
        except ValueError:
            raise ValueError(_EXPECTED) from None
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host) or parts.fragment or port == 0:
            raise ValueError(_EXPECTED)
        # A reference that stands for the server may bring a path along, and a webhook's path is its password.
        start = quote(parts.path + (parts.query and f"?{parts.query}"), _AS_WRITTEN)
        if len(start) > 20:
            secrets.conceal(start)
        _conceal_in_query(parts.query)
        path = (start.rstrip("/") if template.texts[0].startswith("/") else start) + template.texts[0]
        template.texts[0] = path if path.startswith("/") else f"/{path}"
        login = None
        if parts.username is not None:
            user, password = unquote(parts.username), unquote(parts.password or "")
            secrets.conceal(password or user)  # some services take their key as the user, with no password
            login = f"{user}:{password}"
        secure = parts.scheme == "https"
        return ResolvedUrl(secure, host, port or (443 if secure else 80), login, template)

    def __str__(self) -> str:
        """Shows only the server, as it was written, because a path or a query may hold a token."""
        return re.sub(r"://.*@", "://", self._split()[0], flags=re.S)
