"""Predictive distributions, against the closed forms that generated the data."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from scipy.special import expit

from sgbt import SGLBRegressor, load_model

QUICK = {"n_estimators": 60, "max_depth": 4, "n_chains": 5, "random_state": 0, "n_jobs": 1}
X, X_NEW = np.random.default_rng(0).normal(size=(2, 4000, 3))
TARGETS = {
    "normal": lambda X, rng: stats.norm(X[:, 0], np.exp(X[:, 1] / 3)).rvs(random_state=rng),
    "counts": lambda X, rng: rng.poisson(np.exp(X[:, 0] / 2)),
    "zero-inflated": lambda X, rng: (
        (rng.random(len(X)) > expit(2 * X[:, 0])) * rng.lognormal(X[:, 1] / 2, 0.5)
    ),
    "bimodal": lambda X, rng: (
        X[:, 0]
        + np.where(
            X[:, 1] > 0,
            rng.choice([-1, 1], len(X)) + rng.normal(0, 0.2, len(X)),
            rng.normal(size=len(X)),
        )
    ),
}


@pytest.fixture(scope="module")
def models():
    return {
        name: SGLBRegressor(**QUICK).fit(X, draw(X, np.random.default_rng(1)))
        for name, draw in TARGETS.items()
    }


@pytest.mark.parametrize("name", TARGETS)
def test_probability_integral_transform_is_uniform(models, name):
    rng = np.random.default_rng(2)
    y, distribution = TARGETS[name](X_NEW, rng), models[name].predict_distribution(X_NEW)
    transform = rng.uniform(distribution.cdf(y - 1e-9), distribution.cdf(y) + 1e-8)
    assert stats.kstest(transform, "uniform").statistic < 0.035


@pytest.mark.parametrize("name", TARGETS)
def test_methods_agree_with_each_other(models, name):
    model, rows = models[name], X_NEW[:20]
    distribution, levels = model.predict_distribution(rows), np.linspace(0.01, 0.99, 15)[:, None]
    quantiles = distribution.icdf(levels)
    assert_array_equal(quantiles.T, model.predict_quantiles(rows, levels[:, 0]))
    assert_array_equal(distribution.interval(0.8), model.predict_interval(rows, 0.8))
    assert_array_equal(distribution.standard_deviation(), model.predict(rows, return_std=True)[1])
    assert (distribution.cdf(quantiles) >= levels - 1e-6).all()
    assert (distribution.cdf(quantiles - 1e-6) <= levels + 1e-6).all()
    assert_allclose(distribution.cdf(quantiles) + distribution.ccdf(quantiles), 1)
    samples = distribution.sample(8000, rng=0)
    assert_allclose(samples.std(axis=0), distribution.standard_deviation(), rtol=0.15)
    assert_allclose(samples.mean(axis=0), distribution.mean(), atol=0.08)


@pytest.mark.parametrize("name", ["normal", "zero-inflated"])
def test_density_integrates_to_the_cdf(models, name):
    distribution = models[name].predict_distribution(X_NEW[:5])
    grid = np.linspace(1e-6, 6, 2000)[:, None]
    integral = cumulative_trapezoid(np.exp(distribution.logpdf(grid)), grid, axis=0)
    assert_allclose(integral, (distribution.cdf(grid) - distribution.cdf(grid[0]))[1:], atol=0.03)


def test_normal_target_has_nearly_the_true_likelihood(models):
    y = TARGETS["normal"](X_NEW, np.random.default_rng(2))
    expected = stats.norm(X_NEW[:, 0], np.exp(X_NEW[:, 1] / 3)).logpdf(y).mean()
    assert models["normal"].predict_distribution(X_NEW).logpdf(y).mean() > expected - 0.06


def test_counts_have_whole_quantiles_and_poisson_probabilities(models):
    distribution, counts = (
        models["counts"].predict_distribution(X_NEW[:200]),
        np.arange(60)[:, None],
    )
    interval, probabilities = distribution.interval(), np.exp(distribution.logpdf(counts))
    assert_array_equal(interval, interval.round().clip(0))
    assert_allclose(probabilities.sum(axis=0), 1, atol=1e-4)
    expected = stats.poisson(np.exp(X_NEW[:200, 0] / 2)).pmf(counts)
    assert np.abs(probabilities - expected).sum(axis=0).mean() / 2 < 0.08
    assert (distribution.logpdf(np.array([[0.5], [-1]])) == -np.inf).all()


def test_probability_of_zero_follows_the_features(models):
    distribution = models["zero-inflated"].predict_distribution(X_NEW)
    assert np.abs(distribution.cdf(0) - expit(2 * X_NEW[:, 0])).mean() < 0.07
    assert_allclose(np.exp(distribution.logpdf(0)), distribution.cdf(0))
    assert not distribution.cdf(-1e-9).any()


def test_second_mode_appears_only_where_the_data_has_one(models):
    rows = X_NEW[:200].copy()
    rows[:, 1] = np.repeat([1, -1], 100)
    distribution = models["bimodal"].predict_distribution(rows)
    central = distribution.cdf(rows[:, 0] + 0.4) - distribution.cdf(rows[:, 0] - 0.4)
    bimodal, unimodal = central.reshape(2, -1).mean(axis=1)
    assert bimodal < 0.12
    assert unimodal > 0.22


def test_tails_are_exponential_and_unbounded(models):
    distribution = models["normal"].predict_distribution(X_NEW[:3])
    steps = np.diff(np.log(distribution.ccdf(np.array([[30.0], [40], [50]]))), axis=0)
    assert_allclose(steps[0], steps[1], rtol=0.1)
    assert np.isfinite(distribution.logpdf(1e4)).all()
    assert_array_equal(distribution.icdf([[0], [1]])[:, 0], [-np.inf, np.inf])
    assert_array_equal(distribution.cdf([-np.inf, np.nan, np.inf]), [0, np.nan, 1])


@pytest.mark.parametrize("value", [0.0, 0.1, -7e12])
def test_constant_target_is_a_point_mass(value):
    model = SGLBRegressor(**QUICK).fit(X[:100], np.full(100, value))
    distribution = model.predict_distribution(X_NEW[:5])
    assert_array_equal(distribution.interval(), value)
    assert (distribution.cdf(value) > 0.98).all()


def test_invalid_arguments_raise(models):
    distribution = models["normal"].predict_distribution(X_NEW[:5])
    with pytest.raises(ValueError, match=r"shape \(k, 1\)"):
        distribution.icdf([0.1, 0.9])
    with pytest.raises(ValueError, match="between 0 and 1, got 90"):
        distribution.icdf(90)
    with pytest.raises(ValueError, match="confidence_level"):
        distribution.interval(90)


@pytest.mark.parametrize("name", TARGETS)
def test_distribution_survives_saving_and_pickling(models, name, tmp_path):
    models[name].save_model(tmp_path / "model.json")
    rows, levels = 2 * X_NEW[:30], np.array([[1e-6], [0.3], [0.99]])
    for restored in (load_model(tmp_path / "model.json"), pickle.loads(pickle.dumps(models[name]))):
        assert_array_equal(
            restored.predict_distribution(rows).icdf(levels),
            models[name].predict_distribution(rows).icdf(levels),
        )


@pytest.mark.parametrize(("seed", "direction"), [(0, 1), (1, -1), (2, 1)])
def test_quantiles_respect_monotonic_constraints(seed, direction):
    rng = np.random.default_rng(seed)
    # The noise falls as the mean rises, so the true upper quantiles are not monotone.
    features = X[np.argsort(X[:, 0])] if seed == 2 else X
    y = direction * features[:, 0] + np.exp(
        features[:, 1] / 2 - direction * features[:, 0]
    ) * rng.normal(size=len(X))
    model = SGLBRegressor(**QUICK, monotonic_cst={0: direction}).fit(features, y)
    grid = X_NEW[:20].repeat(200, axis=0)
    grid[:, 0] = np.tile(np.linspace(-8, 8, 200), 20)
    quantiles = model.predict_quantiles(grid, [0.01, 0.2, 0.5, 0.8, 0.99]).reshape(20, 200, 5)
    assert (direction * np.diff(quantiles, axis=1)).min() > -1e-9
    assert np.diff(quantiles, axis=2).min() >= 0


def test_positive_target_has_positive_intervals():
    y = np.exp(X[:, 0] + X[:, 1] + 0.3 * np.random.default_rng(1).normal(size=len(X)))
    distribution = SGLBRegressor(**QUICK).fit(X, y).predict_distribution(X_NEW)
    assert distribution.icdf(1e-6).min() >= 0
    assert np.mean(distribution.icdf(0.05) > 0) > 0.97


def test_zero_inflated_target_has_a_bounded_upper_tail():
    y = TARGETS["zero-inflated"](X, np.random.default_rng(1))
    y = np.log1p(1000 * y)
    assert SGLBRegressor(**QUICK).fit(X, y).predict_quantiles(X_NEW, [0.999]).max() < 1.4 * y.max()


@pytest.mark.parametrize("cap", [np.inf, 6])
def test_tails_of_a_positive_skewed_target_are_calibrated(cap):
    rng = np.random.default_rng(1)
    y, y_new = (rng.gamma(0.7, np.exp(rows[:, 0])).clip(max=cap) for rows in (X[:1500], X_NEW))
    low, high = SGLBRegressor(**QUICK).fit(X[:1500], y).predict_interval(X_NEW, 0.98).T
    assert np.mean(y_new < low) < 0.025
    assert np.mean(y_new > high) < 0.025


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rare_large_targets_stay_in_the_distribution():
    y = np.random.default_rng(0).gamma(2, 50, len(X))
    y[::1000] = 1e5
    distribution = SGLBRegressor(**QUICK | {"n_chains": 20}).fit(X, y).predict_distribution(X_NEW)
    assert 2e-4 < distribution.ccdf(2e4).mean() < 5e-3
