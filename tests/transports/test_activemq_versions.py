"""The tests that show most of a broker's behaviour, on the oldest and the newest release that the docs name."""

import pytest

from bridge.message import Message
from tests.brokers import Artemis, NewerArtemis
from tests.brokers.activemq import OlderActiveMQ
from tests.brokers.artemis import OlderArtemis
from tests.support import eventually, make_queue
from tests.transports import test_activemq as core
from tests.transports import test_activemq_faults as faults
from tests.transports import test_activemq_jms as with_jms
from tests.transports import test_artemis_routing as routing

pytestmark = pytest.mark.versions

EVERYWHERE = [
    core.test_any_copy_comes_back_equal,
    core.test_a_posted_message_takes_the_brokers_fields,
    core.test_only_what_is_acknowledged_leaves_the_broker,
    core.test_order_holds_and_no_ack_passes_an_unsettled_message,
    core.test_drained_is_false_while_another_consumer_has_a_message,
    core.test_a_large_binary_body,
    core.test_an_exclusive_consumer_stays_so_when_it_changes_its_terms,
    core.test_what_was_confirmed_survives_a_broker_crash,
    faults.test_an_ordered_source_keeps_the_order_of_what_larger_prefetches_gave_back,
    faults.test_headers_that_a_broker_obeys_do_not_act_again,
]
ON_ARTEMIS = [
    routing.test_one_queue_of_a_multicast_address_is_reached_alone,
    routing.test_a_name_that_leads_nowhere_or_to_several_queues_is_refused_with_the_form_that_works,
    routing.test_a_topic_needs_a_subscription_that_takes_everything,
    routing.test_check_warns_of_each_setting_that_discards,
]


@pytest.fixture(scope="module", params=[OlderActiveMQ, OlderArtemis, NewerArtemis], ids=lambda kind: kind.__name__)
def server(request):
    with request.param() as broker:
        yield broker


@pytest.mark.parametrize("test", EVERYWHERE, ids=lambda test: test.__name__)
def test_as_on_the_usual_release(server, name, test):
    test(server, name)


def test_more_messages_come_on_request(server, name):
    faults.test_more_messages_come_on_request_while_the_first_is_unacknowledged(server, name, {})


def test_what_only_this_kind_of_broker_does(server, name, tmp_path, site):
    if server.name == "artemis":
        admin = routing.Admin(server)
        for number, test in enumerate(ON_ARTEMIS):
            test(server, admin, f"{name}x{number}")
        for change in "delete", "disable", "filter", "unsubscribe", "recreate":
            routing.test_a_change_under_a_running_destination_loses_nothing(server, admin, name + change, change)
        routing.test_each_way_to_name_a_queue_on_another_address_reaches_it(server, admin, f"{name}a", site)
        routing.test_jms_text_is_read_from_a_fully_qualified_queue(server, admin, f"{name}b", tmp_path)
        faults.test_what_a_core_producer_compressed_is_inflated_within_a_limit(server, f"{name}c", tmp_path)
        return
    server.jms_send(name, [with_jms.text("é😀\0")])
    (delivery,) = core.drain(target := make_queue(server.url, name))
    assert delivery.message.text() == "é😀\0"
    core.post(target, [Message("é"), Message("😀")])
    assert [each["body"] for each in server.jms_receive(name, 2)] == ["é", "😀".encode()]
    with_jms.test_what_stomp_cannot_show_stays_and_holds_up_nothing(server, f"{name}a")
    core.test_a_durable_subscription_keeps_messages_while_nobody_reads(server, f"{name}b")
    faults.test_a_classic_login_needs_no_temporary_queues(server, f"{name}c")


def test_an_artemis_whose_disk_is_full_is_still_read(name):
    with Artemis() as broker:
        core.post(target := make_queue(broker.url, name), core.numbered(5))
        broker.stop()
        with (broker.folder / "etc/broker.properties").open("a") as settings:
            settings.write("\nmaxDiskUsage=1\n")
        broker.start()
        eventually(lambda: "max-disk-usage" in broker.logs(), 60)
        assert core.numbers(core.drain(target)) == list(range(5))
