"""A regressor's intervals, by the steps that `sgbt.uncertainty.latent` lists."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from sgbt._utils.arrays import Array
from sgbt.data.table import WidenedTable
from sgbt.io.onnx.inputs import InputTable
from sgbt.io.onnx.numpy_functions import take_values
from sgbt.io.onnx.special_functions import compute_count_quantiles, compute_log_normal_tail
from sgbt.io.onnx.subgroups import find_subgroups
from sgbt.io.onnx.tensor import Tensor, Traced, convert_to_tensor
from sgbt.io.onnx.trees import trace_model
from sgbt.model.ensemble import Model
from sgbt.uncertainty import shape
from sgbt.uncertainty.calibration import CalibratedModel
from sgbt.uncertainty.conformal import ConformalModel
from sgbt.uncertainty.families import CountMap
from sgbt.uncertainty.latent import LatentDistribution

_ALL_ROWS: Traced = slice(None)


def list_auxiliary_models(calibrated: CalibratedModel) -> list[Model]:
    """Return the scale and shape models of all targets."""
    parts = [target.calibration.distribution_model for target in calibrated.split_targets()]
    pairs = [(part.residual_model.scale_model, part.shape_model) for part in parts if part]
    return [model for pair in pairs for model in pair if model]


def _trace_distribution(
    target: CalibratedModel, inputs: InputTable, raw: Traced
) -> LatentDistribution:
    """Return the distribution of one target with tensors as its fields, before `conformal`."""
    parts = target.calibration.distribution_model
    assert parts is not None
    scale_model = parts.residual_model.scale_model
    scale_model = scale_model and trace_model(scale_model, inputs)
    residual_model = replace(parts.residual_model, scale_model=scale_model)
    calibration = replace(
        target.calibration,
        distribution_model=replace(parts, residual_model=residual_model, shape_model=None),
        conformal=ConformalModel(),
    )
    traced = CalibratedModel(trace_model(target.model, inputs), calibration, 1)
    distribution = traced.predict_distribution(inputs, raw)
    if parts.shape_model is None or parts.shape_scores is None:
        return distribution
    table = WidenedTable(inputs, np.vstack([raw, distribution.log_scale]))
    coefficients = trace_model(parts.shape_model, inputs).predict_raw(table)
    return replace(
        distribution, shape_offsets=shape.tabulate_offsets(coefficients, parts.shape_scores)
    )


def _tabulate_scores(conformal: ConformalModel, levels: Array) -> Array:
    """Return the normal scores of ``levels`` and then 0, for each subgroup in a column."""
    subgroups = np.arange(len(conformal.tables))
    scores = [
        conformal.adjust_scores(subgroups, np.full(len(subgroups), score), subgroups, True)
        for score in ndtri(levels)
    ]
    return np.array([*scores, np.zeros(len(subgroups))])


def _compute_residual_quantiles(distribution: LatentDistribution, scores: Traced) -> Traced:
    """Return `ResidualModel.compute_quantiles`, as a sum over the bins."""
    model, scale = distribution.residual_model, np.exp(distribution.log_scale)
    knots, levels, quantiles, tail_scales = model.get_table()
    position = model.locate_rows(distribution.center, distribution.log_scale)
    probabilities, log_tail = ndtr(scores), compute_log_normal_tail(scores)
    log_limit = np.where(scores > 0, np.log(1 - levels[-1]), np.log(levels[0]))
    is_outside = (probabilities < levels[0]) | (probabilities > levels[-1])
    depth = np.where(is_outside, log_limit - log_tail, 0)
    total, running_maximum = 0.0, -np.inf
    for index, (knot, (lower, upper)) in enumerate(zip(knots, tail_scales, strict=True)):
        values = np.interp(probabilities, levels, quantiles[index])
        values = (values + depth * np.where(scores > 0, upper, -lower)) * scale
        if model.is_monotone:
            running_maximum = np.maximum(running_maximum, values + knot)
            values = running_maximum - knot
        total = total + (1 - abs(position - index)).clip(0) * values
    return distribution.center + total


def _compute_target_quantiles(
    target: CalibratedModel, inputs: InputTable, raw: Traced, levels: Array
) -> Traced:
    """Return the quantiles at ``levels``, shape (n_levels, n_rows)."""
    distribution, conformal = _trace_distribution(target, inputs, raw), target.calibration.conformal
    subgroups = find_subgroups(conformal, inputs)
    scores = shaped_scores = take_values(_tabulate_scores(conformal, levels), subgroups, axis=1)
    if (offsets := distribution.shape_offsets) is not None:
        rows: Traced = inputs.compute_row_indices() if isinstance(offsets, Tensor) else 0
        shaped_scores = shape.apply_offsets(scores, rows, convert_to_tensor(inputs.graph, offsets))
    quantiles = _compute_residual_quantiles(distribution, shaped_scores)
    scores, latent, median = scores[:-1], quantiles[:-1], quantiles[-1]
    if (stddevs := distribution.extra_stddev) is not None:
        added = np.where(scores > 0, stddevs[1], stddevs[0]) * scores
        widened = median + np.sign(scores) * np.hypot(latent - median, added)
        latent = np.where(stddevs[0] + stddevs[1] > 0, widened, latent)
    if isinstance(target_map := distribution.target_map, CountMap):
        scores = target_map.standardize_latent(latent, _ALL_ROWS)
        return compute_count_quantiles(*target_map.get_parameters(), scores)
    return target_map.map_latent(latent, _ALL_ROWS)


def compute_intervals(
    calibrated: CalibratedModel, inputs: InputTable, confidence_level: float
) -> Traced:
    """Return ``predict_interval``. The model of ``calibrated`` must be traced."""
    levels = np.array([1 - confidence_level, 1 + confidence_level]) / 2
    raw, targets = calibrated.model.predict_raw(inputs), calibrated.split_targets()
    bounds = [
        _compute_target_quantiles(target, inputs, raw[index :: len(targets)], levels).T
        for index, target in enumerate(targets)
    ]
    return bounds[0] if len(bounds) == 1 else np.concatenate([item[:, None] for item in bounds], 1)
