"""Features that are derived from several columns: projections, and pairs of categories."""

from dataclasses import dataclass

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.table import Rows, Table

# Codes are exact in float32, and so below this, which stands for a missing category.
MISSING_CODE = 2**24


@dataclass(frozen=True, slots=True, eq=False)
class JointEncoding:
    """A feature of several ``columns``."""

    columns: tuple[int, ...]

    def get_shares(self) -> Array:
        """Return the fraction of the feature's contribution and gain that each column gets."""
        return np.full(len(self.columns), 1 / len(self.columns))

    def compute_values(self, table: Table, rows: Rows) -> Array:
        raise NotImplementedError

    def format_name(self, names: list[str]) -> str:
        raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False)
class Projection(JointEncoding):
    """The sum of ``coefficients`` times numeric columns, which is missing if any of them is.

    A column with ``is_logarithmic`` enters by its logarithm, so that the sum can be a ratio.
    ``shares`` are proportional to each term's spread in the training rows.
    """

    coefficients: Array
    is_logarithmic: Array
    shares: Array

    def get_shares(self) -> Array:
        return self.shares

    def compute_values(self, table: Table, rows: Rows) -> Array:
        # The terms are added in order, so that a row's value does not depend on the other rows.
        total = np.zeros(1)
        terms = zip(self.columns, self.coefficients, self.is_logarithmic, strict=True)
        with np.errstate(all="ignore"):
            for column, coefficient, is_logarithmic in terms:
                values = table.get_column(column, rows).astype(float)
                total = total + coefficient * (np.log(values) if is_logarithmic else values)
        return total

    def format_name(self, names: list[str]) -> str:
        terms = zip(self.columns, self.coefficients, self.is_logarithmic, strict=True)
        return " ".join(
            f"{value:+.6g} * {f'log({names[column]})' if is_logarithmic else names[column]}"
            for column, value, is_logarithmic in terms
        )


def combine_codes(first: Array, second: Array) -> Array:
    """Return one int64 key for each pair of category codes, which may be NaN."""
    first, second = (np.nan_to_num(codes, nan=MISSING_CODE) for codes in (first, second))
    return first.astype(np.int64) * (MISSING_CODE + 1) + second.astype(np.int64)


def compute_pair_keys(table: Table, columns: tuple[int, ...], rows: Rows) -> Array:
    return combine_codes(*(table.get_column(column, rows) for column in columns))


@dataclass(frozen=True, slots=True, eq=False)
class PairEncoding(JointEncoding):
    """``lookup_table[i + 1]`` for the pair of categories ``keys[i]``, and entry 0 for any other."""

    keys: Array
    lookup_table: Array

    def compute_values(self, table: Table, rows: Rows) -> Array:
        keys = compute_pair_keys(table, self.columns, rows)
        indices = self.keys.searchsorted(keys)
        return self.lookup_table[(indices + 1) * (self.keys.take(indices, mode="clip") == keys)]

    def format_name(self, names: list[str]) -> str:
        return f"statistic of ({', '.join(names[column] for column in self.columns)})"
