"""Derive calendar parts, such as the day of the week, from a column of instants.

A threshold on the instant itself cannot express a pattern that recurs after the training period.
"""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.time_zones import convert_to_local_times

# Each part's NumPy unit, the unit of its cycle, and its first value. Names and values are pandas'.
_PARTS = {
    "hour": ("h", "D", 0),
    "day_of_week": ("D", "W", 0),
    "day": ("D", "M", 1),
    "month": ("M", "Y", 1),
    "day_of_year": ("D", "Y", 1),
}
# NumPy's weeks start on Thursday, three days after Monday.
_WEEK_OFFSET = np.timedelta64(3, "D")
# Consecutive dates reach this fraction just under two cycles. With fewer, a part tracks the trend.
_MIN_RECURRING_FRACTION = 0.97


def _split_times(times: Array, part: str) -> tuple[Array, Array]:
    """Return the cycle index, such as the year, and the value of ``part`` for ``times``."""
    unit, cycle_unit, first_value = _PARTS[part]
    times = times + _WEEK_OFFSET if cycle_unit == "W" else times
    cycles = times.astype(f"M8[{cycle_unit}]")
    elapsed_units = times.astype(f"M8[{unit}]") - cycles
    return cycles.view(np.int64), elapsed_units.view(np.int64) + first_value


@dataclass(frozen=True, slots=True)
class CalendarEncoding:
    """The calendar ``part`` of the instants in ``column``, in the local time of ``time_zone``."""

    column: int
    part: str
    time_zone: str

    def encode_values(self, instants: Array) -> Array:
        """Return the part of ``instants``, which are in microseconds. NaN stays NaN."""
        times = convert_to_local_times(np.nan_to_num(instants), self.time_zone)
        return np.where(np.isnan(instants), np.nan, _split_times(times, self.part)[1])


def _is_cyclic(times: Array, part: str) -> bool:
    """Return whether ``part`` varies within a cycle of the sorted ``times``, and mostly recurs."""
    cycles, values = _split_times(times, part)
    is_same_cycle, is_new_value = np.diff(cycles) == 0, np.diff(values) != 0
    # The weekday of monthly dates varies only between weeks, and would only identify the dates.
    if not (is_same_cycle & is_new_value).any():
        return False
    cycle_counts = np.bincount(values[np.append(True, is_new_value | ~is_same_cycle)])
    return bool(np.average(cycle_counts > 1, weights=cycle_counts) >= _MIN_RECURRING_FRACTION)


def _tracks_trend(times: Array, y: Array) -> bool:
    """Return whether ``y`` changes more within a year through its trend than with the month.

    Trees would then take the trend for a season, and predict a drop at the start of each year.
    """
    years, months = _split_times(times, "month")
    _, years, counts = np.unique(years, return_inverse=True, return_counts=True)
    elapsed = (times - times.min()) / np.timedelta64(365, "D")
    y = np.sort(y).searchsorted(y) / len(y)
    centers, means = (np.bincount(years, values) / counts for values in (elapsed, y))
    slopes = np.diff(means) / np.diff(centers)
    segments = centers[1:-1].searchsorted(elapsed)
    residuals = y - means[segments] - slopes[segments] * (elapsed - centers[segments])
    month_means = np.bincount(months, residuals) / np.bincount(months).clip(1)
    # The second term is the variance that sampling error alone gives the monthly means.
    seasonal_variance = max(month_means[months].var(), 12 * residuals.var() / len(y))
    return bool(np.mean(slopes[segments] ** 2) / 12 > seasonal_variance)


def select_calendar_encodings(
    column: int, instants: Array, y: Array, time_zone: str, initial_encodings: Container[object]
) -> list[CalendarEncoding]:
    """Return the parts that are cyclic in ``instants``, or are among ``initial_encodings``."""
    is_present = ~np.isnan(instants)
    times = convert_to_local_times(instants[is_present], time_zone)
    hours = np.unique(times.astype("M8[h]"))
    parts = [part for part in _PARTS if _is_cyclic(hours, part)]
    annual_parts = [part for part in parts if _PARTS[part][1] == "Y"]
    if annual_parts and _tracks_trend(times, y[is_present]):
        parts = parts[: -len(annual_parts)]
    encodings = [CalendarEncoding(column, part, time_zone) for part in _PARTS]
    return [item for item in encodings if item in initial_encodings or item.part in parts]
