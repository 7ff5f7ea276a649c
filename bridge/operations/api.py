"""The Python API."""

import os
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Self

from bridge.config import Config, load
from bridge.config.files import config_file
from bridge.message import Message
from bridge.operations import control, rows, status
from bridge.operations.arguments import BadArgument, optional, required, terms
from bridge.operations.context import Context, shell_user
from bridge.operations.post import Posters, prepare
from bridge.operations.seek import Sought, seek


class Bridge:
    """Posts to, and looks into, the queues of a config. Threads may share one. Every fault is a BridgeError."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise BadArgument("open one with Bridge.from_file(path)")
        self.context = Context(config)
        self.posters = Posters(self.context)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str] | None = None) -> Self:
        optional(path=path)
        return cls(load(config_file(path)))

    def post(self, queue: str, message: Message, *, idempotency_key: str | None = None) -> None:
        """Returns once the message is durable. A key makes a repeat harmless, as in the HTTP intake."""
        required(queue=queue)
        optional(idempotency_key=idempotency_key)
        for failure in self.posters.to(queue).post_each([prepare(message, idempotency_key)]).values():
            raise failure

    def post_many(self, queue: str, messages: Iterable[Message]) -> int:
        """Posts in order, in batches, and returns the count once all are durable."""
        required(queue=queue, messages=messages)
        return self.posters.post_many(queue, messages)

    def peek(self, queue: str, *, id: str | None = None, limit: int | None = 10) -> list[Message]:
        required(queue=queue)
        optional(id=id, limit=limit)
        found = rows.peek(self.context, queue, id, limit)
        return [item if isinstance(item, Message) else item.message for item in found]

    def delete(self, queue: str, *ids: str) -> int:
        required(queue=queue)
        for id in ids:
            required(id=id)
        return rows.delete_from(self.context, queue, ids, shell_user()) if ids else 0

    def status(self, *rules: str) -> list[dict[str, Any]]:
        for rule in rules:
            required(rule=rule)
        return status.status(self.context, rules)

    def reports(self, *rules: str, limit: int = 50) -> list[dict[str, Any]]:
        for rule in rules:
            required(rule=rule)
        required(limit=limit)
        return status.reports(self.context, rules, limit)

    def dead(self, **selection: Any) -> list[rows.Stored]:
        """Chosen by `ids`, `rules`, `queues`, `search`, `error`, `since` and `limit`; so are the next two."""
        return list(rows.find(self.context.store, rows.select(self.context, "dead", **terms(selection))))

    def retries(self, **selection: Any) -> list[rows.Stored]:
        return list(rows.find(self.context.store, rows.select(self.context, "retry", **terms(selection))))

    def replay(
        self, *, rate: float | None = None, edit: Callable[[Message], Message] | None = None, **selection: Any
    ) -> int:
        """With no selection, replays every dead letter; with a term that is given and empty, none."""
        optional(rate=rate, edit=edit)
        selection = terms(selection)
        if not all(selection.values()):
            return 0
        return rows.replay(self.context, rows.select(self.context, "dead", **selection), shell_user(), rate, edit)

    def pause(self, rule: str) -> None:
        required(rule=rule)
        control.set_paused(self.context, [rule], shell_user(), paused=True)

    def resume(self, rule: str) -> None:
        required(rule=rule)
        control.set_paused(self.context, [rule], shell_user(), paused=False)

    def seek(self, rule: str, to: str | datetime) -> Sought:
        """Moves a Kafka rule's position to "earliest", "latest", a time, or a duration ago such as "2h"."""
        required(rule=rule)
        if not isinstance(to, str | datetime):
            raise BadArgument(f'to must be "earliest", "latest", a datetime or text such as "2h", not {to!r:.60}')
        return seek(self.context, rule, to, shell_user())

    def close(self) -> None:
        self.posters.close()
        self.context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
