from copy import deepcopy
from datetime import date
from decimal import Decimal

import pytest

from bridge import Message, Origin, Reject, Retry
from bridge.errors import Crash
from bridge.steps import STEPS
from bridge.tasks import TASKS
from tests.steps.building import steps, through, unsplit

UPDATE = Message(
    b'{"Id": 12345678901234567890123, "Total": 19.90, "Fee": 0.00000001, "Kind": "VIP"}',
    {"secret": "x", "n": 1},
    origin=Origin("CRM", "1"),
    hops=2,
)


def test_steps_apply_in_turn_and_leave_the_original_alone():
    before = deepcopy(UPDATE)
    result = through(
        UPDATE,
        {"set": {"client_type": "{body.Kind}", "total": "{body.Total}", "label": "{{#{body.Id}}}", "n": 2, "s": "crm"}},
        {"remove": ["secret", "absent"]},
        {"drop_unless": "client_type = 'VIP' AND total > 10"},
        {"map": "{id: body.Id, total: body.Total, fee: body.Fee, n: parameters.n}"},
    )
    assert result == UPDATE.replace(
        body=b'{"id":12345678901234567890123,"total":19.90,"fee":0.00000001,"n":2}',
        parameters={"client_type": "VIP", "total": Decimal("19.90"), "label": "{#12345678901234567890123}", "n": 2}
        | {"s": "crm"},
        content_type="application/json",
        is_text=True,
    )
    assert before == UPDATE


def test_drop_unless_drops_what_is_false_or_unknown():
    assert through(UPDATE, {"drop_unless": "n = 2"}) is through(UPDATE, {"drop_unless": "absent = 2"}) is None


@pytest.mark.parametrize(
    ("message", "table", "reason"),
    [
        (Message(b"\xff\xd8"), {"map": "body"}, "the body is not JSON"),
        (UPDATE, {"map": "body.absent"}, "missing or null"),
        (Message(group="\udcff"), {"map": "[group]"}, "cannot be written as JSON"),
        (UPDATE, {"set": {"a": "{body.absent}"}}, "missing or null"),
        (Message("[" * 50 + "]" * 50), {"set": {"a": "{body}"}}, "nested deeper"),
        (UPDATE, {"drop_unless": "secret > 1"}, "not a number"),
    ],
)
def test_a_step_that_fails_rejects_the_message(message, table, reason):
    with pytest.raises(Reject, match=rf"^steps\[0\]: .*{reason}"):
        through(message, table)


@pytest.mark.parametrize(
    ("table", "fault"),
    [({"set": {"a": "{body..x}"}}, "a: not JMESPath"), ({"set": {"a": date(2026, 1, 1)}}, "a date cannot travel")],
)
def test_bad_settings(table, fault):
    with pytest.raises(ValueError, match=fault):
        steps(table)


def test_every_key_is_described():
    for kind in (*STEPS.values(), *TASKS.values()):
        assert all(field.get("description") for field in kind.model_json_schema()["properties"].values()), kind


STEPS_PY = """
import enum, os
from bridge import Message

class Kind(enum.StrEnum):
    VIP = "VIP"

def step(message):
    print("looking")
    match message.text():
        case "edit":
            message.body, message.parameters["kind"] = "edited", Kind.VIP
            return message
        case "new": return Message(None, type=Kind.VIP)
        case "none": return None
        case "ill-typed": return Message(parameters={"a": object()})
        case "crash": os._exit(1)
    raise KeyError("bug")
"""


def test_python_steps(tmp_path, capfd):
    (tmp_path / "steps.py").write_text(STEPS_PY)
    with unsplit(steps({"python": "steps:step"}, {"set": {"after": 1}}, folder=tmp_path)) as apply:
        for body, kind, reason in [
            ("none", Reject, "must return the message"),
            ("ill-typed", Reject, "cannot travel"),
            ("crash", Crash, "exited with status 1"),
            ("bug", Retry, "KeyError"),
        ]:
            with pytest.raises(kind, match=reason):
                apply(Message(body))
        assert apply(Message("edit")) == Message("edited", {"kind": "VIP", "after": 1})
        assert apply(UPDATE.replace(body=b"new")) == Message(
            None, {"after": 1}, type="VIP", origin=UPDATE.origin, hops=2
        )
    out, err = capfd.readouterr()
    assert out == "" and "looking" in err
