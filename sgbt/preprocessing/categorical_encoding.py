"""Derive numeric features from a categorical column, with a fallback for unseen categories.

Each feature is a lookup table by category code, so a threshold on it selects a set of categories.

* A *rank* orders the common categories by their mean target. Rare and unseen ones get NaN, or the
  median rank if the column has missing values, whose effect they must not inherit.
* A *target mean* is for columns with many rare categories. A training row gets the mean of the
  other folds, so that its target does not leak into its feature.
* A *frequency* is the category's row count, which indicates the precision of that mean.

An identifier, such as a patient ID, predicts every column that is nearly constant within it. Trees
then split on the identifier alone, and fail on a new patient. *Dropout* marks the category as
unseen in some training rows, so that the trees also learn from the other columns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt.data.table import Rows, Table, TableView
from sgbt.preprocessing.calendar_encoding import CalendarEncoding
from sgbt.preprocessing.joint_encoding import JointEncoding

# A training row's target mean then uses 80% of the rows.
N_CATEGORY_FOLDS = 5
# Bounds the number of ranks and target means per column for a multiclass target.
_MAX_DIRECTIONS = 3
# The pseudo-count that shrinks a category's mean target towards the overall mean.
_PRIOR_WEIGHT = 2.0
# Keeps tied categories in one order when the target changes its units.
_MEAN_DECIMALS = 10
# Ranking every category overfits above the maximum count. Above the minimum count, it also
# overfits if the mean weight of a category is lower than this.
_MIN_RANKED_CATEGORIES, MAX_RANKED_CATEGORIES, _MIN_MEAN_CATEGORY_WEIGHT = 8, 64, 10
# A category needs this weight for a rank, or this many rows in a high-cardinality column.
_MIN_COMMON_CATEGORY_WEIGHT, MIN_FREQUENT_CATEGORY_ROWS = 3.0, 100.0

# A column with fewer categories is usually a fixed list, such as a day of the week.
MIN_DROPOUT_CATEGORIES = 9
# The fraction of another column's variance that the categories must explain to replace it.
_MIN_EXPLAINED_VARIANCE = 0.1
# From three categories, a column that nearly determines another also counts as an identifier.
_MIN_FEW_CATEGORIES, _MIN_FEW_EXPLAINED_VARIANCE = 3, 0.8
# Enough rows to estimate that fraction to about 0.01.
_MAX_SAMPLE_SIZE = 20_000
# An effect that is constant within categories needs a few rows of each, and others a few hundred.
_HIDDEN_ROWS_PER_CATEGORY, _MIN_HIDDEN_ROWS, _MAX_HIDDEN_FRACTION = 4, 500, 0.2


@dataclass(frozen=True, slots=True)
class CategoryEncoding:
    """The feature ``lookup_table[code]`` of ``column``. Codes beyond the table use entry 0."""

    column: int
    lookup_table: Array

    def encode_values(self, codes: Array) -> Array:
        index = np.where(codes < len(self.lookup_table), codes, 0).astype(np.intp)
        return np.where(np.isnan(codes), np.nan, self.lookup_table[index])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CategoryEncoding) or other.column != self.column:
            return False
        return np.array_equal(other.lookup_table, self.lookup_table, equal_nan=True)


type Encoding = CategoryEncoding | CalendarEncoding | JointEncoding


def register_encoding(encodings: list[Encoding], encoding: Encoding) -> int:
    """Return the index of an equal encoding in ``encodings``, appending ``encoding`` if needed."""
    if encoding not in encodings:
        encodings.append(encoding)
    return encodings.index(encoding)


def _find_directions(sums: Array, counts: Array) -> Array:
    """Return the principal components (n_directions, n_outputs) of the category means."""
    if len(sums) <= 2:
        return np.eye(len(sums))
    scores = sums / np.sqrt(counts + _PRIOR_WEIGHT)
    _, vectors = np.linalg.eigh(np.einsum("al,bl->ab", scores, scores))
    directions: Array = vectors.T[::-1][: min(_MAX_DIRECTIONS, len(sums) - 1)]
    max_indices = np.abs(directions).argmax(axis=1)
    signs: Array = np.sign(directions[np.arange(len(directions)), max_indices])
    return directions * signs[:, None]


def rank_categories(
    column: int, sums: Array, counts: Array, is_ranked: Array
) -> list[CategoryEncoding]:
    """Return rank encodings of the codes in the mask ``is_ranked``. Other codes get NaN.

    ``sums`` (n_outputs, n_codes) are sums of the centred target, and ``counts`` sums of weights.
    """
    codes = np.flatnonzero(is_ranked)
    sums, counts = sums[:, codes], counts[codes]
    # Two categories have one split, whatever their order.
    directions = _find_directions(sums, counts)[: max(1, len(codes) - 2)]
    encodings = []
    for means in np.einsum("da,al->dl", directions, sums) / (counts + _PRIOR_WEIGHT):
        table = np.full(len(is_ranked), np.nan)
        order = np.argsort(means.round(_MEAN_DECIMALS), kind="stable")
        table[codes[order]] = np.arange(len(codes))
        encodings.append(CategoryEncoding(column, table))
    return encodings


def separate_unranked_from_missing(
    ranks: list[CategoryEncoding], counts: Array, has_unranked_rows: bool
) -> list[CategoryEncoding]:
    """Give unranked categories the rank of the median row, so that NaN means only missing.

    If ``has_unranked_rows``, an indicator of the ranked categories is appended.
    """
    is_ranked = ~np.isnan(ranks[0].lookup_table)
    if not is_ranked.any():
        return ranks
    tables = [
        np.where(is_ranked, table, weighted_quantile(table[is_ranked], counts[is_ranked], 0.5))
        for table in (rank.lookup_table for rank in ranks)
    ]
    tables += [is_ranked.astype(float)] * has_unranked_rows
    return [CategoryEncoding(ranks[0].column, table) for table in tables]


def is_high_cardinality(n_levels: int, total_weight: float) -> bool:
    """Return whether ranking all categories by their mean target would overfit."""
    max_levels = max(_MIN_RANKED_CATEGORIES, total_weight / _MIN_MEAN_CATEGORY_WEIGHT)
    return bool(n_levels > min(MAX_RANKED_CATEGORIES, max_levels))


def has_many_categories(codes: Array, weight: Array) -> bool:
    n_levels = np.count_nonzero(np.bincount(np.nan_to_num(codes).astype(np.intp))[1:])
    return is_high_cardinality(int(n_levels), weight.sum())


def find_common_categories(counts: Array) -> Array:
    """Return a mask of the codes to rank in a low-cardinality column, given their weights."""
    return (counts > 0) & (counts >= min(_MIN_COMMON_CATEGORY_WEIGHT, counts.max()))


class CategoryFeature(NamedTuple):
    """An encoding, and the value (n_codes, n_folds) that it has in training rows."""

    encoding: CategoryEncoding
    training_table: Array

    def encode_training_rows(
        self, codes: Array, fold: Array | int, is_hidden: Array | None
    ) -> Array:
        """Return the rows' values. A hidden row has that of an unseen category."""
        is_missing = np.isnan(codes)
        values = self.training_table[np.where(is_missing, 0, codes).astype(np.intp), fold]
        if is_hidden is not None:
            values[is_hidden] = self.encoding.lookup_table[0]
        values[is_missing] = np.nan
        return values


def sum_by_category(
    codes: Array, n_codes: int, fold: Array | None, channels: Sequence[Array | None]
) -> Array:
    """Return the sums (n_channels, n_codes, n_folds) of ``channels``, in which None counts rows.

    Missing values have the code 0. Without ``fold``, all rows are in one.
    """
    cells, n_folds = np.nan_to_num(codes).astype(np.intp), 1
    if fold is not None:
        cells, n_folds = cells * N_CATEGORY_FOLDS + fold, N_CATEGORY_FOLDS
    sums = [np.bincount(cells, values, n_codes * n_folds) for values in channels]
    return np.array(sums, dtype=float).reshape(-1, n_codes, n_folds)


def fit_category_features(
    column: int, totals: Array, is_grouped: bool, has_dropout: bool
) -> list[CategoryFeature]:
    """Return a column's derived features, from the `sum_by_category` of its training rows.

    The channels of ``totals`` are the row count, the weight, and each weighted residual.
    """
    has_missing, total_weight, n_folds = totals[0, 0].any(), totals[1].sum(), totals.shape[2]
    fold_rows, fold_counts = totals[:2].copy()
    fold_sums = totals[2:] - totals[2:].sum(axis=(1, 2), keepdims=True) / total_weight * totals[1]
    fold_rows[0] = fold_counts[0] = fold_sums[:, 0] = 0
    n_rows, counts, sums = (item.sum(axis=-1) for item in (fold_rows, fold_counts, fold_sums))

    def create_feature(encoding: CategoryEncoding, values: Array) -> CategoryFeature:
        return CategoryFeature(encoding, np.broadcast_to(values[:, None], fold_rows.shape))

    def encode_ranks(is_ranked: Array) -> list[CategoryFeature]:
        encodings = rank_categories(column, sums, counts, is_ranked)
        if has_missing:
            has_unranked_rows = has_dropout or bool(counts[~is_ranked].any())
            encodings = separate_unranked_from_missing(encodings, counts, has_unranked_rows)
        return [create_feature(encoding, encoding.lookup_table) for encoding in encodings]

    if n_folds == 1:
        return encode_ranks(find_common_categories(counts))
    # A category that occurs in only one group will not occur in a new group.
    is_recurring = np.count_nonzero(fold_rows, axis=1) > int(is_grouped)
    if not is_high_cardinality(int(np.count_nonzero(n_rows)), total_weight):
        return encode_ranks(find_common_categories(counts) & is_recurring)

    # Rows are counted without weights, because a weighted row is still one observation.
    features = encode_ranks((n_rows >= MIN_FREQUENT_CATEGORY_ROWS) & is_recurring)
    other_counts = counts[:, None] - fold_counts
    for direction in _find_directions(sums, counts):
        by_fold = np.einsum("a,acf->cf", direction, fold_sums)
        total = by_fold.sum(axis=1)
        table = (total / (counts + _PRIOR_WEIGHT)).round(_MEAN_DECIMALS)
        means = (total[:, None] - by_fold) / (other_counts + _PRIOR_WEIGHT)
        features.append(
            CategoryFeature(CategoryEncoding(column, table), means.round(_MEAN_DECIMALS))
        )
    # A training row does not count itself, so a category with one row equals an unseen one.
    return [
        *features,
        create_feature(CategoryEncoding(column, n_rows), (n_rows - 1) * is_recurring),
    ]


def compute_dropout_fraction(n_categories: int, n_rows: float) -> float:
    """Return the fraction of the rows from which to hide a column's category."""
    n_hidden = max(_MIN_HIDDEN_ROWS, _HIDDEN_ROWS_PER_CATEGORY * n_categories)
    return min(_MAX_HIDDEN_FRACTION, n_hidden / n_rows)


class DropoutTable(TableView):
    """A table in which the rows ``is_hidden[column]`` have an unseen category in that column."""

    def __init__(self, table: Table, is_hidden: Mapping[int, Array]) -> None:
        super().__init__(table, is_hidden)
        self._is_hidden = is_hidden

    def get_column(self, index: int, rows: Rows) -> Array:
        codes = self._source.get_column(index, rows)
        # Multiplication keeps missing values missing.
        return codes * ~self._is_hidden[index][rows] if index in self._is_hidden else codes


def needs_dropout(index: int, columns: Mapping[int, Array]) -> bool:
    """Return whether the categories of ``columns[index]`` predict one of the other columns.

    All arrays hold small non-negative integers, and have the shape (n_rows,).
    """
    codes = columns[index]
    n_categories = int(np.count_nonzero(np.bincount(codes)))
    if n_categories < _MIN_FEW_CATEGORIES:
        return False
    has_few = n_categories < MIN_DROPOUT_CATEGORIES
    min_explained = _MIN_FEW_EXPLAINED_VARIANCE if has_few else _MIN_EXPLAINED_VARIANCE
    # Sampling whole categories keeps their rows together, however few each has.
    n_kept = max(MIN_DROPOUT_CATEGORIES, n_categories * _MAX_SAMPLE_SIZE // len(codes))
    rows = np.flatnonzero(codes % max(1, n_categories // n_kept) == 0)
    rows = rows[:: 1 + len(rows) // (2 * _MAX_SAMPLE_SIZE)]
    codes = codes[rows]
    counts = np.bincount(codes)
    degrees_of_freedom = len(rows) - np.count_nonzero(counts)
    if degrees_of_freedom < MIN_DROPOUT_CATEGORIES:
        return False
    for other in columns.keys() - {index}:
        values = columns[other][rows].astype(float)
        residuals = values - (np.bincount(codes, values) / counts.clip(1))[codes]
        within_variance = np.square(residuals).sum() / degrees_of_freedom
        if within_variance < (1 - min_explained) * values.var():
            return True
    return False
