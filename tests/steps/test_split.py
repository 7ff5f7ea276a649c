"""A step that gives several messages."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import Message, Reject, Retry, Unavailable
from bridge.contracts import NOT_STARTED, Delivery, Destination, Done
from bridge.errors import Down
from bridge.steps import Stepped, split
from bridge.steps.base import Edit
from bridge.steps.split import children_of
from bridge.transports.kit.writer import Writer
from tests.engine.flows import plain_sql
from tests.steps.building import steps
from tests.support import hand_over

ITEMS = """
def items(message):
    return [message.replace(body=item) for item in message.json()]
"""
# SQLite's integer overflow is an outage, so the rule stands still in the middle of a parent.
STOP_AT = """
    CREATE TRIGGER stop BEFORE INSERT ON bridge_messages WHEN (SELECT max(id) FROM bridge_messages) > {rows}
    BEGIN SELECT abs(-9223372036854775807 - 1); END
"""


class Items(Edit):
    def apply(self, message):
        content = message.json()
        return [message.replace(body=json.dumps(item)) for item in content] if isinstance(content, list) else message


class Target(Destination):
    """Answers only when the test tells it to."""

    def open(self, report):
        self.report, self.in_flight, self.written = report, [], []

    def write(self, batch):
        self.in_flight += batch
        self.written += [delivery.message.json() for delivery in batch]

    def close(self):
        pass


class Line:
    def __init__(self, *built, singly=False):
        self.target, self.outcomes = Target(), []
        self.stepped = Stepped(built or [Items()], Writer(self.target), 1, True, children_singly=singly)
        self.stepped.open(lambda parents, outcome: self.outcomes.extend([outcome] * len(parents)), lambda: None)

    def write(self, content):
        self.stepped.write([parent := Delivery(Message(json.dumps(content)), identity="parent")])
        return parent

    def answer(self, *outcomes):
        for outcome in outcomes:
            self.target.report([self.target.in_flight.pop(0)], outcome)
            self.stepped.advance()


def test_the_parent_is_done_only_once_every_child_is():
    line = Line()
    parent = line.write([1, 2, 3])
    assert [child.message.parameters for child in line.target.in_flight] == [
        {"split_index": index, "split_count": 3} for index in range(3)
    ]
    line.answer(Done.DUPLICATE, Done.DELIVERED)
    assert line.outcomes == []
    line.answer(Done.DUPLICATE)
    assert line.outcomes == [Done.DELIVERED] and parent.message.json() == [1, 2, 3]


def test_no_children_drop_the_parent_and_known_children_make_it_a_duplicate():
    line = Line()
    line.write([])
    line.write([1])
    line.answer(Done.DUPLICATE)
    assert line.outcomes == [Done.DROPPED, Done.DUPLICATE]


def test_later_steps_work_on_each_child_and_children_keep_their_parents_place():
    line = Line(Items(), *steps({"drop_unless": "split_index IS NULL OR split_index <> 1"}), Items())
    for content in 0, [[1, 2], [3], [4, 5]], 6:
        line.write(content)
    assert line.target.written == [0, 1, 2, 4, 5, 6]
    assert len({delivery.key for delivery in line.target.in_flight}) == 6


def test_a_retry_repeats_only_the_children_that_failed_and_a_rejection_waits_for_them():
    line = Line()
    parent = line.write([1, 2, 3])
    line.answer(Reject("never"), Done.DELIVERED, Retry("later", after=7))
    line.stepped.write([parent])
    line.answer(Reject("never"), Done.DELIVERED)
    assert line.target.written == [1, 2, 3, 1, 3]
    assert [(type(error), str(error), error.after) for error in line.outcomes] == [
        (Retry, "the child with split_index 2: later", 7),
        (Reject, "the child with split_index 0: never", None),
    ]


def test_an_outage_reaches_the_worker_at_once_and_only_once():
    line = Line()
    parent = line.write([1, 2, 3])
    line.answer(outage := Unavailable("503"))
    assert line.outcomes == [outage]
    line.stepped.recall()
    line.answer(Done.DELIVERED, NOT_STARTED)
    line.stepped.write([parent])
    line.answer(Done.DELIVERED, Done.DELIVERED)
    assert (line.target.written, line.outcomes) == ([1, 2, 3, 1, 3], [outage, Done.DELIVERED])


def test_a_siblings_late_outage_does_not_halt_the_writer_for_ever():
    line = Line()
    parent = line.write([1, 2])
    line.answer(outage := Unavailable("503"))
    line.stepped.recall()
    line.answer(Unavailable("503 again"))
    line.stepped.write([parent])
    line.answer(Done.DELIVERED, Done.DELIVERED)
    assert line.outcomes == [outage, Done.DELIVERED]


def test_the_next_try_waits_for_children_that_an_outage_left_in_flight():
    line = Line()
    parent = line.write([1, 2, 3])
    line.answer(outage := Unavailable("503"))
    line.stepped.recall()
    line.stepped.write([parent])
    line.stepped.write([Delivery(Message("4"))])
    line.answer(Done.DELIVERED)
    assert line.target.written == [1, 2, 3]
    line.answer(Retry("later"))
    assert line.target.written == [1, 2, 3, 1, 3, 4]
    line.answer(Done.DELIVERED, Done.DELIVERED)
    assert line.outcomes == [outage, Done.DELIVERED]


def test_a_try_that_waits_for_such_children_can_be_recalled():
    line = Line()
    parent = line.write([1, 2])
    line.answer(outage := Unavailable("503"))
    line.stepped.recall()
    line.stepped.write([parent])
    line.stepped.recall()
    line.answer(Done.DELIVERED)
    assert (line.target.written, line.outcomes) == ([1, 2], [outage, NOT_STARTED])


def test_in_an_ordered_rule_no_child_overtakes_one_that_failed_and_a_pause_stops_them():
    line = Line(singly=True)
    parent = line.write([1, 2, 3])
    line.answer(Done.DELIVERED, Retry("later"))
    line.stepped.write([parent])
    line.stepped.recall()
    line.answer(Done.DELIVERED)
    assert (line.target.written, line.outcomes[1:]) == ([1, 2, 2], [NOT_STARTED])
    line.stepped.write([parent])
    line.answer(Done.DELIVERED)
    assert (line.target.written, line.outcomes[2:]) == ([1, 2, 2, 3], [Done.DELIVERED])


def test_too_many_children_are_refused_and_many_shrink_the_window(monkeypatch):
    monkeypatch.setattr("bridge.steps.stepped.MAX_CHILDREN", 1000)
    line = Line()
    line.write([0] * 1001)
    assert type(line.outcomes[0]) is Reject and "limit of 1,000" in str(line.outcomes[0]) and not line.target.written
    line.write([0] * 1000)
    assert line.stepped.limits.window == 4


def test_the_memory_of_secured_children_is_bounded(monkeypatch):
    monkeypatch.setattr(split, "MAX_REMEMBERED", 100)
    secured, parents = split.SecuredChildren(), [Delivery(Message()) for _ in range(50)]
    for parent in parents:
        secured.of(parent, 20).update(range(20))
    assert not secured.of(parents[0], 0) and secured.of(parents[-1], 0)


@given(st.lists(st.sampled_from([b"a", b"b", b"c"]), max_size=8), st.randoms())
def test_keys_differ_between_twins_and_parents_and_not_by_the_order_of_the_list(bodies, dice):
    def keys(parent, bodies):
        return {child.key: child.message.body for child in children_of(parent, [*map(Message, bodies)])}

    first = keys(b"parent", bodies)
    assert len(first) == len(bodies) and first == keys(b"parent", dice.sample(bodies, len(bodies)))
    assert first.keys().isdisjoint(keys(b"another", bodies))


@pytest.mark.parametrize("field", ["id", "reply_to", "content_type", "priority", "group_seq"])
def test_children_that_differ_in_one_field_keep_their_keys_in_another_order(field):
    def keys(numbers):
        messages = [Message(**{field: n if field in ("priority", "group_seq") else str(n)}) for n in numbers]
        return {child.key: getattr(child.message, field) for child in children_of(b"parent", messages)}

    assert keys([1, 2, 2, 3]) == keys([3, 2, 1, 2]) and len(keys([1, 2, 2, 3])) == 4


def test_the_keys_of_a_second_split_do_not_depend_on_the_order_of_the_first():
    def keys(content):
        line = Line(Items(), Items())
        line.stepped.write([Delivery(Message(json.dumps(content)), fingerprint=b"parent")])
        return {child.key: child.message.body for child in line.target.in_flight}

    assert keys([[1, 2], [3]]) == keys([[3], [1, 2]])


def configure(site, *settings):
    site.write("flow.py", ITEMS)
    rule = '[rules.lines]\nfrom = "IN"\nto = "OUT"\nsteps = [{ python = "flow:items" }]'
    site.configure(
        "\n".join(['[store]\nlease = "2s"\n[queues.IN]\n[queues.OUT]\nurl = "sqlite:///out.db"', rule, *settings])
    )


def test_try_shows_each_child(site):
    configure(site)
    site.write("sample.jsonl", '{"body": ["a", "b"]}')
    shown = site.json("try", "lines", "--jsonl", "sample.jsonl")
    assert [(row["message"]["body"], row["message"]["parameters"]["split_index"]) for row in shown] == [
        ("a", 0),
        ("b", 1),
    ]


@pytest.mark.parametrize(("mode", "children"), [("shared", 12_000), ("failover", 150)])
def test_each_child_arrives_exactly_once_through_a_kill_9(site, mode, children):
    configure(site, f'mode = "{mode}"')
    site.post("OUT", [Message("first")])
    lists = [[f"{parent} {child // 2}" for child in range(children)] for parent in range(2)]  # all of them twins
    site.post("IN", map(Message, lists))
    with plain_sql(f"sqlite:///{site.folder}/out.db") as sql:
        sql(STOP_AT.format(rows=children // 2))
        instance = site.start()
        site.until("lines", state="outage")
        instance.kill()
        [(arrived,)] = sql("SELECT count(*) - 1 FROM bridge_messages")
        sql("DROP TRIGGER stop")
    assert 0 < arrived < children
    site.drain()
    assert [message.text() for message in site.peek("OUT")] == ["first", *lists[0], *lists[1]]
    assert site.row("lines")["backlog"] == 0


def test_a_later_rule_that_goes_by_ids_keeps_each_child_once(site):
    configure(site, '[queues.LAST]\n[rules.on]\nfrom = "OUT"\nto = "LAST"\ndedupe = "id"')
    site.post("IN", [Message(["a", "a", "b"], id="order-1") for _ in range(2)])
    site.drain()
    assert [message.text() for message in site.peek("LAST")] == ["a", "a", "b"]


def test_a_fault_of_ours_after_a_slow_step_is_an_outage_and_no_silence(tmp_path, monkeypatch):
    (tmp_path / "flow.py").write_text(ITEMS)
    monkeypatch.setattr(Stepped, "_begin_split", lambda *_: 1 / 0)
    stepped = Stepped(steps({"python": "flow:items"}, folder=tmp_path), Writer(Target()), 1, True)
    [outcome] = hand_over(stepped, [Message(["a"])])
    assert type(outcome) is Down and "ZeroDivisionError" in str(outcome)
