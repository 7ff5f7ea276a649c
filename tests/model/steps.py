"""Draws the steps of a run from its seed alone. Each step names a method of `World` and gives its arguments."""

import random

from tests.model.configs import CHOICES, FLOWS, HTTP_FLOWS

# Changes of order and of names do most harm while rows wait in the store, so they are drawn most.
CHANGES = ("order", "order", "order", "rule", "queue", "queue", "spelling", "spelling", "consumers", "stamp", "drops")
HTTP_KINDS = {"good": 24, "500 once": 5, "500": 1, "422": 1, "503": 1, "unreadable": 0.5, "nested": 0.5}
COPY_KINDS = {"good": 30, "unreadable": 0.5, "nested": 0.5}


class Planner:
    """Knows just enough of the state to draw only steps that make sense. Each method yields one or a few."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.live, self.paused, self.down = {"a"}, set(), set()

    def steps(self, count):
        weights = {
            self.traffic: 3,
            self.reload: 6,
            self.restart: 3,
            self.second_instance: 3,
            self.outage: 4,
            self.pause: 1.5,
            self.restore: 1.5,
            self.consumers: 2,
            self.huge_message: 0.3,
            self.redelivery: 1,
            self.stranger: 1,
            self.removal: 0.7,
            self.locked_store: 0.3,
            self.check: 2,
        }
        first = {flow: {name: self.dice.choice(CHOICES[name]) for name in ("order", "queue")} for flow in FLOWS}
        steps = [("start", "a", first), ("answer_oddly", self.dice.random() < 0.5)]
        while len(steps) < count:
            steps += self.dice.choices(list(weights), weights.values())[0]()
        return [*steps, *self.recovery()]

    def _changes(self):
        changes = {flow: {} for flow in FLOWS}
        for flow in FLOWS:
            for name in self.dice.sample(CHANGES, self.dice.randint(0, 2)):
                changes[flow][name] = self.dice.choice(CHOICES[name])
        changes["events"]["subscribes_blue"] = self.dice.random() < 0.6
        return {flow: changed for flow, changed in changes.items() if changed}

    def _any_live(self):
        return self.dice.choice(sorted(self.live))

    def traffic(self):
        batches = {}
        for flow in FLOWS:
            kinds = HTTP_KINDS if flow in HTTP_FLOWS else COPY_KINDS
            batches[flow] = self.dice.choices(list(kinds), kinds.values(), k=self.dice.randint(2, 7))
        yield "send", batches

    def reload(self):
        yield from self.traffic()
        yield "reload", self._any_live(), self._changes()

    def restart(self):
        name = self._any_live()
        yield from self.traffic()
        yield self.dice.choice(["stop", "kill", "kill"]), name
        if self.dice.random() < 0.3:
            yield ("check",)
        yield "start", name, self._changes()

    def second_instance(self):
        if len(self.live) == 1:
            (name,) = {"a", "b"} - self.live
            self.live.add(name)
            yield "start", name, self._changes()
            yield from self.traffic()
        else:
            self.live.remove(name := self._any_live())
            yield from self.traffic()
            yield self.dice.choice(["stop", "kill"]), name

    def outage(self):
        flow = self.dice.choice(["orders", "outbox", "outbox", "copy"])
        self.down ^= {flow}
        if flow in self.down:
            yield "begin_outage", flow, self.dice.choice(["503", "refused"])
            yield from self.traffic()
        else:
            yield "end_outage", flow

    def pause(self):
        flow = self.dice.choice(sorted(self.paused) or FLOWS)
        self.paused ^= {flow}
        yield "pause" if flow in self.paused else "resume", flow

    def restore(self):
        yield from (("resume", flow) for flow in sorted(self.paused))
        self.paused.clear()
        yield "slow_down", self.dice.choice(HTTP_FLOWS), 0.05
        yield from self.traffic()
        yield ("back_up",)
        yield from self.dice.choice([self.check, self.reload, self.restart, self.traffic])()
        yield ("restore",)
        yield ("check",)

    def consumers(self):
        yield "slow_down", self.dice.choice(HTTP_FLOWS), self.dice.choice([0, 0.05])
        yield self.dice.choice([("answer_oddly", True), ("answer_oddly", False), ("mend_service",)])

    def huge_message(self):
        yield "send", {self.dice.choice(HTTP_FLOWS): ["huge 503", "good", "good"]}
        yield ("check",)
        yield ("mend_service",)

    def redelivery(self):
        yield ("forget_acknowledgements",)

    def stranger(self):
        yield "send", {"outbox": ["500", "500 once", "503", "good"]}
        yield ("run_stranger",)

    def removal(self):
        if "outbox" not in self.paused:
            yield "send", {"outbox": ["500", "good", "good"]}
            yield "remove_and_put_back", "outbox"

    def locked_store(self):
        yield from self.traffic()
        yield "lock_store", 0.5

    def check(self):
        yield ("check",)

    def recovery(self):
        """Takes away every reason to wait, so that the last check accounts for every message."""
        yield from (("end_outage", flow) for flow in sorted(self.down))
        yield from (("resume", flow) for flow in sorted(self.paused))
        yield from (("slow_down", flow, 0) for flow in HTTP_FLOWS)
        yield ("check",)
        yield ("mend_service",)
        yield ("check",)
