"""Messages that a service always refuses with 503 hold up no others, and a real outage stays cheap."""

import time

from bridge import Message
from tests.engine.flows import numbered, plain_sql
from tests.support import eventually

GOOD = 20
BIG = 17 * 2**20


def bad(count, size=3):
    return [Message(b"bad".ljust(size), group=f"a{n}") for n in range(count)]


def good():
    return [Message(str(n), group=f"z{n}") for n in range(GOOD)]


def refuse_the_bad(service, slow=()):
    def answer(request):
        if request.path[1:] in slow:
            time.sleep(0.1)  # so that the rule wants one message at a time
        request.reply(503 if request.body.startswith(b"bad") else 204)

    service.answer = answer


def passed(service, rule):
    return [int(body) for _, path, _, body, _ in service.seen if path == f"/{rule}" and body.isdigit()]


def run(site, service, lines, queues=None, settings=None):
    """One rule and one queue for each line of messages. Returns once all the good ones are delivered."""
    site.configure(
        "\n".join(
            f'[queues.{rule}]\n{(queues or {}).get(rule, "")}\n[rules.{rule}]\nfrom = "{rule}"\n'
            f'task = {{ http = "{service.url}/{rule}" }}\n{(settings or {}).get(rule, "")}'
            for rule in lines
        )
    )
    for rule, messages in lines.items():
        site.post(rule, messages)
    daemon = site.start()
    eventually(
        lambda: all(len(passed(service, rule)) >= GOOD for rule in lines),
        240,
        lambda: {rule: passed(service, rule) for rule in lines},
    )
    for rule in lines:
        site.until(rule, delivered=GOOD, dead=0)
    assert daemon.stop() == 0


def test_good_rows_pass_behind_large_or_many_bad_ones(postgres_site, service):
    refuse_the_bad(service)
    lines = {
        "large": bad(2, BIG) + good(),
        "very_many": bad(20_000) + good(),
        "many": bad(1100) + good() + bad(3),
        "groups": bad(4100) + good(),
    }
    run(postgres_site, service, lines, settings={"groups": 'mode = "keyed"'})
    assert passed(service, "large") == list(range(GOOD))
    assert all(sorted(passed(service, rule)) == list(range(GOOD)) for rule in lines)
    with plain_sql(postgres_site.store_url) as sql:
        left = dict(sql("SELECT queue, count(*) FROM bridge_messages GROUP BY queue").all())
    assert left == {rule: len(messages) - GOOD for rule, messages in lines.items()}
    assert service.paths.count("/very_many") < 1000


def test_good_messages_pass_behind_bad_ones_on_each_broker(site, service, activemq, rabbitmq, kafka, name):
    brokers = {"activemq": activemq, "rabbitmq": rabbitmq, "kafka": kafka}
    refuse_the_bad(service, slow=[*brokers, "activemq_one_group"])
    lines = {rule: bad(1) + good() for rule in brokers}
    lines |= {"activemq_large": bad(1, BIG) + good(), "rabbitmq_many": bad(1100) + good()}
    lines |= {"kafka_many": [Message(b"bad")] * 4500 + good()}
    lines["activemq_one_group"] = bad(1) + good()
    for rule, line in lines.items():
        lines[rule] = [message.replace(group=None if rule == "activemq" else "g") for message in line]
    queues = {rule: f'url = "{brokers[rule.partition("_")[0]].url}"\nname = "{name}{rule}"' for rule in lines}
    run(site, service, lines, queues)
    for rule in [*brokers, "activemq_large", "activemq_one_group"]:
        assert passed(service, rule) == list(range(GOOD)), rule


def test_the_search_during_a_real_outage_is_slow_spends_nothing_and_keeps_the_order(site, service):
    times, delivered = [], []

    def answer(request):
        times.append(time.monotonic())
        if len(times) <= 60:  # four rounds, the last with messages from far behind
            return request.reply(503)
        delivered.append(int(request.body.split()[1]))
        request.reply(204)

    service.answer = answer
    site.configure(f'[queues.IN]\n[rules.work]\nfrom = "IN"\ntask = {{ http = "{service.url}" }}\nretry.attempts = 1')
    site.post("IN", numbered(300))
    site.drain()
    assert b"body 299" in service.bodies[:60]
    assert times[60] - times[0] > 0.25 + 0.5 + 1 + 2
    assert delivered == list(range(300))
