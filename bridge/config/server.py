"""The [server] table."""

import re
import ssl
from contextlib import suppress
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from bridge.common.settings import Duration, File, Secret, Settings, Size, Text
from bridge.errors import ConfigError
from bridge.message import MAX_BODY


def parse_listen(text: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):(\d{1,5})", text)
    if not parts or int(parts[3]) > 65535:
        raise ValueError(f'{text!r} is not an address; write host:port, such as "127.0.0.1:8091"')
    return parts[1] or parts[2], int(parts[3])


def _listen(text: str) -> str:
    parse_listen(text)
    return text


class Token(Settings):
    secret: Secret = Field(description="What the client sends as its bearer token")
    post: list[str] = Field([], description="The queues and topics that it may post to")
    role: Literal["viewer", "operator"] | None = Field(None, description="What it may do in the console and the API")

    @model_validator(mode="after")
    def _has_a_use(self) -> Self:
        if not self.post and not self.role:
            raise ValueError('may do nothing; give it post = ["QUEUE"], or role = "viewer" or "operator"')
        return self


class ServerTls(Settings):
    cert_file: File = Field(description="The server's certificate chain, in PEM")
    key_file: File | None = Field(None, description="Its private key, unless cert_file holds it")
    key_password: Secret | None = Field(None, description="Password of the private key")

    def context(self) -> ssl.SSLContext:
        """Raises ConfigError."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        for name, path in (("cert_file", self.cert_file), ("key_file", self.key_file)):
            try:
                if path:
                    path.open().close()
            except OSError as error:
                raise ConfigError(f"server.tls.{name}: cannot read {path}: {error.strerror}") from None
        try:
            context.load_cert_chain(
                self.cert_file, self.key_file, self.key_password.reveal() if self.key_password else ""
            )
        except OSError as error:
            mismatch = "MISMATCH" in str(error)
            cause = "the key is not this certificate's" if mismatch else "expected a PEM certificate and its key"
            raise ConfigError(f"server.tls: cannot use {self.cert_file}: {cause}") from None
        return context


class ServerSettings(Settings):
    listen: Annotated[Text, AfterValidator(_listen)] = Field("127.0.0.1:8091", description="Address and port")
    tls: ServerTls | None = Field(None, description="Serve HTTPS")
    tokens: dict[str, Token] = Field({}, description="Who may come in, by a name that the audit trail shows")
    max_body: Size = Field(64 * 2**20, le=MAX_BODY, description="The largest body that the intake takes")
    timeout: Duration = Field(30.0, gt=0, description="How long a request may stall, or wait to be confirmed")

    def faults(self) -> list[str]:
        """What is wrong with the tokens' values and the certificate. The caller reports missing secrets."""
        faults: list[str] = []
        owners: dict[str, str] = {}
        for name, token in self.tokens.items():
            with suppress(ConfigError):
                secret, key = token.secret.reveal(), f"server.tokens.{name}.secret"
                if not re.fullmatch(r"[!-~]{1,1000}", secret):
                    faults.append(f"{key}: must be 1 to 1,000 ASCII characters, with no spaces")
                elif owners.setdefault(secret, name) != name:
                    faults.append(f"{key}: is the same as that of {owners[secret]}")
        try:
            if self.tls:
                self.tls.context()
        except ConfigError as error:
            faults.append(str(error))
        return faults
