"""Moving many queues with one rule, and watching it."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import psutil

from tests.across.places import numbered, rule
from tests.site import COMMAND


def test_one_rule_moves_300_queues_in_little_memory_over_few_connections(site, at, name):
    source, target = at("activemq"), at("rabbitmq")
    contents = {f"{name}.{queue}": [b"%d %s" % (queue, body) for body in numbered(20)] for queue in range(300)}
    site.write("queues.txt", "\n".join(contents))
    site.configure(rule("migrate", source.table("{item}"), to=target.table("{item}"), for_each={"file": "queues.txt"}))
    source.client.send_each(contents)

    instance = site.start("--drain", wait=False)
    process, memory, connections = psutil.Process(instance.pid), 0, 0
    while instance.process.poll() is None:
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            memory = max(memory, process.memory_info().rss)
            connections = max(connections, len(process.net_connections()))
            instance.process.wait(0.1)
    assert instance.process.returncode == 0, instance.log
    assert 0 < memory < 300e6 and 0 < connections <= 20

    with target.client.channel() as channel:
        counts = {channel.queue_declare(queue, passive=True).method.message_count for queue in contents}
        assert counts == {20}
        for queue, bodies in contents.items():
            assert [channel.basic_get(queue, auto_ack=True)[2] for _ in bodies] == bodies
            channel.queue_delete(queue)
    assert not source.client.receive(f"{name}.*", 1, timeout=0.5)


def test_a_drain_shows_progress_on_a_terminal_and_only_there(site, at, name):
    rabbit = at("rabbitmq")
    site.configure(rule("copy", rabbit.table(name), to=rabbit.table(name + "out"), rate_limit="100/s"))
    rabbit.client.send(name, numbered(250))
    ours, theirs = pty.openpty()
    env, shown = site.env | {"TERM": "xterm", "COLUMNS": "100"}, b""
    with subprocess.Popen(
        [COMMAND, "run", "--drain"], stdout=subprocess.PIPE, stderr=theirs, env=env, cwd=site.folder
    ) as run:
        os.close(theirs)
        with open(ours, "rb", 0) as terminal, suppress(OSError):  # how Linux tells that the other side has closed
            while data := terminal.read(4096):
                shown += data
        assert (run.stdout.read(), run.wait()) == (b"", 0)
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())
    steps = [(int(done), int(total)) for done, total in re.findall(r"draining .*? (\d+)/(\d+) ", text)]
    assert steps[-1] == (250, 250) and any(0 < done < 250 for done, _ in steps), steps
    assert all(230 < total < 270 for _, total in steps), steps
    assert "draining" not in site.drain().stderr
