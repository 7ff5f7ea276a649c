"""Reads a config file and reports all its faults at once."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge import transports
from bridge.common import secrets
from bridge.common.settings import Settings, variable_in
from bridge.config.faults import FaultCollector, did_you_mean
from bridge.config.files import read_text
from bridge.config.ineffective import check_effects
from bridge.config.model import (
    ALERTS,
    AlertSettings,
    Config,
    DaemonSettings,
    Rule,
    RuleSettings,
    Store,
    Topic,
    TopicSettings,
)
from bridge.config.queues import QueueResolver
from bridge.config.relations import check_relations
from bridge.config.rules import RuleResolver
from bridge.config.server import ServerSettings
from bridge.config.urls import url_problem
from bridge.errors import ConfigError
from bridge.tasks.base import Action

TABLES = ("store", "daemon", "connections", "queues", "topics", "defaults", "rules", "alerts", "server")
_INNER_TABLES = ("tls", "sasl", "options", "arguments", "subscriptions", "from", "to", "task", "retry", "for_each")
_TOML_HINTS = {
    "Invalid value": 'text needs straight quotes, as in name = "ORDERS"',
    "Invalid hex|Unescaped '": "write \\\\ for a backslash, or put the text in 'single quotes'",
    "inline table|key part": "a { table } stays on one line, with commas between its keys and none after the last",
}


def load(path: str | os.PathLike[str], *, thorough: bool = False) -> Config:
    """Raises ConfigError. `thorough` also looks for what the config refers to: secrets, files, modules, programs."""
    path = Path(path).absolute()
    document = _read(path)
    faults = FaultCollector(path.parent)
    faults.unknown("", document, TABLES)
    tables = {
        name: faults.entries(name, document.get(name, {}), _INNER_TABLES)
        if name in ("connections", "queues", "topics", "rules")
        else faults.table(name, document.get(name, {}))
        for name in TABLES
    }
    default_store = Store.model_validate(
        {"url": "sqlite:///bridge.db"}, context={"folder": path.parent, "key": "store"}
    )
    store = faults.validate(Store, {"url": default_store.url, **tables["store"]}, "store") or default_store
    if problem := _store_problem(store.url):
        faults.add("store.url", problem)
        store = default_store

    queues = QueueResolver(faults, tables["connections"], store.url)
    for name, table in tables["queues"].items():
        queues.add(name, f"queues.{name}", table)
    topics = {name: _topic(name, table, queues, faults) for name, table in tables["topics"].items()}
    rules = RuleResolver(faults, queues, topics, tables["defaults"])
    for name, table in tables["rules"].items():
        rules.add(name, table)
    rules.link_dead_letters()

    config = Config(
        path,
        store,
        faults.validate(DaemonSettings, tables["daemon"], "daemon") or DaemonSettings(),
        faults.validate(AlertSettings, tables["alerts"], "alerts") or AlertSettings(),
        faults.validate(ServerSettings, tables["server"], "server") or ServerSettings(),
        queues.found,
        {name: topic for name, topic in topics.items() if topic},
        rules.found,
    )
    check_relations(config, faults, [*queues.tables, *topics])
    for key, url in _urls(config, rules.actions):
        if problem := url_problem(url, resolve=thorough):
            faults.add(key, problem)
    if thorough:
        check_effects(config, faults, tables["rules"], queues.tables)
        faults.lines |= dict.fromkeys(_reference_faults(config, rules.actions))
    faults.raise_any()
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        if not path.exists():
            raise ConfigError(f"{path}: no such file; name one with -c, or start one with `queue-bridge init`")
        return tomllib.loads(text := read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = next((f"; {hint}" for words, hint in _TOML_HINTS.items() if re.search(words, str(error))), "")
        at = re.search(r"line (\d+), column (\d+)", str(error))
        if at and not (found := text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]).isascii():
            hint = f"; retype the {unicodedata.name(found, 'odd character').lower()} there as a plain one"
        raise ConfigError(f"{path}: not valid TOML: {error}{hint}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', None) or str(error).partition('; use')[0]}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None


def _store_problem(url: secrets.Url) -> str | None:
    try:
        written = url.reveal() if url.template.lstrip().startswith("${") else url.template.strip()
    except ConfigError:
        return None  # a missing variable is a fault only for commands that open the store
    scheme = re.match(r"([\w+.-]+)://", written.lower())
    if scheme and scheme[1] not in transports.SQL_SCHEMES:
        return f"a store cannot be {scheme[1]!r}{did_you_mean(scheme[1], transports.SQL_SCHEMES[:2], or_list=True)}"
    if not scheme or (scheme[1] == "sqlite" and not re.fullmatch(r"(?i)sqlite:///(?!:memory:).+", written)):
        return "write postgresql://user:password@host/db, sqlite:///relative.db or sqlite:////absolute.db"
    return None


def _urls(config: Config, actions: list[Action]) -> list[tuple[str, secrets.Url]]:
    """The URL of each broker and database, with its key."""
    parts: list[Settings] = [config.store, *config.queues.values(), *actions]
    return list(dict.fromkeys((url.key, url) for part in parts for _, url in part if type(url) is secrets.Url))


def _topic(name: str, table: dict[str, Any], queues: QueueResolver, faults: FaultCollector) -> Topic | None:
    key = f"topics.{name}"
    settings = faults.validate(TopicSettings, table, key)
    if name in queues.tables:
        faults.add(key, "a queue has this name too")
    written = table.get("subscriptions")
    for subscription, own in written.items() if isinstance(written, dict) else ():
        if variable := variable_in(subscription):
            faults.add(f"{key}.subscriptions", f"{variable} is not filled in inside a subscription's name")
        age_limits = {word: value for word, value in own.items() if word != "filter"} if settings else {}
        declared = queues.found.get(subscription)
        if declared is None:
            queues.add(subscription, f"{key}.subscriptions.{subscription}", age_limits)
        elif declared.url != queues.store_url or declared.name != subscription or age_limits:
            faults.add(
                f"{key}.subscriptions.{subscription}", "is a database queue of that name, declared elsewhere too"
            )
    return Topic(name, settings.subscriptions) if settings else None


def unresolved(found: Iterable[secrets.Secret]) -> list[str]:
    """A fault for each secret whose variable or file is missing, and for each URL that is malformed."""
    faults = set()
    for secret in set(found):
        try:
            secret.reveal()
            if isinstance(secret, secrets.Url):
                secret.address()
        except ConfigError as error:
            faults.add(str(error))
    return sorted(faults)


def code_faults(rules: Iterable[Rule]) -> list[str]:
    """The modules, programs and certificates that the rules' steps and tasks lack."""
    return _action_faults(part for rule in rules for part in (*rule.steps, rule.target) if isinstance(part, Action))


def _action_faults(actions: Iterable[Action]) -> list[str]:
    distinct = {(part.key, repr(part)): part for part in actions}  # a check can start a process, so none is repeated
    return [fault for part in distinct.values() for fault in part.faults()]


def _reference_faults(config: Config, actions: list[Action]) -> list[str]:
    parts: list[Settings] = [config.store, config.server, *config.queues.values(), *actions]
    faults = unresolved(secret for part in parts for secret in part.secrets()) + _action_faults(actions)
    faults += config.server.faults()
    for queue in config.queues.values():
        if tls := getattr(queue, "tls", None):
            try:
                tls.context(queue.key)
            except ConfigError as error:
                faults.append(str(error))
    return faults


def housekeeping_rules(config: Config) -> list[Rule]:
    """The built-in rules: one for each topic, which routes the rows inserted under its name, and one for alerts."""
    retry = {"attempts": "unlimited"}
    settings = RuleSettings.model_validate({"retry": retry})
    made = [
        Rule(f"topic:{name}", f"topics.{name}", settings, name, None, topic) for name, topic in config.topics.items()
    ]
    if config.alerts.to:
        made.append(Rule(ALERTS, "alerts", settings, ALERTS, None, config.target(config.alerts.to)))
    return [replace(rule, text=repr(rule.target)) for rule in made]
