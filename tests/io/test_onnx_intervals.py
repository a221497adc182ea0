"""Exported intervals and sets, in onnxruntime against the estimator."""

import copy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import is_classifier

from sgbt import (
    Feature,
    FederatedGBDTClassifier,
    FederatedGBDTRegressor,
    SGLBClassifier,
    SGLBRegressor,
    io,
    load_model,
)
from sgbt.uncertainty.families import N_PARAMETERS
from tests.helpers import (
    SHORT_FIT,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
    make_target,
)
from tests.io.onnx_helpers import assert_matches_estimator, run_export
from tests.serialization.stored import MODEL_DIRECTORY, ROWS

SHOPS = np.array([f"shop {index}" for index in range(12)], dtype=object)


def make_rows(n_rows, seed):
    """Return a frame, and targets of several kinds by name."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, n_rows))
    shop, region = rng.integers(len(SHOPS), size=n_rows), rng.integers(3, size=n_rows)
    days, years = np.sort(rng.uniform(0, 700, n_rows)), rng.lognormal(size=n_rows)
    X = pd.DataFrame(
        {
            "a": a,
            "b": np.where(rng.random(n_rows) < 0.1, np.nan, b),
            "shop": SHOPS[shop],
            "region": np.array(["north", "south", None], dtype=object)[region],
            "size": rng.choice([0.1, 0.7], n_rows),
            "years": years,
            "date": pd.Timestamp("2021-01-01", tz="Europe/Oslo") + pd.to_timedelta(days, "D"),
        }
    )
    signal = a + np.sin(2 * b) + np.sin(shop) + days / 300 + 0.5 * (X["date"].dt.day_of_week > 4)
    signal, noise = signal.to_numpy(), rng.normal(size=n_rows)
    mean = years * np.exp(signal / 2)
    durations, limits = np.exp(signal / 2 + noise / 2), rng.exponential(6, n_rows)
    return X, {
        "skewed": signal + np.exp(a / 2) * np.sign(b) * rng.exponential(size=n_rows),
        "zeros": np.exp(signal / 2 + noise / 2) * (rng.random(n_rows) < 0.6),
        "counts": rng.poisson(3 * mean * rng.gamma(4, 0.25, n_rows)),
        "amounts": rng.gamma(2.0 * rng.poisson(mean / 2)),
        "positive": mean * rng.gamma(3, size=n_rows),
        "durations": np.column_stack(
            [np.minimum(durations, limits), np.where(durations < limits, durations, np.inf)]
        ),
        "pair": np.column_stack([signal + noise, 100 * np.exp(b / 2 + noise / 4)]),
        "binary": signal + noise > 1.5,
        "classes": np.array(["low", "medium", "high"])[np.digitize(signal + noise / 2, [0.5, 3])],
    }


def make_new_rows():
    """Return ordinary rows, and rows that differ from those of training in each possible way."""
    X = make_rows(600, seed=1)[0].sample(frac=1, random_state=0, ignore_index=True)
    X.loc[:99, "a"] *= 5
    X.loc[50:149, "shop"] = "new shop"
    X.loc[140:189, "region"] = "west"
    X.loc[180:279, "date"] += pd.Timedelta(days=600)
    X.loc[270:299, ["a", "shop", "size"]] = None
    X.loc[295:309, "date"] = pd.NaT
    X.loc[310:339, "years"] *= np.geomspace(1e-4, 1e5, 30)
    X.loc[340:341, "b"] = [np.inf, -1e300]
    return X


NEW_ROWS = make_new_rows()
FAST = SHORT_FIT | {"n_chains": 2}
EXPOSURE = {"exposure_feature": "years"}
SUBGROUPS = {"calibration_features": ["region", "size"]}
CASES = {
    "default regressor": (SGLBRegressor(), "skewed"),
    "default classifier": (SGLBClassifier(), "binary"),
    "default federated regressor": (FederatedGBDTRegressor(), "skewed"),
    "default federated classifier": (FederatedGBDTClassifier(), "classes"),
    "point mass": (SGLBRegressor(**FAST, **SUBGROUPS), "zeros"),
    "integers": (SGLBRegressor(**FAST, loss="poisson", monotonic_cst={"a": 1}), "counts"),
    "counts": (SGLBRegressor(**FAST, **EXPOSURE, loss="poisson"), "counts"),
    "amounts": (SGLBRegressor(**FAST, **EXPOSURE, loss="tweedie"), "amounts"),
    "durations": (SGLBRegressor(**FAST, loss="aft"), "durations"),
    "targets": (SGLBRegressor(**FAST, loss="gaussian", offset_feature="years"), "pair"),
    "subgroup sets": (SGLBClassifier(**FAST, **SUBGROUPS, **EXPOSURE), "binary"),
}


@pytest.fixture(scope="module")
def fit_case():
    pytest.importorskip("onnxruntime")
    X, targets = make_rows(800, seed=0)

    @cache
    def fit_model(name):
        model, target = CASES[name]
        return copy.copy(model).set_params(random_state=0, n_jobs=1).fit(X, targets[target])

    return fit_model


def test_cases_include_every_calibration_step(fit_case):
    calibrations = [fit_case(name).calibration_ for name in CASES]
    parts = [item.distribution_model for item in calibrations if item.distribution_model]
    assert any(part.shape_model for part in parts)
    assert any(len(part.target_map.point_masses) for part in parts)
    assert {part.family.name for part in parts if part.family} == set(N_PARAMETERS)
    shifts = [shift for item in calibrations for shift in item.shifts]
    assert any(shift.last_time for shift in shifts)
    assert any(shift.class_tables for shift in shifts)


@pytest.mark.parametrize("name", CASES)
def test_graph_matches_estimator_on_shifted_rows(fit_case, name):
    assert_matches_estimator(fit_case(name), NEW_ROWS)


@pytest.mark.parametrize(
    "name", ["default federated regressor", "point mass", "counts", "targets", "subgroup sets"]
)
def test_graph_matches_estimator_after_recalibration(fit_case, name):
    model, target = copy.copy(fit_case(name)), CASES[name][1]
    X, targets = make_rows(400, seed=2)
    model.calibrate(X[::2], targets[target][::2])
    assert_matches_estimator(model, NEW_ROWS, 0.98)
    model.update_calibration(X[1::2], targets[target][:200])
    assert_matches_estimator(model, NEW_ROWS, 0.6)


def test_float32_inputs_match_subgroups_of_float64_values(fit_case):
    X = NEW_ROWS[400:].astype({"a": np.float32, "b": np.float32, "years": np.float32})
    assert_matches_estimator(fit_case("point mass"), X, dtype=np.float32)


def test_level_does_not_change_prediction(fit_case):
    outputs = run_export(io.to_onnx(fit_case("targets"), dtype=np.float64), NEW_ROWS)
    assert list(outputs) == ["prediction"]
    assert_allclose(outputs["prediction"], fit_case("targets").predict(NEW_ROWS), atol=1e-4)


@pytest.mark.parametrize("name", ["counts", "amounts"])
def test_invalid_exposure_affects_only_its_row(fit_case, name):
    model, X = fit_case(name), NEW_ROWS[-4:].assign(years=[0, -1, np.nan, 2])
    intervals = run_export(io.to_onnx(model, 0.9, dtype=np.float64), X)["interval"]
    assert_allclose(intervals[:3], [[0, 0], [np.nan] * 2, [np.nan] * 2], atol=1e-30)
    assert_allclose(intervals[3:], model.predict_interval(X[3:]))


def test_graph_takes_smallest_batches(fit_case):
    model = fit_case("point mass")
    exported, expected = io.to_onnx(model, 0.9, dtype=np.float64), model.predict_interval(NEW_ROWS)
    for n_rows in (0, 1):
        actual = run_export(exported, NEW_ROWS[:n_rows])["interval"]
        assert_allclose(actual, expected[:n_rows], strict=True)


@pytest.mark.parametrize(
    "model",
    [
        FederatedGBDTRegressor(target_bounds=(-5, 5), **SHORT_FIT),
        FederatedGBDTClassifier(classes=[0, 1], **SHORT_FIT),
    ],
    ids=["regressor", "classifier"],
)
def test_private_model_matches_estimator(model):
    X, y = make_regression_data(2000)
    features = [Feature(index, (-3, 3)) for index in range(4)]
    model = copy.copy(model).set_params(epsilon=4, privacy_unit="row", features=features)
    assert_matches_estimator(model.fit(X, make_target(model, y)), 2 * X[:300])


@pytest.mark.parametrize("name", ["SGLBRegressor", "SGLBClassifier"])
def test_model_of_format_version_1_matches_estimator(name):
    model = load_model(MODEL_DIRECTORY / "v1" / f"{name}.json")
    is_categorical = model.model_.columns[-1].kind == "category"
    assert_matches_estimator(model, ROWS.astype({"flag": str if is_categorical else float}), 0.8)


def test_derived_features_match_estimator():
    X = make_regression_data(800)[0]
    model = SGLBRegressor(**FAST, derived_features=True).fit(X, np.sin(X[:, 0] - X[:, 1]))
    assert any(chain.joint_encodings for chain in model.model_.chains)
    assert_matches_estimator(model, 2 * X[:300])


def test_set_includes_class_whose_probability_equals_threshold():
    rng = np.random.default_rng(0)
    codes = rng.integers(6, size=600)
    X, y = pd.DataFrame({"shop": SHOPS[codes]}), rng.random(600) < (codes + 1) / 7
    assert_matches_estimator(FederatedGBDTClassifier(**SHORT_FIT).fit(X, y), X, 0.8)
    model = SGLBClassifier(**FAST).fit(X[:300], y[:300]).calibrate(X[300:], y[300:])
    sets = run_export(io.to_onnx(model, 0.8), X[300:])["prediction_set"]
    for label in (0, 1):
        assert sets[y[300:] == label, label].mean() >= 0.8


def test_float32_rejects_subgroups_that_it_cannot_distinguish():
    X, y = make_regression_data()
    X[:, 3] = 2**30 + (X[:, 3] > 0)
    model = SGLBRegressor(**FAST, calibration_features=[3]).fit(X, y)
    with pytest.raises(ValueError, match=r"float32.*'x3'.*dtype=numpy.float64"):
        io.to_onnx(model, 0.9)
    assert_matches_estimator(model, X)


@pytest.mark.parametrize("make_model", [make_single_chain_regressor, make_single_chain_classifier])
def test_unsupported_level_raises_error_of_estimator(make_model):
    X, y = make_regression_data(60)
    model = make_model(n_estimators=2)
    y = make_target(model, y)
    predict = model.predict_set if is_classifier(model) else model.predict_interval

    def assert_same_error(level, message):
        with pytest.raises(ValueError, match=message) as expected:
            predict(X, level)
        with pytest.raises(expected.type) as actual:
            io.to_onnx(model, level)
        assert str(actual.value) == str(expected.value)

    model.fit(X[:30], y[:30])
    assert_same_error(0.9, "no held-out rows")
    model.calibrate(X[30:], y[30:])
    assert_same_error(0.999, "tail probability")
    assert_same_error(90, "confidence_level")
    assert_matches_estimator(model, X, 0.8)
