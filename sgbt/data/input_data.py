"""Read X, whether an array, a sparse matrix or a data frame, into a `Table`."""

from collections.abc import Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import csr_array, issparse

from sgbt._utils.arrays import Array
from sgbt._utils.dask import is_dask_collection
from sgbt.data.conversion import convert_column, convert_column_leniently
from sgbt.data.raw_columns import RawColumn, convert_array, convert_series
from sgbt.data.table import Column, ColumnTable, MatrixTable, SparseTable, Table
from sgbt.data.type_inference import infer_column

# Larger inputs are rejected before any large allocation.
MAX_ROWS = 100_000_000
MAX_COLUMNS = 100_000
_NUMBER_COLUMN = Column()


def _convert_rows(rows: Sequence[Any]) -> Any:
    """Return ``rows`` as a numeric array if possible, and otherwise with the values unchanged.

    ``np.asarray`` would cast all values to the dtype of one string or duration, or fail on a nested
    value.
    """
    with suppress(ValueError, TypeError):
        matrix = np.asarray(rows)
        if matrix.dtype.kind in "biuf" and matrix.ndim <= 2:
            return matrix
    if any(isinstance(row, str | bytes) or not isinstance(row, Sized) for row in rows):
        return rows
    widths = sorted(set(map(len, rows)))
    if len(widths) > 1:
        raise ValueError(f"The rows of X must have equal lengths, got {widths[0]} and {widths[1]}.")
    return np.fromiter(chain.from_iterable(rows), object).reshape(len(rows), widths[0])


def get_column_index(column: Any, names: Sequence[str], n_columns: int, parameter: str) -> int:
    """Return the index of ``column``, a name or an index from the parameter ``parameter``."""
    if isinstance(column, str) and column in names:
        return names.index(column)
    is_integer = isinstance(column, int | np.integer) and not isinstance(column, bool)
    if is_integer and 0 <= column < n_columns:
        return int(column)
    description = f"the columns {list(names)}" if names else f"{n_columns} unnamed columns"
    raise ValueError(f"{parameter} refers to the column {column!r}, but X has {description}.")


class InputData:
    """The input ``X`` with a validated shape and unconverted values."""

    def __init__(self, X: Any) -> None:
        self._frame = self._matrix = None
        X = X.compute() if is_dask_collection(X) else X
        if nw.dependencies.is_into_dataframe(X):
            self._frame = nw.from_native(X, eager_only=True)
            self.shape: tuple[int, int] = self._frame.shape
            if 0 in self.shape:
                raise ValueError(f"X must have at least 1 row and 1 column, got {self.shape}.")
        else:
            self._check_size(np.shape(X) if hasattr(X, "shape") else ())
            self._matrix = self._validate_matrix(X)
            self.shape = self._matrix.shape
        self._check_size(self.shape)
        #: The object from which scikit-learn reads the feature names and the feature count.
        self.validated_input = X if self._matrix is None else self._matrix

    @staticmethod
    def _check_size(shape: tuple[int, ...]) -> None:
        if len(shape) == 2 and (shape[0] > MAX_ROWS or shape[1] > MAX_COLUMNS):
            raise ValueError(
                f"X has {shape[0]:,} rows and {shape[1]:,} columns, and the limits are "
                f"{MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns."
            )

    @staticmethod
    def _validate_matrix(X: Any) -> Any:
        # check_array takes a quarter of the time of predicting one row. It also rejects complex
        # numbers, which are an error only without differential privacy.
        if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biufc":
            return X
        # Imported lazily: a federated site with a data frame never needs scikit-learn.
        from sklearn.utils import check_array

        if isinstance(X, np.ma.MaskedArray):
            X = np.ma.filled(X.astype(float if X.dtype.kind in "biuf" else object), np.nan)
        if isinstance(X, list | tuple):
            X = _convert_rows(X)
        matrix = check_array(X, "csr", dtype=None, ensure_all_finite=False, input_name="X")
        return csr_array(matrix) if issparse(matrix) else matrix

    @cached_property
    def names(self) -> list[Any]:
        return [] if self._frame is None else self._frame.columns

    @property
    def _is_numeric_matrix(self) -> bool:
        return self._matrix is not None and self._matrix.dtype.kind in "biuf"

    @cached_property
    def _csc_matrix(self) -> Any:
        return csr_array(self._matrix).tocsc()

    @cached_property
    def _stored_sparsely(self) -> frozenset[int]:
        """The indices of a pandas frame's numeric columns that store only non-zero values."""
        if self._frame is None or not self._frame.implementation.is_pandas():
            return frozenset()
        return frozenset(
            index
            for index, dtype in enumerate(self._frame.to_native().dtypes)
            if getattr(dtype, "fill_value", None) == 0 and dtype.subtype.kind in "biuf"
        )

    @property
    def is_sparse(self) -> bool:
        return issparse(self._matrix) or bool(self._stored_sparsely)

    def _convert_to_csr(self) -> Any:
        """Return the sparse matrix, or a frame's sparse columns with zeros in all others."""
        if self._frame is None:
            return self._matrix
        indices = np.array(sorted(self._stored_sparsely))
        entries = self._frame.to_native().iloc[:, indices].sparse.to_coo()
        return csr_array((entries.data, (entries.row, indices[entries.col])), self.shape)

    def get_raw_column(self, index: int) -> RawColumn:
        if self._frame is not None:
            name = self.names[index]
            return convert_series(repr(name), self._frame.get_column(name))
        assert self._matrix is not None
        if issparse(self._matrix):
            return convert_array(str(index), self._csc_matrix[:, [index]].toarray()[:, 0])
        return convert_array(str(index), self._matrix[:, index])

    @cached_property
    def text_names(self) -> tuple[str, ...]:
        """The column names if all are strings, as scikit-learn requires, and otherwise ``()``."""
        return tuple(self.names) if all(isinstance(name, str) for name in self.names) else ()

    def infer_column(self, index: int, is_categorical: bool) -> Column:
        if (self._is_numeric_matrix or index in self._stored_sparsely) and not is_categorical:
            return _NUMBER_COLUMN
        return infer_column(self.get_raw_column(index), is_categorical)

    def infer_columns(self, categorical_indices: set[int]) -> tuple[Column, ...]:
        """Infer each column's schema, forcing ``categorical_indices`` to be categorical."""
        return tuple(
            self.infer_column(index, index in categorical_indices) for index in range(self.shape[1])
        )

    def read_table(self, columns: Sequence[Column], lenient: bool = False) -> Table:
        """Return the input converted to the schema ``columns``.

        If ``lenient``, each value is converted independently, and invalid values become NaN.
        """

        def read_column(index: int) -> Array:
            if columns[index].kind == "empty":
                return np.broadcast_to(np.nan, self.shape[0])
            convert = convert_column_leniently if lenient else convert_column
            return convert(self.get_raw_column(index), columns[index])

        non_numeric = [index for index, column in enumerate(columns) if column.kind != "number"]
        if self.is_sparse:
            if self._frame is not None:
                non_numeric += set(range(len(columns))) - self._stored_sparsely
            overrides = {index: read_column(index) for index in set(non_numeric)}
            return SparseTable(self._convert_to_csr(), overrides)
        if self._matrix is not None and self._is_numeric_matrix and not non_numeric:
            return MatrixTable(self._matrix)
        return ColumnTable([read_column(index) for index in range(len(columns))])

    def get_index(self, column: Any, parameter: str) -> int:
        return get_column_index(column, self.text_names, self.shape[1], parameter)

    def get_indices(self, selection: Any, parameter: str) -> set[int]:
        """Return the column indices for ``selection``: names, indices or a boolean mask."""
        items = list(selection)
        if not items or not all(isinstance(item, bool | np.bool_) for item in items):
            return {self.get_index(item, parameter) for item in items}
        if len(items) != self.shape[1]:
            raise ValueError(
                f"{parameter} is a mask of length {len(items)}, but X has {self.shape[1]} columns."
            )
        return set(np.flatnonzero(items).tolist())


def extend_columns(columns: Sequence[Column], input_data: InputData) -> tuple[Column, ...]:
    """Return ``columns`` with new categories of ``input_data`` appended; codes are unchanged."""

    def extend_column(index: int, column: Column) -> Column:
        if column.kind == "empty":
            return infer_column(input_data.get_raw_column(index), is_categorical=False)
        if column.kind == "instant" and column.time_zone is None:
            return replace(column, time_zone=input_data.get_raw_column(index).find_time_zone())
        if column.kind != "category":
            return column
        raw = input_data.get_raw_column(index)
        unknown_values = replace(
            raw, values=raw.values[convert_column(raw, column) == 0], counts=None
        )
        return column.extend_levels(infer_column(unknown_values, is_categorical=True))

    return tuple(extend_column(index, column) for index, column in enumerate(columns))
