"""Plain clients, which use none of the bridge's code: what another program would send and see.

Each has `send(queue, messages)`, which returns once all are durable, and `receive(queue, count, timeout)`, which takes
`count` messages, or fewer if none comes for `timeout` seconds. A message to send is a `Plain`, or only its body.
"""

import json
import sqlite3
import time
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count as numbers
from queue import Empty, SimpleQueue
from urllib.parse import urlsplit

import confluent_kafka
import pika
import psycopg
import stomp

PATIENCE = 60
BATCH = 1000


@dataclass
class Plain:
    body: bytes | str | None = b""  # a str is a TextMessage on STOMP; what is received is never one
    headers: dict = field(default_factory=dict)  # all of a STOMP frame's; a row's parameters
    properties: dict = field(default_factory=dict)  # AMQP properties; a record's key and timestamp; other columns

    @property
    def data(self):
        return self.body.encode() if isinstance(self.body, str) else self.body


def _plain(messages):
    return [message if isinstance(message, Plain) else Plain(message) for message in messages]


class ActiveMQClient:
    prefix = "/queue/"
    sending = ()
    subscribing = (("activemq.prefetchSize", BATCH),)

    def __init__(self, url):
        self.url = url

    def send(self, queue, messages):
        self.send_each({queue: messages})

    def send_each(self, messages_by_queue):
        """In transactions, since the broker would otherwise sync its journal for each message."""
        frames = [(queue, message) for queue, messages in messages_by_queue.items() for message in _plain(messages)]
        with self._connect() as (connection, events):
            for start in range(0, len(frames), BATCH):
                common = {"persistent": "true", "transaction": connection.begin(), **dict(self.sending)}
                for queue, message in frames[start : start + BATCH]:
                    length = {} if isinstance(message.body, str) else {"content-length": len(message.body)}
                    connection.send(self.prefix + queue, message.data, headers=common | length | message.headers)
                connection.commit(common["transaction"], receipt="committed")
                events.receipt()

    def receive(self, queue, count, timeout=10):
        taken = []
        with self._connect() as (connection, events):
            connection.subscribe(self.prefix + queue, "plain", "client-individual", dict(self.subscribing))
            while len(taken) < count and (frame := events.message(timeout)):
                connection.ack(frame.headers["ack"])
                taken.append(Plain(frame.body or b"", frame.headers))
            connection.unsubscribe("plain", receipt="acknowledged")
            events.receipt()
        return taken

    @contextmanager
    def _connect(self):
        url, events = urlsplit(self.url), _StompEvents()
        connection = stomp.Connection12([(url.hostname, url.port)], auto_decode=False, auto_content_length=False)
        connection.set_listener("", events)
        connection.connect(url.username, url.password, wait=True)
        try:
            yield connection, events
        finally:
            connection.disconnect()


class ArtemisClient(ActiveMQClient):
    prefix = ""
    sending = (("destination-type", "ANYCAST"),)
    subscribing = (("subscription-type", "ANYCAST"), ("consumer-window-size", 2**20))


class _StompEvents(stomp.ConnectionListener):
    def __init__(self):
        self._messages, self._answers = SimpleQueue(), SimpleQueue()
        self.on_message = self._messages.put
        self.on_receipt = self.on_error = self._answers.put

    def message(self, timeout):
        try:
            return self._messages.get(timeout=timeout)
        except Empty:
            return None

    def receipt(self):
        frame = self._answers.get(timeout=PATIENCE)
        assert frame.cmd == "RECEIPT", frame.headers


class RabbitMQClient:
    """A missing queue is declared durable, with `arguments`."""

    def __init__(self, url, arguments=None):
        self.url, self.arguments = url, arguments

    def send(self, queue, messages):
        """In transactions, since a blocking channel would wait for each confirm."""
        with self.channel(queue) as channel:
            channel.tx_select()
            for number, message in enumerate(_plain(messages), 1):
                fields = {"delivery_mode": 2, "headers": message.headers or None, **message.properties}
                channel.basic_publish("", queue, message.data, pika.BasicProperties(**fields))
                if number % BATCH == 0:
                    channel.tx_commit()
            channel.tx_commit()

    def receive(self, queue, count, timeout=10):
        taken = []
        with self.channel(queue) as channel:
            channel.basic_qos(prefetch_count=min(count, BATCH))
            for method, properties, body in channel.consume(queue, inactivity_timeout=timeout):
                if method:
                    fields = {name: value for name, value in vars(properties).items() if value is not None}
                    taken.append(Plain(body, fields.pop("headers", {}), fields))
                    last = method.delivery_tag
                if not method or len(taken) == count:
                    break
                if len(taken) % (BATCH // 2) == 0:
                    channel.basic_ack(last, multiple=True)
                    last = None
            channel.cancel()
            if taken and last:
                channel.basic_ack(last, multiple=True)
        return taken

    @contextmanager
    def channel(self, queue=None):
        with pika.BlockingConnection(pika.URLParameters(self.url)) as connection:
            channel = connection.channel()
            try:
                if queue:
                    channel.queue_declare(queue, passive=True)
            except pika.exceptions.ChannelClosedByBroker:
                channel = connection.channel()
                channel.queue_declare(queue, durable=True, arguments=self.arguments)
            yield channel


class KafkaClient:
    """Reads a topic from its start, and goes on from where this object last stopped."""

    def __init__(self, url):
        self.url = url
        self._settings = {"bootstrap.servers": urlsplit(url).netloc, "log_level": 0}
        self._offsets = {}

    def send(self, queue, messages):
        errors = []
        # One request at a time keeps the order. An idempotent producer would wait half a second for its id.
        settings = {"max.in.flight": 1, "partitioner": "murmur2_random", "message.max.bytes": 10**8}
        producer = confluent_kafka.Producer(self._settings | settings, on_delivery=lambda e, _: e and errors.append(e))
        producer.list_topics(queue, PATIENCE)  # or a new producer waits up to a second before it looks for the topic
        for number, message in enumerate(_plain(messages), 1):
            producer.produce(queue, message.data, headers=message.headers, **message.properties)
            if number % (10 * BATCH) == 0:
                producer.flush(PATIENCE)
        assert not producer.flush(PATIENCE) and not errors, errors[:3]

    def receive(self, queue, count, timeout=10):
        taken, deadline = [], time.monotonic() + timeout
        settings = {"group.id": str(uuid.uuid4()), "enable.auto.commit": False, "fetch.wait.max.ms": 50}
        with closing(confluent_kafka.Consumer(self._settings | settings)) as consumer:
            while not (partitions := consumer.list_topics(queue, PATIENCE).topics[queue].partitions):
                if time.monotonic() > deadline:
                    return []
                time.sleep(0.05)
            starts = {at: self._offsets.get((queue, at), confluent_kafka.OFFSET_BEGINNING) for at in partitions}
            consumer.assign([confluent_kafka.TopicPartition(queue, *start) for start in starts.items()])
            while len(taken) < count and (record := consumer.poll(timeout)) is not None:
                assert not record.error(), record.error()
                self._offsets[queue, record.partition()] = record.offset() + 1
                fields = {"key": record.key(), "timestamp": record.timestamp()[1], "partition": record.partition()}
                taken.append(Plain(record.value(), dict(record.headers() or ()), fields))
        return taken


class RowClient:
    """PostgreSQL or SQLite, by the url. The tables must exist: `queue-bridge schema upgrade` makes them."""

    _COLUMNS = ("group_key", "message_id", "correlation_id", "content_type")

    def __init__(self, url):
        self.url = url
        self._mark = "?" if url.startswith("sqlite") else "%s"

    def send(self, queue, messages):
        columns = ("queue", "body", "parameters", *self._COLUMNS)
        insert = f"INSERT INTO bridge_messages ({', '.join(columns)}) VALUES ({', '.join([self._mark] * len(columns))})"
        rows = [(queue, m.data, json.dumps(m.headers), *map(m.properties.get, self._COLUMNS)) for m in _plain(messages)]
        with self.connect() as connection:
            connection.cursor().executemany(insert, rows)

    def receive(self, queue, count, timeout=10):
        # Without statistics, PostgreSQL may run the subquery of an IN once for each row. It builds an array only once.
        among = "IN (SELECT id FROM " if self.url.startswith("sqlite") else "= ANY(ARRAY"
        delete = f"""
            DELETE FROM bridge_messages WHERE id {among}(
                SELECT id FROM bridge_messages WHERE queue = {self._mark} AND state = 'ready' AND claim IS NULL
                ORDER BY id LIMIT {self._mark}
            )) RETURNING id, body, parameters, {", ".join(self._COLUMNS)}"""
        taken, deadline = [], time.monotonic() + timeout
        with self.connect() as connection:
            for tries in numbers():
                rows = sorted(connection.execute(delete, (queue, count - len(taken))).fetchall())
                connection.commit()
                for _, body, parameters, *others in rows:
                    taken.append(Plain(body, json.loads(parameters), dict(zip(self._COLUMNS, others, strict=True))))
                    deadline = time.monotonic() + timeout
                if len(taken) == count or time.monotonic() > deadline:
                    return taken
                time.sleep(min(0.01 * tries, 0.1))

    @contextmanager
    def connect(self):
        path = self.url.removeprefix("sqlite:///")
        connection = psycopg.connect(self.url) if path == self.url else sqlite3.connect(path, timeout=PATIENCE)
        with closing(connection):
            yield connection
            connection.commit()
