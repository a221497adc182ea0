"""Bins, threshold rules and category encodings, from declarations and aggregated statistics."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from sgbt._utils.arrays import Array
from sgbt.data.input_data import get_column_index
from sgbt.data.table import Column
from sgbt.federated.messages import DatasetSchema
from sgbt.federated.options import Feature
from sgbt.federated.server.distributions import Distribution, select_edges
from sgbt.model.ensemble import Model
from sgbt.preprocessing import categorical_encoding as categories
from sgbt.preprocessing.binning import FeatureBins, find_bins
from sgbt.tree.grower import TreeGrower
from sgbt.tree.layout import HistogramLayout

# Random thresholds avoid this fraction at each end of a range, where a child would be nearly empty.
_RANDOM_MARGIN = 0.02
# A feature with fewer bins is considered discrete.
_MIN_CONTINUOUS_BINS = 16
# The variance between categories counts as signal only beyond this many standard errors.
_SIGNAL_STANDARD_ERRORS = 3


@dataclass(frozen=True, slots=True)
class ThresholdRule:
    """Generates the ``n_questions`` thresholds of ``feature`` within [low, high]."""

    feature: Feature
    low: float
    high: float

    def compute_root_bins(self, has_missing: bool) -> FeatureBins:
        """Return bins with one edge for each threshold that a node can have."""
        [edges] = self.compute_thresholds(np.array([-np.inf]), np.array([np.inf]), None)
        edges = edges[edges < np.inf]
        return FeatureBins(edges, len(edges) + 1 if has_missing else len(edges) // 2)

    def compute_thresholds(self, lower: Array, upper: Array, rng: Generator | None) -> Array:
        """Return sorted thresholds (n_nodes, n_questions) in (lower, upper], padded with inf."""
        kind, n_thresholds = self.feature.kind, self.feature.n_questions or 1
        # A node that has only missing values has an infinite lower limit.
        lower = np.minimum(lower, self.high)[:, None]
        low, high = np.maximum(lower, self.low), np.minimum(upper, self.high)[:, None]
        if kind is bool:
            return np.where((low == self.low) & (high == self.high), (low + high) / 2, np.inf)
        counts = np.where(low < high, n_thresholds, 0)
        if kind is int:
            low, high = np.maximum(np.floor(lower) + 1, np.ceil(self.low)), np.floor(high)
            counts = np.minimum(high - low, n_thresholds).clip(0).astype(int)
        ranks = np.arange(1, n_thresholds + 1)
        if rng is None or self.feature.question_method != "random":
            thresholds = low + ranks * (high - low) / (counts + 1)
        elif kind is float:
            fractions = rng.uniform(_RANDOM_MARGIN, 1 - _RANDOM_MARGIN, (len(low), n_thresholds))
            thresholds = low + np.sort(fractions) * (high - low)
        else:
            thresholds = (low + 0.5).repeat(n_thresholds, axis=1)
            n_cuts = (high - low)[:, 0].clip(0, 2**53).astype(int)
            for node, count in enumerate(counts[:, 0]):
                thresholds[node, :count] += np.sort(rng.choice(n_cuts[node], count, replace=False))
        return np.where(ranks <= counts, thresholds, np.inf)


def _compute_node_limits(grower: TreeGrower, layout: HistogramLayout) -> tuple[Array, Array]:
    """Return the lower and upper limits (n_open, n_features) that the ancestors' splits imply."""
    features = np.array(list(layout.bins))
    lower, upper = np.full((1, len(features)), -np.inf), np.full((1, len(features)), np.inf)
    for level in grower.levels:
        if level.slots is None or level.thresholds is None:
            # The nodes of a symmetric level have the same candidates, and so the whole range.
            break
        parents = level.slots.repeat(2)
        lower, upper, thresholds = lower[parents], upper[parents], level.thresholds[:, None]
        is_split = layout.candidates.feature[level.candidate_indices, None] == features
        np.copyto(upper[::2], thresholds, where=is_split & (thresholds < upper[::2]))
        np.copyto(lower[1::2], thresholds, where=is_split)
    return lower, upper


def compute_node_thresholds(
    grower: TreeGrower, layout: HistogramLayout, rules: Mapping[int, ThresholdRule], rng: Generator
) -> Array:
    """Return the upper edge of every bin in every open node, shape (n_open, n_total_bins)."""
    lower, upper = _compute_node_limits(grower, layout)
    thresholds = np.tile(
        layout.candidates.threshold[: layout.n_total_bins], (len(grower.open_nodes), 1)
    )
    for index, (feature, bins) in enumerate(layout.bins.items()):
        if feature in rules:
            edges = rules[feature].compute_thresholds(lower[:, index], upper[:, index], rng)
            start, n_edges = layout.starts[index], len(bins.edges)
            thresholds[:, start : start + n_edges] = edges[:, :n_edges]
    return thresholds


def index_features(
    features: Sequence[Feature] | None, schema: DatasetSchema, excluded: Container[int] = ()
) -> dict[int, Feature]:
    """Return the features to read, by ascending column index, but for ``excluded`` columns."""
    if features is None:
        return {
            index: Feature(index) for index in range(len(schema.columns)) if index not in excluded
        }
    by_index: dict[int, Feature] = {}
    for feature in features:
        index = get_column_index(feature.column, schema.names, len(schema.columns), "A Feature")
        if index in by_index:
            raise ValueError(f"features lists the column {feature.column!r} twice.")
        by_index[index] = feature
    return {
        index: item
        for index, item in sorted(by_index.items())
        if item.n_questions != 0 and index not in excluded
    }


def merge_columns(columns: list[Column], initial_model: Model | None) -> tuple[Column, ...]:
    """Return ``columns``, with the category codes of ``initial_model`` preserved."""
    if initial_model is None:
        return tuple(columns)
    merged = []
    for index, (old, new) in enumerate(zip(initial_model.columns, columns, strict=True)):
        if "empty" not in (old.kind, new.kind) and old.kind != new.kind:
            raise ValueError(f"Column {index} was of type {old.kind} and is now {new.kind}.")
        merged.append(new if old.kind == "empty" else old.extend_levels(new))
    return tuple(merged)


def _select_ranked_categories(sums: Array, counts: Array) -> Array:
    """Return a mask of the categories whose mean target has more signal than noise.

    The variances of the summed values add up to 1.
    """
    is_present, n_present = counts > 0, int(np.count_nonzero(counts > 0))
    if not categories.is_high_cardinality(n_present, counts.sum()):
        return categories.find_common_categories(counts)
    # Without signal this has the mean 1, and the standard error of a chi-squared mean.
    ratio = float(np.mean((sums[:, is_present] ** 2).sum(axis=0) / counts[is_present]))
    signal = ratio - 1 - _SIGNAL_STANDARD_ERRORS * (2 / n_present) ** 0.5
    is_frequent = counts >= categories.MIN_FREQUENT_CATEGORY_ROWS
    return (counts * signal >= counts[is_present].mean()) | is_frequent


def is_discrete_table(numeric_bins: dict[int, FeatureBins]) -> bool:
    return all(bins.n_bins < _MIN_CONTINUOUS_BINS for bins in numeric_bins.values())


def choose_category_dropout(levels: Mapping[int, Sequence[str]], n_rows: int) -> dict[int, float]:
    """Return the fraction of the rows from which to hide each column of many categories."""
    return {
        index: categories.compute_dropout_fraction(len(names), n_rows)
        for index, names in levels.items()
        if len(names) >= categories.MIN_DROPOUT_CATEGORIES
    }


def encode_categories(
    column: int, totals: Array, max_bins: int, has_dropout: bool
) -> list[tuple[categories.CategoryEncoding, FeatureBins]]:
    """Return the features derived from the totals of a `CategoryStatisticsRequest`, by code."""
    # Central training gives each row an out-of-fold target mean, which needs the rows. The server
    # has one total for each category, so it ranks only those with more signal than noise.
    counts, means = totals[0].copy(), totals[1:].sum(axis=1) / max(totals[0].sum(), 1e-30)
    stddev = max(means[-1] - (means[:-1] ** 2).sum(), 1e-30) ** 0.5
    sums = (means[:-1, None] * counts - totals[1:-1]) / stddev
    # Code 0 combines the missing values and the categories that are too rare to be named.
    has_missing, weights = bool(counts[0]), np.append(counts, counts[0])
    weights[0] += has_dropout
    counts[0] = 0
    is_ranked = _select_ranked_categories(sums, counts)
    ranks = categories.rank_categories(column, sums, counts, is_ranked)
    if has_missing:
        ranks = categories.separate_unranked_from_missing(ranks, counts, has_unranked_rows=True)
    codes, weights = np.append(np.arange(len(counts)), np.nan)[weights > 0], weights[weights > 0]
    return [(rank, find_bins(rank.encode_values(codes), weights, max_bins)) for rank in ranks]


def bin_numeric_feature(
    feature: Feature, distribution: Distribution, max_bins: int, min_support: int
) -> tuple[FeatureBins, ThresholdRule | None]:
    """Return the bins, and a rule if each node has its own thresholds."""
    bounds = feature.numeric_bounds
    limits = bounds or distribution.find_inner_range(min_support)
    if feature.n_questions is not None and limits is not None:
        rule = ThresholdRule(feature, *limits)
        return rule.compute_root_bins(distribution.has_missing), rule
    bins = distribution.compute_bins(max_bins, min_support)
    if bounds is not None:
        # Values beyond a bound count as that bound, so no edge may separate them.
        bins = select_edges(bins, (bins.edges >= bounds[0]) & (bins.edges < bounds[1]))
    return bins, None


def drop_constant_features(bins: dict[int, FeatureBins]) -> dict[int, FeatureBins]:
    """Return the features with several bins, or a constant one, because a layout needs one."""
    varying = {feature: item for feature, item in sorted(bins.items()) if item.n_bins > 1}
    return varying or {0: FeatureBins(np.empty(0), 0)}
