import pickle
import subprocess
import sys
import tracemalloc
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import log_loss, mean_pinball_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sgbt import predict_distribution
from sgbt.metrics import (
    concordance_score,
    coverage_score,
    get_scorer,
    mean_crps,
    mean_interval_score,
)
from tests.helpers import make_classification_data, make_estimators, make_regression_data

SCORER_NAMES = ["neg_crps", "neg_interval_score", "neg_log_likelihood"]


def compute_normal_crps(y, mu, sigma):
    z = (y - mu) / sigma
    return sigma * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)


def compute_discrete_crps(y, values, probabilities):
    """Return E|Y - y| - E|Y - Y'| / 2."""
    pair_distances = np.abs(values[:, None] - values)
    return probabilities @ np.abs(values - y) - probabilities @ pair_distances @ probabilities / 2


@pytest.mark.parametrize("y", [0, 0.3, -1.7, 4, -9, 1e8])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_crps_matches_normal_closed_form(y, scale):
    actual = mean_crps([y * scale], stats.Normal(mu=0, sigma=scale))
    assert_allclose(actual, compute_normal_crps(y * scale, 0, scale), rtol=1e-3)


@pytest.mark.parametrize("sigma", [0.5, 3])
@pytest.mark.parametrize("y", [1e-3, 1, 1e4])
def test_crps_matches_lognormal_closed_form(y, sigma):
    z, cdf = np.log(y) / sigma, stats.norm.cdf
    mean = np.exp(sigma**2 / 2)
    expected = y * (2 * cdf(z) - 1) - 2 * mean * (cdf(z - sigma) + cdf(sigma / 2**0.5) - 1)
    assert_allclose(mean_crps([y], stats.exp(stats.Normal(sigma=sigma))), expected, rtol=2e-3)


@pytest.mark.parametrize("n_trials", [1, 3, 40, 1500])
@pytest.mark.parametrize("p", [1e-4, 0.003, 0.03, 0.37, 0.5, 0.98])
def test_crps_matches_discrete_closed_form(n_trials, p):
    values = np.arange(n_trials + 1)
    probabilities = stats.binom.pmf(values, n_trials, p)
    for y in [0, round(n_trials * p), 0.4, n_trials, -50]:
        actual = mean_crps([y], stats.Binomial(n=n_trials, p=p))
        assert_allclose(actual, compute_discrete_crps(y, values, probabilities), rtol=4e-3)


def test_crps_of_single_value_is_absolute_error():
    class Constant:
        def icdf(self, p):
            return np.full(np.shape(p), 2.0)

    assert mean_crps([2], Constant()) == 0
    assert mean_crps([5, 1], Constant()) == pytest.approx(2)


def test_weighted_crps_of_many_rows_has_bounded_memory():
    rng = np.random.default_rng(0)
    y, mu, sigma, weight = rng.uniform(0.1, 3, (4, 50_000))
    distribution = stats.Normal(mu=mu, sigma=sigma)
    tracemalloc.start()
    actual = mean_crps(y, distribution, sample_weight=weight)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 40 * y.nbytes
    assert_allclose(actual, np.average(compute_normal_crps(y, mu, sigma), weights=weight), 1e-3)


@pytest.mark.parametrize("is_zero_inflated", [False, True])
def test_crps_of_predictive_distribution_matches_integral_of_cdf(is_zero_inflated):
    X, y = make_regression_data(600)
    y = y.clip(0) if is_zero_inflated else y
    model = make_estimators()[0].fit(X, y)
    for row, target in zip(X[:4], [0.0, 0.0, 1.0, 12.0], strict=True):
        distribution = model.predict_distribution(row[None])
        midpoints = (np.arange(-20_000, 20_000) + 0.5) / 1000
        expected = np.sum((distribution.cdf(midpoints) - (midpoints >= target)) ** 2) / 1000
        assert_allclose(mean_crps([target], distribution), expected, rtol=3e-3)


def test_interval_scores_match_pinball_loss_and_loop():
    y, mu, weight = np.random.default_rng(0).uniform(0, 4, (3, 200))
    intervals = np.transpose(stats.norm.interval(0.8, mu))
    expected_score = 10 * sum(
        mean_pinball_loss(y, bounds, alpha=level, sample_weight=weight)
        for bounds, level in zip(intervals.T, [0.1, 0.9], strict=True)
    )
    is_covered = [low <= target <= high for target, (low, high) in zip(y, intervals, strict=True)]
    for prediction in [intervals, pd.DataFrame(intervals), stats.Normal(mu=mu)]:
        assert_allclose(
            mean_interval_score(y, prediction, 0.8, sample_weight=weight), expected_score
        )
        coverage = coverage_score(y, prediction, 0.8, sample_weight=weight)
        assert_allclose(coverage, np.average(is_covered, weights=weight))


def test_intervals_are_closed_and_can_be_infinite():
    intervals = [[0, 0], [0, 1], [-np.inf, np.inf]]
    assert coverage_score([0, 1, 5], intervals) == 1
    assert mean_interval_score([0, 1, 5], intervals) == np.inf
    assert mean_interval_score([0, 1, 5], intervals, sample_weight=[1, 1, 0]) == 0.5


def test_set_coverage_follows_label_order_and_excludes_unknown_class():
    sets = [[True, False], [True, False], [False, True], [True, True]]
    score = coverage_score(list("baac"), sets, labels=["b", "a"], sample_weight=[1, 2, 4, 8])
    assert score == pytest.approx(5 / 15)


@pytest.mark.parametrize(
    ("metric", "y", "prediction", "options", "message"),
    [
        (mean_crps, [], stats.Normal(), {}, "non-empty"),
        (mean_crps, [np.nan], stats.Normal(), {}, "y_true contains NaN"),
        (mean_crps, [[1, 2]], stats.Normal(), {}, "1d array"),
        (mean_crps, [1, 2], stats.Normal(mu=[0, 0, 0]), {}, r"shape \(3,\)"),
        (mean_crps, [1, 2], stats.Normal(sigma=[1, -1]), {}, "NaN in row 1"),
        (mean_crps, [1], stats.Normal(), {"sample_weight": [-1]}, "negative"),
        (mean_crps, [1], stats.Normal(), {"sample_weight": [1, 1]}, "sample_weight"),
        (mean_interval_score, [1], [[0, 1]], {"confidence_level": 90}, "confidence_level"),
        (mean_interval_score, [1, 1], [[0, 1], [2, 1]], {}, "lower <= upper.*row 1"),
        (mean_interval_score, [1], [[False, True]], {}, "dtype bool"),
        (coverage_score, [1], [[0, np.nan]], {}, "NaN"),
        (coverage_score, [1], [0, 1], {}, r"shape \(1, 2\)"),
        (coverage_score, [1], [[False, True]], {}, "labels=model.classes_"),
        (coverage_score, [1], [[0.2, 0.8]], {"labels": [0, 1]}, "boolean sets"),
        (coverage_score, [1], [[False, True]], {"labels": [0, 1, 2]}, r"shape \(1, 3\)"),
    ],
)
def test_invalid_input_raises_value_error(metric, y, prediction, options, message):
    with pytest.raises(ValueError, match=message):
        metric(y, prediction, **options)


def test_object_without_icdf_and_unknown_scorer_raise_errors():
    with pytest.raises(TypeError, match=r"scipy\.stats\.Normal"):
        mean_crps([0], stats.norm())
    with pytest.raises(ValueError, match="neg_crps"):
        get_scorer("crps")


def test_pickled_scorers_evaluate_original_target():
    X, y = make_regression_data()
    y = np.exp(y)
    pipeline = make_pipeline(StandardScaler(), make_estimators()[0])
    model = TransformedTargetRegressor(pipeline, func=np.log, inverse_func=np.exp).fit(X, y)
    distribution = predict_distribution(model, X)
    log_density = predict_distribution(model.regressor_, X).logpdf(np.log(y)) - np.log(y)
    expected = [
        -mean_crps(y, distribution),
        -mean_interval_score(y, distribution.interval()),
        log_density.mean(),
    ]
    scorers = pickle.loads(pickle.dumps([get_scorer(name) for name in SCORER_NAMES]))
    assert_allclose([scorer(model, X, y) for scorer in scorers], expected, rtol=1e-6)


def test_classifier_log_likelihood_matches_log_loss():
    X, y = make_classification_data(n_classes=3)
    y, weight = np.array(["z", "x", "y"])[y], np.abs(X[:, 0])
    model = make_pipeline(StandardScaler(), make_estimators()[1]).fit(X, y)
    actual = get_scorer("neg_log_likelihood")(model, X, y, sample_weight=weight)
    assert_allclose(actual, -log_loss(y, model.predict_proba(X), sample_weight=weight))
    with pytest.raises(TypeError, match="predict_proba"):
        get_scorer("neg_crps")(model, X, y)


@pytest.mark.parametrize("has_routing", [False, True])
@pytest.mark.parametrize("is_multimetric", [False, True])
@pytest.mark.slow
def test_parallel_model_selection_passes_sample_weight(has_routing, is_multimetric):
    X, y = make_regression_data(200)
    weight, model, scorer = np.exp(X[:, 0]), make_estimators()[0], get_scorer("neg_crps")
    expected = []
    for train, test in KFold(2).split(X):
        fitted = clone(model).fit(X[train], y[train], weight[train])
        distribution = fitted.predict_distribution(X[test])
        expected.append(-mean_crps(y[test], distribution, sample_weight=weight[test]))
    with config_context(enable_metadata_routing=has_routing):
        if has_routing:
            model.set_fit_request(sample_weight=True)
            scorer = scorer.set_score_request(sample_weight=True)
        scoring = {"score": scorer} if is_multimetric else scorer
        options = {"scoring": scoring, "cv": 2, "n_jobs": 2, "error_score": "raise"}
        search = GridSearchCV(model, {"max_depth": [3]}, refit=False, **options)
        search.fit(X, y, sample_weight=weight)
        assert_allclose(search.cv_results_["mean_test_score"], np.mean(expected))
        # Without routing, cross_validate passes its params to no scorer.
        if has_routing:
            results = cross_validate(model, X, y, params={"sample_weight": weight}, **options)
            assert_allclose(results["test_score"], expected)
        else:
            assert (cross_validate(model, X, y, **options)["test_score"] < 0).all()


def test_exports_are_lazy():
    code = (
        "import sys, sgbt; sgbt.PredictiveDistribution; assert 'sklearn' not in sys.modules; "
        "sgbt.metrics.mean_crps"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_scores_of_several_targets_are_means_over_targets():
    X, y = make_regression_data(200)
    y, weight = np.column_stack([y, 10 * X[:, 3] + y]), np.abs(X[:, 0])
    model = make_estimators()[0].set_params(n_estimators=4).fit(X, y)
    X, y, weight = X[:20], y[:20], weight[:20]
    distribution = model.predict_distribution(X)
    pairs = list(zip(y.T, distribution.split_targets(), strict=True))
    for metric in (mean_crps, mean_interval_score, coverage_score):
        expected = np.mean([metric(*pair, sample_weight=weight) for pair in pairs])
        assert_allclose(metric(pd.DataFrame(y), distribution, sample_weight=weight), expected)
        if metric is not mean_crps:
            assert_allclose(metric(y, model.predict_interval(X), sample_weight=weight), expected)
    expected = np.mean([target.logpdf(column) for column, target in pairs])
    assert_allclose(get_scorer("neg_log_likelihood")(model, X, y), expected)
    for name in SCORER_NAMES:
        with pytest.raises(ValueError, match=r"shape \(20, 2\)"):
            get_scorer(name)(model, X, y[:, 0])


def test_censored_log_likelihood_matches_integral_of_density():
    X, y = make_regression_data(200)
    model = make_estimators()[0].set_params(loss="aft").fit(X, np.exp([y, y]).T)
    distribution, scorer = model.predict_distribution(X[:1]), get_scorer("neg_log_likelihood")
    assert scorer(model, X[:1], [[2, 2]]) == pytest.approx(distribution.logpdf(2)[0])
    for bounds in ([0, 2], [0.5, 3], [2, np.inf], [500, np.inf], [0, np.inf]):
        times = np.geomspace(*np.clip(bounds, 1e-9, 1e9), 20_000)
        expected = np.trapezoid(np.exp(distribution.logpdf(times)), times)
        # The density integrates to the distribution function only within 3%, as it is smoothed.
        assert scorer(model, X[:1], [bounds]) == pytest.approx(np.log(expected), abs=0.04)
    structured = np.array([(True, 2), (False, 3)], dtype="?,f8")
    assert scorer(model, X[:2], structured) == scorer(model, X[:2], [[2, 2], [3, np.inf]])
    for name, y in product(SCORER_NAMES[:2], [structured, [[2, 2], [3, np.inf]]]):
        with pytest.raises(ValueError, match="Censored durations support only"):
            get_scorer(name)(model, X[:2], y)


def test_concordance_matches_loop_over_pairs():
    time, prediction, weight, event = np.random.default_rng(0).integers(0, 4, (4, 40))
    y = np.rec.fromarrays([event > 1, time + 1.0])
    pairs = [
        (i, j)
        for i, j in product(range(40), repeat=2)
        if event[i] > 1 and (time[i] < time[j] or (time[i] == time[j] and event[j] <= 1))
    ]
    first, second = np.transpose(pairs)
    agreement = (1 + np.sign(prediction[second] - prediction[first])) / 2
    expected = np.average(agreement, weights=weight[first] * weight[second])
    assert_allclose(concordance_score(y, prediction, sample_weight=weight), expected)
    assert_allclose(concordance_score(y, prediction), agreement.mean())
    with pytest.raises(ValueError, match="y_pred"):
        concordance_score(y, prediction[1:])
