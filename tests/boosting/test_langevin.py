import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers import (
    GREEDY,
    make_classification_data,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)

LEARNING_RATE = 0.5
UNREGULARIZED = GREEDY | {
    "learning_rate": LEARNING_RATE,
    "l2_regularization": 0,
    "model_shrink_rate": 0,
}


def make_two_groups(seed=0):
    group = np.repeat([0, 1], [100, 300])
    return group[:, None], 5.0 * group + np.random.default_rng(seed).normal(size=400)


def estimate_stationary_variance(model, X, y):
    states = np.array(list(model.fit(X, y).staged_predict([[0], [1]])))
    return states[50:].var(axis=0)


@pytest.mark.parametrize("subsample", [1.0, 0.5])
def test_chain_reaches_analytic_stationary_variance(subsample):
    X, y = make_two_groups()
    parameters = {"n_estimators": 3000, "max_depth": 1, "subsample": subsample}
    model = make_single_chain_regressor(**UNREGULARIZED | parameters, diffusion_temperature=0.5)
    expected = y.var() / (0.5 * np.array([100, 300]) * (1 - LEARNING_RATE / 2))
    assert_allclose(estimate_stationary_variance(model, X, y), expected, rtol=0.12)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("is_discrete", [False, True])
@pytest.mark.slow
def test_posterior_temperature_gives_the_bayesian_variance(scale, is_discrete):
    X, y = make_two_groups()
    y = scale * (y.round() if is_discrete else y)
    noise_variance = (100 * y[:100].var() + 300 * y[100:].var()) / 398
    model = make_single_chain_regressor(
        **UNREGULARIZED, n_estimators=3000, max_depth=1, diffusion_temperature="posterior"
    )
    expected = noise_variance / np.array([100, 300]) / (1 - LEARNING_RATE / 2)
    assert_allclose(estimate_stationary_variance(model, X, y), expected, rtol=0.12)


def test_posterior_temperature_of_a_log_likelihood_is_one():
    X, y = make_classification_data()
    posterior_model, unit_temperature_model = (
        make_single_chain_classifier(diffusion_temperature=temperature).fit(X, y)
        for temperature in ("posterior", 1.0)
    )
    assert_array_equal(posterior_model.predict_proba(X), unit_temperature_model.predict_proba(X))


def test_posterior_sampling_uses_row_count_as_temperature():
    X, y = make_regression_data(400)
    explicit_model = make_single_chain_regressor(
        diffusion_temperature=400, model_shrink_rate=1 / 800
    ).fit(X, y)
    assert_array_equal(
        make_single_chain_regressor(posterior_sampling=True).fit(X, y).predict(X),
        explicit_model.predict(X),
    )


def test_posterior_sampling_counts_rows_and_not_weights():
    X, y = make_regression_data(400)
    model = make_single_chain_regressor(posterior_sampling=True).fit(X, y, np.full(400, 3))
    assert model.model_.chains[0].shrinkage_factors[1] == 1 - 0.2 / 800


def test_structure_noise_alone_can_choose_a_split():
    X, y = make_regression_data()
    model = make_single_chain_regressor(**GREEDY, n_estimators=1, diffusion_temperature=1e-3)
    root_features = {
        model.set_params(random_state=seed)
        .fit(X, y)
        .model_.chains[0]
        .trees[0]
        .structure.splits.feature[0]
        for seed in range(20)
    }
    assert len(root_features) > 2


@pytest.mark.parametrize("mode", ["constant", "decreasing"])
@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
def test_staged_prediction_equals_shorter_fit(mode, policy):
    X, y = make_regression_data()
    parameters = {"model_shrink_mode": mode, "model_shrink_rate": 0.05, "grow_policy": policy}
    parameters |= {"subsample": 0.7, "max_features": 0.7, "learning_rate": "auto"}
    stages = list(make_single_chain_regressor(**parameters).fit(X, y).staged_predict(X))
    for n_rounds in (1, 11, 30):
        assert_array_equal(
            stages[n_rounds - 1],
            make_single_chain_regressor(**parameters, n_estimators=n_rounds).fit(X, y).predict(X),
        )


@pytest.mark.parametrize("temperature", ["auto", "posterior", 50.0])
def test_weighted_shuffled_rows_equal_repeated_rows(temperature):
    X, y = make_regression_data()
    X[:, 3] = X[:, 3].round()
    weight = np.random.default_rng(0).integers(4, size=len(y))
    model = make_single_chain_regressor(
        diffusion_temperature=temperature, subsample=0.6, categorical_features=[3]
    )
    expected = model.fit(X.repeat(weight, axis=0), y.repeat(weight)).predict(X)
    assert_array_equal(model.fit(X[::-1], y[::-1], weight[::-1]).predict(X), expected)
    assert np.corrcoef(expected, y)[0, 1] > 0.8
