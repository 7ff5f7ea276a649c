"""The kit's inbox, overflow file, cumulative acknowledgements and shared connections, without a broker."""

import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bridge.transports.kit.acks import CumulativeAcks
from bridge.transports.kit.connections import SharedConnections
from bridge.transports.kit.inbox import Inbox
from bridge.transports.kit.overflow import Overflow

seeds = pytest.mark.parametrize("seed", range(10))


def test_an_inbox_gives_one_item_however_large_and_none_after_the_size_is_passed():
    inbox = Inbox(len)
    assert inbox.put([b"large", b"a", b"b", b"c", b"d"]) == 9
    assert inbox.take(9, 1) == [b"large"]
    assert inbox.take(9, 1) == [b"a", b"b"]
    assert inbox.take(1, 99) == [b"c"]
    assert (inbox.clear(), inbox.take(1, 1), inbox.first(), inbox.size) == ([b"d"], [], None, 0)


@pytest.mark.parametrize("limit", [{"max_bytes": 3}, {"max_count": 2}])
def test_an_inbox_is_full_by_bytes_or_by_count(limit):
    inbox = Inbox(len, **limit)
    inbox.put([b"abc"])
    assert not inbox.is_full
    inbox.put([b"d"])
    assert inbox.is_full
    inbox.take(1, 0)
    assert not inbox.is_full


@seeds
def test_an_inbox_behaves_as_a_list(seed):
    chance, inbox, model = random.Random(seed), Inbox(len), []
    for _ in range(300):
        items = [chance.randbytes(chance.randrange(9)) for _ in range(chance.randrange(4))]
        inbox.put(items)
        model += items
        count, size = chance.randrange(1, 6), chance.randrange(20)
        taken = inbox.take(count, size)
        assert taken == model[: len(taken)] and len(taken) <= count and len(b"".join(taken[:-1])) <= size
        assert len(taken) == min(count, len(model)) or len(b"".join(taken)) > size
        kept = chance.randint(0, len(taken))
        inbox.put_back(taken[kept:])
        del model[:kept]
        assert (list(inbox), len(inbox), inbox.size) == (model, len(model), len(b"".join(model)))


def test_an_inbox_keeps_order_and_size_between_two_threads():
    inbox, items, taken = Inbox(len), [b"%d" % number for number in range(20_000)], []
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(lambda: [inbox.put(items[at : at + 5]) for at in range(0, len(items), 5)])
        while not filling.done() or inbox:
            taken += inbox.take(7, 20)
            assert inbox.size >= 0
    assert (taken, inbox.size) == (items, 0)


@seeds
def test_overflow_gives_back_the_bytes_in_any_order(seed):
    chance, overflow, held = random.Random(seed), Overflow(), []
    for _ in range(100):
        data = chance.randbytes(chance.choice([0, 1, 100, 20_000]))
        held.append((data, overflow.store(data)))
        while held and chance.random() < 0.5:
            data, stored = held.pop(chance.randrange(len(held)))
            assert (len(stored), bytes(stored)) == (len(data), data)


def test_overflow_has_one_file_and_only_while_it_holds_something(monkeypatch):
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: files.append(make()) or files[-1])
    overflow = Overflow()
    held = [overflow.store(b"a"), overflow.store(b"b")]
    held.pop()
    assert [file.closed for file in files] == [False]
    held.pop()
    assert [file.closed for file in files] == [True]
    assert bytes(overflow.store(b"c")) == b"c"


def test_overflow_without_a_folder_raises_oserror(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(FileNotFoundError):
        Overflow().store(b"a")


def test_an_acknowledgement_waits_for_the_gap_before_it():
    acks = CumulativeAcks()
    acks.add("abcd")
    assert (acks.settle("bd"), len(acks)) == (None, 4)
    assert (acks.settle("a"), len(acks)) == ("b", 2)
    assert (acks.settle("c"), acks.settle(""), len(acks)) == ("d", None, 0)


@seeds
def test_an_acknowledgement_covers_exactly_the_settled_run(seed):
    chance, acks, unsettled, added, covered = random.Random(seed), CumulativeAcks(), [], 0, -1
    for _ in range(200):
        new = range(added, added := added + chance.randrange(4))
        acks.add(new)
        unsettled += new
        settled = chance.sample(unsettled, chance.randint(0, min(4, len(unsettled))))
        unsettled = [handle for handle in unsettled if handle not in settled]
        reach = min(unsettled, default=added) - 1
        assert acks.settle(settled) == (reach if reach > covered else None)
        covered = reach
        assert len(acks) == added - 1 - covered


class FakeConnection:
    def __init__(self):
        self.broken, self.closings = False, 0

    def is_broken(self):
        return self.broken

    def close(self):
        self.closings += 1


@seeds
def test_connections_are_shared_up_to_the_limit_and_closed_once_after_their_last_user(seed):
    chance, shared, held, keys = random.Random(seed), SharedConnections(3), [], {}
    for _ in range(300):
        if held and chance.random() < 0.45:
            connection = held.pop(chance.randrange(len(held)))
            connection.broken |= chance.random() < 0.2
            shared.release(keys[connection], connection)
        else:
            key = chance.choice("ab")
            with_room = [each for each in held if keys[each] == key and not each.broken and held.count(each) < 3]
            connection = shared.acquire(key, FakeConnection)
            assert connection in with_room if with_room else connection not in keys
            keys[connection] = key
            held.append(connection)
        assert all(each.closings == (each not in held) for each in keys)


def test_those_who_wait_behind_a_failed_attempt_share_its_error_and_other_servers_do_not_wait():
    shared, is_connecting, may_fail = SharedConnections(9), threading.Event(), threading.Event()

    def connect():
        is_connecting.set()
        may_fail.wait(30)
        raise ConnectionError("refused")

    class LockThatEndsTheAttempt:
        """Lets the first attempt fail at the moment when the second begins to wait for it."""

        def __enter__(self):
            may_fail.set()
            first.exception(30)

        def __exit__(self, *_):
            pass

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(shared.acquire, "a", connect)
        assert is_connecting.wait(30) and shared.acquire("b", FakeConnection) and not first.done()
        shared._servers["a"].connecting = LockThatEndsTheAttempt()
        with pytest.raises(ConnectionError) as caught:
            shared.acquire("a", FakeConnection)
    assert caught.value is first.exception()
    assert shared.acquire("a", FakeConnection)
