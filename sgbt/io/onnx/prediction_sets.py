"""A classifier's prediction sets, from thresholds that are tabulated for one level."""

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.io.onnx.inputs import InputTable
from sgbt.io.onnx.numpy_functions import take_values
from sgbt.io.onnx.subgroups import find_subgroups
from sgbt.io.onnx.tensor import Traced
from sgbt.io.onnx.trees import compute_logits, compute_softmax
from sgbt.uncertainty import sets
from sgbt.uncertainty.calibration import CalibratedModel
from sgbt.uncertainty.conformal import SlotTables


def compute_sets(
    calibrated: CalibratedModel, inputs: InputTable, confidence_level: float
) -> Traced:
    """Return ``predict_set``. The model of ``calibrated`` must be traced."""
    conformal = calibrated.calibration.conformal
    class_conditional = sets.has_class_tables(conformal)

    def compute_thresholds(tables: SlotTables) -> Array:
        options = confidence_level, class_conditional, calibrated.has_exact_sets
        return sets.compute_thresholds(tables, conformal, *options)

    by_subgroup = np.array(list(map(compute_thresholds, conformal.tables)))
    thresholds = take_values(by_subgroup, find_subgroups(conformal, inputs), axis=0)
    for shift in calibrated.calibration.shifts:
        if shift.class_tables:
            lowered = np.minimum(thresholds, compute_thresholds(shift.class_tables))
            thresholds = np.where(shift.compute_horizons(inputs)[:, None] > 0, lowered, thresholds)
    logits = compute_logits(calibrated.model, calibrated.predict_set_raw(inputs))
    probabilities = compute_softmax(logits)
    return sets.add_most_probable(probabilities >= thresholds, probabilities, class_conditional)
