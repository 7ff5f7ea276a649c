import json
from hashlib import sha256

from bridge import Message, Origin
from bridge.contracts import Done
from bridge.message import from_json
from tests.support import hand_over
from tests.tasks.driving import task

JPEG = Message(
    b"\xff\xd8\xff",
    {"uneChaine": "some text", "unEntier": 1999},
    correlation_id="c1",
    priority=4,
    origin=Origin("AMQ", "ID:host-1", "/queue/QUEUE1"),
)


def dumped(capsys, messages, **keys):
    assert set(hand_over(task(dump=True, **keys).destination(4), messages)) == {Done.DELIVERED}
    return capsys.readouterr().out


def test_it_prints_what_it_got(capsys):
    assert {line.strip() for line in dumped(capsys, [JPEG]).splitlines()} >= {
        *('uneChaine="some text"', "unEntier=1999", 'OriginalUniqueID="ID:host-1"', 'OriginalQueueName="AMQ"'),
        *('destination="/queue/QUEUE1"', 'correlation_id="c1"', "reply_to=none", "type=none", "group=none"),
        *("priority=4", f"body: 3 bytes, binary, sha256 {sha256(JPEG.body).hexdigest()}"),
    }


def test_control_characters_are_escaped_and_long_bodies_cut(capsys):
    nasty = "\x1b[2J\nmessage\x9b\u202eé"
    out = dumped(capsys, [Message(nasty + "x" * 10_000, {nasty: nasty}, group="\udcff"), Message(None)])
    assert all(line.isprintable() for line in out.split("\n"))
    assert out.splitlines().count("message") == 2 and "é" in out and "tombstone" in out and len(out) < 1500


def test_json_lines(capsys):
    messages = [JPEG, Message("\x9b\n", {"b": b"\0"})]
    assert [from_json(json.loads(line)) for line in dumped(capsys, messages, format="json").splitlines()] == messages
