"""Read X from dicts, as a service receives it, without a data frame library."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sgbt.data.input_data import InputData
from sgbt.data.raw_columns import RawColumn, convert_array, convert_series, convert_to_array


def has_named_values(X: Any) -> bool:
    """Return whether ``X`` is a dict, or a list of dicts. SciPy's DOK arrays are dicts too."""
    item = X[0] if isinstance(X, list | tuple) and len(X) else X
    return isinstance(item, Mapping) and not hasattr(item, "shape")


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _check_keys(values: Any, names: Sequence[str], description: str) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"{description} is a {type(values).__name__}, but the first row is a dict.")
    if absent := [name for name in names if name not in values]:
        others = [key for key in values if key not in names]
        raise ValueError(
            f"{description} lacks the columns {absent}{f', and has {others}' * bool(others)}. Give "
            "None for a missing value."
        )


class NamedValues(InputData):
    """One row as a dict, a list of such rows, or a dict of columns.

    The keys may be in any order, and those outside ``names`` are ignored. If ``names`` is None,
    they are the keys of the first row.
    """

    def __init__(self, X: Any, names: Sequence[str] | None) -> None:
        self.validated_input, self._frame, self._matrix = X, None, None
        self.names = list((X if isinstance(X, Mapping) else X[0]) if names is None else names)
        if not self.names or not self.text_names:
            raise ValueError(f"The keys of X must be column names as text, got {self.names}.")
        if isinstance(X, Mapping):
            _check_keys(X, self.names, "X")
            has_columns = all(_is_column(X[name]) for name in self.names)
            self._columns = [X[name] if has_columns else [X[name]] for name in self.names]
        else:
            for index, row in enumerate(X):
                _check_keys(row, self.names, f"Row {index} of X")
            self._columns = [[row[name] for row in X] for name in self.names]
        if len(lengths := set(map(len, self._columns))) > 1 or 0 in lengths:
            raise ValueError(
                f"The columns of X need one length of at least 1, got {sorted(lengths)}."
            )
        self.shape = lengths.pop(), len(self.names)
        self._check_size(self.shape)

    def get_raw_column(self, index: int) -> RawColumn:
        label, values = repr(self.names[index]), self._columns[index]
        if isinstance(
            series := nw.from_native(values, series_only=True, pass_through=True), nw.Series
        ):
            return convert_series(label, series)
        if not isinstance(values, list | tuple):
            return convert_array(label, convert_to_array(values))
        # NumPy would convert all values to the type of one string, or fail on a nested value.
        if set(map(type, values)) <= {float}:
            return convert_array(label, np.array(values))
        return convert_array(label, np.fromiter(values, object, len(values)))
