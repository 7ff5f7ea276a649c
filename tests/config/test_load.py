from datetime import UTC, datetime
from pathlib import Path

import pytest

from bridge import ConfigError
from bridge.common.secrets import redact
from bridge.common.settings import parse_duration, parse_size
from bridge.config import load
from bridge.config.files import read_variables
from bridge.config.timing import next_time, parse_rate
from bridge.store.sqlite import path_of

EACH = '[rules.r]\nfor_each.file = "items"\nfrom = { url = "stomp://h", name = "{item}" }\nto = { name = "DB.{item}" }'


def rule(name, *lines):
    return "\n".join([f'[rules.{name}]\nfrom = {{ name = "{name}" }}\ntask = "dump"', *lines, ""])


def test_the_full_example_loads_without_its_secrets():
    config = load(Path(__file__).with_name("full.toml"))
    assert list(config.rules) == ["copy", "process", "enrich", "escalate", "migrate.A", "migrate.B"]
    assert config.rules["copy"].source.name == "QUEUE1"
    assert config.rules["copy"].source.tls.ca_file == Path(__file__).with_name("ca.pem")
    assert config.rules["escalate"].dead_of == "EVENTS"
    assert (config.rules["migrate.B"].source.name, config.rules["migrate.B"].target.name) == ("B", "B")
    assert config.in_store(config.queues["SUB_MKT"])
    assert [rule.name for rule in config.select(["migrate"])] == ["migrate.A", "migrate.B"]


def test_the_default_store_is_beside_the_config(loaded, tmp_path):
    assert path_of(loaded("").store.url) == tmp_path / "bridge.db"


def test_for_each_reads_a_file_as_people_save_it(loaded, tmp_path):
    (tmp_path / "items").write_bytes("\ufeff# queues\r\nA.1\r\n\r\n  B  # old\r\nA.1\r\nC\u00a0".encode())
    rules = loaded(EACH).rules
    assert {name: rule.target.name for name, rule in rules.items()} == {"r.A.1": "DB.A.1", "r.B": "DB.B", "r.C": "DB.C"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [("A".encode("utf-16"), "save it as UTF-8"), (b"A\tB", "one a line"), (b"A\n" * 10_001, "expected 1 to 10,000")],
    ids=["utf-16", "columns", "many"],
)
def test_a_bad_for_each_file(faults, tmp_path, content, cause):
    (tmp_path / "items").write_bytes(content)
    assert cause in faults(EACH)[0]


def test_rules_lay_their_settings_over_the_defaults(loaded):
    rules = loaded(
        '[defaults]\nconsumers = 3\ngroup_by = "body.k"\ntimezone = "Asia/Tokyo"\n'
        + 'retry = { attempts = 5, delay = "1m" }\n'
        + rule("plain")
        + rule("own", "consumers = 1", 'mode = "keyed"', "retry.attempts = 2")
        + rule("daily", 'retry.schedule = "0 6 * * *"')
    ).rules
    plain, own, daily = (rules[name].settings for name in rules)
    assert (plain.consumers, plain.retry.attempts, plain.retry.delay, plain.group_by) == (3, 5, 60, None)
    assert (own.consumers, own.retry.attempts, own.retry.delay, str(own.group_by)) == (1, 2, 60, "body.k")
    assert (daily.retry.attempts, daily.retry.schedule, daily.retry.timezone) == (5, "0 6 * * *", "Asia/Tokyo")


def test_a_cycle_that_a_filter_can_end_is_allowed(loaded):
    assert loaded('[queues.A]\n[rules.r]\nfrom = "A"\nto = "A"\nsteps = [{ drop_unless = "n < 3" }]').rules


def test_two_consumer_groups_may_read_one_topic(loaded, faults):
    reader = '[rules.%s]\nfrom = { url = "kafka://h", name = "T", consumer_group = "%s" }\ntask = "dump"\n'
    assert len(loaded(reader % ("a", "one") + reader % ("b", "two")).rules) == 2
    assert "would compete" in faults(reader % ("a", "one") + reader % ("b", "one"))[0]


@pytest.mark.parametrize("reference", ["${PASSWORD}", "${file:password}"])
def test_a_secret_may_hold_any_character_and_is_never_shown(loaded, monkeypatch, tmp_path, reference):
    password = "p@ss/w#rd:?%41 é$"
    monkeypatch.setenv("PASSWORD", password)
    (tmp_path / "password").write_text(password + "\r\n")
    config = loaded(f'[queues.A]\nurl = "amqp://app:{reference}@h:5673/v"', thorough=True)
    address = config.queues["A"].url.address()
    assert (address.user, address.password, address.hosts, address.path) == ("app", password, (("h", 5673),), "/v")
    assert password not in repr(config) + repr(address) + redact(f"refused {password}")


def test_a_secret_is_needed_only_by_commands_that_use_it(site):
    site.configure('[queues.A]\n[queues.B]\nurl = "amqp://app:${UNSET}@127.0.0.1:1"')
    site.cli("post", "A", "--body", "x")
    assert "queues.B.url: the environment variable UNSET is not set" in site.cli("check", status=2).stderr


def test_an_env_file_is_taken_as_written(tmp_path):
    (tmp_path / "env").write_bytes(b"\xef\xbb\xbfA=p$x${y}#z\r\n\r\n# note\r\nexport B = 'a #b'\r\nC=\r\n")
    assert read_variables(tmp_path / "env") == {"A": "p$x${y}#z", "B": "a #b", "C": ""}


@pytest.mark.parametrize("line", ['B="hunter22', "B: hunter22", "hunter22"])
def test_a_bad_line_in_an_env_file_is_named_but_not_shown(tmp_path, line):
    (tmp_path / "env").write_text(f"A=1\n\n{line}\n")
    with pytest.raises(ConfigError, match="line 3: expected NAME=value") as refusal:
        read_variables(tmp_path / "env")
    assert "hunter22" not in str(refusal.value).replace(str(tmp_path), "")


def test_durations_sizes_and_rates():
    assert [parse_duration(text) for text in ("500ms", "1h30m", "1.5 d", "1w", 0)] == [0.5, 5400, 129600, 604800, 0]
    assert [parse_size(text) for text in ("1kB", "1KiB", "2 MiB", 7)] == [1000, 1024, 2**21, 7]
    assert [parse_rate(text) for text in ("100/s", "30/m", "5/10s")] == [100, 0.5, 0.5]


def test_a_schedule_follows_summer_time():
    def after(day):
        moment = next_time("0 6 * * *", "Europe/Amsterdam", datetime(2026, 3, day, tzinfo=UTC).timestamp())
        return datetime.fromtimestamp(moment, UTC).hour

    assert (after(28), after(29)) == (5, 4)


@pytest.mark.parametrize("name", ["", "B/staged", "bridge:alerts"])
def test_a_database_queue_cannot_be_given_a_name_that_the_store_keeps(tmp_path, name):
    (tmp_path / "bridge.toml").write_text(f'[queues.A]\nname = "{name}"\n')
    with pytest.raises(ConfigError, match=f"^queues.A.name: '{name}' cannot be a name"):
        load(tmp_path / "bridge.toml")
