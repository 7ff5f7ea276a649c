"""The table of librdkafka properties that a user may pass through."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema

from bridge.common.secrets import REFERENCE, Secret
from bridge.common.settings import folder_of, key_of

_REASONS = {
    "a record counts as delivered only when every in-sync replica has it": "acks request.required.acks",
    "retries must neither repeat nor reorder records": "enable.idempotence enable.gapless.guarantee queuing.strategy"
    " retries message.send.max.retries transactional.id",
    "every record needs its own confirmation": "delivery.report.only.error",
    "only what is secured may be committed": "enable.auto.commit auto.commit.enable enable.auto.offset.store"
    " offset.store.method",
    "no broker would get the records": "test.mock.num.brokers",
    "the old protocol has neither headers nor topic ids": "api.version.request broker.version.fallback",
    "a topic that is deleted and made again must be noticed": "fetch.error.backoff.ms",
    "the end of a partition must be noticed": "enable.partition.eof",
    "aborted and corrupt records must not be copied": "isolation.level check.crcs",
    "the server's certificate is always verified": "enable.ssl.certificate.verification"
    " ssl.endpoint.identification.algorithm",
    "the bridge manages its place in the group": "group.instance.id group.protocol partition.assignment.strategy",
    "the rule's window bounds the bytes in flight": "queue.buffering.max.kbytes",
    "reading must not create topics, and for writing the broker decides": "allow.auto.create.topics",
    "it is not a setting": "default.topic.config logger log.queue error_cb stats_cb throttle_cb oauth_cb on_commit"
    " on_delivery",
    "use the key url": "bootstrap.servers metadata.broker.list",
    "use the key consumer_group": "group.id",
    "use the key start": "auto.offset.reset",
    "use the keys tls and sasl": "security.protocol sasl.mechanism sasl.mechanisms sasl.username sasl.password",
    "use the key max_message_size": "message.max.bytes",
    "use the key confirm_timeout": "message.timeout.ms delivery.timeout.ms",
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
_SENSITIVE = re.compile(r"password|passphrase|secret|key\.pem|jaas|oauthbearer\.config")


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted linger.ms as a table within a table."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _options(table: Any, info: ValidationInfo) -> dict[str, str | Secret]:
    if not isinstance(table, dict):
        raise ValueError('expected a table such as { "compression.type" = "zstd" }')
    options: dict[str, str | Secret] = {}
    faults = []
    for name, value in _flatten(table):
        # librdkafka takes a topic's properties with this prefix too.
        if reason := REFUSED.get(re.sub(r"^(default\.topic\.config\.|topic\.)+", "", name)):
            faults.append(f"{name} cannot be set: {reason}")
        elif not isinstance(value, str | int | float):
            faults.append(f"{name} must be text, a number, true or false")
        elif REFERENCE.search(str(value)) or _SENSITIVE.search(name):
            options[name] = Secret(str(value), folder_of(info), f"{key_of(info)}.options.{name}")
        else:
            options[name] = str(value).lower() if isinstance(value, bool) else str(value)
    if faults:
        raise ValueError("; ".join(faults))
    return options


Options = Annotated[
    dict[str, Any],
    PlainValidator(_options),
    WithJsonSchema({"type": "object", "additionalProperties": {"type": ["string", "number", "boolean", "object"]}}),
]
