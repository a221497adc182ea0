"""Run exported graphs in onnxruntime, and compare them with their estimators."""

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

from sgbt import io


def create_session(exported):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(exported.SerializeToString(), options)


def convert_column(series, dtype):
    """Return the input for a pandas column, as the manual describes it."""
    if series.dtype.kind in "mM":
        return series.to_numpy(f"{series.dtype.kind}8[us]").view(np.int64)
    if series.dtype.kind in "biuf":
        return series.to_numpy(dtype)
    return series.astype(object).fillna("").to_numpy()


def run_export(exported, X, dtype=np.float64):
    """Return the outputs by name."""
    onnx.checker.check_model(exported, full_check=True)
    session = create_session(exported)
    if [tensor.name for tensor in exported.graph.input] == ["X"]:
        inputs = {"X": np.asarray(X, dtype)}
    else:
        inputs = {name: convert_column(X[name], dtype)[:, None] for name in pd.DataFrame(X)}
    names = [tensor.name for tensor in exported.graph.output]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_matches_estimator(model, X, confidence_level=0.9, dtype=np.float64, tolerance=1e-7):
    outputs = run_export(io.to_onnx(model, confidence_level, dtype=dtype), X, dtype)
    if is_classifier(model):
        assert list(outputs) == ["label", "probabilities", "prediction_set"]
        assert_array_equal(outputs["label"], model.predict(X))
        assert_allclose(outputs["probabilities"], model.predict_proba(X), atol=tolerance)
        expected = model.predict_set(X, confidence_level)
        assert_array_equal(outputs["prediction_set"], expected, strict=True)
        return
    assert list(outputs) == ["prediction", "interval"]
    prediction = model.predict(X)
    tolerances = {"rtol": tolerance, "atol": tolerance * np.median(np.abs(prediction))}
    assert_allclose(outputs["prediction"], prediction, **tolerances, strict=True)
    expected = model.predict_interval(X, confidence_level)
    assert_allclose(outputs["interval"], expected, **tolerances, strict=True)
