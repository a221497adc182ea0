"""Rows of a table with their targets and weights."""

from dataclasses import dataclass, replace

import numpy as np

from sgbt._utils.arrays import Array, mix_bits
from sgbt.data.hashing import hash_table_rows
from sgbt.data.table import Rows, Table


@dataclass(frozen=True, slots=True)
class Dataset:
    """The row indices ``rows`` of a table, with a target and a positive weight for each.

    ``y`` has the shape (n_rows,), (n_rows, n_targets), or (n_rows, 2) for the bounds of censored
    durations. A ``weight`` of None is 1 for every row.
    """

    table: Table
    rows: Array
    y: Array
    weight: Array | None
    groups: Array | None = None  # Rows of one group are dependent; predictions are for new groups.
    offset: Array | None = None  # Added to each row's raw prediction.

    @classmethod
    def from_table(
        cls, table: Table, y: Array, weight: Array | None, groups: Array | None = None
    ) -> Dataset:
        """Return the rows of ``table`` that have a positive weight."""
        data = cls(table, np.arange(len(table), dtype=np.int32), y, weight, groups)
        return data if weight is None else data.take_rows(np.flatnonzero(weight))

    def take_rows(self, index: Rows) -> Dataset:
        weight = None if self.weight is None else self.weight[index]
        groups = None if self.groups is None else self.groups[index]
        offset = None if self.offset is None else self.offset[index]
        return Dataset(self.table, self.rows[index], self.y[index], weight, groups, offset)

    @property
    def target_columns(self) -> Array:
        """``y`` in the shape (n_columns, n_rows)."""
        return self.y[None] if self.y.ndim == 1 else self.y.T

    def select_target(self, index: int) -> Dataset:
        return replace(self, y=self.y[:, index].copy())

    def compute_target_key(self) -> Array:
        """Return one number for each row that orders the targets, as for stratification."""
        if self.y.ndim == 1:
            return self.y
        return np.sum([np.sort(column).searchsorted(column) for column in self.y.T], 0, dtype=float)

    def apply_class_weights(self, class_weights: Array | None) -> Dataset:
        """Multiply each weight by ``class_weights[y]``, and drop the rows whose weight is 0."""
        if class_weights is None:
            return self
        weight = self.get_weights() * class_weights[self.y]
        if not weight.any():
            raise ValueError("class_weight is zero for every row.")
        return replace(self, weight=weight).take_rows(np.flatnonzero(weight))

    def get_weights(self) -> Array:
        return np.ones(len(self.y)) if self.weight is None else self.weight

    def get_row_selection(self) -> Rows:
        """Return ``rows``, or a slice if they are the whole table in order, to avoid a copy."""
        is_identity = len(self.rows) == len(self.table) and (self.rows[1:] > self.rows[:-1]).all()
        return slice(None) if is_identity else self.rows

    def hash_rows(self) -> Array:
        """Return a uint64 hash of each row's values and target.

        It identifies a row across fits and clients. Deduplication hashes bins instead, because its
        order must not change with a column's units.
        """
        digest, selection = np.zeros(len(self.y), np.uint64), self.get_row_selection()
        for column in self.target_columns:
            digest = mix_bits(digest + column.astype(float).view(np.uint64))
        return hash_table_rows(self.table, selection, digest)
