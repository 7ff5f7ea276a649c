"""A cycle that branches ends early; loops and fan-outs that end by themselves keep working."""

from bridge import Message
from bridge.contracts import Delivery
from bridge.engine.cycles import Cycles
from bridge.message import Origin
from tests.engine.flows import numbered

BRANCHING = """
    [topics.T]
    subscriptions.A = { filter = "n >= 0" }
    subscriptions.B = { filter = "n >= 0" }
    [rules.a]
    from = "A"
    to = "T"
    [rules.b]
    from = "B"
    to = "T"
"""


def test_a_branching_cycle_ends_early_with_an_alert(site):
    site.configure(BRANCHING)
    site.post("T", numbered(1))
    site.drain(status=3)
    rows = [site.row(rule) for rule in "ab"]
    assert sum(row["delivered"] + row["dead"] for row in rows) < 8000
    assert [row["backlog"] for row in rows] == [0, 0]
    assert "a cycle that branches" in site.json("dead", "list", "--limit", 1)[0]["failure"]["error"]
    assert "dead" in [(site.row(queue, "alert") or {}).get("alert") for queue in "AB"]


def test_hops_count_through_staged_rows_and_another_database(site):
    site.configure("""
        queues = { A = {}, B = { url = "sqlite:///other.db" } }
        rules.there = { from = "A", to = "B", steps = [{ drop_unless = "n >= 0" }] }
        rules.back = { from = "B", to = "A", mode = "failover" }
    """)
    site.post("A", numbered(1, hops=56))
    site.drain(status=3)
    assert [dead["hops"] for dead in site.json("dead", "list")] == [64]
    assert [site.row(rule)["delivered"] for rule in ("there", "back")] == [4, 4]


def first_barred(copies_in_each_round):
    cycles = Cycles()
    for hops, copies in enumerate(copies_in_each_round, 2):
        message = Message(hops=hops, origin=Origin("Q", "reused"))
        for _ in range(copies):
            if cycles.multiplies(message):
                return hops
            cycles.count([Delivery(message)])
    return None


def test_only_copies_that_multiply_round_after_round_are_barred():
    assert first_barred([1] * 60) is None  # a loop that counts down
    assert first_barred([5000] * 10) is None  # the same for many messages whose producer reuses an id
    assert first_barred([1, 2000]) is None  # a wide fan-out that joins again
    assert first_barred([1, 2, 4, 8, 16, 32]) is None  # a tree that ends by itself
    assert first_barred([2**n for n in range(20)]) == 8
    assert first_barred([10**n for n in range(20)]) == 5
    assert first_barred([round(1.2**n) for n in range(60)]) == 24
