"""The children of a message that a step has split: their keys, and what their outcomes mean for their parent."""

import copy
from collections import OrderedDict, deque
from collections.abc import Sequence
from hashlib import sha256

from bridge.contracts import NOT_STARTED, Delivery, Done, NotStarted, Outcome, digest, error_of
from bridge.errors import DeliveryError, OutageError, Reject
from bridge.message import Message

MAX_CHILDREN = 1_000_000  # of one message, through all its steps
MAX_REMEMBERED = 2 * MAX_CHILDREN  # keys of secured children whose parents are not settled


def children_of(parent_key: bytes, messages: Sequence[Message]) -> list[Delivery]:
    """A child's key comes from its parent's key, its own content, and how many equal siblings are ahead of it.

    The key is thus the same when the parent is split again after a crash. It leaves out the child's index: if a step
    gave its list in another order the second time, one child would pass for a copy of another, and be lost.
    """
    children = []
    by_content: dict[bytes, list[Delivery]] = {}
    for index, message in enumerate(messages):
        parameters = message.parameters | {"split_index": 0, "split_count": 0}  # not those of an earlier split
        child = Delivery(message.replace(parameters=parameters), size=len(message.body or b""))
        by_content.setdefault(digest("", child.message), []).append(child)
        child.message.parameters.update(split_index=index, split_count=len(messages))
        children.append(child)
    for content, twins in by_content.items():
        if len(twins) > 1:
            twins.sort(key=_undigested)
        for number, child in enumerate(twins, 1):
            child.fingerprint = sha256(parent_key + content + number.to_bytes(4)).digest()[:16]
    return children


def _undigested(child: Delivery) -> str:
    """The fields that a digest leaves out. Siblings that differ only in these are numbered by them."""
    each = child.message
    texts = each.id, each.reply_to, each.content_type, each.content_encoding
    return repr((texts, each.priority, each.timestamp, each.expires_at, each.group_seq, each.is_text, each.extras))


class Split:
    """One try at delivering the children of one message. The parent's outcome is Done only if all of theirs are.

    `secured` has the keys of the children that need no further try, and this try adds to it. With `singly`, a child
    starts only once the one before it is secured.
    """

    def __init__(self, parent: Delivery, children: list[Delivery], secured: set[bytes], singly: bool) -> None:
        self.parent = parent
        self.is_over = False  # the parent has its outcome, though children may still be in flight
        self._is_recalled = False
        self._secured, self._singly = secured, singly
        self._unwritten = deque(child for child in children if child.key not in secured)
        self._in_flight = 0
        self._done = Done.DELIVERED if secured else Done.DUPLICATE
        self._error: DeliveryError | None = None

    @property
    def has_stragglers(self) -> bool:
        """The parent has its outcome, and some children have yet to get theirs."""
        return self.is_over and self._in_flight > 0

    def next_children(self) -> list[Delivery]:
        """The children to write now."""
        if self.is_over or self._in_flight:
            return []
        children = [self._unwritten.popleft() for _ in range(len(self._unwritten))[: 1 if self._singly else None]]
        self._in_flight = len(children)
        return children

    def recall(self) -> None:
        """No further child starts."""
        self._is_recalled = True

    def note(self, child: Delivery, outcome: Outcome) -> Outcome | None:
        """Takes in a child's outcome. Returns the parent's, if this one decides it."""
        self._in_flight -= 1
        if (error := error_of(outcome)) is None:
            self._secured.add(child.key)
            self._done = Done.DELIVERED if outcome is Done.DELIVERED else self._done
        elif isinstance(error, OutageError):  # the worker must hear of it now, since the siblings wait for its recall
            return self._end(outcome if isinstance(outcome, NotStarted) else error)
        elif self._error is None or (isinstance(self._error, Reject) and not isinstance(error, Reject)):
            self._error = _naming(child, error)  # a child that may yet succeed gets its retries first
        return self.outcome()

    def outcome(self) -> Outcome | None:
        """The parent's outcome, the first time that it is asked for with nothing left to wait for."""
        if self._in_flight:
            return None
        if self._unwritten and not self._error:
            return self._end(NOT_STARTED) if self._is_recalled else None
        return self._end(self._error or self._done)

    def _end(self, outcome: Outcome) -> Outcome | None:
        was_over, self.is_over = self.is_over, True
        return None if was_over else outcome


def _naming(child: Delivery, error: DeliveryError) -> DeliveryError:
    named = copy.copy(error)
    named.args = (f"the child with split_index {child.message.parameters.get('split_index')}: {error}",)
    return named


class SecuredChildren:
    """Remembers which children are secured until their parent is, so that a pause or a retry does not repeat them.

    It is kept in memory only. After a restart all children go again, and a database queue knows them by their keys.
    """

    def __init__(self) -> None:
        self._by_parent: OrderedDict[bytes, set[bytes]] = OrderedDict()
        self._added = 0

    def of(self, parent: Delivery, children: int) -> set[bytes]:
        self._added += children
        if self._added > MAX_REMEMBERED // 10:  # counting them all is too slow to do for each parent
            self._added, total = 0, sum(len(keys) + 1 for keys in self._by_parent.values())
            while total > MAX_REMEMBERED:
                total -= len(self._by_parent.popitem(last=False)[1]) + 1
        return self._by_parent.setdefault(parent.key, set())

    def forget(self, parent: Delivery) -> None:
        self._by_parent.pop(parent.key, None)
