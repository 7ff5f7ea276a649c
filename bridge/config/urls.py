"""Finds the parts of a server's URL that its transport would ignore or misread."""

import re
from contextlib import suppress
from urllib.parse import unquote

from bridge import transports
from bridge.common import secrets
from bridge.common.settings import refuse_holes
from bridge.config.faults import did_you_mean
from bridge.errors import ConfigError

_UNKNOWN = "\0"  # stands for a ${...}, since a secret is read only by the commands that need it
_PARTS = re.compile(r"([\w+.-]+)://([^/?]*)([^?]*)(?:\?(.*))?", re.S)


def url_problem(url: secrets.Url, *, resolve: bool = False) -> str | None:
    """With `resolve`, looks at what the URL's variables hold too. The answer never quotes a login or a value."""
    text = secrets.REFERENCE.sub(_UNKNOWN, url.template).strip()
    if resolve or text.startswith(_UNKNOWN):
        with suppress(ConfigError):  # a missing variable is a fault only for commands that use the URL
            text = url.reveal()
    if text.lower().startswith("sqlite:"):
        return _placeholder_problem(text.partition("?")[0], url) or _sqlite_problem(text)
    parts = _PARTS.fullmatch(re.sub(r"://.*@", "://", text, flags=re.S))
    if not parts:
        return None
    scheme, hosts, path, query = parts[1].lower(), parts[2], parts[3], parts[4]
    if problem := _placeholder_problem(hosts + path, url):
        return problem
    if "#" in hosts + path:
        return "has a #; inside a name, write %23"
    if re.search(r"[^\s,]\s+[^\s,]|\s$", hosts) or re.search(r"^/\s|\s$|[^\S ]", path):
        return "has white space in it"
    if scheme in ("stomp", "stomp+ssl"):
        return _stomp_problem(hosts, path, query)
    if scheme in ("amqp", "amqps"):
        return _amqp_problem(path, query)
    return _postgres_problem(path, query) if scheme in transports.SQL_SCHEMES else None


def _placeholder_problem(place: str, url: secrets.Url) -> str | None:
    try:
        if "{" in secrets.mask(url.template):  # braces in the value of a variable are no mistake
            refuse_holes(place)
    except ValueError as error:
        return str(error)
    return None


def _sqlite_problem(text: str) -> str | None:
    if not re.fullmatch(r"(?i)sqlite:///(?!:memory:).+", text):
        return "write sqlite:///relative.db or sqlite:////absolute.db"
    if "?" in text:
        return "a SQLite URL takes no ?options"
    return "~ is not filled in; write ${HOME}" if text.lower().startswith("sqlite:///~/") else None


def _stomp_problem(hosts: str, path: str, query: str | None) -> str | None:
    if not hosts.strip(", "):
        return "has no host; write stomp://user:password@host:61613"
    if path.strip("/"):
        return "a STOMP URL has no path; the queue goes in the key name, and a topic in the key topic"
    return "a STOMP URL takes no ?options; write them as keys, such as heartbeat" if query else None


def _amqp_problem(path: str, query: str | None) -> str | None:
    if "/" in path[2:]:
        return "the path is only the virtual host, with %2F for a / in its name; the queue goes in the key name"
    return "the url takes no ?options; write them as keys" if query else None


def _postgres_problem(path: str, query: str | None) -> str | None:
    if "/" in path[1:]:
        return "the path is only the database's name; a queue's name goes in the key name"
    if not query:
        return None
    from psycopg.pq import Conninfo

    known = [option.keyword.decode() for option in Conninfo.get_defaults()]
    for pair in filter(None, query.split("&")):
        name, equals, _ = pair.partition("=")
        if _UNKNOWN in name:
            continue
        if not equals:
            return "expected name=value after the ?, several joined by &"
        if unquote(name) not in known:
            return f"PostgreSQL has no connection option {name!r:.40}{did_you_mean(name, known)}"
    return None
