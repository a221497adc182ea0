"""Make the predictions under a log link add up to the total of the target.

Boosting in log space loses part of the total: bounded steps follow a large target less far than a
zero, a Tweedie loss with a power above 1 does not balance the total even at its minimum, and a mean
of logarithms is below the logarithm of the mean. One factor on all predictions restores it.
"""

import sys
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.dataset import Dataset
from sgbt.losses import Loss
from sgbt.model.ensemble import Model, StageCalibration, apply_raw_map, select_stages

# Stages only need the ratio of two totals over the same rows, which a sample gives closely.
_MAX_STAGE_ROWS = 8192


def needs_balancing(loss: Loss) -> bool:
    return loss.get_link().name == "log" and not loss.is_censored


def predict_stages(model: Model, data: Dataset) -> Array:
    """Return the predictions at the `select_stages`, shape (n_stages, n_targets, n_rows)."""
    stages = set(select_stages(model.n_iterations).tolist())
    raws = enumerate(model.iterate_staged_raw(data.table, data.rows), start=1)
    predictions = [model.loss.predict(raw).T for n_trees, raw in raws if n_trees in stages]
    return np.reshape(predictions, (len(stages), model.loss.n_targets, -1))


def apply_balance(
    model: Model, target_totals: Array, prediction_totals: Array, stage_totals: Array | None
) -> Model:
    """Scale each target's predictions to its total, and give each stage the total of the last.

    ``stage_totals`` (n_stages, n_targets) are sums at the `select_stages`, if they are known.
    """
    padding = 0, model.loss.n_outputs - model.loss.n_targets
    with np.errstate(all="ignore"):
        shift = np.log(target_totals / prediction_totals)
    if not np.isfinite(shift).any():
        return model
    model = apply_raw_map(model, 1, np.pad(np.where(np.isfinite(shift), shift, 0), padding))
    if stage_totals is None:
        return model
    log_totals = np.log(np.maximum(stage_totals, sys.float_info.min))
    stage_calibration = StageCalibration(
        n_trees=select_stages(model.n_iterations),
        slopes=np.ones(len(log_totals)),
        shifts=np.pad(log_totals[-1] - log_totals, [(0, 0), padding]),
    )
    return replace(model, stage_calibration=stage_calibration)


def sum_predictions(model: Model, data: Dataset) -> Array:
    """Return the weighted totals of the targets and of the predictions, shape (2, n_targets)."""
    predictions = model.loss.predict(model.predict_raw_rows(data.table, data.rows))
    weighted = (np.atleast_2d(values.T * data.get_weights()) for values in (data.y, predictions))
    return np.array([values.sum(axis=1) for values in weighted])


def balance_model(model: Model, totals: Array, data: Dataset) -> Model:
    """Return ``model`` balanced by the ``totals`` of `sum_predictions`. ``data`` is a sample."""
    sample = data.take_rows(slice(None, None, 1 + len(data.y) // _MAX_STAGE_ROWS))
    stage_totals = (predict_stages(model, sample) * sample.get_weights()).sum(axis=2)
    return apply_balance(model, totals[0], totals[1], stage_totals)
