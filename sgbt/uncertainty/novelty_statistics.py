"""Fit a `NoveltyModel` from sums: the counts in random trees' leaves, and the scores' ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from sgbt._utils.arrays import Array
from sgbt.model.ensemble import Chain, Model
from sgbt.preprocessing.binning import FeatureBins
from sgbt.preprocessing.categorical_encoding import CategoryEncoding
from sgbt.tree.structure import SplitConditions
from sgbt.uncertainty import novelty
from sgbt.uncertainty.novelty import FeatureRanges, NoveltyModel
from sgbt.uncertainty.quantiles import QuantileTable
from sgbt.uncertainty.statistics import Entries, Estimation, HeldOutRows, Statistic, find_cells

# With noise, each tree and each cell takes part of the budget.
_N_TREES, N_NOISY_TREES = 48, 8
# A leaf of average size has at least this many times the least count that can be told from 0.
_LEAF_SIZE_RATIO = 2.0
# In approximate standard deviations of the density score.
_SCORE_EDGES, _NOISY_SCORE_EDGES = np.sinh(np.arange(-3, 5, 0.02)), np.sinh(np.arange(-2, 4.1, 0.4))
# The trees' scores are correlated, which multiplies the standard deviation of their sum by this.
_CORRELATION_FACTOR = 1.5


@dataclass(frozen=True, kw_only=True, eq=False)
class LeafCounts(Statistic):
    """The rows in each leaf of symmetric trees, whose ``splits`` have shape (n_trees, depth)."""

    splits: SplitConditions

    @property
    def size(self) -> int:
        return len(self.splits) << self.splits.feature.shape[1]

    @property
    def max_row_norm(self) -> float:
        return len(self.splits) ** 0.5

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        features, indices = np.unique(self.splits.feature, return_inverse=True)
        values, cells = (
            rows.source.compute_feature_values(features),
            np.arange(len(self.splits))[:, None],
        )
        for level_indices, thresholds in zip(indices.T, self.splits.threshold.T, strict=True):
            cells = 2 * cells + (values[level_indices] > thresholds[:, None])
        return Entries(cells)


@dataclass(frozen=True, kw_only=True, eq=False)
class AnomalyHistogram(Statistic):
    """Counts by the sum of the ``leaf_values`` and the range score."""

    trees: LeafCounts
    leaf_values: Array
    ranges: FeatureRanges
    edges: Array

    @property
    def size(self) -> int:
        return len(self.edges) + 1

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        scores = self.leaf_values.take(self.trees.compute_entries(rows).cells).sum(axis=0)
        scores += self.ranges.compute_anomaly_scores(
            rows.source.compute_feature_values(self.ranges.features)
        )
        return Entries(find_cells(self.edges, scores)[None])


def add_presence_encodings(chain: Chain, model: Model) -> Chain:
    """Append a feature for each categorical column: -1 if its value is unknown, or else 0."""
    encodings = [
        CategoryEncoding(index, np.append(-1.0, np.zeros(len(column.levels))))
        for index, column in enumerate(model.columns)
        if column.kind == "category"
    ]
    return replace(chain, encodings=(*chain.encodings, *encodings))


def _create_ranges(
    chain: Chain, bins: Mapping[int, FeatureBins], n_rows: float, presence_features: Array
) -> FeatureRanges:
    """Take a numeric feature's outermost edges, each extended by its bin's width, as its range."""
    rare_score, rows = float(np.log(2 * n_rows + 2)), []
    for feature, item in bins.items():
        if feature < chain.n_columns and len(edges := item.edges):
            # One edge, as of a flag, gives no scale, and so no range.
            gaps, per_unit = np.zeros(2), 0.0
            if len(edges) > 1:
                gaps = np.diff(edges)[[0, -1]]
                per_unit = novelty.SCORE_PER_STDDEV / max(np.ptp(edges / 4), 1e-280)
            limits = edges[0] - gaps[0], edges[-1] + gaps[1]
            rows.append((feature, *limits, per_unit, per_unit, rare_score * (not item.has_missing)))
    rows += [(feature, 0, 0, rare_score, 0, 0) for feature in presence_features]
    features, *fields = np.nan_to_num(np.array(rows or [(0,) * 6], dtype=float)).T
    names = "low", "high", "per_unit_below", "per_unit_above", "if_missing"
    return FeatureRanges(features=features.astype(np.intp), **dict(zip(names, fields, strict=True)))


def estimate_novelty(
    model: Model,
    bins: Mapping[int, FeatureBins],
    n_rows: float,
    min_count: float,
    is_noisy: bool,
    rng: np.random.Generator,
) -> Estimation[NoveltyModel]:
    """Fit to the features of ``bins`` that the model uses. Counts below ``min_count`` become 0.

    The rows must supply the features of `add_presence_encodings`.
    """
    [source], importances = model.chains, model.compute_feature_importances()
    chain = add_presence_encodings(source, model)
    is_used = (importances > 0)[chain.feature_columns] | (not importances.any())
    bins = {feature: item for feature, item in bins.items() if is_used[feature]} or bins
    presence = np.arange(len(source.feature_columns), len(is_used))
    with np.errstate(over="ignore"):
        ranges = _create_ranges(chain, bins, n_rows, presence[is_used[presence]])

    depth = np.log2(max(n_rows / (_LEAF_SIZE_RATIO * min_count), 1))
    shape = N_NOISY_TREES if is_noisy else _N_TREES, int(np.clip(depth, *novelty.DEPTH_RANGE))
    features = rng.choice(np.array(list(bins)), shape)
    # A feature that is only present or missing has no edge.
    all_edges = (bins[feature].edges for feature in features.ravel().tolist())
    thresholds = [rng.choice(edges) if len(edges) else 0.0 for edges in all_edges]
    splits = SplitConditions(features, np.reshape(thresholds, shape), np.ones(shape, dtype=bool))
    total = yield (trees := LeafCounts(splits=splits))
    counts = np.where(total.sums >= min_count, total.sums, min_count / 4).reshape(shape[0], -1)
    values, in_sample_values = novelty.score_leaves(counts)
    if is_noisy or min_count > 1:
        # One row hardly changes a count that is large enough to be kept.
        in_sample_values = values
    means = np.average(in_sample_values, axis=1, weights=counts, keepdims=True)
    variance = np.average((in_sample_values - means) ** 2, axis=1, weights=counts).sum()
    factor = 1 / max(_CORRELATION_FACTOR * float(np.sqrt(variance)), 1.0)

    edges = _NOISY_SCORE_EDGES if is_noisy else _SCORE_EDGES
    leaf_values = factor * (in_sample_values - means).ravel()
    total = yield AnomalyHistogram(trees=trees, leaf_values=leaf_values, ranges=ranges, edges=edges)
    # Noise is removed from the empty cells, and the rest is pulled toward a normal distribution.
    counts = (total.sums - total.noise_stddev).clip(0)
    counts += (0.5 + 4 * total.noise_stddev) * np.diff(ndtr(edges), prepend=0, append=1)
    # A cell's rows may be tied, and ties get their lowest rank, so a rank rises after its cell.
    levels = (counts.cumsum()[:-1] / (counts.sum() + 1)).clip(1e-9)
    ranks = QuantileTable(levels[:-1], edges[:-1] if is_noisy else edges[1:], float(n_rows))
    density_model = novelty.create_density_model(chain, splits, values - means, factor)
    return NoveltyModel(density_model=density_model, ranges=ranges, ranks=ranks)
