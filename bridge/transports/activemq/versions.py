"""What the server's greeting tells about its faults."""

import re
from typing import NamedTuple

_NUMBER = re.compile(r"ActiveMQ(?:-Artemis)?/(\d+)\.(\d+)\.(\d+)")


class BrokerVersion(NamedTuple):
    is_artemis: bool
    version: tuple[int, ...] | None  # None if the server hides it, and then it is taken to be recent.

    @classmethod
    def from_greeting(cls, headers: dict[str, str]) -> "BrokerVersion":
        name = headers.get("server", "Artemis")  # Only Artemis can be told to hide its name.
        number = _NUMBER.search(name)
        return cls("Artemis" in name, tuple(map(int, number.groups())) if number else None)

    def __str__(self) -> str:
        return f"{'Artemis' if self.is_artemis else 'ActiveMQ'} {'.'.join(map(str, self.version or ()))}"

    def _is_before(self, *version: int) -> bool:
        return self.version is not None and self.version < version

    def fault(self, reads_topic: bool) -> str | None:
        """Why this server is not safe to use."""
        if not self.is_artemis and self._is_before(5, 16, 4):
            return f"{self} alters headers that hold a carriage return (AMQ-8409); 5.16.4 or later is needed"
        if self.is_artemis and self._is_before(2, 32):
            return f"{self} fails to deliver empty messages over STOMP (ARTEMIS-4529); 2.32 or later is needed"
        if self.is_artemis and reads_topic and self._is_before(2, 38):
            return f"{self} can misread a large message that two subscriptions get (ARTEMIS-5054); a topic needs 2.38"
        return None

    @property
    def has_java_text(self) -> bool:
        """True if a text's bytes pass between JMS and STOMP unconverted, in Java's modified UTF-8 (AMQ-8398)."""
        if self.is_artemis:
            return False
        return self._is_before(5, 18, 6) or (self._is_before(6, 1, 4) and not self._is_before(6))
