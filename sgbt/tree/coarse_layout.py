"""Coarser bins for the split search, whose thresholds alternate between trees.

Most of a tree's cost is proportional to its number of bins. A tree therefore searches every second,
fourth or eighth threshold of a feature that has many, and consecutive trees take them in turn.
Each bin has a *code*, and its coarse bin in the grid ``offset`` is ``(code + offset) >> shift``.
"""

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.preprocessing.binning import MAX_BINS, FeatureBins
from sgbt.tree.layout import HistogramLayout

_MAX_SHIFT = 3
# One value of a discrete column, such as an hour, may differ from both of its neighbours. A tree
# isolates it only with two adjacent thresholds, so such a column keeps this many times the bins.
_DISCRETE_FACTOR = 8


class CoarseLayout:
    """Merges the adjacent bins of ``fine`` in each feature that has more than ``max_bins``.

    ``layout`` gives the positions of the coarse bins, and has no thresholds.
    ``candidate_indices`` (n_grids, n_candidates) holds the equivalent candidates of ``fine``.
    """

    def __init__(self, fine: HistogramLayout, max_bins: int = MAX_BINS) -> None:
        has_missing = np.array([bins.has_missing for bins in fine.bins.values()])
        n_values = fine.widths - has_missing
        limits = [max_bins * _DISCRETE_FACTOR**bins.is_discrete for bins in fine.bins.values()]
        shifts = np.ceil(np.log2(n_values / limits)).clip(0, _MAX_SHIFT).astype(np.intp)
        self.shift = int(shifts.max())
        offsets, steps = np.arange(1 << self.shift)[:, None], 1 << (self.shift - shifts)
        n_coarse = (((n_values - 1) * steps + offsets.max()) >> self.shift) + 1
        self.layout = layout = HistogramLayout(
            {
                feature: FeatureBins(np.zeros(count - 1), count * is_set)
                for feature, count, is_set in zip(
                    fine.bins, n_coarse.tolist(), has_missing.tolist(), strict=True
                )
            }
        )
        self._steps, self._max_codes = steps.astype(np.uint16), n_coarse << self.shift
        self._missing_bins = np.where(has_missing, n_values, -1)

        rows, coarse_bins = layout.feature_rows, layout.local_bins
        last_codes = ((coarse_bins + 1) << self.shift) - 1 - offsets
        bins = np.minimum(last_codes // steps[rows], n_values[rows] - 1)
        bins = fine.starts[rows] + np.where(coarse_bins == n_coarse[rows], n_values[rows], bins)
        # Without a missing-left candidate, a bin is its feature's last, and every row goes left.
        missing_left = np.full(fine.n_total_bins, len(fine.candidates) - 1)
        indices = np.flatnonzero(fine.is_missing_left)
        missing_left[fine.candidate_bins[indices]] = indices
        self.candidate_indices = np.where(layout.is_missing_left, missing_left[bins], bins)

    def encode_bins(self, binned: Array, features: slice) -> Array:
        """Return the codes of ``binned``, which holds the fine bins of the rows ``features``."""
        if not self.shift:
            return binned
        codes: Array = binned * self._steps[features, None]
        missing_bins, max_codes = self._missing_bins[features], self._max_codes[features]
        for row in np.flatnonzero(missing_bins >= 0):
            codes[row, binned[row] == missing_bins[row]] = max_codes[row]
        return codes
