"""`check` refuses the settings of a task or a lookup that can only be a mistake."""

import pytest

from tests.tasks.driving import task

URL = '"http://127.0.0.1:9/in"'
SQL = 'lookup = "sqlite:///erp.db"'
TASKS = {
    f'http = {URL}, tls = {{ ca_file = "ca.pem" }}': "tls needs an https:// URL",
    'http = "http://127.0.0.1:9/in#top"': "what follows a #",
    'http = "http://127.0.0.1:0/in"': "expected http://",
    'http = "http://127.0.0.1:9/{{body.id}}"': "doubled braces",
    'http = "http://127.0.0.1:9/in?key=$API_KEY"': "a variable needs braces",
    'http = "http://a:b@127.0.0.1:9/", headers = { authorization = "x" }': "only one can be sent",
    f'http = {URL}, headers = {{ Authorization = "Bearer $TOKEN" }}': "a variable needs braces",
    f'http = {URL}, headers = {{ X-A = "1", x-a = "2" }}': "given twice",
    f'http = {URL}, headers = {{ X-A = "1\\n" }}': "line break",
    f'http = {URL}, headers = {{ Upgrade = "h2c" }}': "not a header that can be set",
    f'http = {URL}, headers = {{ Idempotency-Key = "order" }}': "one key for all",
    f'http = {URL}, done_on = ["5xx"]': "would discard every message",
    f"http = {URL}, done_on = [409], reject_on = [409]": "in both reject_on and done_on",
    'command = ["true", "{body.id}"]': "{body.id} would be passed as it is",
    'command = ["true", "http://127.0.0.1:9/{body.id}"]': "would be passed as it is",
    'command = ["true", "--token=${TOKEN}"]': "${TOKEN} would be passed as it is",
    'command = ["true"], env = { ID = "{body.id}" }': "not filled in here",
    'command = ["true"], env = { BRIDGE_ID = "1" }': "set from each message",
}
LOOKUPS = {
    f'lookup = {URL}, tls = {{ ca_file = "ca.pem" }}': "tls needs an https:// URL",
    f"lookup = {URL}, done_on = [404]": "unknown key",
    f'{SQL}, query = " "': "expected a SELECT",
    f'{SQL}, query = "SELECT 1 WHERE 1 = {{body.id}}"': "write :name",
    'lookup = "sqlite:///{body.tenant}.db", query = "SELECT 1"': "not filled in here",
}


def refusals(site, rules):
    tables = (f'[queues.Q{at}]\n[rules.r{at}]\nfrom = "Q{at}"\n{rule}\n' for at, rule in enumerate(rules))
    site.configure("".join(tables))
    return site.cli("check", status=2).stderr.splitlines()


def test_check_names_each_mistake(site):
    rules = [f"task = {{ {keys} }}" for keys in TASKS] + [f'task = "dump"\nsteps = [{{ {keys} }}]' for keys in LOOKUPS]
    lines = refusals(site, rules)
    for at, cause in enumerate([*TASKS.values(), *LOOKUPS.values()]):
        (line,) = [line for line in lines if f"rules.r{at}." in line]
        assert cause in line


def test_check_refuses_a_lookup_that_writes(site):
    lines = refusals(site, [f'task = "dump"\nsteps = [{{ {SQL}, query = "DELETE FROM customers" }}]'])
    assert "cannot run DELETE" in "".join(lines)


@pytest.mark.parametrize(
    "table",
    [
        {"command": ["sh", "-ec", "${PROGRAM}"]},
        {"command": ["jq", "{id: .body.id}"], "env": {"FORMAT": '{"a": 1}', "PRICE": "$5"}},
        {"http": "http://127.0.0.1:9/odata/$metadata?$filter={body.id}&q={{}}"},
        {"http": "http://127.0.0.1:9/", "headers": {"Idempotency-Key": "{body.id}"}},
    ],
)
def test_what_only_looks_like_one_is_accepted(table):
    assert task(**table).key == "rules.r.task"
