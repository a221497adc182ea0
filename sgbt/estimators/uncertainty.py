"""The methods that use a calibration, which all four estimators share."""

from typing import Any, Self

import numpy as np

from sgbt._utils import constraints
from sgbt._utils.arrays import Array
from sgbt.estimators.base import BaseBoosting
from sgbt.estimators.rowwise import map_rows
from sgbt.estimators.tasks import BoostingClassifierMixin, BoostingRegressorMixin
from sgbt.uncertainty.calibration import CalibratedModel, Calibration
from sgbt.uncertainty.distribution import CONFIDENCE_LEVEL, PredictiveDistribution
from sgbt.uncertainty.quantiles import NotCalibratedError

# The levels of one standard deviation of a normal distribution.
_STDDEV_LEVELS = np.array([0.16, 0.84])


class BaseCalibrated(BaseBoosting):
    calibration_: Calibration

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Calibrate anew on rows that the model has not been trained on.

        This is split conformal prediction. If these rows and a new one are exchangeable and have no
        weights, its interval or set covers it with at least the stated probability.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows, which should be like those to be predicted.
        y : array-like of shape (n_samples,)
            Their target.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.

        Returns
        -------
        self
            The estimator.
        """
        table = self._read_table(X)
        data = self._read_dataset(table, y, sample_weight, self.model_.loss)
        data = data.apply_class_weights(self.calibration_.class_weights)
        return self._store_calibrated(self._get_calibrated().calibrate_on_new_rows(data))

    def update_calibration(self, X: Any, y: Any) -> Self:
        """Move the intervals or sets toward newly observed outcomes. The trees do not change.

        This is adaptive conformal inference. Call it with each new row once, in the order of time,
        in batches of any size.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their observed target.

        Returns
        -------
        self
            The estimator.
        """
        table = self._read_table(X)
        y = self._read_dataset(table, y, None, self.model_.loss).y
        return self._store_calibrated(self._get_calibrated().observe_outcomes(table, y))

    @map_rows()
    def novelty_score(self, X: Any) -> Array:
        """Score how unlike the training rows each row is, in the columns that the model uses.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The fraction of the training rows that are more typical. It exceeds 0.95 for about 5% of
            rows that are like them.
        """
        table = self._read_table(X)
        if self.calibration_.novelty is None:
            raise NotCalibratedError(
                "This model has no summary of its training rows, because it was imported, or its "
                "fit was interrupted or predates novelty scores. Refit it."
            )
        return self.calibration_.novelty.compute_scores(table, self.n_jobs)

    def _get_calibrated(self) -> CalibratedModel:
        return CalibratedModel(self.model_, self.calibration_, self.n_jobs)

    def _store_calibrated(self, calibrated: CalibratedModel) -> Self:
        self.model_, self.calibration_ = calibrated.model, calibrated.calibration
        return self


class DistributionMixin(BoostingRegressorMixin):
    @map_rows()
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the target.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        return_std : bool, default=False
            Whether to return the standard deviation of `predict_distribution` too.

        Returns
        -------
        prediction : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The mean, the quantile that the loss asks for, or the median of a censored duration.
        std : ndarray
            Only with ``return_std``.
        """
        if not return_std:
            return super().predict(X)
        table, calibrated = self._read_table(X), self._get_calibrated()
        calibrated.check_levels(_STDDEV_LEVELS)
        raw = self.model_.predict_raw(table, self.n_jobs)
        distribution = calibrated.predict_joint_distribution(table, raw)
        return self.model_.loss.predict(raw), distribution.standard_deviation()

    def predict_distribution(self, X: Any) -> PredictiveDistribution:
        """Predict the distribution of each row's target.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        PredictiveDistribution
            The distributions. Their tails are exponential beyond the held-out residuals.
        """
        table = self._read_table(X)
        raw = self.model_.predict_raw(table, self.n_jobs)
        return self._get_calibrated().predict_joint_distribution(table, raw)

    @map_rows()
    def predict_quantiles(self, X: Any, quantiles: Any) -> Array:
        """Predict calibrated quantiles of the target. They never cross.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        quantiles : list of float
            Levels between 0 and 1.

        Returns
        -------
        ndarray of shape (n_samples, len(quantiles)) or (n_samples, n_targets, len(quantiles))
            The quantiles.
        """
        levels = [quantiles] if np.isscalar(quantiles) else quantiles
        constraints.make_list_constraint(
            constraints.Constraint("numbers in (0, 1)", CONFIDENCE_LEVEL.is_satisfied_by)
        ).check_value("quantiles", levels)
        distribution, levels = self.predict_distribution(X), np.array(list(levels), dtype=float)
        self._get_calibrated().check_levels(levels)
        levels = levels[:, None, None] if self.model_.loss.n_targets > 1 else levels[:, None]
        return np.ascontiguousarray(np.moveaxis(distribution.icdf(levels), 0, -1))

    @map_rows()
    def predict_interval(self, X: Any, confidence_level: float = 0.9) -> Array:
        """Predict an interval that holds the target with the stated probability.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        confidence_level : float, default=0.9
            That probability. The target is as likely to lie below the interval as above it.

        Returns
        -------
        ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)
            The lower and upper ends.
        """
        CONFIDENCE_LEVEL.check_value("confidence_level", confidence_level)
        return self.predict_quantiles(X, [(1 - confidence_level) / 2, (1 + confidence_level) / 2])


class PredictionSetMixin(BoostingClassifierMixin):
    @map_rows()
    def predict_set(
        self, X: Any, confidence_level: float = 0.9, class_conditional: bool = True
    ) -> Array:
        """Predict a set of classes that holds the true one with at least the stated probability.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        confidence_level : float, default=0.9
            That probability.
        class_conditional : bool, default=True
            Whether it holds among the rows of each class. Otherwise it holds on average over all
            rows, a rare class may never be covered, and each set has the most probable class.

        Returns
        -------
        ndarray of bool of shape (n_samples, n_classes)
            Which of ``classes_`` are in each row's set. No set is empty.
        """
        CONFIDENCE_LEVEL.check_value("confidence_level", confidence_level)
        constraints.BOOLEAN.check_value("class_conditional", class_conditional)
        table = self._read_table(X)
        return self._get_calibrated().predict_sets(table, confidence_level, class_conditional)
