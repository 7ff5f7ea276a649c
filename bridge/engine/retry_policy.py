"""Decides what becomes of a message that failed."""

import random
import time

from bridge.config import Rule
from bridge.config.timing import next_time
from bridge.contracts import Delivery
from bridge.engine.cycles import MAX_COPIES, Cycles
from bridge.errors import Crash, DeliveryError, OutageError, Reject, describe
from bridge.store.failures import MAX_CRASHES, FailedAttempt

MAX_HOPS = 64
MAX_WAIT = 366 * 86400.0


def after_failure(rule: Rule, delivery: Delivery, error: DeliveryError) -> FailedAttempt:
    """A message for which no next try can be worked out becomes a dead letter, so that it stops no other."""
    try:
        return _plan_retry(rule, delivery, error)
    except Exception as cause:
        return FailedAttempt(rule.name, f"{error}; no retry could be planned: {describe(cause)}", None, error.detail)


def _plan_retry(rule: Rule, delivery: Delivery, error: DeliveryError) -> FailedAttempt:
    policy = rule.settings.retry
    attempts = delivery.taken.attempt
    failure = FailedAttempt(rule.name, str(error), None, error.detail, attempts)
    if isinstance(error, Reject):
        return failure
    if isinstance(error, Crash):
        failure.kind, failure.crashes = "crashed", delivery.crashes + 1
        if failure.crashes < MAX_CRASHES:
            failure.wait = 0
        else:
            failure.error = f"poison: {error} ({failure.crashes} tries in a row, the last two alone)"
        return failure
    failure.kind = "unavailable" if isinstance(error, OutageError) else "failed"
    if policy.attempts != "unlimited" and attempts >= policy.attempts:
        return failure
    least = min(MAX_WAIT, error.not_before)
    if error.after is not None:
        failure.wait = max(least, min(MAX_WAIT, error.after))
    elif policy.schedule:
        now = time.time()
        failure.wait = next_time(policy.schedule, policy.timezone, now + least) - now
    else:
        failure.wait = max(least, policy.wait(attempts) * (1 + random.random() * policy.jitter))
    return failure


def without_a_try(rule: Rule, delivery: Delivery, now: float, cycles: Cycles) -> FailedAttempt | None:
    """The dead letter that a message must become without a try, if any."""
    try:
        return _screen(rule, delivery, now, cycles)
    except Exception as error:
        return FailedAttempt(rule.name, f"its fields cannot be read: {describe(error)}")


def _screen(rule: Rule, delivery: Delivery, now: float, cycles: Cycles) -> FailedAttempt | None:
    message = delivery.message
    if delivery.error:
        return FailedAttempt(rule.name, str(delivery.error), None, delivery.error.detail, message.attempt)
    if message.hops > MAX_HOPS:
        return FailedAttempt(
            rule.name, f"it has passed {MAX_HOPS} rules, so they must form a cycle", attempts=message.attempt
        )
    if message.hops > 1 and cycles.multiplies(message):
        error = f"over {MAX_COPIES} copies of it came round at once, so the rules must form a cycle that branches"
        return FailedAttempt(rule.name, error, attempts=message.attempt)
    if message.expires_at and message.expires_at.timestamp() <= now:
        error = f"expired: its expires_at was {message.expires_at.isoformat(timespec='seconds')}"
        return FailedAttempt(rule.name, error, attempts=max(1, message.attempt - 1), kind="expired")
    return None
