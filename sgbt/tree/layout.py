"""The concatenated bins of all features, and their split candidates.

A histogram has one entry for each bin of each feature. Candidate ``c`` sends its feature's bins up
to and including ``c`` left. Features with missing values have additional *missing-left* candidates,
stored after all others, which also send the missing bin left.
"""

from collections.abc import Mapping

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.preprocessing.binning import FeatureBins
from sgbt.tree.structure import SplitConditions

# Above this depth, a per-row split lookup is faster than evaluating every split on all rows.
_MAX_MASKED_DEPTH = 5

# The paths that a level splits, and the candidate index for each. Rows of other nodes go left. If
# the paths are None, each tree has one candidate for all of its nodes.
type LevelRoute = tuple[Array | None, Array]


class HistogramLayout:
    """``bins`` maps feature indices to bins, in the order of the binned matrix's rows."""

    def __init__(self, bins: Mapping[int, FeatureBins]) -> None:
        self.bins = bins
        self.widths = np.array([feature.n_bins for feature in bins.values()])
        self.starts = np.cumsum(self.widths) - self.widths
        self.n_total_bins = int(self.widths.sum())

        feature_index = np.repeat(np.arange(len(bins)), self.widths)
        local_bin = np.arange(self.n_total_bins) - self.starts[feature_index]
        threshold = np.concatenate(
            [np.append(item.edges, [np.inf] * (1 + item.has_missing)) for item in bins.values()]
        )
        missing_bin = np.array([feature.missing_bin for feature in bins.values()])[feature_index]
        has_missing = np.array([feature.has_missing for feature in bins.values()])[feature_index]

        has_missing_left = has_missing & (local_bin < missing_bin - 1)
        if has_missing_left.any():
            # The grower needs a last candidate that sends every row left.
            last_index = np.flatnonzero(has_missing)[-1] - 1
            has_missing_left[last_index] = True
        self._missing_left_bins = np.flatnonzero(has_missing_left)
        last_value_bins = (self.starts[feature_index] + missing_bin - 1)[self._missing_left_bins]
        self._last_value_bins, self._missing_left_counts = np.unique(
            last_value_bins, return_counts=True
        )
        global_bin = np.append(np.arange(self.n_total_bins), self._missing_left_bins)
        self.candidate_bins = global_bin
        is_missing_left = np.arange(len(global_bin)) >= self.n_total_bins
        self.candidates = SplitConditions(
            np.array(list(bins))[feature_index[global_bin]],
            threshold[global_bin],
            is_missing_left | (missing_bin <= local_bin)[global_bin],
        )
        # For each candidate, its feature's row in a binned matrix, and its bin in that feature.
        self.feature_rows, self.local_bins = feature_index[global_bin], local_bin[global_bin]
        self.is_missing_left = is_missing_left
        # In uint8, adding the shift wraps the missing bin, which is the last, around to 0.
        self._shifts = np.where(is_missing_left, 256 - missing_bin[global_bin], 0).astype(np.uint8)
        self._split_bins = local_bin[global_bin].astype(np.uint8) + self._shifts

    def accumulate_bins(self, histograms: Array) -> Array:
        """Return per-feature cumulative sums along the last axis. Overwrites ``histograms``.

        All features must have the same total, which is subtracted to reset the cumulative sum.
        """
        # One long cumulative sum is several times faster than one for each feature or node.
        by_node = histograms.reshape(-1, self.n_total_bins)
        totals = np.add.reduce(by_node[:, : self.widths[0]], axis=1, keepdims=True)
        by_node[:, self.starts[1:]] -= totals
        by_node[1:, :1] -= totals[:-1]
        values = by_node.ravel()
        return np.add.accumulate(values, out=values).reshape(histograms.shape)

    def compute_left_sums(self, histograms: Array) -> Array:
        """Return the left-child sums, shape (..., n_candidates). Overwrites ``histograms``."""
        cumulative = self.accumulate_bins(histograms)
        if not len(self._missing_left_bins):
            return cumulative
        missing_left_sums = cumulative.take(self._missing_left_bins, axis=-1)
        missing_sums = cumulative[..., -1:] - cumulative.take(self._last_value_bins, axis=-1)
        missing_left_sums += missing_sums.repeat(self._missing_left_counts, axis=-1)
        return np.concatenate([cumulative, missing_left_sums], axis=-1)

    def route_rows(
        self, binned: Array, path: Array, route: LevelRoute, depth: int, n_trees: int = 1
    ) -> None:
        """Append each row's branch direction at ``depth`` to ``path`` (n_rows,), in place.

        ``binned`` has the shape (n_features, n_rows). Each of ``n_trees`` trees has an equal,
        consecutive part of the rows, whose paths begin with the tree's index.
        """
        nodes, candidates = route
        if nodes is not None:
            # Unsplit nodes use the last bin's candidate, which sends every row left.
            candidates = np.full(n_trees << depth, self.n_total_bins - 1)
            candidates[nodes] = route[1]
        if len(candidates) == 1:
            candidate = candidates.item()
            values, shift = binned[self.feature_rows.item(candidate)], self._shifts.item(candidate)
            is_right = (values + shift if shift else values) > self._split_bins.item(candidate)
        elif nodes is None or depth + (n_trees > 1) <= _MAX_MASKED_DEPTH:
            candidates = candidates.reshape(n_trees, -1)
            by_tree = binned.reshape(len(binned), n_trees, -1)
            values = by_tree[self.feature_rows.take(candidates), np.arange(n_trees)[:, None]]
            if len(self._missing_left_bins):
                values += self._shifts.take(candidates)[..., None]
            is_right = values > self._split_bins.take(candidates)[..., None]
            if candidates.size > n_trees:
                paths = np.arange(candidates.size, dtype=path.dtype).reshape(n_trees, -1, 1)
                is_right &= path.reshape(n_trees, 1, -1) == paths
                is_right = np.bitwise_or.reduce(is_right.view(np.uint8), axis=1)
        else:
            index = path.astype(np.intp)
            values = binned[self.feature_rows[candidates].take(index), np.arange(len(path))]
            if len(self._missing_left_bins):
                values += self._shifts[candidates].take(index)
            is_right = values > self._split_bins[candidates].take(index)
        path += path
        path += is_right.view(np.uint8).ravel()
