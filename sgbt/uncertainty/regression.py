"""Fit the parts of a regressor's predictive distribution to out-of-fold predictions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import ndtr, ndtri

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.data.dataset import Dataset
from sgbt.data.table import Column, RowSubset, Table, WidenedTable
from sgbt.losses import Tweedie
from sgbt.losses.multi_target import repeat_loss
from sgbt.model.ensemble import Model, apply_raw_map
from sgbt.uncertainty import residuals, shape
from sgbt.uncertainty.auxiliary import fit_auxiliary_model
from sgbt.uncertainty.cross_validation import OutOfFoldPredictions
from sgbt.uncertainty.families import Family
from sgbt.uncertainty.latent import LatentDistribution
from sgbt.uncertainty.quantiles import QuantileTable, interpolate_with_unit_slope
from sgbt.uncertainty.residuals import ResidualModel, ScoreBin
from sgbt.uncertainty.target_map import EXTREME_LEVEL, TargetMap, fit_target_map

# With fewer held-out rows, the scale is constant, and the shape does not vary with the features.
_MIN_SCALE_ROWS, _MIN_SHAPE_ROWS = 40, 400
# Both models are cross-fitted, with few folds to limit their cost. Cosines are the noisier target.
_N_SCALE_FOLDS, _SCALE_L2, _SCALE_N_ITER_NO_CHANGE = 4, 5.0, 12
_N_SHAPE_FOLDS, _SHAPE_L2, _SHAPE_N_ITER_NO_CHANGE = 2, 30.0, 4
# The scale model also uses this many training rows, if their residuals are not much smaller.
_MAX_TRAINING_ROWS, _MIN_IN_SAMPLE_RATIO = 8000, 0.8
# The gamma loss needs a positive target, so this fraction of the mean magnitude is added.
_SCALE_FLOOR_FRACTION = 1e-3
# The log scale's slope has this range, and a prior at 1 that matters only if scales hardly differ.
_SLOPE_RANGE, _SLOPE_PRIOR = (0.5, 2.0), 2.0
# The held-out rows also select the stopping iteration, so their residuals are too small. Scores are
# widened by the fraction min(_MAX_MARGIN, _MARGIN_ROWS / n_rows).
_MAX_MARGIN, _MARGIN_ROWS = 0.04, 35
# Residuals below this many units in the last place of the target are rounding errors.
_RESOLUTION_ULPS = 16
# The least spread relative to the target's, from which a later calibration can still widen it.
_RESOLUTION = 1e-7
# The most extreme target counts as at most this many times as far out as the second.
_MAX_OUTLIER_RATIO = 2.0
# The distribution of all latent values is estimated from about this many.
_N_LATENT_SAMPLES = 50_000
# The shape model is kept if it reduces the out-of-fold loss by this many standard errors.
_MIN_SHAPE_SIGNIFICANCE = 1.5
# A larger correction of a normal score comes from a few rows, and would stretch every row's tail.
_MAX_CORRECTION = 0.6


@dataclass(frozen=True, kw_only=True, slots=True)
class DistributionModel:
    residual_model: ResidualModel
    target_map: TargetMap
    # Inputs: the columns, the raw predictions, and the log scale. Its loss is `shape.CosineLoss`.
    shape_model: Model | None = None
    shape_scores: Array | None = None  # The ``calibrated_scores`` of `shape.tabulate_offsets`.
    family: Family | None = None  # If set, it replaces the scale model and ``target_map``.

    def predict_distribution(
        self, table: Table, raw: Array, model: Model, n_jobs: int | None
    ) -> LatentDistribution:
        """Return the distributions of rows like the held-out ones, before conformal adjustment."""
        loss = model.loss
        if self.family is not None:
            bound = self.family.bind_rows(
                loss, raw, model.offset.compute_values(table, slice(None))
            )
            return LatentDistribution(residual_model=self.residual_model, **bound._asdict())
        scale_model, log_scale, offsets = (
            self.residual_model.scale_model,
            np.zeros(len(table)),
            None,
        )
        if scale_model is not None:
            log_scale = scale_model.predict_raw(WidenedTable(table, raw), n_jobs)[0]
        if self.shape_scores is not None and self.shape_model is not None:
            inputs = WidenedTable(table, np.vstack([raw, log_scale]))
            coefficients = self.shape_model.predict_raw(inputs, n_jobs)
            offsets = shape.tabulate_offsets(coefficients, self.shape_scores)
        elif self.shape_scores is not None:
            # All rows have the same offsets, so one is tabulated.
            offsets = shape.tabulate_offsets(np.zeros((shape.N_COSINES, 1)), self.shape_scores)
            offsets = offsets.repeat(len(table), axis=0)
        return LatentDistribution(
            residual_model=self.residual_model,
            target_map=replace(self.target_map, support=loss.support),
            center=loss.predict(raw),
            log_scale=log_scale,
            shape_offsets=offsets,
        )


# A scale model or None, and the out-of-fold log scale.
type FittedScale = tuple[Model | None, Array]


def create_normal_model(stddev: float) -> DistributionModel:
    """Return normal errors of a constant ``stddev``, as the base for conformal calibration."""
    scores = np.linspace(-3, 3, 31)
    table = QuantileTable(ndtr(scores), stddev * scores, 0.0)
    bins = (ScoreBin(knot=0.0, quantiles=table),)
    return DistributionModel(
        residual_model=ResidualModel(scale_model=None, overall=table, bins=bins),
        target_map=TargetMap(),
    )


def _restore_slope(scale_model: Model, log_scale: Array, target: Array) -> FittedScale:
    """Early stopping shrinks the differences between rows, which one slope restores."""
    deviations = log_scale - (mean := log_scale.mean())
    ratios = target * np.exp(-mean)

    def compute_loss(slope: float) -> float:
        log_mean = np.log(np.mean(ratios * np.exp(-slope * deviations)))
        return float(len(ratios) * log_mean + _SLOPE_PRIOR * (slope - 1) ** 2)

    slope = minimize_scalar(compute_loss, bounds=_SLOPE_RANGE, options={"xatol": 1e-3}).x
    shift = np.array([mean * (1 - slope)])
    return apply_raw_map(scale_model, slope, shift), slope * log_scale + shift


@dataclass(frozen=True, kw_only=True)
class DistributionTrainer:
    """``constrained_columns`` are those with a monotonic constraint, which quantiles must keep."""

    model: Model
    out_of_fold: OutOfFoldPredictions
    training: Dataset
    constrained_columns: tuple[int, ...]
    n_jobs: int | None
    recent_extremes: tuple[float, ...] = ()  # As in `fit_target_map`.
    shared_scale: FittedScale | None = None  # For one of several targets, from `fit_shared_scales`.

    @cached_property
    def _all_y(self) -> Array:
        data = self.out_of_fold.data
        is_subset = self.training.table is data.table
        return self.training.y if is_subset else np.append(self.training.y, data.y)

    def fit_distribution(self) -> tuple[DistributionModel, LatentDistribution]:
        """Return the model, and the held-out rows' distributions under the ensemble."""
        held_out, loss, is_monotone = (
            self.out_of_fold,
            self.model.loss,
            bool(self.constrained_columns),
        )
        y, weight, prediction = (
            held_out.data.y,
            held_out.data.get_weights(),
            loss.predict(held_out.raw),
        )
        scale_model, log_scale = self.shared_scale or self._fit_scale_model(np.abs(y - prediction))
        # A shared scale model does not see the prediction, so the bins do.
        bins_by_prediction = self.shared_scale is not None
        keys = prediction if is_monotone or bins_by_prediction else log_scale
        scale = np.exp(log_scale)
        bin_indices = residuals.assign_bins(keys, weight, held_out.n_groups)
        # A single target far from all others is more likely an error than a sample of the tail.
        deviations = np.abs(self._all_y - np.median(self._all_y))
        limit = _MAX_OUTLIER_RATIO * np.sort(deviations)[-2:][0] or np.inf
        errors = np.clip(y, *np.median(self._all_y) + np.array([-limit, limit])) - prediction
        scores = errors * np.exp(self._compute_scale_mismatch(scale_model) - log_scale)
        scores *= residuals.compute_averaging_factor(held_out, loss, log_scale, bin_indices)
        scores += (scores - np.median(scores)) * min(_MAX_MARGIN, _MARGIN_ROWS / len(scores))
        unit = np.mean(deviations.clip(max=limit)) or max(abs(y[0]), 1.0)
        rounding = np.maximum(_RESOLUTION_ULPS * np.spacing(np.abs(y)), _RESOLUTION * unit)
        resolution = max(float(np.median(rounding / scale)), 1e-290)
        overall, bins = residuals.tabulate_residuals(
            scores, weight, held_out.n_groups, keys, bin_indices, resolution
        )
        residual_model = ResidualModel(
            scale_model=scale_model,
            overall=overall,
            bins=bins,
            is_monotone=is_monotone,
            bins_by_prediction=bins_by_prediction,
        )
        # This centre has the error that the ensemble would make, had it not trained on the row.
        distribution = LatentDistribution(
            residual_model=residual_model,
            target_map=TargetMap(),
            center=y - scores * scale,
            log_scale=log_scale,
        )
        rng = RandomStreams(self.model.seed).create_generator(StreamId.CALIBRATION, 2)
        target_map = self._fit_target_map(distribution, rng)
        distribution = replace(distribution, target_map=target_map)
        fitted = DistributionModel(residual_model=residual_model, target_map=target_map)
        shape_model, coefficients = self._fit_shape_model(distribution, rng)
        if shape_model is None and not len(fitted.target_map.point_masses):
            return fitted, distribution
        # The map and the truncated series are inexact, so their scores are calibrated in turn.
        uncalibrated = replace(distribution, shape_offsets=shape.tabulate_offsets(coefficients))
        table = QuantileTable.from_scores(
            uncalibrated.draw_target_scores(y, rng), weight, held_out.n_groups
        )
        grid = shape.SHAPE_SCORES
        scores = interpolate_with_unit_slope(grid, ndtri(table.levels), table.values)
        scores = scores.clip(grid - _MAX_CORRECTION, grid + _MAX_CORRECTION)
        return (
            replace(fitted, shape_model=shape_model, shape_scores=scores),
            replace(distribution, shape_offsets=shape.tabulate_offsets(coefficients, scores)),
        )

    def _fit_auxiliary_model(
        self, rows: Array, target: Array, extra_columns: Array, **options: Any
    ) -> tuple[Model, Array]:
        """``rows`` of the table begin with the held-out ones. Any others are only trained on."""
        held_out = self.out_of_fold
        # Constants hide the constrained columns, and the prediction that depends on them.
        hidden = dict.fromkeys(self.constrained_columns, np.zeros(len(rows)))
        if hidden:
            extra_columns = (
                extra_columns * (np.arange(len(extra_columns)) >= len(held_out.raw))[:, None]
            )
        table = WidenedTable(RowSubset(held_out.data.table, rows, hidden), extra_columns)
        # A row is one observation of its error whatever its weight, so weights are ignored.
        return fit_auxiliary_model(
            Dataset.from_table(table, target, None),
            self.model.columns + (Column(),) * len(extra_columns),
            groups=held_out.group,
            streams=RandomStreams(self.model.seed),
            n_jobs=self.n_jobs,
            n_training_only=len(rows) - len(held_out.data.y),
            **options,
        )

    def _add_training_rows(self, magnitudes: Array) -> tuple[Array, Array, Array]:
        """Return row indices, absolute residuals and raw predictions, the held-out rows' first.

        If the model hardly overfits, rows that no chain held out show the noise too.
        """
        held_out, training = self.out_of_fold, self.training
        if training.table is held_out.data.table and held_out.group is None:
            indices = np.flatnonzero(~np.isin(training.rows, held_out.data.rows))
            extra = training.take_rows(indices[:: 1 + len(indices) // _MAX_TRAINING_ROWS])
            if len(extra.y):
                raw = self.model.predict_raw_rows(extra.table, extra.rows)
                in_sample = residuals.cap_outliers(np.abs(extra.y - self.model.loss.predict(raw)))
                if (ratio := in_sample.mean() / magnitudes.mean()) > _MIN_IN_SAMPLE_RATIO:
                    magnitudes = np.append(magnitudes, in_sample / ratio)
                    return (
                        np.append(held_out.data.rows, extra.rows),
                        magnitudes,
                        np.hstack([held_out.raw, raw]),
                    )
        return held_out.data.rows, magnitudes, held_out.raw

    def _fit_gamma_model(
        self, rows: Array, target: Array, extra_columns: Array
    ) -> tuple[Model, Array]:
        return self._fit_auxiliary_model(
            rows,
            target,
            extra_columns,
            loss=repeat_loss(Tweedie(2.0), self.model.loss.n_targets),
            n_folds=min(_N_SCALE_FOLDS, self.out_of_fold.n_groups or _N_SCALE_FOLDS),
            l2=_SCALE_L2,
            n_iter_no_change=_SCALE_N_ITER_NO_CHANGE,
        )

    @property
    def _has_scale_rows(self) -> bool:
        return len(self.out_of_fold.data.y) >= _MIN_SCALE_ROWS and self.out_of_fold.n_groups != 1

    def _fit_scale_model(self, magnitudes: Array) -> FittedScale:
        """Fit a model of the absolute residuals ``magnitudes``."""
        magnitudes = residuals.cap_outliers(magnitudes)
        if not (self._has_scale_rows and magnitudes.any()):
            return None, np.zeros(len(magnitudes))
        rows, target, raw = self._add_training_rows(magnitudes)
        target = target + _SCALE_FLOOR_FRACTION * target.mean()
        scale_model, raw = self._fit_gamma_model(rows, target, raw)
        return _restore_slope(scale_model, raw[0], target[: len(magnitudes)])

    def fit_shared_scales(self) -> list[FittedScale]:
        """Fit the scales of all targets in one model, which takes most of a calibration's time."""
        data, raw, loss = self.out_of_fold.data, self.out_of_fold.raw, self.model.loss
        constant: FittedScale = None, np.zeros(len(data.y))
        if not self._has_scale_rows:
            return [constant] * loss.n_targets
        magnitudes = np.array(
            list(map(residuals.cap_outliers, np.abs(data.y - loss.predict(raw)).T))
        )
        means = magnitudes.mean(axis=1, keepdims=True)
        target = magnitudes + np.where(means > 0, _SCALE_FLOOR_FRACTION * means, 1)
        # Zeros take the place of each target's own raw predictions, so that no split uses them.
        model, log_scales = self._fit_gamma_model(data.rows, target.T, 0 * raw[:: loss.n_targets])
        return [
            _restore_slope(target_model, log_scales[i], target[i]) if means[i] else constant
            for i, target_model in enumerate(model.target_models)
        ]

    def _compute_scale_mismatch(self, scale_model: Model | None) -> Array | float:
        """Return the change of each row's log scale under the mean of all chains, with any sign.

        The scale model is fitted to single chains' predictions, and is applied to their mean. Where
        X fixes the target, the prediction itself determines the error, so the two scales differ.
        """
        held_out = self.out_of_fold
        if scale_model is None or held_out.n_chains == 1 or self.shared_scale:
            return 0.0
        table = RowSubset(held_out.data.table, held_out.data.rows)
        ensemble, chain = (
            scale_model.predict_raw(WidenedTable(table, raw))[0]
            for raw in (self.model.predict_raw(table), held_out.raw)
        )
        rng = RandomStreams(self.model.seed).create_generator(StreamId.CALIBRATION, 1)
        return (ensemble - chain) * rng.choice([-1, 1], len(table))

    def _fit_target_map(
        self, distribution: LatentDistribution, rng: np.random.Generator
    ) -> TargetMap:
        """Return the map that gives ``distribution`` the target's marginal distribution."""
        latent, data = replace(distribution, target_map=TargetMap()), self.out_of_fold.data
        n_samples = -(-_N_LATENT_SAMPLES // len(latent))
        levels = (np.arange(n_samples)[:, None] + rng.uniform(1e-9, 1, len(latent))) / n_samples
        low, high = latent.icdf([[EXTREME_LEVEL], [1 - EXTREME_LEVEL]])
        target_map = fit_target_map(
            data.y,
            data.get_weights(),
            lambda: latent.icdf(levels),
            (low.min(), high.max()),
            self._all_y,
            self.recent_extremes,
        )
        return replace(target_map, support=self.model.loss.support)

    def _fit_shape_model(
        self, distribution: LatentDistribution, rng: np.random.Generator
    ) -> tuple[Model | None, Array]:
        """Return the model, or None for a constant shape, and the out-of-fold coefficients."""
        held_out, loss = self.out_of_fold, shape.CosineLoss()
        zeros = np.zeros((shape.N_COSINES, len(distribution)))
        n_rows = min(len(distribution), 10 * (held_out.n_groups or np.inf))
        if n_rows < _MIN_SHAPE_ROWS or self.shared_scale:
            return None, zeros
        levels = ndtr(distribution.draw_target_scores(held_out.data.y, rng))
        extra_columns = np.vstack([held_out.raw, distribution.log_scale])
        shape_model, raw = self._fit_auxiliary_model(
            held_out.data.rows,
            levels,
            extra_columns,
            loss=loss,
            n_folds=_N_SHAPE_FOLDS,
            l2=_SHAPE_L2,
            n_iter_no_change=_SHAPE_N_ITER_NO_CHANGE,
        )
        gains = loss.value(levels, zeros) - loss.value(levels, raw)
        if gains.mean() <= _MIN_SHAPE_SIGNIFICANCE * gains.std() / np.sqrt(len(gains)):
            return None, zeros
        # As for the scale, a slope restores what early stopping has shrunk.
        cosines = -loss.derivatives(levels, zeros)[0]
        slope = float(np.clip((raw * cosines).sum() / (raw**2).sum(), *_SLOPE_RANGE))
        return apply_raw_map(shape_model, slope, np.zeros(len(raw))), slope * raw
