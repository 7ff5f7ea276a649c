"""Quorum queues count each return of a message, discard it past a limit, and can put it back out of order."""

import json
import os
from contextlib import closing

import pika
import pytest

from bridge.contracts import WINDOW_BYTES
from bridge.errors import BridgeError, Down
from tests.brokers import Missing
from tests.brokers.rabbitmq import RabbitMQ3, release
from tests.released import released
from tests.support import eventually, make_queue, reading
from tests.transports.test_rabbitmq import ORDERED, SHARED, consume, fill, numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*BlockingConnection")

RECORD = """
def handle(message):
    with open("seen", "a") as file:
        file.write(message.text() + "\\n")
"""


def started(kind):
    try:
        with kind() as broker:
            yield broker
    except Missing as reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"RabbitMQ {kind.version} cannot be had: {reason}")


@pytest.fixture(scope="module")
def rabbitmq3():
    yield from started(RabbitMQ3)


def declare(broker, name, **arguments):
    """Makes a quorum queue as its owner would. An argument such as `delivery_limit` stands for x-delivery-limit."""
    arguments = {"x-" + key.replace("_", "-"): value for key, value in ({"queue_type": "quorum"} | arguments).items()}
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        connection.channel().queue_declare(name, durable=True, arguments=arguments)
    return make_queue(broker.url, name)


def configure(site, broker, name, rule=""):
    site.write("tasks.py", RECORD)
    site.configure(
        f"""
        [queues.IN]
        url = "{broker.url}"
        name = "{name}"
        queue_type = "quorum"
        [rules.work]
        from = "IN"
        task = {{ python = "tasks:handle" }}
        {rule}
        """
    )


def seen(site):
    return sorted(map(int, site.lines("seen")))


def run_for_a_moment(site):
    before = len(site.lines("seen"))
    instance = site.start()
    eventually(lambda: len(site.lines("seen")) >= before + 10, 60, lambda: instance.log)
    assert instance.stop() == 0
    return instance


def test_a_clean_stop_loses_nothing_on_rabbitmq_3(site, rabbitmq3, name):
    configure(site, rabbitmq3, name, 'rate_limit = "200/s"')
    fill(make_queue(rabbitmq3.url, name, queue_type="quorum"), 3000)
    assert "x-delivery-limit" not in run_for_a_moment(site).log
    assert len(seen(site)) < 3000
    configure(site, rabbitmq3, name)
    site.drain()
    assert seen(site) == list(range(3000))


def test_a_queue_that_0_1_0_made_on_rabbitmq_3_is_named_and_loses_nothing(site, rabbitmq3, name):
    configure(site, rabbitmq3, name, 'rate_limit = "50/s"')
    with released(site):
        site.cli("post", "IN", "--jsonl", "-", stdin="".join(f'{{"body": "{n}"}}\n' for n in range(200)))
    warning = f"queue '{name}' has x-delivery-limit = -1"
    queue = make_queue(rabbitmq3.url, name)
    assert warning in queue.check_source(SHARED)[0] and warning in queue.check_destination(SHARED)[0]
    with pytest.raises(BridgeError, match="not a classic queue"):
        next(queue.peek(SHARED))
    assert queue.probe(SHARED) == 200
    assert warning in run_for_a_moment(site).log
    configure(site, rabbitmq3, name)
    site.drain()
    assert seen(site) == list(range(200))


def test_a_limit_of_one_set_by_a_policy_survives_repeated_stops(site, rabbitmq, name):
    rabbitmq.ctl("set_policy", name, f"^{name}$", json.dumps({"delivery-limit": 1}), "--apply-to", "queues")
    configure(site, rabbitmq, name, 'rate_limit = "100/s"')
    fill(make_queue(rabbitmq.url, name, queue_type="quorum"), 1500)
    with reading(make_queue(rabbitmq.url, name).source(SHARED)) as take:
        take(700)  # more than the rule will reach before it stops
    for _ in range(2):
        run_for_a_moment(site)
    configure(site, rabbitmq, name)
    site.drain()
    assert seen(site) == list(range(1500))


def test_a_paused_rule_secures_what_is_returned_into_its_prefetch(site, rabbitmq, name):
    fill(queue := declare(rabbitmq, name, delivery_limit=1), 30)
    configure(site, rabbitmq, name)
    with reading(queue.source(SHARED)) as take, site.api() as bridge:
        take(30)
        instance = site.start()
        site.until("work", state="idle")
        bridge.pause("work")
        site.until("work", state="paused")
    site.until("work", in_store=30)
    instance.kill()
    with site.api() as bridge:
        bridge.resume("work")
    site.drain()
    assert seen(site) == list(range(30))


def test_what_another_reader_returns_into_the_prefetch_is_offered_for_securing(rabbitmq, name):
    fill(queue := declare(rabbitmq, name, delivery_limit=1), 40)
    with reading(source := queue.source(SHARED)) as take:
        with reading(queue.source(SHARED)) as take_other:
            assert not any(delivery.at_risk for delivery in take_other(40))
            source.set_prefetch(4)
            assert source.read(1, 1) == []
        first = eventually(lambda: source.read_at_risk(WINDOW_BYTES))
        source.ack(first)
        source.stop_receiving()
        secured = first + source.read_at_risk(WINDOW_BYTES)
        source.ack(secured[len(first) :])
        assert all(delivery.at_risk for delivery in secured) and len(secured) < 40
        with pytest.raises(AssertionError, match="got 0 of 1"):
            take(1, timeout=0.3)
    assert sorted(numbers(secured + consume(queue, 40 - len(secured)))) == list(range(40))


def test_nothing_is_prefetched_where_a_policy_is_said_to_allow_no_return(rabbitmq, name):
    fill(queue := make_queue(rabbitmq.url, name, queue_type="quorum", delivery_limit=0), 3)
    with reading(source := queue.source(SHARED)) as take:
        (first,) = take(1)
        assert first.at_risk and source.read(10, WINDOW_BYTES) == [] and queue.probe(SHARED) == 2
        source.ack([first])
        assert numbers(take(1)) == [1]


def keeps_order_through_interruptions(broker, name):
    fill(queue := declare(broker, name), 400)
    for count in 300, 1, 30:  # each reader returns its messages behind those that it did not reach
        with reading(source := queue.source(SHARED)) as take:
            source.set_prefetch(count)
            take(count)
        eventually(lambda: queue.probe(SHARED) == 400)
    order = []
    for count in 1, 120, 279:
        with reading(source := queue.source(ORDERED)) as take:
            source.ack(taken := take(count))
            order += numbers(taken)
    assert order == list(range(400))


def gives_more_while_the_first_is_unacknowledged(broker, name):
    for kind in "classic", "quorum":
        for single in False, True:
            fill(queue := declare(broker, f"{name}{kind}{single}", queue_type=kind, single_active_consumer=single), 30)
            with reading(source := queue.source(SHARED)) as take:
                source.set_prefetch(1)
                taken = take(1)
                for count in 2, 3, 21:
                    assert source.check() is None
                    source.set_prefetch(count)
                    taken += take(count - len(taken))
                assert numbers(taken) == list(range(21)) and not any(delivery.at_risk for delivery in taken)
                assert not any(delivery.message.parameters for delivery in taken)


def looks_without_using_a_delivery(broker, name):
    fill(quorum := declare(broker, name, delivery_limit=0), 2)
    with pytest.raises(BridgeError, match="not a classic queue"):
        next(quorum.peek(SHARED))
    assert "x-delivery-limit = 0" in quorum.check_source(ORDERED)[0]
    assert quorum.check_destination(SHARED) and quorum.probe(SHARED) == 2
    fill(classic := make_queue(broker.url, name + "classic"), 2)
    assert [message.body for message in classic.peek(SHARED)] == [b"0", b"1"]
    stream = declare(broker, name + "stream", queue_type="stream")
    for attempt in lambda: consume(stream, 1), lambda: stream.check_source(SHARED):
        with pytest.raises(BridgeError, match=r"rabbit_stream_queue|is a stream"):
            attempt()


PROMISES = (
    keeps_order_through_interruptions,
    gives_more_while_the_first_is_unacknowledged,
    looks_without_using_a_delivery,
)


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize("broker", ["rabbitmq", "rabbitmq3"])
def test_a_source(request, broker, name, promise):
    promise(request.getfixturevalue(broker), name)


def test_a_count_that_a_producer_copied_does_not_reorder_a_classic_queue(rabbitmq, name):
    queue = declare(rabbitmq, name, queue_type="classic")
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for number, count in enumerate([1, 3, 0, 2]):
            channel.basic_publish("", name, b"%d" % number, pika.BasicProperties(headers={"x-delivery-count": count}))
    assert len(list(queue.peek(SHARED))) == 4
    with reading(queue.source(ORDERED)) as take:
        assert numbers(take(4)) == [0, 1, 2, 3]


def test_peek_and_an_ordered_rule_never_hold_messages_at_the_same_time(rabbitmq, name):
    fill(queue := make_queue(rabbitmq.url, name), 50)
    with reading(source := queue.source(ORDERED)) as take:
        source.set_prefetch(1)
        with closing(queue.peek(SHARED)) as waiting:
            assert next(waiting).body == b"0"
            with pytest.raises(AssertionError, match="got 0 of 1"):
                take(1, timeout=0.3)
        assert numbers(take(1)) == [0]
        with pytest.raises(BridgeError, match="a rule is reading it in order"):
            next(queue.peek(SHARED))


@pytest.mark.versions
@pytest.mark.parametrize("version", ["3.10.5", "3.12.13", "4.1.3"])
def test_further_releases(site, name, version):
    for broker in started(release(version)):
        for number, promise in enumerate(PROMISES):
            promise(broker, f"{name}{number}")
        test_a_clean_stop_loses_nothing_on_rabbitmq_3(site, broker, name)


@pytest.mark.versions
def test_a_release_on_which_a_look_would_consume_is_refused(name):
    for broker in started(release("3.9.9")):
        with pytest.raises(Down, match=r"RabbitMQ 3\.9 is too old to use safely; 3\.10 or later is needed"):
            make_queue(broker.url, name).probe(SHARED)
