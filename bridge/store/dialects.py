"""Chooses the dialect for a URL. Each is imported on first use, so that SQLite never costs the import of psycopg."""

from pkgutil import resolve_name

from bridge.common.secrets import Url
from bridge.store.dialect import Dialect

_CLASSES = {"postgresql": "bridge.store.postgres:PostgresDialect", "sqlite": "bridge.store.sqlite:SqliteDialect"}


def name_for(url: Url) -> str:
    return "sqlite" if url.scheme == "sqlite" else "postgresql"


def named(name: str) -> type[Dialect]:
    kind: type[Dialect] = resolve_name(_CLASSES[name])
    return kind


def for_url(url: Url) -> Dialect:
    return named(name_for(url))(url)


def resolved(url: Url) -> str:
    """Any URL, also a broker's, with its variables filled in, its login left out and a file's path made absolute."""
    if name_for(url) == "sqlite":
        from bridge.store.sqlite import path_of

        return f"sqlite:///{path_of(url).resolve()}"
    return repr(url.address())
