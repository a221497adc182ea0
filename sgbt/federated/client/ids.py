"""Read the rows' client ids."""

import math
import re
import zlib
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.labels import find_distinct_labels
from sgbt.data.scalars import BOOLEAN_VALUES, is_missing, normalize_category
from sgbt.data.validation import check_vector

MISSING_CLIENT = -1

# Not float(), which also accepts underscores and would merge the ids "1_23" and "12_3".
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.ASCII | re.I)

_Key = int | float | str | None


def _normalize_number(number: Any) -> _Key:
    if not isinstance(number, int) and not math.isfinite(number):
        return None
    return int(number) if number == int(number) else float(number)


def _normalize_text(text: str) -> _Key:
    text = text.strip()
    if _NUMBER.fullmatch(text):
        # A finite numeral beyond float64, such as the hexadecimal id "12e345", stays text.
        if math.isfinite(float(text)) or text[-1].isalpha():
            return _normalize_number(Decimal(text))
    elif not any(map(str.isalnum, text)):
        # A placeholder such as "?" would otherwise make one client of many people's rows.
        return None
    return BOOLEAN_VALUES.get(text.lower(), normalize_category(text))


def _convert_to_objects(client_ids: Any) -> Array:
    # These methods keep large integers exact beside a null, where NumPy would cast to float64.
    for method_name in ("to_list", "to_pylist"):
        if hasattr(client_ids, method_name):
            return np.fromiter(getattr(client_ids, method_name)(), object)
    if isinstance(client_ids, list | tuple):
        return np.fromiter(client_ids, object)
    return np.ma.filled(np.asanyarray(client_ids, dtype=object), np.nan)


def index_clients(client_ids: Any, n_rows: int, name: str) -> tuple[Array, Array]:
    """Return each row's client index, or `MISSING_CLIENT` if it has no usable id, and its position.

    A position is a hash of the id and the row's rank within its client. No other client changes it.
    Clients are numbered without gaps, numeric ids in ascending order and then text.

    Under privacy no id may raise or change how another is read. One value can change the dtype of a
    whole column: a CSV reader gives 7, 7.0 or "007" for the same id, depending on the other rows.
    So each id is normalized alone, to a key that all of these share.
    """
    values = _convert_to_objects(client_ids)
    if values.shape != (n_rows,):
        raise ValueError(f"{name} needs a value for each of {n_rows} rows, got {values.shape}.")
    normalize_text = cache(_normalize_text)

    def normalize_id(value: Any) -> _Key:
        if type(value) is int:
            return value
        try:
            if isinstance(value, bytes):
                # Escaped, so that a binary id is not taken for blank text.
                value = value.decode("latin-1").encode("unicode_escape").decode()
            if isinstance(value, str):
                return normalize_text(value)
            if isinstance(value, Real | Decimal | np.bool_):
                return _normalize_number(value)
            return None if is_missing(value) else normalize_text(normalize_category(value))
        except Exception:
            # A value can be any object, and an error would reveal that its row exists.
            return None

    keys = [normalize_id(value) for value in values]
    ordered = sorted(set(keys) - {None}, key=lambda key: (isinstance(key, str), key))
    index_of = {key: index for index, key in enumerate(ordered)} | {None: MISSING_CLIENT}
    indices = np.fromiter(map(index_of.__getitem__, keys), np.intp, n_rows)
    # repr() raises on an integer of thousands of digits.
    texts = (hex(key) if isinstance(key, int) else ascii(key) for key in [*ordered, None])
    hashes = np.fromiter((zlib.crc32(text.encode()) for text in texts), np.uint64)
    order, ranks = np.argsort(indices, kind="stable"), np.empty(n_rows, np.uint64)
    ranks[order] = np.arange(n_rows) - indices[order].searchsorted(indices[order])
    return indices, (hashes[indices] << 32) + ranks


def get_client_indices(client_ids: Any, n_rows: int, name: str) -> Array:
    """Return each row's client index. If ``client_ids`` is None, each row is a client."""
    if client_ids is None:
        return np.arange(n_rows)
    return find_distinct_labels(check_vector(client_ids, n_rows, name), name)[1]
