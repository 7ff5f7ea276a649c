"""Order holds for rows that wait for their time, and when a rule's mode, group_by or clocks change."""

import itertools
import time

from bridge import Message
from tests.engine.flows import numbered, plain_sql, seen, task_rule, write_task
from tests.support import eventually

OUTBOX = 'url = "sqlite:///app.db"'
MODES = {
    "shared": "",
    "failover": 'mode = "failover"',
    "keyed": 'mode = "keyed"',
    "by_customer": 'mode = "keyed"\ngroup_by = "parameters.customer"',
    "by_other_name": 'mode = "keyed"\ngroup_by = "parameters.account"',
}


def orders(rule, numbers):
    """All are of one customer, whose name differs in each of the three ways to group them."""
    return [Message(str(n), {"n": n, "rule": rule, "customer": "c", "account": "a"}, group="g") for n in numbers]


def test_a_reload_from_group_by_to_failover_keeps_the_order_of_staged_rows(site):
    write_task(site, "if not Path('up').exists(): raise Unavailable('away')", "open('done', 'a').write(f'{n}\\n')")
    task_rule(site, MODES["by_customer"], "max_staged = 10")
    site.post("IN", orders("work", range(20)))
    daemon = site.start()
    site.until("work", state="outage")
    task_rule(site, MODES["failover"])
    daemon.reload()
    (site.folder / "up").touch()
    site.until("work", delivered=20)
    assert site.lines("done") == [str(n) for n in range(20)]


def test_every_change_of_mode_keeps_the_rows_behind_a_retry_in_order(postgres_site, service):
    """Each rule stops with a retry, three messages behind it, and three more that it has not staged."""
    site, up, delivered = postgres_site, [], {}

    def answer(request):
        n = int(request.body)
        if n or up:
            delivered.setdefault(request.path[1:], []).append(n)
        request.reply(204 if n or up else 500)

    service.answer = answer
    ordered = [mode for mode in MODES if mode != "shared"]
    changes = {f"{old}_to_{new}": (old, new) for old, new in itertools.product(MODES, ordered) if old != new}
    changes |= {f"outbox_{old}_to_{new}": (old, new) for old, new in [("shared", "failover"), ("failover", "keyed")]}

    def configure(which):
        rules = [
            f'[queues.{rule}]\n{OUTBOX * ("outbox" in rule)}\n[rules.{rule}]\nfrom = "{rule}"\nretry.delay = "1h"\n'
            f'task = {{ http = "{service.url}/{rule}" }}\n{MODES[modes[which]]}'
            for rule, modes in changes.items()
        ]
        site.configure("\n".join(rules))

    def post(numbers_for):
        with site.api() as bridge:
            for rule, (old, _) in changes.items():
                bridge.post_many(rule, orders(rule, numbers_for(old)))

    configure(0)
    post(lambda old: [0] if old == "shared" else range(4))
    site.drain(status=3)
    post(lambda old: range(1, 7) if old == "shared" else range(4, 7))
    configure(1)
    site.drain(status=3)
    assert delivered == {}
    assert [retry["failure"]["attempts"] for retry in site.json("retries", "list")] == [1] * len(changes)
    up.append(True)
    site.cli("retries", "now", "--all")
    site.drain()
    assert delivered == {rule: list(range(7)) for rule in changes}


def test_only_its_own_group_waits_for_rows_that_another_config_staged(site):
    write_task(site, "if n == 0: raise ValueError('no')")
    task_rule(site, MODES["by_customer"], 'retry.delay = "1h"')
    site.post("IN", [Message(b"", {"n": n, "customer": "c"}, group="AB"[n % 2]) for n in range(4)])
    site.drain(status=3)
    site.post("IN", [Message(b"", {"n": n}, group="AB"[n % 2]) for n in range(4, 8)])
    task_rule(site, MODES["keyed"], 'retry.delay = "1h"')
    site.drain(status=3)
    assert seen(site) == [0, 1, 3, 5, 7]


def test_staged_rows_go_first_when_a_rule_no_longer_stages(site):
    write_task(site, "if not Path('up').exists(): raise Unavailable('away')", "open('done', 'a').write(f'{n}\\n')")
    task_rule(site, "max_staged = 10", queue=f'{OUTBOX}\noverdue_after = "1h"')
    site.post("IN", numbered(20))
    daemon = site.start()
    site.until("work", in_store=10)
    daemon.stop()
    task_rule(site, queue=OUTBOX)
    (site.folder / "up").touch()
    site.drain()
    assert site.lines("done") == [str(n) for n in range(20)]


def test_a_row_with_a_due_time_holds_up_those_behind_it_wherever_it_is(postgres_site):
    site = postgres_site
    write_task(site, "open(message.parameters['rule'], 'a').write(f'{n}\\n')")
    rules = {"by_customer": "", "failover": OUTBOX, "keyed": OUTBOX}
    site.configure(
        "\n".join(
            f'[queues.{rule}]\n{queue}\n[rules.{rule}]\nfrom = "{rule}"\ntask = {{ python = "tasks:handle" }}\n'
            + MODES[rule]
            for rule, queue in rules.items()
        )
    )
    for rule in rules:
        site.post(rule, [*orders(rule, range(3)), Message(b"", {"n": 9, "rule": rule, "customer": "x"}, group="x")])
    for url in (site.store_url, f"sqlite:///{site.folder}/app.db"):
        with plain_sql(url) as sql:
            sql(
                "UPDATE bridge_messages SET due_at = created_at + 3600000 WHERE parameters LIKE :first", first='%"n":0%'
            )
    site.start()
    assert site.until("failover", state="stalled", in_store=4)["reason"].startswith("in order behind a message")
    for rule in ("by_customer", "keyed"):
        site.until(rule, delivered=1, state="idle")
    with plain_sql(site.store_url) as sql:
        sql("UPDATE bridge_messages SET due_at = :now WHERE due_at IS NOT NULL", now=int(time.time() * 1000))
    eventually(lambda: all(len(site.lines(rule)) == 4 for rule in rules))
    order = {rule: [int(line) for line in site.lines(rule)] for rule in rules}
    assert order == {"by_customer": [9, 0, 1, 2], "keyed": [9, 0, 1, 2], "failover": [0, 1, 2, 9]}


def test_group_keys_that_are_not_text_stop_no_keyed_rule(site):
    write_task(site)
    task_rule(site, MODES["keyed"])
    site.post("IN", numbered(400))
    with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
        sql("UPDATE bridge_messages SET group_key = CAST(x'ff' AS TEXT) || id")
        sql("UPDATE bridge_messages SET group_key = CAST(group_key AS BLOB) WHERE id > 200")
    site.drain()
    assert sorted(seen(site)) == list(range(400))


def test_an_intake_leaves_an_expired_row_to_become_a_dead_letter(site):
    write_task(site)
    task_rule(site, MODES["by_customer"], queue='expire_after = "1h"')
    site.post("IN", orders("work", range(2)))
    with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
        sql("UPDATE bridge_messages SET created_at = created_at - 7200000 WHERE id = 1")
    site.drain(status=3)
    assert (seen(site), site.row("work")["dead"]) == ([1], 1)
