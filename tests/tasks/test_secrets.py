"""A secret is masked however it is quoted or cut, and a mere setting is not."""

import html
import json
from base64 import b64encode
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge import Message
from bridge.common import secrets
from bridge.common.secrets import conceal, redact
from bridge.common.spellings import pattern_of
from tests.support import hand_over
from tests.tasks.driving import task
from tests.tasks.test_command import shell
from tests.tasks.test_http import send

SECRET = "Zq7\"Wv9\\Xk3'é /+&Jm5"
PIECES = ("Zq7", "Wv9", "Xk3", "Jm5")
QUOTINGS = [
    str,
    repr,
    ascii,
    json.dumps,
    quote,
    quote_plus,
    html.escape,
    lambda text: json.dumps(text, ensure_ascii=False).replace("/", "\\/").replace("&", "\\u0026"),
    lambda text: repr(text.encode()),
    lambda text: repr(json.dumps(text)),
    lambda text: json.dumps(json.dumps(repr(text))),
    lambda text: quote(quote(text, safe="")),
    lambda text: " ".join(text.split()),
]


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_patterns", {})


def test_secrets_stay_out_of_the_store_and_the_log_and_errors_stay_readable(site):
    site.env |= {"ERP": SECRET, "STAGE": "prod", "CRM_TOKEN": "only-the-task-reads-Hh4"}
    site.write(
        "tasks.py",
        """
        import json, os, sys
        def handle(message):
            print(repr(os.environ["ERP"]), file=sys.stderr)
            raise ValueError(f"{os.environ['ERP']!r} {json.dumps(os.environ['ERP'])} {os.environ['CRM_TOKEN']}")
        """,
    )
    site.configure("""
        [queues.A]
        [queues.B]
        [rules.shell]
        from = "A"
        retry = { attempts = 1 }
        [rules.shell.task]
        command = ["sh", "-c", 'echo "product 7 is not in production on $STAGE" >&2; exit 1']
        env = { STAGE = "${STAGE}", ERP = "${ERP}" }
        [rules.python]
        from = "B"
        task = { python = "tasks:handle" }
        retry = { attempts = 1 }
    """)
    for queue in "AB":
        site.post(queue, [Message("x")])
    log, listed = site.drain(status=3).stderr, site.cli("dead", "list", "--json").stdout
    stored = b"".join(path.read_bytes() for path in site.folder.glob("bridge.db*")).decode("latin-1")
    for text in (log, listed, stored):
        assert "product 7 is not in production on prod" in text and "ValueError: '***'" in text
        assert not [piece for piece in (*PIECES, "Hh4") if piece in text]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("aZ0 \"'\\/+&<%=\n\té😀$.", min_size=1, max_size=8))
def test_any_quoting_of_any_secret_is_recognised(middle):
    secret = f"Zq7{middle}Jm5"
    for quoting in QUOTINGS:
        found = pattern_of(secret).search(f"got {quoting(secret)}.")
        assert found and found[0].startswith("Zq7") and found[0].endswith("Jm5"), quoting(secret)


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_basic_header_that_a_task_has_built(user):
    header = b64encode(f"{user}:{conceal(SECRET)}".encode()).decode()
    assert redact(f"Basic {header} refused").endswith("*** refused") and len(redact(header)) <= 10


def test_overlapping_secrets_and_parts_of_secrets():
    for secret in ("abcd1234", "1234wxyz", "postgresql://app:Pw%409x@db/erp", "Bearer t0k3n", "test"):
        conceal(secret)
    assert redact("abcd1234wxyz, Pw@9x, t0k3n, the latest test\\ntest") == "***, ***, ***, the latest ***\\n***"


@pytest.mark.parametrize(
    ("name", "variable", "value", "is_shown"),
    [
        ("STAGE", "STAGE", "production", True),
        ("REGION", "AWS_REGION", "eu-west-1", True),
        ("PORT", "PORT", "8080", True),
        ("DB_PASSWORD", "X", "swordfish", False),
        ("X", "DB_PW", "swordfish", False),
        ("PGPASSWORD", "X", "12345", False),
        ("X", "Y", "hunter2", False),
        ("X", "Y", "correct-horse-battery-staple", False),
    ],
)
def test_which_values_count_as_secrets(tmp_path, monkeypatch, name, variable, value, is_shown):
    monkeypatch.setenv(variable, value)
    (outcome,) = shell(tmp_path, f'echo "${name}" >&2; exit 1', env={name: f"${{{variable}}}"})
    assert outcome.detail == (value if is_shown else "***")


def test_settings_in_a_url_stay_readable_and_keys_do_not(service, monkeypatch):
    monkeypatch.setenv("STAGE", "prod")
    monkeypatch.setenv("K", "swordfish")
    service.answer = lambda request: request.reply(500, request.path.encode())
    outcome = send(service.url + "/${STAGE}/in?apikey=${K}&token=Wr1tt3nOut&page=1234")
    assert outcome.detail.endswith("/prod/in?apikey=***&token=***&page=1234")


def test_no_cut_leaves_half_a_secret(tmp_path, service, monkeypatch):
    secret = conceal("Zq7" * 300)
    monkeypatch.setenv("LONG", secret)
    (tmp_path / "tasks.py").write_text("import os\ndef handle(m): raise ValueError((os.environ['LONG'] + ' ') * 200)")
    service.answer = lambda request: request.reply(500, f"{secret} ".encode() * 200)
    outcomes = [
        *hand_over(task(tmp_path, python="tasks:handle").destination(1), [Message()]),
        *shell(tmp_path, 'yes "$LONG" | head -n 200 >&2; exit 1'),
        send(service.url),
    ]
    for outcome in outcomes:
        assert "***" in outcome.detail
        assert "Zq" not in f"{outcome} {outcome.detail}" and "q7" not in f"{outcome} {outcome.detail}"
