"""Waits for the bridge to recover from a round of faults, and judges what status says meanwhile."""

import time

from bridge.operations.status import problems
from tests.chaos.release import flow_name

PATIENCE = 120  # seconds without any progress after which the bridge has not recovered
# Seconds for which messages may wait untried while status gives no reason. A broker keeps the messages of a silent
# connection until it misses its heartbeats, which takes up to 50 s, and the bridge cannot see that.
SILENCE = 60
WELL = {"running", "idle", "standby"}


class Recovery:
    def __init__(self, rig, patience, silence):
        self.rig, self.ledger, self.patience, self.silence = rig, rig.ledger, patience, silence
        self._quiet = {}  # by flow: its progress, and since when it has made none without a reason

    def wait(self):
        """Returns None once all has arrived and status shows every rule as well, and otherwise what is wrong."""
        if wrong := self._wait_for(self.ledger.missing):  # the good messages must pass those that draw 503
            return wrong
        self.ledger.mend_service()
        return self._wait_for(lambda: self.ledger.missing() or self._unwell(self.rig.status()).keys())

    def _wait_for(self, find_wrong):
        before, deadline = None, 0
        while wrong := find_wrong():
            self.rig.raise_from_receivers()
            rows = self.rig.status()
            self._find_stuck(rows)
            self._dismiss_skipped(rows)
            if self._restart_artemis_if_told(rows):
                before = None
            elif (progress := (wrong, self._copies_ordered())) != before:
                before, deadline = progress, time.monotonic() + self.patience
            if time.monotonic() > deadline:
                return f"missing {self.ledger.missing()}; status {self._unwell(rows)}"
            time.sleep(0.5)
        return None

    def _copies_ordered(self):
        return sum(account.counts["again"] for account in self.ledger.accounts.values())

    def _unwell(self, rows):
        running = {node.name for node in self.rig.nodes if node.instance and node.instance.process.poll() is None}
        unwell = {
            row["name"]: (row["instances"], row["reason"])
            for row in rows
            if row["kind"] == "rule" and (row["instances"].keys() != running or set(row["instances"].values()) - WELL)
        }
        return unwell or ({"the check": failing} if (failing := problems(rows)) else {})

    def _find_stuck(self, rows):
        """A flow is stuck if its messages wait, none is being tried, and status gives no reason.

        The copies that a reset or a restore has ordered are progress too, since awaited messages may stand behind them.
        """
        now, rules, quiet = time.monotonic(), {flow_name(row["name"]): row for row in rows if row["kind"] == "rule"}, {}
        for name, count in self.ledger.missing().items():
            account = self.ledger.accounts[name]
            row, progress = rules[name], (count, account.tries, account.counts["again"])
            if row["state"] in WELL and (not row["reason"] or row["state"] == "standby"):
                before, since = self._quiet.get(name, (None, now))
                quiet[name] = progress, since if progress == before else now
                finding = f"{name}: stuck: {count} waited for {self.silence} s while status said {row['state']}"
                if now - quiet[name][1] > self.silence and finding not in self.rig.troubles:
                    self.rig.troubles.append(finding)
        self._quiet = quiet

    def _dismiss_skipped(self, rows):
        """Only the operator's own acts may make the bridge say that records were skipped."""
        for row in rows:
            if row["kind"] == "alert" and row["alert"] == "skipped":
                account = self.ledger.accounts[flow_name(row["name"])]
                if not account.flow.is_reset:
                    self.rig.troubles.append(f"{row['name']}: a false alarm: {row['reason']}")
                self.rig.site.cli("dismiss", row["name"])  # as the alert says, which may be a former name of the rule

    def _restart_artemis_if_told(self, rows):
        """What an operator has to do for Artemis 2.40: see docs/activemq.md. Only once all else has arrived."""
        rig, missing = self.rig, self.ledger.missing()
        if not missing or any(self.ledger.accounts[name].flow.source != "artemis" for name in missing):
            return False
        told = {flow_name(row["name"]) for row in rows if "Artemis mislaid" in (row.get("reason") or "")}
        if not missing.keys() <= told:
            return False
        with rig.sending["artemis"], rig.receiving["artemis"]:
            rig.brokers["artemis"].restart()
        rig.artemis_restarts += 1
        return True
