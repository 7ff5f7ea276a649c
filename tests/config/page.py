"""Writes the reference tables of docs/config.md, and the capabilities in docs/transports.md: `make docs`."""

import json
import re
from dataclasses import fields
from pathlib import Path

from bridge.common.settings import Tls
from bridge.config.model import AlertSettings, DaemonSettings, SubscriptionSettings
from bridge.config.reference import json_schema, schema_of
from bridge.config.server import ServerSettings
from bridge.steps import STEPS
from bridge.tasks import TASKS
from bridge.transports import transport
from bridge.transports.queue import Capabilities, Queue

PAGE = Path(__file__).parents[2] / "docs/config.md"
MARK = "<!-- `make docs` writes the rest of this page from the settings. -->\n"
TRANSPORTS_PAGE = PAGE.with_name("transports.md")
SCHEMES = {"ActiveMQ and Artemis": "stomp", "RabbitMQ": "amqp", "Kafka": "kafka", "Database": "postgresql"}
CAPABILITIES = {
    "identity": "A redelivered message is recognised, so a database queue gets exactly one copy",
    "order": "One reader gets the messages in the order in which they were written",
    "exclusive": "A reader never passes a message that an earlier one holds; ordered rules need this and `order`",
    "groups": "Other producers' groups are shown, so a keyed rule needs no `group_by`",
    "backlog": "`status` shows the backlog even while the rule is stopped",
    "wake": "An arrival wakes the rule, which so need not wait for `loop_delay`",
    "cumulative_ack": "Messages behind an unsettled one come again with it, even if they were acknowledged",
}
WORDS = {"string": "text", "boolean": "true, false", "array": "list", "object": "table"}
TLS = schema_of(Tls)["properties"]


def kind(schema):
    if "x-unit" in schema:
        return schema["x-unit"]
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{json.dumps(value)}`" for value in schema.get("enum", [schema.get("const")]))
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(map(kind, schema["anyOf"])))
    return WORDS.get(name := schema.get("type", "object"), name)


def rows(schema, prefix="", without=()):
    for name, key in schema["properties"].items():
        if name in without:
            continue
        default = f"`{json.dumps(key['default'])}`" if "default" in key else ""
        default = "required" if name in schema.get("required", ()) else default
        meaning = key["description"].replace("|", "\\|").replace("$", "\\$").replace("*", "\\*")
        is_tls = key.get("properties") == TLS
        yield f"| `{prefix}{name}` | {'[tls](#tls)' if is_tls else kind(key)} | {default} | {meaning} |"
        if "properties" in key and not is_tls:
            yield from rows(key, f"{prefix}{name}.")
        elif isinstance(each := key.get("additionalProperties"), dict) and "properties" in each:
            yield from rows(each, f"{prefix}{name}.NAME.")


def tables():
    whole, common = json_schema(), schema_of(Queue)["properties"]
    queue = whole["definitions"]["queue"]["properties"]
    yield "[store]", rows(whole["properties"]["store"])
    yield "[daemon]", rows(schema_of(DaemonSettings))
    yield "[queues.NAME] and [connections.NAME]", rows({"properties": {"connection": queue["connection"], **common}})
    for title, scheme in ("ActiveMQ", "stomp"), ("RabbitMQ", "amqp"), ("Kafka", "kafka"):
        yield f"More keys on {title}", rows(schema_of(transport(scheme)), without=common)
    yield "tls", rows(schema_of(Tls))
    yield "[topics.NAME.subscriptions.NAME]", rows(schema_of(SubscriptionSettings))
    yield "[rules.NAME] and [defaults]", rows(whole["properties"]["rules"]["additionalProperties"])
    for noun, kinds in ("task", TASKS), ("step", STEPS):
        for name, model in kinds.items():
            yield f"The {name} {noun}", rows(schema_of(model))
    yield "[alerts]", rows(schema_of(AlertSettings))
    yield "[server]", rows(schema_of(ServerSettings))


def current():
    head = "| Key | Value | Default | Meaning |\n|---|---|---|---|\n"
    sections = (f"\n### {title}\n\n{head}" + "".join(f"{line}\n" for line in lines) for title, lines in tables())
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(sections)


def current_transports():
    lines = [f"| Capability | Means | {' | '.join(SCHEMES)} |", "|---" * (2 + len(SCHEMES)) + "|"]
    for name in (field.name for field in fields(Capabilities)):
        marks = ["Yes" if getattr(transport(scheme).capabilities, name) else "No" for scheme in SCHEMES.values()]
        lines.append(f"| `{name}` | {CAPABILITIES[name]} | {' | '.join(marks)} |")
    text, found = re.subn(r"(?m)^\| Capability \|.*(\n\|.*)*", "\n".join(lines), TRANSPORTS_PAGE.read_text())
    assert found == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(current())
    TRANSPORTS_PAGE.write_text(current_transports())
