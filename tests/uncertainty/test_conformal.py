"""Coverage for subgroups, classes and new rows, and under drift."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sgbt import SGLBClassifier, SGLBRegressor
from tests.helpers import (
    make_classification_data,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)

QUICK = {"n_estimators": 40, "max_depth": 3, "random_state": 0, "n_jobs": 1}


def find_covered_rows(model, X, y, level=0.9, **options):
    if hasattr(model, "classes_"):
        return model.predict_set(X, level, **options)[np.arange(len(y)), y]
    low, high = model.predict_interval(X, level).T
    return (low <= y) & (y <= high)


@pytest.mark.parametrize("is_fitted_with_folds", [False, True])
@pytest.mark.parametrize(("n_rows", "level"), [(19, 0.9), (30, 0.83)])
def test_calibrate_has_the_split_conformal_guarantee(n_rows, level, is_fitted_with_folds):
    X, y = make_regression_data(3300)
    # The new rows have another distribution than the training rows.
    y[300:] += 2 + np.random.default_rng(0).standard_t(2, 3000)
    model = (
        SGLBRegressor(**QUICK, n_chains=2)
        if is_fitted_with_folds
        else make_single_chain_regressor()
    )
    model.fit(X[:300], y[:300])
    # Each row of a pool is the test row once, so the mean is the exact coverage probability.
    rows = np.arange(300, 301 + n_rows)
    coverage = np.mean(
        [
            find_covered_rows(
                copy.copy(model).calibrate(X[others], y[others]), X[[row]], y[[row]], level
            )
            for row in rows
            for others in [rows[rows != row]]
        ]
    )
    assert level - 1e-9 <= coverage <= level + 2 / (n_rows + 1)


@pytest.mark.parametrize("class_conditional", [False, True])
def test_calibrated_sets_have_the_split_conformal_guarantee(class_conditional):
    X, y = make_classification_data(390, 3, noise=1.5)
    model, rows = make_single_chain_classifier().fit(X[:300], y[:300]), np.arange(300, 390)
    is_covered = np.concatenate(
        [
            find_covered_rows(
                copy.copy(model).calibrate(X[others], y[others]),
                X[[row]],
                y[[row]],
                0.8,
                class_conditional=class_conditional,
            )
            for row in rows
            for others in [rows[rows != row]]
        ]
    )
    groups = y[rows] * class_conditional
    assert (np.bincount(groups, is_covered) / np.bincount(groups)).min() >= 0.8 - 1e-9
    assert is_covered.mean() < 0.9


def test_sets_cover_a_rare_class_by_default():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24_000, 3))
    y = (X[:, 0] + 1.5 * rng.normal(size=len(X)) > 3).astype(int)
    model, X, y = SGLBClassifier(**QUICK).fit(X[:4000], y[:4000]), X[4000:], y[4000:]
    coverage = np.bincount(y, find_covered_rows(model, X, y)) / np.bincount(y)
    assert 0.87 < coverage.min() <= coverage.max() < 0.97
    assert find_covered_rows(model, X, y, class_conditional=False)[y == 1].mean() < 0.2
    assert model.predict_set(X, 0.2).any(axis=1).all()


def test_class_with_too_few_rows_is_in_every_set():
    X, y = make_classification_data(300)
    y[:4] = 2
    assert SGLBClassifier(**QUICK).fit(X, y).predict_set(X)[:, 2].all()


def make_subgroups(n_rows, seed):
    rng = np.random.default_rng(seed)
    region = rng.choice(4, n_rows, p=[0.8, 0.1, 0.098, 0.002])
    X = pd.DataFrame({"region": np.array(list("abcd"))[region], "x": rng.normal(size=n_rows)})
    return X, X.x.to_numpy() + np.array([1, 5, 0.2, 1])[region] * rng.normal(size=n_rows), region


@pytest.mark.parametrize("calibration_features", [None, ["region"]])
def test_subgroups_get_their_own_width(calibration_features):
    model = SGLBRegressor(**QUICK, calibration_features=calibration_features)
    X, y, region = make_subgroups(20_000, 1)
    is_covered = find_covered_rows(model.fit(*make_subgroups(4000, 0)[:2]), X, y)
    coverage = (np.bincount(region, is_covered) / np.bincount(region))[:3]
    assert 0.85 < coverage.min() <= coverage.max() < 0.96


@pytest.mark.parametrize("estimator_class", [SGLBRegressor, SGLBClassifier])
def test_calibration_features_cover_subgroups_that_the_model_never_saw(estimator_class):
    X, y, region = make_subgroups(26_000, 0)
    y[:2000] = X.x[:2000] + np.random.default_rng(1).normal(size=2000)
    y = (y > 0).astype(int) if estimator_class is SGLBClassifier else y
    model = estimator_class(**QUICK, n_chains=2, calibration_features=["region"])
    model.fit(X[:2000], y[:2000]).calibrate(X[2000:8000], y[2000:8000])
    model = pickle.loads(pickle.dumps(model))
    is_covered = find_covered_rows(model, X[8000:], y[8000:])
    assert (np.bincount(region[8000:], is_covered) / np.bincount(region[8000:]))[:3].min() > 0.87
    assert find_covered_rows(model, X[:500].assign(region="new"), y[:500]).mean() > 0.85


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"calibration_features": ["state"]}, "calibration_features refers to the column 'state'"),
        ({"calibration_features": ["x"], "monotonic_cst": {"x": 1}}, "and in monotonic_cst"),
        ({"time_feature": "region"}, "column of dates or numbers"),
        ({"time_feature": "day"}, "time_feature refers to the column 'day'"),
    ],
)
def test_invalid_column_parameter_raises(parameters, message):
    with pytest.raises(ValueError, match=message):
        SGLBRegressor(**parameters).fit(*make_subgroups(50, 0)[:2])


@pytest.mark.parametrize("shift", ["level", "noise", "quiet", "none", "labels"])
@pytest.mark.slow
def test_update_calibration_restores_running_coverage(shift):
    rng = np.random.default_rng(0)
    if shift == "labels":
        X, y = make_classification_data(3000)
        y[1000:] ^= rng.random(2000) < 0.3
        model = SGLBClassifier(**QUICK, n_chains=3)
    else:
        X, y = make_regression_data(3000, noise=0)
        noise = rng.normal(size=3000)
        noise[1000:] = {"level": noise + 8, "noise": 4 * noise, "quiet": noise / 4, "none": noise}[
            shift
        ][1000:]
        model, y = SGLBRegressor(**QUICK, n_chains=3), y + noise
    expected, is_covered = model.fit(X[:1000], y[:1000]).predict(X), []
    for rows in np.arange(1000, 3000).reshape(-1, 20):
        is_covered.append(find_covered_rows(model, X[rows], y[rows]))
        model.update_calibration(X[rows], y[rows])
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.02)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), expected)


def test_update_calibration_is_independent_of_batching():
    X, y = make_regression_data(900)
    whole = SGLBRegressor(**QUICK, n_chains=2).fit(X[:500], y[:500])
    batched = pickle.loads(
        pickle.dumps(copy.copy(whole).update_calibration(X[500:600], y[500:600] + 1))
    )
    batched.update_calibration(X[600:], y[600:] + 1)
    whole.update_calibration(X[500:], y[500:] + 1)
    assert_array_equal(batched.predict_interval(X), whole.predict_interval(X))


@pytest.mark.parametrize("make_model", [make_single_chain_regressor, make_single_chain_classifier])
def test_update_of_uncalibrated_model_raises_with_remedy(make_model):
    X, y = make_classification_data(100)
    with pytest.raises(ValueError, match=r"calibrate\(X, y\)"):
        make_model().fit(X, y).update_calibration(X, y)


@pytest.mark.parametrize("method", ["calibrate", "update_calibration"])
@pytest.mark.parametrize("mean", [2, 1e6])
def test_model_of_a_constant_target_can_be_recalibrated(method, mean):
    X, _ = make_regression_data(3000)
    y = np.random.default_rng(0).poisson(mean, 3000)
    model = SGLBRegressor(**QUICK).fit(X[:200], np.zeros(200))
    getattr(model, method)(X[200:1200], y[200:1200])
    assert find_covered_rows(model, X[1200:], y[1200:]).mean() > 0.86


def test_update_keeps_a_class_with_too_few_rows_in_every_set():
    X, y = make_classification_data(300)
    y[:5] = 2
    model = SGLBClassifier(**QUICK).fit(X, y).update_calibration(X[-1:], y[-1:])
    assert model.predict_set(X)[:, 2].all()
