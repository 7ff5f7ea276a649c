"""Artemis sends to addresses and reads from queues, and confirms a message that no queue takes."""

import json
from contextlib import closing

import pytest

from bridge.contracts import Delivery, Done
from bridge.errors import BridgeError, Down
from bridge.transports.activemq.connection import private_connection
from bridge.transports.activemq.management import managing
from bridge.transports.kit.writer import Writer
from tests.support import eventually, hand_over, make_queue, reading
from tests.transports.test_activemq import CONTEXT, ORDERED, drain, numbered, numbers, plain_url, post


class Admin:
    """What an operator does in the broker's console."""

    def __init__(self, broker):
        self._settings = make_queue(broker.url, "unused")

    def ask(self, resource, name, arguments=None):
        with private_connection(self._settings) as connection, managing(connection) as management:
            return management.ask(resource, name, arguments)

    def create(self, address, name, routing="ANYCAST", **more):
        keys = {key.replace("_", "-"): value for key, value in more.items()}
        form = {"name": name, "address": address, "routing-type": routing, **keys}
        self.ask("broker", "createQueue", [json.dumps(form), False])

    def configure(self, address, **settings):
        self.ask("broker", "addAddressSettings", [address, json.dumps(settings)])

    def queues(self, address):
        return self.ask(f"address.{address}", "queueNames")

    def count(self, name):
        return self.ask(f"queue.{name}", "messageCount")


@pytest.fixture
def admin(artemis):
    return Admin(artemis)


def refusal(target):
    with pytest.raises(Down) as raised:
        hand_over(target.destination(CONTEXT), numbered(1))
    return str(raised.value)


def test_each_way_to_name_a_queue_on_another_address_reaches_it(artemis, admin, name, site):
    admin.create(name, f"{name}.erp")
    forms = [f"{name}.erp", name, f"{name}::{name}.erp"]
    rule = '[queues.IN{0}]\n[rules.copy{0}]\nfrom = "IN{0}"\nto = {{ url = "{1}", name = "{2}" }}\n'
    site.configure("".join(rule.format(number, artemis.url, form) for number, form in enumerate(forms)))
    for number in range(3):
        site.post(f"IN{number}", numbered(100))
    site.drain()
    assert (admin.queues(name), admin.count(f"{name}.erp")) == ([f"{name}.erp"], 300)
    identities = set()
    for form in forms:
        with reading(source := make_queue(artemis.url, form).source(CONTEXT)) as take:
            identities.add(take(1)[0].identity)
            # The broker counts a message twice while it moves from the queue to a consumer.
            eventually(lambda source=source: source.backlog() == 300)
    assert len(identities) == 1 and admin.queues(name) == [f"{name}.erp"]


def test_jms_text_is_read_from_a_fully_qualified_queue(artemis, admin, name, tmp_path):
    admin.create(name, f"{name}.erp")
    artemis.core_send(tmp_path, [(f"{name}::{name}.erp", "text")])
    assert [each.message.text() for each in drain(make_queue(artemis.url, f"{name}::{name}.erp"))] == ["text"]


def test_one_queue_of_a_multicast_address_is_reached_alone(artemis, admin, name):
    for reader in "erp", "crm":
        admin.create(name, f"{name}.{reader}", "MULTICAST")
    target = make_queue(artemis.url, f"{name}.erp")
    post(target, numbered(3))
    assert numbers(drain(target)) == [0, 1, 2] and admin.count(f"{name}.crm") == 0
    assert f"write topic = '{name}'" in refusal(make_queue(artemis.url, name))
    assert admin.ask(f"address.{name}", "routingTypes") == ["MULTICAST"]


def test_a_name_that_leads_nowhere_or_to_several_queues_is_refused_with_the_form_that_works(artemis, admin, name):
    for reader in "erp", "crm":
        admin.create(name, f"{name}.{reader}")
    assert f"name = '{name}::{name}.crm' or '{name}::{name}.erp'" in refusal(make_queue(artemis.url, name))
    assert f"name = '{name}::{name}.erp'" in refusal(make_queue(artemis.url, f"other::{name}.erp"))
    assert f"write name = '{name}'" in refusal(make_queue(artemis.url, "", topic=name))
    with pytest.raises(Down, match="has several queues"):
        drain(make_queue(artemis.url, name))
    assert len(admin.queues(name)) == 2


def test_the_second_queue_that_an_earlier_send_created_is_named(artemis, admin, name):
    admin.create(name, f"{name}.erp")
    post(make_queue(artemis.url, name, verify_routing=False), numbered(2))
    assert "has several queues" in refusal(make_queue(artemis.url, name))
    with pytest.raises(Down, match=f"write name = '{name}::{name}' or '{name}::{name}.erp'"):
        drain(make_queue(artemis.url, name))
    assert len(drain(make_queue(artemis.url, f"{name}::{name}"))) == 1


def test_check_creates_no_queue_that_would_take_the_messages_of_another(artemis, admin, name, site):
    admin.create(name, f"{name}.erp")
    site.configure(f"""
        [rules.misspelt]
        from = {{ url = "{artemis.url}", name = "{name}::{name}.epr" }}
        to = {{ url = "{artemis.url}", name = "{name}::{name}.crm" }}
        [rules.unverified]
        from = {{ name = "IN" }}
        to = {{ url = "{artemis.url}", name = "{name}", verify_routing = false }}
    """)
    assert site.cli("check", "--connect").stderr.count(f"a share of the messages that go to {name}.erp") == 3
    assert admin.queues(name) == [f"{name}.erp"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"filter_string": "region = 'eu'"}, "has the filter"),
        ({"enabled": False}, "is disabled"),
        ({"purge_on_no_consumers": True}, "no consumer"),
    ],
)
def test_a_queue_that_may_turn_messages_down_is_refused(artemis, admin, name, keys, reason):
    admin.create(name, name, **keys)
    assert reason in refusal(make_queue(artemis.url, name))


def test_a_topic_needs_a_subscription_that_takes_everything(artemis, admin, name):
    topic = make_queue(artemis.url, "", topic=name)
    assert "no subscription" in refusal(topic)
    admin.create(name, f"{name}.eu", "MULTICAST", filter_string="region = 'eu'")
    assert "has the filter" in refusal(topic)
    post(make_queue(artemis.url, "", topic=name, verify_routing=False), numbered(1))
    admin.create(name, f"{name}.all", "MULTICAST")
    post(topic, numbered(2))
    assert admin.count(f"{name}.all") == 2


@pytest.mark.parametrize("change", ["delete", "disable", "filter", "unsubscribe", "recreate"])
def test_a_change_under_a_running_destination_loses_nothing(artemis, admin, name, change):
    own, routing = f"{name}.erp", "MULTICAST" if change == "unsubscribe" else "ANYCAST"
    admin.configure(name, autoCreateQueues=False)
    admin.create(name, own, routing)
    admin.create(name, f"{name}.other", routing, filter_string="never = 'true'")
    target = make_queue(artemis.url, "", topic=name) if change == "unsubscribe" else make_queue(artemis.url, own)
    reports = []

    def send():
        writer.write([Delivery(message) for message in numbered(5)])
        eventually(lambda: not writer.advance() and reports)
        return reports.pop(0)

    with closing(writer := Writer(target.destination(CONTEXT))):
        writer.open(lambda deliveries, outcome: reports.append((len(deliveries), outcome)), lambda: None)
        assert send() == (5, Done.DELIVERED)
        if change == "disable":
            admin.ask(f"queue.{own}", "disable", [])
        else:
            admin.ask("broker", "destroyQueue", [own])
        if change in ("filter", "recreate"):
            admin.create(name, own, **{"filter_string": "n = '3'"} if change == "filter" else {})
        count, outcome = send()
    if change == "recreate":
        assert (count, outcome, admin.count(own)) == (5, Done.DELIVERED, 5)
    else:
        assert (count, type(outcome)) == (5, Down)
        assert change != "filter" or admin.count(own) == 0  # The batch was rolled back, so a retry repeats nothing.


def test_a_login_that_may_not_manage_sends_only_on_the_users_word(artemis, name):
    assert "manage permission" in (reason := refusal(make_queue(plain_url(artemis), name)))
    assert "verify_routing = false" in reason
    post(make_queue(plain_url(artemis), name, verify_routing=False), numbered(1))


def test_a_login_that_may_only_read_its_queue_reads_it(artemis, name):
    post(make_queue(artemis.url, f"reader.{name}"), numbered(3))
    source = make_queue(plain_url(artemis).replace("//plain:", "//reader:"), f"reader.{name}")
    assert numbers(drain(source)) == [0, 1, 2]


def test_a_subscription_is_never_mistaken_for_another_queue(artemis, admin, name):
    admin.create(name, name)
    admin.ask("broker", "updateAddress", [name, "ANYCAST,MULTICAST"])
    post(make_queue(artemis.url, name), numbered(1))
    topic = make_queue(artemis.url, "", topic=name, subscription="erp", client_id=name)
    assert drain(topic) == []
    post(topic, numbered(2))
    assert numbers(drain(topic)) == [0, 1] and admin.count(name) == 1
    with pytest.raises(Down, match=f"is a subscription to {name}"):
        drain(make_queue(artemis.url, "", topic=f"{name}.other", subscription="erp", client_id=name))


def test_check_warns_of_each_setting_that_discards(artemis, admin, name):
    admin.configure(name, addressFullMessagePolicy="DROP", deadLetterAddress="")
    admin.create(name, name, ring_size=5, last_value_key="key", durable=False)
    target = make_queue(artemis.url, name)
    warnings = "\n".join(target.check_destination(CONTEXT))
    assert all(word in warnings for word in ("DROP", "ring queue", "last-value queue", "not durable"))
    assert "no dead-letter address" in "\n".join(target.check_source(CONTEXT))
    assert admin.count(name) == 0


def test_check_tries_the_rights_of_the_login(artemis, name):
    plain = plain_url(artemis)
    unverified = {"verify_text": False, "verify_routing": False}
    for check, fault in (
        (lambda: make_queue(plain, name).check_source(ORDERED), "manage permission"),
        (lambda: make_queue(plain, name).check_destination(CONTEXT), "manage permission"),
        (lambda: make_queue(plain, f"closed.{name}", **unverified).check_source(ORDERED), "cannot read"),
        (lambda: make_queue(plain, f"closed.{name}", **unverified).check_destination(CONTEXT), "cannot send"),
    ):
        with pytest.raises(BridgeError, match=rf"^queues\.Q: .*{fault}"):
            check()
    assert len(make_queue(plain, name, **unverified).check_source(ORDERED)) == 1
