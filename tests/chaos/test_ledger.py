"""Each check of the campaign's ledger can fail, and an operator's act excuses no more than it costs."""

from tests.chaos.ledger import Flow, Ledger


class Books:
    """A ledger with one flow, whose messages are given by their numbers."""

    def __init__(self, flow, count):
        self.flow, self.ledger, self.sent = flow, Ledger([flow], seed=1), []
        self.send(count)

    def send(self, count):
        self.sent += [(message.body, message.headers["lane"]) for message in self.ledger.compose(self.flow, count)]

    def receive(self, *numbers):
        for number in numbers:
            self.ledger.receive(self.flow.destination, *self.sent[number])

    def balance(self):
        return self.ledger.balance()[self.flow.name]


def test_altered_duplicated_and_reordered_messages_and_spent_attempts_are_counted():
    books = Books(Flow("kafka", "postgres", "keyed"), 11)
    ledger, sent = books.ledger, books.sent
    books.receive(1, 0, 10, 2, 1)  # 0 and 1 are of different groups, 2 and 10 of one
    ledger.receive("postgres", sent[3][0] + b"\0", sent[3][1])
    ledger.receive("postgres", sent[4][0], None)
    ledger.receive("kafka", *sent[5])
    ledger.receive("postgres", *sent[6], unplanned_attempts=1)
    breaches = {"reordered": 1, "duplicated": 1, "altered": 3, "attempts": 1, "lost": 6}
    assert books.balance() == {"sent": 11, "delivered": 5, **breaches}


def test_a_dead_letter_needs_its_planned_reason():
    books = Books(Flow("postgres", "http"), 50)
    books.receive(*set(range(50)) - {0, 7, 17, 27, 37})
    for number, error in (0, "answered 500"), (17, "answered 500"), (27, "answered 500"), (7, "answered 503"):
        books.ledger.receive_dead(books.sent[number][0], error)
    assert books.balance() == {"sent": 50, "delivered": 45, "planned": 2, "dead": 2, "lost": 1}


def test_good_messages_are_awaited_before_the_service_is_mended_and_the_refused_one_after():
    books = Books(Flow("postgres", "http"), 10)
    books.receive(*range(7))
    assert books.ledger.missing() == {books.flow.name: 2}
    books.receive(8, 9)
    assert not books.ledger.missing()
    books.ledger.mend_service()
    assert books.ledger.missing() == {books.flow.name: 1}


def test_a_filter_excuses_only_its_own_lane_and_only_while_it_is_in_force():
    books = Books(Flow("postgres", "postgres"), 8)
    books.ledger.allow(books.flow, "shared", is_filtered=True)
    books.send(8)
    books.ledger.require(books.flow, "shared", is_filtered=False)
    books.send(8)
    books.receive(*set(range(24)) - {7, 14, 15, 23})
    assert books.balance() == {"sent": 24, "delivered": 20, "dropped": 2, "lost": 2}


def test_a_change_of_mode_keeps_the_order_that_both_modes_promise():
    books = Books(Flow("postgres", "postgres", "failover"), 12)
    books.ledger.allow(books.flow, "keyed", is_filtered=False)
    books.receive(1, 2, 8, 0, 3, 4, 5, 6, 7, 9)
    books.ledger.require(books.flow, "failover", is_filtered=False)
    books.receive(11, 10)
    assert [line.partition("reordered: ")[2] for line in books.ledger.findings] == ["0 after 8", "10 after 11"]


def test_a_reset_must_deliver_again_and_only_once():
    books = Books(Flow("kafka", "postgres", is_reset=True), 6)
    books.receive(0, 2, 3, 4, 5)
    books.ledger.reset(books.flow, first=3)
    books.receive(2, 3, 4, 4)
    assert books.balance() == {"sent": 6, "delivered": 5, "gone": 1, "again": 2, "duplicated": 2, "lost": 1}


def test_a_restore_excuses_only_the_rows_that_the_backup_lacks():
    books = Books(Flow("postgres", "postgres"), 3)
    books.receive(0)
    backup = books.ledger.note_backup()
    books.receive(1)
    books.send(2)
    books.ledger.note_restore(backup, vanished=[books.sent[3][0]])
    books.receive(0, 1)
    assert books.balance() == {"sent": 5, "delivered": 2, "gone": 1, "again": 1, "duplicated": 1, "lost": 2}


def test_a_second_restore_brings_back_the_copy_that_the_first_one_caused():
    books = Books(Flow("postgres", "postgres"), 1)
    first = books.ledger.note_backup()
    books.receive(0)
    books.ledger.note_restore(first, vanished=[])
    second = books.ledger.note_backup()
    books.receive(0)
    books.ledger.note_restore(second, vanished=[])
    books.receive(0, 0)
    assert books.balance() == {"sent": 1, "delivered": 1, "again": 2, "duplicated": 1}
