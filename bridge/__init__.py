"""queue-bridge: the names that tasks and producers import."""

from typing import TYPE_CHECKING, Any

from bridge.errors import BridgeError, ConfigError, Reject, Retry, Unavailable
from bridge.message import Failure, Message, Origin

if TYPE_CHECKING:
    from bridge.operations.api import Bridge

__all__ = ["Bridge", "BridgeError", "ConfigError", "Failure", "Message", "Origin", "Reject", "Retry", "Unavailable"]


def __getattr__(name: str) -> Any:
    # Task processes import this package too, and should not pay for SQLAlchemy.
    if name == "Bridge":
        from bridge.operations.api import Bridge

        return Bridge
    raise AttributeError(f"module 'bridge' has no attribute {name!r}")
