"""The user's parameters for a chain, and the values that replace "auto".

Central and federated fits resolve their tree parameters here. Their default values differ, because
only central chains are averaged, and stop on held-out rows by default. Defaults depend only on the
shape of the data, never on the number of iterations, so a shorter run is a prefix of a longer one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams
from sgbt.backends.base import SearchSampling
from sgbt.backends.worker import BinnedDataset
from sgbt.boosting.langevin import Langevin, Shrinkage
from sgbt.boosting.trainer import BoostingParams
from sgbt.data.dataset import Dataset
from sgbt.data.input_data import get_column_index
from sgbt.data.offsets import Offset, check_offset_terms, find_offset_terms
from sgbt.data.table import Column
from sgbt.losses import Loss
from sgbt.model.ensemble import Model
from sgbt.tree.constraints import InteractionConstraint
from sgbt.tree.grower import TreeParams
from sgbt.tree.leaf_values import MAX_MONOTONE_DEPTH, Regularization

type Auto = Literal["auto"]

MAX_INTERACTING_COLUMNS = {"no_interactions": 1, "pairwise": 2}

# In units of the inverse temperature that samples the posterior. Under a log-likelihood the noise
# also falls on rows with very small Hessians, so it must be smaller there.
_DEFAULT_INVERSE_TEMPERATURE = 1_000.0
_DEFAULT_LIKELIHOOD_INVERSE_TEMPERATURE = 10_000.0
# Shrink rates times the number of rows. The first is CatBoost's for posterior sampling.
_POSTERIOR_SHRINK_RATE = 0.5
_DEFAULT_SHRINK_RATE = 0.02
# Early stopping makes large steps safe. Without it, the rate grows as n_rows ** 0.25.
_EARLY_STOPPING_LEARNING_RATE = 0.17
_LEARNING_RATE_AT_1000_ROWS = 0.04
_LEARNING_RATE_RANGE = (0.03, 0.14)
# The classes share each tree, so steps grow with their number, up to twice at twelve.
_CLASSES_PER_TREE = 3
_MAX_CLASS_FACTOR = 4
# Rows per bin and minimum bins. Scanning more thresholds would be most of a small fit.
_SINGLE_CHAIN_ROWS_PER_BIN, _SINGLE_CHAIN_BIN_RANGE = 10, (56, 96)
_ENSEMBLE_ROWS_PER_BIN, _ENSEMBLE_MIN_BINS = 25, 64
_MAX_DEFAULT_BINS = 255
# The search samples (_FULL_SEARCH_ROWS / n_rows) ** exponent of the rows. A depthwise split rests
# on one node's rows and not on a whole level's, so it needs more.
_FULL_SEARCH_ROWS = 4_000
_SYMMETRIC_SAMPLE_EXPONENT, _DEPTHWISE_SAMPLE_EXPONENT = 0.4, 0.25
# Below this range the splits suffer, and above it sampling costs more than it saves.
_SAMPLE_FRACTION_RANGE = (0.1, 0.65)
# The minimum fraction does not apply beyond a sample of this size.
_SUFFICIENT_SAMPLE_ROWS = 500_000
# The number of outputs in one search. A deep node holds few classes, so depthwise trees use more.
N_SEARCHED_OUTPUTS = 4
_MAX_DEPTHWISE_SEARCHED_OUTPUTS = 8


@dataclass(frozen=True, slots=True)
class ChainHyperparameters:
    """The values for the tree parameters that are "auto"."""

    max_depth: int
    symmetric: bool
    random_strength: float
    l2: float = 3.0
    max_features: float = 1.0
    max_search_bins: int = 64


@dataclass(frozen=True, kw_only=True)
class BoostingSettings:
    """The parameters that all estimators share, under the same names."""

    n_estimators: int | Auto
    learning_rate: float | Auto
    max_depth: int | Auto
    grow_policy: str
    max_bins: int | Auto
    l2_regularization: float | Auto
    l1_regularization: float
    min_child_weight: float
    max_delta_step: float | None
    min_split_gain: float
    subsample: float | Auto
    max_features: float | Auto
    random_strength: float | Auto
    monotonic_cst: Any
    interaction_cst: Any
    min_samples_leaf: int
    exposure_feature: Any
    offset_feature: Any
    early_stopping: bool | Auto
    n_iter_no_change: int

    def resolve_tree_params(
        self,
        defaults: ChainHyperparameters,
        names: Sequence[str],
        columns: Sequence[Column],
        loss: Loss,
    ) -> TreeParams:
        default_policy = "symmetric" if defaults.symmetric else "depthwise"
        return TreeParams(
            max_depth=int(replace_auto(self.max_depth, defaults.max_depth)),
            symmetric=replace_auto(self.grow_policy, default_policy) == "symmetric",
            regularization=Regularization(
                l2=float(replace_auto(self.l2_regularization, defaults.l2)),
                l1=float(self.l1_regularization),
                min_child_weight=float(self.min_child_weight),
                max_delta_step=float(self.max_delta_step or 0),
            ),
            min_split_gain=float(self.min_split_gain),
            max_search_bins=defaults.max_search_bins,
            max_features=float(replace_auto(self.max_features, defaults.max_features)),
            random_strength=float(replace_auto(self.random_strength, defaults.random_strength)),
            monotonic_cst=self._resolve_monotonic_cst(names, columns, loss),
            # The search compares the steps of one output.
            constrains_search=loss.n_targets == 1,
            interaction_cst=self._resolve_interaction_cst(names, len(columns)),
        )

    def list_monotonic_columns(
        self, names: Sequence[str], columns: Sequence[Column], loss: Loss
    ) -> tuple[tuple[int, int], ...]:
        """Return the index and the direction of each constrained column."""
        directions = self._resolve_monotonic_cst(names, columns, loss)
        pairs = enumerate([] if directions is None else directions.tolist())
        return tuple((index, direction) for index, direction in pairs if direction)

    def resolve_offset(
        self, names: Sequence[str], columns: Sequence[Column], loss: Loss, initial: Model | None
    ) -> Offset:
        """Return the offset of the ``initial`` model of a warm start, or an uncentred one."""
        terms = find_offset_terms(self.exposure_feature, self.offset_feature, names, len(columns))
        check_offset_terms(terms, columns, loss, initial.offset if initial else None)
        for column, direction in self.list_monotonic_columns(names, columns, loss):
            if direction < 0 and column in Offset(terms).columns:
                raise ValueError(
                    f"monotonic_cst is -1 for column {column}, but the prediction increases with "
                    "an exposure or offset."
                )
        return initial.offset if initial else Offset(terms)

    def _resolve_interaction_cst(
        self, names: Sequence[str], n_columns: int
    ) -> InteractionConstraint | None:
        if self.interaction_cst is None:
            return None
        is_named = isinstance(self.interaction_cst, str)
        listed = [] if is_named else list(self.interaction_cst)
        groups = np.zeros((len(listed) + 1, n_columns), dtype=bool)
        for mask, group in zip(groups, listed, strict=False):
            for column in group:
                mask[get_column_index(column, names, n_columns, "interaction_cst")] = True
        # As in scikit-learn, the columns that are in no group form one more.
        groups[-1] = ~groups.any(axis=0)
        max_columns = MAX_INTERACTING_COLUMNS[self.interaction_cst] if is_named else n_columns
        return InteractionConstraint(groups, max_columns, np.arange(n_columns))

    def _resolve_monotonic_cst(
        self, names: Sequence[str], columns: Sequence[Column], loss: Loss
    ) -> Array | None:
        """Return -1, 0 or 1 for each column, or None if no column is constrained."""
        constraints = {} if self.monotonic_cst is None else self.monotonic_cst
        if not isinstance(constraints, Mapping):
            if (count := len(constraints)) != len(columns):
                raise ValueError(f"monotonic_cst has {count} entries for {len(columns)} columns.")
            constraints = dict(enumerate(constraints))
        directions = np.zeros(len(columns), dtype=np.int8)
        for column, direction in constraints.items():
            index = get_column_index(column, names, len(columns), "monotonic_cst")
            if not np.isscalar(direction) or direction not in (-1, 0, 1):
                raise ValueError(f"monotonic_cst takes -1, 0 or 1, got {direction!r}.")
            if direction and columns[index].kind == "category":
                raise ValueError(f"monotonic_cst cannot order the categorical column {column!r}.")
            directions[index] = direction
        if not directions.any():
            return None
        if loss.get_link().name == "softmax":
            raise ValueError("monotonic_cst has no meaning with more than two classes.")
        if replace_auto(self.max_depth, 0) > MAX_MONOTONE_DEPTH:
            raise ValueError(
                f"monotonic_cst allows a max_depth of up to {MAX_MONOTONE_DEPTH}, got "
                f"{self.max_depth}."
            )
        return directions


@dataclass(frozen=True, kw_only=True, slots=True)
class ChainSettings:
    """The parameters of one central chain. Those on "auto" depend on its distinct rows."""

    n_iterations: int
    tree_params: TreeParams
    streams: RandomStreams
    learning_rate: float | Auto = "auto"
    max_bins: int | Auto = "auto"
    subsample: float | Auto = "auto"
    langevin: bool = False
    inverse_temperature: float | Literal["auto", "posterior"] = "auto"
    shrink_rate: float | Auto = "auto"
    shrink_decreases: bool = False
    posterior_sampling: bool = False
    n_iter_no_change: int | None = None  # None is no early stopping.
    averaging_fraction: float = 0.0
    min_samples_leaf: int = 1


class DataSize(NamedTuple):
    n_rows: int  # After merging duplicates.
    n_input_rows: int
    total_weight: float

    @classmethod
    def from_rows(cls, rows: BinnedDataset) -> DataSize:
        n_rows, counts = len(rows.y), rows.duplicate_counts
        total_weight = float(n_rows if rows.weight is None else rows.weight.sum())
        return cls(n_rows, n_rows if counts is None else int(counts.sum()), total_weight)


def replace_auto[Value](value: Value | Auto, default: Value) -> Value:
    return default if value == "auto" else value


def _choose_learning_rate(n_rows: int, n_outputs: int, stops_early: bool) -> float:
    rate = _LEARNING_RATE_AT_1000_ROWS * (n_rows / 1000) ** 0.25
    rate = float(np.clip(rate, *_LEARNING_RATE_RANGE))
    class_factor = min(max(n_outputs / _CLASSES_PER_TREE, 1), _MAX_CLASS_FACTOR) ** 0.5
    return (_EARLY_STOPPING_LEARNING_RATE if stops_early else rate) * class_factor


def choose_max_bins(data: Dataset, settings: ChainSettings) -> int:
    size = data.get_weights().sum()
    n_bins = max(_ENSEMBLE_MIN_BINS, size / _ENSEMBLE_ROWS_PER_BIN)
    if not settings.averaging_fraction:
        n_bins = np.clip(size / _SINGLE_CHAIN_ROWS_PER_BIN, *_SINGLE_CHAIN_BIN_RANGE)
        n_bins = max(n_bins, size**0.5)
    return int(replace_auto(settings.max_bins, min(_MAX_DEFAULT_BINS, round(n_bins))))


def choose_row_fraction(n_rows: int, symmetric: bool = True) -> float:
    """Return the fraction of the rows that the split search samples."""
    exponent = _SYMMETRIC_SAMPLE_EXPONENT if symmetric else _DEPTHWISE_SAMPLE_EXPONENT
    minimum, maximum = _SAMPLE_FRACTION_RANGE
    minimum = min(minimum, _SUFFICIENT_SAMPLE_ROWS / n_rows)
    fraction = max(minimum, (_FULL_SEARCH_ROWS / n_rows) ** exponent)
    return fraction if fraction < maximum else 1.0


def resolve_sampling(settings: ChainSettings, n_rows: int, n_outputs: int) -> SearchSampling:
    sampling = SearchSampling(noise_ignores_weights=settings.posterior_sampling)
    if settings.subsample != "auto":
        return replace(sampling, row_fraction=settings.subsample)
    symmetric = settings.tree_params.symmetric
    n_depthwise = min(max(N_SEARCHED_OUTPUTS, n_outputs // 2), _MAX_DEPTHWISE_SEARCHED_OUTPUTS)
    return replace(
        sampling,
        row_fraction=choose_row_fraction(n_rows, symmetric),
        n_outputs=N_SEARCHED_OUTPUTS if symmetric else n_depthwise,
        max_bins=settings.tree_params.max_search_bins,
    )


def resolve_boosting_params(
    settings: ChainSettings, data_size: DataSize, feature_columns: Array, loss: Loss
) -> BoostingParams:
    """Resolve ``settings``, whose ``inverse_temperature`` must no longer be "posterior"."""
    size = float(data_size.n_input_rows if settings.posterior_sampling else data_size.total_weight)
    stops_early = settings.n_iter_no_change is not None
    default_rate = _choose_learning_rate(
        data_size.n_rows, loss.n_outputs // loss.n_targets, stops_early
    )
    learning_rate = replace_auto(settings.learning_rate, default_rate)
    langevin, shrink_rate = None, _DEFAULT_SHRINK_RATE * settings.langevin
    if settings.posterior_sampling:
        langevin, shrink_rate = Langevin(learning_rate, size), _POSTERIOR_SHRINK_RATE
        if (factor := 1 - learning_rate * shrink_rate / size) <= 0:
            raise ValueError(
                f"posterior_sampling=True with learning_rate={learning_rate:g} and {size:g} rows "
                f"would multiply the model by {factor:g} in each round. Lower learning_rate."
            )
    elif settings.langevin and isinstance(settings.inverse_temperature, str):
        inverse_temperature = _DEFAULT_INVERSE_TEMPERATURE
        if loss.is_log_likelihood:
            inverse_temperature = _DEFAULT_LIKELIHOOD_INVERSE_TEMPERATURE
        langevin = Langevin(learning_rate, inverse_temperature, scales_with_dispersion=True)
    elif settings.langevin:
        langevin = Langevin(learning_rate, float(settings.inverse_temperature))
    return BoostingParams(
        learning_rate=learning_rate,
        tree_params=settings.tree_params.extend_constraints(feature_columns),
        leaf_regularization=settings.tree_params.regularization,
        streams=settings.streams,
        langevin=langevin,
        n_targets=loss.n_targets,
        n_constant_outputs=loss.n_constant_outputs,
        shrinkage=Shrinkage(
            learning_rate=learning_rate,
            rate=replace_auto(settings.shrink_rate, shrink_rate / max(size, 1)),
            decreasing=settings.shrink_decreases,
        ),
    )
