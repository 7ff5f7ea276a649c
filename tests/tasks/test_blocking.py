import threading

from bridge import Message, Retry
from bridge.contracts import Done
from bridge.transports.kit.blocking import BlockingDestination
from tests.support import hand_over
from tests.tasks.driving import Driver


class Scripted(BlockingDestination):
    def __init__(self, script, batch=1):
        super().__init__(1, batch)
        self.script = script

    def deliver(self, batch, consumer):
        self.script(self, batch)


def test_a_fault_answers_only_the_rest_of_the_batch():
    def script(pool, batch):
        pool.report(batch[:1], Done.DELIVERED)
        raise KeyError("ours")

    first, second = hand_over(Scripted(script, batch=2), [Message(), Message()])
    assert first is Done.DELIVERED and type(second) is Retry


def test_work_given_up_by_close_is_not_reported_after_the_next_open():
    started, go, reported = threading.Event(), threading.Event(), threading.Event()

    def script(pool, batch):
        started.set()
        go.wait(30)
        pool.report(batch, Done.DELIVERED)
        reported.set()

    driver = Driver(Scripted(script))
    with driver:
        driver.submit(Message())
        assert started.wait(30)
    with driver:
        go.set()
        assert reported.wait(30) and driver.reports.empty()
