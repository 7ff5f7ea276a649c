"""When a rule runs and when it tries again."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from bridge.config.faults import did_you_mean
from bridge.settings import Duration, Settings, parse_duration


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
        # Only places: the nearest abbreviation is another continent's, or has no summer time.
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
    """The first moment of a cron schedule after `after`, both in seconds since 1970."""
    return next(CronSim(schedule, datetime.fromtimestamp(after, ZoneInfo(zone)))).timestamp()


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
