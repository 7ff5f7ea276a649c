"""Stores any text in a database whose encoding is not UTF-8.

A character that the encoding lacks is stored as U+001A and six hex digits, and is read back as itself: "5 €" is
"5 \\x1a0020ac" in LATIN1. Every other character is stored as other programs would store it. The connection must use the
database's own encoding, so that the server converts nothing, and no row can fail the statement that reads it.
"""

import re
from functools import lru_cache

_ESCAPE = "\x1a"  # ASCII's "substitute". JSON never holds it as it is.
_ESCAPED = re.compile("\x1a((?:0[0-9a-f]|10)[0-9a-f]{4})")
_UNUSUAL = re.compile(r"[^\x01-\x19\x1b-\x7f]")


@lru_cache(4096)
def _stored_as(character: str, codec: str) -> str:
    # A byte that a producer stored and the codec does not know is read as a lone surrogate, and goes back as that byte.
    is_known = character.encode(codec, "ignore").decode(codec, "ignore") == character
    if (is_known or "\udc80" <= character <= "\udcff") and character not in (_ESCAPE, "\0"):
        return character
    return f"{_ESCAPE}{ord(character):06x}"


def encode(text: str, codec: str) -> bytes:
    return _UNUSUAL.sub(lambda found: _stored_as(found[0], codec), text).encode(codec, "surrogateescape")


def decode(data: bytes, codec: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), data.decode(codec, "surrogateescape"))
