"""Reads a body as its content type and content encoding declare. docs/messages.md has the rules."""

import codecs
import gzip
import io
import re
import zlib
from functools import lru_cache
from typing import NamedTuple

MAX_BODY = 100 * 2**20  # bytes, as sent and also once decompressed
MAX_COMPRESSIONS = 4

_COMPRESSIONS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate", "zlib": "deflate"}
_UNSUPPORTED = {"br", "zstd", "compress", "x-compress", "zip", "bzip2", "xz", "lzma", "lz4", "snappy", "base64"}
# Python lists these among its text encodings, but they are no character sets, and some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined", "charmap"}
_CHARSET_PARAMETER = re.compile(r""";\s*charset\s*=\s*["']?([^\s;,"']*)["']?""", re.I)
# UTF-32 comes first, because its little-endian byte order mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ANY_MARK = tuple(_BYTE_ORDER_MARKS)


class UnreadableBody(ValueError):
    """The bytes are not what they are declared to be. The text is a sentence that starts with "the body"."""


class BodyTooLarge(UnreadableBody):
    """The body decompresses to more than the limit."""


class Encoding(NamedTuple):
    """How the text of a body became its bytes. `declared` makes one. Every method may raise UnreadableBody."""

    compressions: tuple[str, ...] = ()  # in the order in which they were applied
    charset: str = "utf-8"
    is_text: bool = False

    @property
    def is_plain(self) -> bool:
        """True if the bytes are declared to be uncompressed UTF-8, or nothing is declared."""
        return not self.compressions and self.charset == "utf-8"

    def decompress(self, body: bytes, limit: int = MAX_BODY) -> bytes:
        return self._decompress(body, limit, is_whole=True)

    def text(self, body: bytes, limit: int = MAX_BODY) -> str:
        """The whole text, without a byte order mark. `limit` is for the decompressed bytes."""
        return self._decode(self.decompress(body, limit), is_whole=True)

    def utf8(self, body: bytes, limit: int = MAX_BODY) -> bytes:
        """The text in UTF-8, for a parser that checks UTF-8 itself. A plain body is returned as it is."""
        if self.is_plain and not body.startswith(_ANY_MARK):
            return body
        return self.text(body, limit).encode(errors="surrogatepass")

    def start(self, body: bytes, size: int) -> str:
        """The text in the first `size` decompressed bytes, for display. `body` may itself be only a start."""
        return self._decode(self._decompress(body, size, is_whole=False)[:size], is_whole=False)

    def _decompress(self, body: bytes, limit: int, *, is_whole: bool) -> bytes:
        """Stops at one byte past the limit, so that a small body cannot fill the memory."""
        if len(self.compressions) > MAX_COMPRESSIONS:
            raise UnreadableBody(f"the body declares more than {MAX_COMPRESSIONS} compressions")
        for name in reversed(self.compressions if body else ()):
            if name in _UNSUPPORTED:
                raise UnreadableBody(f"the body has the content encoding {name}; the bridge reads gzip and deflate")
            try:
                body = _gunzip(body, limit) if name == "gzip" and is_whole else _inflate(body, name, limit, is_whole)
            except (OSError, EOFError, zlib.error) as error:
                raise UnreadableBody(f"the body is not {name}, as its content encoding says: {error}") from None
            if is_whole and len(body) > limit:
                shown = f"{limit >> 20} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
                raise BodyTooLarge(f"the body decompresses to more than the limit of {shown}")
        return body

    def _decode(self, data: bytes, *, is_whole: bool) -> str:
        charset = self.charset
        if mark := next((mark for mark in _ANY_MARK if data.startswith(mark)), None):
            data, charset = data[len(mark) :], _BYTE_ORDER_MARKS[mark]
        elif self.is_text and not self.compressions and _is_utf8_text(data, is_whole):
            # A JMS text, or a str from Python, is held in UTF-8 whichever charset its content type names.
            charset = "utf-8"
        elif charset in ("utf-16", "utf-32"):
            # The standard reads these as big-endian, but .NET writes them little-endian. JSON and XML start with an
            # ASCII character, so the place of its zero byte tells which.
            charset += "-le" if data[:1] != b"\0" and data[1:2] == b"\0" else "-be"
        elif not _codec(charset):
            if not data.isascii():
                raise UnreadableBody(f"the body declares the charset {charset!r:.40}, which is unknown")
            charset = "utf-8"
        try:
            return codecs.getincrementaldecoder(charset)().decode(data, is_whole)
        except UnicodeError as error:
            where = f" at byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else ""
            raise UnreadableBody(f"the body is not {charset.upper()} text{where}") from None


_PLAIN = Encoding()


def declared(content_type: str | None, content_encoding: str | None, is_text: bool = False) -> Encoding:
    """The encoding that these fields of a message, or these headers of an HTTP answer, declare. Never raises."""
    if content_encoding is None and (content_type is None or ";" not in content_type):
        return _PLAIN
    return _parse((content_type or "")[:1000], (content_encoding or "")[:1000], is_text)


def without_charset(content_type: str | None) -> str | None:
    """The content type for a body that has been rewritten in UTF-8."""
    return content_type and _CHARSET_PARAMETER.sub("", content_type)


@lru_cache(256)
def _parse(content_type: str, content_encoding: str, is_text: bool) -> Encoding:
    """Reads both fields. AMQP clients put the charset in the content encoding too: "UTF-8", or "gzip:UTF-8".

    Other words there, such as "identity" or Celery's "binary", say nothing about the bytes.
    """
    compressions, charset = [], None
    for word in re.findall(r"[^\s,:;]+", content_encoding.lower()):
        if word in _COMPRESSIONS or word in _UNSUPPORTED:
            compressions.append(_COMPRESSIONS.get(word, word))
        else:
            charset = _codec(word) or charset
    if (parameter := _CHARSET_PARAMETER.search(content_type)) and parameter[1].lower() not in ("", "binary"):
        charset = _codec(parameter[1]) or parameter[1]
    return Encoding(tuple(compressions), charset or "utf-8", is_text)


@lru_cache(256)
def _codec(charset: str) -> str | None:
    """Python's name for a character set, or None if it has none. ASCII is read as UTF-8, which contains it."""
    try:
        name = codecs.lookup(charset).name
        if name in _NOT_CHARSETS:
            return None
        b"a".decode(name, "ignore")  # raises LookupError for a codec that does not make text, such as hex
    except (LookupError, ValueError):
        return None
    return "utf-8" if name in ("ascii", "utf-8-sig") else name


def _is_utf8_text(data: bytes, is_whole: bool) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(data, is_whole)
    except UnicodeError:
        return False


def _gunzip(body: bytes, limit: int) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
        return file.read(limit + 1)


def _inflate(body: bytes, name: str, limit: int, is_whole: bool) -> bytes:
    # HTTP's "deflate" has a zlib header (RFC 1950), but .NET's DeflateStream writes the bare stream under that name.
    has_header = body[:1] and body[0] & 0x0F == 8 and int.from_bytes(body[:2]) % 31 == 0
    stream = zlib.decompressobj(16 + 15 if name == "gzip" else 15 if has_header else -15)
    data = stream.decompress(body, limit + 1)
    if is_whole and len(data) <= limit and (not stream.eof or stream.unused_data):
        raise EOFError("bytes follow its end" if stream.eof else "it is cut short")
    return data
