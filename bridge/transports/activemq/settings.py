"""The keys of a queue or topic on ActiveMQ."""

import re
from typing import Literal

from pydantic import Field

from bridge.common.settings import Duration, Size, Text, Tls
from bridge.message import MAX_BODY
from bridge.transports.activemq import groups
from bridge.transports.queue import Capabilities, Driver, Queue, Role

NOT_ENCRYPTED = "tls is set, but a stomp:// url is not encrypted; write stomp+ssl://"
# The brokers read these as lists, wildcards or options, and trim outer spaces.
_UNSAFE_NAME = re.compile(r"[,*>#?\x00-\x1f]|^[\s/]|\s$|^$")
_URI = re.compile(r"(queue|topic|temp-queue|temp-topic)://(.*)")


class ActiveMQSettings(Queue):
    capabilities = Capabilities(identity=True, order=True, exclusive=True, wake=True)
    driver = Driver("stomp", "queue-bridge")

    tls: Tls | None = Field(None, description="Certificates for stomp+ssl; default: trust the system's CAs")
    topic: Text | None = Field(None, description="A topic on the broker, in place of a queue")
    subscription: Text | None = Field(None, description="Name of the durable subscription that reads the topic")
    client_id: Text | None = Field(
        None, description="JMS client id that owns the subscription; default: queue-bridge.TOPIC.SUBSCRIPTION"
    )
    heartbeat: Duration = Field(
        10.0, ge=0.5, description="Time between heartbeats; a connection that is silent for three is broken"
    )
    send_timeout: Duration = Field(
        30.0, gt=0, description="How long the broker may leave messages unconfirmed before that is an outage"
    )
    max_message_size: Size = Field(
        MAX_BODY, description="A larger message, headers included, is not sent and becomes a dead letter"
    )
    empty_messages: Literal["hold", "deliver"] = Field(
        "hold",
        description="What to do with a JMS message that shows no body and may be a StreamMessage (on Artemis, an "
        'ObjectMessage too): "hold" leaves it on the broker, "deliver" takes it as empty and loses any such content',
    )
    verify_text: bool = Field(
        True,
        description="On Artemis, ask the broker whether each text from JMS is one, which takes the manage permission. "
        "With false, a StreamMessage can be copied as garbled text",
    )
    verify_routing: bool = Field(
        True,
        description="On Artemis, ask the broker before each commit whether a queue takes every message, which takes "
        "the manage permission. With false, a message that no queue takes is lost",
    )

    @property
    def physical_name(self) -> str:
        return self.name.removeprefix("/queue/") if self.topic is None else self.topic.removeprefix("/topic/")

    @property
    def owner(self) -> str:
        """The client id under which the broker keeps the durable subscription."""
        return self.client_id or self.default_owner

    @property
    def default_owner(self) -> str:
        return f"queue-bridge.{self.physical_name}.{self.subscription}"

    def address(self, is_artemis: bool = False) -> str:
        """The value of the `destination` header."""
        prefix = "" if is_artemis else "/queue/" if self.topic is None else "/topic/"
        return prefix + self.physical_name

    def former_place(self, is_artemis: bool) -> str:
        """How a message's identity starts in the receipts that release 0.1.0 wrote."""
        return f"{self.address(is_artemis)} {self.owner}" if self.subscription else self.address(is_artemis)

    def group_by_fault(self, expression: str) -> str | None:
        return groups.fault(expression)

    def faults(self, role: Role) -> list[str]:
        faults = []
        if self.topic is None and self.name.startswith("/topic/"):
            faults.append(f"name {self.name!r} is a topic; write topic = {self.name.removeprefix('/topic/')!r}")
        elif _UNSAFE_NAME.search(self.physical_name):
            faults.append(
                f"{'name' if self.topic is None else 'topic'} {self.physical_name!r} must name one destination: "
                "no , * > # ? or control character, no / in front and no space at either end"
            )
        elif fault := self._name_fault(role):
            faults.append(fault)
        if self.topic is not None and self.label and self.name not in ("", self.label, self.topic):
            faults.append(f"name {self.name!r} has no effect beside topic {self.topic!r}; write one of the two")
        if self.topic is None and (self.subscription or self.client_id):
            faults.append("subscription and client_id need a topic")
        if self.topic is not None and role == "source" and not self.subscription:
            faults.append("a topic keeps nothing while the bridge is away; name a durable subscription to read it")
        if self.topic is not None and not self.owner.isprintable():
            faults.append("subscription and client_id cannot hold control characters")
        if self.tls and str(self.url).lower().startswith("stomp://"):
            faults.append(NOT_ENCRYPTED)
        return faults

    def _name_fault(self, role: Role) -> str | None:
        name = self.physical_name
        if uri := _URI.fullmatch(name):
            key = "topic" if "topic" in uri[1] else "name"
            return f"{name!r} is how JMS prints a destination; write {key} = {uri[2]!r}"
        if "::" in name and self.topic is not None:
            return f"topic {name!r} names one queue of an address; write name = {name!r}"
        if "::" in name and (name.count("::") > 1 or not all(name.split("::"))):
            return f"name {name!r} must be a queue's name, or ADDRESS::QUEUE"
        if name == "activemq.management" or (role == "destination" and name.startswith("ActiveMQ.Advisory.")):
            return f"{name!r} belongs to the broker, and keeps no message that is sent to it"
        return None

    def needs_subscribing(self) -> bool:
        return self.topic is not None

    def place(self, role: Role) -> str:
        reader = f" {self.owner} {self.subscription}" if role == "source" and self.topic is not None else ""
        return f"{self.url} {self.address()}{reader}"
