"""Divide the privacy budget, and choose the sizes and bounds of a private fit, from public values.

Most choices depend on the *signal-to-noise ratio* (SNR) of a histogram's total: the number of
privacy units times mu, divided by the square root of the number of features.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sgbt.federated.settings import DEFAULT_N_ESTIMATORS
from sgbt.losses import Loss

# Values by SNR. With less noise, the budget supports more releases of finer statistics.
_TREES_FRACTION = {8e3: 0.6, 5e4: 0.85, 1e6: 0.95}
_N_PASSES = {50.0: 2, 300.0: 3, 2e3: 4}
_N_TREES = {8e3: 12, 4e4: 34, 1.5e5: 34, 3e6: DEFAULT_N_ESTIMATORS}
_DEPTH = {8e3: 3, 4e4: 4, 1.5e5: 5, 1e6: 6}
_LOG2_TREE_BINS = {8e3: 4, 1e5: 5, 3e6: 8}
# With less noise, the bias of clipping matters more, so the bounds widen.
_REGRESSION_GRADIENT_BOUND = {100.0: 0.8, 1e4: 2.0, 1e5: 3.0, 1e7: 20.0}
_WORST_CASE_EXPONENT = {3e4: 0, 1e7: 1}
# Below this SNR, noise dominates the split search, so the model is only additive.
_MIN_TREES_SNR = 8_000
# Initialization aims at this SNR, which gives the target's distribution to about a hundredth.
_INITIALIZATION_SNR, _INITIALIZATION_FRACTION_RANGE = 150, (0.005, 0.1)
# Calibration aims at a tail probability to about a hundredth, from all rows or from a tenth.
_CALIBRATION_SNR, _HELD_OUT_SNR_FACTOR, _CALIBRATION_FRACTION_RANGE = 300, 10, (0.01, 0.05)
# Counts do not cancel within a client as gradients do, so large clients need a larger fraction.
_COUNTS_FRACTION, _MAX_COUNTS_FRACTION = 0.12, 0.3
# These limit the exchanges of a fit. Clients of several rows need more for initialization.
_ADDITIVE_EXCHANGES, _ADDITIVE_EXCHANGES_BEFORE_TREES, _CLIENT_EXCHANGES = 56, 16, 3
# The maximum gradient and Hessian norms of the log loss, so that probabilities stay unbiased.
_BINARY_BOUNDS, _MULTICLASS_BOUNDS = (1.0, 0.25), (2**0.5, 0.36)
# A standardised target has Hessians near 1.
_REGRESSION_HESSIAN_BOUND = 2.0
# The norm of n gradients with random signs is about this times sqrt(n) times their bound.
_TYPICAL_NORM_FACTOR = 0.45
# Gradients do not cancel if their norm exceeds this multiple of the typical or of the worst case.
_ALIGNED_TYPICAL_RATIO, _ALIGNED_WORST_CASE_RATIO = 3.5, 0.6


@dataclass(frozen=True, kw_only=True, slots=True)
class BudgetAllocation:
    """Fractions of mu² that add up to 1, and the sizes of the stages that consume them."""

    signal_to_noise_ratio: float
    initialization: float
    counts: float
    additive: float
    trees: float
    n_passes: int
    additive_exchanges: int
    n_trees: int
    depth: int
    tree_bins: int


def _interpolate(snr: float, points: Mapping[float, float]) -> float:
    """Interpolate the values of ``points`` linearly in the logarithm of the SNR."""
    return float(np.interp(math.log(snr), np.log(list(points)), list(points.values())))


def compute_initialization_fraction(n_units: int, mu: float) -> float:
    fraction = (_INITIALIZATION_SNR / (n_units * mu)) ** 2
    return float(np.clip(fraction, *_INITIALIZATION_FRACTION_RANGE))


def compute_calibration_fraction(n_units: int, mu: float, holds_out_rows: bool) -> float:
    snr = _CALIBRATION_SNR * (_HELD_OUT_SNR_FACTOR if holds_out_rows else 1)
    return float(np.clip((snr / (n_units * mu)) ** 2, *_CALIBRATION_FRACTION_RANGE))


def divide_budget(
    n_units: int, mu: float, n_features: int, rows_per_unit: float, reserved: float
) -> BudgetAllocation:
    """The fraction ``reserved`` is for releases after training. It counts as initialization."""
    # Gradients partly cancel within a client, so its rows add signal faster than sensitivity.
    snr = n_units * mu * math.sqrt(rows_per_unit / n_features)
    has_trees = snr > _MIN_TREES_SNR
    initialization = compute_initialization_fraction(n_units, mu) + reserved
    remaining = 1 - initialization
    trees = _interpolate(snr, _TREES_FRACTION) * remaining * has_trees
    remaining -= trees
    counts = min(_MAX_COUNTS_FRACTION, _COUNTS_FRACTION * math.sqrt(rows_per_unit)) * remaining
    n_exchanges = _ADDITIVE_EXCHANGES - _CLIENT_EXCHANGES * (rows_per_unit > 1)
    return BudgetAllocation(
        signal_to_noise_ratio=snr,
        initialization=initialization,
        counts=counts,
        additive=remaining - counts,
        trees=trees,
        n_passes=round(_interpolate(snr, _N_PASSES)),
        additive_exchanges=_ADDITIVE_EXCHANGES_BEFORE_TREES if has_trees else n_exchanges,
        n_trees=round(_interpolate(snr, _N_TREES)) * has_trees,
        depth=round(_interpolate(snr, _DEPTH)),
        tree_bins=round(2 ** _interpolate(snr, _LOG2_TREE_BINS)) - 1,
    )


def compute_row_bounds(loss: Loss, snr: float) -> tuple[float, float]:
    """Return the clipping bounds for the norms of one row's gradients and Hessians."""
    if loss.is_classification:
        return _BINARY_BOUNDS if loss.n_outputs == 1 else _MULTICLASS_BOUNDS
    gradient_bound = _interpolate(snr, _REGRESSION_GRADIENT_BOUND)
    return (
        gradient_bound * loss.n_targets**0.5,
        _REGRESSION_HESSIAN_BOUND * loss.n_outputs / loss.n_targets**0.5,
    )


def compute_unit_bound(row_bound: float, rows_per_unit: float, snr: float, norm: float) -> float:
    """Return the clipping bound for a unit's gradient sums, in which signs mostly cancel.

    Where they do not, as in one-class clients, a bound below the measured ``norm`` would add bias.
    """
    worst_case = row_bound * rows_per_unit
    typical = row_bound * max(1.0, _TYPICAL_NORM_FACTOR * math.sqrt(rows_per_unit))
    if norm > min(_ALIGNED_TYPICAL_RATIO * typical, _ALIGNED_WORST_CASE_RATIO * worst_case):
        typical = max(typical, norm)
    return typical * (worst_case / typical) ** _interpolate(snr, _WORST_CASE_EXPONENT)
