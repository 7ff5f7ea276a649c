"""Brokers, started once for the run when a test first asks for them."""

import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests import brokers
from tests.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def broker_fixture(name, kind):
    @pytest.fixture(scope="session", name=name)
    def fixture():
        try:
            with getattr(brokers, kind)() as broker:
                yield broker
        except brokers.Missing as reason:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{kind} cannot be had: {reason}")

    return fixture


_postgres = broker_fixture("postgres", "Postgres")
_activemq = broker_fixture("activemq", "ActiveMQ")
_artemis = broker_fixture("artemis", "Artemis")
_rabbitmq = broker_fixture("rabbitmq", "RabbitMQ")
_kafka = broker_fixture("kafka", "ProxiedKafka")


@pytest.fixture
def name():
    """A queue name that no other test uses."""
    return f"q{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/bridge.db"
    return request.getfixturevalue("postgres").database()


@pytest.fixture
def site(tmp_path):
    """With the default store, SQLite."""
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture
def each_site(site, store_url):
    """With each kind of store."""
    site.store_url = store_url
    return site


@pytest.fixture
def postgres_site(site, postgres):
    site.store_url = postgres.database()
    return site
