"""Infer a column's kind and categories from its training values.

Text labels are distinguished from numbers, dates and times by the structure of the values, not by a
list of formats. A value is a *quantity* if it starts with a number, optionally after a sign or a
currency, and any further numbers in it are as short as date fields. A column in which most distinct
values are quantities is rejected, unless they are few and could be labels, such as "36 months" or
"18-24".
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from sgbt.data.raw_columns import RawColumn
from sgbt.data.scalars import (
    BOOLEAN_VALUES,
    MONTH_NAMES,
    ColumnKind,
    is_missing,
    measure_scalar,
    normalize_category,
    normalize_text,
)
from sgbt.data.table import Column

# Enough for five-year age bands or the hours of a day. With this few repeated categories, ignoring
# their order costs little accuracy.
_MAX_LABELS = 25
# Up to this count, values may be labels without repeating, as at a small federated site.
_MAX_UNREPEATED_LABELS = 5
# Non-integers among integers count as exceptions up to this row fraction, and as labels above it.
_MAX_EXCEPTION_FRACTION = 0.1
# A unit recurs in more than this fraction of the values, unlike the letters in "1234 AB" or "12F".
_MIN_UNIT_FRACTION = 0.25
# Shorter integers often have equal widths without being codes, as years and ages do.
_MIN_CODE_WIDTH = 5
# Codes up to this limit are exact in float32.
MAX_CATEGORIES = 10_000_000

_WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MONTH, _WEEKDAY = (
    re.compile(rf"(?<![a-z])({'|'.join(f'{name}|{name[:3]}' for name in names)})(?![a-z])", re.I)
    for names in (MONTH_NAMES, _WEEKDAY_NAMES)
)
_NUMBER = re.compile(r"\d+(?:(?:,\d\d)*[.,'\u2019\s]\d{3})*(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})?|0")
_YEAR = re.compile(r"(1[6-9]|2[01])\d\d")
_CLOCK = re.compile(r"\d:\d\d(?::\d\d(?:[.,]\d+)?)?")
_UTC_OFFSET = re.compile(r"(?<=:\d\d)([.,]\d+)?( ?[-+]\d{4})?")
_UNIT_EXPONENT = re.compile(r"(?<=[a-z])[23]$")
_DIGITS = re.compile(r"\d+")
_WORD = re.compile(r"[^\W\d_]+")
_NULL_MARKER = re.compile(r"\W+|#\D.*|n\W?a\W?|nan|null|none|\\n", re.IGNORECASE)


class _TextForm(Enum):
    """The syntactic form of one text value."""

    WORD = auto()  # No digits: "Oslo", "unknown"
    NULL_MARKER = auto()  # "?", "#DIV/0!"
    CODE = auto()  # "P123456", "store 17", "12345-6789"
    INTEGER = auto()  # Digits alone
    QUANTITY = auto()  # "1,5", "$ 12", "31 Jan 2024", "08:30"
    # These two are quantities only in a column of many values.
    DECIMAL_WITH_UNIT = auto()  # "12.5 kg", "Python 3.11"
    INTEGER_WITH_UNIT = auto()  # "12 kg", "1h 30m", "18-24", "1234 AB"


def _classify_single_number(prefix: str, number: str, suffix: str) -> _TextForm:
    categories = set(map(unicodedata.category, prefix + suffix))
    if "Sc" in categories or suffix.strip() == "%":
        return _TextForm.QUANTITY
    if _WORD.search(prefix):
        is_amount = not number.isdigit() and prefix[-1].isspace()
        return _TextForm.DECIMAL_WITH_UNIT if is_amount else _TextForm.CODE
    if number.isdigit():
        is_signed = prefix in ("+", "-", "\u2212") and not suffix
        return _TextForm.QUANTITY if is_signed else _TextForm.INTEGER_WITH_UNIT
    return _TextForm.DECIMAL_WITH_UNIT if _WORD.search(suffix) else _TextForm.QUANTITY


def _classify_fields(text: str, has_month_name: bool) -> _TextForm:
    """Classify ``text`` that holds several numbers."""
    fields = _DIGITS.findall(_UTC_OFFSET.sub("", text))
    short_fields = [int(field) for field in fields if len(field) <= 2]
    year_count = sum(map(bool, map(_YEAR.fullmatch, fields)))
    has_other_fields = len(short_fields) + year_count < len(fields)
    if _WORD.match(text) or year_count > 1 or not short_fields or has_other_fields:
        return _TextForm.CODE
    # "2024-01" is a month, but "2023-24" is a season.
    is_year_date = year_count and (len(fields) > 2 or _WORD.search(text) or min(short_fields) <= 12)
    if has_month_name or is_year_date or len(_CLOCK.findall(text)) == 1:
        return _TextForm.QUANTITY
    return _TextForm.INTEGER_WITH_UNIT


def _classify_text(text: str) -> _TextForm:
    if text.isdecimal():
        return _TextForm.INTEGER if text.isascii() else _TextForm.QUANTITY
    if _NULL_MARKER.fullmatch(text):
        return _TextForm.NULL_MARKER
    if not _DIGITS.search(text):
        return _TextForm.WORD
    text, month_count = _MONTH.subn(" 1 ", _WEEKDAY.sub("", text))
    text = text.strip(" ,")
    if len(_DIGITS.findall(text)) > 1:
        text = _UNIT_EXPONENT.sub("", text)
    prefix, *separators, suffix = _NUMBER.split(text)
    # Two capitalized words are a name, as in a street address, and not a unit.
    is_name = sum(word.istitle() and len(word) > 1 for word in _WORD.findall(suffix)) > 1
    if "#" in prefix or (is_name and not separators):
        return _TextForm.CODE
    if separators:
        return _classify_fields(text, month_count > 0)
    return _classify_single_number(prefix, _NUMBER.findall(text)[0], suffix)


def _select_recurring_units(texts: list[str], distinct_count: int) -> list[str]:
    """Return the ``texts`` whose unit occurs in over `_MIN_UNIT_FRACTION` of distinct values."""
    units = {text: tuple(_WORD.findall(text)) for text in texts}
    counts = Counter(units.values())
    return [text for text in texts if counts[units[text]] > _MIN_UNIT_FRACTION * distinct_count]


def _have_equal_widths(texts: list[str]) -> bool:
    return len(set(map(len, texts))) == 1


def _create_error(label: str, problem: str, remedy: str) -> ValueError:
    return ValueError(
        f"Column {label} holds {problem}. {remedy}, or list the column in categorical_features if "
        "its values are labels."
    )


def _check_labels(label: str, counts: Counter[str]) -> None:
    """Raise a ValueError if the normalized texts in ``counts`` are mostly quantities."""
    texts: dict[_TextForm, list[str]] = {form: [] for form in _TextForm}
    for text in counts:
        texts[_classify_text(text)].append(text)
    null_markers, words = texts[_TextForm.NULL_MARKER], texts[_TextForm.WORD]
    distinct_count = len(counts) - len(null_markers)
    integers = texts[_TextForm.INTEGER]
    has_leading_zero = any(text[0] == "0" and len(text) > 1 for text in integers)
    is_zero_padded = has_leading_zero and _have_equal_widths(integers)

    def are_rare(other_texts: list[str]) -> bool:
        return sum(counts[text] for text in other_texts) <= _MAX_EXCEPTION_FRACTION * counts.total()

    if is_zero_padded or not are_rare(texts[_TextForm.CODE]):
        integers = []
    formatted_numbers = texts[_TextForm.QUANTITY] + texts[_TextForm.DECIMAL_WITH_UNIT]
    formatted_numbers += _select_recurring_units(texts[_TextForm.INTEGER_WITH_UNIT], distinct_count)
    number_count = len(integers) + len(formatted_numbers)
    if 2 * number_count <= distinct_count or len(integers) == len(counts):
        return

    non_numeric_texts = null_markers + words + texts[_TextForm.CODE]
    if number_count > min(_MAX_LABELS, max(_MAX_UNREPEATED_LABELS, counts.total() // 2)):
        are_numbers = True
    elif texts[_TextForm.QUANTITY]:
        are_numbers = 2 * len(integers + texts[_TextForm.QUANTITY]) > distinct_count
    else:
        has_only_null_markers = len(integers) > 1 and non_numeric_texts == null_markers
        are_missing = has_only_null_markers or are_rare(non_numeric_texts)
        are_numbers = bool(non_numeric_texts) and not formatted_numbers and are_missing
    if not are_numbers:
        return
    examples = [text for text in formatted_numbers if not _PLAIN_NUMBER.fullmatch(text)]
    non_numeric_texts += texts[_TextForm.INTEGER_WITH_UNIT]
    if non_numeric_texts and not examples:
        problem = f"numbers as text, and also {non_numeric_texts[0]!r}"
        raise _create_error(label, problem, "Convert it to numbers with that value as missing")
    problem = f"numbers, dates or times as text, such as {(examples or formatted_numbers)[0]!r}"
    raise _create_error(label, problem, "Convert it to a numeric, datetime or duration type")


def is_numeric_text(label: str, raw_counts: Counter[str]) -> bool:
    """Return True if a text column holds plain numbers or booleans, and False if it holds labels.

    ``raw_counts`` has the row count of each distinct text, including blank text. Raise a ValueError
    that names the column ``label`` if the conversion is ambiguous.
    """
    counts: Counter[str] = Counter()
    for text, count in raw_counts.items():
        counts[normalize_text(text)] += count
    has_blank_text = counts.pop("", 0) > 0
    if all(text.lower() in BOOLEAN_VALUES for text in counts):
        return True
    if all(map(_PLAIN_NUMBER.fullmatch, counts)):
        if all(map(str.isdigit, counts)):
            # Digit strings are codes, unless whitespace explains why a reader did not parse them.
            padded_count = sum(text != text.strip() for text in raw_counts)
            if not has_blank_text and 2 * padded_count <= len(raw_counts):
                return False
            example = next(iter(counts))
            if len(example) >= _MIN_CODE_WIDTH and _have_equal_widths(list(counts)):
                digits = f"digits that may be numbers or codes, such as {example!r}"
                problem = f"blank or padded text, and {digits}"
                raise _create_error(label, problem, "Convert it to numbers")
            return True
        # 1.1 beside 1.10 are versions, and 1.234 may have a thousands separator.
        are_distinct = len(set(map(float, counts))) == len(set(map(normalize_category, counts)))
        if are_distinct and not all(map(_THOUSANDS.fullmatch, counts)):
            return True
    _check_labels(label, counts)
    return False


def _infer_kind(label: str, non_missing_values: list[Any]) -> ColumnKind:
    examples = {measure_scalar(value, label)[0]: value for value in reversed(non_missing_values)}
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise ValueError(
            f"Column {label} mixes value types, such as {first!r} and {second!r}. Convert "
            "them to one type, or list the column in categorical_features."
        )
    return next(iter(examples))


def create_category_column(values: Sequence[Any], sort: bool = True) -> Column:
    """Return the categorical schema of the non-missing ``values``."""
    categories = list(map(normalize_category, values))
    texts: dict[str, str] = {}
    for category, value in zip(categories, values, strict=True):
        if isinstance(value, str):
            texts.setdefault(category, str(value))
    levels = tuple(sorted(set(categories)) if sort else dict.fromkeys(categories))
    is_canonical = all(
        category == text and not category.lstrip("-").replace(".", "", 1).isdigit()
        for category, text in texts.items()
    )
    spellings = () if is_canonical else tuple(texts.get(level, level) for level in levels)
    return Column("category", levels, spellings)


def infer_column(raw: RawColumn, is_categorical: bool) -> Column:
    """Return the schema of the column ``raw``, for training and prediction."""
    kind = "category" if is_categorical else raw.kind
    if kind is not None and kind != "category":
        is_empty = np.isnan(raw.values[0]) and np.isnan(raw.values).all()
        time_zone = raw.time_zone if kind == "instant" else None
        return Column("empty") if is_empty else Column(kind, time_zone=time_zone)
    distinct_values, inverse = raw.find_distinct_values()
    non_missing_values = [value for value in distinct_values if not is_missing(value)]
    if not non_missing_values:
        return Column("empty")
    if kind is None and (kind := _infer_kind(raw.label, non_missing_values)) == "category":
        counts = zip(
            distinct_values, np.bincount(inverse, raw.counts).astype(int).tolist(), strict=True
        )
        text_counts = Counter({value: count for value, count in counts if isinstance(value, str)})
        kind = "number" if is_numeric_text(raw.label, text_counts) else kind
    if kind == "instant":
        return Column(kind, time_zone=raw.find_time_zone())
    if kind != "category":
        return Column(kind)
    if len(non_missing_values) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {raw.label} has {len(non_missing_values):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Merge rare categories or drop the column."
        )
    return replace(create_category_column(non_missing_values), integer_dtype=raw.integer_dtype)
