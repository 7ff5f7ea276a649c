"""Bodies that an Artemis Core producer compressed (`compressLargeMessage`), which only Core consumers inflate.

Artemis 2.40 passes the zlib data on over STOMP. 2.57 inflates it, but leaves the header that marks it as compressed.
The size that the producer stated for the whole body tells the two apart.
"""

from bridge.common.body import MAX_BODY, Encoding, UnreadableBody
from bridge.contracts import Delivery
from bridge.errors import Reject

MARK = "_AMQ_LARGE_COMPRESSED"
SIZE = "_AMQ_LARGE_SIZE"
_ZLIB = Encoding(("deflate",))


def is_garbled_text(headers: dict[str, str], body: bytes) -> bool:
    """True if the broker read compressed bytes as text. It keeps a text in UTF-16, after five bytes of its own."""
    if headers.get(MARK) != "true":
        return False
    return headers.get(SIZE) != str(5 + len(body.decode(errors="replace").encode("utf-16-le")))


def inflate(delivery: Delivery, stated_size: str | None) -> None:
    """Inflates a message that has the MARK. One that cannot be inflated gets an error, and stays as it came."""
    message, body = delivery.message, delivery.message.body or b""
    if not message.is_text:
        may_be_whole = stated_size == str(len(body))
        try:
            inflated = _ZLIB.decompress(body, len(body) if may_be_whole else MAX_BODY)
        except UnreadableBody as error:
            if not may_be_whole:
                delivery.error = Reject(f"Artemis marks it as compressed, but {error}")
                return
        else:
            if not may_be_whole or len(inflated) == len(body):
                message.body = inflated
                delivery.size += len(inflated)
    message.parameters.pop(MARK, None)
