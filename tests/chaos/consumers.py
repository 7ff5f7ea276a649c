"""The far ends of the flows that no plain client covers: the HTTP service's answers, subscriptions and dead letters."""

import json
import random

from tests.chaos.service import ODD_FORMS, Answer
from tests.clients import RowClient


class Endpoint:
    """Decides for the HTTP service. One good message in ten fails once, and one answer in four has an odd form."""

    def __init__(self, ledger, seed):
        self._ledger, self._seed = ledger, seed
        self._tries = {}

    def decide(self, headers):
        label = headers["Bridge-Param-label"]
        account, number = self._ledger.identify(label.encode())
        tries = self._tries[label] = self._tries.get(label, 0) + 1
        flaw, dice = account.flow.flaw(number), random.Random(f"{self._seed} {label} {tries}")
        form = dice.choice(ODD_FORMS) if dice.random() < 0.25 else "plain"
        if form == "no answer" and (tries > 1 or flaw or _planned_failures(number)):
            form = "plain"  # a message that goes unanswered twice may rightly be blamed for it
        if account.is_refused(number):
            return Answer(503, form)
        account.tries += 1
        if flaw in ("500", "422"):
            return Answer(int(flaw), form)
        return Answer(500 if int(headers["Bridge-Attempt"]) <= _planned_failures(number) else 200, form)

    def accept(self, headers, body):
        account, number = self._ledger.identify(headers["Bridge-Param-label"].encode())
        unplanned = 0 if account.flow.flaw(number) else int(headers["Bridge-Attempt"]) - 1 - _planned_failures(number)
        self._ledger.receive("http", body, headers["Bridge-Param-lane"], unplanned)


def _planned_failures(number):
    return int(number % 10 == 3)


class StoreClient(RowClient):
    def _take(self, condition):
        with self.connect() as connection:
            statement = f"DELETE FROM bridge_messages WHERE {condition} RETURNING id, body, parameters, error"
            return [row[1:] for row in sorted(connection.execute(statement).fetchall())]

    def take_subscribed(self):
        """Consumes every subscription of the topic. Returns bodies with their lanes."""
        rows = self._take("queue LIKE 'subscription-%' AND state <> 'dead' AND claim IS NULL AND due_at IS NULL")
        return [(body, json.loads(parameters).get("lane")) for body, parameters, _ in rows]

    def take_dead(self):
        """Deletes the dead letters, as an operator would who has read them. Returns bodies with their errors."""
        return [(body, error) for body, _, error in self._take("state <> 'ready' AND state = 'dead'")]
