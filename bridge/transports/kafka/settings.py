"""The keys of a Kafka queue."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from bridge.common.settings import Duration, Secret, Settings, Size, Text, Tls
from bridge.errors import ConfigError
from bridge.message import MAX_BODY
from bridge.transports.kafka.options import Options
from bridge.transports.queue import Capabilities, Driver, Queue, Role

PORT = 9092
Mechanism = Annotated[
    Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], BeforeValidator(lambda name: str(name).upper())
]
TlsOrFalse = Annotated[
    Tls | None,
    BeforeValidator(
        lambda table: None if table is False else {} if table is True else table,
        json_schema_input_type=Tls | bool | None,
    ),
]


class Sasl(Settings):
    mechanism: Mechanism = Field(description="PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")
    username: Text | None = Field(None, description="The user to log in as; default: the one in the url")
    password: Secret | None = Field(None, description="That user's password; default: the one in the url")


class KafkaSettings(Queue):
    capabilities = Capabilities(
        identity=True, order=True, exclusive=True, groups=True, backlog=True, wake=True, cumulative_ack=True
    )
    driver = Driver("confluent_kafka", "queue-bridge")

    consumer_group: Text | None = Field(
        None, min_length=1, description="The group that keeps the reading position; default: queue-bridge.TOPIC"
    )
    start: Literal["earliest", "latest"] = Field("earliest", description="Where a new reader starts")
    require_topic_id: bool = Field(
        True, description="Refuse to read from a cluster without topic ids, where a recreated topic would go unnoticed"
    )
    tls: TlsOrFalse = Field(
        None, description="Turns TLS on; an empty table trusts the system's CAs. SASL PLAIN needs it, or else false"
    )
    sasl: Sasl | None = Field(None, description="Log in with SASL")
    max_message_size: Size = Field(
        MAX_BODY,
        ge=1000,
        le=10**9,
        description="A larger record, key and headers included, is a dead letter; the topic's own limit applies too",
    )
    confirm_timeout: Duration = Field(
        20.0, gt=0, description="A record unconfirmed for this long counts as an outage and is sent again"
    )
    options: Options = Field({}, description="librdkafka properties; those that would break a promise are refused")

    @property
    def group(self) -> str:
        # The default is named after the topic: a rebalance interrupts a whole group, and a rule may be renamed.
        return self.consumer_group or f"queue-bridge.{self.name}"

    def faults(self, role: Role) -> list[str]:
        faults = []
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", self.name) or self.name in (".", ".."):
            faults.append(f"{self.key}: {self.name!r} is no topic name; use up to 249 of A-Z, a-z, 0-9, '.', '_', '-'")
        if "${" not in self.url.template:
            try:
                self._servers()
            except ConfigError as error:
                faults += error.faults
        return faults + self._password_faults()

    def needs_subscribing(self) -> bool:
        return self.start == "latest"

    def place(self, role: Role) -> str:
        hosts = str(self.url).lower().removeprefix("kafka://").rstrip("/").split(",")
        servers = ",".join(sorted(host.strip().removesuffix(f":{PORT}") for host in hosts))
        return f"kafka://{servers} {self.name}" + (f" {self.group}" if role == "source" else "")

    def properties(self) -> dict[str, str]:
        """What librdkafka needs to reach the cluster, then the user's options. Raises ConfigError."""
        if faults := self._password_faults():
            raise ConfigError(*faults)
        protocol = ("sasl_" if self.sasl else "") + ("ssl" if self.tls else "plaintext")
        properties = {"bootstrap.servers": self._servers(), "security.protocol": protocol}
        if tls := self.tls:
            tls.context(self.key)  # names a file that is missing or unusable
            key = tls.cert_file and (tls.key_file or tls.cert_file)
            given = {"ca.location": tls.ca_file, "certificate.location": tls.cert_file, "key.location": key}
            properties |= {f"ssl.{name}": str(path) for name, path in given.items() if path}
            if tls.key_password:
                properties["ssl.key.password"] = tls.key_password.reveal()
        if sasl := self.sasl:
            address = self.url.address()
            user = sasl.username or address.user
            password = sasl.password.reveal() if sasl.password else address.password
            if not (user and password):
                raise ConfigError(f"{self.key}.sasl: give username and password, here or in the url")
            properties |= {"sasl.mechanism": sasl.mechanism, "sasl.username": user, "sasl.password": password}
        return properties | {name: v if isinstance(v, str) else v.reveal() for name, v in self.options.items()}

    def _password_faults(self) -> list[str]:
        if self.sasl and self.sasl.mechanism == "PLAIN" and "tls" not in self.model_fields_set:
            return [f"{self.key}.sasl: PLAIN would send the password in clear; add tls = {{}}, or else tls = false"]
        return []

    def _servers(self) -> str:
        address = self.url.address()
        if not address.hosts or address.path.strip("/") or address.query:
            raise ConfigError(f"{self.key}.url: expected kafka://host:port,host:port; the topic goes in the key name")
        if address.user and not self.sasl:
            raise ConfigError(f'{self.key}.sasl: a login needs its mechanism, as in {{ mechanism = "SCRAM-SHA-512" }}')
        return ",".join(f"{f'[{host}]' if ':' in host else host}:{port or PORT}" for host, port in address.hosts)
