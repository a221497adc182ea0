"""Intervals, sets and novelty scores that are calibrated from sums."""

import numpy as np
import pytest
from scipy.stats import norm

from sgbt import Feature, FederatedGBDTClassifier, FederatedGBDTRegressor
from tests.helpers import compute_signal, make_classification_data, make_regression_data

SHORT_FIT = {"n_estimators": 30, "learning_rate": 0.3, "max_depth": 3, "random_state": 0}
PRIVATE = {
    "epsilon": 1.0,
    "privacy_unit": "row",
    "features": [Feature(index, (-4, 4)) for index in range(4)],
    "noise_seed": 0,
    "random_state": 0,
}


def compute_coverage(model, X, y):
    low, high = model.predict_interval(X, confidence_level=0.9).T
    return np.mean((low <= y) & (y <= high))


@pytest.fixture(scope="module")
def regressor():
    X, y = make_regression_data(8000, noise=1.0)
    return FederatedGBDTRegressor(**SHORT_FIT).fit(X, y, client_ids=np.arange(8000) % 5)


def test_quantiles_match_true_distribution(regressor):
    X, y = make_regression_data(4000, noise=1.0, seed=1)
    assert compute_coverage(regressor, X, y) == pytest.approx(0.9, abs=0.025)
    levels = np.array([0.05, 0.5, 0.95])
    deviations = regressor.predict_quantiles(X, levels) - compute_signal(X)[:, None]
    assert norm.cdf(deviations).mean(axis=0) == pytest.approx(levels, abs=0.025)


def test_novelty_is_uniform_on_new_rows_and_high_out_of_range(regressor):
    X = make_regression_data(2000, seed=1)[0]
    assert np.mean(regressor.novelty_score(X) > 0.9) == pytest.approx(0.1, abs=0.05)
    assert np.median(regressor.novelty_score(X + 10)) > 0.98


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_sets_cover_true_class(n_classes, is_private):
    X, y = make_classification_data(12000, n_classes, noise=1.5)
    parameters = PRIVATE | {"classes": list(range(n_classes))} if is_private else SHORT_FIT
    model = FederatedGBDTClassifier(**parameters).fit(X[:8000], y[:8000])
    sets = model.predict_set(X[8000:], confidence_level=0.9)
    # Private thresholds have a margin for their noise.
    assert 0.875 < sets[np.arange(4000), y[8000:]].mean() < (0.985 if is_private else 0.96)


@pytest.mark.parametrize("epsilon", [1.0, 20.0])
def test_private_intervals_cover_within_budget(epsilon):
    X, y = make_regression_data(8000, noise=1.0)
    model = FederatedGBDTRegressor(**PRIVATE | {"epsilon": epsilon}, target_bounds=(-10, 10))
    model.fit(X[:5000], y[:5000])
    assert 0.875 < compute_coverage(model, X[5000:], y[5000:]) < 0.96
    report = model.privacy_report_
    assert "score histogram" in {release.purpose for release in report.releases}
    assert report.epsilon == pytest.approx(epsilon)


@pytest.mark.filterwarnings("ignore:1 rows lack a usable")
@pytest.mark.parametrize("loss", ["squared_error", "aft"])
@pytest.mark.parametrize("malformed_row", [None, [0.5], [1, 2, 3]])
def test_one_malformed_row_does_not_change_shape_of_private_target(malformed_row, loss):
    X, y = make_regression_data(100)
    rows = [malformed_row, *([value, value] for value in np.exp(y[1:] / 4))]
    model = FederatedGBDTRegressor(**PRIVATE, loss=loss, target_bounds=(0.1, 5), n_estimators=2)
    assert model.fit(X, rows).predict(X).shape == ((100,) if loss == "aft" else (100, 2))


@pytest.mark.parametrize("level", [0.05, 0.95])
def test_quantile_reaches_its_level_on_new_rows(level):
    rng, fractions = np.random.default_rng(0), []
    for seed in range(4):
        X = rng.normal(size=(6000, 8))
        y = X[:, 0] + rng.normal(size=6000)
        model = FederatedGBDTRegressor(loss="quantile", quantile=level, random_state=seed)
        fractions.append(np.mean(y[1000:] <= model.fit(X[:1000], y[:1000]).predict(X[1000:])))
    assert np.mean(fractions) == pytest.approx(level, abs=0.02)
