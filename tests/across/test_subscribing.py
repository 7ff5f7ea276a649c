"""A source that gets only what is sent after its first connection makes that connection, whatever its rule can do."""

from bridge import Message


def test_a_rule_that_starts_paused_or_in_an_outage_misses_nothing(site, kafka, activemq, rabbitmq, name):
    kafka.create_topic(name, 1)
    exchange = f'url = "{rabbitmq.url}"\nexchange = "{name}"\nexchange_type = "fanout"'
    topic = f'url = "{activemq.url}"\ntopic = "{name}"'
    records = f'url = "{kafka.url}"\nname = "{name}"'
    ends = {
        "kafka": (records, f'start = "latest"\nconsumer_group = "{name}RULE"'),
        "activemq": (topic, 'subscription = "RULE"'),
        "rabbitmq": (exchange, f'name = "{name}RULE"'),
    }
    text = '[daemon]\ndrain_patience = "1s"\n'
    outs = {}
    for broker, (place, reading) in ends.items():
        text += f"[queues.{broker}]\n{place}\n"
        for rule, folder in ((f"paused_{broker}", "."), (f"down_{broker}", "missing")):
            text += f"[queues.{rule}_in]\n{place}\n{reading.replace('RULE', rule)}\n"
            text += f'[queues.{rule}_out]\nurl = "sqlite:///{folder}/out.db"\n'
            text += f'[rules.{rule}]\nfrom = "{rule}_in"\nto = "{rule}_out"\n'
            outs[rule] = [broker.encode()]
    site.configure(text)
    site.cli("pause", "paused_*")
    site.drain(status=1)
    for broker in ends:
        site.post(broker, [Message(broker.encode())])
    site.cli("resume", "paused_*")
    (site.folder / "missing").mkdir()
    site.configure(text.replace('"1s"', '"60s"'))
    site.drain()
    assert {rule: [message.body for message in site.peek(f"{rule}_out")] for rule in outs} == outs
