import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import Message, Origin, Reject
from bridge.common.settings import Settings
from bridge.expressions import Expression, ExpressionField, Template, TemplateField, write_json
from bridge.expressions.selectors import FilterField

ORDER = Message(
    '{"id": 12345678901234567890123, "lines": [{"price": 0.10}, {"price": 0.20}, {"price": 3}], "note": null}',
    {"n": 7, "rate": 0.1, "raw": b"\xff", "a-b": "x y"},
    group="g",
    timestamp=datetime(2026, 1, 2, tzinfo=UTC),
    origin=Origin("AMQ", "ID:1"),
)


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("body.id", "12345678901234567890123"),
        ("sum(body.lines[].price)", "3.30"),
        ("avg(body.lines[].price)", "1.10"),
        ("max_by(body.lines, &price).price", "3"),
        ("sort(body.lines[].price)[:2]", "[0.10,0.20]"),
        ("body.lines[?price == `0.1`].price", "[0.10]"),
        ("body.lines[0].price == parameters.rate", "true"),
        (
            "[type(body.lines[0].price), type(body.note), type(body), type(`true`)]",
            '["number","null","object","boolean"]',
        ),
        ("to_string(body.lines[0])", r'"{\"price\":0.10}"'),
        ("[to_number('19.90'), to_number('007'), to_number('.5'), to_number('nan')]", "[19.90,7,0.5,null]"),
        ("[group, origin.queue, timestamp, parameters.raw]", '["g","AMQ","2026-01-02T00:00:00+00:00","/w=="]'),
        ("@.parameters.n", "7"),
        ("body.missing", "null"),
    ],
)
def test_values(text, written):
    assert write_json(Expression(text).value(ORDER)).decode() == written


@given(st.from_regex(r"-?[1-9][0-9]{0,40}|-?(0|[1-9][0-9]{0,40})\.[0-9]{1,40}([eE][+-]?[0-9]{1,3})?", fullmatch=True))
def test_numbers_keep_their_digits(number):
    message = Message(f'{{"n": {number}}}')
    assert write_json(Expression("{x: body.n}").value(message)).decode() == f'{{"x":{number}}}'
    assert Template("{body.n}").render(message) == number
    assert Expression("body.n").value(message) == Decimal(number)


def test_the_body_is_read_only_when_named():
    jpeg = Message(b"\xff\xd8", {"body": 1})
    assert Expression("parameters.body").value(jpeg) == 1
    assert Expression("parameters | body").value(jpeg) == 1


@pytest.mark.parametrize("body", [b"\xff\xd8", b"", b'"\xff"', b"[" * 100_000, b"1e999999999", b"1e" + b"9" * 30])
def test_a_body_that_is_not_json_is_rejected(body):
    with pytest.raises(Reject, match="the body is not JSON"):
        Expression("body.id").value(Message(body))


@pytest.mark.parametrize("text", ["length(parameters.n)", "parameters.n < group"])
def test_a_wrong_type_is_rejected(text):
    with pytest.raises(Reject, match="cannot evaluate"):
        Expression(text).value(ORDER)


@pytest.mark.parametrize(
    ("kind", "text", "fault"),
    [
        (Expression, "body..id", "column 6"),
        (Expression, "body.", "end at column 6"),
        (Expression, "", "column 1"),
        (Expression, "body.a == 1", "column 11; a number is written in backticks"),
        (Expression, "body.a = 'x'", "column 8"),
        (Expression, "{id: customer.id}", "write body.customer"),
        (Expression, "size(body)", "no function size"),
        (Expression, "length(body, body)", "takes 1 argument, not 2"),
        (Expression, "(" * 2000 + "body" + ")" * 2000, "nested too deeply"),
        (Template, "/a/{body..id}", "column 10"),
        (Template, "/a/{body.id", "unmatched { at column 4"),
        (Template, "a}", "unmatched } at column 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_syntax(kind, text, fault):
    with pytest.raises(ValueError, match=fault):
        kind(text)


def test_templates():
    template = Template("""{{/{parameters."a-b"}/{join('}', [group, group])}/{ {n: parameters.n} }}}""")
    assert template.render(ORDER) == '{/x y/g}g/{"n":7}}'
    assert Template('a b/{parameters."a-b"}').render(ORDER, quote) == "a b/x%20y"
    assert Template("{{a}}").is_fixed and not template.is_fixed
    with pytest.raises(Reject, match=r"body\.note is missing or null"):
        Template("{body.note}").render(ORDER)


def test_field_types(monkeypatch):
    class Table(Settings):
        pick: ExpressionField
        key: TemplateField
        only: FilterField

    monkeypatch.setenv("PREFIX", "{p}")
    table = {"pick": "group", "key": "${PREFIX}.{group}", "only": "n = 7"}
    assert Table.model_validate(table).key.render(ORDER) == "{p}.g"
    assert Table.model_validate(table) == Table.model_validate(table)
    assert {field["type"] for field in Table.model_json_schema()["properties"].values()} == {"string"}
    with pytest.raises(ValueError, match="expected text"):
        Table.model_validate({**table, "only": 1})


def test_libraries_load_on_first_use():
    code = "import sys, bridge.expressions.selectors; assert not {'lark', 'jmespath'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
