"""Reads a config file and reports all its faults at once."""

import os
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge import secrets, transports
from bridge.config.faults import Faults, did_you_mean
from bridge.config.model import ALERTS, Alerts, Config, Daemon, Rule, RuleSettings, Store, Topic, TopicSettings
from bridge.config.queues import Queues
from bridge.config.relations import check_relations
from bridge.config.rules import Rules
from bridge.config.server import Server
from bridge.contracts import ConfigError
from bridge.settings import Settings
from bridge.steps import Step
from bridge.tasks import Task

TABLES = ("store", "daemon", "connections", "queues", "topics", "defaults", "rules", "alerts", "server")
MAX_SIZE = 8 * 2**20


def load(path: str | os.PathLike[str], *, thorough: bool = False) -> Config:
    """Raises ConfigError. `thorough` also looks for what the config refers to: secrets, files, modules, programs."""
    path = Path(path).absolute()
    document = _read(path)
    faults = Faults(path.parent)
    faults.unknown("", document, TABLES)
    tables = {name: faults.table(name, document.get(name, {})) for name in TABLES}
    usual = Store.model_validate({"url": "sqlite:///bridge.db"}, context={"folder": path.parent, "key": "store"})
    store = faults.validate(Store, {"url": usual.url, **tables["store"]}, "store") or usual
    _check_store(store, faults)

    queues = Queues(faults, tables["connections"], store.url)
    for name, table in tables["queues"].items():
        queues.add(name, f"queues.{name}", table)
    topics = {name: _topic(name, table, queues, faults) for name, table in tables["topics"].items()}
    rules = Rules(faults, queues, topics, tables["defaults"])
    for name, table in tables["rules"].items():
        rules.add(name, table)
    rules.link_dead_letters()
    for kind in ("queues", "topics", "rules"):
        for name in tables[kind]:
            if not (name.isprintable() and 0 < len(name) <= 200) or name.startswith(("bridge:", "dead:")):
                faults.add(
                    kind, f"{name!r} cannot be a name: use 1 to 200 printable characters, and no bridge: or dead:"
                )

    config = Config(
        path,
        store,
        faults.validate(Daemon, tables["daemon"], "daemon") or Daemon(),
        faults.validate(Alerts, tables["alerts"], "alerts") or Alerts(),
        faults.validate(Server, tables["server"], "server") or Server(),
        queues.found,
        {name: topic for name, topic in topics.items() if topic},
        rules.found,
    )
    check_relations(config, faults, [*queues.tables, *topics])
    if thorough:
        faults.lines |= dict.fromkeys(_missing(config))
    faults.raise_any()
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
        if len(text) > MAX_SIZE:
            raise ConfigError(f"{path}: larger than the limit of {MAX_SIZE >> 20} MiB")
        return tomllib.loads(text)
    except FileNotFoundError:
        raise ConfigError(f"{path}: no such file; name one with -c, or start one with `queue-bridge init`") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None


def _check_store(store: Store, faults: Faults) -> None:
    with suppress(ConfigError):  # a missing variable is a fault only for commands that open the store
        if store.url.scheme not in transports.SQL_SCHEMES:
            hint = did_you_mean(store.url.scheme, transports.SQL_SCHEMES[:2], or_list=True)
            faults.add("store.url", f"a store cannot be {store.url.scheme!r}{hint}")


def _topic(name: str, table: Any, queues: Queues, faults: Faults) -> Topic | None:
    key = f"topics.{name}"
    settings = faults.validate(TopicSettings, table, key)
    if name in queues.tables:
        faults.add(key, "a queue has this name too")
    written = table.get("subscriptions") if isinstance(table, dict) else None
    for subscription, own in written.items() if isinstance(written, dict) else ():
        clocks = {word: value for word, value in own.items() if word != "filter"} if settings else {}
        declared = queues.found.get(subscription)
        if declared is None:
            queues.add(subscription, f"{key}.subscriptions.{subscription}", clocks)
        elif declared.url != queues.store_url or declared.name != subscription or clocks:
            faults.add(
                f"{key}.subscriptions.{subscription}", "is a database queue of that name, declared elsewhere too"
            )
    return Topic(name, settings.subscriptions) if settings else None


def unresolved(found: Iterable[secrets.Secret]) -> list[str]:
    """A fault for each secret that cannot be had, and each URL that is none."""
    faults = set()
    for secret in set(found):
        try:
            secret.reveal()
            if isinstance(secret, secrets.Url):
                secret.address()
        except ConfigError as error:
            faults.add(str(error))
    return sorted(faults)


def _missing(config: Config) -> list[str]:
    parts: list[Settings] = [config.store, config.server, *config.queues.values()]
    code = [
        part for rule in config.rules.values() for part in (*rule.steps, rule.target) if isinstance(part, Step | Task)
    ]
    faults = unresolved(secret for part in (*parts, *code) for secret in part.secrets())
    faults += [fault for part in code for fault in part.faults()]
    for queue in config.queues.values():
        if tls := getattr(queue, "tls", None):
            try:
                tls.context(queue.key)
            except ConfigError as error:
                faults.append(str(error))
    return faults


def housekeeping_rules(config: Config) -> list[Rule]:
    """Rules that nobody wrote: one fans out rows inserted under each topic's name, and one sends the alerts on."""
    retry = {"attempts": "unlimited"}
    settings = RuleSettings.model_validate({"retry": retry})
    made = [
        Rule(f"topic:{name}", f"topics.{name}", settings, name, None, topic) for name, topic in config.topics.items()
    ]
    if config.alerts.to:
        made.append(Rule(ALERTS, "alerts", settings, ALERTS, None, config.target(config.alerts.to)))
    return [replace(rule, text=repr(rule.target)) for rule in made]
