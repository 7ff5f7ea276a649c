"""The ways in which a secret may be spelt once another program has quoted it in an error."""

import re
from base64 import b64encode

_RUNS = re.compile(r"[A-Za-z0-9]+|\\+|\s+|.", re.S)
_BACKSLASHES = r"\\{1,8}"  # each round of quoting, such as repr() of a JSON text, doubles them
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
# A word starts after anything but a letter, unless that letter ends an escape such as \n or %3A.
_WORD_START = r"(?:(?<![A-Za-z])|(?<=\\[a-z])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u[0-9A-Fa-f]{4}))"


def pattern_of(secret: str) -> re.Pattern[str]:
    """Returns a pattern for the secret: as it is, escaped as in JSON, Python, a URL or HTML, or in base64."""
    spelt = "".join(_run(run) for run in _RUNS.findall(secret))
    if secret.isalpha() and len(secret) < 8:
        # Hiding the password "test" inside "latest" would garble the text, and give the password away too.
        spelt = f"{_WORD_START}{spelt}(?![A-Za-z])"
    return re.compile("|".join([spelt, *_in_base64(secret.encode(errors="replace"))]))


def _run(run: str) -> str:
    if run.isascii() and run.isalnum():
        return run
    if run.isspace():  # an error that is put on one line has any white space as a single blank
        escapes = "|".join(_escapes(character) for character in sorted(set(run)))
        return rf"(?:\s|\+|{_BACKSLASHES}[nrtf]|{escapes}){{1,{len(run)}}}"
    if run[0] == "\\":
        return rf"(?:\\{{{len(run)},{8 * len(run)}}}|(?:{_escapes(run[0])}){{{len(run)}}})"
    return rf"(?:\\{{0,8}}{re.escape(run)}|{_escapes(run)})"


def _escapes(character: str) -> str:
    code, utf8 = ord(character), character.encode(errors="replace")
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(f"{_BACKSLASHES}u{unit}" for unit in utf16),
        f"&#0*{code};|&#x0*{code:x};",
    ]
    if not (character.isascii() and character.isprintable()):
        forms += "".join(f"{_BACKSLASHES}x{byte:02x}" for byte in utf8), f"{_BACKSLASHES}(?:x|U0*){code:02x}"
    if character in _ENTITIES:
        forms.append(f"&{_ENTITIES[character]};")
    return f"(?i:{'|'.join(dict.fromkeys(forms))})"


def _in_base64(data: bytes) -> list[str]:
    """Base64 spells bytes in groups of three, so there are three spellings, by the length of what stands before."""
    forms = []
    for before in range(3):
        text = b64encode(bytes(before) + data).decode()
        core = text[(before * 4 + 2) // 3 : (before + len(data)) * 4 // 3]  # the characters that only `data` decides
        if len(core) >= 4:
            forms.append(re.escape(core) + "[A-Za-z0-9+/]?={0,2}")
    return forms
