"""Novelty scores: how much a row differs from the training rows, in the columns the model uses.

Trees are constant beyond their last split, so their disagreement does not detect extrapolation. The
anomaly score is instead the sum of three scores. A density score comes from the row counts of
leaves in random trees or, for few columns, from a normal mixture. A range score is for values
outside the training range, unseen categories, and missing values in features that had none. A
distance score is for gaps. The novelty score is the sum's rank among the training rows' scores.
"""

from dataclasses import dataclass, replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.data.dataset import Dataset
from sgbt.data.offsets import Offset
from sgbt.data.table import Table
from sgbt.losses import Scaling
from sgbt.model.ensemble import Chain, Model, map_row_blocks
from sgbt.preprocessing.categorical_encoding import CategoryEncoding
from sgbt.tree.structure import SplitConditions, Tree, TreeStructure
from sgbt.uncertainty.distance import MAX_CLUSTERS, DistanceModel, fit_distance_model
from sgbt.uncertainty.parametric import needs_family
from sgbt.uncertainty.quantiles import QuantileTable

# Limits on the subsample's rows and on its rows times columns, which bound time and memory.
_MAX_ROWS = 8192
_MAX_VALUES = 2**21
# Overrides _MAX_VALUES on wide tables, so that the tail ranks stay resolved.
_MIN_ROWS = 500
# Trades the variance of the density estimate against prediction time.
_N_TREES = 48
# Few rows make each tree's counts noisy, and its fit cheap.
_N_SMALL_DATA_TREES, _SMALL_DATA_ROWS = 96, 2048
# Leaf indices are uint8, and a tree needs two splits to detect an interaction.
DEPTH_RANGE = (2, 8)
# Added to a leaf's row count, so that an empty leaf has a finite score.
_LEAF_PSEUDOCOUNT = 0.3
# Anomaly scores are in standard deviations of the density score. A value one standard deviation of
# its feature outside the training range adds this much, so that extrapolation dominates.
SCORE_PER_STDDEV = 4.0
# The rank reaches 1 this far above the largest training score, so that outliers stay ordered.
_SATURATION_MARGIN = 3.0
# Keeps the score of an infinite value finite.
_MAX_RANGE_SCORE = 1e6
# Absorbs rounding error, so that a score tied with training scores gets their lowest rank.
_TIE_TOLERANCE = 1e-9
# Lower bounds on a feature's magnitude and relative spread, so that 1 / their product is finite.
_MIN_MAGNITUDE, _MIN_RELATIVE_SPREAD = 1e-280, 1e-15
# The encoding of an unseen category, below the frequency rank of every other category.
_UNSEEN_CATEGORY = -1.0
# The random trees split at ranks, so they see only dependence between columns. Their weight rises
# from 0 to 1 over this range of column counts, and the mixture has the rest.
_TREE_COLUMN_RANGE = (2, 4)
# Distances are scored in cluster radii, of which this is the smallest that counts.
_MIN_RADIUS = 0.1


@dataclass(frozen=True, kw_only=True, slots=True)
class FeatureRanges:
    """The training range of each of a chain's ``features``. All fields have shape (n_features,).

    ``per_unit_below`` and ``per_unit_above`` are the anomaly score per unit of distance outside
    [``low``, ``high``], and ``if_missing`` is the score of a missing value.
    """

    features: Array
    low: Array
    high: Array
    per_unit_below: Array
    per_unit_above: Array
    if_missing: Array

    def compute_anomaly_scores(self, values: Array) -> Array:
        """Return each row's maximum range score, for ``values`` of shape (n_features, n_rows)."""
        with np.errstate(over="ignore", invalid="ignore"):
            below = (self.low[:, None] - values) * self.per_unit_below[:, None]
            above = (values - self.high[:, None]) * self.per_unit_above[:, None]
            scores = np.fmin(np.fmax(np.fmax(below, above), 0), _MAX_RANGE_SCORE)
        return np.where(np.isnan(values), self.if_missing[:, None], scores).max(axis=0)


@dataclass(frozen=True, kw_only=True, slots=True)
class NoveltyModel:
    density_model: Chain
    ranges: FeatureRanges
    ranks: QuantileTable
    distance_model: DistanceModel | None = None  # None in models of format version 1.
    mixture_weight: float = 0.0

    def compute_scores(self, table: Table, n_jobs: int | None) -> Array:
        """Return the novelty score in [0, 1] of each row of ``table``, shape (n_rows,)."""

        def score_rows(rows: slice) -> Array:
            values = self.density_model.compute_feature_values(self.ranges.features, table, rows)
            scores = self.density_model.predict_raw(table, rows)[0]
            scores += self.ranges.compute_anomaly_scores(values)
            if (model := self.distance_model) is not None:
                values = table.get_block(model.columns, rows)
                scores += (
                    SCORE_PER_STDDEV
                    * model.compute_distances(values)
                    / model.radii.min().clip(_MIN_RADIUS, 1)
                )
                if self.mixture_weight:
                    scores += self.mixture_weight * model.compute_negative_log_density(values)
            return scores

        anomaly_scores = map_row_blocks(
            score_rows, (len(table), max(table.shape[1], MAX_CLUSTERS)), n_jobs
        )
        training_scores, first_indices = np.unique(self.ranks.values, return_index=True)
        # Ties get their lowest rank, so that a frequent row is never flagged.
        return np.interp(
            anomaly_scores - _TIE_TOLERANCE,
            [*training_scores, training_scores[-1] + _SATURATION_MARGIN],
            [*self.ranks.levels[first_indices], 1.0],
        )


def _compute_negative_log_frequency(counts: Array, n_rows: int) -> Array:
    """Return the smoothed negative log frequency of events seen ``counts`` times in ``n_rows``."""
    return np.log((n_rows + 1) / (counts + 0.5)).clip(0)


def _fit_frequency_encoding(column: int, codes: Array) -> tuple[CategoryEncoding, Array]:
    """Return an encoding by ascending frequency rank, and ``codes`` encoded leave-one-out."""
    category_codes = np.nan_to_num(codes).astype(np.intp)
    counts = np.bincount(category_codes)
    counts[0] = 0
    table = np.where(
        counts > 0,
        np.argsort(np.argsort(counts, kind="stable")) - np.sum(counts == 0),
        _UNSEEN_CATEGORY,
    )
    encoding = CategoryEncoding(column, table)
    return encoding, np.where(
        counts[category_codes] == 1, _UNSEEN_CATEGORY, encoding.encode_values(codes)
    )


def _fit_ranges(
    features: Array, values: Array, is_categorical: Array
) -> tuple[FeatureRanges, Array]:
    """Return the ranges of ``values`` (n_features, n_rows), and leave-one-out range scores."""
    n_rows, is_finite = values.shape[1], np.isfinite(values)
    sorted_values = np.sort(np.where(is_finite, values, np.nan), axis=1)
    last_index = (is_finite.sum(axis=1) - 1).clip(0)
    low, second_low, median, second_high, high = (
        np.nan_to_num(sorted_values[np.arange(len(values)), index.clip(0, last_index)])
        for index in (
            0 * last_index,
            0 * last_index + 1,
            last_index // 2,
            last_index - 1,
            last_index,
        )
    )
    magnitude = np.maximum(np.abs(low), np.abs(high)).clip(_MIN_MAGNITUDE)
    spread = (np.where(is_finite, values, low[:, None]) / magnitude[:, None]).std(axis=1)
    # On the short side of a skewed feature, the distance to the median is the better scale.
    below, above = (
        SCORE_PER_STDDEV
        / np.where(median_distance > 0, np.minimum(median_distance, spread), spread).clip(
            _MIN_RELATIVE_SPREAD
        )
        / magnitude
        for median_distance in (
            median / magnitude - low / magnitude,
            high / magnitude - median / magnitude,
        )
    )
    n_missing = np.isnan(values).sum(axis=1)
    ranges = FeatureRanges(
        features=features,
        low=np.where(is_categorical, 0, low),
        high=np.where(is_categorical, np.finfo(float).max, high),
        per_unit_below=np.where(
            is_categorical,
            _compute_negative_log_frequency((values == _UNSEEN_CATEGORY).sum(axis=1), n_rows),
            below,
        ),
        per_unit_above=above,
        if_missing=np.where(n_missing == 0, _compute_negative_log_frequency(n_missing, n_rows), 0),
    )
    leave_one_out_ranges = replace(
        ranges,
        low=np.where(is_categorical, 0, second_low),
        high=np.where(is_categorical, ranges.high, second_high),
    )
    return ranges, leave_one_out_ranges.compute_anomaly_scores(values)


def score_leaves(counts: Array) -> tuple[Array, Array]:
    """Return density scores for the ``counts`` (n_trees, n_leaves) of symmetric trees.

    They are higher where rows are sparse. The second array is for a row that is among the counts.
    """
    n_trees, depth = len(counts), counts.shape[1].bit_length() - 1
    # The expected count of each leaf if the features were independent.
    expected_counts = totals = counts.sum(axis=1, keepdims=True)
    for level in range(depth):
        fractions = counts.reshape(n_trees, 2**level, 2, -1).sum(axis=(1, 3)) / totals
        expected_counts = (expected_counts[..., None] * fractions[:, None]).reshape(n_trees, -1)
    # An empty leaf scores higher if its expected count is large.
    expected_term = 0.5 * np.log(expected_counts + 1)
    return (
        expected_term - np.log(counts + _LEAF_PSEUDOCOUNT),
        expected_term - np.log(counts.clip(1) - (1 - _LEAF_PSEUDOCOUNT)),
    )


def create_density_model(
    source: Chain, splits: SplitConditions, leaf_values: Array, factor: float
) -> Chain:
    """Return symmetric trees on the features of ``source``. ``splits`` has a row for each."""
    trees = [
        Tree(
            TreeStructure(splits[index], None), values[:, None], None, np.zeros(len(splits[index]))
        )
        for index, values in enumerate(leaf_values if factor else [])
    ]
    return Chain(
        n_columns=source.n_columns,
        scaling=Scaling(0.0, 1.0, (0.0,), (factor,)),
        baseline_prediction=np.zeros(1),
        encodings=source.encodings,
    ).append_trees(trees)


def _fit_random_trees(
    features: Array, values: Array, generator: np.random.Generator
) -> tuple[SplitConditions, Array, Array]:
    """Fit random symmetric trees to ``values``, of shape (n_features, n_rows).

    Return their splits, their leaf values, and each row's leave-one-out sum of them.
    """
    n_rows = values.shape[1]
    depth = int(np.clip(np.log2(n_rows), *DEPTH_RANGE))
    n_trees = _N_SMALL_DATA_TREES if n_rows < _SMALL_DATA_ROWS else _N_TREES
    split_features = generator.integers(len(features), size=(n_trees, depth))
    thresholds = np.nan_to_num(
        values[split_features, generator.integers(n_rows, size=split_features.shape)]
    )
    # Half of the splits send the sampled value to the right, which can isolate a maximum.
    thresholds = np.where(
        generator.random(split_features.shape) < 0.5,
        thresholds,
        np.nextafter(thresholds.clip(-1e308), -np.inf),
    )
    leaf_indices = np.zeros((n_trees, n_rows), dtype=np.uint8)
    for level_features, level_thresholds in zip(split_features.T, thresholds.T, strict=True):
        leaf_indices += leaf_indices + (values[level_features] > level_thresholds[:, None])
    flat_indices = leaf_indices + 2**depth * np.arange(n_trees)[:, None]
    counts = np.bincount(flat_indices.ravel(), minlength=n_trees * 2**depth).reshape(n_trees, -1)
    leaf_values, leave_one_out_values = score_leaves(counts)
    splits = SplitConditions(features[split_features], thresholds, np.ones(thresholds.shape, bool))
    return splits, leaf_values, leave_one_out_values.take(flat_indices).sum(axis=0)


def predict_latent_outputs(model: Model, table: Table, rows: Array) -> Array:
    """Return predictions (n_outputs, n_rows) without the offset, as the added error sees them."""
    raw, loss = replace(model, offset=Offset()).predict_raw_rows(table, rows), model.loss
    if loss.is_classification:
        return raw
    return raw[: loss.n_targets] if needs_family(model) else np.atleast_2d(loss.predict(raw).T)


def compute_output_stddevs(outputs: Array) -> Array:
    unit = np.abs(outputs).max(axis=1, initial=1e-280)
    return unit * (outputs / unit[:, None]).std(axis=1).clip(1e-15)


def fit_novelty(model: Model, data: Dataset) -> NoveltyModel:
    """Fit a `NoveltyModel` to a subsample of ``data``, in the columns that ``model`` uses."""
    generator = RandomStreams(model.seed).create_generator(StreamId.NOVELTY)
    columns = np.flatnonzero(importances := model.compute_feature_importances())
    columns = columns if len(columns) else np.arange(len(model.columns))
    n_rows = min(len(data.rows), _MAX_ROWS, max(_MIN_ROWS, _MAX_VALUES // len(columns)))
    rows = np.sort(generator.choice(data.rows, n_rows, replace=False))
    values, features = data.table.get_block(columns, rows), columns.copy()
    encodings: list[CategoryEncoding] = []
    for index, column in enumerate(columns.tolist()):
        if model.columns[column].kind == "category":
            encoding, values[index] = _fit_frequency_encoding(column, values[index])
            features[index] = len(model.columns) + len(encodings)
            encodings.append(encoding)

    ranges, range_scores = _fit_ranges(features, values, features != columns)
    splits, leaf_values, density_scores = _fit_random_trees(features, values, generator)
    is_numeric = features == columns

    def predict_outputs(part: slice) -> Array:
        # Only the outputs' spread matters, which one chain shows.
        chains = (model.chains[model.chain_weights.argmax()],)
        outputs = predict_latent_outputs(replace(model, chains=chains), data.table, rows[part])
        if model.loss.n_targets == 1:
            return outputs
        return outputs / compute_output_stddevs(outputs)[:, None]

    distance_model = fit_distance_model(
        columns[is_numeric],
        values[is_numeric],
        (importances if importances.any() else importances + 1 / len(columns))[columns[is_numeric]],
        np.stack([ranges.low, ranges.high])[:, is_numeric],
        predict_outputs,
        generator,
    )
    tree_weight = (
        float(np.interp(len(columns), _TREE_COLUMN_RANGE, [0, 1])) if is_numeric.all() else 1.0
    )
    mixture_weight = 1 - tree_weight
    if mixture_weight:
        range_scores += mixture_weight * distance_model.compute_negative_log_density(values)
    factor = tree_weight / max(float(density_scores.std()), 1.0)
    source = replace(model.chains[0], encodings=tuple(encodings))
    ranks = QuantileTable.from_scores(density_scores * factor + range_scores, np.ones(n_rows))
    return NoveltyModel(
        density_model=create_density_model(source, splits, leaf_values, factor),
        ranges=ranges,
        ranks=ranks,
        distance_model=distance_model,
        mixture_weight=mixture_weight,
    )
