"""The adopt and dismiss commands, which answer the alerts that do not clear by themselves."""

import click

from bridge.cli.options import completer, config_options, open_bridge
from bridge.cli.output import say
from bridge.common.display import plural


@click.command()
@config_options
@click.argument("rule", shell_complete=completer("rules"))
@click.option("--from", "queue", metavar="QUEUE", help="Their queue, as status shows it. Default: the rule's own.")
def adopt(rule: str, queue: str | None) -> None:
    """Give a rule stored messages that no rule reads, or that another config left under its queue's name."""
    from bridge.operations.adopt import adopt
    from bridge.operations.context import shell_user

    say(f"{rule} has adopted {plural(adopt(open_bridge().context, rule, queue, shell_user()), 'message')}")


@click.command()
@config_options
@click.argument("rule", shell_complete=completer("rules"))
def dismiss(rule: str) -> None:
    """Clear a rule's alert about messages that its source discarded before they were read."""
    from bridge.operations.context import shell_user
    from bridge.operations.control import dismiss

    dismiss(open_bridge().context, rule, shell_user())
    say(f"dismissed the alert of {rule}")
