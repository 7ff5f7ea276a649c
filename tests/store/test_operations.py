"""The operations of the store, called directly. Every test expects the same of SQLite and of PostgreSQL."""

import json
from contextlib import closing

import pytest

from bridge import Message
from bridge.common.secrets import Url
from bridge.errors import Reject
from bridge.store import (
    alerts,
    browse,
    copies,
    counts,
    enqueue,
    moves,
    ordered,
    overview,
    positions,
    progress,
    rows,
    sweeps,
    watch,
)
from bridge.store.browse import Selection
from bridge.store.claims import ID, ClaimRequest, Claims
from bridge.store.database import Database
from bridge.store.failures import FailedAttempt, read_history
from bridge.store.lease import Lease
from bridge.store.ordered import RuleQueues
from bridge.store.positions import Position
from tests.store.tools import tables

PLENTY = 2**31 - 1
ORDERED = RuleQueues("Q", "Q staged", "tag:")
READER = positions.Reader("cluster", "group", "topic", "topic-id")


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def shared(request, tmp_path_factory):
    """One database for all tests, since making the tables takes longer than any of them."""
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path_factory.mktemp('store')}/bridge.db"
    else:
        url = request.getfixturevalue("postgres").database()
    with closing(Database(Url(url))) as database:
        database.prepare()
        yield database, tables(url) - {"bridge_version", "bridge_store"}


@pytest.fixture
def store(shared):
    """Empty, but for the leases "one" and "two"."""
    database, names = shared
    for name in sorted(names):
        run(database, f"DELETE FROM {name}")
    for token in "one", "two":
        add_lease(database, token)
    return database


def run(database, statement):
    with database.write() as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


def add_lease(database, token, *, until=2**60, seen_at=2**60, ended="NULL"):
    columns = "id, name, session, pid, seen_at, lease_until, ended"
    values = f"'{token}', '{token}', 'test/{token}', 1, {seen_at}, {until}, {ended}"
    run(database, f"INSERT INTO bridge_instances ({columns}) VALUES ({values})")


def add(database, *names, queue="Q", tag=None):
    """Each name is a message's id and its body. Its first letter is its group."""
    messages = [Message(name.encode(), id=name, group=name[0]) for name in names]
    with database.transaction() as connection:
        enqueue.add(connection, [rows.encode(queue, m, tag and tag + m.group) for m in messages])


def request(token="one", count=100, *, queue="Q", size=PLENTY, max_age=PLENTY * 1000, max_crashes=PLENTY):
    return ClaimRequest(queue, token, count, size, max_age, max_crashes)


def claim(database, *arguments, dead=False, **options):
    asked = request(*arguments, **options)
    return Claims(database, asked.queue_name, asked.token, dead).claim_oldest(asked)


def finish(database, claimed, token="one", queue="Q"):
    Claims(database, queue, token).finish(ids(claimed))


def release(database, claimed, token="one", queue="Q"):
    Claims(database, queue, token).release(ids(claimed))


def release_others(database, kept):
    """Returns whether there were any, and how many were released."""
    claims = Claims(database, "Q", "one")
    return claims.has_others(ids(kept)), claims.release_others(ids(kept))


def fail(database, claimed, wait=None, error="no 1234", token="one"):
    failed = [(row, FailedAttempt("rule", error, wait).columns(b"k" * 16)) for row in ids(claimed)]
    return Claims(database, "Q", token).fail(failed)


def nearest(database, start, *, backward):
    return Claims(database, "Q", "one").nearest(start, backward=backward)


def has_work(database, soon=0.0):
    return Claims(database, "Q", "one").has_work(soon, ordered=False)


def first_times(database, keys, keep=60, contents=None):
    with database.transaction() as connection:
        return enqueue.first_times(connection, keys, keep, contents)


def ids(claimed):
    return [row[ID] for row in claimed]


def names(found):
    return [rows.decode(row)[0].id for row in found]


def find(database, state, **conditions):
    return names(browse.find(database, Selection(state, **conditions)))


def totals(database, queue="Q"):
    counted = counts.of_queue(database, queue)
    return counted.backlog, counted.retrying, counted.dead


# Enqueueing and receipts


def test_a_message_comes_back_as_it_went_in(store):
    sent = [
        Message(b"\0\xff", {"n": 1, "é": [b"bytes"]}, id="one", correlation_id="c", group="g", type="t"),
        Message(None, id="nul \0 inside", group="g" * 5000),
    ]
    with store.transaction() as connection:
        enqueue.add(connection, [rows.encode("Q", message) for message in sent])
    assert [rows.decode(row) for row in claim(store)] == [(message, None) for message in sent]


def test_many_rows_keep_their_order(store):
    add(store, *(sent := [f"m{n}" for n in range(600)]))
    assert names(claim(store, count=1000)) == sent


def test_a_refused_row_rolls_back_its_batch_and_the_receipts(store):
    with pytest.raises(Reject, match="the database refused it"), store.transaction() as connection:
        enqueue.first_times(connection, [b"a" * 16], 60)
        enqueue.add(connection, [rows.encode("Q", Message()), rows.encode(None, Message())])
    assert totals(store) == (0, 0, 0) and first_times(store, [b"a" * 16]) == [True]


def test_a_key_is_new_once_and_none_always(store):
    a, b, c = (bytes([n]) * 16 for n in (0, 1, 255))
    assert first_times(store, [b, a, None, b]) == [True, True, True, False]
    assert first_times(store, [c, a, None, b]) == [True, False, True, False]


def test_a_receipt_keeps_its_first_content(store):
    key = b"k" * 16
    assert [first_times(store, [key], contents={key: content * 16}) for content in (b"1", b"2")] == [[True], [False]]
    with store.connect() as connection:
        assert enqueue.contents_of(connection, [key, b"x" * 16]) == {key: b"1" * 16}


def test_the_records_of_a_block_share_a_row_and_are_still_told_apart(store):
    def keys(*offsets):
        return [enqueue.block_key(f"log {n // enqueue.BLOCK}") + (n % enqueue.BLOCK).to_bytes(2) for n in offsets]

    assert first_times(store, keys(4095, 7, 4096)) == [True] * 3
    assert first_times(store, keys(8, 7, 4096, 4097, 8)) == [True, False, False, True, False]
    assert run(store, "SELECT count(*) FROM bridge_receipts") == [(2,)]


def test_an_ended_receipt_is_new_again(store):
    keys = [n.to_bytes(16) for n in range(copies.AT_ONCE + 2)]
    first_times(store, keys)
    copies.end_receipts(store, keys[1:])
    assert first_times(store, keys) == [False] + [True] * (len(keys) - 1)


# Claims


def test_a_claim_takes_the_oldest_free_rows_of_its_queue(store):
    add(store, "x", queue="other")
    add(store, "a", "b", "c")
    assert [names(claim(store, token, 2)) for token in ("one", "two", "one")] == [["a", "b"], ["c"], []]


def test_a_claim_ends_with_the_row_that_passes_the_size(store):
    add(store, "a" * 100, "b" * 100, "c" * 100)
    assert [len(claim(store, size=size)) for size in (150, 1)] == [2, 1]


def test_a_claim_leaves_expired_rows_and_suspects(store):
    add(store, "old", "suspect", "plain")
    run(store, "UPDATE bridge_messages SET created_at = 1 WHERE message_id = 'old'")
    run(store, "UPDATE bridge_messages SET crashes = 1 WHERE message_id = 'suspect'")
    assert names(claim(store, max_age=60_000, max_crashes=0)) == ["plain"]


def test_nothing_is_claimed_without_a_lease(store):
    add(store, "a")
    add_lease(store, "over", ended="'lost'")
    assert claim(store, "over") == claim(store, "unknown") == []


def test_only_its_owner_settles_a_claim(store):
    add(store, "a", "b")
    a, b = claim(store)
    for token, queue in ("two", "Q"), ("one", "other"):
        finish(store, [a], token, queue)
        release(store, [b], token, queue)
    assert fail(store, [a], token="two") == [False]
    assert totals(store) == (2, 0, 0) and claim(store, "two") == []
    finish(store, [a])
    release(store, [b])
    assert names(claim(store, "two")) == find(store, "any") == ["b"]


def test_claims_that_an_instance_does_not_know_of_are_released(store):
    add(store, "a", "b", "c")
    known, _ = claim(store, count=2)
    claim(store, "two")
    assert [release_others(store, [known]) for _ in range(2)] == [(True, 1), (False, 0)]
    assert names(claim(store)) == ["b"]


def test_the_nearest_free_row_is_found_on_either_side(store):
    add(store, "a", "b", "c")
    a, b, c = claimed = claim(store)
    release(store, [a, c])
    assert [nearest(store, b[ID], backward=backward) for backward in (True, False)] == [a[ID], c[ID]]
    assert nearest(store, ids(claimed)[-1] + 1, backward=False) is None


# Ordered claims


def test_a_group_gives_its_next_row_only_when_the_one_before_is_settled(store):
    def heads(token):
        return ordered.claim_groups(store, request(token), ORDERED, "", 100).rows

    add(store, "a1", "a2", "b1", "b2", "c1", "c2")
    a1, b1, c1 = first = heads("one")
    assert names(first) == ["a1", "b1", "c1"] and heads("two") == []
    finish(store, [a1])
    fail(store, [b1], wait=3600)
    fail(store, [c1])
    assert names(heads("two")) == ["a2", "c2"]


def test_a_claim_of_groups_says_where_to_go_on(store):
    add(store, "a1", "b1", "c1")
    first = ordered.claim_groups(store, request(), ORDERED, "", 2)
    second = ordered.claim_groups(store, request(), ORDERED, first.following, 2)
    assert (names(first.rows), names(second.rows), second.following) == (["a1", "b1"], ["c1"], None)


def test_staged_rows_go_first_and_are_regrouped_after_a_change_of_config(store):
    add(store, "a1", queue="Q staged", tag="old:")
    add(store, "a2", "b1")
    assert ordered.claim_groups(store, request(), ORDERED, "", 100) == ([], None, True)
    assert [ordered.regroup(store, ORDERED, lambda row: "tag:a") for _ in range(2)] == [True, False]
    assert names(ordered.claim_groups(store, request(), ORDERED, "", 100).rows) == ["b1"]
    assert ordered.claim_run(store, request(), ORDERED) == []
    assert names(ordered.claim_groups(store, request(queue="Q staged"), ORDERED, "", 100).rows) == ["a1"]


def test_a_queue_of_one_group_has_one_reader_and_stops_at_a_retry(store):
    add(store, "a", "b", "c")
    a, b = ordered.claim_run(store, request(count=2), ORDERED)
    assert ordered.claim_run(store, request("two"), ORDERED) == []
    release(store, [a])
    fail(store, [b], wait=3600)
    assert names(ordered.claim_run(store, request("two"), ORDERED)) == ["a"]


def test_rows_move_to_the_staged_ones_with_the_retries_in_their_place(store):
    add(store, "a", "b", "c")
    a, b = claim(store, count=2)
    fail(store, [b], wait=3600)
    assert ordered.claim_to_stage(store, request("two")) == []
    release(store, [a])
    assert names(ordered.claim_to_stage(store, request("two"))) == ["a", "b", "c"]


# Failures


def test_a_retry_waits_for_its_time_and_keeps_its_history(store):
    add(store, "a")
    assert fail(store, claim(store), wait=3600) == [True]
    watch.promote(store, "Q")
    assert claim(store) == [] and totals(store) == (0, 1, 0)
    assert (has_work(store), has_work(store, soon=7200)) == (False, True)
    run(store, "UPDATE bridge_messages SET due_at = 1")
    watch.promote(store, "Q")
    [row] = claim(store)
    assert (row.attempts, row.error, row.fingerprint) == (1, "no 1234", b"k" * 16)
    assert [each["error"] for each in read_history(row.history)] == ["no 1234"]


def test_a_dead_letter_is_claimed_only_as_one(store):
    with store.transaction() as connection:
        enqueue.add_failed(connection, [(rows.encode("Q", Message(id="a")), FailedAttempt("rule", "no").columns())])
    add(store, "b")
    assert (names(claim(store, dead=True)), names(claim(store))) == (["a"], ["b"])


# Leases


def test_a_lapsed_lease_is_ended_and_its_rows_become_suspects(store):
    add(store, "a", "b")
    add_lease(store, "late", until=1)
    claim(store, "late", 1)
    claim(store, "two")
    assert progress.hold(store, "late", "rule") and not progress.hold(store, "two", "rule")
    lease = Lease(store, "successor")
    lease.start()
    try:
        [row] = claim(store, lease.current())
        assert (names([row]), row.crashes) == (["a"], 1) and progress.hold(store, lease.current(), "rule")
    finally:
        lease.stop()
    [row] = claim(store)
    assert row.crashes == 1  # a stop in good order blames no row
    assert {row.name: row.ended for row in overview.instances_seen(store) if row.ended} == {
        "late": "lost",
        "successor": "stopped",
    }


# Counts


def test_rows_are_counted_by_queue_and_state(store):
    add(store, "a", "b", "c", "d")
    add(store, "x", queue="other")
    a, b, _ = claim(store, count=3)
    fail(store, [a], wait=3600)
    fail(store, [b])
    found = counts.of_all(store)
    assert list(found) == ["Q", "other"] and totals(store) == (2, 1, 1)
    assert 0 <= found["Q"].oldest < 600 and found["other"].oldest_dead is None
    assert [counts.live_up_to(store, "Q", most) for most in (2, 9)] == [2, 3]


def test_a_large_queue_is_given_as_the_census_found_it(store, monkeypatch):
    monkeypatch.setattr(counts, "EXACT_UP_TO", 2)
    add(store, "a", "b", "c")
    counts.take_census(store)
    add(store, "d")
    assert totals(store) == (3, 0, 0) and counts.of_queue(store, "Q").counted_at
    assert moves.move_piece(store, "Q", "new") == 4
    assert (totals(store), totals(store, "new")) == ((0, 0, 0), (4, 0, 0))


def test_counters_add_up_and_a_state_is_replaced(store):
    for state in "idle", "running":
        progress.publish(store, "one", {"rule": progress.WorkerState(state, 1)}, {("rule", "delivered"): 2}, [])
    assert overview.totals(store) == {"rule": {"delivered": 4}}
    assert [row.state for row in overview.worker_states(store, ["one"])] == ["running"]
    assert sum(row.delivered for row in overview.recent_samples(store, 10)) == 4


def test_an_alert_is_raised_once_and_cleared_once(store):
    dead = [alerts.Condition("dead", "Q", "1 dead letter", 1)]
    told = [alerts.reconcile(store, conditions, ["Q"], 60, "alerts") for conditions in (dead, dead, [], [])]
    assert [[status for status, _ in each] for each in told] == [["raised"], [], ["cleared"], []]
    assert [json.loads(row.body)["status"] for row in claim(store, queue="alerts")] == ["raised", "cleared"]


# Sweeps


@pytest.mark.parametrize("discard", [False, True])
def test_old_rows_expire_unless_they_are_claimed(store, discard):
    add(store, "claimed", "old", "young")
    claim(store, count=1)
    run(store, "UPDATE bridge_messages SET created_at = 1 WHERE message_id <> 'young'")
    assert sweeps.expire(store, "Q", 3600, "rule", "expired", discard=discard) == 1
    assert (find(store, "live"), find(store, "dead")) == (["claimed", "young"], [] if discard else ["old"])
    assert overview.totals(store) == {"rule": {"dropped" if discard else "dead": 1}}


def test_only_expired_receipts_are_pruned(store):
    old, young = b"o" * 16, b"y" * 16
    first_times(store, [old], keep=-1)
    first_times(store, [young])
    sweeps.prune_receipts(store)
    sweeps.vacuum(store)
    assert first_times(store, [old, young]) == [True, False]


def test_only_old_ended_leases_are_pruned(store):
    add_lease(store, "old", seen_at=1, ended="'stopped'")
    add_lease(store, "recent", ended="'stopped'")
    add_lease(store, "late", seen_at=1, until=1)
    sweeps.prune_leases(store, 3600)  # it might be another config's store, with a longer `keep_reports`
    assert len(overview.instances_seen(store)) == 5
    sweeps.prune_records(store, 3600, [])
    assert {row.id for row in overview.instances_seen(store)} == {"one", "two", "recent", "late"}


# Positions


def test_the_first_start_of_a_partition_counts(store):
    positions.begin(store, READER, "rule", {0: Position(5)})
    saved = positions.begin(store, READER, "rule", {0: Position(9), 1: Position(2)})
    assert {partition: at.offset for partition, at in saved.positions.items()} == {0: 5, 1: 2}
    assert positions.load(store, READER) == saved
    assert positions.load(store, READER._replace(topic_id="made again")).positions == {}
    assert positions.past(store, READER._replace(topic_id="made again"), "rule").in_cluster


def test_a_position_goes_back_only_with_a_reset(store):
    steps = Position(5), Position(3), Position(2**40), Position(1, reset_at=1)
    offsets = [positions.advance(store, READER, "rule", {0: step}).positions[0].offset for step in steps]
    assert offsets == [5, 5, 2**40, 1]


def test_skipped_records_raise_an_alert_until_it_is_dismissed(store):
    for _ in range(2):
        positions.advance(store, READER, "rule", {0: Position(9, skipped=4)})
    with store.transaction() as connection:
        assert [alerts.dismiss(connection, "rule") for _ in range(2)] == [4, None]


# Browsing


@pytest.fixture
def failed(store):
    add(store, "dead1", "dead2", "retry", "waiting")
    first, second, third = claim(store, count=3)
    fail(store, [first], error="No order 1234")
    fail(store, [second], error="No order 5678")
    fail(store, [third], wait=3600, error="100% busy")
    return ids([first, second, third])


def test_rows_are_found_by_state_id_and_error(store, failed):
    assert find(store, "any") == ["dead1", "dead2", "retry", "waiting"]
    assert find(store, "backlog") == ["waiting"] and find(store, "dead", queues=["other"]) == []
    assert find(store, "dead", ids=["dead2", f"row-{failed[0]}", "retry"]) == ["dead1", "dead2"]
    assert find(store, "dead", error="no ORDER 5") == ["dead2"] and find(store, "any", error="%") == ["retry"]
    assert browse.summary(store, Selection("dead")) == [("Q", "rule", "No order #", 2)]
    assert browse.count(store, Selection("dead", cause="No order #", rule="rule")) == 2


def test_pages_go_on_where_the_last_ended(store, failed):
    first, after = browse.page(store, Selection("dead"), 1)
    assert (first, browse.page(store, Selection("dead", after=after), 1)) == (failed[:1], (failed[1:2], None))


def test_a_body_is_cut_short_and_measured_in_bytes(store):
    run(store, "INSERT INTO bridge_messages (queue, body) VALUES ('Q', 'abcé')")  # SQLite keeps this as text
    [row] = browse.find(store, Selection("any"), body_bytes=2)
    assert (rows.decode(row)[0].body, row.size) == (b"ab", 5)


def test_an_operator_changes_only_free_rows_in_the_state_that_was_named(store, failed):
    claim(store, count=1, dead=True)
    with store.transaction() as connection:
        assert browse.replay(connection, failed) == browse.reject(connection, failed, "ann") == ["Q"]
    assert (find(store, "backlog"), find(store, "dead")) == (["dead2", "waiting"], ["dead1", "retry"])
    with store.transaction() as connection:
        assert browse.retry_now(connection, failed) == [] and browse.delete(connection, "dead", failed) == ["Q"]
    assert find(store, "dead") == ["dead1"]
