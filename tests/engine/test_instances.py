"""Status, where instances have one name."""

from tests.engine.flows import numbered, task_rule, write_task
from tests.support import eventually


def test_namesakes_are_told_apart_and_a_successor_takes_the_name(site):
    def instances():
        with site.api() as bridge:
            return {row["pid"]: (row["name"], row["state"]) for row in bridge.status() if row["kind"] == "instance"}

    write_task(site, "if n: wait_for('go')")
    task_rule(site)
    site.post("IN", numbered(2))
    first = site.start("--instance", "a")
    eventually(lambda: site.json("reports"))
    second = site.start("--instance", "a")
    names = {name for name, _ in instances().values()}
    assert len(names) == 2 and all(name.startswith("a~") for name in names)
    assert site.row("work")["instances"].keys() == names

    with site.api() as bridge:
        started = max(row["since"] for row in bridge.status() if row["kind"] == "instance")
    eventually(lambda: site.row(instances()[first.pid][0], "instance")["seen_at"] > started)
    first.kill()
    assert [instances()[each.pid][1] for each in (first, second)] == ["stopped", "running"]
    assert site.json("reports")[0]["status"] == "interrupted"

    second.kill()
    third = site.start("--instance", "a")
    assert instances() == {third.pid: ("a", "running")}
