"""Read censored durations as an array of lower and upper bounds."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.raw_columns import convert_to_array

_EXPECTED_FORM = (
    "an array of shape (n_samples, 2) with each duration's lower and upper bound, or "
    "scikit-survival's structured array. An observed duration t is (t, t), a right-censored one is "
    "(t, inf), and a left-censored one is (0, t)"
)
# Fewer lower bounds may all be 0 or 1 by coincidence.
_MIN_INDICATOR_ROWS = 10


def convert_to_bounds(y: Any, n_rows: int, name: str) -> Array:
    """Return ``y`` in the shape (n_rows, 2) and in its own dtype, without checking its values."""
    array = convert_to_array(y)
    fields = array.dtype.names or ()
    flags = [field for field in fields if array.dtype[field].kind == "b"]
    if len(fields) == 2 and len(flags) == 1 and array.ndim == 1:
        [time] = (array[field] for field in fields if field not in flags)
        array = np.column_stack([time, np.where(array[flags[0]], time, np.inf)])
    if array.shape != (n_rows, 2):
        raise ValueError(
            f"With loss='aft', {name} must be {_EXPECTED_FORM}. Got the shape {array.shape} for "
            f"{n_rows} rows."
        )
    return array


def find_invalid_bounds(bounds: Array) -> Array:
    lower, upper = bounds.T
    return ~((lower >= 0) & (lower <= upper) & (lower < np.inf))


def has_boolean_column(y: Any) -> bool:
    frame = nw.from_native(y, eager_only=True, pass_through=True)
    return isinstance(frame, nw.DataFrame) and nw.Boolean in frame.schema.dtypes()


def _has_event_indicator(bounds: Array) -> bool:
    """Return whether one column holds only 0 and 1, and the other holds finite times."""
    return any(
        set(np.unique(flags).tolist()) == {0, 1} and 1 < times.max() < np.inf and np.ptp(times)
        for flags, times in (bounds.T, bounds.T[::-1])
        if len(bounds) >= _MIN_INDICATOR_ROWS
    )


def read_bounds(y: Any, n_rows: int, name: str) -> Array:
    """Return valid bounds, shape (n_rows, 2)."""
    array = convert_to_bounds(y, n_rows, name)
    try:
        bounds = array.astype(float, casting="same_kind" if array.dtype.kind in "cmM" else "unsafe")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must hold numbers, such as days: {error}") from None
    if has_boolean_column(y) or _has_event_indicator(bounds):
        raise ValueError(
            f"{name} appears to hold a time and an event indicator. It must be {_EXPECTED_FORM}. "
            "Pass numpy.column_stack([time, numpy.where(event, time, numpy.inf)])."
        )
    if (is_invalid := find_invalid_bounds(bounds)).any():
        lower, upper = bounds[row := int(is_invalid.argmax())]
        problem = "reversed bounds" if lower > upper else "a negative, missing or infinite time"
        raise ValueError(
            f"Row {row} of {name} has {problem}: ({lower:g}, {upper:g}). {name} must be "
            f"{_EXPECTED_FORM}."
        )
    return bounds


def check_censoring(has_lower_bound: bool, has_upper_bound: bool) -> None:
    """Raise a ValueError if the likelihood of the training rows has no maximum."""
    if not (has_lower_bound and has_upper_bound):
        side, limit = ("left", "above 0") if has_upper_bound else ("right", "below inf")
        raise ValueError(
            f"All durations in y are {side}-censored, so nothing determines how long they are. At "
            f"least one row needs a bound {limit} on that side, such as an observed event."
        )
