"""Extract one column of an array or a data frame, without interpreting its objects."""

from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.scalars import ColumnKind, convert_to_microseconds, is_missing, measure_scalar
from sgbt.data.time_zones import find_time_zone, normalize_time_zone


@dataclass(frozen=True, slots=True)
class RawColumn:
    """An unconverted column. Times are in microseconds. If ``kind`` is None, values are objects."""

    label: str
    values: Array
    kind: ColumnKind | None
    integer_dtype: str | None = None  # Of the input's values or categories, if they are integers.
    time_zone: str = ""  # Of the dtype. The values are in UTC.
    counts: Array | None = None  # The number of rows that each value stands for. None is 1.

    @property
    def is_numeric(self) -> bool:
        """Whether ``values`` holds numbers, including times in microseconds."""
        return self.kind not in (None, "category")

    def find_time_zone(self) -> str:
        return self.time_zone if self.is_numeric else find_time_zone(self.values)

    def find_distinct_values(self) -> tuple[list[Any], Array]:
        """Return the distinct values and the inverse indices, shape (n_rows,)."""
        if self.values.dtype != object:
            distinct, inverse = np.unique(self.values, return_inverse=True)
            return distinct.tolist(), inverse
        values = self.values.tolist()
        try:
            indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
        except TypeError:
            for value in values:
                if not (np.ndim(value) == 0 and is_missing(value)):
                    measure_scalar(value, self.label)
            raise
        return list(indices), np.fromiter(map(indices.__getitem__, values), np.intp, len(values))


def convert_to_array(values: Any) -> Array:
    """Return ``np.asarray(values)``, with objects where a library has no dtype for the values."""
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and series.dtype in (nw.Int128, nw.UInt128):
        return np.fromiter(series.to_list(), object, len(series))
    array = np.asarray(values)
    return array.astype(object) if array.dtype.kind == "T" else array


def convert_array(label: str, values: Array) -> RawColumn:
    """Return the 1-d array ``values`` as the column named ``label``."""
    if values.dtype.kind in "mM":
        kind: ColumnKind = "instant" if values.dtype.kind == "M" else "duration"
        return RawColumn(label, convert_to_microseconds(values), kind)
    if values.dtype.kind in "biuf":
        integer_dtype = values.dtype.name if values.dtype.kind in "iu" else None
        return RawColumn(label, values, "number", integer_dtype)
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "surrogateescape")
    return RawColumn(label, values.astype(object, copy=False), None)


def _get_integer_dtype(series: Any) -> str | None:
    """Return the NumPy dtype name of the integer values or categories of ``series``, or None."""
    dtype = series.dtype
    # Polars has only string categories.
    if dtype in (nw.Categorical, nw.Enum) and not series.implementation.is_polars():
        dtype = series.cat.get_categories().dtype
    is_supported = dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
    return str(dtype).lower() if is_supported else None


def convert_series(label: str, series: Any) -> RawColumn:
    """Return the narwhals ``series`` as the column named ``label``."""
    return replace(_convert_series_values(label, series), integer_dtype=_get_integer_dtype(series))


def _convert_series_values(label: str, series: Any) -> RawColumn:
    dtype = series.dtype

    def convert_objects(kind: ColumnKind | None) -> RawColumn:
        return RawColumn(label, np.fromiter(series.to_list(), object, len(series)), kind)

    if dtype in (nw.Categorical, nw.Enum):
        return convert_objects("category")
    # NumPy has no dtype for these.
    if dtype in (nw.Int128, nw.UInt128, nw.Time):
        return convert_objects(None)
    if dtype == nw.Unknown and series.implementation.is_pyarrow():
        native = series.to_native()
        if getattr(native.type, "extension_name", None) == "pandas.period":
            return convert_array(label, native.to_pandas().to_numpy())
    if dtype == nw.Datetime and dtype.time_zone is not None:
        if (time_zone := normalize_time_zone(dtype.time_zone)) is None:
            return convert_objects(None)
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return replace(convert_array(label, series.to_numpy()), time_zone=time_zone)
    values = series.to_numpy()
    is_integer = dtype.is_integer() or (dtype == nw.Decimal and dtype.scale == 0)
    if values.dtype == object and dtype.is_numeric():
        values = series.cast(nw.Float64).to_numpy()
    if is_integer and values.dtype == float and (np.abs(values) >= 2**53).any():
        # As categories, these integers need the digits that float64 would round.
        return convert_objects(None)
    if values.ndim != 1:
        raise TypeError(f"Column {label} holds nested values ({dtype}). Unnest them into columns.")
    return convert_array(label, values)
