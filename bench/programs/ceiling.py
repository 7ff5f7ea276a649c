"""The brokers' ceiling: as safe as the contenders, but it passes metadata on as one blob and decodes nothing.

A source yields (messages, acknowledge), where a message is (metadata, body). A destination is a function that returns
once its messages are durable, and runs in a second thread so that reading and writing overlap.
"""

import json
import struct
import sys
import threading
from functools import partial
from queue import Empty, Queue

import confluent_kafka
import psycopg

from bench.bare import Amqp, Stomp
from bench.programs.tasks import record

SOURCE, DESTINATION, PREFETCH = map(json.loads, sys.argv[1:])


def from_activemq(end):
    client = Stomp(end["url"])
    client.subscribe(end["name"], {"ack": "client", "activemq.prefetchSize": PREFETCH})
    while messages := client.frames():
        yield messages, partial(client.ack, messages[-1][0])


def from_rabbitmq(end):
    client = Amqp(end["url"])
    client.consume(end["name"], PREFETCH)
    while messages := client.messages():
        yield messages, partial(client.ack, client.delivered)


def from_kafka(end):
    settings = {"group.id": f"queue-bridge.{end['name']}", "enable.auto.commit": False, "fetch.queue.backoff.ms": 5}
    client = confluent_kafka.Consumer(_kafka(end) | settings | {"auto.offset.reset": "earliest"})
    client.subscribe([end["name"]])
    positions, written = {}, []
    while True:
        while written:  # here, because a commit from another thread waits for ever behind the polling
            client.commit(offsets=written.pop(0))
        if records := client.consume(PREFETCH // 4, 0.005):
            positions |= {record.partition(): record for record in records}
            offsets = [confluent_kafka.TopicPartition(end["name"], at, r.offset() + 1) for at, r in positions.items()]
            # The key stands in for the headers, which cannot be had undecoded.
            yield [(record.key(), record.value()) for record in records], partial(written.append, offsets)


def from_postgres(end):
    reader, writer = (psycopg.connect(end["url"], autocommit=True) for _ in range(2))
    lease = """
        UPDATE jobs SET leased = true WHERE id = ANY (ARRAY(
            SELECT id FROM jobs WHERE id > %s AND NOT leased ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED
        )) RETURNING id, body"""
    last = 0
    while rows := reader.execute(lease, [last, PREFETCH // 4], binary=True).fetchall():
        last = max(rows)[0]
        yield rows, partial(writer.execute, "DELETE FROM jobs WHERE id <= %s", [last])
    threading.Event().wait()


def to_postgres(end):
    cursor = psycopg.connect(end["url"], autocommit=True).cursor()
    first, second = struct.Struct(">hi").pack, struct.Struct(">i").pack

    def write(messages):
        rows = [b"".join((first(2, len(head)), head, second(len(body)), body)) for head, body in messages]
        with cursor.copy("COPY copies (parameters, body) FROM STDIN BINARY") as copy:
            copy.write(b"".join([b"PGCOPY\n\xff\r\n\0" + bytes(8), *rows, b"\xff\xff"]))

    return write


def to_rabbitmq(end):
    client = Amqp(end["url"])
    if SOURCE["kind"] == "rabbitmq":
        return partial(client.publish, end["name"])
    wrap = struct.Struct(">HI3sI").pack  # persistent, with one header of text

    def write(messages):
        wrapped = [(wrap(0x3000, len(head) + 7, b"\1mS", len(head)) + head + b"\2", body) for head, body in messages]
        client.publish(end["name"], wrapped)

    return write


def to_kafka(end):
    settings = {
        "enable.idempotence": True,
        "delivery.report.only.error": True,
        "on_delivery": lambda error, _: print(error, flush=True),
    }
    client = confluent_kafka.Producer(_kafka(end) | settings)
    client.list_topics(end["name"])

    def write(messages):
        for head, body in messages:
            client.produce(end["name"], body, head)
        while len(client):
            client.flush(0.001)

    return write


def to_task(end):
    def write(messages):
        for _, body in messages:
            record(body[6:14], body)

    return write


def _kafka(end):
    return {"bootstrap.servers": end["url"].removeprefix("kafka://")}


def drain(batches, write):
    while True:
        messages, acknowledge = batches.get()
        try:
            while len(messages) < PREFETCH // 4:
                more, acknowledge = batches.get_nowait()
                messages += more
        except Empty:
            pass
        write(messages)
        acknowledge()


batches = Queue(2 if SOURCE["kind"] in ("kafka", "postgres") else 0)
threading.Thread(target=drain, args=(batches, globals()[f"to_{DESTINATION['kind']}"](DESTINATION)), daemon=True).start()
for batch in globals()[f"from_{SOURCE['kind']}"](SOURCE):
    batches.put(batch)
