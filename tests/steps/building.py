from contextlib import contextmanager

from bridge.steps import STEPS, pipeline


def steps(*tables, folder="."):
    return [
        STEPS[next(iter(table.keys() & STEPS.keys()))].model_validate(
            table, context={"folder": folder, "key": f"rules.r.steps[{at}]"}
        )
        for at, table in enumerate(tables)
    ]


@contextmanager
def unsplit(built):
    """As `pipeline`, for steps that give one message, or None if they drop it."""

    def only(message):
        [result] = apply(message) or [None]
        return result

    with pipeline(built) as apply:
        yield only


def through(message, *tables, folder="."):
    with unsplit(steps(*tables, folder=folder)) as apply:
        return apply(message)
