"""Explanations for the shap package."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from sgbt import io
from tests.helpers import (
    make_mixed_frame,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)

shap = pytest.importorskip("shap")
FRAME, Y = make_mixed_frame(100)
FRAME["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(100), "D")


def assert_sums_to(explanation, expected):
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, expected, atol=1e-9)


@pytest.fixture(scope="module")
def regressor():
    return make_single_chain_regressor(n_estimators=10).fit(FRAME, Y)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frame_keeps_names_and_values(regressor, library):
    columns = FRAME.astype(object).where(FRAME.notna(), None).to_dict("list")
    X = FRAME if library == "pandas" else pl.DataFrame(columns)
    explanation, row = io.to_shap_explanation(regressor, X), FRAME.dropna().iloc[0]
    assert_sums_to(explanation, regressor.predict(FRAME))
    assert explanation.feature_names == list(FRAME)
    assert list(explanation.display_data[row.name]) == [*row[:-1], str(row["date"])]
    assert_array_equal(explanation.data[:, 1].astype(float), FRAME["b"])


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_values_match_tree_explainer(convert):
    X, y = make_regression_data(100)
    model = make_single_chain_regressor(n_estimators=5).fit(X, y)
    explanation = io.to_shap_explanation(model, convert(X))
    expected = shap.TreeExplainer(io.to_xgboost(model))(X)
    assert_allclose(explanation.values, expected.values, atol=1e-5, rtol=0)
    assert_allclose(explanation.base_values, expected.base_values, atol=1e-5)
    assert_array_equal(explanation.display_data, X)
    assert explanation.feature_names == ["x0", "x1", "x2", "x3"]


@pytest.mark.parametrize("labels", [["no", "yes"], ["a", "b", "c"]], ids=len)
def test_classes_are_last_axis(labels):
    model = make_single_chain_classifier(n_estimators=5)
    model.fit(FRAME, pd.qcut(Y, len(labels), labels))
    explanation = io.to_shap_explanation(model, FRAME)
    assert_sums_to(explanation, model.decision_function(FRAME))
    if len(labels) > 2:
        assert_sums_to(explanation[:, :, "c"], model.decision_function(FRAME)[:, 2])


def test_targets_are_last_axis():
    model = make_single_chain_regressor(n_estimators=5).fit(FRAME, np.column_stack([Y, Y**2]))
    explanation = io.to_shap_explanation(model, FRAME)
    assert explanation.shape == (*FRAME.shape, 2)
    assert_sums_to(explanation, model.predict(FRAME))


@pytest.mark.parametrize(
    ("step", "names"),
    [
        ("passthrough", ["a", "flag_False", "flag_True"]),
        (StandardScaler(), ["a", "flag_False", "flag_True"]),
        (FunctionTransformer(np.negative), ["x0", "x1", "x2"]),
    ],
    ids=["passthrough", "named", "unnamed"],
)
def test_search_over_pipeline_uses_output_names(step, names):
    encoder = make_column_transformer(
        ("passthrough", ["a"]), (OneHotEncoder(), ["flag"]), verbose_feature_names_out=False
    )
    pipeline = make_pipeline(encoder, step, make_single_chain_regressor())
    search = GridSearchCV(pipeline, {"sglbregressor__n_estimators": [3]}, cv=2).fit(FRAME, Y)
    explanation = io.to_shap_explanation(search, FRAME)
    assert explanation.feature_names == names
    assert_sums_to(explanation, search.predict(FRAME))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("is_array", [False, True])
def test_plots_show_names_and_text(regressor, is_array):
    X = FRAME.assign(city="Oslo", b=np.array([None, *FRAME["b"][1:]], dtype=object))
    explanation = io.to_shap_explanation(regressor, X.to_numpy() if is_array else X)
    plt.switch_backend("agg")
    for plot, values, label in [
        (shap.plots.waterfall, explanation[0], "Oslo = city"),
        (shap.plots.beeswarm, explanation, "city"),
        (shap.plots.bar, explanation, "date"),
    ]:
        figure = plt.figure()
        plot(values, show=False)
        labels = [item.get_text() for item in figure.axes[0].get_yticklabels()]
        plt.close("all")
        assert label in labels


def test_missing_shap_error_includes_install_command(regressor, monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ImportError, match=r"pip install 'sgbt\[shap\]'"):
        io.to_shap_explanation(regressor, FRAME)
