"""loss="aft"."""

import pickle
from functools import cache
from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from sgbt import Feature, FederatedGBDTRegressor, SGLBRegressor, load_model
from sgbt.losses import AFT
from sgbt.losses.concordance import compute_concordance
from sgbt.uncertainty.score_tables import SCORE_EDGES, tabulate_histogram
from tests.helpers import SHORT_FIT

REGRESSORS = [SGLBRegressor, FederatedGBDTRegressor]
PRIVACY = {
    "epsilon": 2,
    "features": [Feature(index, (-3, 3)) for index in range(3)],
    "target_bounds": (0, 200),
    "noise_seed": 0,
}


def make_durations(n_rows, seed, censoring="right"):
    """Return Weibull durations, which the loss's log-logistic only approximates."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    scale = np.exp(3 + 0.7 * X[:, 0].clip(-2, 2) - 0.5 * (X[:, 1] > 0))
    time, visit = scale * rng.weibull(2, n_rows), rng.exponential(25, n_rows)
    bounds = {
        "right": [np.minimum(time, visit), np.where(time <= visit, time, np.inf)],
        "left": [np.where(time < visit / 3, 0, time), np.maximum(time, visit / 3)],
        "interval": [time // 8 * 8, time // 8 * 8 + 8],
    }
    return X, np.column_stack(bounds[censoring]), time, scale


@cache
def fit_durations(estimator_class, censoring="right", is_private=False):
    parameters = {"max_depth": 3} | (PRIVACY if is_private else {})
    model = estimator_class(loss="aft", random_state=0, **parameters)
    return model.fit(*make_durations(4000, 0, censoring)[:2])


def test_loss_is_censored_log_logistic_likelihood():
    y = np.array([[0.3, 0.3], [-1e6, 0.5], [0.2, 1e6], [-0.4, 0.9]])
    margin = np.array([[0.1, -0.3, 0.8, 2.0], [0.2, -0.5, 0.0, 0.4]])
    oracle = stats.logistic(margin[0], np.exp(margin[1]))
    likelihoods = np.append(oracle.pdf(y[:, 0])[0], (oracle.cdf(y[:, 1]) - oracle.cdf(y[:, 0]))[1:])
    np.testing.assert_allclose(AFT().value(y, margin), -np.log(likelihoods))


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    lower, margin = rng.normal(size=200), rng.normal(size=(2, 200))
    y = np.column_stack([lower, lower + rng.choice([0, 1e-3, 0.5, 1e6], 200)])
    y[:20, 0] = -1e6
    gradient, hessian = AFT().derivatives(y, margin)
    for output, step in enumerate(1e-5 * np.eye(2)[..., None]):
        change = AFT().value(y, margin + step) - AFT().value(y, margin - step)
        np.testing.assert_allclose(gradient[output], change / 2e-5, atol=1e-5, rtol=1e-5)
    assert (hessian >= 0).all()


@pytest.mark.parametrize(
    "arguments",
    [
        *((SGLBRegressor, kind) for kind in ("right", "left", "interval")),
        (FederatedGBDTRegressor, "right"),
        (FederatedGBDTRegressor, "interval"),
        (FederatedGBDTRegressor, "right", True),
    ],
)
def test_median_and_survival_curves_match_uncensored_truth(arguments):
    model, (X, _, time, scale) = fit_durations(*arguments), make_durations(3000, 1)
    tolerance = 2 if len(arguments) > 2 else 1
    distribution, (low, high) = model.predict_distribution(X), model.predict_interval(X).T
    np.testing.assert_allclose(distribution.median(), model.predict(X), rtol=1e-3)
    assert np.mean(time < model.predict(X)) == pytest.approx(0.5, abs=0.07 * tolerance)
    assert np.mean((low <= time) & (time <= high)) == pytest.approx(0.9, abs=0.035 * tolerance)
    times = np.array([[5.0], [15], [30]])
    assert (
        np.abs(distribution.ccdf(times) - np.exp(-((times / scale) ** 2))).mean() < 0.05 * tolerance
    )


def test_events_at_time_zero_get_a_point_mass():
    X, _, time, _ = make_durations(2000, 0)
    days = np.round(time / 10)
    model = SGLBRegressor(loss="aft", n_chains=3, random_state=0).fit(
        X, np.column_stack([days, days])
    )
    distribution = model.predict_distribution(X)
    assert distribution.cdf(0).mean() == pytest.approx(np.mean(days == 0), abs=0.04)
    assert np.isfinite(distribution.logpdf(days)).all()


def test_score_table_is_kaplan_meier_estimate():
    rng = np.random.default_rng(0)
    scores, limits = rng.gumbel(size=20_000), rng.normal(0.5, 1.5, 20_000)
    is_event, observed = scores <= limits, np.minimum(scores, limits)
    edges = [-np.inf, *SCORE_EDGES, np.inf]
    counts = [np.histogram(observed[mask], edges)[0] for mask in (is_event, ~is_event, [])]
    table = tabulate_histogram(np.array(counts, dtype=float))
    oracle = stats.ecdf(stats.CensoredData.right_censored(observed, ~is_event)).cdf
    is_inner = abs(table.levels - 0.5) < 0.45
    np.testing.assert_allclose(
        oracle.evaluate(table.values[is_inner]), table.levels[is_inner], atol=0.005
    )


def test_calibrate_corrects_shift_under_censoring():
    model = pickle.loads(pickle.dumps(fit_durations(SGLBRegressor)))
    X, y, _, _ = make_durations(3000, 2)
    model.calibrate(X, 2 * y)
    X, _, time, _ = make_durations(3000, 3)
    assert np.mean(2 * time < model.predict(X)) == pytest.approx(0.5, abs=0.04)
    assert np.mean(2 * time < model.predict_quantiles(X, [0.9])[:, 0]) == pytest.approx(
        0.9, abs=0.03
    )


@pytest.mark.parametrize("seed", range(3))
def test_concordance_matches_loop_over_pairs(seed):
    rng = np.random.default_rng(seed)
    lower, predictions, weight = (
        rng.integers(8, size=40) + 1.0,
        rng.integers(5, size=40),
        rng.random(40),
    )
    upper = lower + rng.choice([0, 0, 2, np.inf], 40)
    concordant = total = 0
    for i, j in permutations(range(40), 2):
        if upper[i] < lower[j] or upper[i] == lower[j] < upper[j]:
            total += weight[i] * weight[j]
            concordant += weight[i] * weight[j] * (1 + np.sign(predictions[j] - predictions[i])) / 2
    result = compute_concordance(np.column_stack([lower, upper]), predictions, weight)
    assert result == pytest.approx(concordant / total)


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_structured_array_equals_bounds_and_zero_times_are_accepted(estimator_class):
    X, y, _, _ = make_durations(200, 0)
    y[:3], y[3:6] = [0, np.inf], [0, 0]
    records = np.rec.fromarrays([np.isfinite(y[:, 1]), y[:, 0]], names="status,days")
    model = estimator_class(loss="aft", **SHORT_FIT)
    np.testing.assert_array_equal(model.fit(X, records).predict(X), model.fit(X, y).predict(X))
    assert model.score(X, records) == model.score(X, y) > 0.65


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_contributions_and_model_file(estimator_class, tmp_path):
    model, X = fit_durations(estimator_class), make_durations(20, 1)[0]
    np.testing.assert_allclose(np.exp(model.predict_contributions(X).sum(axis=1)), model.predict(X))
    model.save_model(tmp_path / "model.json")
    loaded = load_model(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize("estimator_class", REGRESSORS)
@pytest.mark.parametrize(
    ("make_y", "message"),
    [
        (lambda t: np.column_stack([t + 1, t]), "Row 0 of y has reversed bounds"),
        (lambda t: np.column_stack([-t, t]), "negative, missing or infinite time"),
        (lambda t: np.column_stack([t, t + np.inf]), "All durations in y are right-censored"),
        (lambda t: np.column_stack([t, t > 9]), "a time and an event indicator"),
        (lambda t: np.column_stack([t > 9, t + 1]), "a time and an event indicator"),
        (lambda t: t, r"shape \(n_samples, 2\)"),
    ],
)
def test_invalid_durations_raise(estimator_class, make_y, message):
    X, _, time, _ = make_durations(50, 0)
    with pytest.raises(ValueError, match=message):
        estimator_class(loss="aft").fit(X, make_y(time))
