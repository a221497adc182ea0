"""The first and last releases of a private fit, which both private algorithms share."""

from dataclasses import dataclass, replace

import numpy as np

from sgbt.boosting.balancing import needs_balancing
from sgbt.data.table import Column
from sgbt.federated.algorithms import budget_allocation, private_statistics
from sgbt.federated.algorithms.private_statistics import GaussianMechanism
from sgbt.federated.options import Feature
from sgbt.federated.server.balancing import BALANCING_BUDGET_FRACTION, balance_privately
from sgbt.federated.server.calibration import CalibrationBudget, calibrate_model
from sgbt.federated.server.features import index_features, merge_columns
from sgbt.federated.server.job import TrainingJob
from sgbt.losses import BinaryLogLoss, SquaredError
from sgbt.losses.multi_target import get_target_loss
from sgbt.model.ensemble import Chain
from sgbt.privacy.ledger import PrivacyAccountant
from sgbt.uncertainty.calibration import CalibratedModel

# Clipping bounds are far smaller, so this only keeps a row's values from overflowing first.
_MAX_ROW_VALUE = 1e3
# The target's histogram has about the root of the signal-to-noise ratio as its number of bins.
_TARGET_BIN_RANGE = (8, 1024)
# With clients as units, their sizes and gradient norms are released as well as the target.
_N_CLIENT_LEVEL_RELEASES = 3
# Up to this mu, about epsilon 5, a private model is as accurate on new rows as on its own.
_MAX_IN_SAMPLE_MU, _VALIDATION_FRACTION = 1.0, 0.1
_MIN_EXPOSURE_RATIO = 0.01


@dataclass(frozen=True, slots=True)
class DerivativeBounds:
    """Clipping bounds on L2 norms."""

    row_gradient: float
    unit_gradient: float
    row_hessian: float | None  # None if the Hessians are the counts.
    scales_rows: bool  # As in `ColumnStatisticsRequest`.


@dataclass(frozen=True)
class PrivateFit:
    """A job whose config has the initial chain, with the budget and bounds for its releases."""

    job: TrainingJob
    accountant: PrivacyAccountant
    features: dict[int, Feature]
    mechanism: GaussianMechanism
    budget: budget_allocation.BudgetAllocation
    bounds: DerivativeBounds
    n_units: int
    total_weight: float
    calibration_fraction: float

    def finish_model(self, chain: Chain) -> CalibratedModel:
        job, mechanism, model = self.job, self.mechanism, self.job.create_model(chain)
        if needs_balancing(job.loss):
            max_unit_weight = mechanism.rows_per_unit * mechanism.weight_bound
            model = balance_privately(job.session, model, max_unit_weight)
        budget = CalibrationBudget(
            fraction=self.calibration_fraction,
            rows_per_unit=mechanism.rows_per_unit,
            weight_bound=mechanism.weight_bound,
        )
        ranges = job.settings.target.get_ranges(job.loss.n_targets)
        is_non_negative = tuple(low == 0 for low, _ in ranges)
        n_rows = self.total_weight / mechanism.weight_bound
        return calibrate_model(job, model, self.total_weight, n_rows, is_non_negative, budget)


def initialize_private_fit(job: TrainingJob) -> PrivateFit:
    session, loss, accountant = job.session, job.loss, job.session.accountant
    assert accountant is not None
    features = index_features(job.settings.features, job.schema)
    columns = [Column("empty")] * len(job.schema.columns)
    for index, feature in features.items():
        columns[index] = feature.create_column()
    # A fit with more budget than this can overfit, so it is calibrated on held-out rows.
    holds_out_rows = accountant.report.mu > _MAX_IN_SAMPLE_MU and job.validation_session is None
    rows_are_units = accountant.report.units_are_rows
    session.config = job.create_empty_config(
        merge_columns(columns, job.initial_model),
        max_row_value=_MAX_ROW_VALUE,
        rows_are_units=rows_are_units,
        validation_fraction=_VALIDATION_FRACTION * holds_out_rows,
    )
    offset_features = {index: features.pop(index) for index in job.config.offset.columns}
    if not features:
        raise ValueError(
            "features has no column to split on. Declare one with n_questions above 0."
        )
    n_units = session.aggregator.n_rows if rows_are_units else session.aggregator.n_clients
    mu, rows_per_unit = accountant.mu_per_site, 1.0
    fraction = budget_allocation.compute_initialization_fraction(n_units, mu)
    if not rows_are_units:
        fraction /= _N_CLIENT_LEVEL_RELEASES
        rows_per_unit = private_statistics.learn_rows_per_client(session, fraction)
    mechanism = GaussianMechanism(session, rows_per_unit, float(job.settings.weight_bound))
    calibration = budget_allocation.compute_calibration_fraction(n_units, mu, holds_out_rows)
    reserved = BALANCING_BUDGET_FRACTION * needs_balancing(loss) + calibration
    budget = budget_allocation.divide_budget(n_units, mu, len(features), rows_per_unit, reserved)
    snr = budget.signal_to_noise_ratio
    total_weight = _learn_baseline(job, mechanism, offset_features, snr, fraction)
    bounds = _learn_bounds(job, mechanism, snr, fraction)
    return PrivateFit(
        job, accountant, features, mechanism, budget, bounds, n_units, total_weight, calibration
    )


def _bound_summaries(
    job: TrainingJob, offset_features: dict[int, Feature]
) -> list[tuple[float, float]]:
    """Return the range of `Loss.summarize_target` for each target, from the declared bounds."""
    offsets = np.full(2, -job.config.offset.center)
    for term in job.config.offset.terms:
        low, high = offset_features[term.column].numeric_bounds or (0, 0)
        # An exposure may be declared to start at 0, which has no logarithm.
        low = max(low, _MIN_EXPOSURE_RATIO * high) if term.is_exposure else low
        offsets += term.transform_values(np.array([low, high]))
    ranges = []
    for low, high in job.settings.target.get_ranges(job.loss.n_targets):
        y = np.array([[high, np.inf], [high, high]] if job.loss.is_censored else [low, high])
        values = get_target_loss(job.loss).summarize_target(y.repeat(2, 0), np.tile(offsets, 2))
        ranges.append((float(values.min()), float(values.max())))
    return ranges


def _learn_baseline(
    job: TrainingJob,
    mechanism: GaussianMechanism,
    offset_features: dict[int, Feature],
    snr: float,
    fraction: float,
) -> float:
    """Put the offset, initial chain and class weights in the config. Return the total weight."""
    class_weights, n_bins = None, int(np.clip(snr**0.5, *_TARGET_BIN_RANGE))
    fraction /= job.loss.n_targets + len(offset_features)
    bounds = {index: item.numeric_bounds or (0, 1) for index, item in offset_features.items()}
    if bounds and job.initial_model is None:
        columns = private_statistics.learn_distributions(mechanism, bounds, fraction, n_bins)
        offset = job.config.offset.fit_center(job.loss, columns.__getitem__)
        job.session.config = replace(job.config, offset=offset)
    if n_classes := len(job.schema.classes):
        weights = private_statistics.learn_class_totals(mechanism, n_classes, fraction)
        if (class_weights := job.compute_class_weights(weights)) is not None:
            # No row may have a weight above the bound that the noise is calibrated to.
            class_weights = class_weights / class_weights.max()
            weights = weights * class_weights
        summaries = [(np.arange(n_classes), weights)]
    else:
        ranges = {(i,): item for i, item in enumerate(_bound_summaries(job, offset_features))}
        summaries = [
            *private_statistics.learn_distributions(mechanism, ranges, fraction, n_bins).values()
        ]
    chain = job.create_initial_chain(summaries)
    job.session.config = replace(job.config, chain=chain, class_weights=class_weights)
    return float(np.mean([weights.sum() for _, weights in summaries]))


def _learn_bounds(
    job: TrainingJob, mechanism: GaussianMechanism, snr: float, fraction: float
) -> DerivativeBounds:
    row_gradient, row_hessian = budget_allocation.compute_row_bounds(job.loss, snr)
    norm, rows_per_unit = 0.0, mechanism.rows_per_unit
    if not job.config.rows_are_units:
        norm = private_statistics.learn_gradient_norm(mechanism, row_gradient, fraction)
    unit_gradient = budget_allocation.compute_unit_bound(row_gradient, rows_per_unit, snr, norm)
    # A client's bound relies on its gradients being small, which scaling would undo.
    scales_rows = type(job.loss) is BinaryLogLoss and rows_per_unit == 1
    needs_hessians = not isinstance(get_target_loss(job.loss), SquaredError)
    return DerivativeBounds(
        row_gradient, unit_gradient, row_hessian if needs_hessians else None, scales_rows
    )
