"""Bound the L2 norm of each privacy unit's response.

A response is linear in the rows' values, so scaling a unit's rows scales its response. A norm needs
a vector only for each *group*: the rows of one unit in one slot, such as a node or a bin.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from sgbt._utils.arrays import Array, find_run_starts, split_into_chunks
from sgbt.federated.fixed_point import MAX_SUM
from sgbt.federated.messages import TrainingConfig
from sgbt.tree.histogram import BlockedHistogramBuilder

# These limit the size of the temporary dense and sparse histograms.
_BINS_PER_BATCH, _ENTRIES_PER_BATCH = 2**16, 2**20
# A relative margin for the floating-point error of a norm.
_NORM_TOLERANCE = 1e-9


def _sum_squares(vectors: Array) -> Array:
    return np.square(vectors, dtype=float, order="C").sum(axis=-1)


def _iterate_batches(starts: Array, n_rows: int, max_groups: int) -> Iterator[tuple[slice, slice]]:
    """Yield slices of at most ``max_groups`` groups, each with the slice of its rows."""
    boundaries = np.append(starts, n_rows)
    for groups in split_into_chunks(len(starts), max_groups):
        yield groups, slice(boundaries[groups.start], boundaries[groups.stop])


def _sum_histogram_squares(values: Array, starts: Array, bins: Array, n_bins: int) -> Array:
    """Return the squared norm of each group's histogram, in time independent of ``n_bins``."""
    n_features, n_rows = bins.shape
    if len(starts) == n_rows:
        return n_features * _sum_squares(values.T)
    squares = np.zeros(len(starts))
    max_groups = _ENTRIES_PER_BATCH * len(starts) // bins.size
    for groups, rows in _iterate_batches(starts, n_rows, max_groups):
        indices = bins[:, rows].T.ravel()
        n_groups, batch_size = groups.stop - groups.start, rows.stop - rows.start
        pointers = np.arange(0, len(indices) + 1, n_features)
        one_hot = csr_array((np.ones(len(indices), int), indices, pointers), (batch_size, n_bins))
        membership = np.arange(batch_size), np.append(starts[groups], rows.stop) - rows.start
        for channel in values:
            sums = csr_array((channel[rows], *membership), (n_groups, batch_size)) @ one_hot
            entry_groups = np.arange(n_groups).repeat(np.diff(sums.indptr))
            squares[groups] += np.bincount(entry_groups, sums.data.astype(float) ** 2, n_groups)
    return squares


def _sum_report_squares(
    values: Array, starts: Array, binned: Array, config: TrainingConfig
) -> Array:
    """Return the squared norm of each group's report."""
    squares, n_rows = np.empty(len(starts)), values.shape[1]
    builder = BlockedHistogramBuilder.from_binned(binned, config.layout)
    row_groups = np.arange(len(starts)).repeat(np.diff(starts, append=n_rows))
    max_groups = _BINS_PER_BATCH // config.layout.n_total_bins
    for groups, rows in _iterate_batches(starts, n_rows, max_groups):
        n_groups, slots = groups.stop - groups.start, row_groups[rows] - groups.start
        histograms = builder.build_histograms(values[:, rows], np.r_[rows], slots, n_groups)
        squares[groups] = sum(_sum_squares(config.report_layout.encode_histograms(histograms)))
    return squares


def clip_rows(
    values: Array,
    units: Array,
    slots: Array,
    bound: float,
    config: TrainingConfig,
    binned: Array | None,
) -> Array:
    """Scale the int64 ``values`` (n_channels, n_rows) so that no unit's norm exceeds ``bound``.

    ``units`` is sorted. The response holds the sums in each slot, or each slot's report if
    ``binned`` (n_features, n_rows) is not None.
    """
    if not len(units):
        return values
    unit_starts, order = find_run_starts(units), np.arange(len(units))
    if len(unit_starts) < len(units):
        order = np.argsort(units * (int(slots.max()) + 1) + slots, kind="stable")
    starts, grouped = find_run_starts(units, slots[order]), values.take(order, axis=1)
    if binned is None:
        sums = grouped if len(starts) == len(units) else np.add.reduceat(grouped, starts, axis=1)
        squares, entries_per_row = _sum_squares(sums.T), 1
    elif config.report_layout.report is None:
        bins = binned.take(order, axis=1) + config.layout.starts[:, None].astype(np.int32)
        squares = _sum_histogram_squares(grouped, starts, bins, config.layout.n_total_bins)
        entries_per_row = len(binned)
    else:
        squares = _sum_report_squares(grouped, starts, binned.take(order, axis=1), config)
        # One row adds at most twice its value to an entry.
        entries_per_row = 4 * config.report_layout.size

    unit_sizes = np.diff(unit_starts, append=len(units))
    norms = np.sqrt(np.bincount(units[starts] - units[0], squares)[units[unit_starts] - units[0]])
    limit = bound * (1 - _NORM_TOLERANCE)
    # Rounding changes each scaled value by at most 1/2, which must fit within the bound too.
    rounding = unit_sizes * np.sqrt(entries_per_row * len(values)) * 0.5
    factors = np.where(norms > limit, (limit - rounding).clip(0) / np.maximum(norms, 1), 1.0)
    # A sum that may have overflowed would hide its true norm.
    factors[np.add.reduceat(np.abs(values).max(axis=0), unit_starts, dtype=float) > MAX_SUM] = 0
    return np.rint(values * factors.repeat(unit_sizes)).astype(np.int64)
