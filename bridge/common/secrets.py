"""Config values that name a variable or a file, resolved only when needed and kept out of all output."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from bridge.common.spellings import pattern_of
from bridge.errors import ConfigError

REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)\}")
_URL = re.compile(
    r"(?P<scheme>[\w+.-]+)://(?:(?P<login>.*)@)?(?P<hosts>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?", re.S
)
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_SENSITIVE = re.compile(
    r"auth|token|key|secret|pass|cookie|cred|signature|session|private|salt|jwt|hmac|login|bearer|\$\{file:"
    r"|(?<![a-z])(?:pwd?|pin|sig|otp|code)(?![a-z])|pwd?\b",
    re.I,
)
_PLAIN_WORD = r"(?:[A-Za-z][a-z]*|[A-Z]+|\d{1,5}[a-z]?)"
_PLAIN = re.compile(rf"{_PLAIN_WORD}(?:[-_.]{_PLAIN_WORD}){{0,3}}")
_PARTS = re.compile(r"://[^/:@\s]*:([^@\s]+)@|\b(?:password|pwd)=([^&;\s]+)|^(?:bearer|basic|token) (\S+)$", re.I)
_patterns: dict[str, re.Pattern[str]] = {}  # for each secret that this process has resolved


def restore_environment(before: dict[str, str]) -> None:
    """Undoes what an env file has set. Other threads read the environment meanwhile, so it is never emptied."""
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def redact(text: str, start: int = 0, end: int | None = None) -> str:
    """`text[start:end]` without any secret that this process has resolved.

    To shorten a text, pass the bounds here. A secret that a cut has halved beforehand can no longer be recognised.
    """
    at, end, _ = slice(start, end).indices(len(text))
    parts: list[str] = []
    for first, last in sorted(found.span() for pattern in list(_patterns.values()) for found in pattern.finditer(text)):
        if first < end and last > at:
            if first >= at or not parts:
                parts += text[at:first], "***"
            at = last
    return "".join([*parts, text[at:end]])


def conceal(secret: str) -> str:
    """Registers a secret, so that `redact` hides it from now on. Returns it unchanged."""
    core = secret.strip()
    if len(core) >= 4 and core not in _patterns:  # blanking anything shorter would garble every line
        _patterns[core] = pattern_of(core)
        conceal_parts(core)
    return secret


def conceal_parts(text: str) -> None:
    """Conceals what a program may show of a value by itself: the password of a URL, or one line of a key file."""
    for found in _PARTS.finditer(text):
        conceal(unquote(found[1] or found[2] or found[3]))
    for line in text.splitlines() if "\n" in text else ():
        if len(line) >= 16 and " " not in line.strip():
            conceal(line)


def names_a_secret(name: str) -> bool:
    return bool(_SENSITIVE.search(name))


def conceal_unless_plain(value: str, names: str) -> str:
    """Conceals a value that may be a secret or a mere setting. `names` has its header or key, and its reference.

    A value stays readable only if it is a few short words, such as "eu-west-1", and no name suggests a secret.
    """
    is_plain = len(value) <= 16 and _PLAIN.fullmatch(value) and not names_a_secret(f"{names} {value}")
    return value if is_plain else conceal(value)


def _look_up(reference: re.Match[str], folder: Path) -> str:
    name = reference[1]
    if name is None:
        return "${"
    if name.startswith("file:"):
        path = folder / os.path.expandvars(name[5:])
        if "CREDENTIALS_DIRECTORY" in os.environ and not os.access(path, os.R_OK):
            # systemd gives a service copies of root's files, and calls that of secrets/db "secrets_db".
            copy = Path(os.environ["CREDENTIALS_DIRECTORY"], f"{path.parent.name}_{path.name}")
            path = copy if copy.exists() else path
        try:
            text = path.read_text("utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 'not UTF-8 text')}") from None
        if "\0" in text:
            raise ValueError(f"cannot use {path}: it has a zero character; save it as UTF-8")
        return text
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError("expected ${NAME} or ${file:PATH}; there are no default values")
    if name not in os.environ:
        raise ValueError(f"the environment variable {name} is not set (export it, or use --env-file)")
    return os.environ[name]


def expand(template: str, folder: Path) -> str:
    """Fills in ${VAR} and ${file:PATH} in a value that is no secret. Raises ValueError."""
    return REFERENCE.sub(lambda reference: _look_up(reference, folder), template)


def mask(template: str) -> str:
    """Overwrites each ${...} with as many x's, so that a / or @ inside one is not taken for part of the URL."""
    return REFERENCE.sub(lambda reference: "x" * len(reference[0]), template)


@dataclass(frozen=True)
class Secret:
    template: str = field(repr=False)
    folder: Path = Path()
    key: str = field(default="", compare=False)  # where the config has it, for errors

    def reveal(self) -> str:
        """Returns the value, and has `redact` hide it. Raises ConfigError if a variable or file is missing."""
        if not REFERENCE.search(self.template):
            return conceal(self.template)
        return REFERENCE.sub(lambda reference: conceal(self._look_up(reference)), self.template)

    def _look_up(self, reference: re.Match[str]) -> str:
        try:
            return _look_up(reference, self.folder)
        except ValueError as error:
            raise ConfigError(f"{self.key}: {error}") from None


class Address(NamedTuple):
    """A resolved URL. The login is decoded; path and query are as written."""

    scheme: str
    user: str | None
    password: str | None
    hosts: tuple[tuple[str, int | None], ...]
    path: str
    query: str

    def __repr__(self) -> str:
        hosts = ((f"[{host}]" if ":" in host else host) + (f":{port}" if port else "") for host, port in self.hosts)
        return f"{self.scheme}://{','.join(hosts)}{self.path}"


@dataclass(frozen=True)
class Url(Secret):
    """scheme://user:password@host:port,host:port/path?query, where any part, or the whole, may be a reference."""

    def reveal(self) -> str:
        """The URL, with references in the login percent-encoded so that they may hold @, / or #."""
        masked = mask(self.template)
        login_end = masked.rfind("@") if "://" in masked else -1

        def fill(reference: re.Match[str]) -> str:
            value = self._look_up(reference)
            return quote(value, safe="") if reference.start() < login_end else value

        return REFERENCE.sub(fill, self.template).strip()

    @property
    def scheme(self) -> str:
        """The scheme in lower case. No secret is read for it, unless the scheme itself is a reference."""
        written = re.match(r"\s*([\w+.-]+)://", self.template)
        return written[1].lower() if written else self.address().scheme

    def address(self) -> Address:
        parts = _URL.fullmatch(self.reveal())
        if not parts:
            raise ConfigError(f"{self.key}: not a URL; expected scheme://user:password@host:port")
        user, colon, password = (parts["login"] or "").partition(":")
        for secret in (password, *re.findall(r"password=([^&]*)", parts["query"] or "")):
            conceal(unquote(secret))
        hosts = []
        for text in filter(None, parts["hosts"].split(",")):
            host = _HOST.fullmatch(text.strip())
            if not host or int(host["port"] or 0) > 65535:
                raise ConfigError(f"{self.key}: expected host or host:port after the login, several joined by commas")
            hosts.append((host["v6"] or host["name"].lower(), int(host["port"]) if host["port"] else None))
        login = (unquote(user) or None, unquote(password) if colon else None)
        return Address(parts["scheme"].lower(), *login, tuple(hosts), parts["path"], parts["query"] or "")

    def __str__(self) -> str:
        """Scheme, hosts and path as written: enough to tell servers apart, with no login."""
        return re.sub(r"://.*@", "://", self.template.strip(), flags=re.S).partition("?")[0]
