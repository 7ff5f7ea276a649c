"""The command that moves a Kafka rule's position."""

import click

from bridge.cli.options import completer, config_options, json_option, open_bridge
from bridge.cli.output import complain, print_json, print_table


@click.command()
@config_options
@click.argument("rule", shell_complete=completer("rules"))
@click.option("--to", required=True, metavar="WHERE", help='earliest, latest, a time, or "2h" for that long ago.')
@json_option
def seek(rule: str, to: str, as_json: bool) -> None:
    """Move a Kafka rule's position, to deliver records again or to pass over them.

    Instances that are running follow. Retries, dead letters and staged messages stay as they are.
    """
    partitions, confirmed = open_bridge().seek(rule, to)
    if as_json:
        print_json(partitions)
    else:
        print_table(["PARTITION", "BEFORE", "AFTER", "BACKLOG"], [list(row.values()) for row in partitions])
    if not confirmed:
        complain("the position is saved, but a running instance has not followed yet")
