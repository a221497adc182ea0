"""Name the time zone of a column, and convert instants to its local time.

A zone's name is an IANA key such as "Europe/Oslo", or a fixed offset such as "+01:00".
"""

import datetime
import re
from collections.abc import Iterable
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from sgbt._utils.arrays import Array

_SECONDS_PER_DAY = 86_400
# The years 2 to 9998, in seconds since 1970. Local times in them are within datetime's range.
_DATETIME_RANGE = (-62_104_060_800, 253_370_764_800)
# Bounds seconds since 1970, so that calendar arithmetic cannot overflow int64.
_MAX_SECONDS = 2**53
# The affixes of the name in pandas' "UTC+01:00" and dateutil's "tzfile('.../zoneinfo/Asia/Tokyo')".
_NAME_AFFIXES = re.compile(r"^UTC(?=[-+])|^tzfile\('(.*zoneinfo/)?|'\)$")


def load_time_zone(name: str) -> datetime.tzinfo | None:
    """Return the zone ``name``, or None if it is unknown."""
    try:
        if name.startswith(("+", "-")):
            return datetime.datetime.strptime(name, "%z").tzinfo
        return datetime.UTC if name == "UTC" else ZoneInfo(name)
    except ValueError, KeyError, OSError:
        return None


def normalize_time_zone(zone: Any) -> str | None:
    """Return the name of ``zone``, a tzinfo or its string, or None if it has no known name."""
    name = _NAME_AFFIXES.sub("", str(zone))
    return name if load_time_zone(name) else None


def find_time_zone(values: Iterable[Any]) -> str:
    """Return the name of the zone of the datetimes in ``values``, or "" if none has a zone.

    Mixed or unnamed zones give their largest offset, in which a local midnight keeps its date.
    """
    aware_values = [value for value in values if getattr(value, "tzinfo", None)]
    if not aware_values:
        return ""
    name, *other_names = map(normalize_time_zone, {str(value.tzinfo) for value in aware_values})
    if name and not other_names:
        return name
    offset = max(value.utcoffset() for value in aware_values)
    return str(normalize_time_zone(datetime.timezone(offset)))


def convert_to_local_times(instants: Array, time_zone: str) -> Array:
    """Return the finite ``instants``, in microseconds, as datetime64[s] in ``time_zone``."""
    seconds = (instants // 1e6).clip(-_MAX_SECONDS, _MAX_SECONDS).astype(np.int64)
    if time_zone == "UTC":
        return seconds.view("M8[s]")
    zone, epoch = load_time_zone(time_zone), datetime.datetime.fromtimestamp(0, datetime.UTC)

    def compute_offsets(times: Array) -> Array:
        deltas = times.clip(*_DATETIME_RANGE).astype("m8[s]").tolist()
        return np.array([(epoch + delta).astimezone(zone).utcoffset() for delta in deltas], "m8[s]")

    # Offsets are looked up once per day, and once per row only on the days when they change.
    day_starts, day_indices = np.unique(seconds - seconds % _SECONDS_PER_DAY, return_inverse=True)
    offsets = compute_offsets(day_starts)[day_indices]
    has_transition = offsets != compute_offsets(day_starts + _SECONDS_PER_DAY)[day_indices]
    offsets[has_transition] = compute_offsets(seconds[has_transition])
    return seconds.view("M8[s]") + offsets
