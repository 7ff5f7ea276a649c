"""The faults, and the campaign that deals them out in rounds."""

import itertools
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from tests.brokers import Missing
from tests.brokers.process import Will, run
from tests.chaos.changes import Changes
from tests.chaos.release import draw_changes

WEIGHTS = {"kill": 8, "freeze": 8, "reload": 4, "cut": 16, "stall": 8, "crash": 4, "fill": 2, "slow": 2}
WEIGHTS |= {"change": 3, "deploy": 1, "seek": 2, "reset": 1, "recreate": 1, "restore": 1}
RESTARTS = ("kill", "reload", "change", "deploy")  # they give an instance or its rules a fresh start
RESETS = ("seek", "reset", "recreate")  # they need Kafka
GAP = 0.8  # seconds between faults, on average
LATE = 30  # seconds after the last fault of a round


def small_disk(rig):
    """Moves the store to a tmpfs of its own, and returns that folder. Raises Missing where that cannot be done."""
    postgres = rig.brokers["postgres"]
    if not postgres.folder:
        raise Missing("PostgreSQL runs in a container")
    disk = postgres.folder / rig.prefix
    disk.mkdir()
    owner = postgres.folder.stat()
    try:
        run("mount", "-t", "tmpfs", "-o", f"size=600m,mode=700,uid={owner.st_uid},gid={owner.st_gid}", "tmpfs", disk)
    except (RuntimeError, OSError) as error:
        raise Missing(f"cannot mount a tmpfs: {' '.join(str(error).split())}") from None
    rig.stack.callback(Will("umount", "--lazy", disk).execute)
    database = rig.urls["postgres"].rpartition("/")[2]

    def administer(*statements):
        with type(rig.clients["postgres"])(postgres.url).connect() as connection:
            connection.autocommit = True
            for statement in statements:
                connection.execute(statement)

    administer(
        f"CREATE TABLESPACE {rig.prefix} LOCATION '{disk}'", f"ALTER DATABASE {database} SET TABLESPACE {rig.prefix}"
    )
    # Before the disk goes, or the server would go on trying to write this database's pages.
    rig.stack.callback(administer, f"DROP DATABASE {database} WITH (FORCE)", f"DROP TABLESPACE {rig.prefix}")
    return disk


class Faults:
    """Each method does its harm, waits, and takes the cause away. Mending the rest is up to the bridge."""

    def __init__(self, rig, disk=None):
        self.rig, self.disk = rig, disk
        self.stall_locks = {proxy: threading.Lock() for node in rig.nodes for proxy in node.proxies.values()}
        self._turns = itertools.cycle(rig.brokers)  # crashes are few, and each broker must get its share
        self.store_lock = threading.Lock()  # held while the store is full or down, or must not be
        self._changes = Changes(self)
        self._seeks = itertools.cycle(["earliest", "time", "latest"])

    def kill(self, node, seconds):
        """Starts it again afterwards, as systemd would."""
        with node.lock:
            self.notice_exit(node)
            node.instance.kill()
            time.sleep(seconds / 4)
            node.start()
            node.await_start()

    def freeze(self, node, seconds):
        with self.frozen(node):
            time.sleep(seconds)

    @contextmanager
    def frozen(self, node):
        with node.lock:
            node.instance.signal(signal.SIGSTOP)
            yield
            node.instance.signal(signal.SIGCONT)

    def reload(self, node, changed):
        with node.lock:
            self.rig.touch(changed)
            node.instance.signal(signal.SIGHUP)

    def cut(self, proxy):
        proxy.cut()

    def stall(self, proxy, seconds):
        """The connections that it catches stay silent for good."""
        with self.stall_locks[proxy]:
            proxy.stall()
            time.sleep(seconds)
            proxy.resume()

    def crash(self, kind, seconds):
        room = self.store_lock if kind == "postgres" else nullcontext()  # it cannot recover on a full disk
        with room, self.rig.sending[kind], self.rig.receiving[kind]:
            self.rig.brokers[kind].kill()
            time.sleep(seconds / 4)
            self.rig.brokers[kind].start()

    def fill(self, seconds):
        with self.store_lock, (self.disk / "filler").open("wb", buffering=0) as filler:
            with suppress(OSError):
                os.posix_fallocate(filler.fileno(), 0, max(1, shutil.disk_usage(self.disk).free - 2**20))
            filler.seek(0, os.SEEK_END)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:  # also what is freed meanwhile
                try:
                    filler.write(bytes(2**16))
                except OSError:
                    time.sleep(0.05)
            filler.truncate(0)

    def slow(self, seconds):
        self.rig.service.delay = 0.1
        time.sleep(seconds)
        self.rig.service.delay = 0

    def notice_exit(self, node):
        if (status := node.instance.process.poll()) is not None:
            self.rig.troubles.append(f"instance {node.name} exited unasked, with status {status}")
        return status is not None

    def draw(self, kind, dice, longest):
        """A fault or a change of that kind: its name, its description, and a function that carries it out."""
        rig, node, seconds = self.rig, dice.choice(self.rig.nodes), round(dice.uniform(0.5, longest), 1)
        behind, broker = dice.choice(sorted(node.proxies)), next(self._turns) if kind == "crash" else None
        restarted, changes = dice.sample(rig.flows, dice.randint(1, len(rig.flows))), draw_changes(rig.flows, dice)
        changed = ", ".join(f"{change} of {flow.name}" for flow, change in changes)
        flow = dice.choice([flow for flow in rig.flows if flow.is_reset or kind not in RESETS])
        to = next(self._seeks) if kind == "seek" else None
        name, detail, *arguments = {
            "kill": ("kill", node.name, node, seconds),
            "freeze": ("freeze", f"{node.name} {seconds} s", node, seconds),
            "reload": ("reload", node.name, node, restarted),
            "cut": (f"cut {behind}", node.name, node.proxies[behind]),
            "stall": (f"stall {behind}", f"{node.name} {seconds} s", node.proxies[behind], seconds),
            "crash": (f"crash {broker}", "", broker, seconds),
            "fill": ("fill", f"{seconds} s", seconds),
            "slow": ("slow", f"{seconds} s", seconds),
            "change": ("change", changed, changes),
            "deploy": ("deploy", f"{node.name} first: {changed}", node, changes, seconds),
            "seek": (f"seek {to}", flow.name, flow, dice.random() if to == "time" else to),
            "reset": ("reset", flow.name, flow),
            "recreate": ("recreate", flow.name, flow),
            "restore": ("restore", f"{seconds / 2} s back", seconds),
        }[kind]
        return name, detail, partial(getattr(self, kind, None) or getattr(self._changes, kind), *arguments)


def campaign(faults, seed, messages, rounds, longest=10, say=print):
    """`rounds` lists the kinds of fault in each. Returns the faults by name, and the seconds of each recovery.

    Within a round faults overlap. After it all must come right before the next, whose restarts would hide a hang.
    """
    rig, dice, dealt, recoveries = faults.rig, random.Random(seed), Counter(), []
    count = -(-messages // (len(rounds) * sum(flow.weight for flow in rig.flows)))
    for number, kinds in enumerate(rounds, 1):
        seconds, began = GAP * len(kinds) + longest / 2, time.monotonic()
        sending = rig.send(count, round(seconds / 2), seconds)
        work = {future: f"sending to {kind}" for future, kind in zip(sending, rig.brokers, strict=True)}
        for kind in kinds:
            time.sleep(dice.uniform(0, 2 * GAP))
            name, detail, act = faults.draw(kind, dice, longest)
            say(f"{time.strftime('%X')} {name} {detail}")
            dealt[name] += 1
            work[rig.pool.submit(act)] = f"{name} {detail}"
        for future in wait(work, timeout=LATE).not_done:
            say(f"{time.strftime('%X')} still not over: {work[future]}")
        for future in work:
            future.result()
        healed = time.monotonic()
        rig.send_now(1)  # every flow has to move once more
        for node in filter(faults.notice_exit, rig.nodes):
            node.start()
            node.await_start()
        if wrong := rig.settle():
            rig.troubles.append(f"no recovery from round {number}: {wrong}")
            break
        recoveries.append(time.monotonic() - healed)
        times = f"{healed - began:.0f} s of faults, recovered in {recoveries[-1]:.1f} s"
        found = rig.ledger.findings or "no breach"
        say(f"round {number} of {len(rounds)}: {times}; {rig.ledger.received():,} have arrived; {found}")
    return dealt, recoveries


def deal(seed, total, kinds, size=30):
    """The rounds of a campaign. Every other one has no restarts, since a fresh start would hide a hang."""
    dice, rounds = random.Random(seed), []
    for first in range(0, total, size):
        allowed = [kind for kind in kinds if len(rounds) % 2 == 0 or kind not in RESTARTS] or kinds
        weights = [WEIGHTS[kind] * (2 if kind in RESTARTS else 1) for kind in allowed]
        drawn = dice.choices(allowed, weights, k=min(size, total - first))
        # An operator's acts wait for each other, so they start early enough to end with the round's faults.
        rounds.append(sorted(drawn, key=lambda kind: dice.random() * (0.6 if hasattr(Changes, kind) else 1)))
    # Chance may leave out a rare kind. Each takes the place of one fault of the commonest kind in the first round.
    for kind in kinds:
        if not any(kind in each for each in rounds):
            ((commonest, count),) = Counter(rounds[0]).most_common(1)
            rounds[0][rounds[0].index(commonest)] = kind if count > 1 else commonest
    return rounds
