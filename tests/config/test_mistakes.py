"""Keys and URLs that are well formed and can only be a mistake."""

import pytest

RULE = '[queues.IN]\n[queues.OUT]\n[rules.r]\nfrom = "IN"\n'
COPY = RULE + 'to = "OUT"\n'


def to(url, keys='name = "Q"'):
    return f'{RULE}to = {{ url = "{url}", {keys} }}'


def step(text):
    return f"{COPY}steps = [{{ {text} }}]"


MISTAKES = [
    (to("amqp://h", 'name = "{reply_to}"'), "rules.r.to.name: {reply_to} is not filled in"),
    (to("stomp://h", 'topic = "news.{body.kind}"'), "rules.r.to.topic: {body.kind} is not filled in"),
    (to("amqp://h", 'exchange = "{{ tenant }}"'), "rules.r.to.exchange: { tenant } is not filled in"),
    (RULE + 'to = { name = "{item}" }', "{item} needs for_each"),
    (to("amqp://h", 'name = "orders.$STAGE"'), "rules.r.to.name: a variable needs braces"),
    (to("amqp://h", 'name = "orders "'), "rules.r.to.name: 'orders ' has white space"),
    (to("amqp://$HOST/"), "rules.r.to.url: a variable needs braces"),
    (to("amqp://h/{body.tenant}"), "rules.r.to.url: {body.tenant} is not filled in"),
    (to("amqp://h/vhost/orders"), "only the virtual host"),
    (to("amqp://h/prod #main"), "has a #"),
    (to("stomp://h:61613/queue/orders"), "a STOMP URL has no path"),
    (to("stomp://u:${UNSET}@h:61613?ssl=true"), "takes no ?options"),
    (to("stomp://a:1 b:2"), "white space"),
    (to("stomp://"), "has no host"),
    (to("postgresql://h/db?sslmod=require"), "no connection option 'sslmod'; did you mean 'sslmode'?"),
    (to("postgresql://h/db/outbox"), "only the database's name"),
    (to("sqlite://app.db"), "write sqlite:///relative.db"),
    ('[store]\nurl = "sqlite:///bridge.db?timeout=5"', "store.url: a SQLite URL takes no ?options"),
    ('[store]\nurl = "${WHOLE}"', "store.url: PostgreSQL has no connection option 'currentSchema'"),
    (step('lookup = "sqlite:///{body.db}.db", query = "SELECT 1"'), "{body.db} is not filled in"),
    ('[server]\ntokens.a = { secret = "$TOKEN", role = "viewer" }', "tokens.a.secret: a variable needs braces"),
    (to("amqps://h", 'name = "Q", tls = { key_file = "k.pem" }'), "no effect without cert_file"),
    (RULE + 'to = "T"\n[topics.T]', "has no subscription"),
    (step("drop_unless = \"region = '${REGION}'\""), "${REGION} is not filled in"),
    (step("map = \"{region: '${REGION}'}\""), "${REGION} is not filled in"),
    ("[topics.T]\nsubscriptions.S = { filter = \"a = 'x' AND a = 'y'\" }", "S.filter: no message can match"),
    (step('drop_unless = "region = $REGION"'), "$REGION is not filled in"),
    ('[topics.T]\nsubscriptions."${HOME}" = {}', "not filled in inside a subscription's name"),
    (step('remove = ["body.password"]'), "only map changes the body"),
    (step('remove = ["x-*"]'), "is no pattern"),
    (step('set = { "parameters.a" = 1 }'), "without parameters. in front"),
    (step('set = { ids = ["{body.id}"] }'), "not filled in inside a list"),
]
HARMLESS = [
    (to("kafka://h", 'name = "Q", expire_after = "1h"'), "expire_after has no effect on Q"),
    (to("kafka://h") + '\ndedupe = "id"', "rules.r.dedupe: has no effect"),
    (COPY + 'timezone = "Europe/Paris"', "rules.r.timezone: has no effect"),
    (COPY + 'schedule = "0 6 * * *"\nretry = { timezone = "Europe/Paris" }', "retry.timezone: has no effect"),
    (COPY + 'retry = { schedule = "0 6 * * *", jitter = 0.5 }', "retry.jitter: has no effect"),
    (COPY + 'mode = "keyed"\ngroup_by = "\'customer\'"', "is the same for every message"),
]


@pytest.mark.parametrize(("text", "fault"), HARMLESS, ids=[fault for _, fault in HARMLESS])
def test_a_key_without_effect_fails_check_and_stops_no_rule(faults, loaded, text, fault):
    assert fault in "\n".join(faults(text, thorough=True))
    assert loaded(text).rules


@pytest.mark.parametrize(("text", "fault"), MISTAKES, ids=[fault for _, fault in MISTAKES])
def test_a_mistake_is_refused(faults, monkeypatch, text, fault):
    monkeypatch.setenv("WHOLE", "postgresql://u:hunter22@h/db?currentSchema=app")
    found = "\n".join(faults(text))
    assert fault in found and "hunter22" not in found


@pytest.mark.parametrize(
    "text",
    [
        to("amqp://u:pa$SS{x}#@a, b//", 'name = "${BRACES}"'),
        to("amqp://h/my vhost", 'name = "{A1B2C3D4-0000-0000-0000-000000000000}"'),
        to("kafka://h", 'name = "Q", consumer_group = "$Default"'),
        to("stomp://h:${PORT}/", 'name = "AQ$_ORDERS$DLQ"'),
        to("postgresql://h/db?sslmode=require&${MORE}"),
        RULE + 'for_each = ["a"]\nto = { url = "sqlite:///{item}.db", name = "{item}" }',
        '[defaults]\ntimezone = "Europe/Paris"\ndedupe = "id"\n' + to("kafka://h"),
        step('drop_unless = "FALSE"'),
        step('set = { form = ["{name}"] }'),
    ],
)
def test_what_only_looks_like_one_passes(loaded, monkeypatch, text):
    monkeypatch.setenv("BRACES", "{reply_to}")
    assert loaded(text).rules


def test_check_refuses_a_template_as_a_name(site):
    site.configure(RULE + 'to = { name = "{reply_to}" }')
    assert "rules.r.to.name: {reply_to} is not filled in" in site.cli("check", status=2).stderr
