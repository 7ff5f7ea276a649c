import json
import re
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from bridge.config.reference import json_schema
from tests.config import page
from tests.production.tools import ROOT

FULL = Path(__file__).with_name("full.toml")
EXAMPLES = [FULL, ROOT / "bridge/cli/starter.toml", *sorted((ROOT / "config").glob("*.toml"))]
VALIDATOR = Draft7Validator(json_schema())


def test_the_command_prints_a_valid_schema(site):
    schema = json.loads(site.cli("schema", "config").stdout)
    Draft7Validator.check_schema(schema)
    assert schema["properties"]["daemon"]["properties"]["stop_timeout"]["default"] == "20s"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_schema_accepts_the_examples(path):
    VALIDATOR.validate(tomllib.loads(path.read_text()))


def test_the_schema_refuses_a_typo_in_any_key():
    text = FULL.read_text()
    keys = [key for key in re.finditer(r"\b[a-z_]+(?= = [^'])", text) if key[0] not in ("crm", "ops")]
    assert len(keys) > 40
    for key in keys:
        assert not VALIDATOR.is_valid(tomllib.loads(f"{text[: key.end()]}x{text[key.end() :]}")), key


@pytest.mark.parametrize(("right", "wrong"), [('"5m"', '"5 min"'), ('"shared"', '"sharde"'), ("= 4\n", "= 0\n")])
def test_the_schema_refuses_a_wrong_value(right, wrong):
    assert not VALIDATOR.is_valid(tomllib.loads(FULL.read_text().replace(right, wrong)))


def test_the_page_is_up_to_date():
    assert page.PAGE.read_text() == page.current(), "run `make docs`"


def test_the_table_of_capabilities_is_up_to_date():
    assert page.TRANSPORTS_PAGE.read_text() == page.current_transports(), "run `make docs`"


def test_the_pages_examples_load(loaded):
    examples = re.findall(r"```toml\n(.*?)```", page.PAGE.read_text(), re.S)
    assert examples
    for example in examples:
        loaded(example)
        VALIDATOR.validate(tomllib.loads(example))
