"""Calibrate a classifier's probabilities by an affine map of its raw predictions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from sgbt._utils.arrays import Array
from sgbt._utils.parallel import limit_blas_threads
from sgbt.data.dataset import Dataset
from sgbt.losses import Loss
from sgbt.model.ensemble import Model, StageCalibration, add_offset, select_stages

# The strength, in rows, of the prior that the probabilities are already calibrated.
_SLOPE_PRIOR = 10.0
_OFFSET_PRIOR = 30.0
_MIN_LOGIT_VARIANCE = 1e-3
# A positive, finite slope keeps the ranking of the rows.
_SLOPE_RANGE = (0.02, 50.0)
_TOLERANCE = 1e-12
# Stages are calibrated on at most this many raw predictions, which bounds their time and memory.
_MAX_STAGE_VALUES = 2**16


def _fit_affine_map(logits: Array, fixed: Array, y: Array, weight: Array) -> tuple[float, Array]:
    """Return the slope and the offsets (n_classes,) that minimise the penalised log loss.

    ``fixed`` is added to the mapped logits.
    """
    n_classes, rows = len(logits), np.arange(len(y))
    identity = np.append(1.0, np.zeros(n_classes))
    deviations = logits - np.average(logits, axis=1, weights=weight, keepdims=True)
    # Small logits may need a large slope, so its prior weakens with their variance.
    variance = np.average(deviations**2, axis=1, weights=weight).max()
    slope_prior = _SLOPE_PRIOR * np.clip(variance, _MIN_LOGIT_VARIANCE, 1)
    prior = np.append(slope_prior, np.full(n_classes, _OFFSET_PRIOR))
    # Scaling by the approximate curvature lets a quasi-Newton method converge in a few steps.
    class_totals = np.bincount(y, weight, n_classes)
    true_logit_total = (weight * logits[y, rows]).sum()
    scale = np.sqrt(prior + np.append(weight.sum() * min(variance, 1), class_totals))

    def compute_objective(scaled_change: Array) -> tuple[float, Array]:
        change = scaled_change / scale
        log_probabilities = log_softmax((1 + change[0]) * logits + change[1:, None] + fixed, axis=0)
        weighted = np.exp(log_probabilities) * weight
        gradient = np.append(
            (weighted * logits).sum() - true_logit_total, weighted.sum(axis=1) - class_totals
        )
        loss = prior @ change**2 / 2 - (weight * log_probabilities[y, rows]).sum()
        return loss, (gradient + prior * change) / scale

    with limit_blas_threads():
        result = minimize(
            compute_objective, 0 * identity, jac=True, method="L-BFGS-B", tol=_TOLERANCE
        )
    slope, *offsets = identity + result.x / scale
    return float(np.clip(slope, *_SLOPE_RANGE)), np.array(offsets)


def fit_raw_map(loss: Loss, raw: Array, data: Dataset) -> tuple[float, Array]:
    """Return the slope, and the shift of each output, that calibrate the raw predictions."""
    unit = loss.get_link().unit
    offset = np.zeros((1, 1)) if data.offset is None else data.offset[None]
    logits, fixed = (
        np.concatenate([np.zeros_like(values), values]) / unit if len(raw) == 1 else values / unit
        for values in (raw - offset, offset)
    )
    slope, offsets = _fit_affine_map(logits, fixed, data.y, data.get_weights())
    return slope, unit * (np.diff(offsets) if len(raw) == 1 else offsets)


def map_raw(raw: Array, slope: float, shift: Array, offset: Array | None) -> Array:
    """Return ``raw`` as `apply_raw_map` changes it. The part that is ``offset`` stays the same."""
    return slope * raw + shift[:, None] + (0 if offset is None else (1 - slope) * offset)


def calibrate_stages(model: Model, data: Dataset, held_out: Sequence[Array]) -> Model:
    """Add to an uncalibrated model the maps of its stages, relative to the map of the last.

    Chain i did not train on the rows ``held_out[i]`` of ``data``.
    """
    stages, rows = select_stages(model.n_iterations), np.unique(np.concatenate(held_out))
    rows = rows[:: 1 + len(rows) * model.loss.n_outputs // _MAX_STAGE_VALUES]
    totals, counts = np.zeros((len(stages), model.loss.n_outputs, len(rows))), np.zeros(len(rows))
    for chain, chain_rows in zip(model.chains, held_out, strict=True):
        indices = np.flatnonzero(np.isin(rows, chain_rows))
        counts[indices] += chain.weight
        lengths = np.minimum(stages, len(chain.trees))
        raws = (
            chain.iterate_staged_raw(data.table, data.rows[rows[indices]]) if len(indices) else ()
        )
        for n_trees, raw in enumerate(raws, start=1):
            for stage in np.flatnonzero(lengths == n_trees):
                totals[stage][:, indices] += chain.weight * raw
    sample = data.take_rows(rows)
    stage_raws = add_offset(totals / counts, sample.offset, model.loss)
    maps = [fit_raw_map(model.loss, raw, sample) for raw in stage_raws]
    slopes, shifts = map(np.array, zip(*maps, strict=True))
    # Dividing out the last map leaves the last stage to the calibration of the full model.
    calibration = StageCalibration(
        n_trees=stages, slopes=slopes / slopes[-1], shifts=(shifts - shifts[-1]) / slopes[-1]
    )
    return replace(model, stage_calibration=calibration)
