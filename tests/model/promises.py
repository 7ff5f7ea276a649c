"""The model: what the six promises of docs/concepts.md allow for each message. It uses none of the bridge's code.

The bridge's timing is free, so the model predicts no single outcome. It notes what was in force while a message waited,
and from that it knows which outcomes are allowed.
"""

import hashlib
import random
import threading
import time
from dataclasses import dataclass, field

from tests.chaos.service import ODD_FORMS, Answer
from tests.model.configs import ATTEMPTS, FLOWS, HTTP_FLOWS, RETRY_DELAY

BLOCKING = ("503", "huge 503")  # kinds of message that look like an outage until the service is mended
DEAD_AT_ONCE = ("422", "unreadable", "nested")


@dataclass(eq=False)
class Message:
    flow: str
    number: int
    kind: str  # "good", "500 once", "500", or one of the above
    customer: str
    region: str
    colour: str
    fleets: list = field(default_factory=list)  # each set of variants that ran its flow together while it waited
    deliveries: int = 0
    failures: int = 0  # answers that blamed it
    outages: int = 0  # each may cost one attempt, since a message that meets two outages looks like their cause
    tries: int = 0
    tried_at: dict = field(default_factory=dict)  # when each attempt first came
    is_paused: bool = False  # it was sent during a pause that still lasts
    met_restore: bool = False
    may_be_gone: bool = False  # with a restore

    @property
    def label(self):
        return f"{self.flow}-{self.number}"

    @property
    def body(self):
        size = 17 * 2**20 if self.kind.startswith("huge") else self.number * 37 % 300
        return self.label.encode().ljust(16) + hashlib.shake_128(self.label.encode()).digest(size)

    @property
    def parameters(self):
        return {name: getattr(self, name) for name in ("label", "number", "customer", "region", "colour")}

    @property
    def variants(self):
        return set().union(*self.fleets)

    @property
    def may_be_discarded(self):
        unmatched = self.flow == "events" and self.colour == "blue"
        unmatched = unmatched and any(not any(v.subscribes_blue for v in fleet) for fleet in self.fleets)
        return unmatched or any(variant.drops == self.colour for variant in self.variants)

    def __str__(self):
        return f"{self.label} ({self.kind}, {self.customer}, {self.region}, {self.colour})"


class Model:
    def __init__(self, seed):
        self.breaches = []
        self.messages = {}
        self.waiting = []  # in a database and not dead, at the last look
        self.dead = []
        self.fleets = dict.fromkeys(FLOWS, frozenset())  # the variants that run now
        self.paused, self.down = set(), set()
        self.odd_answers = False
        self._seed = seed
        self._dice = random.Random(seed)
        self._lock = threading.Lock()  # the services call from their own threads

    def compose(self, flow, kinds):
        made, choose = [], self._dice.choice
        with self._lock:
            for kind in kinds:
                traits = choose(["ann", "bob"]), choose(["north", "south"]), choose(["red", "blue", "blue"])
                message = Message(flow, len(self.messages), kind, *traits, is_paused=flow in self.paused)
                self.messages[message.label] = message
                made.append(message)
            self.note_waiting(made)
        return made

    def note_waiting(self, messages):
        for message in messages:
            message.outages += message.flow in self.down
            message.fleets += filter(None, [self.fleets[message.flow]])
        self.waiting = list(dict.fromkeys([*self.waiting, *messages]))

    def run(self, releases):
        """From now on, instances may be running these releases."""
        with self._lock:
            self.fleets = {flow: frozenset(each[flow] for each in releases if flow in each) for flow in FLOWS}
            for message in self.waiting:
                message.fleets += filter(None, [self.fleets[message.flow]])

    def begin_outage(self, flow):
        with self._lock:
            self.down.add(flow)
            for message in self.waiting:
                message.outages += message.flow == flow

    def resume(self, flow):
        self.paused.discard(flow)
        for message in self.messages.values():
            message.is_paused &= message.flow != flow

    def mend_service(self):
        for message in self.messages.values():
            if message.kind in BLOCKING:
                message.kind = f"{message.kind}, mended"

    def _breach(self, promise, message, text):
        self.breaches.append(f"{promise}: {message} {text}")

    def decide(self, flow, headers):
        """The answer of that flow's service to a request."""
        with self._lock:
            message, attempt = self.messages[headers["Bridge-Param-label"]], int(headers["Bridge-Attempt"])
            if message.flow != flow:
                self._breach("promise 1", message, f"was sent to the service of {flow}")
            self._check_attempts(message, attempt - 1)
            now = message.tried_at.setdefault(attempt, time.monotonic())
            if now - message.tried_at.get(attempt - 1, 0) < RETRY_DELAY * 0.9:
                self._breach("retry", message, f"had attempt {attempt} before its delay was over")
            message.tries += 1
            if flow in self.down:
                return Answer(503)
            statuses = {"500 once": 500 if attempt == 1 else 200, "500": 500, "422": 422, "503": 503, "huge 503": 503}
            dice = random.Random(f"{self._seed} {message.label} {message.tries}")
            form = dice.choice(ODD_FORMS) if self.odd_answers and dice.random() < 0.6 else "plain"
            answer = Answer(statuses.get(message.kind, 200), form)
            message.failures += answer.status != 200
            message.outages += form == "no answer"
            return answer

    def _check_attempts(self, message, spent):
        if spent > message.failures + message.outages and message.kind not in DEAD_AT_ONCE:
            met = f"{message.failures} failures and {message.outages} outages"
            self._breach("promise 4", message, f"has spent {spent} attempts on {met}")

    def deliver(self, parameters, body):
        """A destination has taken a message. An HTTP service gives every parameter as text."""
        with self._lock:
            message = self.messages[parameters["label"]]
            message.deliveries += 1
            show = str if message.flow in HTTP_FLOWS else lambda value: value
            if body != message.body or any(parameters.get(k) != show(v) for k, v in message.parameters.items()):
                self._breach("promise 3", message, f"arrived as {parameters}, {body[:40]}")
            if not any(v.stamp == parameters.get("stamp") and v.drops != message.colour for v in message.variants):
                self._breach("steps", message, f"arrived as {parameters}, which no config in force would give")
            if message.is_paused:
                self._breach("pause", message, "was delivered during a pause")
            if message.deliveries == 1:
                self._check_order(message)
            elif message.flow == "copy" or (message.flow == "events" and not message.met_restore):
                self._breach("promise 2", message, "was copied twice")

    def _check_order(self, message):
        """Two messages keep their order if every config in force meanwhile put them in one group."""
        if message.may_be_gone or (message.met_restore and message.may_be_discarded):
            return
        if message.met_restore and message.flow == "events":
            return  # its copy goes to the store, so the restore may have undone an earlier one that was in order
        if message.met_restore and message.failures + message.outages >= ATTEMPTS:
            return  # the restore may have brought it back from the dead letters
        for later in self.messages.values():
            is_ahead = later.flow == message.flow and later.number > message.number and later.deliveries
            if is_ahead and all(v.group(message) and v.group(message) == v.group(later) for v in message.variants):
                return self._breach("order", message, f"was overtaken by {later}")

    def see(self, rows):
        """Accounts for every message, given all rows. Call `deliver` first for the copies that were consumed."""
        with self._lock:
            for row in rows:
                message = self.messages[row.label]
                self._check_attempts(message, row.attempts)
                has_earned = message.kind in DEAD_AT_ONCE or message.failures + message.outages >= ATTEMPTS
                if row.state == "dead" and not has_earned:
                    self._breach("promise 4", message, f"is a dead letter: {row.error}")
            present = {row.label for row in rows}
            for label, message in self.messages.items():
                if not (label in present or message.deliveries or message.may_be_discarded or message.may_be_gone):
                    self._breach("promise 1", message, "is lost")
            self.waiting = list(dict.fromkeys(self.messages[row.label] for row in rows if row.state != "dead"))
            self.dead = [self.messages[row.label] for row in rows if row.state == "dead"]

    def overdue(self):
        """The waiting messages that have no right to wait (promises 4 and 5)."""
        return [message for message in self.waiting if not self._may_wait(message)]

    def _may_wait(self, message):
        flow = message.flow
        if not self.fleets[flow] or flow in self.paused or flow in self.down or message.kind in BLOCKING:
            return True
        if all(variant.order == "shared" for variant in self.fleets[flow]):
            return False
        for first in self.waiting:
            if first.flow == flow and first.kind in BLOCKING:
                # While the grouping changes, the bridge may keep all in one line to be safe.
                variant, *others = {v.order: v for v in first.variants | message.variants}.values()
                if others or (first.number < message.number and variant.group(first) == variant.group(message)):
                    return True
        return False

    def untruths(self, flow, row, problems):
        """What is wrong with a rule's row of status, once nothing is overdue (promise 6)."""
        waiting = [message for message in self.waiting if message.flow == flow]
        if flow in self.paused:
            states = ["paused"]
        elif not self.fleets[flow]:
            states = ["stopped"]
        elif flow in self.down:
            states = ["outage"] if waiting else ["outage", "idle"]
        else:
            states = ["outage", "stalled", "running"] if waiting else ["idle"]
        if len(self.fleets[flow]) > 1 and row["state"] == "standby":  # the older instance still has the rule
            states.append("standby")
        if row["state"] not in states:
            yield f"is {row['state']} ({row['reason']}) with {len(waiting)} waiting, and should be one of {states}"
        if row["state"] not in ("idle", "running") and not (row["reason"] and (row["since"] or not self.fleets[flow])):
            yield f"is {row['state']} and does not say why, or since when"
        if row["state"] in ("outage", "stalled", "stopped") and not any(row["name"] in line for line in problems):
            yield f"is {row['state']}, and the check passes"
        dead = sum(message.flow == flow for message in self.dead)
        if len(self.fleets[flow]) == 1 and row["dead"] != dead:
            yield f"shows {row['dead']} dead letters, and has {dead}"
