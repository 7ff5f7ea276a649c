import os
import signal
import subprocess
import time
from contextlib import closing

import confluent_kafka
import psutil
import pytest

from bridge import Message
from bridge.daemon import instance as daemon
from tests.brokers import Proxy
from tests.clients import ActiveMQClient, KafkaClient, RabbitMQClient, RowClient
from tests.site import COMMAND
from tests.support import eventually

QUICK = '[daemon]\nstop_timeout = "500ms"\n'
LIMIT = 0.5 + daemon.CLOSE_WITHIN + daemon.SIGN_OFF_WITHIN + daemon.EXIT_WITHIN + 5  # as the unit allows, and less
TASKS = """
import os, signal, subprocess, time

def hang(message):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    open("python", "w").close()
    time.sleep(600)

def slow(message):
    open("begun", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)

def note(message):
    with open("seen", "a") as seen:
        seen.write(message.text() + "\\n")
    if not os.path.exists("hurry"):
        time.sleep(0.05)
"""
HUNG = """
[queues.A]
[queues.B]
[rules.python]
from = "A"
task = { python = "tasks:hang" }
[rules.command]
from = "B"
task = { command = ["sh", "-c", "trap '' TERM; sleep 600 & touch command; wait"] }
"""


def start_hung(site, config):
    site.write("tasks.py", TASKS)
    site.configure(config)
    for queue in "AB":
        site.post(queue, [Message(queue)])
    instance = site.start()
    eventually(lambda: (site.folder / "python").exists() and (site.folder / "command").exists())
    return instance, psutil.Process(instance.pid).children(recursive=True)


def lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_hung_tasks_are_killed_and_their_messages_handed_back(site):
    instance, children = start_hung(site, QUICK + HUNG)
    assert instance.stop(LIMIT) == 0
    assert len(children) >= 4
    eventually(lambda: not any(map(lives, children)), 5)
    assert [(m.text(), m.attempt) for queue in "AB" for m in site.peek(queue)] == [("A", 1), ("B", 1)]


def test_a_second_interrupt_does_not_wait(site, manager):
    instance, children = start_hung(site, '[daemon]\nstop_timeout = "10m"\n' + HUNG)
    instance.signal(signal.SIGINT)
    manager.heard("EXTEND_TIMEOUT_USEC=613000000")
    instance.signal(signal.SIGINT)
    assert instance.process.wait(LIMIT) == 0
    eventually(lambda: not any(map(lives, children)), 5)


def test_a_stop_overtakes_a_reload_that_waits_for_a_task(site, manager):
    instance, children = start_hung(site, '[daemon]\nstop_timeout = "2s"\n' + HUNG)
    site.configure(HUNG + "consumers = 2")
    instance.signal(signal.SIGHUP)
    manager.heard("RELOADING=1")
    (site.folder / "command").unlink()
    assert instance.stop(LIMIT) == 0
    eventually(lambda: not any(map(lives, children)), 5)
    assert not (site.folder / "command").exists()


def test_a_task_in_flight_finishes(site, manager):
    site.write("tasks.py", TASKS)
    site.configure('[queues.A]\n[rules.r]\nfrom = "A"\ntask = { python = "tasks:slow" }')
    site.post("A", [Message()])
    instance = site.start()
    eventually((site.folder / "begun").exists)
    instance.signal(signal.SIGTERM)
    manager.heard("STOPPING=1")
    site.write("go", "")
    assert instance.process.wait(LIMIT) == 0
    assert site.row("r")["delivered"] == 1 and not site.peek("A")


def test_output_that_nobody_reads_does_not_hold_the_stop(site):
    site.configure(QUICK + '[queues.A]\n[rules.r]\nfrom = "A"\ntask = { dump = true, format = "json" }')
    site.post("A", [Message("x" * 10**6)])
    reader, writer = os.pipe()
    with subprocess.Popen([COMMAND, "run"], cwd=site.folder, stdout=writer, stderr=subprocess.PIPE) as process:
        try:
            os.read(reader, 1)
            process.terminate()
            assert process.wait(LIMIT) == 0, process.stderr.read()
        finally:
            process.kill()
            os.close(reader)
            os.close(writer)
    assert len(site.peek("A")) == 1


def test_silent_servers_hold_neither_the_stop_nor_the_watchdog(site, manager, postgres, activemq, rabbitmq, name):
    """One instance meets the silence while it works and reloads, and another while it starts."""
    with Proxy(postgres.port) as store, Proxy(activemq.port) as stomp, Proxy(rabbitmq.port) as amqp:
        site.store_url = postgres.database().replace(str(postgres.port), str(store.port))
        urls = [b.url.replace(str(b.port), str(proxy.port)) for b, proxy in ((activemq, stomp), (rabbitmq, amqp))]
        config = QUICK + "".join(
            f'[rules.to{at}]\nfrom = "Q{at}"\nto = {{ url = "{url}", name = "{name}" }}\n'
            f'[rules.from{at}]\nfrom = {{ url = "{url}", name = "{name}" }}\ntask = "dump"\n[queues.Q{at}]\n'
            for at, url in enumerate(urls)
        )
        site.configure(config)
        working = site.start()
        for at in range(2):
            site.post(f"Q{at}", [Message()])
            site.until(f"from{at}", delivered=1)
        for proxy in stomp, amqp:
            proxy.stall()
        for at in range(2):
            site.post(f"Q{at}", [Message()])
            site.until(f"to{at}", state="running")
        store.stall()
        site.configure(config + '[rules.added]\nfrom = { name = "X" }\ntask = "dump"')
        working.signal(signal.SIGHUP)
        manager.heard("RELOADING=1")
        manager.heard("WATCHDOG=1", manager.count("WATCHDOG=1") + 2, timeout=10)
        del site.env["NOTIFY_SOCKET"]
        starting = site.start(wait=False)
        eventually(lambda: psutil.Process(starting.pid).net_connections())
        began = time.monotonic()
        for instance in working, starting:
            instance.signal(signal.SIGTERM)
        assert [i.process.wait(began + LIMIT - time.monotonic()) for i in (working, starting)] == [0, 0]


def test_a_silent_kafka_holds_no_stop_and_loses_nothing(site, kafka, name):
    if not hasattr(kafka, "proxy"):
        pytest.skip("Kafka runs in a container")
    far, client = f"kafka://{kafka.host}:{kafka.proxy.port}", KafkaClient(kafka.url)
    site.write("tasks.py", TASKS)
    site.configure(f"""{QUICK}
        [rules.source]
        from = {{ url = "{far}", name = "{name}in" }}
        task = {{ python = "tasks:note" }}
        [rules.destination]
        from = "OUT"
        to = {{ url = "{far}", name = "{name}out" }}
        [queues.OUT]
        """)
    for topic in "in", "out":
        kafka.create_topic(name + topic)
    client.send(f"{name}in", [str(n) for n in range(2000)])
    site.post("OUT", [Message("before")])
    instances = [site.start("--rule", rule, wait=False) for rule in ("source", "destination")]
    site.until("destination", delivered=1)
    eventually(lambda: site.lines("seen"))
    kafka.proxy.stall()
    try:
        site.post("OUT", [Message(str(n)) for n in range(100)])
        before = len(site.lines("seen"))
        eventually(lambda: len(site.lines("seen")) > before + 2)  # so there are offsets to commit
        with RowClient(f"sqlite:///{site.folder}/bridge.db").connect() as store:  # status would wait for Kafka
            eventually(lambda: store.execute("SELECT 1 FROM bridge_messages WHERE claim IS NOT NULL").fetchall())
        deadline = time.monotonic() + LIMIT
        for instance in instances:
            instance.signal(signal.SIGTERM)
        assert [instance.process.wait(deadline - time.monotonic()) for instance in instances] == [0, 0]
    finally:
        kafka.proxy.resume()
        kafka.proxy.cut()
    assert [(message.text(), message.attempt) for message in site.peek("OUT")] == [(str(n), 1) for n in range(100)]
    settings = {"bootstrap.servers": kafka.bootstrap, "group.id": f"queue-bridge.{name}in"}
    with closing(confluent_kafka.Consumer(settings)) as consumer:
        (position,) = consumer.committed([confluent_kafka.TopicPartition(f"{name}in", 0)], 30)
    seen = site.lines("seen")
    assert seen == [str(n) for n in range(len(seen))] and position.offset <= len(seen) < 2000


@pytest.mark.parametrize("kind", ["database", "activemq", "rabbitmq", "kafka"])
def test_clean_stops_and_reloads_under_load_make_no_duplicates(site, request, rabbitmq, name, kind):
    if kind == "database":
        client, url = RowClient(f"sqlite:///{site.folder}/bridge.db"), ""
    else:
        broker = request.getfixturevalue(kind)
        client = {"activemq": ActiveMQClient, "rabbitmq": RabbitMQClient, "kafka": KafkaClient}[kind](broker.url)
        url = f'url = "{broker.url}", '

    def configure(version):
        site.configure(f"""
            [defaults]
            retry = {{ attempts = {version} }}
            [rules.task]
            from = {{ {url}name = "{name}t" }}
            task = {{ python = "tasks:note" }}
            consumers = 2
            [rules.copy]
            from = {{ {url}name = "{name}c" }}
            to = {{ url = "{rabbitmq.url.replace(str(rabbitmq.port), str(slow.port))}", name = "{name}" }}
            """)

    def moving():
        """Waits for fresh progress, so that the signal which follows meets messages in flight."""
        before = len(site.lines("seen"))
        eventually(lambda: len(site.lines("seen")) > before + 5, what=lambda: f"progress:\n{instance.log}")
        client.send(f"{name}c", more := [str(len(copies) + n).encode() for n in range(600)])
        copies.extend(more)

    site.write("tasks.py", TASKS)
    tasks, copies, plain = [str(n) for n in range(2000)], [], RabbitMQClient(rabbitmq.url)
    with Proxy(rabbitmq.port, delay=0.03) as slow:
        configure(1)
        if kind == "database":
            site.cli("schema", "upgrade")
        if kind == "kafka":
            for topic in "tc":
                broker.create_topic(name + topic, partitions=3)
        client.send(f"{name}t", tasks)
        instance = site.start()
        moving()
        configure(2)
        instance.signal(signal.SIGHUP)
        instance.logged("changed=copy,task")
        moving()
        assert instance.stop() == 0
        assert len(site.lines("seen")) < len(tasks)
        site.write("hurry", "")
        site.drain()
    assert sorted(site.lines("seen")) == sorted(tasks)
    assert sorted(message.body for message in plain.receive(name, len(copies))) == sorted(copies)
    assert not plain.receive(name, 1, timeout=0.1)
