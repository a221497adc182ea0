"""Hash the rows of a table, in time that follows the non-zero values of a wide one."""

import numpy as np

from sgbt._utils.arrays import Array, mix_bits
from sgbt.data.table import MAX_NARROW_COLUMNS, Rows, Table


def _convert_to_bits(values: Array) -> Array:
    # Equal values need equal bits, so -0.0 and NaN payloads are normalized.
    values = np.add(values, 0.0, dtype=float)
    values[np.isnan(values)] = np.nan
    return values.view(np.uint64)


def _hash_entries(values: Array, columns: Array) -> Array:
    """Return a term for each value, which is 0 if the value is 0."""
    keys = mix_bits(columns.astype(np.uint64) + np.uint64(1))
    return mix_bits(_convert_to_bits(values) + keys) - mix_bits(keys)


def hash_sparse_columns(table: Table, rows: Rows) -> Array:
    """Return a uint64 hash of each row's values in the table's sparse columns."""
    if not len(columns := table.sparse_columns):
        return np.zeros(table.count_rows(rows), np.uint64)
    block = table.get_sparse_block(columns, rows)
    terms = np.append(np.uint64(0), _hash_entries(block.data, columns[block.indices]))
    return np.diff(terms.cumsum()[block.indptr])


def hash_table_rows(table: Table, rows: Rows, digests: Array) -> Array:
    """Return the uint64 ``digests`` of ``rows``, combined with all of their values."""
    if table.shape[1] <= MAX_NARROW_COLUMNS:
        for index in range(table.shape[1]):
            digests = mix_bits(digests + _convert_to_bits(table.get_column(index, rows)))
        return digests
    # A sum does not depend on which of the columns are sparse in this table.
    digests = digests + hash_sparse_columns(table, rows)
    for index in table.get_dense_columns():
        digests += _hash_entries(table.get_column(index, rows), np.array([index]))
    return mix_bits(digests)
