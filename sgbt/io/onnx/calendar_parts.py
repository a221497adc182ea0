"""Compute the calendar parts of instants, from tables of the library's own results."""

from dataclasses import replace
from functools import cache

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.time_zones import convert_to_local_times
from sgbt.io.onnx.numpy_functions import find_segments, take_values
from sgbt.io.onnx.tensor import Traced
from sgbt.preprocessing.calendar_encoding import CalendarEncoding

_MICROSECONDS_PER_SECOND, _SECONDS_PER_DAY = 1e6, 86_400
# The Gregorian calendar repeats after 400 years, weekdays included.
_DAYS_PER_CYCLE = 146_097
# Each part's unit in seconds, and the number of units after which it repeats.
_PERIODS = {
    "hour": (3600, 24),
    "day_of_week": (_SECONDS_PER_DAY, 7),
    **dict.fromkeys(("day", "month", "day_of_year"), (_SECONDS_PER_DAY, _DAYS_PER_CYCLE)),
}
# No zone has a transition before 1840. From 2100, every zone follows an annual rule.
_FIRST_TRANSITION, _CYCLE_START = np.array(["1840", "2100"], "M8[s]").astype(np.int64).tolist()
# A zone's transitions are further apart than these seconds, which are about three days.
_SEARCH_STEP = 2**18


@cache
def _tabulate_utc_offsets(time_zone: str) -> tuple[Array, Array]:
    """Return the times from which each UTC offset applies, and the offsets, both in seconds."""

    def compute_offsets(seconds: Array) -> Array:
        times = convert_to_local_times(seconds * _MICROSECONDS_PER_SECOND, time_zone)
        return times.astype(np.int64) - seconds

    end = _CYCLE_START + _DAYS_PER_CYCLE * _SECONDS_PER_DAY + _SEARCH_STEP
    grid = np.arange(_FIRST_TRANSITION, end, _SEARCH_STEP)
    offsets = compute_offsets(grid)
    indices = np.flatnonzero(np.diff(offsets))
    # Bisection finds the last second of each offset.
    last_seconds, step = grid[indices], _SEARCH_STEP
    while len(indices) and (step := step // 2):
        last_seconds += step * (compute_offsets(last_seconds + step) == offsets[indices])
    return np.append(grid[0], last_seconds + 1), offsets[np.append(0, indices + 1)]


def _compute_remainder(values: Traced, divisor: float) -> Traced:
    return values - divisor * np.floor(values / divisor)


def compute_calendar_part(encoding: CalendarEncoding, instants: Traced) -> Traced:
    """Return ``encoding.encode_values(instants)``."""
    seconds = np.floor(np.nan_to_num(instants) / _MICROSECONDS_PER_SECOND)
    transitions, offsets = _tabulate_utc_offsets(encoding.time_zone)
    in_cycle = _compute_remainder(seconds - _CYCLE_START, _DAYS_PER_CYCLE * _SECONDS_PER_DAY)
    indices = find_segments(transitions, np.minimum(seconds, _CYCLE_START + in_cycle))
    unit, n_units = _PERIODS[encoding.part]
    units = np.floor((seconds + take_values(offsets, indices)) / unit)
    grid = np.arange(n_units) * unit * _MICROSECONDS_PER_SECOND
    table = replace(encoding, time_zone="UTC").encode_values(grid)
    table = table.astype(np.min_scalar_type(int(table.max())))
    values = take_values(table, _compute_remainder(units, n_units).astype(np.int64))
    return np.where(np.isnan(instants), np.nan, values.astype(float))
