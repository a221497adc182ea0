"""The Stochastic Gradient Langevin Boosting estimators, and their uncertainty."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.imports import export_from
from sgbt.data.table import Table
from sgbt.estimators.docstrings import add_docstring_sections
from sgbt.estimators.rowwise import map_rows
from sgbt.estimators.sglb_base import BaseSGLB
from sgbt.estimators.uncertainty import DistributionMixin, PredictionSetMixin
from sgbt.uncertainty import members
from sgbt.uncertainty.calibration import CalibratedModel
from sgbt.uncertainty.members import Uncertainty
from sgbt.uncertainty.parametric import needs_family


def _decompose_target(
    target: CalibratedModel, table: Table, raws: Array, raw: Array
) -> Uncertainty:
    loss, calibration = target.model.loss, target.calibration
    if is_calibrated := calibration.distribution_model is not None:
        distribution = target.predict_distribution(table, raw, adds_error=False)
        variance, log_scale = distribution.standard_deviation() ** 2, distribution.log_scale
    else:
        variance = calibration.dispersion * np.mean(list(map(loss.variance, raws)), axis=0)
        log_scale = np.zeros(len(table))
    added = np.mean(target.compute_added_stddevs(table, log_scale, False) ** 2, axis=0)
    if needs_family(target.model):
        # There, the added error is one of the logarithm.
        added *= loss.predict(raw) ** 2
    means = np.array(list(map(loss.predict, raws)))
    return members.decompose_variance(
        target.model, loss.predict(raw), means, variance, added, is_calibrated
    )


@export_from("sgbt")
@add_docstring_sections(is_classifier=False, is_federated=False)
@dataclass(kw_only=True, eq=False, repr=False)
class SGLBRegressor(DistributionMixin, BaseSGLB):
    """Stochastic Gradient Langevin Boosting for regression, with calibrated error bars."""

    @map_rows(axis=1)
    def predict_members(self, X: Any) -> Array:
        """Predict with each chain or, if there is only one, with up to ten of its late states.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_members, n_samples) or (n_members, n_samples, n_targets)
            The members' predictions.
        """
        table = self._read_table(X)
        raws, _ = members.predict_member_raws(self.model_, table, self.n_jobs)
        return np.array([self.model_.loss.predict(raw) for raw in raws])

    @map_rows()
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the variance of each prediction into knowledge and data uncertainty.

        Without held-out rows, the data part comes from the training residuals, and is too small.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        Uncertainty
            The fields ``mean``, ``knowledge``, ``data`` and ``total``.
        """
        table = self._read_table(X)
        raws, raw = members.predict_member_raws(self.model_, table, self.n_jobs)
        targets = self._get_calibrated().split_targets()
        parts = [
            _decompose_target(
                target, table, raws[:, index :: len(targets)], raw[index :: len(targets)]
            )
            for index, target in enumerate(targets)
        ]
        return parts[0] if len(parts) == 1 else Uncertainty(*np.stack(parts, axis=-1))


@export_from("sgbt")
@add_docstring_sections(is_classifier=True, is_federated=False)
@dataclass(kw_only=True, eq=False, repr=False)
class SGLBClassifier(PredictionSetMixin, BaseSGLB):
    """Stochastic Gradient Langevin Boosting for classification, with calibrated probabilities."""

    @map_rows(axis=1)
    def predict_members(self, X: Any) -> Array:
        """Predict with each chain or, if there is only one, with up to ten of its late states.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_members, n_samples, n_classes)
            The members' probabilities.
        """
        table = self._read_table(X)
        raws, _ = members.predict_member_raws(self.model_, table, self.n_jobs)
        return np.array([self._convert_to_probabilities(raw) for raw in raws])

    @map_rows()
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the entropy of each prediction into knowledge and data uncertainty.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        Uncertainty
            The fields ``mean``, ``knowledge``, ``data`` and ``total``.
        """
        table = self._read_table(X)
        raws, raw = members.predict_member_raws(self.model_, table, self.n_jobs)
        added = self._get_calibrated().compute_added_stddevs(table, np.zeros(len(table)), False)
        probabilities = np.array(list(map(self._convert_to_probabilities, raws)))
        prediction = self._convert_to_probabilities(raw)
        return members.decompose_entropy(self.model_, prediction, probabilities, added[0] ** 2)
