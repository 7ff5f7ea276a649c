"""What an operator does on purpose. Each act tells the ledger exactly what it may cost."""

import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime

import psycopg
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from bridge import BridgeError
from tests.chaos.recovery import PATIENCE
from tests.support import eventually


class Changes:
    """The acts overlap with the faults, but not with each other. `faults` has the locks that keep a fault away."""

    def __init__(self, faults):
        self.faults, self.rig = faults, faults.rig
        self._turn = threading.Lock()

    def change(self, changes):
        """Reloads one instance after the other."""
        with self._turn:
            self.rig.amend(changes)
        self._reload_all()

    def _reload_all(self):
        for node in self.rig.nodes:
            self.faults.reload(node, ())

    def deploy(self, first, changes, seconds):
        """Restarts one instance on a release that adds a subscription, and some seconds later the others.

        Messages for that subscription flow while both configs run. The first instance must stay live until the last
        old one has stopped, so no fault may take the store away from it meanwhile.
        """
        rig, faults = self.rig, self.faults
        with self._turn, ExitStack() as protection:
            for lock in faults.store_lock, faults.stall_locks[first.proxies["postgres"]], first.lock:
                protection.enter_context(lock)
            rig.amend(changes, subscription=rig.release.subscription + 1)
            self._restart(first)
            self._await_release([first])
            rig.ledger.subscription = rig.release.subscription
            for flow in rig.flows:
                if flow.destination == "topic":
                    rig.send_to(flow, 30)
            time.sleep(seconds / 4)
            for node in rig.nodes:
                if node is not first:
                    with node.lock:
                        self._restart(node)

    def _restart(self, node):
        node.instance.signal(signal.SIGTERM)
        if status := node.instance.process.wait(PATIENCE):
            self.rig.troubles.append(f"instance {node.name} ended with status {status}")
        node.start()
        node.await_start()

    def _await_release(self, nodes):
        def has_loaded():
            with suppress(BridgeError):  # the store may be down
                row = next(row for row in self.rig.status() if row["name"] == self.rig.release.marker)
                return {node.name for node in nodes} <= row["instances"].keys()

        eventually(has_loaded, PATIENCE, f"{self.rig.release.marker} to be loaded")

    def seek(self, flow, to):
        """`to` is "earliest", "latest", or a fraction that picks one of the times at which messages were sent."""
        rig = self.rig
        with self._turn, self.faults.store_lock, rig.sending["kafka"]:
            batches, end = rig.batches[flow], rig.ledger.accounts[flow.name].sent
            if to == "latest" or not batches:
                to, first = "latest", end
            elif to == "earliest":
                first = batches[0][1]
            else:
                sent_at, first = batches[int(to * len(batches))]
                to = datetime.fromtimestamp(sent_at, UTC).isoformat(timespec="milliseconds")
            rig.ledger.reset(flow, first)
            rig.site.cli("seek", rig.release.rule(flow), "--to", to)

    def reset(self, flow):
        """Resets the group to the earliest offsets with Kafka's own call, while the rule is out of the config."""
        rig, topic = self.rig, self.rig.queue(flow)
        with self._turn:
            self.rig.amend([(flow, "presence")])
            self._reload_all()
            self._await_release(rig.nodes)
            with rig.sending["kafka"]:
                admin = self._admin()
                offsets = [TopicPartition(topic, at, 0) for at in admin.list_topics(topic, 30).topics[topic].partitions]
                group = f"queue-bridge.{topic}"

                def is_reset():  # Kafka refuses while the group has members
                    with suppress(KafkaException):
                        done = admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, offsets)])
                        return not any(partition.error for partition in done[group].result(30).topic_partitions)

                eventually(is_reset, PATIENCE, f"the reset of {group}")
                if rig.batches[flow]:
                    rig.ledger.reset(flow, rig.batches[flow][0][1])
            self.rig.amend([(flow, "presence")])
        self._reload_all()

    def recreate(self, flow):
        """Deletes the topic, makes it again, and at once sends more than it had, so that old offsets seem valid."""
        rig, topic = self.rig, self.rig.queue(flow)
        with self._turn, rig.sending["kafka"]:
            admin, sent = self._admin(), rig.ledger.accounts[flow.name].sent
            held = sent - rig.batches[flow][0][1] if rig.batches[flow] else 0
            admin.delete_topics([topic])[topic].result(PATIENCE)
            eventually(lambda: topic not in admin.list_topics(timeout=30).topics, PATIENCE, "the topic to go")
            rig.ledger.reset(flow, sent)
            rig.batches[flow].clear()
            rig.create_topic(flow)
            rig.send_to(flow, min(held, 500) + 30)

    def _admin(self):
        return AdminClient({"bootstrap.servers": self.rig.brokers["kafka"].bootstrap, "log_level": 0})

    def restore(self, seconds):
        """Copies the store's database, and some seconds later puts the copy in its place, under the live instances."""
        rig, url = self.rig, self.rig.urls["postgres"]
        live = url.rpartition("/")[2]
        with self._turn, self.faults.store_lock:
            with self._store_closed(live) as server:
                backup = rig.ledger.note_backup()
                server.execute(f"CREATE DATABASE {live}_backup TEMPLATE {live} STRATEGY file_copy")
                saved = _labels(f"{url}_backup")
            time.sleep(seconds / 2)
            with self._store_closed(live) as server:
                server.execute(f"ALTER DATABASE {live} RENAME TO {live}_lost")
                server.execute(f"ALTER DATABASE {live}_lost ALLOW_CONNECTIONS true")
                rig.ledger.note_restore(backup, _labels(f"{url}_lost") - saved, _labels(f"{url}_lost", rig.prefix))
                server.execute(f"ALTER DATABASE {live}_backup RENAME TO {live}")
                server.execute(f"DROP DATABASE {live}_lost WITH (FORCE)")

    @contextmanager
    def _store_closed(self, name):
        """Yields a connection to the server, while the store's database has none and takes none."""
        rig, sessions = self.rig, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
        server = psycopg.connect(rig.brokers["postgres"].url, autocommit=True)
        with server, rig.sending["postgres"], rig.receiving["postgres"]:
            server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            eventually(lambda: not server.execute(sessions, [name]).rowcount, PATIENCE, "the store's sessions to end")
            yield server
            server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


def _labels(url, queue="%"):
    """The flow and the number of every message that a database holds, in one queue or in all."""
    with psycopg.connect(url) as connection:
        select = "SELECT substr(body, 1, 50) FROM bridge_messages WHERE queue LIKE %s"
        starts = connection.execute(select, [queue]).fetchall()
    return {b" ".join(start.split(b" ")[:2]) for (start,) in starts}
