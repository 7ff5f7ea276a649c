"""Where a run starts and ends. Each is new, and goes away with the round.

A source has `fill(load)` and `left()`. A destination has `arrived()`, cheap enough to poll, and `check(load)`.
`toml` names it in a rule of ours, and `spec` describes it to the other programs.
"""

import json
import sqlite3
import sys
import uuid
import zlib
from contextlib import closing, suppress
from pathlib import Path

import confluent_kafka as kafka
import psycopg
from confluent_kafka.admin import AdminClient
from pika import spec as amqp

from bench.bare import Amqp, Stomp
from bench.load import Load
from bench.programs.tasks import RECORD
from tests.brokers.base import free_port, listening
from tests.brokers.process import wait_until

PROGRAMS = Path(__file__).parent / "programs"
PARTITIONS = 4


class Queue:
    tls = ""

    def __init__(self, url):
        self.url = url  # how the contender gets there
        self.name = f"bench{uuid.uuid4().hex[:10]}"

    @property
    def toml(self):
        return f'{{ url = "{self.url}", name = "{self.name}"{self.tls} }}'

    @property
    def spec(self):
        return {"kind": self.kind, "url": self.url, "name": self.name}

    def check(self, load, parameters=True):
        load.check(self.read(), self.decode if parameters else None)


class ActiveMQ(Queue):
    kind, title = "activemq", "ActiveMQ"

    def __init__(self, lab):
        super().__init__(lab.activemq.url)
        self.openwire = lab.activemq.openwire_url
        self.client = lab.enter(closing(Stomp(self.url)))
        self.names = [self.name]

    @property
    def spec(self):
        return super().spec | {"openwire": self.openwire}

    def fill(self, load):
        for batch in load.batches():
            self.client.publish([(self.names[n % len(self.names)], load.body(n), load.parameters(n)) for n in batch])

    def left(self):
        found = 0
        for name in self.names:
            self.client.subscribe(name, {"browser": "true"})
            while b"\nbrowser:end" not in (frames := self.client.frames())[-1][0]:
                found += len(frames)
            found += len(frames) - 1
            self.client.send(self.client.frame("UNSUBSCRIBE", {"id": name}))
        return found


class RabbitMQ(Queue):
    kind, title = "rabbitmq", "RabbitMQ"

    def __init__(self, lab):
        super().__init__(lab.rabbitmq.url)
        self.client = lab.enter(closing(Amqp(self.url)))
        self.client.call(amqp.Queue.Declare(queue=self.name, durable=True))
        lab.defer(self.client.call, amqp.Queue.Delete(queue=self.name))

    def fill(self, load):
        def properties(n):
            return Amqp.properties(headers=load.parameters(n), message_id=f"order-{n}", content_type="application/json")

        for batch in load.batches():
            self.client.publish(self.name, [(properties(n), load.body(n)) for n in batch])

    def arrived(self):
        return self.client.call(amqp.Queue.Declare(queue=self.name, passive=True)).message_count

    left = arrived

    def read(self):
        total = self.arrived()
        self.client.consume(self.name, 0)
        while self.client.delivered < total:
            yield from ((body, properties) for properties, body in self.client.messages())

    @staticmethod
    def decode(encoded):
        properties = amqp.BasicProperties().decode(encoded)
        assert properties.delivery_mode == 2, "a copy is not persistent"
        return properties.headers


class Kafka(Queue):
    kind, title = "kafka", "Kafka"

    def __init__(self, lab):
        super().__init__(lab.kafka.url)
        self.settings = {"bootstrap.servers": lab.kafka.bootstrap, "log_level": 0}
        lab.kafka.create_topic(self.name, PARTITIONS, {"file.delete.delay.ms": 0})
        lab.defer(self._delete)
        reading = {"group.id": f"queue-bridge.{self.name}", "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        self.client = lab.enter(closing(kafka.Consumer(self.settings | reading | {"fetch.queue.backoff.ms": 10})))
        self.partitions = [kafka.TopicPartition(self.name, at, kafka.OFFSET_BEGINNING) for at in range(PARTITIONS)]
        wait_until(self._served, "the topic's leaders")

    def _served(self):
        with suppress(kafka.KafkaException):
            return self.arrived() == 0

    def _delete(self):
        admin = AdminClient(self.settings)
        admin.delete_topics([self.name])[self.name].result()

    def fill(self, load):
        producer = kafka.Producer(self.settings | {"enable.idempotence": True, "queue.buffering.max.messages": 0})
        for n in range(load.count):
            headers = [(name, str(value)) for name, value in load.parameters(n).items()]
            producer.produce(self.name, load.body(n), f"order-{n}", headers=headers)
        producer.flush()
        assert self.arrived() == load.count, "the backlog is incomplete"

    def arrived(self):
        latest = [kafka.TopicPartition(self.name, at, kafka.OFFSET_END) for at in range(PARTITIONS)]
        return sum(partition.offset for partition in self.client.offsets_for_times(latest, 30))

    def left(self):
        return self.arrived() - sum(max(0, at.offset) for at in self.client.committed(self.partitions, 30))

    def read(self):
        left = self.arrived()
        self.client.assign(self.partitions)
        while left and (records := self.client.consume(min(left, 5000), 30)):
            left -= len(records)
            yield from ((record.value(), record) for record in records)

    @staticmethod
    def decode(record):
        return {name: value.decode(errors="replace") for name, value in record.headers()}


class Postgres(Queue):
    """A queue in a store of ours. Another tool calls `use` to have its own table counted."""

    kind, title = "postgres", "PostgreSQL"
    toml = '"ROWS"'
    config = "[queues.ROWS]"
    table = "bridge_messages"
    query = "SELECT body, parameters FROM bridge_messages"
    decode = staticmethod(json.loads)
    groups = None  # how many the messages are dealt over
    seeded = 0

    def __init__(self, lab):
        super().__init__(lab.database())
        self.client = lab.enter(psycopg.connect(self.url, autocommit=True))

    def use(self, table, columns, parameters="parameters"):
        self.client.execute(f"CREATE TABLE {table} (id bigserial PRIMARY KEY, {columns})")
        self.table, self.query = table, f"SELECT body, {parameters} FROM {table}"

    def fill(self, load):
        with self.client.cursor().copy(
            "COPY bridge_messages (queue, body, parameters, group_key) FROM STDIN BINARY"
        ) as copy:
            copy.set_types(["text", "bytea", "text", "text"])
            for n in range(load.count):
                copy.write_row(
                    ("ROWS", load.body(n), json.dumps(load.parameters(n)), self.groups and str(n % self.groups))
                )
        self.client.execute("ANALYZE bridge_messages")

    def seed(self, count, size=100, **columns):
        """Many rows quickly, with SQL for any more columns; `n` is the row's number."""
        body = f"CAST(rpad(CAST(n AS text), {size}, 'x') AS bytea)"
        columns = {"queue": "'ROWS'", "body": body, "parameters": """'{"n":' || -n || '}'"""} | columns
        self.client.execute(
            f"INSERT INTO bridge_messages ({', '.join(columns)}) "
            f"SELECT {', '.join(columns.values())} FROM generate_series(1, {count}) AS n"
        )
        self.client.execute("VACUUM ANALYZE bridge_messages")
        self.client.execute("CHECKPOINT")
        self.seeded += count

    def arrived(self):
        return self.client.execute(f"SELECT max(id) FROM {self.table}").fetchone()[0] or 0

    def left(self):
        return self.client.execute(f"SELECT count(*) FROM {self.table}").fetchone()[0] - self.seeded

    def read(self):
        return self.client.execute(self.query, binary=True)


class SQLite(Postgres):
    def __init__(self, lab):
        path = lab.folder() / "bridge.db"
        self.url = f"sqlite:///{path}"
        lab.site(store=self.url).cli("schema", "upgrade")
        self.client = lab.enter(closing(sqlite3.connect(path)))

    def fill(self, load):
        rows = ((load.body(n), json.dumps(load.parameters(n))) for n in range(load.count))
        with self.client:
            self.client.executemany("INSERT INTO bridge_messages (queue, body, parameters) VALUES ('ROWS', ?, ?)", rows)

    def read(self):
        return self.client.execute(self.query)


class Task:
    """A function of programs/tasks.py. Each notes its messages in a journal."""

    title = "a Python task"

    def __init__(self, lab, function="note"):
        self.journal = lab.folder() / "journal"
        self.journal.touch()
        self.toml = f'{{ python = "tasks:{function}" }}'
        self.spec = {"kind": "task", "journal": str(self.journal)}

    def arrived(self):
        return self.journal.stat().st_size // RECORD.size

    def records(self):
        """(number, checksum, pid, time) for each message."""
        return list(RECORD.iter_unpack(self.journal.read_bytes()))

    def check(self, load, parameters=True):
        records = self.records()
        load.check_numbers(n for n, *_ in records)
        assert all(checksum == zlib.crc32(load.body(n)) for n, checksum, *_ in records), "a body changed"


class Http(Task):
    def __init__(self, lab):
        super().__init__(lab)
        port = free_port()
        lab.spawn(sys.executable, "-m", "bench.programs.sink", port, env={"BENCH_JOURNAL": self.journal})
        wait_until(lambda: listening(port), "the HTTP server")
        self.toml = f'{{ http = "http://127.0.0.1:{port}/" }}'


class Command(Task):
    """Appends each body, of the usual size, to the journal."""

    SIZE = 1024

    def __init__(self, lab):
        super().__init__(lab)
        self.toml = """{ command = ["sh", "-c", 'exec cat >> "$BENCH_JOURNAL"'] }"""

    def arrived(self):
        return self.journal.stat().st_size // self.SIZE

    def check(self, load, parameters=True):
        bodies = self.journal.read_bytes()
        load.check(((bodies[at : at + self.SIZE], None) for at in range(0, len(bodies), self.SIZE)), None)


def between(source, destination):
    return lambda lab: (source(lab), destination(lab))


def warm(lab, broker):
    """A broker on the JVM is slow at first, which would count against whoever comes first."""
    load = Load(lab.size(60_000))
    with lab.scope():
        if broker == "kafka":
            (topic := Kafka(lab)).fill(load)
            topic.check(load)
        elif broker == "activemq":
            (queue := ActiveMQ(lab)).fill(load)
            queue.client.subscribe(queue.name, {"ack": "client"})
            left = load.count
            while left:
                left -= len(frames := queue.client.frames())
                queue.client.ack(frames[-1][0])
