"""When a rule runs and when it tries again."""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from bridge.common.settings import Duration, Settings, parse_duration
from bridge.config.faults import did_you_mean

_NEVER = 50 * 365 * 86400.0  # cronsim gives up after fifty years without a match


def _cron(text: str) -> str:
    example = 'write five fields, such as "0 6 * * *" for 06:00 each day'
    try:
        next(CronSim(text, datetime.now(UTC)))
    except CronSimError as error:
        raise ValueError(f"{text!r} is not a cron schedule ({str(error).lower()}); {example}") from None
    except StopIteration:
        raise ValueError(f"{text!r} never comes round") from None
    return text


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        # Suggest only places. The closest abbreviation may be another continent's, or have no summer time.
        hint = did_you_mean(name, [zone for zone in sorted(available_timezones()) if "/" in zone and "Etc" not in zone])
        hint = hint or '; write a place, such as "Europe/Paris"'
        raise ValueError(f"unknown time zone {name!r}{hint}") from None


def parse_rate(text: Any) -> float:
    parts = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*/\s*(\d*)\s*([smhd])\s*", str(text).lower())
    if not parts or not float(parts[1]) or parts[2].startswith("0"):
        raise ValueError(f'{text!r} is not a rate; write "100/s", "30/m" or "5/10s"')
    return float(parts[1]) / parse_duration((parts[2] or "1") + parts[3])


def parse_replay_rate(given: str | float) -> float:
    """A replay also takes a bare number, as so many a second."""
    return parse_rate(f"{given}/s" if re.fullmatch(r"\s*[\d.]+\s*", str(given)) else given)


def _attempts(value: Any) -> Any:
    if str(value).lower() == "unlimited":
        return "unlimited"
    if type(value) is not int or value < 1:
        raise ValueError('expected a number of tries, 1 or more, or "unlimited"')
    return value


def next_time(schedule: str, zone: str, after: float) -> float:
    """The first moment of a cron schedule that is later than `after`, both in seconds since 1970.

    When daylight saving changes the clock, this follows Debian's cron. A schedule that names its hours and minutes
    fires once: at the first of a repeated time, and at the end of the gap for a skipped one. A schedule with * for
    either keeps its pace in real time, so it fires through both passes of a repeated hour.
    """
    place = ZoneInfo(zone)
    minute, hour = schedule.split()[-5:-3]
    is_periodic = minute.startswith("*") or hour.startswith("*")
    start = datetime.fromtimestamp(after, place).replace(tzinfo=None, fold=0)
    first, second = _moments(start, place)
    found = math.inf
    # Within a repeated hour, clock times that are already past may come again, so the search starts before them.
    for clock in CronSim(schedule, start - timedelta(seconds=second - first)):
        first, second = _moments(clock, place)
        if first > second and is_periodic:
            if first > after + _NEVER:  # all its times fall in the hour that is skipped each spring
                break
            continue
        while first > second:
            clock = clock.replace(second=0) + timedelta(minutes=1)
            first, second = _moments(clock, place)
        if first > after:
            return min(found, first)
        if is_periodic and second > after:
            found = min(found, second)
    return min(found, after + _NEVER)


def _moments(clock: datetime, place: ZoneInfo) -> tuple[float, float]:
    """When the clock shows this time: one moment twice, two for a repeated time, or reversed for a skipped time."""
    return clock.replace(tzinfo=place, fold=0).timestamp(), clock.replace(tzinfo=place, fold=1).timestamp()


Cron = Annotated[str, AfterValidator(_cron)]
Zone = Annotated[str, AfterValidator(_zone)]
Rate = Annotated[float, BeforeValidator(parse_rate), WithJsonSchema({"type": "string"})]


class RetryPolicy(Settings):
    attempts: Annotated[int | Literal["unlimited"], BeforeValidator(_attempts)] = Field(
        16, description='Tries before a message becomes a dead letter, the first included; or "unlimited"'
    )
    delay: Duration = Field(1.0, description="The wait after the first failure")
    backoff: float = Field(2.0, ge=1, le=1000, description="Each wait is this many times the one before")
    max_delay: Duration = Field(3600.0, description="The longest wait")
    jitter: float = Field(0.1, ge=0, le=1, description="Up to this share is added to each wait, at random")
    schedule: Cron | None = Field(None, description="Try again at these cron times, in place of the waits")
    timezone: Zone = Field("UTC", description="The time zone of the schedule, if it is not the rule's")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.schedule and (waits := self.model_fields_set & {"delay", "backoff", "max_delay"}):
            raise ValueError(f"give either schedule or {', '.join(sorted(waits))}, not both")
        if {"delay", "max_delay"} <= self.model_fields_set and self.max_delay < self.delay:
            raise ValueError("max_delay is shorter than delay")
        return self

    def wait(self, failures: int) -> float:
        """Seconds from that many failures to the next try, before jitter."""
        longest = self.max_delay if "max_delay" in self.model_fields_set else max(self.max_delay, self.delay)
        return min(longest, self.delay * self.backoff ** min(failures - 1, 100))
