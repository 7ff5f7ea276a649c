"""One `run --serve` for all the tests that can share it; each has queues or ids of its own."""

import pytest

from bridge import Message
from tests.site import Site
from tests.support import eventually
from tests.web.client import Served, tokens

TASKS = """
from bridge import Reject

def handle(message):
    if "error" in message.parameters:
        raise Reject(message.parameters["error"])
    if b'"qty":-' in message.body:
        raise Reject("the quantity is negative")
    if message.parameters.get("fail_first") and message.attempt == 1:
        raise RuntimeError("not yet")
    with open("done", "a") as file:
        file.write(f"{message.id} {message.body!r} {message.parameters!r}\\n")
"""
CONFIG = f"""
[queues.IN]
[queues.CLOSED]
[queues.WORK]
[queues."<b>odd</b> & queue"]
[topics.NEWS]
subscriptions.ALL = {{}}
subscriptions.VIP = {{ filter = "tier = 'gold'" }}

[rules.work]
from = "WORK"
task = {{ python = "tasks:handle" }}
retry = {{ delay = "1h" }}

[server]
max_body = "52MB"
{tokens("IN", "NEWS", "WORK", "<b>odd</b> & queue")}
"""


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("served"))
    site.write("tasks.py", TASKS)
    site.configure(CONFIG)
    yield Served(site, "--serve", command="run")
    site.close()


@pytest.fixture
def fail(served):
    """Posts messages that fail, and returns them as the API lists them."""

    def fail(*messages, path="/dead"):
        served.site.post("WORK", messages)

        def listed():
            found = served.api(f"{path}?limit=1000")["messages"]
            found = [item for item in found if item["id"] in {message.id for message in messages}]
            return len(found) == len(messages) and found

        return eventually(listed)

    return fail


def rejected(id, error, body=b"x", **fields):
    return Message(body, {"error": error}, id, **fields)


def delivered(served, id):
    return eventually(lambda: [line for line in served.site.lines("done") if line.startswith(f"{id} ")])
