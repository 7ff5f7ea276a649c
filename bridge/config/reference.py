"""The config's JSON Schema, made from the settings' own types and descriptions."""

from typing import Any

from pydantic import BaseModel

from bridge import transports
from bridge.config.faults import keys_of
from bridge.config.model import AlertSettings, DaemonSettings, RuleSettings, Store, TopicSettings
from bridge.config.rules import RULE_ONLY_KEYS
from bridge.config.server import ServerSettings
from bridge.steps import STEPS
from bridge.tasks import TASKS

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_UNITS = {
    "duration": (("d", 86400), ("h", 3600), ("m", 60), ("s", 1), ("ms", 0.001)),
    "size": (("MiB", 2**20), ("KiB", 2**10), ("B", 1)),
}


def _table(properties: Schema, *required: str) -> Schema:
    table = {"type": "object", "properties": properties, "additionalProperties": False}
    return table | ({"required": list(required)} if required else {})


def _each(schema: Schema) -> Schema:
    return {"type": "object", "additionalProperties": schema}


def schema_of(model: type[BaseModel]) -> Schema:
    """The model's schema, with inner tables inlined, no nulls (TOML has none), and defaults as users write them."""
    whole = model.model_json_schema()

    def plain(schema: Schema) -> Schema:
        schema = {word: value for word, value in schema.items() if word not in ("title", "gt", "ge", "le")}
        if len(choices := [choice for choice in schema.get("anyOf", []) if choice != {"type": "null"}]) == 1:
            del schema["anyOf"]
            return plain(choices[0] | schema)
        if "$ref" in schema:
            return plain(whole["$defs"][schema.pop("$ref").rpartition("/")[2]] | schema)
        if "properties" in schema:
            schema["properties"] = {name: plain(inner) for name, inner in schema["properties"].items()}
        for word in ("items", "additionalProperties"):
            if isinstance(schema.get(word), dict):
                schema[word] = plain(schema[word])
        if (default := schema.get("default")) in (None, "", [], {}):
            schema.pop("default", None)
        elif units := _UNITS.get(schema.get("x-unit", "")):
            schema["default"] = next(f"{default // size:g}{unit}" for unit, size in units if default >= size)
        return schema

    schema = plain({word: value for word, value in whole.items() if word != "$defs"})
    return schema | {"properties": {name: schema["properties"][name] for name in keys_of(model)}}


def _queue_keys() -> Schema:
    """The keys of all transports together, since a queue that names a connection does not show its transport."""
    keys: Schema = {}
    for kind in dict.fromkeys(filter(None, map(transports.transport, transports.installed()))):
        for name, schema in schema_of(kind)["properties"].items():
            keys.setdefault(name, schema)
            if keys[name].get("default") != schema.get("default"):
                keys[name].pop("default", None)
    return keys


def json_schema() -> Schema:
    queue, keys, settings = {"$ref": "#/definitions/queue"}, _queue_keys(), schema_of(RuleSettings)
    rule_only: dict[str, Schema] = {
        "from": {"anyOf": [_TEXT, queue, _table({"dead": _TEXT}, "dead")]},
        "to": {"anyOf": [_TEXT, queue]},
        "task": {"anyOf": [{"const": "dump"}, *map(schema_of, TASKS.values())]},
        "steps": {"type": "array", "items": {"anyOf": [*map(schema_of, STEPS.values())]}},
        "for_each": {
            "anyOf": [{"type": "array", "items": {"type": ["string", "integer"]}}, _table({"file": _TEXT}, "file")]
        },
    }
    described = {name: schema | {"description": RULE_ONLY_KEYS[name]} for name, schema in rule_only.items()}
    rule = _table(described | settings["properties"], "from") | {"oneOf": [{"required": [w]} for w in ("to", "task")]}
    tables = {
        "store": _table(schema_of(Store)["properties"]),
        "daemon": schema_of(DaemonSettings),
        "connections": _each(_table(keys, "url")),
        "queues": _each(queue),
        "topics": _each(schema_of(TopicSettings)),
        "defaults": settings,
        "rules": _each(rule),
        "alerts": schema_of(AlertSettings),
        "server": schema_of(ServerSettings),
    }
    connection = _TEXT | {"description": "The [connections.NAME] table that holds its url and shared keys"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "queue-bridge config",
        **_table(tables),
        "definitions": {"queue": _table({"connection": connection, **keys})},
    }
