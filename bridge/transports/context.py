"""What a transport is given to work with."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from bridge.store.database import Database
    from bridge.store.databases import Databases

T = TypeVar("T")


class SharedObjects:
    """What the queues of one daemon or one command have in common, such as a transport's pool of connections."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._made: dict[Callable[[], Any], Any] = {}

    def get(self, make: Callable[[], T]) -> T:
        """The one result of `make`, which is a class or a module's function, and is called on first use."""
        with self._lock:
            if make not in self._made:
                self._made[make] = make()
            made: T = self._made[make]
            return made


@dataclass(frozen=True)
class TransportContext:
    """The fields from `rule` on describe the rule that reads the queue, if one does."""

    databases: "Databases | None" = None  # the store and the databases of other queues; a test may have none
    shared: SharedObjects = field(default_factory=SharedObjects)
    rule: str = ""
    exclusive: bool = False  # the rule keeps the queue's order
    group_by: str | None = None  # the rule's expression, as it was written
    to_database: bool = False  # the rule's first write is a row, where a receipt can stop a second copy
    runs_code: bool = False  # a message can crash the rule
    poll_every: float = 1.0  # seconds between looks at a source that cannot tell when messages arrive

    @property
    def store(self) -> "Database":
        assert self.databases, "the context of a rule has the store"
        return self.databases.store
