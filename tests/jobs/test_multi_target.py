"""Several regression targets."""

from copy import deepcopy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import sgbt
from sgbt import Feature, FederatedGBDTRegressor, SGLBRegressor
from sgbt.losses import Gaussian, Huber, Tweedie
from sgbt.losses.multi_target import MultiTargetLoss
from tests.helpers import NOISELESS, SHORT_FIT

REGRESSORS = [SGLBRegressor, FederatedGBDTRegressor]
PRIVACY = {
    "epsilon": 3,
    "features": [Feature(index, (-3, 3)) for index in range(3)],
    "target_bounds": [(-4, 4), (0, 2e4)],
    "noise_seed": 0,
}


def make_targets(n_rows, seed):
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(n_rows, 3)), rng.normal(size=(2, n_rows))
    return X, np.column_stack(
        [X[:, 0] + 0.2 * noise[0], 1e4 + 1e3 * (2 * np.sin(X[:, 1]) + noise[1])]
    )


@cache
def fit_targets(estimator_class, is_private=False):
    parameters = {"max_depth": 3, "random_state": 0} | (PRIVACY if is_private else {})
    return estimator_class(**parameters).fit(*make_targets(3000, 0))


@pytest.mark.parametrize("arguments", [*zip(REGRESSORS), (FederatedGBDTRegressor, True)])
def test_each_target_has_its_own_scale_and_coverage(arguments):
    model, (X, y) = fit_targets(*arguments), make_targets(3000, 1)
    relative_errors = np.std(model.predict(X) - y, axis=0) / [0.2, 1e3]
    assert (relative_errors < (1.5 if len(arguments) > 1 else 1.15)).all()
    low, high = np.moveaxis(model.predict_interval(X), 2, 0)
    np.testing.assert_allclose(np.mean((low <= y) & (y <= high), axis=0), 0.91, atol=0.035)


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_outputs_have_target_axis_after_row_axis(estimator_class, tmp_path):
    model, (X, y) = fit_targets(estimator_class), make_targets(5, 1)
    distribution = model.predict_distribution(X)
    assert model.predict_quantiles(X, [0.1, 0.5, 0.9]).shape == (5, 2, 3)
    assert model.predict(X, return_std=True)[1].shape == distribution.logpdf(y).shape == (5, 2)
    assert distribution.sample(7, rng=0).shape == (7, 5, 2)
    np.testing.assert_allclose(distribution.interval(0.8), model.predict_interval(X, 0.8))
    np.testing.assert_allclose(distribution.icdf(distribution.cdf(y)), y, rtol=1e-5)
    np.testing.assert_allclose(model.predict_contributions(X).sum(axis=2), model.predict(X))
    model.save_model(tmp_path / "model.json")
    loaded = sgbt.load_model(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))


def test_uncertainty_is_decomposed_for_each_target():
    model, X = fit_targets(SGLBRegressor), make_targets(200, 1)[0]
    assert model.predict_members(X).shape[1:] == (200, 2)
    np.testing.assert_allclose(
        model.predict_uncertainty(X).data.mean(axis=0) ** 0.5, [0.2, 1e3], rtol=0.2
    )
    assert (
        model.predict_uncertainty(X + 9).knowledge > 5 * model.predict_uncertainty(X).knowledge
    ).mean() > 0.9


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_calibrate_changes_only_the_shifted_target(estimator_class):
    (X, y), model = make_targets(1000, 2), deepcopy(fit_targets(estimator_class))
    before = model.predict_interval(X)
    after = model.calibrate(X, y + np.array([1, 0])).predict_interval(X)
    np.testing.assert_allclose((after - before).mean(axis=(0, 2)) / [1, 1e3], [1, 0], atol=0.25)


@pytest.mark.parametrize("loss", [Huber(), Tweedie(1.5), Gaussian()], ids=repr)
def test_gradients_match_finite_differences(loss):
    rng, joint = np.random.default_rng(0), MultiTargetLoss(loss, 3)
    y, margin = rng.exponential(size=(20, 3)), rng.normal(size=(joint.n_outputs, 20))
    gradient = joint.derivatives(y, margin)[0]
    for output, step in enumerate(1e-6 * np.eye(len(margin))[..., None]):
        change = joint.value(y, margin + step) - joint.value(y, margin - step)
        np.testing.assert_allclose(gradient[output], 3 * change / 2e-6, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson", "gaussian"])
@pytest.mark.parametrize(
    "model",
    [
        SGLBRegressor(**SHORT_FIT | NOISELESS),
        FederatedGBDTRegressor(**SHORT_FIT, early_stopping=False),
    ],
)
def test_proportional_targets_give_the_single_target_model(model, loss):
    X, y = make_targets(300, 0)
    expected = model.set_params(loss=loss).fit(X, y[:, 1]).predict(X)
    frame = pd.DataFrame({"a": y[:, 1], "b": 4 * y[:, 1]})
    np.testing.assert_allclose(
        model.fit(X, frame).predict(X), np.outer(expected, [1, 4]), rtol=1e-5
    )


def test_monotonic_constraint_holds_for_every_target():
    X, y = make_targets(300, 0)
    model = SGLBRegressor(**SHORT_FIT | NOISELESS, monotonic_cst=[0, 1, 0]).fit(X, y)
    assert (model.predict(X + np.array([0, 0.5, 0])) >= model.predict(X) - 1e-9).all()


def test_distribution_passes_through_columnwise_target_transform():
    X, y = make_targets(200, 0)
    model = TransformedTargetRegressor(SGLBRegressor(**SHORT_FIT), transformer=StandardScaler())
    inner = model.fit(X, y).regressor_.predict_distribution(X).icdf(0.9)
    expected = model.transformer_.inverse_transform(inner)
    np.testing.assert_allclose(sgbt.predict_distribution(model, X).icdf(0.9), expected)
    with pytest.raises(ValueError, match="mixes the columns"):
        sgbt.predict_distribution(model.set_params(transformer=PCA()).fit(X, y / y.std(axis=0)), X)


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_invalid_targets_raise(estimator_class):
    X, y = make_targets(50, 0)
    with pytest.raises(ValueError, match="y has 1 targets, but the model has 2"):
        deepcopy(fit_targets(estimator_class)).calibrate(X, y[:, 0])
    y[4, 1] = np.nan
    with pytest.raises(ValueError, match=r"y\[:, 1\] contains NaN.* row 4"):
        estimator_class().fit(X, y)
