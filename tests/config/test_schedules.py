"""Cron schedules through both changes of daylight saving."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge import Message, Retry
from bridge.config.timing import next_time
from bridge.contracts import Delivery
from bridge.engine.retry_policy import after_failure
from bridge.engine.schedule import Schedule


def at(text):
    return datetime.fromisoformat(text).timestamp()


SECOND_0205 = at("2026-10-25T02:05+01:00")
NEXT_NIGHT = at("2026-10-26T02:20+01:00")
# Havana changes at midnight, Lord Howe by half an hour and Troll by two hours.
CHANGES = [
    ("Europe/Paris", at("2026-03-29T01:00Z")),
    ("Europe/Paris", at("2026-10-25T01:00Z")),
    ("America/Havana", at("2024-03-10T05:00Z")),
    ("America/Havana", at("2024-11-03T05:00Z")),
    ("Australia/Lord_Howe", at("2024-04-06T15:00Z")),
    ("Australia/Lord_Howe", at("2024-10-05T15:30Z")),
    ("Antarctica/Troll", at("2024-10-27T01:00Z")),
]
MINUTES = {"0": {0}, "20": {20}, "15,45": {15, 45}, "*/20": {0, 20, 40}}
HOURS = {"0": {0}, "2": {2}, "1-3": {1, 2, 3}, "*": set(range(24)), "*/2": set(range(0, 24, 2))}
STEP = timedelta(minutes=5)


@pytest.mark.parametrize(
    ("schedule", "after", "expected"),
    [
        ("20 2 * * *", SECOND_0205, NEXT_NIGHT),
        ("0 20 2 * * *", at("2026-10-25T02:20+02:00"), NEXT_NIGHT),
        ("20 2 * * *", at("2026-03-29T00:00+01:00"), at("2026-03-29T03:00+02:00")),
        ("20 * * * *", at("2026-10-25T02:20+02:00"), at("2026-10-25T02:20+01:00")),
        ("* * * * * *", at("2026-10-25T02:59:59.5+02:00"), at("2026-10-25T02:00+01:00")),
    ],
)
def test_the_next_time(schedule, after, expected):
    assert next_time(schedule, "Europe/Paris", after) == expected


def watched(minute, hour, zone, start):
    """The times at which someone who looks at the clock every five minutes would start the job."""
    moment = datetime.fromtimestamp(start, UTC)
    latest = moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None)
    while moment := moment + STEP:
        clock = moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None)
        passed = [clock] if "*" in minute + hour else [clock - n * STEP for n in range((clock - latest) // STEP)]
        latest = max(latest, clock)
        if any(time.minute in MINUTES[minute] and time.hour in HOURS[hour] for time in passed):
            yield moment.timestamp()


@settings(max_examples=300)
@given(st.sampled_from(CHANGES), st.sampled_from(list(MINUTES)), st.sampled_from(list(HOURS)), st.floats(-9000, 9000))
def test_a_schedule_fires_once_and_only_when_due(change, minute, hour, offset):
    zone, moment = change
    after = moment + round(offset, 3)
    expected = next(time for time in watched(minute, hour, zone, moment - 4 * 3600) if time > after)
    assert next_time(f"{minute} {hour} * * *", zone, after) == expected
    assert next_time(f"0 {minute} {hour} * * *", zone, after) == expected


def test_in_the_repeated_hour_a_retry_and_a_scheduled_rule_wait_for_the_next_night(loaded, monkeypatch):
    rule = loaded("""
        [rules.r]
        from = { name = "Q" }
        task = "dump"
        timezone = "Europe/Paris"
        schedule = "20 2 * * *"
        retry = { schedule = "20 2 * * *" }
    """).rules["r"]
    monkeypatch.setattr("time.time", lambda: SECOND_0205)
    assert after_failure(rule, Delivery(Message()), Retry("not yet")).wait == NEXT_NIGHT - SECOND_0205
    timer = Schedule(rule.settings.schedule, rule.settings.timezone)
    assert (timer.is_open(), timer.due) == (False, NEXT_NIGHT)
