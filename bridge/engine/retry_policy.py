"""Decides what becomes of a message that failed."""

import random
import time

from bridge.config import Rule
from bridge.config.timing import next_time
from bridge.contracts import BridgeError, Crash, Delivery, DeliveryError, Reject, Unavailable
from bridge.engine.cycles import MAX_COPIES, Cycles
from bridge.store.failures import MAX_CRASHES, FailedAttempt
from bridge.transports.database.deliveries import past_of

MAX_HOPS = 64
MAX_WAIT = 366 * 86400.0


def judge(rule: Rule, delivery: Delivery, error: DeliveryError) -> FailedAttempt:
    """A message for which no next try can be worked out becomes a dead letter, so that it stops no other."""
    try:
        return _judge(rule, delivery, error)
    except Exception as cause:
        return FailedAttempt(rule.name, f"{error}; no retry could be planned: {describe(cause)}", None, error.detail)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}"


def _judge(rule: Rule, delivery: Delivery, error: DeliveryError) -> FailedAttempt:
    policy = rule.settings.retry
    attempts = delivery.taken.attempt
    verdict = FailedAttempt(rule.name, str(error), None, error.detail, attempts)
    if isinstance(error, Reject):
        return verdict
    if isinstance(error, Crash):
        verdict.kind, verdict.crashes = "crashed", past_of(delivery).crashes + 1
        if verdict.crashes < MAX_CRASHES:
            verdict.wait = 0
        else:
            verdict.error = f"poison: {error} ({verdict.crashes} tries in a row, the last two alone)"
        return verdict
    verdict.kind = "unavailable" if isinstance(error, Unavailable) else "failed"
    if policy.attempts != "unlimited" and attempts >= policy.attempts:
        return verdict
    least = min(MAX_WAIT, error.not_before)
    if error.after is not None:
        verdict.wait = max(least, min(MAX_WAIT, error.after))
    elif policy.schedule:
        now = time.time()
        verdict.wait = next_time(policy.schedule, policy.timezone, now + least) - now
    else:
        verdict.wait = max(least, policy.wait(attempts) * (1 + random.random() * policy.jitter))
    return verdict


def barred(rule: Rule, delivery: Delivery, now: float, cycles: Cycles) -> FailedAttempt | None:
    """The dead letter that a message must become without a try, if any."""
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
