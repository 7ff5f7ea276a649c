"""The errors that users see, and those with which a destination says why it did not deliver a message."""

from datetime import timedelta


class BridgeError(Exception):
    """A fault whose text is fit to show to a user as it is."""


class ConfigError(BridgeError):
    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class DeliveryError(BridgeError):
    """Why a message was not delivered. The subclasses are siblings, and each asks the worker for one next move.

    `detail` holds a traceback or a response. `after` is the user's own wait in seconds, and replaces that of the retry
    policy. `not_before` is the wait that a server asked for, also in seconds: it can only make a wait longer.
    """

    def __init__(
        self,
        reason: str = "",
        *,
        after: float | timedelta | None = None,
        not_before: float | None = None,
        detail: str | None = None,
    ) -> None:
        super().__init__(reason or type(self).__name__)
        self.after = after.total_seconds() if isinstance(after, timedelta) else None if after is None else float(after)
        self.not_before = max(0.0, not_before or 0.0)
        self.detail = detail


class Retry(DeliveryError):
    """This message failed: spend an attempt and try it later."""


class Crash(DeliveryError):
    """This message killed or hung its process: two more tries, each alone, whatever the retry policy."""


class Reject(DeliveryError):
    """This message can never succeed: make it a dead letter now."""


class Unavailable(DeliveryError):
    """An outage: back off as a rule and spend no attempt, unless other messages prove to pass meanwhile."""


class Down(DeliveryError):
    """An outage that no message can have caused, such as a refused connection: close, back off, open again."""


class Unconfirmed(DeliveryError):
    """The connection broke with this message unconfirmed. As for Down, but it may have arrived, or be the cause."""


OutageError = Unavailable | Down | Unconfirmed  # after these, the message waits and spends no attempt


def describe(error: BaseException) -> str:
    """The error's text. That of an unexpected error starts with its type."""
    return str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}"
