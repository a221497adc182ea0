"""The parameters of a federated fit, and the checks that involve more than one of them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sgbt._utils.constraints import LIST
from sgbt.boosting.balancing import needs_balancing
from sgbt.boosting.settings import BoostingSettings
from sgbt.data.table import Column
from sgbt.federated.messages import DataLoadingConfig
from sgbt.federated.options import ClippingBound, ReportFormat
from sgbt.losses import Loss
from sgbt.model.ensemble import Model

type AlgorithmName = Literal["standard", "greedy", "additive"]

DEFAULT_N_ESTIMATORS = 200
# Fewer rows cannot spare enough to estimate a loss or a tail.
_MIN_SPLIT_ROWS = 100
_SPLIT_ROWS, _VALIDATION_FRACTIONS = (300, 3_000, 20_000, 200_000), (0.15, 0.1, 0.08, 0.04)
_FEATURES_EXAMPLE = (
    "features=[Feature('age', bounds=(0, 100)), Feature('sex', categories=['female', 'male'])]"
)


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    """What is known about the target before any client is contacted."""

    regression_loss: Loss | None = None  # A classifier's loss depends on the clients' classes.
    bounds: tuple[tuple[float, float], ...] | None = None  # One pair for all targets, or for each.
    classes: tuple[Any, ...] | None = None
    class_weight: Any = None

    def get_ranges(self, n_targets: int) -> tuple[tuple[float, float], ...]:
        """Return each target's declared bounds, or none."""
        if (count := len(self.bounds or ())) not in (0, 1, n_targets):
            raise ValueError(f"target_bounds has {count} pairs, but y has {n_targets} targets.")
        return (self.bounds or ()) * (n_targets if count == 1 else 1)


@dataclass(frozen=True, kw_only=True)
class FederatedSettings(BoostingSettings):
    """The estimator's parameters, under the same names."""

    target: TargetSettings
    categorical_features: Any
    features: Any
    cohort_size: int | None
    val_cohort_size: int | None
    cohort_size_per_layer: Literal["none", "linear", "power"]
    leaf_nodes_reduction_factor: int
    report: ReportFormat | None
    clipping_bound: float | ClippingBound | None
    alpha: float | None
    base_prediction: Any
    pipelined: bool
    max_exchanges: int | None  # That of the aggregator.
    scoring: Any
    algorithm: Literal["auto", "additive", "greedy"]
    epsilon: float | None
    delta: float | None
    privacy_unit: Literal["client", "row"]
    max_sites_per_client: int | None
    weight_bound: float
    public_validation: bool
    public_model: bool
    noise_seed: int | None
    n_jobs: int | None

    def choose_validation_fraction(self, n_rows: int) -> float:
        """Return the fraction of the rows to hold out, without privacy or validation clients."""
        if not self.early_stopping or (self.early_stopping == "auto" and n_rows < _MIN_SPLIT_ROWS):
            return 0.0
        return float(np.interp(np.log(n_rows), np.log(_SPLIT_ROWS), _VALIDATION_FRACTIONS))

    @property
    def is_default_method(self) -> bool:
        """Whether the fit may stop early, and has neither privacy nor an option of pfl's method."""
        options = [self.epsilon, self.cohort_size, self.clipping_bound, self.report, self.alpha]
        options += [feature.n_questions for feature in self.features or ()]
        options += [self.cohort_size_per_layer != "none", self.leaf_nodes_reduction_factor > 1]
        return bool(self.early_stopping) and not any(options)

    @property
    def stops_on_held_out_rows(self) -> bool:
        """A sampled cohort's loss is too noisy to stop on, unless overfitting costs more."""
        if self.early_stopping != "auto":
            return bool(self.early_stopping)
        # Under a log link, an overfitted model assigns the target's total to its training rows.
        loss = self.target.regression_loss
        return self.cohort_size is None or (loss is not None and needs_balancing(loss))

    def compute_level_cohort_size(self, depth: int, n_clients: int) -> int:
        factor = {"none": 1, "linear": depth + 1, "power": 2**depth}[self.cohort_size_per_layer]
        return min((self.cohort_size or n_clients) * factor, n_clients)

    def compute_leaf_cohort_size(self, n_clients: int) -> int:
        return max(1, (self.cohort_size or n_clients) // self.leaf_nodes_reduction_factor)

    def get_offset_columns(self) -> list[Any]:
        return [item for item in (self.exposure_feature, self.offset_feature) if item is not None]

    def create_loading_config(self, initial_model: Model | None) -> DataLoadingConfig:
        used_columns = None
        if self.features is not None:
            used_columns = tuple(
                (feature.column, feature.create_column() if feature.is_declared else None)
                for feature in self.features
            )
            used_columns += tuple((column, Column()) for column in self.get_offset_columns())
        categorical = self.categorical_features
        categorical = categorical if LIST.is_satisfied_by(categorical) else ()
        if initial_model is not None:
            columns = initial_model.columns
            categorical = [index for index, item in enumerate(columns) if item.kind == "category"]
            if used_columns is not None:
                # The initial trees need their columns, whether or not `features` lists them.
                indices = initial_model.chains[0].used_columns.tolist()
                used_columns = (*((index, columns[index]) for index in indices), *used_columns)
        is_private = self.epsilon is not None
        return DataLoadingConfig(
            is_classifier=self.target.regression_loss is None,
            is_censored=bool(
                self.target.regression_loss and self.target.regression_loss.is_censored
            ),
            exposure_feature=self.exposure_feature,
            offset_feature=self.offset_feature,
            categorical=tuple(categorical),
            used_columns=used_columns,
            classes=self.target.classes if is_private else None,
            weight_bound=float(self.weight_bound) if is_private else None,
            hides_row_count=is_private and self.privacy_unit == "client",
        )

    def select_algorithm(self, n_clients: int) -> AlgorithmName:
        requires_greedy = {
            "epsilon=None": self.epsilon is None,
            "clipping_bound": self.clipping_bound is not None,
            "report": self.report is not None,
            "a Feature's n_questions": any(feature.n_questions for feature in self.features or ()),
            f"a cohort_size below {n_clients}": self.cohort_size not in (None, n_clients),
            "leaf_nodes_reduction_factor": self.leaf_nodes_reduction_factor > 1,
        }
        conflicts = [setting for setting, is_set in requires_greedy.items() if is_set]
        if conflicts and self.algorithm == "additive":
            raise ValueError(
                f"algorithm='additive' does not support {' or '.join(conflicts)}. Change that, "
                "or set algorithm='greedy'."
            )
        if self.epsilon is None:
            return "standard"
        return "greedy" if conflicts or self.algorithm == "greedy" else "additive"

    def check_cohorts(self, n_clients: int, n_validation_clients: int | None) -> None:
        populations = {"cohort_size": n_clients, "val_cohort_size": n_validation_clients}
        for name, population in populations.items():
            if population is not None and (getattr(self, name) or 0) > population:
                raise ValueError(
                    f"{name}={getattr(self, name)} is larger than the population of {population} "
                    "clients. Lower it, or set it to None for all of them."
                )
        if self.pipelined and (
            self.cohort_size_per_layer != "none" or self.leaf_nodes_reduction_factor > 1
        ):
            raise ValueError(
                "pipelined=True queries one cohort about all layers at once, so it conflicts with "
                "cohort_size_per_layer and leaf_nodes_reduction_factor."
            )

    def check_privacy(self, has_validation: bool, continues_non_private_model: bool) -> None:
        """Raise a ValueError if a private fit would use any data without noise."""
        if self.epsilon is None:
            return
        prefix = f"epsilon={self.epsilon!r} needs"
        if self.features is None:
            raise ValueError(
                f"{prefix} features, with the public bounds or categories of each column: reading "
                f"them from the data would leak it. For example, {_FEATURES_EXAMPLE}."
            )
        for feature in self.features:
            if not feature.is_declared:
                raise ValueError(
                    f"{prefix} public bounds or categories for the column {feature.column!r}. "
                    f"Write Feature({feature.column!r}, bounds=(low, high)) or "
                    f"Feature({feature.column!r}, categories=[...])."
                )
        for column in self.get_offset_columns():
            if column not in [feature.column for feature in self.features if feature.bounds]:
                raise ValueError(
                    f"{prefix} public bounds for the exposure or offset {column!r} too. Add "
                    f"Feature({column!r}, bounds=(low, high)) to features."
                )
        if self.target.classes is None and self.target.bounds is None:
            name, example = "target_bounds", "(0, 100)"
            if self.target.regression_loss is None:
                name, example = "classes", "[0, 1]"
            raise ValueError(
                f"{prefix} {name}, known publicly and not from y, such as {name}={example}."
            )
        if has_validation and not self.public_validation:
            raise ValueError(
                f"{prefix} public_validation=True to use X_val, because its metrics get no noise. "
                "Set that only if those rows are public."
            )
        if self.early_stopping != "auto" and self.early_stopping and not has_validation:
            raise ValueError(
                f"{prefix} public rows for early_stopping=True. Pass X_val and y_val with "
                "public_validation=True, or set early_stopping=False."
            )
        if continues_non_private_model and not self.public_model:
            raise ValueError(
                f"{prefix} a private or public model for warm_start=True, and this one was trained "
                "without privacy. If it was trained on public data only, set public_model=True."
            )
