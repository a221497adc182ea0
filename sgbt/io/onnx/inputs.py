"""Declare the inputs of a graph, and read them as a `Table` of tensors."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.scalars import normalize_category
from sgbt.data.table import Column, Rows, Table
from sgbt.io import exporting
from sgbt.io.onnx.graph import ML_DOMAIN, Graph
from sgbt.io.onnx.tensor import Tensor, Traced, convert_to_tensor

_BOOL_SPELLINGS = ("true", "True", "TRUE", "1", "1.0", "false", "False", "FALSE", "0", "0.0")
# Times are int64 microseconds, with NumPy's NaT for a missing one.
_INPUT_DTYPES = {"category": object, **dict.fromkeys(exporting.TIME_KINDS, np.int64)}
_MISSING_TIME = np.iinfo(np.int64).min


def _build_code_lookup(column: Column) -> dict[str, int]:
    """Map the usual spellings of each level to its code; missing is the code after the last."""
    candidates = ["", " ", *_BOOL_SPELLINGS, *column.spellings]
    # str() of the floats that are equal to a numeric level, and the code of that level.
    float_codes = {}
    for level, code in column.codes.items():
        candidates.append(unicodedata.normalize("NFD", level))
        with suppress(ValueError):
            if normalize_category(float(level)) == level:
                float_codes[str(float(level))] = code
    # The input reader resolves the candidates, so that the graph agrees with predict.
    codes = exporting.encode_categories(candidates, column)
    codes = np.nan_to_num(codes, nan=len(column.levels) + 1)
    resolved = {text: int(code) for text, code in zip(candidates, codes, strict=True) if code}
    return float_codes | resolved | column.codes


def _convert_input(values: Traced, column: Column) -> Traced:
    """Return the input ``values`` as the float64 numbers or codes that a `Table` holds."""
    if column.kind in exporting.TIME_KINDS:
        return np.where(values == _MISSING_TIME, np.nan, values.astype(float))
    if column.kind != "category":
        return values.astype(float)
    lookup = _build_code_lookup(column)
    codes = values.apply_operator(
        "LabelEncoder",
        shape=values.shape,
        dtype=np.int64,
        domain=ML_DOMAIN,
        default_int64=0,
        keys_strings=lookup,
        values_int64s=lookup.values(),
    )
    return np.where(codes > len(column.levels), np.nan, codes)


class InputTable(Table):
    """The inputs of ``graph``. Every method returns all rows, and only read columns add nodes."""

    def __init__(
        self, graph: Graph, columns: Sequence[Column], names: Sequence[str], dtype: Any
    ) -> None:
        self.graph, self.shape, self._columns = graph, (1, len(columns)), columns
        self._is_matrix = not any(column.kind in _INPUT_DTYPES for column in columns)
        self._converted_columns: dict[int, Traced] = {}
        if self._is_matrix:
            self._inputs = [self._add_input(graph.reserve_name("X"), dtype, len(columns))]
            return
        # In ONNX the empty name denotes an omitted input. The other columns keep their names.
        names = [name and graph.reserve_name(name) for name in names]
        names = [name or graph.reserve_name(f"x{index}") for index, name in enumerate(names)]
        self._inputs = [
            self._add_input(name, _INPUT_DTYPES.get(column.kind, dtype), 1)
            for name, column in zip(names, columns, strict=True)
        ]

    def _add_input(self, name: str, dtype: Any, n_columns: int) -> Tensor:
        self.graph.add_input(name, dtype, n_columns)
        return Tensor(self.graph, name, (1, n_columns), dtype)

    def get_column(self, index: int, rows: Rows) -> Traced:
        if index not in self._converted_columns:
            values = self._inputs[0][:, index] if self._is_matrix else self._inputs[index][:, 0]
            self._converted_columns[index] = _convert_input(values, self._columns[index])
        return self._converted_columns[index]

    def get_block(self, columns: Array, rows: Rows) -> Traced:
        if not len(columns):
            return np.empty((0, 1))
        if self._is_matrix:
            return self._inputs[0][:, columns].astype(float).T
        return np.vstack([self.get_column(index, rows) for index in columns.tolist()])

    def broadcast_rows(self, values: Traced) -> Traced:
        """Return ``values``, whose last axis is that of the rows, with an entry for every row."""
        return convert_to_tensor(self.graph, values).expand_like(self._inputs[0][:, 0])

    def compute_row_indices(self) -> Traced:
        return self.broadcast_rows(1).cumsum(axis=0) - 1
