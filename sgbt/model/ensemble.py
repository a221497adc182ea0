"""The fitted model: the column schema, the loss, and one or more chains of trees.

A chain's *state* after iteration k is ``shrinkage_factors[k] * previous_state + tree k``. The
model's raw prediction is the mean of its chains' raw predictions, plus any offset.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array, split_evenly, sum_in_place
from sgbt._utils.parallel import ThreadPool, count_threads
from sgbt.data.offsets import Offset
from sgbt.data.table import Column, Rows, Table
from sgbt.losses import Loss, Scaling
from sgbt.losses.multi_target import get_target_loss, split_scaling
from sgbt.model.predictor import EnsemblePredictor, Forest
from sgbt.preprocessing.binning import FeatureBins
from sgbt.preprocessing.categorical_encoding import Encoding
from sgbt.preprocessing.joint_encoding import JointEncoding
from sgbt.tree.packing import concatenate_trees, split_trees
from sgbt.tree.structure import Tree

# These two bound the memory of a block's feature values.
_MAX_ROWS_PER_BLOCK = 2**17
_MAX_VALUES_PER_BLOCK = 2**22
# Amortises the per-block overhead for wide tables.
_MIN_ROWS_PER_BLOCK = 256
# The calibration changes quickly in the first iterations. Later, linear interpolation between
# stages in this ratio has an error of about 1%.
_N_CONSECUTIVE_STAGES = 13
_STAGE_RATIO = 1.25


def compute_averaging_rate(averaging_fraction: float, iteration: int | Array) -> Any:
    """Return the weight of the state at ``iteration`` in the running average.

    The average spans approximately the last ``averaging_fraction`` of the iterations.
    """
    return 1 / (1 + averaging_fraction * iteration)


def update_running_average(
    average: Array, state: Array, averaging_fraction: float, iteration: int
) -> Array:
    """Return ``average`` updated with ``state``, or ``state`` if ``averaging_fraction`` is 0."""
    if not averaging_fraction:
        return state
    return average + compute_averaging_rate(averaging_fraction, iteration) * (state - average)


@dataclass(frozen=True, kw_only=True, eq=False)
class Chain:
    """A sequence of trees over ``n_columns`` input columns and one derived feature per encoding.

    The chain predicts with a running average of its states, or with the last state if
    ``averaging_fraction`` is 0.
    """

    n_columns: int
    scaling: Scaling
    baseline_prediction: Array
    encodings: tuple[Encoding, ...] = ()
    trees: tuple[Tree, ...] = ()
    shrinkage_factors: Array = field(default_factory=lambda: np.empty(0))
    averaging_fraction: float = 0.0
    # The features whose direction for missing values was learned from missing training values.
    features_with_missing_values: tuple[int, ...] = ()
    weight: float = 1.0  # In the model's mean of its chains.

    def __getstate__(self) -> dict[str, Any]:
        state = {chain_field.name: getattr(self, chain_field.name) for chain_field in fields(self)}
        return state | {"trees": concatenate_trees(self.trees)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trees=split_trees(state["trees"]))

    @cached_property
    def feature_columns(self) -> Array:
        """The input column of each feature or, for a feature of several, its own index."""
        encoded_columns = [
            feature if isinstance(encoding, JointEncoding) else encoding.column
            for feature, encoding in enumerate(self.encodings, start=self.n_columns)
        ]
        return np.array([*range(self.n_columns), *encoded_columns])

    @cached_property
    def joint_encodings(self) -> dict[int, JointEncoding]:
        """The encodings of several columns, by feature index."""
        features = enumerate(self.encodings, start=self.n_columns)
        return {feature: item for feature, item in features if isinstance(item, JointEncoding)}

    def attribute_to_columns(self, values: Array) -> Array:
        """Return ``values``, indexed like `feature_columns`' entries, as each column's total."""
        totals = values[: self.n_columns]
        for feature, encoding in self.joint_encodings.items():
            totals[list(encoding.columns)] += np.multiply.outer(
                encoding.get_shares(), values[feature]
            )
        return totals

    def compute_column_gains(self) -> Array:
        features = np.concatenate([tree.structure.splits.feature for tree in self.trees])
        gains, sources = np.concatenate([tree.gain for tree in self.trees]), self.feature_columns
        return self.attribute_to_columns(
            np.bincount(sources[features], gains, len(sources)).astype(float)
        )

    @cached_property
    def forest(self) -> Forest:
        return Forest([tree.structure for tree in self.trees])

    @property
    def used_columns(self) -> Array:
        """The indices of the input columns that occur in splits."""
        sources = self.feature_columns
        counts = np.bincount(sources[self.forest.used_features], minlength=len(sources))
        return np.flatnonzero(self.attribute_to_columns(counts.astype(float)))

    @cached_property
    def tree_weights(self) -> Array:
        """The weights in the prediction of ``baseline_prediction`` and then of each tree."""
        rate = compute_averaging_rate(self.averaging_fraction, np.arange(len(self.trees)))
        weights = np.ones(len(self.trees) + 1)
        carried_weight, remaining_weight = 0.0, 1.0
        for iteration in reversed(range(len(self.trees))):
            weights[iteration + 1] = carried_weight + remaining_weight * rate[iteration]
            carried_weight = weights[0] = weights[iteration + 1] * self.shrinkage_factors[iteration]
            remaining_weight *= 1 - rate[iteration]
        return weights

    @cached_property
    def _state_predictor(self) -> EnsemblePredictor:
        values, factors = [tree.values for tree in self.trees], self.shrinkage_factors
        return EnsemblePredictor(self.forest, self.baseline_prediction, values, factors)

    @cached_property
    def _margin_predictor(self) -> EnsemblePredictor:
        if not self.averaging_fraction:
            return self._state_predictor
        baseline, weights = self.baseline_prediction * self.tree_weights[0], self.tree_weights[1:]
        values = [tree.values * weight for tree, weight in zip(self.trees, weights, strict=True)]
        return EnsemblePredictor(self.forest, baseline, values, np.ones(len(values)))

    def compute_feature_values(self, features: Array, table: Table, rows: Rows) -> Array:
        """Return the values of ``features`` in ``rows``, shape (len(features), n_rows)."""
        block = table.get_block(
            np.minimum(self.feature_columns[features], self.n_columns - 1), rows
        )
        for row in np.flatnonzero(features >= self.n_columns) if self.encodings else ():
            encoding = self.encodings[features[row] - self.n_columns]
            if isinstance(encoding, JointEncoding):
                block[row] = encoding.compute_values(table, rows)
            else:
                block[row] = encoding.encode_values(block[row])
        return block

    def compute_used_features(self, table: Table, rows: Rows) -> Array:
        """Return `compute_feature_values` for the features that occur in splits."""
        return self.compute_feature_values(self.forest.used_features, table, rows)

    def record_missing_values(self, bins: Mapping[int, FeatureBins]) -> Chain:
        """Return a copy that also records the features with missing values in ``bins``."""
        features = {feature for feature, item in bins.items() if item.has_missing}
        features.update(self.features_with_missing_values)
        return replace(self, features_with_missing_values=tuple(sorted(features)))

    def append_trees(self, trees: Sequence[Tree], factors: Sequence[float] = ()) -> Chain:
        """Return a copy with ``trees`` appended. Their shrinkage ``factors`` default to ones."""
        all_factors = np.append(self.shrinkage_factors, factors or np.ones(len(trees)))
        return replace(self, trees=(*self.trees, *trees), shrinkage_factors=all_factors)

    def iterate_states(self, features: Array, tree_counts: Iterable[int]) -> Iterator[Array]:
        """Yield the state (n_outputs, n_rows) after each of the increasing ``tree_counts``."""
        return self._state_predictor.iterate_states(features, tree_counts)

    def compute_last_state(self, features: Array) -> Array:
        """Return the state (n_outputs, n_rows), rounded as in training for exact warm starts."""
        state = np.tile(self.baseline_prediction, (features.shape[1], 1))
        factors = self.shrinkage_factors.tolist()
        tree_leaves = self.forest.iterate_leaf_indices(features)
        for tree, factor, leaves in zip(self.trees, factors, tree_leaves, strict=True):
            state *= factor
            state += tree.values.take(leaves, axis=0, mode="wrap")
        return state.T

    def predict_margin(self, features: Array) -> Array:
        """Return the prediction (n_outputs, n_rows) before ``scaling.to_raw`` is applied."""
        if not self.trees:
            return self.compute_last_state(features)
        return next(self._margin_predictor.iterate_states(features, [len(self.trees)]))

    def predict_raw(self, table: Table, rows: Rows) -> Array:
        return self.scaling.to_raw(self.predict_margin(self.compute_used_features(table, rows)))

    def iterate_staged_raw(self, table: Table, rows: Rows) -> Iterator[Array]:
        average, features = np.zeros(1), self.compute_used_features(table, rows)
        states = self.iterate_states(features, range(1, len(self.trees) + 1))
        for iteration, state in enumerate(states):
            average = update_running_average(average, state, self.averaging_fraction, iteration)
            yield self.scaling.to_raw(average)


def add_offset(raw: Array, offset: Array | None, loss: Loss) -> Array:
    """Return ``raw``, of shape (..., n_outputs, n_rows), with ``offset`` added for each target."""
    if offset is None:
        return raw
    return raw + np.outer(np.arange(loss.n_outputs) < loss.n_targets, offset)


def map_row_blocks(
    function: Callable[[slice], Array], shape: tuple[int, int], n_jobs: int | None = 1
) -> Array:
    """Apply ``function`` to row slices of a table of ``shape``; concatenate on the last axis."""
    n_rows, n_columns = shape
    size = min(_MAX_ROWS_PER_BLOCK, max(_MIN_ROWS_PER_BLOCK, _MAX_VALUES_PER_BLOCK // n_columns))
    if n_rows <= _MIN_ROWS_PER_BLOCK:
        return function(slice(0, n_rows))
    n_blocks = -(-n_rows // size)
    if n_rows > size // 2:
        # Each thread gets as many blocks as the others, and none below a quarter of the size.
        n_threads = min(count_threads(n_jobs), 4 * n_rows // size)
        n_blocks += -n_blocks % n_threads
    with ThreadPool(n_jobs) as thread_pool:
        return np.concatenate(thread_pool.map(function, split_evenly(n_rows, n_blocks)), axis=-1)


def select_stages(n_trees: int) -> Array:
    """Return the numbers of trees at which staged predictions are calibrated, up to ``n_trees``."""
    geometric_stages = np.round(_STAGE_RATIO ** np.arange(np.log(n_trees) / np.log(_STAGE_RATIO)))
    stages = np.append(np.arange(1, _N_CONSECUTIVE_STAGES), geometric_stages).astype(np.int64)
    return np.unique(np.append(stages[stages < n_trees], n_trees))


@dataclass(frozen=True, kw_only=True, eq=False)
class StageCalibration:
    """Affine maps that calibrate staged predictions like a fit with that number of trees.

    The raw prediction after ``n_trees[i]`` iterations, which includes the calibration of the full
    model, becomes ``slopes[i] * raw + shifts[i]``. ``shifts`` has the shape (n_stages, n_outputs).
    """

    n_trees: Array
    slopes: Array
    shifts: Array

    def calibrate_raw(self, raw: Array, n_trees: int) -> Array:
        """Apply the map for ``n_trees`` to ``raw``, interpolating between the adjacent stages."""
        position = float(np.interp(n_trees, self.n_trees, np.arange(len(self.n_trees))))
        weights = (1 - np.abs(np.arange(len(self.n_trees)) - position)).clip(0)
        return (weights @ self.slopes) * raw + (weights @ self.shifts)[:, None]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model:
    """An ensemble of chains, with the column schema and the loss of their fit."""

    columns: tuple[Column, ...]
    loss: Loss
    chains: tuple[Chain, ...]
    seed: int = 0  # Seeds the random streams of a warm start.
    stage_calibration: StageCalibration | None = None
    offset: Offset = field(default_factory=Offset)

    def __repr__(self) -> str:
        return f"Model({self.loss}, {len(self.columns)} columns, {len(self.chains)} chains)"

    @property
    def n_iterations(self) -> int:
        return max(len(chain.trees) for chain in self.chains)

    def predict_raw(self, table: Table, n_jobs: int | None = 1) -> Array:
        """Return the raw predictions, shape (n_outputs, n_rows)."""
        shape = len(table), max(table.shape[1], self.loss.n_outputs * len(self.chains))
        return map_row_blocks(lambda rows: self._predict_block(table, rows), shape, n_jobs)

    def predict_raw_rows(self, table: Table, rows: Array) -> Array:
        """Return raw predictions for the row indices ``rows``, shape (n_outputs, len(rows))."""
        shape = len(rows), table.shape[1]
        return map_row_blocks(lambda block: self._predict_block(table, rows[block]), shape)

    def _predict_block(self, table: Table, rows: Rows) -> Array:
        raw = self.average_chains([chain.predict_raw(table, rows) for chain in self.chains])
        return add_offset(raw, self.offset.compute_values(table, rows), self.loss)

    def _select_target(self, index: int) -> Model:
        """Return the model of one of several targets, without calibrated stages."""
        outputs = slice(index, None, self.loss.n_targets)
        chains = tuple(
            replace(
                chain,
                scaling=split_scaling(chain.scaling, self.loss.n_targets)[index],
                baseline_prediction=chain.baseline_prediction[outputs],
                trees=tuple(replace(tree, values=tree.values[:, outputs]) for tree in chain.trees),
            )
            for chain in self.chains
        )
        for chain, source in zip(chains, self.chains, strict=True):
            vars(chain)["forest"] = source.forest
        return replace(self, loss=get_target_loss(self.loss), chains=chains, stage_calibration=None)

    @cached_property
    def target_models(self) -> tuple[Model, ...]:
        return tuple(map(self._select_target, range(self.loss.n_targets)))

    def iterate_staged_raw(self, table: Table, rows: Rows = slice(None)) -> Iterator[Array]:
        """Yield the raw predictions after each iteration. A shorter chain repeats its last."""
        stages = [chain.iterate_staged_raw(table, rows) for chain in self.chains]
        chain_predictions, calibration = [np.empty(0)] * len(stages), self.stage_calibration
        offset = self.offset.compute_values(table, rows)
        for n_trees in range(1, self.n_iterations + 1):
            for index, stage in enumerate(stages):
                chain_predictions[index] = next(stage, chain_predictions[index])
            raw = self.average_chains(chain_predictions)
            raw = raw if calibration is None else calibration.calibrate_raw(raw, n_trees)
            yield add_offset(raw, offset, self.loss)

    @cached_property
    def chain_weights(self) -> Array:
        """Each chain's fraction of the prediction."""
        weights = np.array([chain.weight for chain in self.chains])
        return weights / weights.sum()

    def average_chains(self, raw_predictions: Sequence[Array]) -> Array:
        """Return the weighted mean of the chains' ``raw_predictions``."""
        if len(raw_predictions) == 1:
            return raw_predictions[0]
        # As a sum of deviations, the mean of equal predictions is exact.
        first, weights = raw_predictions[0], self.chain_weights[1:].tolist()
        pairs = zip(weights, raw_predictions[1:], strict=True)
        return first + sum_in_place(weight * (raw - first) for weight, raw in pairs)

    def compute_intercept(self) -> Array:
        """Return the raw prediction minus the offset and all `iterate_scaled_trees`."""
        baselines = [
            chain.scaling.to_raw(chain.tree_weights[0] * chain.baseline_prediction[:, None])
            for chain in self.chains
        ]
        return self.average_chains(baselines)[:, 0]

    def iterate_scaled_trees(self, chain: Chain) -> Iterator[Tree]:
        """Yield the trees of ``chain``, scaled to their contribution to the raw prediction."""
        factor = np.array(chain.scaling.factor) * self.chain_weights[self.chains.index(chain)]
        for tree, weight in zip(chain.trees, chain.tree_weights[1:], strict=True):
            yield tree.scale_values(weight * factor)

    def predict_leaf_indices(self, table: Table, n_jobs: int | None = 1) -> Array:
        """Return the leaf indices, shape (n_trees, n_rows), with the trees ordered by chain."""

        def find_block_leaves(rows: slice) -> Array:
            leaf_indices: list[Array] = []
            for chain in self.chains:
                features = chain.compute_used_features(table, rows)
                leaf_indices += chain.forest.iterate_leaf_indices(features)
            return np.array(leaf_indices, dtype=np.int32)

        return map_row_blocks(find_block_leaves, table.shape, n_jobs)

    def compute_feature_importances(self) -> Array:
        """Return each column's fraction of the total split gain, shape (n_columns,)."""
        gain = sum_in_place(chain.weight * chain.compute_column_gains() for chain in self.chains)
        return gain / (gain.sum() or 1.0)


def apply_raw_map(model: Model, slope: float, shift: Array) -> Model:
    """Return ``model`` with the raw predictions ``slope * raw + shift``, before any offset."""
    chains = tuple(
        replace(chain, scaling=chain.scaling.compose_affine_map(slope, shift))
        for chain in model.chains
    )
    stages = model.stage_calibration
    if stages is not None:
        # The new map then acts on each stage's calibrated predictions.
        stages = replace(stages, shifts=slope * stages.shifts + np.outer(1 - stages.slopes, shift))
    return replace(model, chains=chains, stage_calibration=stages)
