"""Exchange of models with offsets, censored durations and several targets."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose
from scipy import stats

from sgbt import SGLBClassifier, SGLBRegressor, io, load_model
from sgbt.metrics import coverage_score
from tests.helpers import (
    SHORT_FIT,
    SINGLE_CHAIN,
    make_federated_regressor,
    make_regression_data,
    predict_outputs,
)
from tests.io.test_onnx import run_graph

TOLERANCE = {"rtol": 2e-5, "atol": 2e-5}
X, SIGNAL = make_regression_data(300)
X = pd.DataFrame(X, columns=["a", "b", "c", "shift"]).assign(years=np.geomspace(0.1, 30, 300))
DURATIONS = np.exp(3 + SIGNAL / 2)
BOUNDS = np.column_stack([DURATIONS.clip(max=40), np.where(DURATIONS < 40, DURATIONS, np.inf)])
TARGETS = np.column_stack([DURATIONS, 100 + X.b, np.exp(X.c)])
EXPOSURE, OFFSET = {"exposure_feature": "years"}, {"offset_feature": "shift"}
CASES = {
    "exposure": ({"loss": "poisson"} | EXPOSURE | OFFSET, DURATIONS * X.years),
    "offset": (OFFSET, SIGNAL + X["shift"]),
    "binary": ({"loss": "log_loss"} | EXPOSURE | OFFSET, SIGNAL > 0),
    "smooth": ({"loss": "smooth_zero_one"} | OFFSET, SIGNAL > 0),
    "aft": ({"loss": "aft", "n_chains": 2}, BOUNDS),
    "aft with offset": ({"loss": "aft"} | OFFSET, BOUNDS),
    "targets": ({"loss": "gaussian"}, TARGETS),
    "targets with exposure": ({"loss": "tweedie"} | EXPOSURE, TARGETS),
}


@pytest.fixture(scope="module")
def models():
    defaults = SHORT_FIT | SINGLE_CHAIN | {"n_estimators": 4}
    return {
        name: (SGLBClassifier if y.dtype == bool else SGLBRegressor)(**defaults | parameters).fit(
            X, y
        )
        for name, (parameters, y) in CASES.items()
    }


def compute_offset(model):
    has_exposure, has_offset = bool(model.exposure_feature), bool(model.offset_feature)
    return (has_exposure * np.log(X.years) + has_offset * X["shift"]).to_numpy()


@pytest.mark.parametrize("name", CASES)
def test_onnx_matches_predict(models, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph = io.to_onnx(models[name], dtype=np.float64).SerializeToString()
    actual = onnxruntime.InferenceSession(graph).run(None, {"X": X.to_numpy()})[-1]
    assert_allclose(actual, predict_outputs(models[name], X), **TOLERANCE, strict=True)


def test_onnx_reads_exposure_beside_categories():
    frame = X[["years"]].assign(group=np.where(X.a > 0, "high", "low"))
    model = make_federated_regressor(loss="poisson", **EXPOSURE).fit(frame, TARGETS)
    columns = [frame.years.to_numpy(np.float32), frame.group.to_numpy(object)]
    assert_allclose(run_graph(io.to_onnx(model), columns)[0], model.predict(frame), **TOLERANCE)


@pytest.mark.parametrize("name", [name for name in CASES if name != "smooth"])
def test_xgboost_with_base_margin_matches_predict(models, name):
    model = models[name]
    expected = model.predict_proba(X)[:, 1] if name == "binary" else model.predict(X)
    margin = np.broadcast_to(compute_offset(model), expected.T.shape).T
    matrix = xgboost.DMatrix(X, base_margin=margin.copy() if margin.any() else None)
    assert_allclose(io.to_xgboost(model, drop_offset=True).predict(matrix), expected, **TOLERANCE)


def test_xgboost_without_base_margin_predicts_for_unit_exposure(models):
    actual = io.to_xgboost(models["exposure"], drop_offset=True).inplace_predict(X)
    assert_allclose(actual, models["exposure"].predict(X.assign(years=1, shift=0)), **TOLERANCE)


def get_aft_parameters(booster):
    return json.loads(booster.save_config())["learner"]["objective"]["aft_loss_param"]


def test_xgboost_aft_likelihood_has_fitted_scale(models):
    model = models["aft"]
    raw = model.model_.predict_raw(model._read_table(X))
    distribution = stats.fisk(np.exp(-raw[1]), scale=model.predict(X))
    lower, upper = BOUNDS.T
    expected = -np.where(lower == upper, distribution.logpdf(lower), distribution.logsf(lower))
    matrix = xgboost.DMatrix(X, label_lower_bound=lower, label_upper_bound=upper)
    booster = io.to_xgboost(model)
    # XGBoost's default metric does not use the objective's parameters.
    booster.set_param(get_aft_parameters(booster) | {"eval_metric": "aft-nloglik"})
    assert_allclose(float(booster.eval(matrix).split(":")[1]), expected.mean(), 1e-4)


def test_unsupported_export_raises_value_error(models, tmp_path):
    with pytest.raises(ValueError, match=r"exposure_feature and offset_feature.*drop_offset=True"):
        io.to_xgboost(models["exposure"])
    with pytest.raises(ValueError, match=r"offset_feature.*to_onnx"):
        io.to_xgboost(models["smooth"], drop_offset=True)
    messages = {"offset": "offset_feature", "aft": "AFT", "targets": "several targets"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            io.to_pfl(models[name], tmp_path)


@pytest.mark.parametrize("name", ["exposure", "aft with offset", "targets with exposure"])
def test_listed_terms_sum_to_raw_prediction(models, name):
    model = models[name]
    intercept_line, offset_line, *_ = io.to_text(model).splitlines()
    assert ("log('years')" in offset_line) == bool(model.exposure_feature)
    assert ("'shift'" in offset_line) == bool(model.offset_feature)
    values = {(row["tree"], row["leaf"]): row["value"] for row in io.to_table(model)}
    raw = np.array(json.loads(f"[{intercept_line.removeprefix('intercept: ')}]"))
    raw = raw + sum(np.array(values[key]) for key in enumerate(model.apply(X[:1])[0]))
    expected = np.log(model.predict(X[:1])).ravel()
    assert_allclose(raw[: len(expected)] + compute_offset(model)[0], expected, atol=1e-4)


def train_aft_booster(distribution):
    matrix = xgboost.DMatrix(X, label_lower_bound=BOUNDS[:, 0], label_upper_bound=BOUNDS[:, 1])
    parameters = {"aft_loss_distribution": distribution, "aft_loss_distribution_scale": 0.5}
    parameters |= {"objective": "survival:aft", "base_score": 20, "max_depth": 2, "nthread": 1}
    return xgboost.train(parameters, matrix, 4)


@pytest.mark.parametrize("kind", ["logistic", "normal", "reg:squarederror", "count:poisson"])
def test_import_matches_xgboost_and_supports_warm_start(kind, tmp_path):
    if ":" in kind:
        y, parameters = TARGETS, {"objective": kind, "max_depth": 2, "nthread": 1}
        booster = xgboost.train(parameters, xgboost.DMatrix(X, y), 4)
    else:
        y, booster = BOUNDS, train_aft_booster(kind)
    io.from_xgboost(booster).save_model(tmp_path / "model.json")
    model = load_model(tmp_path / "model.json")
    assert_allclose(model.predict(X), booster.inplace_predict(X), **TOLERANCE)
    initial_score = model.score(X, y)
    model.set_params(warm_start=True, **SHORT_FIT | {"n_estimators": 20}).fit(X, y)
    assert model.score(X, y) > initial_score


@pytest.mark.parametrize(("name", "stddev"), [("logistic", np.pi / 3**0.5), ("normal", 1)])
def test_aft_import_keeps_variance(name, stddev):
    booster = io.to_xgboost(io.from_xgboost(train_aft_booster(name)))
    scale = get_aft_parameters(booster)["aft_loss_distribution_scale"]
    assert_allclose(stats.logistic.std(scale=float(scale)), 0.5 * stddev, rtol=1e-6)


def test_unsupported_aft_import_raises_value_error(tmp_path):
    booster = train_aft_booster("extreme")
    with pytest.raises(ValueError, match="'extreme'"):
        io.from_xgboost(booster)
    booster.dump_model(tmp_path / "dump.json", dump_format="json")
    with pytest.raises(ValueError, match=r"survival:aft.*save_model"):
        io.from_xgboost(tmp_path / "dump.json", objective="survival:aft", base_score=20)


@pytest.mark.parametrize("n_targets", [1, 2])
def test_calibrate_gives_import_intervals(n_targets):
    X, y = make_regression_data(1500)
    y = np.column_stack([y, 50 * y + X[:, 3]])[:, :n_targets].squeeze()
    model = io.from_xgboost(xgboost.train({"nthread": 1}, xgboost.DMatrix(X[:200], y[:200]), 4))
    with pytest.raises(ValueError, match="calibrate"):
        model.predict_interval(X)
    intervals = model.calibrate(X[200:590], y[200:590]).predict_interval(X[590:])
    assert coverage_score(y[590:], intervals) == pytest.approx(0.9, abs=0.05)
