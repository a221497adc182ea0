import json
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

from sgbt import Feature, SGLBClassifier, SGLBRegressor, io, load_model
from tests.helpers import (
    SHORT_FIT,
    make_federated_classifier,
    make_federated_regressor,
    make_mixed_frame,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
    predict_outputs,
)
from tests.losses.custom import Expectile

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}
TARGETS = {
    "regression": lambda y: 100 + y,
    "count": lambda y: np.exp(y / 3),
    "binary": lambda y: (y > 0).astype(int),
    "multiclass": lambda y: np.digitize(y, [-1, 0, 2]),
}


def make_frame(n_rows=500, seed=0):
    """Return X with integer, float, missing and categorical values, and a target y."""
    X, y = make_mixed_frame(n_rows, seed)
    high_cardinality = pd.Categorical(
        [f"L{code}" for code in (X.a * 25).round().clip(-50, 50).astype(int)],
        [f"L{code}" for code in range(-50, 51)],
    )
    return X.assign(
        c=(3 * X.c).round(), city=X.city.astype("category"), flag=1 * X.flag, many=high_cardinality
    ), y


def set_values_to_thresholds(model, X):
    X = X.astype({"c": float})
    splits = [
        row for row in io.to_table(model) if row["threshold"] is not None and row["threshold"] < 1e9
    ]
    for row_index, row in enumerate(splits[: len(X) // 2]):
        if row["feature"] != "flag":
            X.loc[row_index, row["feature"]] = row["threshold"]
    return X


XGBOOST_MODELS = {
    "regression": xgboost.XGBRegressor(),
    "count": xgboost.XGBRegressor(objective="count:poisson"),
    "binary": xgboost.XGBClassifier(booster="dart", rate_drop=0.3),
    "multiclass": xgboost.XGBClassifier(grow_policy="lossguide", max_depth=0, max_leaves=40),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("source", ["object", "json", "ubj", "model"])
def test_imported_model_matches_xgboost(task, source, tmp_path):
    X, y = make_frame()
    xgboost_model = (
        clone(XGBOOST_MODELS[task])
        .set_params(n_estimators=8, enable_categorical=True)
        .fit(X, TARGETS[task](y))
    )
    xgboost_model.save_model(tmp_path / f"trees.{source}")
    imported_model = io.from_xgboost(
        xgboost_model if source == "object" else tmp_path / f"trees.{source}"
    )
    X = set_values_to_thresholds(imported_model, make_frame(seed=1)[0])
    assert_allclose(
        predict_outputs(imported_model, X), predict_outputs(xgboost_model, X), **TOLERANCE
    )
    if source == "object":
        matrix = xgboost.DMatrix(X, enable_categorical=True)
        expected = xgboost_model.get_booster().predict(matrix, pred_contribs=True)
        assert_allclose(
            imported_model.predict_contributions(X), expected.swapaxes(1, -1), rtol=1e-4, atol=1e-4
        )
        assert_allclose(
            io.to_xgboost(imported_model).predict(matrix),
            xgboost_model.get_booster().predict(matrix),
            **TOLERANCE,
        )


@pytest.mark.parametrize("task", TARGETS)
def test_dump_import_requires_unrecorded_parameters(task, tmp_path):
    X, y = make_frame()
    xgboost_model = clone(XGBOOST_MODELS[task]).set_params(
        booster="gbtree",
        rate_drop=0,
        n_estimators=4,
        enable_categorical=True,
        base_score=0.4,
        verbosity=0,
    )
    xgboost_model.fit(X, TARGETS[task](y)).get_booster().dump_model(
        tmp_path / "dump.json", dump_format="json"
    )
    with pytest.raises(ValueError, match=r"objective=.*base_score="):
        io.from_xgboost(tmp_path / "dump.json")
    categories = {name: list(X[name].cat.categories) for name in ("city", "many")}
    imported_model = io.from_xgboost(
        tmp_path / "dump.json",
        objective=xgboost_model.objective,
        base_score=0.4,
        features=list(X),
        categories=categories,
        classes=getattr(xgboost_model, "classes_", None),
    )
    assert_allclose(
        predict_outputs(imported_model, X), predict_outputs(xgboost_model, X), **TOLERANCE
    )
    with pytest.raises(ValueError, match="covers"):
        imported_model.predict_contributions(X)


@pytest.mark.parametrize("task", TARGETS)
def test_imported_model_supports_warm_start(task, tmp_path):
    X, y = make_frame()
    y = TARGETS[task](y)
    io.from_xgboost(
        clone(XGBOOST_MODELS[task]).set_params(n_estimators=2, enable_categorical=True).fit(X, y)
    ).save_model(tmp_path / "model.json")
    model = load_model(tmp_path / "model.json")
    initial_predictions, score, n_trees = model.predict(X), model.score(X, y), model.n_estimators_
    model.set_params(warm_start=True, n_estimators=n_trees + 20, learning_rate=0.3).fit(X, y)
    stage = list(model.staged_predict(X))[n_trees - 1]
    if task == "count":
        # Under a log link, each stage is balanced to the total of the new targets.
        assert_allclose(stage, initial_predictions * y.sum() / initial_predictions.sum(), rtol=1e-5)
    else:
        assert_array_equal(stage, initial_predictions)
    assert model.score(X, y) > score + 0.01


EXPORT_CASES = [
    ("regression", make_single_chain_regressor(model_shrink_rate=0.1)),
    ("regression", SGLBRegressor(**SHORT_FIT, loss="gaussian")),
    ("count", SGLBRegressor(**SHORT_FIT, loss="poisson")),
    ("count", make_federated_regressor(loss="gamma")),
    ("binary", SGLBClassifier(**SHORT_FIT, loss="smooth_zero_one")),
    ("binary", make_federated_classifier()),
    ("multiclass", SGLBClassifier(**SHORT_FIT)),
]


@pytest.mark.parametrize(("task", "model"), EXPORT_CASES)
def test_xgboost_export_matches_predict(task, model):
    X, y = make_frame()
    model = clone(model).fit(X, TARGETS[task](y))
    X = make_frame(seed=1)[0]
    actual = io.to_xgboost(model).predict(make_dmatrix_with_known_categories(model, X))
    expected = predict_outputs(model, X)
    assert_allclose(actual, expected[:, 1] if task == "binary" else expected, **TOLERANCE)


def make_dmatrix_with_known_categories(model, X):
    """Set unseen categories to missing in X, in place, because XGBoost rejects them."""
    for name, column in zip(X, model.model_.columns, strict=True):
        if column.levels:
            X[name] = X[name].cat.set_categories(column.levels[::-1])
    return xgboost.DMatrix(X, enable_categorical=True)


def run_onnx(exported, X, dtype):
    onnx.checker.check_model(exported, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    if isinstance(X, np.ndarray):
        return session.run(None, {"X": X.astype(dtype)})
    inputs = {
        name: X[[name]].astype(object).fillna("").to_numpy()
        if X[name].dtype == "category"
        else X[[name]].to_numpy(dtype)
        for name in X
    }
    return session.run(None, inputs)


@pytest.mark.parametrize(("task", "model"), EXPORT_CASES)
def test_onnx_export_matches_predict(task, model):
    X, y = make_frame()
    model = clone(model).fit(X, TARGETS[task](y))
    X = set_values_to_thresholds(model, make_frame(seed=1)[0])
    X["city"] = X.city.cat.rename_categories({"Lima": "Quito"})
    results = run_onnx(io.to_onnx(model, dtype=np.float64), X, np.float64)
    assert_allclose(results[-1], predict_outputs(model, X), **TOLERANCE)
    if is_classifier(model):
        assert_array_equal(results[0], model.predict(X))


def test_onnx_export_supports_federated_identifier_column():
    X, y = make_frame()
    X["id"] = [f"row {index}" for index in range(len(X))]
    X["id"] = X["id"].astype("category")
    model = make_federated_regressor().fit(X, y)
    results = run_onnx(io.to_onnx(model, dtype=np.float64), X, np.float64)
    assert_allclose(results[-1], predict_outputs(model, X), **TOLERANCE)


def test_onnx_accepts_float32_matrix_and_returns_string_labels():
    X, y = make_regression_data()
    X = X.astype(np.float32)
    model = make_single_chain_classifier().fit(X, np.where(y > 0, "sí", "no"))
    assert_array_equal(run_onnx(io.to_onnx(model), X, np.float32)[0], model.predict(X))


def predict_pfl_tree(node, row):
    while "leaf" not in node:
        child_id = node["yes"] if row[node["split"]] <= node["split_condition"] else node["no"]
        node = next(child for child in node["children"] if child["nodeid"] == child_id)
    return node["leaf"]


@pytest.mark.parametrize(
    "model",
    [
        SGLBRegressor(**SHORT_FIT),
        make_federated_classifier(features=[Feature(j, (-4, 4), n_questions=3) for j in range(4)]),
    ],
    ids=repr,
)
def test_pfl_export_matches_raw_prediction(model, tmp_path):
    X, y = make_regression_data()
    X, task = X.round(), "binary" if is_classifier(model) else "regression"
    model = clone(model).fit(X, TARGETS[task](y))
    trees = json.loads(io.to_pfl(model, tmp_path / "new").read_text())
    raw = getattr(model, "decision_function", model.predict)(X)
    assert_allclose([sum(predict_pfl_tree(tree, row) for tree in trees) for row in X], raw)
    assert_allclose(
        predict_outputs(io.from_pfl(tmp_path / "new", task, features=4), X),
        predict_outputs(model, X),
    )


@pytest.mark.parametrize(
    ("export", "columns", "parameters", "message"),
    [
        ("to_pfl", ["city"], {}, "categories.*'city'"),
        ("to_pfl", ["gaps"], {}, "missing values.*'gaps'"),
        ("to_pfl", ["a"], {"loss": "poisson"}, "log link"),
        ("to_xgboost", ["when"], {}, "dates or times.*'when'"),
        ("to_xgboost", ["stamp"], {}, "float32.*'stamp'"),
        ("to_onnx", ["stamp"], {}, "float32.*'stamp'.*float64"),
        ("to_onnx", ["a"], {"loss": Expectile()}, "custom loss Expectile"),
    ],
)
def test_unsupported_export_raises_value_error(export, columns, parameters, message, tmp_path):
    X, y = make_mixed_frame()
    X = X.assign(stamp=1.7e9 + X.a, when=pd.to_datetime(X.a, unit="D"), gaps=X.a.mask(y < -2))
    model = make_single_chain_regressor(**parameters).fit(X[columns], y + 20)
    with pytest.raises(ValueError, match=message):
        getattr(io, export)(model, *[tmp_path] * (export == "to_pfl"))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"booster": "gblinear"}, "gblinear"),
        ({"objective": "reg:squaredlogerror"}, "squaredlogerror"),
        ({"missing": 0}, "missing=0"),
    ],
)
def test_unsupported_import_raises_value_error(parameters, message):
    X, y = make_regression_data()
    with pytest.raises(ValueError, match=message):
        io.from_xgboost(xgboost.XGBRegressor(n_estimators=2, **parameters).fit(X, y + 20))


def test_xgboost_export_omits_invalid_feature_names():
    X, y = make_regression_data()
    X_named = pd.DataFrame(X, columns=["a[0]", "b, c", "温度", "<"])
    model = make_single_chain_regressor().fit(X_named, y)
    assert_allclose(io.to_xgboost(model).inplace_predict(X), model.predict(X_named), **TOLERANCE)


def test_missing_dependency_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install 'sgbt\[onnx\]'"):
        io.to_onnx(make_single_chain_regressor().fit(*make_regression_data()))


def test_to_text_formats_nested_conditions():
    X = pd.DataFrame({"city": ["Oslo", "Lima"] * 4})
    model = make_federated_regressor(
        n_estimators=2, learning_rate=0.5, l2_regularization=0, min_samples_leaf=1
    ).fit(X, [3, 1] * 4)
    assert io.to_text(model, max_trees=1).splitlines() == [
        "intercept: 2",
        "tree 0:",
        "    if 'city' in ['Lima'] or missing:",
        "        -0.5",
        "    else:",
        "        +0.5",
        "and 1 more trees",
    ]


@pytest.mark.parametrize("make_model", [make_single_chain_regressor, make_federated_regressor])
@pytest.mark.parametrize("categories", [[" a", " b", "c "], ["1", "2", "10"], [1, 2, 10]], ids=str)
def test_xgboost_export_preserves_category_spellings(make_model, categories):
    X, y = pd.DataFrame({"x": pd.Categorical(categories * 20)}), [0.0, 5.0, 2.0] * 20
    model = make_model().fit(X, y)
    assert_allclose(io.to_xgboost(model).inplace_predict(X), model.predict(X), **TOLERANCE)


@pytest.mark.parametrize("values", [2**27 + np.arange(100) % 2, 1.7e9 + 201 * np.arange(100)])
def test_insufficient_float32_precision_raises_value_error(values):
    with pytest.raises(ValueError, match="float32"):
        io.to_xgboost(
            make_single_chain_regressor().fit(
                values[:, None], np.sin(np.arange(100) % 2 + np.arange(100) / 9)
            )
        )
