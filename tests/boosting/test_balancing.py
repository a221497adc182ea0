import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt import Feature, FederatedGBDTRegressor, SGLBRegressor
from tests.helpers import make_single_chain_regressor


def make_claims(n_rows, seed=0):
    """Return features and claim amounts, of which about 90% are zero."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    counts = rng.poisson(0.1 * np.exp(0.5 * X[:, 0]))
    return X, np.where(counts > 0, rng.gamma(0.7 * counts.clip(1), 2000), 0)


@pytest.mark.parametrize("estimator_class", [SGLBRegressor, FederatedGBDTRegressor])
@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
def test_predictions_sum_to_weighted_target_total(estimator_class, loss):
    X, y = make_claims(3000)
    y, weight = y + 20 * (loss == "gamma"), 1 + np.arange(3000) % 3
    model = estimator_class(loss=loss, random_state=0, n_jobs=1).fit(X, y, weight)
    expected = np.average(y, weights=weight)
    assert np.average(model.predict(X), weights=weight) == pytest.approx(expected, rel=1e-5)
    assert model.predict(make_claims(20_000, seed=1)[0]).mean() == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize(
    "model",
    [
        make_single_chain_regressor(),
        FederatedGBDTRegressor(early_stopping=False, learning_rate=0.2, max_depth=3),
    ],
    ids=["sglb", "federated"],
)
def test_stages_and_warm_starts_equal_direct_fits(model):
    X, y = make_claims(600)
    expected = model.set_params(loss="tweedie", n_estimators=10).fit(X, y).predict(X)
    stages = list(model.staged_predict(X))
    assert_allclose(stages[3], model.set_params(n_estimators=4).fit(X, y).predict(X), rtol=1e-5)
    model.set_params(n_estimators=10, warm_start=True)
    assert_array_equal(model.fit(X, y).predict(X), expected)


@pytest.mark.parametrize("algorithm", ["additive", "greedy"])
def test_private_predictions_sum_to_target_total(algorithm):
    X, y = make_claims(20_000)
    y = y.clip(max=15_000)
    model = FederatedGBDTRegressor(
        loss="tweedie",
        epsilon=8.0,
        features=[Feature(index, (-4, 4)) for index in range(4)],
        target_bounds=(0, 15_000),
        algorithm=algorithm,
        noise_seed=0,
    ).fit(X, y)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.07)
    assert any(item.purpose.startswith("totals") for item in model.privacy_report_.releases)
