"""Regression and classification: their losses, targets and predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags

from sgbt._utils import constraints
from sgbt._utils.arrays import Array
from sgbt._utils.constraints import Constraint
from sgbt.data import validation
from sgbt.data.dataset import Dataset
from sgbt.data.durations import read_bounds
from sgbt.data.labels import check_classes, encode_labels, find_classes
from sgbt.data.table import Table
from sgbt.estimators.rowwise import map_rows
from sgbt.losses import Loss
from sgbt.losses.concordance import compute_concordance
from sgbt.losses.multi_target import count_targets, repeat_loss
from sgbt.losses.selection import (
    REGRESSION_LOSSES,
    resolve_classification_loss,
    resolve_regression_loss,
)


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressorMixin(RegressorMixin):
    loss: str | Loss = "squared_error"
    quantile: float | None = None

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "loss": constraints.make_options(*REGRESSION_LOSSES, "quantile")
        | Constraint(
            "a regression Loss", lambda loss: isinstance(loss, Loss) and not loss.is_classification
        ),
        "quantile": constraints.NONE | constraints.make_interval("(0, 1)"),
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @map_rows()
    def predict(self, X: Any) -> Array:
        """Predict the target.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The mean, the quantile for a quantile loss, or the median of a censored duration.
        """
        raw = self._predict_raw(X)
        return self.model_.loss.predict(raw)

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """Yield what `predict` would return after each boosting iteration."""
        return (self.model_.loss.predict(raw) for raw in self._iterate_staged_raw(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination or, with ``loss="aft"``, the concordance index.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like
            Their target, as in ``fit``.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        float
            The score, averaged over several targets. Higher is better.
        """
        predictions = np.asarray(self.predict(X))
        if not self.model_.loss.is_censored:
            return float(r2_score(y, predictions, sample_weight=sample_weight))
        weight = validation.check_weights(sample_weight, len(predictions), "sample_weight")
        weight = np.ones(len(predictions)) if weight is None else weight
        return compute_concordance(read_bounds(y, len(predictions), "y"), predictions, weight)

    def _resolve_loss(self, n_targets: int = 1) -> Loss:
        return repeat_loss(resolve_regression_loss(self.loss, self.quantile), n_targets)

    def _read_target(
        self, table: Table, y: Any, weight: Array | None, name: str, loss: Loss | None = None
    ) -> Dataset:
        """Return the rows with their target. It must suit ``loss``, if that is given."""
        data = validation.read_regression_target(
            table, y, weight, name, loss or self._resolve_loss()
        )
        if loss is not None and (count := count_targets(data.y, loss)) != loss.n_targets:
            raise ValueError(f"{name} has {count} targets, but the model has {loss.n_targets}.")
        validation.warn_of_outliers(data, loss or self._resolve_loss(), name)
        return data

    def _compute_class_weights(self, data: Dataset) -> None:
        return None


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifierMixin(ClassifierMixin):
    loss: str | Loss = "log_loss"
    class_weight: Any = None

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "loss": constraints.make_options("log_loss", "smooth_zero_one")
        | constraints.make_instance_constraint(Loss, "a Loss"),
        "class_weight": constraints.make_options("balanced", None) | constraints.DICT,
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss != "smooth_zero_one"
        return tags

    @map_rows()
    def decision_function(self, X: Any) -> Array:
        """Compute the raw predictions, which the inverse link maps to probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, a positive value predicts the second.
        """
        return self._format_decision(self._predict_raw(X))

    @map_rows()
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities, in the order of ``classes_``.
        """
        return self._convert_to_probabilities(self._predict_raw(X))

    @map_rows()
    def predict(self, X: Any) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from ``classes_``.
        """
        return self._convert_to_labels(self._predict_raw(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy, matching labels to classes as `fit` does.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their labels. A label outside ``classes_`` counts as a wrong prediction.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        float
            The weighted fraction of rows that are predicted correctly.
        """
        predicted = encode_labels(np.asarray(self.predict(X)), self.classes_)
        labels = validation.check_vector(y, len(predicted), "y")
        expected = encode_labels(labels, self.classes_)
        if (expected < 0).any():
            # Labels of another type or case are an error, not another class.
            find_classes(np.concatenate([self.classes_, labels[expected < 0]], dtype=object))
        return float(accuracy_score(expected, predicted, sample_weight=sample_weight))

    def staged_decision_function(self, X: Any) -> Iterator[Array]:
        """Yield what `decision_function` would return after each boosting iteration."""
        return (self._format_decision(raw) for raw in self._iterate_staged_raw(X))

    def staged_predict_proba(self, X: Any) -> Iterator[Array]:
        """Yield what `predict_proba` would return after each boosting iteration."""
        return (self._convert_to_probabilities(raw) for raw in self._iterate_staged_raw(X))

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """Yield what `predict` would return after each boosting iteration."""
        return (self._convert_to_labels(raw) for raw in self._iterate_staged_raw(X))

    @staticmethod
    def _format_decision(raw: Array) -> Array:
        return raw[0] if len(raw) == 1 else np.ascontiguousarray(raw.T)

    def _convert_to_probabilities(self, raw: Array) -> Array:
        return self.model_.loss.predict(raw)

    def _convert_to_labels(self, raw: Array) -> Array:
        class_indices = (raw[0] > 0).astype(np.intp) if len(raw) == 1 else raw.argmax(axis=0)
        return self.classes_[class_indices]

    def _resolve_loss(self, n_targets: int = 1) -> Loss:
        return resolve_classification_loss(self.loss, len(self.classes_))

    def _read_target(
        self, table: Table, y: Any, weight: Array | None, name: str, loss: Loss | None = None
    ) -> Dataset:
        """Return the rows with class indices. The first target of a fit sets ``classes_``."""
        known_classes = vars(self).get("classes_")
        data, classes = validation.read_classification_target(table, y, weight, name, known_classes)
        if known_classes is None:
            self.classes_ = check_classes(classes)
        return data

    def _compute_class_weights(self, data: Dataset) -> Array | None:
        class_totals = np.bincount(data.y, data.weight, len(self.classes_))
        return validation.compute_class_weights(self.class_weight, self.classes_, class_totals)
