"""Calibrate a federated model, and summarise its training rows for novelty scores, from sums."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sgbt._utils.random import StreamId
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.messages import NO_BINS, RowStatisticRequest
from sgbt.federated.server.job import TrainingJob
from sgbt.federated.server.session import SubProtocol
from sgbt.losses.multi_target import get_target_loss, split_scaling
from sgbt.model.ensemble import Model, apply_raw_map
from sgbt.uncertainty.calibration import CalibratedModel, Calibration
from sgbt.uncertainty.class_statistics import ClassCalibration, estimate_class_calibration
from sgbt.uncertainty.conformal import ConformalModel
from sgbt.uncertainty.novelty_statistics import (
    N_NOISY_TREES,
    add_presence_encodings,
    estimate_novelty,
)
from sgbt.uncertainty.parametric import ParametricTrainer, center_on_median
from sgbt.uncertainty.statistics import Estimation, Total

# The part of a private fit's calibration budget that novelty scores take.
_NOVELTY_FRACTION = 0.2
# Novelty scores are fitted to a sample, which bounds their time.
_MAX_NOVELTY_ROWS, _MAX_NOISY_NOVELTY_ROWS = 4096, 100_000
# A noisy count can be told from 0 above this many standard deviations.
_SIGNIFICANT_STDDEVS = 2.0
# A unit's held-out rows count in full up to this multiple of their expected number.
_HELD_OUT_ROWS_MARGIN = 1.5


@dataclass(frozen=True, kw_only=True)
class CalibrationBudget:
    """The ``fraction`` of a private fit's budget for calibration, and the limits of one unit."""

    fraction: float
    rows_per_unit: float
    weight_bound: float


@dataclass(frozen=True)
class _Requester:
    """Converts an estimation's statistics to requests, each of which spends ``budget``."""

    job: TrainingJob
    rows_per_weight: float
    budget: CalibrationBudget | None = None

    def compute_noise_stddev(self, max_row_norm: float) -> tuple[float | None, float | None]:
        """Return the clipping bound and the noise."""
        accountant, budget = self.job.session.accountant, self.budget
        if accountant is None or budget is None:
            return None, None
        bound = max_row_norm * budget.rows_per_unit * budget.weight_bound
        return bound, accountant.compute_noise_stddev(bound, budget.fraction)

    def run_estimation[Result](
        self, estimation: Estimation[Result], **fields: Any
    ) -> SubProtocol[Result]:
        total: Any = None
        while True:
            try:
                statistic = estimation.send(total)
            except StopIteration as stop:
                return stop.value
            bound, noise = self.compute_noise_stddev(statistic.max_row_norm)
            sums = yield RowStatisticRequest.from_statistic(
                statistic,
                clipping_bound=bound,
                noise_stddev=noise,
                max_rows_per_unit=self.budget and self.budget.rows_per_unit,
                **fields,
            )
            factor = self.rows_per_weight
            total = Total(sums / FIXED_POINT_SCALE * factor, (noise or 0.0) * factor)


def _plan_estimations(
    job: TrainingJob, model: Model, is_non_negative: tuple[bool, ...], n_noisy_rows: float | None
) -> tuple[list[Estimation[Any]], int]:
    """Return an estimation for each target, and its number of statistics under privacy."""
    loss, scaling = get_target_loss(job.loss), model.chains[0].scaling
    if loss.is_classification:
        arguments = job.config.class_weights, bool(model.offset.terms), n_noisy_rows is not None
        return [estimate_class_calibration(loss, *arguments)], 1 + (loss.n_outputs > 1)
    trainers = [
        ParametricTrainer(
            loss=loss,
            scaling=target_scaling,
            is_monotone=bool(_get_monotonic_cst(job)),
            is_non_negative=flag,
            n_noisy_rows=n_noisy_rows,
        )
        for target_scaling, flag in zip(
            split_scaling(scaling, job.loss.n_targets), is_non_negative, strict=True
        )
    ]
    return [item.estimate_distribution() for item in trainers], 1 + trainers[0].needs_summary


def _get_monotonic_cst(job: TrainingJob) -> tuple[tuple[int, int], ...]:
    return job.settings.list_monotonic_columns(
        job.schema.names, job.config.schema.columns, job.loss
    )


def _apply_results(job: TrainingJob, model: Model, results: list[Any]) -> tuple[Model, Calibration]:
    calibration = Calibration(
        monotonic_cst=_get_monotonic_cst(job),
        class_weights=job.config.class_weights,
        validation_fraction=job.config.validation_fraction,
    )
    if not results or results[0] is None:
        return model, calibration
    if isinstance(result := results[0], ClassCalibration):
        model = apply_raw_map(model, result.slope, np.full(job.loss.n_outputs, result.shift))
        return model, replace(calibration, conformal=ConformalModel(tables=(result.tables,)))
    if len(results) > 1:
        targets = tuple(replace(calibration, distribution_model=item) for item in results)
        return model, replace(calibration, targets=targets)
    model, fitted = center_on_median(model, result)
    return model, replace(calibration, distribution_model=fitted)


def calibrate_model(
    job: TrainingJob,
    model: Model,
    total_weight: float,
    n_rows: float,
    is_non_negative: tuple[bool, ...],
    budget: CalibrationBudget | None = None,
) -> CalibratedModel:
    """Calibrate on the validation clients, or on the held-out rows or, with ``budget``, on any.

    Under privacy, a model hardly depends on one row, so its training rows can stand for new ones.
    """
    session, validation, bins = job.session, job.validation_session, job.config.layout.bins
    chain = add_presence_encodings(model.chains[0], model)
    session.config = replace(job.config, chain=chain, category_dropout=(), **NO_BINS)
    session.trees = ()
    fraction, n_targets = job.config.validation_fraction, job.loss.n_targets
    rows_per_weight, is_noisy = n_rows / total_weight, budget is not None and not validation

    n_noisy_rows = n_rows * (fraction or 1) if is_noisy else None
    estimations, n_statistics = _plan_estimations(job, model, is_non_negative, n_noisy_rows)
    requester = novelty_requester = _Requester(job, 1.0 if validation else rows_per_weight)
    if budget is not None:
        novelty_budget = replace(budget, fraction=budget.fraction * _NOVELTY_FRACTION / 2)
        novelty_requester = _Requester(job, rows_per_weight, novelty_budget)
    if budget is not None and is_noisy:
        held_out_budget = replace(
            budget,
            fraction=budget.fraction * (1 - _NOVELTY_FRACTION) / (n_statistics * n_targets),
            rows_per_unit=max(
                1.0, budget.rows_per_unit * min(1, _HELD_OUT_ROWS_MARGIN * fraction or 1)
            ),
        )
        requester = _Requester(job, rows_per_weight, held_out_budget)

    noise = novelty_requester.compute_noise_stddev(N_NOISY_TREES**0.5)[1] or 0.0
    min_count = max(
        job.config.support_rule.min_support, _SIGNIFICANT_STDDEVS * noise * rows_per_weight
    )
    rng = job.streams.create_generator(StreamId.NOVELTY)
    row_fraction = min(1.0, (_MAX_NOISY_NOVELTY_ROWS if budget else _MAX_NOVELTY_ROWS) / n_rows)
    novelty = estimate_novelty(model, bins, n_rows * row_fraction, min_count, bool(budget), rng)
    subprotocols: dict[Any, SubProtocol[Any]] = {
        index: requester.run_estimation(estimation, target=index)
        for index, estimation in enumerate(estimations)
        if validation or fraction or is_noisy
    }
    results = {}
    if validation is not None:
        validation.config, validation.trees = session.config, ()
        n_validation_rounds = len(validation.history)
        results, subprotocols = validation.run_subprotocols(subprotocols, stage="calibration"), {}
        session.history += validation.history[n_validation_rounds:]
    subprotocols[None] = novelty_requester.run_estimation(
        novelty, uses_all_rows=True, row_fraction=row_fraction
    )
    results |= session.run_subprotocols(subprotocols, stage="calibration")
    novelty_model = results.pop(None)
    model, calibration = _apply_results(job, model, [results[index] for index in sorted(results)])
    return CalibratedModel(model, replace(calibration, novelty=novelty_model), None)
