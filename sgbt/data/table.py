"""The column schema, and uniform zero-copy access to validated input.

Every column of a `Table` is numeric, with NaN for missing values. A categorical column holds
category codes, where 0 is a category that did not occur in training.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from sgbt._utils.arrays import Array, split_into_chunks, sum_in_place
from sgbt.data.scalars import ColumnKind, compute_category_key, normalize_category

Rows = slice | Array
# For fewer columns, copying each column is faster than gathering rows and transposing.
_MIN_ROW_GATHER_COLUMNS = 4
# Up to this many columns, dense kernels are fast enough for any values.
MAX_NARROW_COLUMNS = 256
# A column with more non-zero values costs a dense kernel at most 16 rows for each of them.
_MAX_SPARSE_FRACTION = 1 / 16
# Bounds the dense blocks from which a sparse block is built.
_VALUES_PER_BLOCK = 2**22
# From this fraction of a sparse matrix's rows, reading by column is faster than by row.
_MIN_COLUMN_ACCESS_FRACTION = 1 / 8


@dataclass(frozen=True)
class Column:
    """The schema of an input column. The category ``levels[i]`` has the code ``i + 1``."""

    kind: ColumnKind = "number"
    levels: tuple[str, ...] = ()
    # The original text of ``levels``, for exports. Empty if it equals ``levels``, or if the
    # categories were numbers.
    spellings: tuple[str, ...] = ()
    # The NumPy dtype name of integer levels, for exports. It does not affect how a column is read.
    integer_dtype: str | None = field(default=None, compare=False)
    # The zone of an instant column's calendar parts: "" if it had none, and None if not recorded.
    time_zone: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        # Stored models may have levels such as "1.0", which are normalized unless two would merge.
        normalized = tuple(map(normalize_category, self.levels))
        if normalized == self.levels:
            return
        levels, used_levels = list(self.levels), set(self.levels)
        for index, category in enumerate(normalized):
            if category not in used_levels:
                levels[index] = category
                used_levels.add(category)
        object.__setattr__(self, "spellings", self.spellings or self.levels)
        object.__setattr__(self, "levels", tuple(levels))

    def extend_levels(self, other: Column) -> Column:
        """Return a copy with the new ``levels`` of ``other`` appended; codes are unchanged."""
        levels = tuple(dict.fromkeys(self.levels + other.levels))
        return Column(self.kind, levels).copy_spellings(other, self)

    def copy_spellings(self, *others: Column) -> Column:
        """Return a copy with the ``spellings`` and ``integer_dtype`` of ``others``.

        Later columns take precedence.
        """
        texts: dict[str, str] = {}
        for other in others:
            texts.update(zip(other.levels, other.spellings, strict=False))
        spellings = tuple(texts.get(level, level) for level in self.levels) if texts else ()
        dtypes = (other.integer_dtype for other in reversed(others))
        integer_dtype = next((dtype for dtype in dtypes if dtype and self.fits_dtype(dtype)), None)
        return Column(self.kind, self.levels, spellings, integer_dtype, self.time_zone)

    def fits_dtype(self, integer_dtype: str) -> bool:
        """Return whether all ``levels`` are decimal strings of values of ``integer_dtype``."""
        try:
            cast = np.dtype(integer_dtype).type
            return all(str(cast(int(category))) == category for category in self.levels)
        except ValueError, OverflowError:
            return False

    @cached_property
    def codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.levels, start=1)}

    @cached_property
    def codes_by_key(self) -> dict[str, int]:
        """The codes by `compute_category_key`. A shared key has the last code."""
        return {compute_category_key(category): code for category, code in self.codes.items()}


def select_sparse_columns(nonzero_counts: Array, n_rows: int) -> Array:
    """Return the indices of the columns that are mostly 0, unless there are few of those."""
    indices = np.flatnonzero(nonzero_counts <= _MAX_SPARSE_FRACTION * n_rows)
    return indices if len(indices) > MAX_NARROW_COLUMNS else indices[:0]


class Table(ABC):
    """A numeric table of ``shape`` (n_rows, n_columns)."""

    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def get_column(self, index: int, rows: Rows) -> Array:
        """Return column ``index`` at ``rows``, in any real dtype. Callers must not modify it."""

    def get_block(self, columns: Array, rows: Rows) -> Array:
        """Return ``columns`` at ``rows`` as a new float64 array, shape (len(columns), n_rows)."""
        block = np.empty((len(columns), self.count_rows(rows)))
        for values, index in zip(block, columns, strict=True):
            values[:] = self.get_column(index, rows)
        return block

    def count_rows(self, rows: Rows) -> int:
        return len(range(len(self))[rows] if isinstance(rows, slice) else rows)

    def count_nonzeros(self) -> Array:
        """Return each column's number of values other than 0, including missing ones."""
        columns = (self.get_column(index, slice(None)) for index in range(self.shape[1]))
        return np.fromiter(map(np.count_nonzero, columns), np.int64)

    @cached_property
    def sparse_columns(self) -> Array:
        """The result of `select_sparse_columns`. It depends on the values, not on their storage."""
        if self.shape[1] <= MAX_NARROW_COLUMNS:
            return np.empty(0, np.intp)
        return select_sparse_columns(self.count_nonzeros(), len(self))

    def get_dense_columns(self) -> list[int]:
        return np.delete(np.arange(self.shape[1]), self.sparse_columns).tolist()

    def get_sparse_block(self, columns: Array, rows: Rows) -> Any:
        """Return numeric ``columns`` as a new, canonical CSR array (n_rows, len(columns))."""
        chunks = split_into_chunks(len(columns), _VALUES_PER_BLOCK // max(1, len(self)))
        blocks = (np.array([self.get_column(i, rows) for i in columns[chunk]]) for chunk in chunks)
        return hstack([csr_array(block.T.astype(float)) for block in blocks], format="csr")


class TableView(Table):
    """``source``, with other values in ``own_columns`` and in any further columns."""

    def __init__(self, source: Table, own_columns: Iterable[int] = ()) -> None:
        self._source, self._own_columns, self.shape = source, list(own_columns), source.shape

    def _get_source_rows(self, rows: Rows) -> Rows:
        return rows

    @cached_property
    def sparse_columns(self) -> Array:
        columns = self._source.sparse_columns
        return columns[~np.isin(columns, self._own_columns)] if len(columns) else columns

    def get_block(self, columns: Array, rows: Rows) -> Array:
        last = self._source.shape[1] - 1
        block = self._source.get_block(np.minimum(columns, last), self._get_source_rows(rows))
        is_own = columns > last
        if self._own_columns:
            is_own |= np.isin(columns, self._own_columns)
        for index in np.flatnonzero(is_own):
            block[index] = self.get_column(columns[index], rows)
        return block

    def get_sparse_block(self, columns: Array, rows: Rows) -> Any:
        return self._source.get_sparse_block(columns, self._get_source_rows(rows))


class MatrixTable(Table):
    def __init__(self, matrix: Array) -> None:
        self._matrix, self.shape = matrix, matrix.shape

    def get_column(self, index: int, rows: Rows) -> Array:
        return self._matrix[:, index][rows]

    def count_nonzeros(self) -> Array:
        chunks = split_into_chunks(len(self), _VALUES_PER_BLOCK // self.shape[1])
        return sum_in_place(np.count_nonzero(self._matrix[chunk], axis=0) for chunk in chunks)

    def get_block(self, columns: Array, rows: Rows) -> Array:
        if len(columns) < _MIN_ROW_GATHER_COLUMNS:
            return super().get_block(columns, rows)
        return np.array(self._matrix[rows].take(columns, axis=1).T, dtype=float, order="C")


class ColumnTable(Table):
    def __init__(self, columns: Sequence[Array]) -> None:
        self._columns = columns
        self.shape = len(columns[0]), len(columns)

    def get_column(self, index: int, rows: Rows) -> Array:
        return self._columns[index][rows]


class RowSubset(TableView):
    """The row indices ``rows`` of ``table``, with ``replaced`` columns of the same length."""

    def __init__(self, table: Table, rows: Array, replaced: dict[int, Array] | None = None) -> None:
        self._rows, self._replaced = rows, replaced or {}
        super().__init__(table, self._replaced)
        self.shape = len(rows), table.shape[1]

    def _get_source_rows(self, rows: Rows) -> Rows:
        return self._rows[rows]

    def get_column(self, index: int, rows: Rows) -> Array:
        if index in self._replaced:
            return self._replaced[index][rows]
        return self._source.get_column(index, self._rows[rows])


class WidenedTable(TableView):
    """``table`` followed by ``extra_columns``, which has the shape (n_extra_columns, n_rows)."""

    def __init__(self, table: Table, extra_columns: Array) -> None:
        super().__init__(table)
        self._extra_columns = extra_columns
        self.shape = len(table), table.shape[1] + len(extra_columns)

    def get_column(self, index: int, rows: Rows) -> Array:
        if index < self._source.shape[1]:
            return self._source.get_column(index, rows)
        return self._extra_columns[index - self._source.shape[1]][rows]


class SparseTable(Table):
    """A CSR array, densified by column or block. ``overrides`` replaces columns."""

    def __init__(self, matrix: Any, overrides: dict[int, Array]) -> None:
        self._matrix, self._overrides, self.shape = matrix, overrides, matrix.shape

    @cached_property
    def _csc_matrix(self) -> Any:
        matrix = self._matrix.tocsc()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def _has_few_rows(self, rows: Rows) -> bool:
        return self.count_rows(rows) < max(_MIN_COLUMN_ACCESS_FRACTION * len(self), 2)

    def get_column(self, index: int, rows: Rows) -> Array:
        if index in self._overrides:
            return self._overrides[index][rows]
        # A slice is a block of a prediction, which must not take time for all other rows.
        if isinstance(rows, slice) and self._has_few_rows(rows):
            return self.get_block(np.array([index]), rows)[0]
        matrix, values = self._csc_matrix, np.zeros(len(self))
        entries = slice(*matrix.indptr[index : index + 2])
        values[matrix.indices[entries]] = matrix.data[entries]
        return values[rows]

    def get_block(self, columns: Array, rows: Rows) -> Array:
        if self._has_few_rows(rows):
            block = self._matrix[rows][:, columns].T.astype(float).toarray(order="C")
        else:
            block = self._csc_matrix[:, columns][rows].T.astype(float).toarray(order="C")
        for index in np.flatnonzero(np.isin(columns, list(self._overrides))):
            block[index] = self._overrides[columns[index]][rows]
        return block

    def count_nonzeros(self) -> Array:
        counts = np.diff(self._csc_matrix.indptr).astype(np.int64)
        for index, values in self._overrides.items():
            counts[index] = np.count_nonzero(values)
        return counts

    def get_sparse_block(self, columns: Array, rows: Rows) -> Any:
        is_replaced = np.isin(columns, list(self._overrides))
        block = self._csc_matrix[:, columns[~is_replaced]].tocsr()[rows].astype(float)
        if not is_replaced.any():
            return block
        block = hstack([block, super().get_sparse_block(columns[is_replaced], rows)], format="csr")
        return block[:, np.argsort(np.argsort(is_replaced, kind="stable"))].sorted_indices()
