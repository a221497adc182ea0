"""Category spellings and tensor names in exported ONNX graphs."""

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt import io
from tests.helpers import (
    make_federated_regressor,
    make_single_chain_classifier,
    make_single_chain_regressor,
)


def run_graph(exported, columns):
    onnx.checker.check_model(exported, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    inputs = {
        tensor.name: values[:, None]
        for tensor, values in zip(exported.graph.input, columns, strict=True)
    }
    return onnxruntime.InferenceSession(exported.SerializeToString()).run(None, inputs)


@pytest.mark.parametrize("make_model", [make_single_chain_regressor, make_federated_regressor])
@pytest.mark.parametrize(
    ("categories", "spellings"),
    [
        ([True, False], [["True", "true", "TRUE", "1", "1.0"], ["False", "false", "0", "0.0"]]),
        (["True", "False"], [["True", "true", "TRUE"], ["False", "FALSE"]]),
        ([1, -20, 2.5], [["1", "1.0"], ["-20", "-20.0"], ["2.5"]]),
        (["1", "2", "10"], [["1"], ["2"], ["10"]]),
        ([" a", "\u00e9 ", None], [[" a", "a"], ["\u00e9 ", "\u00e9", "e\u0301"], ["", " "]]),
    ],
)
def test_category_spellings_match_predict(make_model, categories, spellings):
    X = pd.DataFrame({"x": pd.Categorical(categories * 20)})
    model = make_model().fit(X, np.tile(np.arange(len(categories)) * 3.0, 20))
    expected = model.predict(X[: len(categories)])
    assert len(set(expected)) == len(categories)
    texts = np.array([text for group in spellings for text in group], dtype=object)
    actual = run_graph(io.to_onnx(model), [texts])[0]
    assert_allclose(actual, expected.repeat(list(map(len, spellings))), atol=1e-5)


@pytest.mark.parametrize(
    ("names", "input_names", "output_names"),
    [
        (["", "b", "c"], ["x0", "b", "c"], ["label", "probabilities"]),
        (["x1", "", "x1_"], ["x1", "x1__", "x1_"], ["label", "probabilities"]),
        (["label", "label_", "probabilities"], None, ["label__", "probabilities_"]),
        (["sgbt/Cast/1", "sgbt/LabelEncoder/0", "温度 [°C]"], None, ["label", "probabilities"]),
    ],
)
def test_tensor_names_are_unique_and_nonempty(names, input_names, output_names):
    rng = np.random.default_rng(0)
    columns = [rng.choice(["a", "b"], 60).astype(object), *rng.normal(size=(2, 60))]
    X = pd.DataFrame(dict(zip(names, columns, strict=True)))
    model = make_single_chain_classifier(n_estimators=5).fit(
        X, columns[1] + (columns[0] == "a") > columns[2]
    )
    exported = io.to_onnx(model, dtype=np.float64)
    assert [tensor.name for tensor in exported.graph.input] == (input_names or names)
    assert [tensor.name for tensor in exported.graph.output] == output_names
    labels, probabilities = run_graph(exported, columns)
    assert_array_equal(labels, model.predict(X))
    assert_allclose(probabilities, model.predict_proba(X), atol=1e-5)
