"""Recognises a rule after its config has been edited, and tells it from a rule of another config.

The store keeps a rule's rows under the name that the config gives its source. That name changes when a source that is
written in place is spelt differently, and two configs may use one name for different things. So each rule gets an id,
which it inherits from the recorded rule that it agrees with on enough of its traits.
"""

import hashlib
import os
import re
import socket
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from bridge.common import secrets
from bridge.config import Config, Rule, Topic
from bridge.config.loader import housekeeping_rules
from bridge.errors import ConfigError
from bridge.store import dialects
from bridge.store.registry import ConfigSummary, Profile, RegisteredRule
from bridge.transports.queue import Queue


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _resolved(url: secrets.Url) -> str:
    """The URL with its variables filled in and without its login."""
    try:
        return dialects.resolved(url)
    except ConfigError:  # a rule that this instance does not run may lack its variables
        return str(url)


def _place(queue: Queue, role: Literal["source", "destination"], *, with_server: bool = True) -> str:
    url = _resolved(queue.url)
    if not with_server:
        url = re.sub(r"://[^/]*", "://server", url)
    return queue.model_copy(update={"url": secrets.Url(url)}).place(role)


def _target(config: Config, rule: Rule, *, with_server: bool) -> str:
    target = rule.target
    if isinstance(target, Topic):
        place = f"topic {target.name}"
    elif isinstance(target, Queue) and config.in_store(target):
        place = f"store {target.name}"
    elif isinstance(target, Queue):
        place = _place(target, "destination", with_server=with_server)
    else:
        place = str(target)
        with suppress(ValueError):
            place = re.sub(r"://.*@", "://", secrets.expand(place, rule.folder), flags=re.S)
    # "tasks:handle" beside another config file is another function.
    return _digest(place, str(rule.folder) if rule.runs_code else None)


def file_of(config: Config) -> str:
    return f"{socket.gethostname()}:{config.path}"


def is_deleted(file: str) -> bool:
    """Whether a config file, named as `file_of` does, is known to be gone. One on another host never is."""
    host, _, path = file.partition(":")
    return host == socket.gethostname() and not os.path.exists(path)


def profiles_of(config: Config) -> list[Profile]:
    return [profile_of(config, rule) for rule in config.rules.values()]


def profile_of(config: Config, rule: Rule) -> Profile:
    in_store, settings = config.in_store(rule.source), rule.settings
    if rule.source is None:
        source, source_name = f"the dead letters of {rule.dead_of}", "dead letters"
    else:
        source, source_name = f"store {rule.queue}" if in_store else _place(rule.source, "source"), rule.source.name
    return Profile(
        rule=rule.name,
        queue=rule.queue,
        in_store=in_store,
        file=file_of(config),
        text=_digest(rule.text),
        source=source,
        source_name=source_name,
        handling=_digest(rule.handling),
        target=_target(config, rule, with_server=True),
        target_name=_target(config, rule, with_server=False),
        viewpoint=_digest(socket.gethostname(), _resolved(config.store.url)),
        order=None if settings.mode == "shared" else f"{settings.mode} {settings.group_by or ''}".strip(),
    )


def summary_of(config: Config) -> ConfigSummary:
    read = {rule.queue for rule in (*config.rules.values(), *housekeeping_rules(config))}
    unread = {queue.name for queue in config.queues.values() if config.in_store(queue)} - read
    topics = {
        topic.name: {name: each.filter.text if each.filter else None for name, each in topic.subscriptions.items()}
        for topic in config.topics.values()
    }
    rules = sorted((name, rule.text) for name, rule in config.rules.items())
    digest = _digest(rules, sorted(config.queues), sorted(topics.items()))
    return ConfigSummary(socket.gethostname(), str(config.path), digest, sorted(read), sorted(unread), topics)


def former_names(config: Config, readers: Sequence[RegisteredRule]) -> dict[str, set[str]]:
    """For each rule of the config, the names under which instances run it or last ran it."""
    names = defaultdict(set)
    for reader in readers:
        names[reader.rule_id].add(reader.profile.rule)
    return {rule: names[rule_id] for rule, rule_id in rule_ids(profiles_of(config), readers).items()}


def namesakes(config: Config, readers: Sequence[RegisteredRule]) -> set[tuple[str | None, str]]:
    """The instance and the name of each rule of another config that shares only its name with a rule of this one."""
    own_file = file_of(config)
    suspects = [
        reader
        for reader in readers
        if (rule := config.rules.get(reader.profile.rule))
        and reader.profile.file != own_file
        and reader.profile.queue != rule.queue
    ]
    ids = rule_ids(profiles_of(config), readers) if suspects else {}
    return {(each.instance, each.profile.rule) for each in suspects if each.rule_id != ids[each.profile.rule]}


def _agreement(new: Profile, old: Profile) -> tuple[bool, ...]:
    """The traits that two rules share, the most telling first."""
    return (
        new.source == old.source,
        new.queue == old.queue,
        new.rule == old.rule,
        new.source_name == old.source_name,
        new.handling == old.handling and _has_same_target(new, old),
    )


def _has_same_target(new: Profile, old: Profile) -> bool:
    """Instances on two hosts or networks may reach one server by different addresses."""
    return new.target == old.target or (new.viewpoint != old.viewpoint and new.target_name == old.target_name)


def is_same_rule(new: Profile, old: Profile) -> bool:
    """Is `new` a version of `old`? Rules of two files must agree on more than two versions of one file."""
    source, key, rule, source_name, target = shared = _agreement(new, old)
    if new.file != old.file:
        if source:  # a broker's queue has an address, but two configs may each have a database queue named IN
            return rule or target or not new.in_store
        return rule and source_name and target
    if new.text == old.text:  # the same text can be an unrelated flow, if its variables have other values
        return source or target
    # The key and the name of a source are often one word, such as IN, so those two alone prove nothing.
    return source or ((rule or target) and sum(shared) >= 2) or (key and source_name and _has_same_target(new, old))


def rule_ids(profiles: Sequence[Profile], known: Sequence[RegisteredRule]) -> dict[str, str]:
    """The id of each rule of one config. No two get the same, and one that matches no recorded rule gets a new one."""
    ids: dict[str, str] = {}
    # Sources that are the same are matched first, which leaves little to compare in a config of thousands of rules.
    for traits in (("source",), ("queue", "rule"), ("source_name",)):
        taken = set(ids.values())
        by_trait = defaultdict(list)
        for reader in known:
            if reader.rule_id not in taken:
                for trait in traits:
                    by_trait[trait, getattr(reader.profile, trait)].append(reader)
        candidates = [
            (_agreement(profile, reader.profile), reader.id, profile.rule, reader.rule_id)
            for profile in profiles
            if profile.rule not in ids
            for trait in traits
            for reader in by_trait[trait, getattr(profile, trait)]
            if is_same_rule(profile, reader.profile)
        ]
        for *_, rule, rule_id in sorted(candidates, reverse=True):
            if rule not in ids and rule_id not in taken:
                ids[rule] = rule_id
                taken.add(rule_id)
    return {profile.rule: ids.get(profile.rule) or uuid.uuid4().hex[:16] for profile in profiles}
