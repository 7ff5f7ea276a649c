"""Carries out the steps on real instances, files and services, and tells the model what it did and saw."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from bridge import Bridge, Message
from bridge.operations.status import problems
from tests.chaos.service import Service
from tests.model.configs import FLOWS, HTTP_FLOWS, SOURCES, Variant, render, render_stranger, rule_name
from tests.model.databases import File
from tests.model.instances import PATIENCE, Instance
from tests.model.promises import Model
from tests.support import eventually

PARAMETER = "Bridge-Param-"


class World:
    """`patience` is how many seconds a check waits while nothing changes."""

    def __init__(self, folder, seed, patience):
        self.folder, self.patience = folder, patience
        self.model = Model(seed)
        self.files = {name: File(folder / name) for name in ("shop.db", "bridge.db", "sink.db", "backup.db")}
        self.release = dict.fromkeys(FLOWS, Variant())  # the newest one, which the operator's commands use
        self.live, self.releases = {}, {}  # by the instance's name; the last release is the newest
        self.instances = []
        self._copied = []  # the rows that the copy flow was last sent

    def __enter__(self):
        with ExitStack() as stack:
            self.services = {
                flow: stack.enter_context(Service(partial(self.model.decide, flow), self._accept))
                for flow in (*HTTP_FLOWS, "a stranger")
            }
            stack.callback(lambda: [instance.kill() for instance in self.instances])
            (self.folder / "link").symlink_to(".")
            self._create_tables()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _create_tables(self):
        path = self.folder / "tables.toml"
        path.write_text(
            '[queues.store]\n[queues.shop]\nurl = "sqlite:///shop.db"\n[queues.sink]\nurl = "sqlite:///sink.db"'
        )
        with Bridge.from_file(path) as bridge:
            for queue, file in ("store", "bridge.db"), ("shop", "shop.db"), ("sink", "sink.db"):
                bridge.post(queue, Message(b""))
                self.files[file].take(queue)

    def _accept(self, headers, body):
        parameters = {name.removeprefix(PARAMETER): headers[name] for name in headers if name.startswith(PARAMETER)}
        self.model.deliver(parameters, body)

    def _write(self, release):
        """All share one file, so an instance that has not been reloaded runs an older release."""
        path = self.folder / "bridge.toml"
        path.write_text(render(release, self.folder, {flow: self.services[flow].port for flow in HTTP_FLOWS}))
        return path

    def _operator(self):
        return Bridge.from_file(self._write(self.release))

    def _launch(self, name, config):
        self.instances.append(Instance(name, config, self.folder / f"{len(self.instances)}-{name}.log"))
        return self.instances[-1]

    def look(self):
        """Reads the places in the direction in which messages move, so that none can slip past. Raises on a breach."""
        rows = [*self.files["shop.db"].rows(), *self.files["bridge.db"].rows()]
        for copy in [*self.files["bridge.db"].take("red", "blue"), *self.files["sink.db"].take("copied")]:
            self.model.deliver(*copy)
        self.model.see(rows)
        assert not self.model.breaches, "\n".join(list(dict.fromkeys(self.model.breaches))[:10])
        for name, instance in self.live.items():
            assert instance.process.is_alive(), f"promise 4: instance {name} exited:\n{instance.log[-2000:]}"
        for instance in self.instances:
            assert "Traceback" not in (log := instance.log), f"a traceback:\n{log[log.find('Traceback') :][:4000]}"
        return rows

    # Instances and their configs

    def _changed(self, changes):
        return {flow: replace(variant, **changes.get(flow, {})) for flow, variant in self.release.items()}

    def _note_releases(self, name, release=None):
        self.releases.pop(name, None)
        self.releases |= {name: release} if release else {}
        self.release = [self.release, *self.releases.values()][-1]
        self.model.run(self.releases.values())

    def start(self, name, changes):
        release = self._changed(changes)
        self._note_releases(name, release)
        self.live[name] = self._launch(name, self._write(release))
        assert self.live[name].await_start(), f"instance {name} did not start:\n{self.live[name].log}"

    def reload(self, name, changes):
        self._reload(name, self._changed(changes))

    def _reload(self, name, release):
        self.model.run([*(each for other, each in self.releases.items() if other != name), release])
        self._write(release)
        self.live[name].reload()
        self._note_releases(name, release)

    def stop(self, name):
        self.live.pop(name).stop()
        self._note_releases(name)

    def kill(self, name):
        self.live.pop(name).kill()
        self._note_releases(name)

    def remove_and_put_back(self, flow):
        """While no config has the flow, the rows that the store holds for it must fail the check of status."""
        whole = self.release
        for name in list(self.live):
            self._reload(name, {other: variant for other, variant in whole.items() if other != flow})
        self.check()
        for name in list(self.live):
            self._reload(name, whole)

    def run_stranger(self):
        """It may be refused, or it may run. Its service must never get a message of ours."""
        path = self.folder / "stranger.toml"
        path.write_text(render_stranger(self.release["outbox"], self.services["a stranger"].port))
        stranger = self._launch("stranger", path)
        if stranger.await_start():
            self._let_work(0.5)
            stranger.stop()

    # Messages and their destinations

    def send(self, batches):
        for flow, kinds in batches.items():
            rows = self.files[SOURCES[flow]].insert(self.model.compose(flow, kinds))
            if flow == "copy":
                self._copied = [row for row, kind in zip(rows, kinds, strict=True) if kind == "good"]
        self._let_work(0.15)

    def _let_work(self, seconds):
        """Sets the pace, so that the next step finds messages in work. No check depends on it."""
        time.sleep(seconds)

    def forget_acknowledgements(self):
        """Leaves the source of the copy flow as a crash between copy and acknowledgement does."""
        delivered = {m.body: m for m in self.model.messages.values() if m.flow == "copy" and m.deliveries}
        again = {delivered[value]: row for row in self._copied for value in row if value in delivered}
        self.model.note_waiting(list(again))
        self.files["shop.db"].insert_again(again.values())

    def begin_outage(self, flow, how):
        self.model.begin_outage(flow)
        if flow == "copy":
            self.files["sink.db"].rename_table("away")
        elif how == "refused":
            self.services[flow].refuse()

    def end_outage(self, flow):
        if flow == "copy":
            self.files["sink.db"].rename_table("bridge_messages")
        else:
            self.services[flow].listen()
        self.model.down.remove(flow)

    def slow_down(self, flow, seconds):
        self.services[flow].delay = seconds

    def answer_oddly(self, odd):
        self.model.odd_answers = odd

    def mend_service(self):
        self.model.mend_service()

    # The operator's commands, and the store

    def pause(self, flow):
        rule = rule_name(flow, self.release[flow])
        with self._operator() as bridge:
            bridge.pause(rule)
            eventually(lambda: set(bridge.status(rule)[0]["instances"].values()) <= {"paused"}, PATIENCE, "the pause")
        self.model.paused.add(flow)

    def resume(self, flow):
        self.model.resume(flow)
        with self._operator() as bridge:
            bridge.resume(rule_name(flow, self.release[flow]))

    def lock_store(self, seconds):
        with self.files["bridge.db"].connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            self._let_work(seconds)

    def back_up(self):
        self.files["bridge.db"].copy_to(self.files["backup.db"])

    def restore(self):
        """Under the live instances. A message may be gone unless the backup or its source holds it unclaimed.

        A claimed row may have been copied before the restore, which undoes the copy, and be acknowledged after it.
        """
        messages, backup = self.model.messages, self.files["backup.db"].rows()
        for message in messages.values():
            message.met_restore = True
        self.model.note_waiting([messages[row.label] for row in backup])
        self.model.run([{"events": replace(each["events"], subscribes_blue=False)} for each in self.releases.values()])
        self.model.run(self.releases.values())
        self.files["backup.db"].copy_to(self.files["bridge.db"])
        safe = {messages[row.label] for row in (*backup, *self.files["shop.db"].rows()) if not row.is_claimed}
        for message in messages.values():
            message.may_be_gone |= message not in safe

    def check(self):
        """Waits until every message that can move has reached its end, and until status says what is so."""
        before, deadline = None, 0
        with self._operator() as bridge:
            while wrong := self._overdue() or list(self._untruths(bridge)):
                if (waiting := set(self.model.waiting)) != before:
                    before, deadline = waiting, time.monotonic() + self.patience
                assert time.monotonic() < deadline, "\n".join([*wrong[:10], *self._describe(bridge)])
                time.sleep(0.1)

    def _overdue(self):
        self.look()
        return [f"promise 5: {message} still waits" for message in self.model.overdue()]

    def _untruths(self, bridge):
        rows = bridge.status()
        rules, failing = {row["name"]: row for row in rows if row["kind"] == "rule"}, problems(rows)
        for flow, variant in self.release.items():
            name = rule_name(flow, variant)
            yield from (f"promise 6: {name} {text}" for text in self.model.untruths(flow, rules[name], failing))
        running = {row["name"] for row in rows if row["kind"] == "instance" and row["state"] == "running"}
        if running != self.live.keys():
            yield f"promise 6: status shows the instances {running}"
        stored = [self.model.messages[row.label] for row in self.files["bridge.db"].rows() if row.state != "dead"]
        has_orphans = any(message.flow not in self.release for message in stored)
        is_told = any(row["kind"] == "alert" and row["alert"] == "orphaned" for row in rows)
        if self.live and has_orphans != is_told:
            yield f"promise 6: rows that no rule reads: {has_orphans}; an alert about them: {is_told}"
        if (has_orphans or self.model.dead) and not failing:
            yield "promise 6: the check passes, though messages need a person"

    def _describe(self, bridge):
        with suppress(Exception):
            for row in bridge.status():
                if row["kind"] in ("rule", "alert"):
                    yield f"status: {row['name']}: {row.get('instances', row.get('alert'))}: {row['reason']}"
