"""The Python API."""

from typing import Any, Self, Unpack

from bridge.config import Config, load
from bridge.config.files import config_file
from bridge.message import Message
from bridge.operations import control, rows, status
from bridge.operations.arguments import (
    BadArgument,
    Count,
    Editor,
    FilePath,
    Messages,
    OneMessage,
    Rate,
    SeekTarget,
    SelectionArguments,
    TextArgument,
    checked,
)
from bridge.operations.context import Context, shell_user
from bridge.operations.post import Posters, prepare
from bridge.operations.seek import SeekResult, seek


class Bridge:
    """Posts to, and looks into, the queues of a config. Threads may share one. Every fault is a BridgeError."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise BadArgument("open one with Bridge.from_file(path)")
        self.context = Context(config)
        self.posters = Posters(self.context)

    @classmethod
    @checked
    def from_file(cls, path: FilePath | None = None) -> Self:
        return cls(load(config_file(path)))

    @checked
    def post(self, queue: TextArgument, message: OneMessage, *, idempotency_key: TextArgument | None = None) -> None:
        """Returns once the message is durable. A key makes a repeat harmless, as in the HTTP intake."""
        for failure in self.posters.to(queue).post_each([prepare(message, idempotency_key)]).values():
            raise failure

    @checked
    def post_many(self, queue: TextArgument, messages: Messages) -> int:
        """Posts in order, in batches, and returns the count once all are durable."""
        return self.posters.post_many(queue, messages)

    @checked
    def peek(self, queue: TextArgument, *, id: TextArgument | None = None, limit: Count | None = 10) -> list[Message]:
        found = rows.peek(self.context, queue, id, limit)
        return [item if isinstance(item, Message) else item.message for item in found]

    @checked
    def delete(self, queue: TextArgument, *ids: TextArgument) -> int:
        return rows.delete_from(self.context, queue, ids, shell_user()) if ids else 0

    @checked
    def status(self, *rules: TextArgument) -> list[dict[str, Any]]:
        return status.status(self.context, rules)

    @checked
    def reports(self, *rules: TextArgument, limit: Count = 50) -> list[dict[str, Any]]:
        return status.reports(self.context, rules, limit)

    @checked
    def dead(self, **selection: Unpack[SelectionArguments]) -> list[rows.Stored]:
        """Chosen by `ids`, `rules`, `queues`, `search`, `error`, `since` and `limit`, as in `retries` and `replay`."""
        return list(rows.find(self.context.store, rows.select(self.context, "dead", **selection)))

    @checked
    def retries(self, **selection: Unpack[SelectionArguments]) -> list[rows.Stored]:
        return list(rows.find(self.context.store, rows.select(self.context, "retry", **selection)))

    @checked
    def replay(
        self, *, rate: Rate | None = None, edit: Editor | None = None, **selection: Unpack[SelectionArguments]
    ) -> int:
        """With no selection, replays every dead letter; with a term that is given and empty, none."""
        if not all(term for term in selection.values() if term is not None):
            return 0
        return rows.replay(self.context, rows.select(self.context, "dead", **selection), shell_user(), rate, edit)

    @checked
    def pause(self, rule: TextArgument) -> None:
        control.set_paused(self.context, [rule], shell_user(), paused=True)

    @checked
    def resume(self, rule: TextArgument) -> None:
        control.set_paused(self.context, [rule], shell_user(), paused=False)

    @checked
    def seek(self, rule: TextArgument, to: SeekTarget) -> SeekResult:
        """Moves a Kafka rule's position to "earliest", "latest", a time, or a duration ago such as "2h"."""
        return seek(self.context, rule, to, shell_user())

    def close(self) -> None:
        self.posters.close()
        self.context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
