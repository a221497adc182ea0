"""Check the arguments of `to_onnx`, and assemble the outputs of its graph."""

from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.imports import import_extra
from sgbt.io import exporting
from sgbt.io.onnx.graph import Graph
from sgbt.io.onnx.inputs import InputTable
from sgbt.io.onnx.intervals import compute_intervals, list_auxiliary_models
from sgbt.io.onnx.numpy_functions import NUMPY_FUNCTIONS, take_values
from sgbt.io.onnx.prediction_sets import compute_sets
from sgbt.io.onnx.special_functions import SPECIAL_FUNCTIONS
from sgbt.io.onnx.subgroups import round_to_float32
from sgbt.io.onnx.tensor import Traced
from sgbt.io.onnx.trees import compute_logits, compute_softmax, trace_model
from sgbt.uncertainty.calibration import CalibratedModel
from sgbt.uncertainty.distribution import CONFIDENCE_LEVEL


def _convert_labels(classes: Array) -> Array:
    """Return ``classes`` as bool, int64 or float64 if they are such, and otherwise as strings."""
    labels = np.array(classes.tolist()) if classes.dtype == object else classes
    if labels.dtype.kind in "biuf":
        return labels.astype({"b": bool, "f": float}.get(labels.dtype.kind, np.int64))
    return np.array([str(label) for label in classes], dtype=object)


def _compute_predictions(estimator: Any, raw: Traced) -> dict[str, Traced]:
    """Return the outputs that do not depend on a confidence level, by name."""
    loss = estimator.model_.loss
    if not loss.is_classification:
        margins = raw[0] if loss.n_targets == 1 else raw[: loss.n_targets].T
        return {"prediction": np.exp(margins) if loss.get_link().name == "log" else margins}
    logits = compute_logits(estimator.model_, raw)
    indices = logits.apply_operator("ArgMax", shape=(1,), dtype=np.int64, axis=1, keepdims=0)
    labels = take_values(_convert_labels(estimator.classes_), indices)
    return {"label": labels, "probabilities": compute_softmax(logits)}


def to_onnx(
    estimator: Any, confidence_level: float | None = None, *, dtype: Any = np.float32
) -> Any:
    """Export the predictions of a fitted estimator, and its intervals or sets, as an ONNX model.

    With numeric columns only, the input is the matrix ``X``. Otherwise each column is an input of
    shape (n, 1) under its own name. Categories are strings, with ``""`` as missing. Dates and
    durations are int64 microseconds, since 1970 in UTC for dates, with ``-2**63`` as missing. The
    output is ``prediction``, or ``label`` and ``probabilities``. A column with an empty name is
    the input ``x{index}``. Underscores are appended to a generated name that a column already has.

    Parameters
    ----------
    estimator : estimator
        A fitted sgbt estimator.
    confidence_level : float, default=None
        If given, the graph has one more output: ``interval``, which is ``predict_interval`` at this
        level, or ``prediction_set``, which is ``predict_set``.
    dtype : {numpy.float32, numpy.float64}, default=numpy.float32
        The dtype of the numeric inputs.

    Returns
    -------
    onnx.ModelProto
        The model.
    """
    onnx, model = import_extra("onnx", "onnx"), exporting.get_fitted_model(estimator)
    exporting.check_builtin_loss(model, "ONNX")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be numpy.float32 or numpy.float64, got {dtype!r}.")
    names, calibration = exporting.get_column_names(estimator), estimator.calibration_
    auxiliary_models = []
    if confidence_level is not None:
        CONFIDENCE_LEVEL.check_value("confidence_level", confidence_level)
        calibrated = CalibratedModel(model, calibration, 1)
        calibrated.check_confidence_level(confidence_level)
        auxiliary_models = list_auxiliary_models(calibrated)
    if np.dtype(dtype) == np.float32:
        remedy = "Pass dtype=numpy.float64."
        exporting.check_float32_thresholds(estimator, "This ONNX model", remedy, auxiliary_models)
        if confidence_level is not None:
            calibration = round_to_float32(calibration, model.columns, names)

    graph = Graph(onnx, NUMPY_FUNCTIONS | SPECIAL_FUNCTIONS)
    inputs = InputTable(graph, model.columns, names, dtype)
    traced_model = trace_model(model, inputs, is_precise=confidence_level is not None)
    outputs = _compute_predictions(estimator, traced_model.predict_raw(inputs))
    if confidence_level is not None:
        calibrated = CalibratedModel(traced_model, calibration, 1)
        if model.loss.is_classification:
            outputs["prediction_set"] = compute_sets(calibrated, inputs, confidence_level)
        else:
            outputs["interval"] = compute_intervals(calibrated, inputs, confidence_level)
    for name, tensor in outputs.items():
        graph.add_output(name, tensor.name, tensor.dtype, tensor.shape[1:])
    return graph.build_model(type(estimator).__name__)
