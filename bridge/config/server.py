"""The [server] table."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from bridge.message import MAX_BODY
from bridge.settings import File, Secret, Settings, Size, Text


def _listen(text: str) -> str:
    port = re.fullmatch(r"(?:\[[0-9a-fA-F:]+\]|[\w.-]+):(\d{1,5})", text)
    if not port or int(port[1]) > 65535:
        raise ValueError(f'{text!r} is not an address; write host:port, such as "127.0.0.1:8091"')
    return text


class Token(Settings):
    secret: Secret = Field(description="What the client sends as its bearer token")
    post: list[str] = Field([], description="The queues and topics that it may post to")
    role: Literal["viewer", "operator"] | None = Field(None, description="What it may do in the console and the API")


class ServerTls(Settings):
    cert_file: File = Field(description="The server's certificate chain, in PEM")
    key_file: File | None = Field(None, description="Its private key, unless cert_file holds it")


class Server(Settings):
    listen: Annotated[Text, AfterValidator(_listen)] = Field("127.0.0.1:8091", description="Address and port")
    tls: ServerTls | None = Field(None, description="Serve HTTPS")
    tokens: dict[str, Token] = Field({}, description="Who may come in, by a name that the audit trail shows")
    max_body: Size = Field(64 * 2**20, le=MAX_BODY, description="The largest body that the intake takes")
