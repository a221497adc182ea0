"""The federated estimators."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from sklearn.callback import with_callbacks
from sklearn.utils.validation import check_is_fitted, validate_data

from sgbt._utils import constraints
from sgbt._utils.constraints import AUTO, BOOLEAN, LIST, NONE, Constraint
from sgbt._utils.imports import export_from
from sgbt.boosting.settings import Auto, replace_auto
from sgbt.data.labels import (
    check_classes,
    convert_labels_to_scalars,
    restore_label_dtype,
)
from sgbt.data.validation import check_vector
from sgbt.estimators import persistence
from sgbt.estimators.docstrings import add_docstring_sections
from sgbt.estimators.uncertainty import BaseCalibrated, DistributionMixin, PredictionSetMixin
from sgbt.federated import Aggregator, SimulatedAggregator
from sgbt.federated.client.ids import get_client_indices
from sgbt.federated.coordinator import CheckpointOptions, Coordinator
from sgbt.federated.messages import DatasetSchema
from sgbt.federated.options import ClippingBound, Feature, ReportFormat, convert_features
from sgbt.federated.server.validation import check_scoring, label_metrics
from sgbt.federated.settings import FederatedSettings, TargetSettings
from sgbt.losses.selection import check_warm_start_loss
from sgbt.privacy.ledger import PrivacyReport
from sgbt.serialization.files import PathLike
from sgbt.uncertainty.calibration import Calibration
from sgbt.uncertainty.distribution import CONFIDENCE_LEVEL

_AGGREGATOR = constraints.make_instance_constraint(Aggregator, "an Aggregator")
_EPSILON = NONE | constraints.make_interval("[1e-4, 1e9]")
_BOUNDS = Constraint(
    "a finite (low, high) with low below high",
    lambda pair: (
        constraints.make_list_constraint(constraints.FINITE).is_satisfied_by(pair)
        and len(pair) == 2
        and pair[0] < pair[1]
    ),
)


def _add_example(constraint: Constraint, example: str) -> Constraint:
    return Constraint(f"{constraint.description}, such as {example}", constraint.is_satisfied_by)


@dataclass(kw_only=True, eq=False, repr=False)
class BaseFederated(BaseCalibrated):
    min_samples_leaf: int = 10
    max_features: float | Auto = "auto"
    n_iter_no_change: int = 40
    features: Any = None
    epsilon: float | None = None
    delta: float | None = None
    privacy_unit: Literal["client", "row"] = "client"
    max_sites_per_client: int | None = None
    weight_bound: float = 1.0
    public_validation: bool = False
    public_model: bool = False
    noise_seed: int | None = None
    cohort_size: int | None = None
    val_cohort_size: int | None = None
    cohort_size_per_layer: Literal["none", "linear", "power"] = "none"
    leaf_nodes_reduction_factor: int = 1
    report: ReportFormat | None = None
    clipping_bound: float | ClippingBound | None = None
    alpha: float | None = 0.0
    base_prediction: Any = "auto"
    pipelined: bool | Auto = "auto"
    algorithm: Literal["auto", "additive", "greedy"] = "auto"

    if TYPE_CHECKING:
        privacy_report_: PrivacyReport | None = field(init=False)

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "features": NONE
        | constraints.make_list_constraint(
            constraints.make_instance_constraint(Feature | Mapping, "Feature objects or dicts")
        ),
        "epsilon": _add_example(_EPSILON, "epsilon=1.0"),
        "delta": _add_example(NONE | constraints.make_interval("[1e-30, 0.5]"), "delta=1e-6"),
        "privacy_unit": constraints.make_options("client", "row"),
        "max_sites_per_client": NONE | constraints.make_integer_range(1),
        "weight_bound": constraints.make_interval("[1e-3, 1e4]"),
        "public_validation": BOOLEAN,
        "public_model": BOOLEAN,
        "noise_seed": NONE | constraints.make_integer_range(0),
        "cohort_size": NONE | constraints.make_integer_range(1),
        "val_cohort_size": NONE | constraints.make_integer_range(0),
        "cohort_size_per_layer": constraints.make_options("none", "linear", "power"),
        "leaf_nodes_reduction_factor": constraints.make_integer_range(1),
        "report": NONE | constraints.make_instance_constraint(ReportFormat, "a ReportFormat"),
        "clipping_bound": NONE
        | constraints.POSITIVE
        | constraints.make_instance_constraint(ClippingBound, "a ClippingBound"),
        "alpha": NONE | constraints.make_interval("[0, 1]"),
        "base_prediction": AUTO
        | constraints.FINITE
        | constraints.make_list_constraint(constraints.FINITE),
        "pipelined": AUTO | BOOLEAN,
        "algorithm": constraints.make_options("auto", "additive", "greedy"),
    }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        client_ids: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        client_ids_val: Any = None,
    ) -> Self:
        """Simulate federated training on rows that are all in memory.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Numbers, text, categories, dates or durations, any of which may be missing.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target. With ``loss="aft"``, each duration's lower and upper bound.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, as a number of repetitions.
        client_ids : array-like of shape (n_samples,), default=None
            The client that holds each row. By default each row is a client.
        X_val : array-like, sparse matrix or data frame, default=None
            The rows of validation clients, which report metrics and never train.
        y_val : array-like, default=None
            The target of ``X_val``.
        client_ids_val : array-like, default=None
            The client that holds each row of ``X_val``.

        Returns
        -------
        self
            The fitted estimator.
        """
        validation = {"X_val": X_val, "y_val": y_val, "client_ids_val": client_ids_val}
        return self.fit_federated(
            SimulatedAggregator(X, y, sample_weight, client_ids=client_ids, **validation)
        )

    @with_callbacks
    def fit_federated(
        self, aggregator: Aggregator, output_directory: PathLike | None = None
    ) -> Self:
        """Train on the totals of the clients of ``aggregator``.

        Parameters
        ----------
        aggregator : sgbt.federated.Aggregator
            A `~sgbt.federated.SimulatedAggregator` for rows in memory, or a
            `~sgbt.federated.SecureAggregator` for real sites.
        output_directory : str or path-like, default=None
            Required for real sites. ``model.json`` is written there as trees are added, and a fit
            that the directory already holds is resumed.

        Returns
        -------
        self
            The fitted estimator.
        """
        _AGGREGATOR.check_value("aggregator", aggregator)
        with self._guard_fit(**aggregator.fit_arguments) as progress:
            initial_model = vars(self).get("model_")
            for index, inputs in enumerate(aggregator.local_inputs):
                reset = index == 0 and initial_model is None
                validate_data(self, inputs.validated_input, reset=reset, skip_check_array=True)
            checkpoint = None
            if output_directory is not None:
                checkpoint = CheckpointOptions(
                    output_directory=Path(output_directory),
                    settings_digest=persistence.hash_parameters(self),
                    save_snapshot=partial(persistence.save_snapshot, self),
                )
            coordinator = Coordinator(
                aggregator=aggregator,
                settings=self._create_settings(aggregator),
                seed=self._get_seed(),
                initial_model=initial_model,
                initial_report=vars(self).get("privacy_report_"),
                initial_names=self._get_column_names() if initial_model else (),
                initial_validation_fraction=vars(self)
                .get("calibration_", Calibration())
                .validation_fraction,
                checkpoint=checkpoint,
            )
            with coordinator.open_session() as schema:
                self._set_columns(schema)
                classes = self._set_classes(schema, aggregator.fit_arguments.get("y"))
                schema, loss = (
                    replace(schema, classes=classes),
                    self._resolve_loss(schema.n_targets),
                )
                if initial_model is not None:
                    check_warm_start_loss(loss, initial_model.loss)
                self.__dict__.update(coordinator.fit_model(schema, loss, progress))
        return self

    def evaluate_federated(
        self,
        aggregator: Aggregator,
        output_directory: PathLike | None = None,
        *,
        epsilon: float | None = None,
        public_rows: bool = False,
        confidence_level: float = 0.9,
    ) -> dict[str, Any]:
        """Evaluate the fitted model on the clients' rows, without training.

        A site evaluates its validation rows or, if it has none, all of its rows. It writes its own
        results to ``evaluation.json`` in its output directory, and sends only masked sums.

        Parameters
        ----------
        aggregator : sgbt.federated.Aggregator
            As in `fit_federated`.
        output_directory : str or path-like, default=None
            Required for real sites. The results are written to ``evaluation/evaluation.json`` in
            it, and an evaluation that it already holds is not repeated.
        epsilon : float, default=None
            The privacy budget of this evaluation, in addition to that of the fit. A private
            estimator needs it, unless ``public_rows=True``.
        public_rows : bool, default=False
            Whether the evaluated rows need no protection, so that a private estimator may get
            their exact metrics.
        confidence_level : float, default=0.9
            The level of the intervals or sets whose coverage is measured.

        Returns
        -------
        dict
            ``n_rows``; ``mae`` and ``mse``, or ``accuracy``, ``log_loss``, ``roc_auc`` and
            ``calibration_error``; ``concordance`` for durations; and, if the model is calibrated,
            ``coverage`` with ``mean_interval_width`` or ``mean_set_size``. With several targets,
            each value is a list.
        """
        check_is_fitted(self)
        _AGGREGATOR.check_value("aggregator", aggregator)
        _EPSILON.check_value("epsilon", epsilon)
        CONFIDENCE_LEVEL.check_value("confidence_level", confidence_level)
        BOOLEAN.check_value("public_rows", public_rows)
        is_private = self.epsilon is not None or vars(self).get("privacy_report_") is not None
        if epsilon is None and is_private and not public_rows:
            raise ValueError(
                "This estimator is private, and exact metrics would not be. Pass an epsilon for "
                "the evaluation, or set public_rows=True if the rows are public."
            )
        if aggregator.validation is not None:
            raise ValueError("Pass the rows to evaluate as X and y, and not as X_val and y_val.")
        for inputs in aggregator.local_inputs:
            validate_data(self, inputs.validated_input, reset=False, skip_check_array=True)
        checkpoint = None
        if output_directory is not None:
            checkpoint = CheckpointOptions(
                output_directory=Path(output_directory, "evaluation"),
                settings_digest=f"{persistence.hash_parameters(self)} {epsilon} {confidence_level}",
                save_snapshot=partial(persistence.save_snapshot, self),
            )
        unused: dict[str, Any] = {
            "cohort_size": None,
            "leaf_nodes_reduction_factor": 1,
            "early_stopping": False,
        }
        settings = replace(self._create_settings(aggregator), **unused, algorithm="auto")
        coordinator = Coordinator(
            aggregator=aggregator,
            settings=replace(settings, epsilon=epsilon, public_model=True),
            seed=self.model_.seed,
            initial_model=self.model_,
            initial_names=self._get_column_names(),
            initial_report=None,
            checkpoint=checkpoint,
        )
        with coordinator.open_session() as schema:
            schema = replace(
                schema, classes=convert_labels_to_scalars(vars(self).get("classes_", np.empty(0)))
            )
            return coordinator.evaluate_model(schema, self._get_calibrated(), confidence_level)

    def _get_column_names(self) -> tuple[str, ...]:
        return tuple(getattr(self, "feature_names_in_", ()))

    def _create_settings(self, aggregator: Aggregator) -> FederatedSettings:
        target, limit = self._create_target_settings(), aggregator.max_exchanges
        check_scoring(self.scoring, target.regression_loss)
        is_slow = limit is not None and self.cohort_size_per_layer == "none"
        return self._copy_parameters(
            FederatedSettings,
            target=target,
            max_exchanges=limit,
            features=convert_features(self.features),
            pipelined=replace_auto(self.pipelined, is_slow),
        )

    def _create_target_settings(self) -> TargetSettings:
        raise NotImplementedError

    def _set_classes(self, schema: DatasetSchema, local_y: Any) -> tuple[Any, ...]:
        """Set a classifier's ``classes_``, and return them as scalars."""
        return ()

    def _set_columns(self, schema: DatasetSchema) -> None:
        """Record the clients' columns or, in a warm start, check them against the model's."""
        names = self._get_column_names()
        if not self._continues_model():
            self.n_features_in_ = len(schema.columns)
            self.__dict__.pop("feature_names_in_", None)
            if schema.names:
                self.feature_names_in_ = np.array(schema.names, dtype=object)
        elif len(schema.columns) != self.n_features_in_ or (
            names and schema.names not in ((), names)
        ):
            raise ValueError(
                f"warm_start=True continues a model of {names or self.n_features_in_} columns, "
                f"but the clients have {schema.names or len(schema.columns)}."
            )

    def _evaluate(
        self, X: Any, y: Any, client_ids: Any, threshold: float = 0.5
    ) -> dict[str, float]:
        table = self._read_table(X)
        loss, raw = self.model_.loss, self.model_.predict_raw(table, self.n_jobs)
        values = loss.compute_metrics(
            self._read_target(table, y, None, "y", loss).y, raw, 1.0, threshold
        )
        clients = get_client_indices(client_ids, len(table), "client_ids")
        client_means = np.array([np.bincount(clients, row) for row in values]) / np.bincount(
            clients
        )
        return label_metrics(loss, values.mean(axis=1), client_means.mean(axis=1))


@export_from("sgbt")
@add_docstring_sections(is_classifier=False, is_federated=True)
@dataclass(kw_only=True, eq=False, repr=False)
class FederatedGBDTRegressor(DistributionMixin, BaseFederated):
    """Gradient boosted trees for regression, from clients' summed gradients."""

    target_bounds: Any = None

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "target_bounds": NONE | _BOUNDS | constraints.make_list_constraint(_BOUNDS)
    }

    def _create_target_settings(self) -> TargetSettings:
        loss = self._resolve_loss()
        if self.target_bounds is None:
            return TargetSettings(regression_loss=loss)
        bounds = np.array(list(self.target_bounds), dtype=float).reshape(-1, 2)
        if not loss.admits(bounds).all():
            raise ValueError(
                f"loss={self.loss!r} is not defined on all of target_bounds={self.target_bounds!r}."
            )
        return TargetSettings(regression_loss=loss, bounds=tuple(map(tuple, bounds.tolist())))

    def evaluate(self, X: Any, y: Any, client_ids: Any = None) -> dict[str, float]:
        """Compute the mean absolute and squared error, over all rows and as a mean over clients.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their target.
        client_ids : array-like of shape (n_samples,), default=None
            The client that holds each row. By default each row is a client.

        Returns
        -------
        dict
            ``mae``, ``mse``, ``per_client_mae`` and ``per_client_mse``.
        """
        return self._evaluate(X, y, client_ids)


@export_from("sgbt")
@add_docstring_sections(is_classifier=True, is_federated=True)
@dataclass(kw_only=True, eq=False, repr=False)
class FederatedGBDTClassifier(PredictionSetMixin, BaseFederated):
    """Gradient boosted trees for classification, from clients' summed gradients."""

    classes: Any = None

    parameter_constraints: ClassVar[dict[str, Constraint]] = {"classes": NONE | LIST}

    def _create_target_settings(self) -> TargetSettings:
        classes = None
        if self.classes is not None:
            labels = check_vector(list(self.classes), len(self.classes), "classes")
            classes = convert_labels_to_scalars(check_classes(labels))
        return TargetSettings(classes=classes, class_weight=self.class_weight)

    def _set_classes(self, schema: DatasetSchema, local_y: Any) -> tuple[Any, ...]:
        declared = self._create_target_settings().classes
        if not self._continues_model():
            self.classes_ = check_classes(np.array(declared or schema.classes))
            if declared is None and local_y is not None:
                self.classes_ = restore_label_dtype(local_y, self.classes_)
        classes = convert_labels_to_scalars(self.classes_)
        if declared not in (None, classes):
            raise ValueError(
                f"classes={self.classes!r}, but warm_start=True continues a model of "
                f"{self.classes_}."
            )
        return classes

    def evaluate(
        self, X: Any, y: Any, client_ids: Any = None, threshold: float = 0.5
    ) -> dict[str, float]:
        """Compute the accuracy and log loss, over all rows and as a mean over clients.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their labels.
        client_ids : array-like of shape (n_samples,), default=None
            The client that holds each row. By default each row is a client.
        threshold : float, default=0.5
            With two classes, the probability above which the second is predicted.

        Returns
        -------
        dict
            ``accuracy``, ``log_loss``, ``per_client_accuracy`` and ``per_client_log_loss``.
        """
        constraints.make_interval("[0, 1]").check_value("threshold", threshold)
        return self._evaluate(X, y, client_ids, threshold)
