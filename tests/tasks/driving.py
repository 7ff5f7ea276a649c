"""Builds tasks as the config loader does, and drives a destination step by step."""

import queue

import psutil

from bridge.contracts import Delivery, Destination
from bridge.tasks import TASKS


def task(folder=".", **table):
    (kind,) = table.keys() & TASKS.keys()
    return TASKS[kind].model_validate(table, context={"folder": folder, "key": "rules.r.task"})


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Driver:
    def __init__(self, destination):
        self.destination = destination
        self.reports = queue.SimpleQueue()

    def __enter__(self):
        def report(batch, outcome):
            for each in batch:
                self.reports.put((each, outcome))

        self.destination.open(*[report] if isinstance(self.destination, Destination) else [report, lambda: None])
        return self

    def __exit__(self, *error):
        self.destination.close()

    def submit(self, *messages):
        deliveries = [Delivery(message, size=len(message.body or b"")) for message in messages]
        self.destination.write(deliveries)
        return deliveries

    def outcomes(self, count):
        """The next reports, by the text of the body that was submitted."""
        reports = [self.reports.get(timeout=30) for _ in range(count)]
        return {delivery.taken.text(): outcome for delivery, outcome in reports}
