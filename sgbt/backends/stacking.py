"""Stack the rows of several chains, so that one NumPy call serves them all.

Each chain keeps its own bins and category encodings. Their shared layout has every feature of any
chain, with as many bins as it has in any chain.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.backends.worker import BinnedDataset
from sgbt.preprocessing.binning import MAX_BINS, FeatureBins
from sgbt.tree.layout import HistogramLayout
from sgbt.tree.structure import SplitConditions


def _match_features(feature_columns: Sequence[Array]) -> tuple[list[list[int]], Array]:
    """Return the shared index of each chain's features, and the column of each shared feature."""
    shared: dict[tuple[int, int], int] = {}
    indices: list[list[int]] = []
    for columns in feature_columns:
        counts = Counter[int]()
        indices.append([])
        for column in columns.tolist():
            indices[-1].append(shared.setdefault((column, counts[column]), len(shared)))
            counts[column] += 1
    return indices, np.array([column for column, _ in shared])


class StackedLayout:
    """The shared ``layout`` of chains, given the layout and the features' columns of each.

    ``candidates`` has each chain's own split for each candidate of ``layout``, chain by chain.
    """

    def __init__(
        self, layouts: Sequence[HistogramLayout], feature_columns: Sequence[Array]
    ) -> None:
        self.n_chains, self.layouts = len(layouts), layouts
        if self.n_chains == 1:
            self.layout, self.candidates = layouts[0], layouts[0].candidates
            self.feature_columns = feature_columns[0]
            return
        indices, self.feature_columns = _match_features(feature_columns)
        shared_bins: dict[int, list[FeatureBins]] = {}
        for layout, shared_indices in zip(layouts, indices, strict=True):
            for feature, bins in layout.bins.items():
                shared_bins.setdefault(shared_indices[feature], []).append(bins)
        self.layout = HistogramLayout(
            {feature: self._merge_bins(parts) for feature, parts in shared_bins.items()}
        )
        row_of = {feature: row for row, feature in enumerate(shared_bins)}
        # For each chain, the row of the shared binned matrix that holds each of its own.
        self._rows = [
            np.array([row_of[shared_indices[feature]] for feature in layout.bins])
            for layout, shared_indices in zip(layouts, indices, strict=True)
        ]
        self.candidates = SplitConditions.concatenate(
            list(map(self._select_candidates, layouts, self._rows, strict=True))
        )

    @staticmethod
    def _merge_bins(parts: list[FeatureBins]) -> FeatureBins:
        has_missing = any(bins.has_missing for bins in parts)
        n_edges = min(max(len(bins.edges) for bins in parts), MAX_BINS - 1 - has_missing)
        return FeatureBins(
            np.zeros(n_edges), (n_edges + 1) * has_missing, any(bins.is_discrete for bins in parts)
        )

    def _select_candidates(self, own: HistogramLayout, rows: Array) -> SplitConditions:
        # A feature that the chain lacks is constant, so its candidates are never chosen.
        own_rows, shared = np.zeros(len(self.layout.bins), dtype=np.intp), self.layout
        own_rows[rows] = np.arange(len(rows))
        own_rows = own_rows[shared.feature_rows]
        has_missing = np.array([bins.has_missing for bins in own.bins.values()])[own_rows]
        bins = np.minimum(shared.local_bins, own.widths[own_rows] - 1 - has_missing)
        candidates = own.candidates[own.starts[own_rows] + bins]
        candidates.missing_left |= has_missing & shared.is_missing_left
        return candidates

    def stack_rows(self, parts: Sequence[BinnedDataset]) -> BinnedDataset:
        """Return each chain's rows in turn, padded to one length with rows of weight 0."""
        if self.n_chains == 1:
            return parts[0]
        sizes = np.array([len(part.y) for part in parts])
        is_real = np.arange(sizes.max()) < sizes[:, None]
        parts = [
            part.take_rows(np.arange(is_real.shape[1]) * mask)
            for part, mask in zip(parts, is_real, strict=True)
        ]
        binned = np.zeros((len(self.layout.bins), *is_real.shape), dtype=np.uint8)
        shared_bins = list(self.layout.bins.values())
        for index, part in enumerate(parts):
            own_bins = self.layouts[index].bins.values()
            for row, bins, values in zip(self._rows[index], own_bins, part.binned, strict=True):
                binned[row, index] = values.clip(0, len(shared_bins[row].edges))
                if bins.has_missing:
                    binned[row, index, values == bins.missing_bin] = shared_bins[row].missing_bin

        def stack_counts(counts: list[Array | None]) -> Array | None:
            if is_real.all() and all(item is None for item in counts):
                return None
            ones = np.ones(is_real.shape[1], dtype=np.int64)
            return (np.array([ones if item is None else item for item in counts]) * is_real).ravel()

        weight = stack_counts([part.weight for part in parts])
        return replace(
            parts[0],
            binned=binned.reshape(len(binned), -1),
            y=np.concatenate([part.y for part in parts]),
            weight=None if weight is None else weight.astype(float),
            margin=np.hstack([part.margin for part in parts]),
            offset=None if parts[0].offset is None else np.hstack([p.get_offset() for p in parts]),
            duplicate_counts=stack_counts([part.duplicate_counts for part in parts]),
        )
