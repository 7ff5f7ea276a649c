"""Each mistake gets one line, with its key and the way out."""

import tomllib
from contextlib import suppress
from datetime import date
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge import ConfigError
from bridge.config.reference import json_schema

A = "[queues.A]\n"
FROM = A + '[queues.B]\n[rules.r]\nfrom = "A"\n'
RULE = FROM + 'to = "B"\n'
FULL = Path(__file__).with_name("full.toml").read_text()

MISTAKES = {
    "[queue.A]": "queue: unknown key; did you mean 'queues'?",
    '[[rules]]\nfrom = "A"': "rules: expected a table, such as [rules.NAME]",
    '[rules]\nfrom = "A"': "rules.from: expected a table; each has a header with its name",
    "[queues.orders.in]": 'queues.orders.in: unknown key; a name with a dot needs quotes: [queues."orders.in"]',
    '[queues."A/staged"]': "queues: 'A/staged' cannot be a name",
    A + "url = stomp://app:hunter22@h": "(at line 2, column 7); text needs straight quotes",
    A + 'name =\u00a0"B"': "retype the no-break space there",
    A + "name = “B”": "retype the left double quotation mark there",
    A + r'name = "C:\Users"': "put the text in 'single quotes'",
    "a = " + "[" * 5000: "nested too deeply",
    "a = " + "9" * 5000: "has 5000 digits",
    A + 'url = "stmp://app:hunter22@h"': "queues.A.url: unknown scheme 'stmp'; did you mean 'stomp'?",
    A + 'url = "tcp://h:61616"': "for ActiveMQ, write stomp://",
    A + 'url = "failover:(tcp://a,tcp://b)"': "queues.A.url: for failover, join the hosts with commas",
    A + 'url = "app:hunter22@h"': "queues.A.url: not a URL",
    A + 'url = "amqp://app:$PASSWORD@h"': "queues.A.url: a variable needs braces",
    A + 'url = "amqp://app:${PASSWORD@h"': "queues.A.url: ${ has no closing }",
    A + 'name = "${NAME:-hunter22}"': "queues.A.name: expected ${NAME} or ${file:PATH}",
    A + 'url = "amqp://h"\npassword = "hunter22"': "queues.A.password: unknown key; it goes in the url",
    A + 'url = "amqps://h"\ntls = true': "queues.A.tls: expected a table with keys such as ca_file",
    A + 'url = "amqp://h"\narguments.x = 1.5': "queues.A.arguments.x: expected text, a whole number, true or false",
    '[connections.merlin]\nurl = "stomp://h"\n' + A + 'connection = "merln"': "did you mean 'merlin'?",
    '[store]\nurl = "mysql://app:hunter22@h"': "store.url: a store cannot be 'mysql'",
    '[store]\nurl = "sqlite://bridge.db"': "sqlite:///relative.db",
    '[store]\nlease = "500ms"': "store.lease: must be at least 1s",
    RULE + "attempts = 3": "rules.r.attempts: unknown key; write retry = {",
    RULE + 'filter = "a = 1"': "rules.r.filter: unknown key; write steps = [{ drop_unless",
    RULE + "retry.delay = 5": "rules.r.retry.delay: 5 is not a duration; write it with a unit",
    RULE + "retry.delay = false": "rules.r.retry.delay: False is not a duration",
    RULE + "retry.attempts = 0": 'rules.r.retry.attempts: expected a number of tries, 1 or more, or "unlimited"',
    RULE + 'retry = { delay = "1m", schedule = "0 6 * * *" }': "rules.r.retry: give either schedule or delay",
    RULE + "consumers = 0": "rules.r.consumers: must be at least 1",
    RULE + 'mode = "failvoer"': "rules.r.mode: 'failvoer' is not allowed; did you mean 'failover'?",
    RULE + 'schedule = "0 6 * *"': "rules.r.schedule: '0 6 * *' is not a cron schedule",
    RULE + 'timezone = "Amsterdam"': "did you mean 'Europe/Amsterdam'?",
    RULE + 'timezone = "CEST"': "rules.r.timezone: unknown time zone 'CEST'; write a place",
    RULE + "rate_limit = 100": "rules.r.rate_limit: 100 is not a rate",
    RULE + 'group_by = "body.a"': 'rules.r.group_by: has no effect without mode = "keyed"',
    RULE.replace(A, A + 'url = "amqp://h"\n') + 'mode = "keyed"': "rules.r.mode: A cannot show groups: add group_by",
    RULE + "steps = [{ remove = [] }]": "rules.r.steps[0].remove: cannot be empty",
    RULE + 'task = "dump"': "rules.r: give either to or task, not both",
    FROM + 'to = "b"': "rules.r.to: no queue is named 'b'; did you mean 'B'?",
    FROM + 'to = "x.y"': 'add a [queues."x.y"] table',
    FROM + 'to = ["A", "B"]': "make them a topic's subscriptions",
    FROM + 'to = "amqp://app:hunter22@h"': "rules.r.to: expected a queue's name, or { url",
    FROM + 'to = "{item}"': "rules.r.to: {item} needs a for_each",
    FROM + 'task = "https://app:hunter22@h"': 'rules.r.task: expected { python = "module:function" }',
    FROM + 'task.pyton = "a:b"': "did you mean 'python'?",
    RULE + 'for_each.file = "nowhere"': "nowhere: No such file or directory",
    FROM + 'task = { command = ["true"], env.A = "\\u0000" }': "rules.r.task.env: A: cannot hold a zero character",
    FROM + 'task = { http = "http://h", headers.A = "${B" }': "rules.r.task.headers: A: ${ has no closing }",
    FROM + 'task.http = "http://app:$PASSWORD@h"': "rules.r.task.http: a variable needs braces",
    RULE + "for_each = []": "rules.r.for_each: has 0 items",
    RULE + '[rules.s]\nfrom = "B"\nto = "A"': "rules: messages would go round for ever, in the cycle ",
    FROM + 'to = "T"\n[topics.T]\nsubscriptions.A = {}': "rules: messages would go round for ever",
    RULE + '[rules.s]\nfrom = { name = "A" }\ntask = "dump"': "rules.s.from: rules r and s would compete",
    RULE + '[rules.s]\nfrom.dead = "s"\ntask = "dump"': "rules.s.from: a rule cannot read its own dead letters",
    '[topics.T]\n[rules.r]\nfrom = "T"\ntask = "dump"': "rules.r.from: T is a topic; read one of its subscriptions",
    '[topics.T]\nsubscriptions.S.filter = "a == 1"': "topics.T.subscriptions.S.filter: unexpected '=' at column 4",
    '[alerts]\nto = "OPS"': "alerts.to: no queue or topic is named 'OPS'",
}


@pytest.mark.parametrize(("text", "line"), MISTAKES.items(), ids=[line[:60] for line in MISTAKES.values()])
def test_a_mistake(faults, text, line):
    (fault,) = faults(text)
    assert line in fault and "hunter22" not in fault


def test_check_lists_every_fault_at_once(site):
    typos = {"overdue_after": "overdue_afer", '"1m"': '"1 min"', "0 6 *": "0 66 *", 'to = "OPS"': 'to = "OP"'}
    text = FULL
    for right, wrong in typos.items():
        text = text.replace(right, wrong)
    site.configure(text)
    keys = [line.split(": ")[1] for line in site.cli("check", status=2).stderr.splitlines()]
    assert keys[:3] == ["queues.DBQUEUE.overdue_afer", "rules.process.retry.delay", "rules.enrich.retry.schedule"]
    assert {"alerts.to", "store.url", "connections.merlin.tls.ca_file", "server.tokens.crm.secret"} <= set(keys)


def test_a_missing_module_shows_beside_the_other_faults_of_its_rule(faults):
    found = faults(FROM + 'consumers = 0\ntask = { python = "nowhere:handle", timeout = 5 }', thorough=True)
    assert [line.partition(": ")[0] for line in found] == [
        "rules.r.consumers",
        "rules.r.task.timeout",
        "rules.r.task.python",
    ]


def test_a_file_with_a_zero_in_it_is_no_value(faults, tmp_path):
    (tmp_path / "token").write_text("abcd", "utf-16-le")
    (fault,) = faults(FROM + 'task = { command = ["true"], env.A = "${file:token}" }', thorough=True)
    assert fault.startswith("rules.r.task.env.A: ") and "zero character" in fault


def tables_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from tables_in(inner)


KEYS = sorted({key for table in tables_in(json_schema()) for key in table.get("properties", ())} | {"label", "key"})
WORDS = ["", " ", "\0", "AMQ", "OPS", "CLIENT_UPDATES", "merlin", "enrich", "{item}", "{", "${", "${X}", "${file:}"]
WORDS += ["${file:\0}", "amqp://", "kafka://h", "stomp://[", "sqlite:///x", "http://h/{", "1s", "0", "* * * * *", "/"]
WORDS += ["9" * 400 + "b", "../x", "é", "a:b", "keyed", "dump", "a = 1", "(" * 3000]
VALUES = st.recursive(
    st.sampled_from([*WORDS, 0, -1, 2**63 - 1, 1.5, float("inf"), float("nan"), True, date(2020, 1, 1)]) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=200)
@given(st.data())
def test_nothing_that_can_be_typed_gives_a_traceback(loaded, data):
    document = tomllib.loads(FULL)
    for _ in range(data.draw(st.integers(1, 4))):
        table = data.draw(st.sampled_from(list(tables_in(document))))
        key = data.draw(st.sampled_from(list(table) or KEYS) | st.sampled_from(KEYS + WORDS))
        table[key] = data.draw(st.none() | VALUES | VALUES)
        if table[key] is None:
            del table[key]
    with suppress(ConfigError):
        config = loaded(tomli_w.dumps(document))
        assert all(rule.key.startswith("rules.") for rule in config.rules.values())
