"""Field types for settings. Each transport, step and task declares its own keys with these."""

import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from bridge.common import secrets
from bridge.errors import ConfigError
from bridge.message import Message

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*"
_VARIABLE = re.compile(r"(?<!\$)\$\{(?:file:[^}]+|[A-Za-z_]\w*)\}")
# The ways of shells and Windows to write a variable. Azure's "$Default" and Oracle's "AQ$_X" are not among them.
_BARE_VARIABLE = re.compile(
    r"(?<![^\s/:@=.,_-])(?:\$[A-Z][A-Z0-9_]+|\$\([A-Z][A-Z0-9_]+\))(?![^\s/:@.,?&-])|^%[A-Z_]{3,}%$"
)
_MESSAGE_HOLE = re.compile(rf"\{{\s*(?:item|{'|'.join(Message.__struct_fields__)})(?:[.\[ |][^{{}}]*)?\}}")
_ANY_HOLE = re.compile(r"\{(?![0-9A-Fa-f-]{36}\})\s*[A-Za-z_][^{}]*\}")  # .NET writes a GUID in braces
TEXT_SCHEMA = WithJsonSchema({"type": "string"})


class Settings(BaseModel):
    """Validated with the context {"folder": the config file's folder, "key": this table's key}.

    A field's description is its entry in the config reference.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

    def secrets(self) -> Iterator[secrets.Secret]:
        """Every secret in these settings, however deep."""
        values: list[Any] = [value for _, value in self]
        while values:
            value = values.pop()
            if isinstance(value, secrets.Secret):
                yield value
            elif isinstance(value, Settings):
                yield from value.secrets()
            elif isinstance(value, dict | list | tuple):
                values.extend(value.values() if isinstance(value, dict) else value)


def folder_of(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."))


def key_of(info: ValidationInfo) -> str:
    """The key of the table that is being validated."""
    return str((info.context or {}).get("key", ""))


def as_written(value: Any) -> str:
    """Text from the config, checked, with its ${...} still in it."""
    if not isinstance(value, str):
        raise ValueError("expected text in quotes")
    if "\0" in value:
        raise ValueError("cannot hold a zero character")
    if "${" in secrets.REFERENCE.sub("", value):
        raise ValueError("${ has no closing }; for a plain ${, write $${")
    if re.search(r"://[^/@]*:\$[A-Z][A-Z_0-9]*@", value):
        raise ValueError("a variable needs braces, as in ${NAME}; for a password that starts with $, write %24")
    if _BARE_VARIABLE.search(secrets.mask(value)):
        raise ValueError("a variable needs braces, as in ${NAME}; if the text is meant as it is, put it in a variable")
    return value


def variable_in(text: str) -> str | None:
    """The first ${NAME} in a text, for keys that do not fill it in."""
    return found[0] if (found := _VARIABLE.search(text)) else None


def message_hole(text: str) -> str | None:
    """The first {item}, {body.id} or the like in a text, for keys that are no templates but may hold other braces."""
    return found[0] if (found := _MESSAGE_HOLE.search(text)) else None


def refuse_holes(text: str) -> None:
    """Raises ValueError if a name or an address has a {placeholder}, since those are the same for every message."""
    if hole := _ANY_HOLE.search(secrets.mask(text)):
        raise ValueError(
            f"{hole[0]:.60} is not filled in here: this key cannot vary with the message, {{item}} needs for_each in "
            "the same rule, and a variable is written ${NAME}. If the braces are meant, put the text in a variable"
        )


def _text(value: Any, info: ValidationInfo) -> str:
    refuse_holes(written := as_written(value))
    if written != written.strip():
        raise ValueError(f"{written!r:.60} has white space at an end")
    return secrets.expand(written, folder_of(info))


def _lazy(kind: type[secrets.Secret]) -> PlainValidator:
    def build(value: Any, info: ValidationInfo) -> secrets.Secret:
        if isinstance(value, kind):
            return value
        return kind(as_written(value), folder_of(info), f"{key_of(info)}.{info.field_name}")

    return PlainValidator(build)


def _amount(text: str, units: dict[str, Any]) -> float | None:
    text = text.strip().lower()
    parts = re.findall(_AMOUNT, text)
    if re.fullmatch(f"(?:{_AMOUNT})+", text) and all(unit in units for _, unit in parts):
        return float(sum(float(number) * units[unit] for number, unit in parts))
    return None


def parse_duration(value: Any) -> float:
    """Returns seconds. A bare number is refused, since many other tools would read it as milliseconds."""
    seconds = 0.0 if str(value) in ("0", "0.0") else _amount(str(value), _SECONDS)
    if seconds is None:
        raise ValueError(f'{value!r} is not a duration; write it with a unit: "500ms", "30s", "5m", "1h30m" or "2d"')
    if seconds > 3650 * 86400:
        raise ValueError(f"{value!r} is over the limit of ten years")
    return seconds


def parse_size(value: Any) -> int:
    size = value if type(value) is int else _amount(str(value), _BYTES)
    if size is None or not 1 <= size < 2**63:
        raise ValueError(f'{value!r} is not a size; write a number of bytes, "512KiB" or "10MiB"')
    return int(size)


Text = Annotated[str, BeforeValidator(_text)]  # ${VAR} is filled in at once
File = Annotated[Path, BeforeValidator(lambda value, info: folder_of(info) / _text(value, info))]
Secret = Annotated[secrets.Secret, _lazy(secrets.Secret), TEXT_SCHEMA]
Url = Annotated[secrets.Url, _lazy(secrets.Url), TEXT_SCHEMA]
_DURATION_SCHEMA = {"type": "string", "x-unit": "duration", "pattern": r"^(0|( *[0-9.]+ *(ms|[smhdw]))+)$"}
Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema(_DURATION_SCHEMA)]
Size = Annotated[int, BeforeValidator(parse_size), WithJsonSchema({"type": ["string", "integer"], "x-unit": "size"})]


class Tls(Settings):
    """The server's certificate and host name are always verified."""

    ca_file: File | None = Field(None, description="CA certificates to trust, in PEM; default: the system's")
    cert_file: File | None = Field(None, description="Client certificate, in PEM")
    key_file: File | None = Field(None, description="Its private key, unless cert_file holds it")
    key_password: Secret | None = Field(None, description="Password of the private key")

    @model_validator(mode="after")
    def _has_certificate(self) -> Self:
        if (self.key_file or self.key_password) and not self.cert_file:
            raise ValueError("key_file and key_password have no effect without cert_file")
        return self

    def context(self, key: str) -> ssl.SSLContext:
        """Raises ConfigError, naming `key`.tls, if a file is missing or unusable."""
        field, path = "ca_file", self.ca_file
        try:
            context = ssl.create_default_context(cafile=path)
            if self.cert_file:
                field, path = "cert_file", self.cert_file
                context.load_cert_chain(path, self.key_file, self.key_password.reveal() if self.key_password else "")
        except OSError as error:
            cause = f"{error.strerror} (or its key_file)" if field == "cert_file" else error.strerror
            raise ConfigError(f"{key}.tls.{field}: cannot use {path}: {cause}") from None
        return context


def tls_cause(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server's certificate is not trusted: {error.verify_message}"
    return f"TLS failed: {(error.reason or str(error)).lower().replace('_', ' ')}"
