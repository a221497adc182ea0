"""Compute the support of sets of rows, as `SupportRule` defines it.

Equal rows are expected in discrete data. They are copies, which count once, if their combination of
values is unlikely to occur twice, as when it includes a measurement or an identifier.
"""

import math
from itertools import chain

import numpy as np

from sgbt._utils.arrays import Array, find_run_starts
from sgbt.data.dataset import Dataset
from sgbt.data.hashing import hash_sparse_columns
from sgbt.data.table import Column
from sgbt.federated.messages import SupportRule
from sgbt.tree.histogram import BlockedHistogramBuilder
from sgbt.tree.layout import HistogramLayout
from sgbt.uncertainty.cross_validation import MIN_SCHEDULE_PERIODS, is_evenly_spaced

# Up to this many possible groups for each row, counting them all is faster than sorting the rows.
_MAX_DENSE_GROUPS_PER_ROW = 16
# This is far below 1 because correlated columns repeat combinations more than independent ones.
_MIN_EXPECTED_OCCURRENCES = 0.01
# A table of so few distinct rows, repeated so often, is a schedule or a designed experiment.
_MAX_DESIGN_POINTS = 50
_MIN_DESIGN_REPEATS = 10
# A column with more categories than there are months may identify people.
_MAX_DESIGN_CATEGORIES = 12


def compute_support(set_indices: Array, n_sets: int, clients: Array, rule: SupportRule) -> Array:
    """Return the support (n_sets,), given each counted row's set index and client index."""
    support = np.bincount(set_indices, minlength=n_sets)
    if (limit := rule.max_per_client) is not None:
        keys = np.sort(clients.astype(np.int64) * n_sets + set_indices)
        # A row is past its client's limit in a set if the row that many before has the same key.
        excess_keys = keys[limit:][keys[limit:] == keys[:-limit]]
        support -= np.bincount(excess_keys % n_sets, minlength=n_sets)
    return support


def find_large_groups(
    client_indices: Array, slots: Array, n_slots: int, max_per_client: int
) -> tuple[Array, Array]:
    """Find the clients that have more than ``max_per_client`` rows in one slot.

    Return the indices of those rows, and for each a group index that counts from 0 without gaps.
    """
    groups = client_indices.astype(np.int64) * n_slots + slots
    if groups.max(initial=0) > _MAX_DENSE_GROUPS_PER_ROW * len(groups):
        groups = np.unique(groups, return_inverse=True)[1]
    is_large = np.bincount(groups) > max_per_client
    indices = np.flatnonzero(is_large[groups])
    return indices, np.flatnonzero(is_large).searchsorted(groups[indices])


def compute_split_excess(
    binned: Array, groups: Array, slots: Array, n_slots: int, layout: HistogramLayout, limit: int
) -> Array:
    """Count each group's rows beyond ``limit`` on each side of each split candidate.

    ``binned`` is (n_features, n_rows), and all rows of a group share a slot. The result is summed
    over groups, with the shape (left or right, n_slots, n_candidates).
    """
    sizes = np.bincount(groups)
    group_slots = np.empty(len(sizes), dtype=np.intp)
    group_slots[groups] = slots
    sorted_slots = group_slots.repeat(sizes)
    rank = np.arange(len(groups)) - (sizes.cumsum() - sizes).repeat(sizes)
    # With a group's rows in order of bin, its first rows count on the left of any threshold and
    # its last rows on the right.
    is_excess = np.array([rank, sizes.repeat(sizes) - 1 - rank]) >= limit
    group_keys = groups.astype(np.uint32 if len(sizes) < 2**24 else np.uint64) << 8

    def sum_sides(shift: Array) -> Array:
        keys = group_keys | (binned + shift)
        keys.sort(axis=1)
        builder = BlockedHistogramBuilder.from_binned(keys.astype(np.uint8) - shift, layout)
        histograms = builder.build_histograms(is_excess.astype(int), None, sorted_slots, n_slots)
        sums = layout.compute_left_sums(histograms)
        sums[1] = sums[1, :, -1:] - sums[1]
        return sums

    excess = sum_sides(np.zeros((len(binned), 1), dtype=np.uint8))
    if len(layout.candidates) > layout.n_total_bins:
        # The additional candidates send missing values left, so their bin wraps around to 0.
        shift = np.array([[-bins.missing_bin * bins.has_missing] for bins in layout.bins.values()])
        missing_left = slice(layout.n_total_bins, None)
        excess[..., missing_left] = sum_sides(shift.astype(np.uint8))[..., missing_left]
    return excess


def _classify_distinct_rows(distinct: Dataset) -> tuple[Array, Array]:
    """Return two masks of shape (n_distinct,).

    The first marks rows that independent columns would produce at random. The second marks rows
    with a feature or target value that no other distinct row has.
    """
    n_distinct = len(distinct.y)
    log_expected = np.full(n_distinct, np.log(n_distinct))
    has_unique_value = np.zeros(n_distinct, dtype=bool)
    table, rows = distinct.table, distinct.rows
    features = (table.get_column(index, rows) for index in table.get_dense_columns())
    for values in chain(distinct.target_columns, features, [hash_sparse_columns(table, rows)]):
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        log_expected += np.log(counts / n_distinct)[inverse]
        has_unique_value |= counts[inverse] == 1
    return log_expected > np.log(_MIN_EXPECTED_OCCURRENCES) - 1e-9, has_unique_value


def _is_regular_grid(distinct: Dataset) -> bool:
    """Return whether the rows are all combinations of evenly spaced feature values, once each."""
    if len(distinct.table.sparse_columns):
        return False
    features = distinct.table.get_block(np.arange(distinct.table.shape[1]), distinct.rows)
    axes = [np.unique(values) for values in features]
    return (
        math.prod(map(len, axes)) == len(distinct.y) == np.unique(features, axis=1).shape[1]
        and bool(np.isfinite(features).all())
        and all(len(values) == 1 or is_evenly_spaced(values) for values in axes)
    )


def _count_rows_per_category(distinct: Dataset, columns: tuple[Column, ...]) -> list[float]:
    """Return the median row count of a category, for each column that may be an identifier."""
    counts = (
        np.unique_counts(distinct.table.get_column(index, distinct.rows)).counts
        for index, column in enumerate(columns)
        if column.kind == "category"
    )
    return [float(np.median(sizes)) for sizes in counts if len(sizes) > _MAX_DESIGN_CATEGORIES]


def find_counted_rows(data: Dataset, columns: tuple[Column, ...] = ()) -> Array:
    """Return a mask of shape (n_rows,) that is False for every copy of a row but the first.

    Equal rows are not copies in a schedule or a designed experiment, or if their values would occur
    together at random. They always are if a category column of ``columns`` identifies the row.
    """
    # `find_duplicate_groups` makes one decision for a whole table, to keep validation unbiased. A
    # minimum support must hold for each row, however few copies the table has.
    n_rows, digests = len(data.y), data.hash_rows()
    is_counted = np.ones(n_rows, dtype=bool)
    if len(find_run_starts(np.sort(digests))) == n_rows:
        return is_counted
    order = np.lexsort([data.get_weights(), digests])
    starts = find_run_starts(digests[order])
    multiplicity = np.diff(starts, append=n_rows)
    distinct = data.take_rows(order[starts])
    category_sizes = _count_rows_per_category(distinct, columns)
    if not category_sizes and (
        len(starts) <= min(_MAX_DESIGN_POINTS, n_rows / _MIN_DESIGN_REPEATS)
        or (np.median(multiplicity) >= MIN_SCHEDULE_PERIODS and _is_regular_grid(distinct))
    ):
        return is_counted
    is_independent, has_unique_value = _classify_distinct_rows(distinct)
    if 1 in category_sizes:
        is_independent[:] = False
    if np.count_nonzero(multiplicity == 1) > n_rows / 2:
        # Where most rows are unique, pairs occur by accident, and often at different sites.
        is_independent = (is_independent & ~has_unique_value) | (multiplicity == 2)
    is_counted[order] = is_independent.repeat(multiplicity)
    is_counted[order[starts]] = True
    return is_counted
