"""Convert a column to the numbers or category codes that a model expects.

`convert_column` raises an error for an invalid value. `convert_column_leniently` is for
differential privacy, where no row may affect the conversion of another. A column's dtype depends on
all rows: one "?" turns numbers into text, and one missing value turns integers into floats. Each
lenient result therefore depends only on the declared `Column` and on the properties of the value
that every dtype preserves, and no value raises an error.
"""

import datetime
import unicodedata
import warnings
from functools import cache
from numbers import Number
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.raw_columns import RawColumn
from sgbt.data.scalars import (
    BOOLEAN_VALUES,
    KIND_NAMES,
    compute_category_key,
    convert_scalar,
    is_missing,
    normalize_category,
    parse_number,
)
from sgbt.data.table import Column

_NON_TEXT_TYPES = Number | np.bool_ | datetime.date | datetime.timedelta | np.datetime64
# Integers with more digits may round to the same float64, and so have the same key.
_MAX_EXACT_DIGITS = 15


def _create_kind_error(raw: RawColumn, column: Column, actual: str) -> ValueError:
    return ValueError(
        f"Column {raw.label} held {KIND_NAMES[column.kind]} in training, but now holds {actual}."
    )


def _convert_value(value: Any, raw: RawColumn, column: Column) -> float:
    if is_missing(value):
        return np.nan
    number = convert_scalar(value, column.kind, raw.label)
    if number is None:
        raise _create_kind_error(raw, column, repr(value))
    return number


def _find_code(value: Any, column: Column) -> int:
    """Return the code of the non-missing ``value`` in ``column``, or 0 if it is unknown."""
    is_text = isinstance(value, str)
    # A stored model may have both "1" and "1.0" as categories.
    if is_text and (code := column.codes.get(unicodedata.normalize("NFC", value.strip()))):
        return code
    category = normalize_category(value)
    if code := column.codes.get(category):
        return code
    # As strings, "07" and "7" differ. They match only if a reader parsed one side as a number.
    if is_text and column.spellings and category.lower() not in BOOLEAN_VALUES:
        return 0
    if isinstance(value, int | str) and category.isdigit() and len(category) > _MAX_EXACT_DIGITS:
        return 0
    key = compute_category_key(category)
    return column.codes.get(key) or column.codes_by_key.get(key, 0)


def _check_not_text_categories(raw: RawColumn, column: Column, value: Any) -> None:
    """Raise a ValueError for the unknown number ``value`` if most categories are text."""
    texts = [category for category in column.levels if parse_number(category) is None]
    if 2 * len(texts) > len(column.levels):
        actual = KIND_NAMES[raw.kind] if raw.kind in ("instant", "duration") else repr(value)
        raise ValueError(
            f"Column {raw.label} held text such as {texts[0]!r} in training, but now holds no "
            f"text: got {actual}. Pass the categories as text, not as codes."
        )


def _convert_categories(raw: RawColumn, column: Column) -> Array:
    values, inverse = raw.find_distinct_values()
    codes = [np.nan if is_missing(value) else _find_code(value, column) for value in values]
    if 0 in codes and all(isinstance(item, _NON_TEXT_TYPES) or is_missing(item) for item in values):
        _check_not_text_categories(raw, column, values[codes.index(0)])
    return np.array(codes, float)[inverse]


def _warn_if_time_zone_is_ambiguous(raw: RawColumn, column: Column, instants: Array) -> None:
    """Warn if one of ``raw`` and ``column`` has no time zone, and the other is not in UTC."""
    if column.time_zone in (None, "UTC"):
        return
    time_zone = raw.find_time_zone()
    is_mismatch = bool(time_zone) != bool(column.time_zone) and time_zone != "UTC"
    if is_mismatch and not np.isnan(instants).all():
        warnings.warn(
            f"Column {raw.label} had the time zone {column.time_zone or None!r} in training, but "
            f"now has {time_zone or None!r}. Times without a zone are read as UTC, which shifts "
            f"local hours and dates. Use tz_localize({column.time_zone or None!r}) on local times.",
            stacklevel=2,
        )


def convert_column(raw: RawColumn, column: Column) -> Array:
    """Return ``raw`` as numbers: NaN where missing, and codes if ``column`` is categorical."""
    if column.kind == "category":
        return _convert_categories(raw, column)
    if raw.is_numeric:
        if raw.kind != column.kind and not np.isnan(raw.values).all():
            raise _create_kind_error(raw, column, KIND_NAMES[str(raw.kind)])
        numbers = raw.values
    else:
        values, inverse = raw.find_distinct_values()
        numbers = np.array([_convert_value(value, raw, column) for value in values], float)[inverse]
    _warn_if_time_zone_is_ambiguous(raw, column, numbers)
    return numbers


def _check_distinct_keys(categories: tuple[str, ...], label: str) -> None:
    """Raise a ValueError if two ``categories`` of column ``label`` have the same parsed value."""
    categories_by_key: dict[str, str] = {}
    for category in categories:
        key = compute_category_key(category)
        if not key or key in categories_by_key:
            conflict = repr(categories_by_key[key]) if key else "a missing value"
            raise ValueError(
                f"With epsilon, the declared values of column {label} must differ when parsed, but "
                f"{category!r} equals {conflict}. Rename it in the data and in the declaration."
            )
        categories_by_key[key] = category


def _undo_promotion(value: Any) -> Any:
    """Return ``value`` as it was before its column's dtype was promoted to bytes or complex."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, complex | np.complexfloating) and value.imag == 0:
        return value.real
    return value


def _convert_value_leniently(value: Any, column: Column) -> float | None:
    """Return the number or code of ``value``: NaN if it is missing, None if it is invalid."""
    try:
        value = _undo_promotion(value)
        if is_missing(value):
            return np.nan
        if column.kind == "category":
            key = compute_category_key(normalize_category(value))
            return column.codes_by_key.get(key, 0) if key else np.nan
        if type(value) is int and column.kind == "number":
            # Via str, an integer beyond the float range becomes infinite, as it does in text.
            value = str(value)
        return convert_scalar(value, column.kind, "")
    except Exception:
        # The methods of an arbitrary object may raise anything.
        return None


def convert_column_leniently(raw: RawColumn, column: Column) -> Array:
    """Return ``raw`` as float64 numbers or codes. An invalid value is NaN, with a warning."""
    _check_distinct_keys(column.levels, raw.label)
    if raw.is_numeric and raw.kind == column.kind:
        return raw.values.astype(float, copy=False)
    if raw.is_numeric:
        values, inverse = raw.find_distinct_values()
        if raw.kind != "number" and column.kind != "category":
            # Times must not be read as numbers, so they are replaced by an invalid value.
            values = [time if np.isnan(time) else object() for time in values]
    else:
        # No deduplication: objects that compare equal, such as 1 and timedelta64(1), may differ.
        values, inverse = raw.values.tolist(), np.arange(len(raw.values))
    convert_text = cache(lambda text: _convert_value_leniently(text, column))
    numbers = [
        convert_text(value) if type(value) is str else _convert_value_leniently(value, column)
        for value in values
    ]
    if None in numbers:
        problem = f"Column {raw.label} holds values that are not {KIND_NAMES[column.kind]}."
        warnings.warn(f"{problem} They are treated as missing.", stacklevel=2)
    return np.array(numbers, dtype=float)[inverse]
