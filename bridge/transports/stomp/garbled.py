"""Tells writing from bytes that Artemis has read as UTF-16. A guess, for when the broker will not name the type."""

import re
import unicodedata
from functools import lru_cache

_SAMPLE = 4096  # bytes
_PLAIN = re.compile(r"[\t\n\r ->@-~]")  # no `?`, which is what half a surrogate pair becomes
_WORD = re.compile(r"[?\x80-\U0010ffff]+")
_NEVER_WRITTEN = re.compile("[\0-\x08\x0e-\x1a\u3400-\u4dff]")  # controls, and the rarest ideographs
_IDEOGRAPH = re.compile("[\u4e00-\u9fff]")
_ASCII_BYTES = re.compile(rb"[\t\n\r -~]+")
_EAST_ASIAN = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "BOPOMOFO", "FULLWIDTH", "HALFWIDTH")
_STREAM_TAGS = range(2, 12)  # the byte before each value of a StreamMessage


def looks_written(body: bytes) -> bool:
    text = body[:_SAMPLE].decode(errors="ignore")
    if "\0" in text:
        return False
    if 2 * len(_PLAIN.findall(text)) > len(text):  # two arbitrary bytes give such a character once in 700 times
        return True
    if _NEVER_WRITTEN.search(text) or (len(text) == 1 and ord(text) % 256 in _STREAM_TAGS):
        return False
    return all(map(_is_word, _WORD.findall(text))) and not _is_ascii_in_pairs(text)


def _is_word(word: str) -> bool:
    """A word keeps to one script, and has no character that Unicode leaves undefined."""
    scripts = set(map(_script, set(word))) - {""}
    if scripts == {"HANGUL", "CJK"}:  # arbitrary bytes are mostly these two; Korean uses few of each
        return _fits(word, "euc_kr")
    return len(scripts) <= 1 and "undefined" not in scripts


@lru_cache(4096)
def _script(character: str) -> str:
    """Empty for what goes with any script."""
    category = unicodedata.category(character)
    if not "\u0370" <= character <= "\uffff":  # beyond are emoji, which may be newer than Python's tables
        return ""
    if category in ("Cn", "Co"):
        return "undefined"
    if category[0] != "L":
        return ""
    name = unicodedata.name(character, "")
    return "CJK" if name.startswith(_EAST_ASIAN) else name.partition(" ")[0]


def _is_ascii_in_pairs(text: str) -> bool:
    """Two ASCII letters make an ideograph, but often one that is in no everyday use."""
    if not (_IDEOGRAPH.search(text) and _ASCII_BYTES.fullmatch(text.encode("utf-16-le"))):
        return False
    return not any(_fits(text, charset) for charset in ("gb2312", "big5", "shift_jis"))


def _fits(text: str, charset: str) -> bool:
    return text.encode(charset, "ignore").decode(charset) == text
