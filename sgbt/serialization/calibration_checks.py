"""Validate a loaded calibration, as `consistency` does for the model."""

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.model.ensemble import Model
from sgbt.serialization.consistency import (
    check_array,
    check_chain,
    check_feature_indices,
    check_model,
)
from sgbt.serialization.encoding import check_condition, check_values, prefix_field_errors
from sgbt.uncertainty.calibration import Calibration
from sgbt.uncertainty.conformal import TRACKED_SCORES, ConformalModel, SlotTables
from sgbt.uncertainty.families import N_PARAMETERS
from sgbt.uncertainty.novelty import NoveltyModel
from sgbt.uncertainty.quantiles import QuantileTable
from sgbt.uncertainty.regression import DistributionModel
from sgbt.uncertainty.shape import SHAPE_SCORES


def _check_sorted(values: Array, size: int, field: str) -> None:
    check_array(values, (max(1, size),), field)
    is_sorted = values == np.maximum.accumulate(values)
    check_values(values, is_sorted, field, "at least the previous entry")


def _check_quantiles(table: QuantileTable, field: str) -> None:
    levels = table.levels
    _check_sorted(levels, levels.size, f"{field}.levels")
    _check_sorted(table.values, levels.size, f"{field}.values")
    check_values(levels, (levels > 0) & (levels < 1), f"{field}.levels", "in (0, 1)")


def _check_slots(tables: SlotTables, n_slots: int, field: str) -> None:
    check_values(len(tables), len(tables) == n_slots, field, f"of length {n_slots}")
    for index, table in enumerate(tables):
        if table is not None:
            _check_quantiles(table, f"{field}[{index}]")


def _check_columns(columns: Array, model: Model, field: str) -> None:
    n_columns = len(model.columns)
    check_values(columns, (columns >= 0) & (columns < n_columns), field, f"in [0, {n_columns})")


@prefix_field_errors("novelty")
def _check_novelty(novelty: NoveltyModel, model: Model) -> None:
    with prefix_field_errors("density_model"):
        check_chain(novelty.density_model, model.columns, 1)
    with prefix_field_errors("ranges"):
        features = novelty.ranges.features
        check_feature_indices(features, novelty.density_model, "features")
        for name in ("low", "high", "per_unit_below", "per_unit_above", "if_missing"):
            check_array(getattr(novelty.ranges, name), (max(1, len(features)),), name)
    _check_quantiles(novelty.ranks, "ranks")
    if (distance := novelty.distance_model) is not None:
        with prefix_field_errors("distance_model"):
            shape = max(1, distance.radii.size), distance.columns.size
            check_array(distance.columns, shape[1:], "columns", "i")
            _check_columns(distance.columns, model, "columns")
            check_array(distance.centers, shape, "centers")
            for name in ("origin", "weights", "low", "high"):
                check_array(getattr(distance, name), shape[1:], name)
            for name in ("radii", "bandwidths", "fractions"):
                check_array(getattr(distance, name), shape[:1], name)


@prefix_field_errors("conformal")
def _check_conformal(conformal: ConformalModel, model: Model, n_slots: int) -> None:
    _check_columns(np.array(conformal.columns), model, "columns")
    if n_keys := len(conformal.keys):
        check_array(conformal.keys, (n_keys, len(conformal.columns)), "keys")
    check_condition(len(conformal.tables) > n_keys, "tables must have more entries than keys")
    # Format version 1 has no tables for classes.
    n_slots = 1 if len(conformal.tables[0]) == 1 else n_slots
    for index, tables in enumerate(conformal.tables):
        _check_slots(tables, n_slots, f"tables[{index}]")
    check_condition(len(conformal.trackers) in (0, n_slots), f"trackers must be 0 or {n_slots}")
    for tracker in conformal.trackers:
        scores, levels = tracker.recent_scores, tracker.levels
        check_array(scores, (max(1, scores.size),), "trackers.recent_scores")
        check_array(levels, TRACKED_SCORES.shape, "trackers.levels")
        check_values(levels, (levels > 0) & (levels < 1), "trackers.levels", "in (0, 1)")


@prefix_field_errors("distribution_model")
def _check_distribution(distribution: DistributionModel, model: Model) -> None:
    residuals, target_map = distribution.residual_model, distribution.target_map
    _check_sorted(target_map.latent, target_map.latent.size, "target_map.latent")
    _check_sorted(target_map.values, target_map.latent.size, "target_map.values")
    _check_quantiles(residuals.overall, "residual_model.overall")
    knots = np.array([item.knot for item in residuals.bins])
    _check_sorted(knots, len(knots), "residual_model.bins.knot")
    for index, item in enumerate(residuals.bins):
        with prefix_field_errors(f"residual_model.bins[{index}]"):
            check_values(item.rms or 0, 0 <= (item.rms or 0) < np.inf, "rms", "in [0, inf)")
            _check_quantiles(item.quantiles, "quantiles")
    if distribution.shape_scores is not None:
        _check_sorted(distribution.shape_scores, len(SHAPE_SCORES), "shape_scores")
    if (family := distribution.family) is not None:
        check_array(np.array(family.parameters), (N_PARAMETERS[family.name],), "family.parameters")
        is_valid = (family.name == "durations") == model.loss.is_censored
        check_values(family.name, is_valid, "family.name", f"one for the loss {model.loss}")
    n_inputs = len(model.columns) + model.loss.n_outputs
    for field, auxiliary, expected in [
        ("residual_model.scale_model", residuals.scale_model, n_inputs),
        ("shape_model", distribution.shape_model, n_inputs + 1),
    ]:
        if auxiliary is not None:
            with prefix_field_errors(field):
                check_model(auxiliary)
                length = len(auxiliary.columns)
                check_values(length, length == expected, "columns", f"of length {expected}")


@prefix_field_errors("calibration")
def check_calibration(calibration: Calibration, model: Model) -> None:
    """Raise a ValueError unless ``calibration`` is valid and matches the shape of ``model``."""
    n_outputs, dispersion = model.loss.n_outputs, calibration.dispersion
    n_classes = max(2, n_outputs) if model.loss.is_classification else 0
    if calibration.novelty is not None:
        _check_novelty(calibration.novelty, model)
    if calibration.targets:
        count, expected = len(calibration.targets), model.loss.n_targets
        check_values(count, count == expected > 1, "targets", f"of length 0 or {expected}")
        for target, target_model in zip(calibration.targets, model.target_models, strict=True):
            check_calibration(target, target_model)
    _check_conformal(calibration.conformal, model, 1 + n_classes)
    check_values(dispersion, 0 <= dispersion < np.inf, "dispersion", "in [0, inf)")
    _check_columns(np.array([shift.column for shift in calibration.shifts]), model, "shifts.column")
    for index, shift in enumerate(calibration.shifts):
        if shift.class_tables:
            _check_slots(shift.class_tables, 1 + n_classes, f"shifts[{index}].class_tables")
    if calibration.class_weights is not None:
        check_array(calibration.class_weights, (n_classes,), "class_weights")
    if calibration.last_shift is not None:
        check_array(calibration.last_shift, (n_outputs,), "last_shift")
    if calibration.distribution_model is not None:
        _check_distribution(calibration.distribution_model, model)
