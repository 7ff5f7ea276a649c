"""What lookups by HTTP and by SQL share: putting the record into the message."""

from abc import abstractmethod
from typing import Any

from bridge.contracts import Delivery, Done
from bridge.errors import DeliveryError, Reject, Retry
from bridge.expressions import Scope, json_body
from bridge.message import Message
from bridge.steps.base import with_body, with_parameters
from bridge.steps.lookup_settings import LookupSettings
from bridge.transports.kit.blocking import BlockingDestination


class LookupPool(BlockingDestination):
    def __init__(self, step: LookupSettings, consumers: int) -> None:
        super().__init__(consumers, stall_timeout=step.timeout + 30)
        self.step = step
        self._part, _, self._place = (step.into or "").partition(".")

    @abstractmethod
    def fetch(self, message: Message, scope: Scope) -> Any:
        """Fetches the message's record, as a JSON value. Raises DeliveryError."""

    def too_large(self) -> Reject:
        return Reject(f"the record from {self.step.lookup} is over max_size, {self.step.max_size:,} bytes")

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        try:
            batch[0].message = self._enriched(batch[0].message)
        except DeliveryError as error:
            return self.report(batch, error)
        self.report(batch, Done.DELIVERED)

    def _enriched(self, message: Message) -> Message:
        in_body = self._part == "body" and self._place
        if in_body and message.body is None:
            return message  # a tombstone has no place for a record, and its delete must still arrive
        # The body is parsed before the fetch, so that one which can never take the record does not wait days for it.
        scope = {"body": json_body(message)} if in_body else {}
        if in_body and not isinstance(scope["body"], dict):
            raise Reject(f"the body is not a JSON object, so it has no {self.step.into}")
        record = self.fetch(message, scope)
        if in_body:
            *parents, name = self._place.split(".")
            table = scope["body"]
            for parent in parents:
                if not isinstance(table := table.setdefault(parent, {}), dict):
                    raise Reject(f"{parent} is not a JSON object, so there is no {self.step.into}")
            table[name] = record
            message = with_body(message, scope["body"])
        elif self._part:
            message = with_parameters(message, {self._place: record}) if self._place else with_body(message, record)
        if self.step.require and not self.step.require.holds(message):
            raise Retry(f"not there yet: {self.step.require} is not true")
        return message
