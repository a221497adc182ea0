"""Coverage of future rows, and of rows with unseen categories."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

from sgbt import SGLBClassifier, SGLBRegressor
from tests.uncertainty.test_conformal import find_covered_rows

QUICK = {"n_estimators": 100, "n_chains": 4, "random_state": 0, "n_jobs": 1}


def make_trend(slope, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"time": np.arange(1400) // 2, "x": rng.normal(size=1400)})
    return X, slope * X.time.to_numpy() + X.x.to_numpy() + 0.5 * rng.normal(size=1400)


@pytest.mark.parametrize("slope", [0.01, -0.01, 0])
@pytest.mark.parametrize("source", ["sorted numbers", "shuffled dates", "forward splits"])
def test_intervals_cover_future_rows(slope, source):
    X, y = make_trend(slope)
    rows = np.arange(1200)
    if source == "shuffled dates":
        X["time"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(X.time, "D")
        rows = np.random.default_rng(0).permutation(rows)
    model = SGLBRegressor(**QUICK, cv=TimeSeriesSplit(4) if source == "forward splits" else None)
    model = pickle.loads(pickle.dumps(model.fit(X.iloc[rows], y[rows])))
    assert 0.85 < find_covered_rows(model, X[1200:], y[1200:]).mean() <= 0.98
    assert np.abs(model.predict(X[1200:]) - y[1200:]).mean() < 1


def test_time_feature_changes_only_future_intervals():
    X, y = make_trend(0.01)
    with_time, without = (
        SGLBRegressor(**QUICK, time_feature=name).fit(X[:1200], y[:1200]) for name in ("time", None)
    )
    assert_array_equal(with_time.predict(X), without.predict(X))
    assert_array_equal(with_time.predict_interval(X[:1200]), without.predict_interval(X[:1200]))
    # The trend rises, so only the upper bound moves away from the prediction.
    below, above = np.abs(with_time.predict_interval(X[1300:]).T - without.predict(X[1300:]))
    assert above.mean() > 1.5 * below.mean()
    widths = np.diff(with_time.predict_interval(pd.DataFrame({"time": [599, 650, 800], "x": 0})))
    assert (np.diff(widths[:, 0]) > 0).all()


def test_sets_cover_future_rows():
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(4000), rng.normal(size=4000)]
    y = (np.sin(X[:, 0] / 150) + X[:, 1] / 2 + 0.2 * rng.normal(size=4000) > 0).astype(int)
    model = SGLBClassifier(**QUICK).fit(X[:3000], y[:3000])
    assert find_covered_rows(model, X[3000:], y[3000:]).mean() > 0.85
    model.set_params(time_feature=None).fit(X[:3000], y[:3000])
    assert find_covered_rows(model, X[3000:], y[3000:]).mean() < 0.8


def test_warm_start_with_forward_splits_stays_calibrated():
    X, y = make_trend(0)
    model = SGLBRegressor(**QUICK | {"n_estimators": 5}, cv=TimeSeriesSplit(4), warm_start=True)
    model.fit(X[:800], y[:800]).set_params(n_estimators=60).fit(X[:1200], y[:1200])
    assert model.n_estimators_ > 5
    assert find_covered_rows(model, X[1200:], y[1200:]).mean() > 0.85


@pytest.mark.parametrize("estimator_class", [SGLBRegressor, SGLBClassifier])
@pytest.mark.parametrize("convert_id", [lambda number: f"P{number}", int], ids=["text", "integer"])
def test_new_identifiers_are_covered(estimator_class, convert_id):
    rng = np.random.default_rng(0)
    patient = np.arange(300).repeat(15)
    ids, age = rng.permutation(300), rng.normal(size=300)
    # The age identifies a patient too, so hiding the id alone would understate the error.
    X = pd.DataFrame(
        {"id": list(map(convert_id, ids[patient])), "age": age[patient], "x": rng.normal(size=4500)}
    )
    y = X.x.to_numpy() + 2 * rng.normal(size=300)[patient] + 0.3 * rng.normal(size=4500)
    y = (y > 0).astype(int) if estimator_class is SGLBClassifier else y
    is_training = (patient < 100) & (np.arange(4500) % 5 > 0)
    model = pickle.loads(pickle.dumps(estimator_class(**QUICK).fit(X[is_training], y[is_training])))
    is_covered = find_covered_rows(model, X, y)
    assert 0.85 < is_covered[patient >= 100].mean() < 0.98
    assert 0.85 < is_covered[(patient < 100) & ~is_training].mean() < 0.98


def test_new_category_among_few_gets_the_spread_of_the_known_ones():
    rng = np.random.default_rng(0)
    city, effects = rng.integers(5, size=1000), np.array([-4, -2, 0, 2, 4])
    X = pd.DataFrame({"city": np.array(list("abcde"))[city], "x": rng.normal(size=1000)})
    model = SGLBRegressor(**QUICK).fit(X, effects[city] + X.x + 0.3 * rng.normal(size=1000))
    known, (low, high) = model.predict_interval(pd.DataFrame({"city": ["c", "new"], "x": 0.0}))
    assert np.diff(known) < 1.5
    assert -10 < low < -4 < 4 < high < 10


def test_mistyped_date_does_not_hide_the_future():
    X, y = make_trend(0.02)
    X["time"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(X.time, "D")
    X.loc[5, "time"] = pd.Timestamp("2099-01-01")
    model = SGLBRegressor(**QUICK).fit(X[:1200], y[:1200])
    assert find_covered_rows(model, X[1200:], y[1200:]).mean() > 0.8


@pytest.mark.parametrize("name", ["crossing zero", "steps"])
def test_forecast_leaves_the_training_range_of_the_target(name):
    time = np.arange(1200)
    y = {
        "crossing zero": 105 - time / 10 + np.random.default_rng(0).normal(size=1200),
        "steps": time // 100,
    }[name]
    model = SGLBRegressor(**QUICK).fit(time[:1000, None], y[:1000])
    assert find_covered_rows(model, time[1000:, None], y[1000:]).mean() > 0.75


def test_trend_is_not_taken_for_a_season():
    time = np.arange(1200)
    X = pd.DataFrame({"date": pd.date_range("2020", periods=1200)})
    y = time / 10 + 3 * np.random.default_rng(0).normal(size=1200)
    predictions = SGLBRegressor(**QUICK).fit(X[:1000], y[:1000]).predict(X[1000:])
    assert predictions.mean() == pytest.approx(100, abs=4)
