"""The keys of a RabbitMQ queue, and the checks that need no server."""

import re
from typing import Literal

from pydantic import Field, field_validator

from bridge.common.settings import Duration, Size, Text, Tls
from bridge.expressions import TemplateField
from bridge.transports.queue import Capabilities, Driver, Queue, Role


class RabbitMQSettings(Queue):
    capabilities = Capabilities(order=True, exclusive=True, backlog=True, wake=True)
    driver = Driver("pika", "queue-bridge")

    tls: Tls | None = Field(None, description="Certificates for an amqps:// url")
    exchange: Text = Field("", description="Publish to this exchange; a source binds its queue to it")
    exchange_type: Text = Field("", description="Create a missing exchange with this type: direct, topic, fanout...")
    routing_key: TemplateField | None = Field(
        None, description="Fixed, or a template with {JMESPath}; default: the name"
    )
    binding_keys: tuple[Text, ...] = Field((), description="What a source binds with; default: the routing key")
    create: bool = Field(True, description="Create the queue, durable, if it is missing")
    queue_type: Literal["classic", "quorum"] = Field("classic", description="The type of a queue that is created")
    arguments: dict[str, bool | int | Text] = Field(
        {}, description="Further arguments of a queue that is created, such as x-max-length"
    )
    delivery_limit: int | None = Field(
        None,
        ge=-1,
        description="Write 0 if a policy gives this quorum queue that limit, so that nothing is prefetched; "
        "no other value is relied on, since a policy can lower a limit at any time",
    )
    heartbeat: Duration = Field(10.0, description="Silence for 5 s longer than this can end a connection")
    confirm_timeout: Duration = Field(60.0, description="How long to wait for the broker's next confirmation")
    max_message_size: Size = Field(
        16 * 2**20, description="The broker's limit on a body; a larger message becomes a dead letter"
    )

    @field_validator("name", "exchange", "binding_keys")
    @classmethod
    def _short(cls, value: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if any(len(text.encode()) > 255 for text in ([value] if isinstance(value, str) else value)):
            raise ValueError("RabbitMQ allows 255 bytes at most")
        return value

    @field_validator("heartbeat", "confirm_timeout")
    @classmethod
    def _seconds(cls, seconds: float) -> float:
        if not 1 <= seconds <= 3600:
            raise ValueError('expected "1s" to "1h"')
        return seconds

    @property
    def route(self) -> str:
        """The routing key if it is fixed, or else its template."""
        if self.routing_key is None:
            return self.name
        return self.routing_key.text if self.is_templated else self.routing_key.texts[0]

    @property
    def is_templated(self) -> bool:
        return self.routing_key is not None and not self.routing_key.is_fixed

    @property
    def is_direct(self) -> bool:
        """Does a destination publish straight to the queue `name`?"""
        return not self.exchange and self.route == self.name

    @property
    def bindings(self) -> tuple[str, ...]:
        """The keys with which a source binds its queue to `exchange`."""
        return (self.binding_keys or (self.route,)) if self.exchange else ()

    def faults(self, role: Role) -> list[str]:
        source, arguments = role == "source", self.arguments
        is_quorum = arguments.get("x-queue-type", self.queue_type) == "quorum"
        unprefixed = ", ".join(name for name in arguments if not name.startswith("x-"))
        checks = (
            (self.tls and self.url.scheme != "amqps", "tls is set, but the url is not amqps://, so none would be used"),
            (not self.name and (source or self.is_direct), "name is empty"),
            (self.exchange_type and not self.exchange, "exchange_type needs an exchange"),
            (self.binding_keys and not self.exchange, "binding_keys needs an exchange"),
            (unprefixed, f"RabbitMQ would ignore the arguments {unprefixed}: their names must start with x-"),
            (
                source and arguments.get("x-queue-type") == "stream",
                "a stream cannot be a source, since it keeps no position for the rule",
            ),
            (
                is_quorum and arguments.get("x-overflow") == "reject-publish-dlx",
                'a quorum queue drops its oldest message under "reject-publish-dlx"; use x-overflow = "reject-publish"',
            ),
            (
                arguments.get("x-delivery-limit") == 0,
                "x-delivery-limit = 0 discards a message at its first return; leave it out for no limit",
            ),
            (
                source and self.exchange and self.is_templated and not self.binding_keys,
                "a source cannot bind with a templated routing_key; give binding_keys",
            ),
            (
                not source and not self.is_templated and len(self.route.encode()) > 255,
                "routing_key is longer than the 255 bytes that RabbitMQ allows",
            ),
        )
        return [f"{self.key}: {fault}" for found, fault in checks if found]

    def needs_subscribing(self) -> bool:
        return bool(self.exchange)

    def place(self, role: Role) -> str:
        server = re.sub(r":567[12]\b|/(%2[Ff])?$", "", str(self.url))  # drops the default port and vhost
        if role == "destination" and self.exchange:
            return f"{server} exchange {self.exchange} {self.route}"
        return f"{server} {self.name if role == 'source' else self.route}"
