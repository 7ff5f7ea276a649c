"""The checker: accounts for each message that plain clients sent. It uses none of the bridge's code."""

import hashlib
import threading
import zlib
from collections import Counter
from dataclasses import dataclass, field

from tests.clients import Plain

LANES = 8
FILTERED_LANE = "lane7"
# The bad messages among every 50 for an HTTP service. Each value is also what the error of its dead letter must name.
# The one without a price is refused by a step, and the others by the service.
FLAWS = {7: "503", 17: "500", 27: "422", 37: "price"}


@dataclass(frozen=True)
class Flow:
    """One rule. Its ends are transports by name; the destination may also be "task", "http" or "topic"."""

    source: str
    destination: str
    mode: str = "shared"
    weight: int = 1  # its share of the messages
    is_reset: bool = False  # the operator resets its offsets and recreates its topic

    @property
    def name(self):
        return f"{self.source}-{self.destination}-{self.mode}" + "-reset" * self.is_reset

    @property
    def exactly_once(self):
        return self.destination in ("postgres", "topic") and self.source != "rabbitmq"

    @property
    def partitions(self):
        """Its source keeps order only within each."""
        return 4 if self.source == "kafka" and self.mode != "failover" else 1

    @property
    def has_503(self):
        """A message that always draws 503 rightly holds up an ordered rule, so only shared ones get such messages."""
        return self.destination == "http" and self.mode == "shared"

    def flaw(self, number):
        """Why the message cannot be delivered, or None."""
        flaw = FLAWS.get(number % 50) if self.destination == "http" else None
        return None if flaw == "503" and not self.has_503 else flaw


def lane(number):
    return f"lane{number % LANES}"


@dataclass
class Account:
    """What is known of one flow's messages, by their numbers."""

    flow: Flow
    modes: set  # all that an instance may be running
    is_filtered: bool = False
    sent: int = 0
    tries: int = 0  # requests for messages that can be delivered
    mended_below: int = 0  # the service has stopped answering these with 503
    awaited: set = field(default_factory=set)  # must still arrive: for the first time, or again after a reset
    delivered: set = field(default_factory=set)
    buried: set = field(default_factory=set)  # dead for their planned reason
    excused: dict = field(default_factory=dict)  # may never arrive, by the operator's act: "dropped" or "gone"
    undone: set = field(default_factory=set)  # a restore took their first copy out of the destination
    spare: Counter = field(default_factory=Counter)  # further copies that resets and restores allow
    highest: dict = field(default_factory=dict)  # delivered so far, by group
    counts: Counter = field(default_factory=Counter)

    def is_refused(self, number):
        return self.flow.flaw(number) == "503" and number >= self.mended_below

    def unsettled(self):
        """Those that may still be on their way, also as the copy that an earlier restore or reset has allowed."""
        return self.awaited | (self.excused.keys() - self.delivered) | (+self.spare).keys()

    def excuse(self, numbers, why):
        for number in self.awaited & set(numbers):
            self.awaited.remove(number)
            self.excused[number] = why

    def group(self, number):
        """Messages of one group must first arrive in order. The group is the one that all modes in force agree on."""
        if self.flow.mode == "shared" or number in self.excused or number in self.undone:
            return None
        return "all" if self.modes == {"failover"} and self.flow.partitions == 1 else lane(number)


class Ledger:
    def __init__(self, flows, seed):
        self.accounts = {flow.name: Account(flow, {flow.mode}) for flow in flows}
        self.findings = []
        self.subscription = 0  # the newest that an instance is known to have; a topic's messages are meant for it
        self.lock = threading.RLock()
        self._seed = seed

    def body(self, name, number):
        """Up to 512 bytes of any value, behind the flow's name and the message's number."""
        label = f"{name} {number} ".encode()
        noise = hashlib.shake_128(b"%d %b" % (self._seed, label))
        return label + noise.digest(zlib.crc32(label) % 512)

    def identify(self, body):
        """The account and the number that a body or a label names, or two Nones."""
        name, _, rest = body.partition(b" ")
        account, digits = self.accounts.get(name.decode(errors="replace")), rest.partition(b" ")[0]
        return (account, int(digits)) if account and digits.isdigit() else (None, None)

    def compose(self, flow, count):
        """The flow's next messages, which the caller must then send."""
        account = self.accounts[flow.name]
        with self.lock:
            numbers = range(account.sent, account.sent + count)
            account.sent += count
            account.awaited.update(numbers)
            self._excuse_filtered(account, numbers)
        return [self._message(flow, number) for number in numbers]

    def _message(self, flow, number):
        key = {"kafka": "key", "postgres": "group_key"}.get(flow.source) if flow.mode == "keyed" else None
        headers = {"lane": lane(number)}
        if flow.destination == "topic":
            headers["subscription"] = f"s{self.subscription}"
        if flow.destination == "http":
            headers |= {"label": f"{flow.name} {number}"} | ({} if flow.flaw(number) == "price" else {"price": "1"})
        return Plain(self.body(flow.name, number), headers, {key: lane(number)} if key else {})

    def receive(self, destination, body, header, unplanned_attempts=0):
        account, number = self.identify(body)
        with self.lock:
            if not account or account.flow.destination != destination:
                return self._find(next(iter(self.accounts.values())), "altered", f"{destination} got {body[:60]}")
            if body != self.body(account.flow.name, number) or header not in (lane(number), lane(number).encode()):
                return self._find(account, "altered", number)
            if unplanned_attempts:
                self._find(account, "attempts", number)
            account.awaited.discard(number)
            if number not in account.delivered:
                self._receive_first(account, number)
            elif account.spare[number]:
                account.spare[number] -= 1
                account.counts["again"] += 1
            elif account.flow.exactly_once:
                self._find(account, "duplicated", number)
            else:
                account.counts["repeats"] += 1

    def _receive_first(self, account, number):
        account.delivered.add(number)
        if group := account.group(number):
            if number < (highest := account.highest.get(group, 0)):
                self._find(account, "reordered", f"{number} after {highest}")
            for each in ("all", lane(number)):
                account.highest[each] = max(number, account.highest.get(each, 0))

    def receive_dead(self, body, error):
        account, number = self.identify(body)
        with self.lock:
            if not account or body != self.body(account.flow.name, number):
                return self._find(next(iter(self.accounts.values())), "altered", f"a dead letter has {body[:60]}")
            account.awaited.discard(number)
            if (flaw := account.flow.flaw(number)) and flaw in error:
                account.buried.add(number)
            else:
                self._find(account, "dead", f"{number}: {error}")

    def _find(self, account, kind, what):
        account.counts[kind] += 1
        if account.counts[kind] <= 3:
            self.findings.append(f"{account.flow.name}: {kind}: {what}")

    def allow(self, flow, mode, is_filtered):
        """From now on an instance may run the flow like this, beside the ways in which it ran before."""
        account = self.accounts[flow.name]
        with self.lock:
            account.modes.add(mode)
            account.is_filtered |= is_filtered
            self._excuse_filtered(account, account.awaited)

    def require(self, flow, mode, is_filtered):
        """Every instance runs the flow like this, and no message from before is awaited."""
        account = self.accounts[flow.name]
        account.modes, account.is_filtered = {mode}, is_filtered

    def _excuse_filtered(self, account, numbers):
        if account.is_filtered:
            account.excuse([number for number in numbers if lane(number) == FILTERED_LANE], "dropped")

    def reset(self, flow, first):
        """Reading goes on from message `first`. It and all later ones must come again; earlier ones need not come."""
        account = self.accounts[flow.name]
        with self.lock:
            account.excuse(range(first), "gone")
            account.awaited.update(range(first, account.sent))
            account.spare.update(range(first, account.sent))

    def note_backup(self):
        """Returns, for `note_restore`, how far each flow has come."""
        with self.lock:
            return {name: (account.sent, account.unsettled()) for name, account in self.accounts.items()}

    def note_restore(self, backup, vanished, undone=()):
        """What had not arrived by the backup may come twice. `vanished` has the bodies of the rows that it lacks.

        `undone` has those of the copies that lay unread in the store. Their second copy may come out of order.
        """
        with self.lock:
            for name, (sent, unsettled) in backup.items():
                account = self.accounts[name]
                account.spare.update([*unsettled, *range(sent, account.sent)])
            for account, number in map(self.identify, vanished):
                account.excuse([number], "gone")
            for account, number in map(self.identify, undone):
                account.undone.add(number)

    def mend_service(self):
        for account in self.accounts.values():
            account.mended_below = account.sent

    def received(self):
        return sum(len(account.delivered) for account in self.accounts.values())

    def missing(self, destination=None):
        """By flow, how many are awaited, other than those that the service still answers with 503."""
        with self.lock:
            return {
                name: count
                for name, account in self.accounts.items()
                if destination in (None, account.flow.destination) and (count := _missing(account))
            }

    def balance(self):
        """Closes the accounts. Returns the counts by flow, in which each message has one fate."""
        counts = {}
        for name, account in self.accounts.items():
            buried = account.buried - account.delivered
            absent = account.excused.keys() - account.delivered - buried - account.awaited
            fates = Counter(account.excused[number] for number in absent)
            fates.update(sent=account.sent, delivered=len(account.delivered), planned=len(buried))
            if lost := sorted(account.awaited):
                fates["lost"] = len(lost)
                self.findings.append(f"{name}: lost: {len(lost)}, from {lost[0]} to {lost[-1]}")
            counts[name] = account.counts + fates
        return counts


def _missing(account):
    refused = sum(map(account.is_refused, account.awaited)) if account.flow.has_503 else 0
    return len(account.awaited) - refused
