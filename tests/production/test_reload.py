import signal

import psutil

from bridge import Message
from tests.support import eventually

TASKS = """
import os

def handle(message):
    with open("seen", "a") as seen:
        seen.write(f"{message.text()} {os.getpid()}\\n")
"""
ECHO = 'task = { command = ["sh", "-c", "echo $WORD >> words"], env = { WORD = "%s" } }'


def rule(name, body='task = { python = "tasks:handle" }'):
    return f'[queues.{name.upper()}]\n[rules.{name}]\nfrom = "{name.upper()}"\n{body}\n'


def worker_of(site, name):
    """The process that runs the rule's task now."""
    before = len(site.lines("seen"))
    site.post(name.upper(), [Message(name)])
    return int(eventually(lambda: site.lines("seen")[before:])[0].split()[1])


def test_only_the_rules_that_changed_restart(site, manager):
    site.write("tasks.py", TASKS)
    site.configure(rule("same") + rule("edited") + rule("gone"))
    instance = site.start()
    before = {name: worker_of(site, name) for name in ("same", "edited", "gone")}
    site.configure("# a comment\n" + rule("new") + rule("same") + rule("edited") + 'mode = "exclusive"')
    assert site.cli("reload", instance.pid).stdout == "reloaded: 1 added, 1 changed, 1 removed\n"
    assert worker_of(site, "same") == before["same"]
    assert worker_of(site, "edited") != before["edited"]
    assert worker_of(site, "new") not in before.values()
    assert not psutil.pid_exists(before["gone"]) and not psutil.pid_exists(before["edited"])
    manager.heard("READY=1", 2)
    assert manager.count("RELOADING=1") == manager.count("MONOTONIC_USEC=") == 1


def test_a_bad_config_fails_the_reload_and_the_old_one_stays(site, manager):
    site.write("tasks.py", TASKS)
    site.configure(rule("work"))
    instance = site.start()
    before = worker_of(site, "work")
    for text, cause in {
        rule("work") + "consumer = 2": "rules.work.consumer: unknown key; did you mean 'consumers'?",
        rule("work", 'task = { python = "tasks:handel" }'): "cannot load tasks:handel",
        "": "has no queues; to stop every rule, stop the service",
        rule("work") + '[store]\nurl = "sqlite:///other.db"': "store: a change here needs a restart",
    }.items():
        site.configure(text)
        assert cause in site.cli("reload", instance.pid, status=2).stderr
        assert cause in instance.log
    manager.heard("reload refused: store")
    manager.heard("READY=1", 5)
    site.configure(rule("work"))
    assert worker_of(site, "work") == before
    assert instance.stop() == 0
    assert "No such process" in site.cli("reload", instance.pid, status=1).stderr


def test_a_reload_follows_secrets_variables_and_for_each_files(site):
    site.configure(
        rule("a", ECHO % "${file:word}")
        + rule("b", 'to = { name = "${TARGET}" }')
        + '[rules.each]\nfor_each = { file = "items" }\nfrom = { name = "{item}" }\ntask = "dump"\n'
        + '[store]\nurl = "sqlite:///${STORE}"'
    )
    site.write("word", "first")
    site.write("items", "X\n")
    site.write("env", "TARGET=OLD\nSTORE=bridge.db\n")
    instance = site.start("--env-file", "env")

    site.write("env", "TARGET=NEW\nSTORE=other.db\n")
    instance.signal(signal.SIGHUP)
    instance.logged("store: a change here needs a restart")

    site.write("word", "second")
    site.write("items", "X\nY\n")
    site.write("env", "TARGET=NEW\nSTORE=bridge.db\n")
    instance.signal(signal.SIGHUP)
    instance.logged('reloaded added=each.Y changed=a,b removed="" unchanged=1')
    site.cli("--env-file", "env", "post", "A", "--body", "x")
    assert eventually(lambda: site.lines("words")) == ["second"]
    assert not (site.folder / "other.db").exists()


def test_a_rotated_broker_password_ends_the_outage(site, rabbitmq, name):
    url = rabbitmq.url.replace(rabbitmq.password, "${file:password}")
    site.configure(rule("copy", f'to = {{ url = "{url}", name = "{name}" }}'))
    site.write("password", "the-old-one")
    site.post("COPY", [Message()])
    instance = site.start()
    instance.logged("outage")
    site.write("password", rabbitmq.password)
    instance.signal(signal.SIGHUP)
    instance.logged("changed=copy")
    site.until("copy", delivered=1, retrying=0)
    assert "the-old-one" not in instance.log and rabbitmq.password not in instance.log


def test_a_refused_reload_keeps_no_variable_of_its_env_file(site):
    site.configure(rule("a", 'task = { command = ["sh", "-c", "echo x$WORD >> words"] }'))
    good = site.path.read_text()
    site.write("env", "")
    instance = site.start("--env-file", "env")
    site.write("env", "WORD=refused\n")
    site.configure(good + "consumer = 2")
    instance.signal(signal.SIGHUP)
    instance.logged("reload refused")
    site.write("env", "")
    site.configure(good + "consumers = 2")
    instance.signal(signal.SIGHUP)
    instance.logged("changed=a")
    site.post("A", [Message()])
    assert eventually(lambda: site.lines("words")) == ["x"]


def test_a_secret_taken_out_of_the_env_file_is_missed_by_the_reload(site):
    site.configure(rule("a", 'task = { command = ["sh", "-c", "echo $W >> words"], env = { W = "${WORD}" } }'))
    site.write("env", "WORD=first\n")
    instance = site.start("--env-file", "env")
    site.write("env", "")
    instance.signal(signal.SIGHUP)
    instance.logged("WORD is not set")
    site.post("A", [Message()])
    assert eventually(lambda: site.lines("words")) == ["first"]
