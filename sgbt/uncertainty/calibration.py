"""Everything that an estimator stores about its errors, and how it is fitted and applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.data.dataset import Dataset
from sgbt.data.table import RowSubset, Table
from sgbt.model.ensemble import Model, apply_raw_map, map_row_blocks
from sgbt.uncertainty import sets
from sgbt.uncertainty.conformal import ConformalModel, tabulate_scores
from sgbt.uncertainty.cross_validation import OutOfFoldPredictions, wrap_validation_predictions
from sgbt.uncertainty.distance import MAX_CLUSTERS, DistanceModel
from sgbt.uncertainty.distribution import (
    MultiTargetDistribution,
    PredictiveDistribution,
    draw_scores_between,
)
from sgbt.uncertainty.latent import LatentDistribution
from sgbt.uncertainty.novelty import NoveltyModel, compute_output_stddevs, predict_latent_outputs
from sgbt.uncertainty.parametric import ParametricTrainer, center_on_median, needs_family
from sgbt.uncertainty.probabilities import fit_raw_map, map_raw
from sgbt.uncertainty.quantiles import NotCalibratedError
from sgbt.uncertainty.regression import (
    DistributionModel,
    DistributionTrainer,
    FittedScale,
    create_normal_model,
)
from sgbt.uncertainty.shift import Experiment, Shift, estimate_category_shifts, fit_added_error
from sgbt.uncertainty.statistics import HeldOutRows, RowSource, estimate_locally

_NOT_CALIBRATED = (
    "This model has no held-out rows to calibrate on: it was fitted with early_stopping=False and "
    "one chain, on too few rows or groups, or warm-started on other rows, or it was imported. Call "
    "calibrate(X, y) with rows that it has not seen, or refit with the defaults."
)
# Enough rows to estimate a variance to a few percent.
_MAX_SAMPLE_ROWS = 2048
# Stochastic expectation maximisation needs this many draws if most rows are censored.
_N_IMPUTATIONS = 20
# From this many rows, a first ``calibrate`` can spare half of them to fit the distribution's parts.
_MIN_SPLIT_ROWS = 400


@dataclass(frozen=True, kw_only=True, slots=True)
class Calibration:
    novelty: NoveltyModel | None = None
    # A digest of each chain's rows, by which a warm start knows if they are the same.
    fold_digest: str = ""
    validation_fraction: float = 0.0  # The same for a federated fit, which holds out rows by hash.
    conformal: ConformalModel = field(default_factory=ConformalModel)
    shifts: tuple[Shift, ...] = ()
    # Regressors: the training residuals' variance in units of the loss's, the held-out errors, and
    # each constrained column with its direction.
    dispersion: float = 1.0
    distribution_model: DistributionModel | None = None
    monotonic_cst: tuple[tuple[int, int], ...] = ()
    # Classifiers: the class weights of training, and the map of the last ``calibrate``. Sets undo
    # it, because their guarantee needs scores that do not depend on the calibration rows.
    class_weights: Array | None = None
    last_slope: float = 1.0
    last_shift: Array | None = None
    # With several targets, each one's calibration. It uses the common ``novelty``, whose outputs
    # are in multiples of its ``output_unit``.
    targets: tuple[Calibration, ...] = ()
    output_unit: float = 1.0


@dataclass(frozen=True, slots=True)
class CalibratedModel:
    model: Model
    calibration: Calibration
    n_jobs: int | None

    @property
    def _distance_model(self) -> DistanceModel | None:
        novelty = self.calibration.novelty
        return None if novelty is None else novelty.distance_model

    def split_targets(self) -> list[CalibratedModel]:
        """Return a model of each target. Their raw predictions are ``raw[index::n_targets]``."""
        if self.model.loss.n_targets == 1:
            return [self]
        calibration = self.calibration
        targets = calibration.targets or (calibration,) * self.model.loss.n_targets
        return [
            CalibratedModel(model, replace(target, novelty=calibration.novelty), self.n_jobs)
            for model, target in zip(self.model.target_models, targets, strict=True)
        ]

    def _update_targets(
        self, update: Callable[[CalibratedModel, int], CalibratedModel]
    ) -> CalibratedModel:
        """Apply ``update``, which must not change the trees, to each of several targets."""
        targets = (update(target, index) for index, target in enumerate(self.split_targets()))
        return self._update(
            targets=tuple(replace(target.calibration, novelty=None) for target in targets)
        )

    def measure_outputs(self, data: Dataset) -> CalibratedModel:
        """Record the spread of the outputs and of the training residuals of a regressor."""
        loss = self.model.loss
        if loss.is_classification or loss.is_censored:
            return self
        sample = data.take_rows(slice(None, None, 1 + len(data.y) // _MAX_SAMPLE_ROWS))
        raw = self.model.predict_raw_rows(sample.table, sample.rows)
        with np.errstate(over="ignore"):
            squares = ((sample.y - loss.predict(raw)) ** 2 / loss.variance(raw)).clip(max=1e290)
        variances = np.average(squares, axis=0, weights=sample.weight).reshape(-1)
        dispersions = np.where(loss.is_log_likelihood, 1.0, variances).tolist()
        if loss.n_targets == 1:
            return self._update(dispersion=dispersions[0])
        outputs = predict_latent_outputs(self.model, sample.table, sample.rows)
        units = compute_output_stddevs(outputs).tolist()
        return self._update_targets(
            lambda target, i: target._update(dispersion=dispersions[i], output_unit=units[i])
        )

    def predict_joint_distribution(self, table: Table, raw: Array) -> PredictiveDistribution:
        """Return the distributions of all targets."""
        targets = self.split_targets()
        parts = [
            target.predict_distribution(table, raw[index :: len(targets)])
            for index, target in enumerate(targets)
        ]
        return parts[0] if len(parts) == 1 else MultiTargetDistribution(parts)

    def compute_distance_variance(self, table: Table, ignores_constrained: bool = False) -> Array:
        """Return the squared error due to distance, in units of the output's variance."""
        calibration, distance_model = self.calibration, self._distance_model
        if distance_model is None:
            return np.zeros(len(table))
        columns, constrained = distance_model.columns, list(dict(calibration.monotonic_cst))

        def compute_block(rows: slice) -> Array:
            values = table.get_block(columns, rows)
            values[np.isin(columns, constrained) & ignores_constrained] = np.nan
            # The time past the training rows has its own calibration.
            for shift in calibration.shifts:
                if shift.last_time is not None:
                    values[columns == shift.column] = values[columns == shift.column].clip(
                        max=shift.last_time
                    )
            return distance_model.compute_relative_variance(values)

        return map_row_blocks(compute_block, (len(table), MAX_CLUSTERS), self.n_jobs)

    def compute_added_stddevs(self, table: Table, log_scale: Array, is_monotone: bool) -> Array:
        """Return the error of rows unlike the held-out ones, below and above, shape (2, n_rows)."""
        calibration, distance_model = self.calibration, self._distance_model
        stddevs = np.sqrt(self.compute_distance_variance(table, is_monotone))[None].repeat(
            2, axis=0
        )
        if distance_model is not None and not self.model.loss.is_classification:
            stddevs *= distance_model.output_stddev * calibration.output_unit
        by_column: dict[int, Array] = {}
        for shift in calibration.shifts:
            added = shift.compute_stddevs(table, log_scale)
            if is_monotone and (direction := dict(calibration.monotonic_cst).get(shift.column)):
                # Only a side that moves in the constrained direction may grow with time.
                added[int(direction < 0) if shift.last_time is not None else slice(None)] = 0
            # A sorted identifier has two shifts, which measure the same error.
            by_column[shift.column] = np.maximum(by_column.get(shift.column, 0), added)
        return reduce(np.hypot, by_column.values(), stddevs)

    def predict_distribution(
        self, table: Table, raw: Array, adds_error: bool = True
    ) -> LatentDistribution:
        distribution_model, conformal = (
            self.calibration.distribution_model,
            self.calibration.conformal,
        )
        if distribution_model is None:
            raise NotCalibratedError(_NOT_CALIBRATED)
        distribution = distribution_model.predict_distribution(table, raw, self.model, self.n_jobs)
        if conformal.trackers or conformal.tables[0][0] is not None:
            adjust_scores = partial(conformal.adjust_scores, conformal.find_subgroups(table))
            distribution = replace(distribution, adjust_scores=adjust_scores)
        if (
            adds_error
            and (stddevs := self.compute_added_stddevs(table, distribution.log_scale, True)).any()
        ):
            distribution = replace(distribution, extra_stddev=stddevs)
        return distribution

    def check_levels(self, levels: Array) -> None:
        """Raise a `NotCalibratedError` unless enough held-out rows support ``levels``."""
        # All targets have the same rows.
        calibration = (*self.calibration.targets, self.calibration)[0]
        if calibration.distribution_model is None:
            raise NotCalibratedError(_NOT_CALIBRATED)
        residual_scores = calibration.distribution_model.residual_model.overall
        (calibration.conformal.tables[0][0] or residual_scores).check_levels(levels)

    def check_confidence_level(self, confidence_level: float) -> None:
        """Raise a `NotCalibratedError` unless the intervals or sets exist at that level."""
        if (table := self.calibration.conformal.tables[0][0]) and self.model.loss.is_classification:
            table.check_levels(np.minimum([1 - confidence_level], table.levels[-1]))
        else:
            self.check_levels((1 + confidence_level * np.array([-1, 1])) / 2)

    @property
    def has_exact_sets(self) -> bool:
        """Whether the thresholds of sets are stored scores, as the conformal guarantee needs."""
        conformal = self.calibration.conformal
        has_guarantee = self.calibration.last_shift is not None or bool(conformal.columns)
        return has_guarantee and not conformal.trackers

    def predict_sets(self, table: Table, confidence_level: float, class_conditional: bool) -> Array:
        conformal, shifts = self.calibration.conformal, self.calibration.shifts
        self.check_confidence_level(confidence_level)
        probabilities = self._predict_set_probabilities(table)
        is_exact = self.has_exact_sets
        return sets.compute_prediction_sets(
            probabilities, conformal, shifts, table, confidence_level, class_conditional, is_exact
        )

    def _predict_set_probabilities(self, table: Table) -> Array:
        return self.model.loss.predict(self.predict_set_raw(table))

    def predict_set_raw(self, table: Table) -> Array:
        """Return the raw predictions that sets use: those before the last ``calibrate``."""
        calibration = self.calibration
        if calibration.conformal.tables[0][0] is None:
            raise NotCalibratedError(_NOT_CALIBRATED)
        raw = self.model.predict_raw(table, self.n_jobs)
        if calibration.last_shift is not None:
            slope, offset = 1 / calibration.last_slope, self.model.offset
            shift = -slope * calibration.last_shift
            raw = map_raw(raw, slope, shift, offset.compute_values(table, slice(None)))
        return raw

    def fit_out_of_fold(
        self,
        held_out: OutOfFoldPredictions,
        training: Dataset,
        experiments: list[Experiment],
        adjusts_probabilities: bool,
        shared_scale: FittedScale | None = None,
    ) -> CalibratedModel:
        """Calibrate a model that has just been trained on ``training``."""
        if self.model.loss.n_targets > 1:
            trainer = self._create_trainer(held_out, training)
            scales = [] if needs_family(self.model) else trainer.fit_shared_scales()
            return self._update_targets(
                lambda target, index: target.fit_out_of_fold(
                    held_out.select_target(index),
                    training.select_target(index),
                    [experiment.select_target(index) for experiment in experiments],
                    adjusts_probabilities,
                    scales[index] if scales else None,
                )
            )
        if self.model.loss.is_classification:
            fitted, shifts = self._fit_classifier(held_out, experiments, adjusts_probabilities)
            units = 1.0, 1.0
        else:
            fitted, distribution = self._fit_distribution(
                held_out, training, experiments, shared_scale
            )
            if self.calibration.conformal.columns:
                fitted = fitted._tabulate_targets(held_out.data, distribution, held_out.n_groups)
            shifts = list(map(fitted._fit_added_error, experiments))
            units = fitted._get_error_unit(distribution)
        return fitted._update(shifts=estimate_category_shifts(self.model, training, shifts, units))

    def _fit_added_error(self, experiment: Experiment) -> Shift:
        shift, table = experiment.shift, experiment.data.table
        distributions = [self.predict_distribution(table, experiment.raw, False)]
        if shift.last_time is not None:
            # Real forecasts start from the last time, where the scale may be far smaller.
            times = {shift.column: np.full(len(table), shift.last_time)}
            table = RowSubset(table, np.arange(len(table)), times)
            distributions.append(
                self.predict_distribution(table, self.model.predict_raw(table), False)
            )
        return fit_added_error(experiment, distributions)

    def _fit_classifier(
        self,
        held_out: OutOfFoldPredictions,
        experiments: list[Experiment],
        adjusts_probabilities: bool,
    ) -> tuple[CalibratedModel, list[Shift]]:
        loss, slope, shift = self.model.loss, 1.0, np.zeros(len(held_out.raw))
        if adjusts_probabilities:
            slope, shift = fit_raw_map(loss, held_out.raw, held_out.data)
        raw = map_raw(held_out.raw, slope, shift, held_out.data.offset)
        conformal = self._tabulate_classes(
            held_out.data, raw, held_out.n_groups
        ).calibration.conformal
        overall, *subgroups = conformal.tables
        overall = sets.stabilize_class_tables(
            overall, loss.predict(raw), held_out.data.get_weights()
        )
        shifts = []
        for experiment in experiments:
            # The auxiliary chains' errors count at the confidence that the model has.
            deviations = experiment.raw - experiment.raw.mean(axis=1, keepdims=True)
            variance = slope**2 * self.model.predict_raw(experiment.data.table).var(axis=1).mean()
            factor = np.sqrt(variance / (np.mean(deviations**2) or 1))
            sharpened = experiment.raw + max(factor - 1, 0) * deviations
            scores = self._compute_class_scores(experiment.data, sharpened)
            tables = tabulate_scores(*scores, experiment.n_groups)
            shifts.append(replace(experiment.shift, class_tables=tables))
        fitted = self._update(conformal=replace(conformal, tables=(overall, *subgroups)))
        return replace(fitted, model=apply_raw_map(self.model, slope, shift)), shifts

    def _get_error_unit(self, held_out: LatentDistribution) -> tuple[float, float]:
        """Return the standard deviation of the output, and a typical row's scale."""
        stddev = self._distance_model.output_stddev if self._distance_model else 1.0
        return stddev * self.calibration.output_unit, float(np.exp(np.median(held_out.log_scale)))

    def calibrate_on_new_rows(self, data: Dataset) -> CalibratedModel:
        """Apply split conformal prediction: only the scores' ranks depend on ``data``."""
        if self.model.loss.n_targets > 1:
            return self._update_targets(
                lambda target, index: target.calibrate_on_new_rows(data.select_target(index))
            )
        table = RowSubset(data.table, data.rows)
        data = self.model.offset.attach_values(Dataset.from_table(table, data.y, data.weight))
        loss, raw = self.model.loss, self.model.predict_raw(table, self.n_jobs)
        if loss.is_classification:
            slope, shift = fit_raw_map(loss, raw, data)
            fitted = self._tabulate_classes(data, raw, None)._update(
                last_slope=slope, last_shift=shift
            )
            return replace(fitted, model=apply_raw_map(self.model, slope, shift))
        fitted, is_new = self._admit_targets(data.y), self.calibration.distribution_model is None
        if loss.is_censored:
            # A censored row has no rank, so the scores' quantiles are estimated anew.
            held_out = wrap_validation_predictions(data, raw)
            fitted, distribution = self._fit_distribution(held_out, data)
            if self.calibration.conformal.columns:
                return fitted._tabulate_targets(data, distribution, None)
            return fitted._update(conformal=ConformalModel())
        if is_new and len(data.y) < _MIN_SPLIT_ROWS and needs_family(self.model):
            fitted = self._fit_distribution(wrap_validation_predictions(data, raw), data)[0]
        elif is_new and len(data.y) < _MIN_SPLIT_ROWS:
            stddev = np.sqrt(self.calibration.dispersion * loss.variance(raw).mean())
            stddev = max(stddev, 0.01 * self.model.chains[0].scaling.spread)
            fitted = self._update(distribution_model=create_normal_model(stddev))
        elif is_new:
            first, second = np.array_split(self._create_generator().permutation(len(data.y)), 2)
            held_out = wrap_validation_predictions(data.take_rows(first), raw[:, first])
            return self._fit_distribution(held_out, held_out.data)[0].calibrate_on_new_rows(
                data.take_rows(second)
            )
        distribution = replace(fitted.predict_distribution(table, raw), adjust_scores=None)
        return fitted._tabulate_targets(data, distribution, None)

    def observe_outcomes(self, table: Table, y: Array) -> CalibratedModel:
        """Apply adaptive conformal inference to rows in the order of their occurrence."""
        if self.model.loss.n_targets > 1:
            return self._update_targets(lambda target, i: target.observe_outcomes(table, y[:, i]))
        conformal, shifts = self.calibration.conformal, self.calibration.shifts
        if self.model.loss.is_classification:
            probabilities = self._predict_set_probabilities(table)
            return self._update(
                conformal=sets.observe_classes(probabilities, y, conformal, shifts, table)
            )
        static = self._admit_targets(y)._update(conformal=replace(conformal, trackers=()))
        distribution = static.predict_distribution(
            table, self.model.predict_raw(table, self.n_jobs)
        )
        # The tracker's state makes the draws within point masses differ between updates.
        state = conformal.trackers[0].recent_scores.view(np.uint32) if conformal.trackers else [0]
        scores = distribution.draw_target_scores(y, np.random.default_rng(state))
        return static._update(conformal=conformal.observe_scores(scores, []))

    def _update(self, **fields: Any) -> CalibratedModel:
        return replace(self, calibration=replace(self.calibration, **fields))

    def _create_generator(self) -> np.random.Generator:
        return RandomStreams(self.model.seed).create_generator(StreamId.CALIBRATION, 3)

    def _admit_targets(self, y: Array) -> CalibratedModel:
        if (model := self.calibration.distribution_model) is None:
            return self
        family = model.family and model.family.admit_targets(y)
        target_map = model.target_map.admit_targets(y)
        return self._update(distribution_model=replace(model, target_map=target_map, family=family))

    def _fit_distribution(
        self,
        held_out: OutOfFoldPredictions,
        training: Dataset,
        experiments: Sequence[Experiment] = (),
        shared_scale: FittedScale | None = None,
    ) -> tuple[CalibratedModel, LatentDistribution]:
        """Return the fitted model, and the held-out rows' distributions."""
        if needs_family(self.model):
            return self._fit_family(held_out)
        extremes = [item.shift.find_recent_extremes(training) for item in experiments]
        distribution_model, distribution = replace(
            self._create_trainer(held_out, training),
            recent_extremes=tuple(np.concatenate([[], *extremes])),
            shared_scale=shared_scale,
        ).fit_distribution()
        return self._update(distribution_model=distribution_model), distribution

    def _create_trainer(
        self, held_out: OutOfFoldPredictions, training: Dataset
    ) -> DistributionTrainer:
        return DistributionTrainer(
            model=self.model,
            out_of_fold=held_out,
            training=training,
            constrained_columns=tuple(dict(self.calibration.monotonic_cst)),
            n_jobs=self.n_jobs,
        )

    def _fit_family(
        self, held_out: OutOfFoldPredictions
    ) -> tuple[CalibratedModel, LatentDistribution]:
        data, loss = held_out.data, self.model.loss
        trainer = ParametricTrainer(
            loss=loss,
            scaling=self.model.chains[0].scaling,
            is_monotone=bool(self.calibration.monotonic_cst),
        )
        uniforms = self._create_generator().random(len(data.y))
        rows = HeldOutRows(
            loss,
            data.y,
            held_out.raw,
            data.offset,
            uniforms,
            RowSource(self.model, data.table, data.rows),
        )
        estimation = trainer.estimate_distribution()
        fitted = estimate_locally(estimation, rows, data.get_weights(), held_out.n_groups)
        assert fitted is not None
        table = RowSubset(data.table, data.rows)
        distribution = fitted.predict_distribution(table, held_out.raw, self.model, self.n_jobs)
        model, fitted = center_on_median(self.model, fitted)
        return replace(self._update(distribution_model=fitted), model=model), distribution

    def _tabulate_targets(
        self, data: Dataset, distribution: LatentDistribution, n_groups: int | None
    ) -> CalibratedModel:
        rng, conformal = self._create_generator(), self.calibration.conformal
        bounds, table = distribution.find_score_range(data.y), RowSubset(data.table, data.rows)
        scores = draw_scores_between(bounds[0], bounds[1], rng.random(len(data.y)))
        conformal = conformal.refit_tables(data, scores, 0, n_groups)
        for _ in range(_N_IMPUTATIONS * self.model.loss.is_censored):
            scores = conformal.draw_scores(table, bounds, rng)
            conformal = conformal.refit_tables(data, scores, 0, n_groups)
        return self._update(conformal=conformal)

    def _compute_class_scores(self, data: Dataset, raw: Array) -> tuple[Dataset, Array, int]:
        """Return the rows without class weights, their scores, and the number of classes."""
        if (class_weights := self.calibration.class_weights) is not None:
            data = replace(data, weight=data.get_weights() / class_weights[data.y])
        probabilities = self.model.loss.predict(raw)
        return data, probabilities[np.arange(len(data.y)), data.y], probabilities.shape[1]

    def _tabulate_classes(self, data: Dataset, raw: Array, n_groups: int | None) -> CalibratedModel:
        conformal = self.calibration.conformal
        return self._update(
            conformal=conformal.refit_tables(*self._compute_class_scores(data, raw), n_groups)
        )
