"""Interpret a scalar as a missing value, a number, a time or a category.

The parsers accept the text that a CSV reader converts only if all values of its column convert.
"""

import datetime
import math
import re
import sys
import unicodedata
from contextlib import suppress
from decimal import Decimal
from numbers import Complex, Real
from typing import Any, Literal

import numpy as np

from sgbt._utils.arrays import Array

ColumnKind = Literal["number", "instant", "duration", "category", "empty"]

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_DAY = datetime.timedelta(days=1)
# Below the float32 maximum, so that a cast cannot overflow.
FLOAT32_LIMIT = 1e38
KIND_NAMES = {
    "number": "numbers",
    "instant": "dates or times",
    "duration": "durations",
    "category": "categories",
}
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
# Not from the calendar module, whose names depend on the locale.
MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    spelling: number for number, name in enumerate(MONTH_NAMES, 1) for spelling in (name, name[:3])
}
_DATE_PATTERNS = [
    re.compile(date + r"(?:[T ](?P<time>\d\d?:.+))?")
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<year>\d{4})[-/](?P<month>\d\d)",
        r"(?P<day>\d\d?)[- ](?P<month>[A-Za-z]+)[- ](?P<year>\d{4})",
        r"(?P<month>[A-Za-z]+) (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
_TIME_PREFIX = re.compile(r"\d\d?:\d\d")
_INTEGER_WITH_FRACTION = re.compile(r"(?:-?(0)|(-?[1-9]\d*))\.0+", re.ASCII)


def is_missing(value: Any) -> bool:
    """Return whether ``value`` is None, NaN, NaT, pandas' NA or a blank string."""
    if isinstance(value, str):
        return not value.strip()
    # NaN and NaT are unequal to themselves, and comparing pandas' NA returns NA.
    equals_itself = value == value
    return value is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def convert_to_microseconds(times: Array) -> Array:
    """Return datetime64 or timedelta64 ``times`` as float64 microseconds, exact until year 2255."""
    unit, _ = np.datetime_data(times.dtype)
    # A cast from a coarser unit to microseconds could overflow, so those are scaled as floats.
    unit = "D" if unit in ("Y", "M") else unit if unit in ("W", "D", "h", "m", "s", "ms") else "us"
    ticks = times.astype(f"{times.dtype.kind}8[{unit}]")
    tick_length = np.timedelta64(1, unit) / np.timedelta64(1, "us")  # type: ignore[call-overload]
    return np.where(np.isnat(ticks), np.nan, ticks.view(np.int64) * tick_length)


def normalize_text(text: str) -> str:
    """Return ``text`` in Unicode form NFC, stripped, with each run of whitespace as one space."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def normalize_category(value: Any) -> str:
    """Return the canonical string of the category ``value``, so that 1, 1.0 and "1.0" agree."""
    if isinstance(value, str):
        text = normalize_text(str(value))
        match = _INTEGER_WITH_FRACTION.fullmatch(text) if ".0" in text else None
        return match[1] or match[2] if match else text
    if isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        return str(int(measure_scalar(value, "")[1]))
    if isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    if isinstance(value, Real | Decimal) and math.isfinite(value) and value == int(value):  # type: ignore[arg-type]
        return str(int(value))  # type: ignore[arg-type]
    if isinstance(value, float | np.floating) and abs(float(value)) < FLOAT32_LIMIT:
        return str(np.float32(value) if float(np.float32(value)) == value else value)
    return str(value)


def normalize_time(value: Any) -> Any:
    """Return a time of day as the duration since midnight UTC, and a Period as its start.

    Any other ``value`` is returned unchanged.
    """
    if isinstance(value, datetime.time):
        instant = datetime.datetime.combine(_EPOCH, value, value.tzinfo or datetime.UTC)
        return (instant - _EPOCH) % _DAY
    pandas = sys.modules.get("pandas")
    return value.start_time if pandas and isinstance(value, pandas.Period) else value


def measure_scalar(value: Any, label: str) -> tuple[ColumnKind, float]:
    """Return the kind of the non-missing ``value`` and its numeric value, which is NaN for text.

    ``label`` names the column in the error for a value of an unsupported type.
    """
    if isinstance(value, str):
        return "category", np.nan
    if isinstance(value, np.datetime64 | np.timedelta64):
        kind: ColumnKind = "instant" if isinstance(value, np.datetime64) else "duration"
        return kind, float(convert_to_microseconds(np.array([value]))[0])
    if isinstance(value, Real | Decimal | np.bool_):
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"Column {label} holds a number too large for a float.")
        return "number", float(value)
    if isinstance(value, Complex):
        raise ValueError(f"Complex data not supported, but column {label} holds {value!r}.")
    value = normalize_time(value)
    if isinstance(value, datetime.timedelta):
        return "duration", value // _MICROSECOND
    if isinstance(value, datetime.datetime):
        aware_datetime = value if value.tzinfo else value.replace(tzinfo=datetime.UTC)
        return "instant", (aware_datetime - _EPOCH) // _MICROSECOND
    if isinstance(value, datetime.date):
        return "instant", (value - _EPOCH.date()) // _MICROSECOND
    raise TypeError(
        f"Column {label} holds a {type(value).__name__}, but every value of the X argument must be "
        "a string, a number, a date or a duration."
    )


def parse_number(text: str) -> float | None:
    """Parse ``text`` as a number or a boolean. Return a float, or None if it is neither."""
    text = text.strip().lower()
    try:
        # Arrow's reader accepts hexadecimal integers.
        return float.fromhex(text) if text[:2] == "0x" else float(BOOLEAN_VALUES.get(text, text))
    except ValueError, OverflowError:
        return None


def _parse_time_of_day(text: str) -> datetime.time:
    return datetime.time.fromisoformat(f"0{text}" if text[1] == ":" else text)


def parse_time(text: str) -> datetime.datetime | datetime.time | None:
    """Parse ``text`` as a date or a time of day. Return None if it is invalid or ambiguous."""
    with suppress(ValueError):
        if _TIME_PREFIX.match(text):
            return _parse_time_of_day(text)
        for pattern in _DATE_PATTERNS:
            if match := pattern.fullmatch(text):
                fields = match.groupdict()
                month = _MONTH_NUMBERS.get(fields["month"].lower()) or int(fields["month"])
                date = datetime.date(int(fields["year"]), month, int(fields.get("day", 1)))
                time = _parse_time_of_day(fields["time"] or "00:00")
                return datetime.datetime.combine(date, time)
    return None


def convert_scalar(value: Any, kind: ColumnKind, label: str) -> float | None:
    """Return the non-missing ``value`` as a float of ``kind``, or None if it is of another kind.

    Text is parsed. ``label`` names the column in the error for a value of an unsupported type.
    """
    value_kind, number = measure_scalar(value, label)
    if value_kind == kind:
        return number
    if value_kind not in ("category", "number"):
        return None
    parsed = parse_number(value) if isinstance(value, str) else number
    if kind == "number":
        return parsed
    # 20240131 is the same date as an integer, a float or text.
    time = parse_time(normalize_category(value if parsed is None else parsed))
    return None if time is None else convert_scalar(time, kind, label)


def compute_category_key(category: str) -> str:
    """Return the canonical string of the value that a CSV reader could parse ``category`` as.

    "007", "7e0" and "7" share a key, as do "TRUE" and "1", and integers that round to the same
    float. The key is empty if the value is NaN.
    """
    number = parse_number(category)
    if number is None:
        time = parse_time(category)
        if time is None:
            return category
        number = float(measure_scalar(time, "")[1])
    return "" if np.isnan(number) else normalize_category(number)
