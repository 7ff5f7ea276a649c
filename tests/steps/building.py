from bridge.steps import STEPS, pipeline


def steps(*tables, folder="."):
    return [
        STEPS[next(iter(table.keys() & STEPS.keys()))].model_validate(
            table, context={"folder": folder, "key": f"rules.r.steps[{at}]"}
        )
        for at, table in enumerate(tables)
    ]


def through(message, *tables, folder="."):
    with pipeline(steps(*tables, folder=folder)) as apply:
        return apply(message)
