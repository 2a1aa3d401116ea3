"""When a repeating timer is next due, however many times it has missed."""

from __future__ import annotations

import functools
import math
import re
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple, Self

from .lazy import import_for_feature, zoneinfo
from .values import checked_text

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * SUN",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Every(NamedTuple):
    """A fixed period. It is counted from the first due time, so that rounding does not add up."""

    period: float
    first: float

    def next_after(self, moment: float) -> float:
        periods = max(0, (moment - self.first) // self.period + 1)
        if self.first + periods * self.period <= moment:  # rounding has made the division come out one too low
            periods += 1
        return float(self.first + periods * self.period)


class Cron(NamedTuple):
    """Times on the calendar of a zone."""

    expression: str  # as the user wrote it
    zone: str

    @classmethod
    def checked(cls, cron: str, tz: str | zoneinfo.ZoneInfo | None) -> Self:
        """Made from what a user gave to `timer`."""
        zone = "UTC" if tz in (None, UTC) else getattr(tz, "key", tz)
        if not isinstance(zone, str):
            raise TypeError(f'tz= takes the IANA name of a zone, such as "Europe/Berlin", not {tz!r}.')
        fields = _cron_fields(checked_text(cron, "cron="))
        if len(fields) != 5 or fields[0].startswith("@"):
            *others, last = _NICKNAMES
            raise ValueError(
                'cron= takes five fields (minute, hour, day, month, weekday), as in "0 9 * * MON", '
                f"or one of {', '.join(others)} or {last}, not {cron!r}."
            )
        return cls(cron, zone)

    def next_after(self, moment: float) -> float:
        return _next_on_calendar(self.expression, self.zone, math.floor(moment))


def _cron_fields(cron: str) -> list[str]:
    return _NICKNAMES.get(cron.strip().lower(), cron).upper().split()


def _for_cronsim(cron: str) -> str:
    """Spells `?` for any day, and Sunday at the end of a range, as cronsim takes them."""
    minute, hour, day, month, weekday = _cron_fields(cron)
    weekday = re.sub(r"(?<!SUN)(?<!\b0)-(SUN|0)\b", "-7", weekday)
    return " ".join([minute, hour, "*" if day == "?" else day, month, "*" if weekday == "?" else weekday])


def _moments_of(wall: datetime, zone: tzinfo, is_fixed_time: bool) -> list[float]:
    """The moments at which a timer fires for a time on the wall clock, which daylight saving may skip or repeat.

    One with a fixed time fires once: as the gap ends, or on the first pass. Any other just follows the wall clock.
    """
    while True:
        first, second = (wall.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
        if first <= second:
            return [first] if is_fixed_time else [first, second]
        if not is_fixed_time:
            return []
        wall += timedelta(minutes=1)


@functools.lru_cache(maxsize=256)
def _next_on_calendar(cron: str, tz: str, second: int) -> float:
    """cronsim is given only times on the wall clock, since it goes wrong where a zone's clocks move by odd amounts."""
    cronsim = import_for_feature("cronsim", "cron=")
    try:
        zone = UTC if tz == "UTC" else zoneinfo.ZoneInfo(tz)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        advice = 'Use an IANA name, such as "Europe/Berlin". On a system with no zones at all, run: pip install tzdata'
        raise ValueError(f"tz={tz!r} is no time zone. {advice}") from None
    is_fixed_time = not any(field.startswith("*") for field in _cron_fields(cron)[:2])
    local = datetime.fromtimestamp(second, zone)
    # During the first pass of a repeated hour, earlier times on the wall clock are still to come.
    start = local.replace(tzinfo=None) - timedelta(seconds=local.replace(fold=1).timestamp() - second)
    soonest = math.inf
    try:
        for wall in cronsim.CronSim(_for_cronsim(cron), start):
            moments = _moments_of(wall, zone, is_fixed_time)
            soonest = min([soonest, *(moment for moment in moments if moment > second)])
            if moments and moments[0] > second:
                break
    except cronsim.CronSimError as error:
        problem = f"cron={cron!r} is not valid, or never comes: {str(error).lower()}."
        if "-" in cron:
            problem += " A range goes from low to high, so write FRI-MON as FRI-SUN,MON, and 22-2 as 22-23,0-2."
        raise ValueError(problem) from None
    if soonest == math.inf:
        raise ValueError(f"cron={cron!r} never comes.")
    return soonest
