"""Finds the subscriptions that other versions of this config give a topic, as during a rolling deploy."""

import sqlalchemy as sa
from pydantic import ValidationError

from bridge.config import Config, Topic
from bridge.config.model import SubscriptionSettings
from bridge.registry.profiles import summary_of
from bridge.store import registry
from bridge.transports.database.topic import Route


class OtherVersions:
    """A topic calls it in each transaction, so that a subscription counts from the moment that it is registered.

    The versions that count are those that an instance runs, and the newest if it is newer than this process's own. So
    an old instance, or a program that loaded the config long ago, does not discard what a new subscription wants.
    """

    def __init__(self, config: Config, topic: Topic) -> None:
        self._own = summary_of(config)
        self._topic = topic.name
        self._loaded_at = int(config.loaded_at * 1000)
        self._in_force: object = None
        self._routes: list[Route] = []

    def __call__(self, connection: sa.Connection) -> list[Route]:
        in_force = registry.configs_in_force(connection, self._loaded_at)
        if in_force != self._in_force:
            self._routes = self._load(connection, {id for id, *_ in in_force})
            self._in_force = in_force
        return self._routes

    def _load(self, connection: sa.Connection, ids: set[int]) -> list[Route]:
        name, own = self._topic, self._own
        # An unrelated config may have a topic of the same name, and must not get this one's messages.
        versions = [
            config
            for config in registry.all_configs(connection)
            if config.id in ids
            and name in config.summary.topics
            and (config.summary.file == own.file or config.summary.topics[name].keys() & own.topics[name].keys())
        ]
        wanted = {
            subscription
            for config in versions
            if config.live or config is versions[-1]
            for subscription in config.summary.topics[name].items()
        }
        others = sorted(wanted - set(own.topics[name].items()), key=str)
        return [Topic(name, {subscription: _subscription(text)}).route for subscription, text in others]


def _subscription(text: str | None) -> SubscriptionSettings:
    try:
        return SubscriptionSettings.model_validate({"filter": text})
    except ValidationError:  # a later release may know more syntax; too many copies are safer than too few
        return SubscriptionSettings()
