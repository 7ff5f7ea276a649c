"""Takes single messages through steps, and delivers nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from queue import SimpleQueue

from bridge.contracts import Delivery, Destination, Done, Outcome, Report
from bridge.errors import DeliveryError
from bridge.message import Message
from bridge.steps.base import Step
from bridge.steps.stepped import Stepped
from bridge.transports.kit.writer import Writer


class _Collector(Destination):
    def open(self, report: Report) -> None:
        self._report = report
        self.messages: list[Message] = []

    def write(self, batch: Sequence[Delivery]) -> None:
        self.messages += [delivery.message for delivery in batch]
        self._report(batch, Done.DELIVERED)

    def close(self) -> None:
        pass


@contextmanager
def pipeline(steps: Sequence[Step]) -> Iterator[Callable[[Message], list[Message]]]:
    """Yields a function that returns what the steps make of one message. Both may raise DeliveryError."""
    collector, events = _Collector(), SimpleQueue[Outcome | None]()
    stepped = Stepped(steps, Writer(collector), consumers=1, ordered=False)

    def apply(message: Message) -> list[Message]:
        collector.messages = []
        stepped.write([Delivery(message)])
        while (outcome := events.get()) is None:
            stepped.advance()
        if isinstance(outcome, DeliveryError):
            stepped.recall()
            raise outcome
        return collector.messages

    stepped.open(lambda deliveries, outcome: events.put(outcome), lambda: events.put(None))
    with closing(stepped):
        yield apply
