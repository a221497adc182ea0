"""Validate and convert the per-row inputs other than X: targets, weights and labels."""

import warnings
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.constraints import make_interval
from sgbt.data.conversion import convert_column_leniently
from sgbt.data.dataset import Dataset
from sgbt.data.durations import has_boolean_column, read_bounds
from sgbt.data.labels import encode_labels, find_class_indices, find_classes
from sgbt.data.raw_columns import RawColumn, convert_array, convert_series, convert_to_array
from sgbt.data.scalars import is_missing, normalize_category
from sgbt.data.table import Column, Table
from sgbt.losses import Loss

# Each target is an output of every tree, like a class.
MAX_TARGETS = 1000
# The square of this value is finite in float64.
_MAX_TARGET = 1e150
# Weights are counts, and float64 represents integers exactly up to about 9e15.
_MAX_TOTAL_WEIGHT = 1e15
# The gaps beyond which one row, or a few rows, are outliers, in ranges of the other values.
_SINGLE_OUTLIER_GAP, _MULTIPLE_OUTLIER_GAP = 30.0, 1e4
# A larger fraction of distant values is part of the distribution.
_MAX_OUTLIER_FRACTION = 0.005
# With fewer rows, the range of the other values is unreliable.
_MIN_OUTLIER_CHECK_ROWS = 20
# Keeps the warning short.
_MAX_LISTED_ROWS = 5


def check_vector(values: Any, n_rows: int, name: str) -> Array:
    """Return ``values`` as an array of shape (n_rows,) without missing or infinite values."""
    if values is None:
        raise ValueError(f"This call requires {name} to be passed, but the target {name} is None.")
    array = convert_to_array(values)
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        # NumPy would turn NaN in a list of strings into the text "nan".
        objects = np.array(values, dtype=object)
        array = array if all(isinstance(item, str) for item in objects.flat) else objects
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, but {name} holds it.")
    if array.ndim == 2 and array.shape[1] == 1 and name.startswith("y"):
        from sklearn.utils import column_or_1d

        array = column_or_1d(array, warn=True)
    if array.shape != (n_rows,):
        raise ValueError(
            f"{name} should be a 1d array with a value for each of the {n_rows} rows, got the "
            f"shape {array.shape}."
        )
    if array.dtype == object:
        is_invalid = np.array([is_missing(value) for value in array.tolist()], dtype=bool)
    elif array.dtype.kind == "U":
        is_invalid = np.strings.strip(array) == ""
    else:
        is_invalid = ~np.isfinite(array) if array.dtype.kind in "fmM" else np.zeros(1, dtype=bool)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        value = repr(str(array[row])) if isinstance(array[row], str) else array[row]
        raise ValueError(
            f"Input {name} contains NaN, infinity or a missing value: row {row} is {value}."
        )
    return array


def check_numeric_vector(values: Any, n_rows: int, name: str) -> Array:
    array = check_vector(values, n_rows, name)
    try:
        numbers = array.astype(float, casting="same_kind" if array.dtype.kind in "mM" else "unsafe")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    if not (np.abs(numbers) <= _MAX_TARGET).all():
        raise ValueError(f"Input {name} contains NaN, infinity or a value beyond {_MAX_TARGET:g}.")
    return numbers


def split_target_columns(y: Any) -> list[Any]:
    """Return each column of a ``y`` that has several, or else ``[y]``."""
    frame = nw.from_native(y, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return (
            [column.to_native() for column in frame.iter_columns()] if frame.shape[1] > 1 else [y]
        )
    if isinstance(y, list | tuple):
        is_matrix = len(y) and all(isinstance(row, list | tuple | np.ndarray) for row in y)
        has_columns = is_matrix and np.size(y[0]) > 1 and len(set(map(np.shape, y))) == 1
        return [list(column) for column in zip(*y, strict=True)] if has_columns else [y]
    array = np.asanyarray(y) if hasattr(y, "__array__") else np.empty(0)
    return list(array.T) if array.ndim == 2 and len(array.T) > 1 else [y]


def read_numeric_target(y: Any, n_rows: int, name: str, is_censored: bool = False) -> Array:
    """Return ``y`` in one of the shapes that `Dataset` describes."""
    if is_censored and y is not None:
        return read_bounds(y, n_rows, name)
    if getattr(getattr(y, "dtype", None), "names", None):
        raise ValueError(f"{name} is a structured array. For censored durations, set loss='aft'.")
    if len(columns := split_target_columns(y)) == 1:
        return check_numeric_vector(y, n_rows, name)
    if len(columns) == 2 and has_boolean_column(y):
        raise ValueError(
            f"{name} has two columns, of which one is boolean. For a time and an event, pass their "
            "bounds with loss='aft'. For two targets, convert that column to numbers."
        )
    if len(columns) > MAX_TARGETS:
        raise ValueError(f"{name} has {len(columns):,} columns, and the limit is {MAX_TARGETS:,}.")
    try:
        return np.column_stack(
            [
                check_numeric_vector(item, n_rows, f"{name}[:, {i}]")
                for i, item in enumerate(columns)
            ]
        )
    except ValueError as error:
        if len(columns) == 2:
            error.add_note("If these are the bounds of censored durations, set loss='aft'.")
        raise


def read_regression_target(
    table: Table, y: Any, weight: Array | None, name: str, loss: Loss
) -> Dataset:
    """Return the rows of positive weight with a numeric target, for which ``loss`` is defined."""
    y = read_numeric_target(y, len(table), name, loss.is_censored)
    data = Dataset.from_table(table, y, weight)
    if not (is_valid := loss.admits(data.y)).all():
        index = tuple(np.argwhere(~is_valid)[0])
        sign = "negative " if data.y[index] < 0 else ""
        raise ValueError(
            f"The loss {loss} is not defined for the {sign}value {data.y[index]:g} in row "
            f"{data.rows[index[0]]} of {name}. Choose another loss."
        )
    return data


def read_classification_target(
    table: Table, y: Any, weight: Array | None, name: str, classes: Array | None = None
) -> tuple[Dataset, Array]:
    """Return the rows of positive weight with class indices, and the classes.

    Without ``classes``, they are the labels of those rows.
    """
    labels = check_vector(y, len(table), name)
    if classes is None:
        classes = find_classes(labels if weight is None else labels[weight > 0])
    data = Dataset.from_table(table, encode_labels(labels, classes), weight)
    if data.y.min() < 0:
        raise ValueError(
            f"{name} holds the label {labels[data.rows].tolist()[data.y.argmin()]!r}, which is "
            f"not among the model's classes {classes.tolist()}."
        )
    return data, classes


def compute_class_weights(class_weight: Any, classes: Array, class_totals: Array) -> Array | None:
    """Return a factor for each of ``classes``, whose rows have the weights ``class_totals``.

    scikit-learn's ``compute_class_weight`` needs the rows, and matches labels only exactly.
    """
    if class_weight is None:
        return None
    if isinstance(class_weight, str):
        divisors = np.where(class_totals > 0, class_totals, np.inf)
        return class_totals.sum() / (len(classes) * divisors)
    labels, weights = classes.tolist(), np.ones(len(classes))
    indices = find_class_indices(class_weight, labels)
    keys_by_index: dict[int, Any] = {}
    for (key, value), index in zip(class_weight.items(), indices, strict=True):
        if index < 0:
            # A fold of cross-validation may lack a class.
            if set(indices) >= set(range(len(labels))):
                continue
            raise ValueError(f"class_weight has the key {key!r}, but the classes are {labels}.")
        make_interval("[0, 1e12]").check_value(f"class_weight[{key!r}]", value)
        if class_weight[other := keys_by_index.setdefault(index, key)] != value:
            raise ValueError(
                f"class_weight has different weights for {other!r} and {key!r}, which are one "
                "class. Remove one."
            )
        weights[index] = value
    if not weights @ class_totals:
        raise ValueError("class_weight is zero for every row.")
    return weights


def check_weights(values: Any, n_rows: int, name: str, rescale: bool = True) -> Array | None:
    """Return validated weights. With ``rescale``, the mean positive weight is at least 1."""
    if values is None:
        return None
    values = np.full(n_rows, values) if np.isscalar(values) else values
    weight = check_numeric_vector(values, n_rows, name)
    if (weight < 0).any():
        row = weight.argmin()
        raise ValueError(f"{name} must not be negative, but row {row} is {weight[row]:g}.")
    if not weight.any():
        raise ValueError(f"{name} is zero for every row; at least one weight must be positive.")
    if (total := weight.sum()) > _MAX_TOTAL_WEIGHT:
        raise ValueError(f"{name} adds up to {total:g}, and the limit is {_MAX_TOTAL_WEIGHT:g}.")
    return weight / min(1.0, weight[weight > 0].mean()) if rescale else weight


def _unwrap_row(row: Any) -> Any:
    return row[0] if isinstance(row, list | tuple) and len(row) == 1 else row


def _extract_raw_column(values: Any, n_rows: int, name: str) -> RawColumn:
    """Return ``values``, of shape (n_rows,) or (n_rows, 1), without interpreting any value."""
    source = nw.from_native(values, allow_series=True, eager_only=True, pass_through=True)
    if isinstance(source, nw.DataFrame) and source.shape[1] == 1:
        source = source[:, 0]
    if isinstance(source, nw.Series) and len(source) == n_rows:
        return convert_series(name, source)
    if isinstance(values, list | tuple):
        array = np.fromiter(map(_unwrap_row, values), object)
    else:
        array = np.asarray(values)
    if array.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} needs a value for each of the {n_rows} rows, got the shape {array.shape}."
        )
    return convert_array(name, array.reshape(n_rows))


def convert_numbers_leniently(values: Any, n_rows: int, name: str) -> Array:
    """Return each row's number, or NaN, independently of all other rows."""
    return convert_column_leniently(_extract_raw_column(values, n_rows, name), Column())


def encode_labels_leniently(values: Any, n_rows: int, classes: tuple[Any, ...]) -> Array:
    """Return each row's index in ``classes``, or NaN, independently of all other rows."""
    column = Column("category", tuple(map(normalize_category, classes)))
    codes = convert_column_leniently(_extract_raw_column(values, n_rows, "y"), column)
    return np.where(codes > 0, codes - 1, np.nan)


def _count_leading_outliers(sorted_values: Array) -> int:
    """Return how many of the first values are far from the others in the sorted array."""
    max_count = max(3, int(_MAX_OUTLIER_FRACTION * len(sorted_values)))
    leading = sorted_values[: max_count + 1]
    remaining_range = np.abs(leading[1:] - sorted_values[-1 - max_count])
    factor = np.where(np.arange(max_count) == 0, _SINGLE_OUTLIER_GAP, _MULTIPLE_OUTLIER_GAP)
    is_gap = (remaining_range > 0) & (np.abs(np.diff(leading)) > factor * remaining_range)
    return int(np.flatnonzero(is_gap).max(initial=-1)) + 1


def warn_of_outliers(data: Dataset, loss: Loss, name: str) -> None:
    """Warn if a few targets in the user's array ``name`` would dominate ``loss``."""
    if not (loss.is_robust or loss.is_censored):
        for index, y in enumerate(data.target_columns):
            _warn_of_outliers(y, data.rows, name + f"[:, {index}]" * (data.y.ndim > 1))


def _warn_of_outliers(y: Array, row_indices: Array, name: str) -> None:
    if len(y) < _MIN_OUTLIER_CHECK_ROWS:
        return
    sorted_values = np.sort(y)
    low, high = (
        side[_count_leading_outliers(side)] for side in (sorted_values, sorted_values[::-1])
    )
    outliers = np.sort(row_indices[(y < low) | (y > high)])
    if len(outliers):
        warnings.warn(
            f"{name} holds {len(outliers)} value(s) far from all others, which lie between {low:g} "
            f"and {high:g}. The first are in rows {outliers[:_MAX_LISTED_ROWS].tolist()}. They are "
            "learned as given. If they are errors, remove them, or use loss='huber' or "
            "loss='absolute_error'.",
            stacklevel=2,
        )
