import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

from sgbt import losses
from tests.helpers import (
    NOISELESS,
    make_classification_data,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)
from tests.losses.custom import Expectile

LOSSES = [
    losses.SquaredError(),
    losses.Quantile(0.8),
    losses.Huber(),
    *map(losses.Tweedie, (1.0, 1.5, 2.0)),
    losses.Gaussian(),
    losses.BinaryLogLoss(),
    losses.MultinomialLogLoss(3),
    losses.SmoothZeroOne(),
]
LOSS_NAMES = [
    "squared_error",
    "absolute_error",
    "huber",
    "quantile",
    "poisson",
    "gamma",
    "tweedie",
    "gaussian",
]


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_gradient_matches_finite_differences(loss):
    rng = np.random.default_rng(0)
    is_classification = isinstance(loss, losses.ClassificationLoss)
    y = (
        rng.integers(max(2, loss.n_outputs), size=50) * 1.0
        if is_classification
        else rng.gamma(2, size=50)
    )
    margin = rng.normal(0, 0.5, (loss.n_outputs, 50))
    gradient, hessian = loss.derivatives(y, margin)
    for output, step in enumerate(1e-3 * np.eye(loss.n_outputs)[:, :, None]):
        finite_difference = (loss.value(y, margin + step) - loss.value(y, margin - step)) / 2e-3
        assert_allclose(gradient[output], finite_difference, atol=1e-3, rtol=1e-3)
    assert (hessian > 0).all()


@pytest.mark.parametrize("power", [1.0, 1.5, 2.0])
def test_tweedie_loss_is_half_of_scikit_learn_deviance(power):
    y, mean = np.random.default_rng(0).gamma(2, size=(2, 40))
    expected = metrics.mean_tweedie_deviance(y, mean, power=power) / 2
    assert losses.Tweedie(power).mean(y, np.log(mean)[None], None) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "statistic"),
    [
        *[(name, np.mean) for name in ("squared_error", "poisson", "gamma", "tweedie", "gaussian")],
        ("absolute_error", np.median),
        ("quantile", lambda y: np.quantile(y, 0.9)),
    ],
)
def test_loss_estimates_its_statistic_per_group(loss, statistic):
    group = np.arange(4000) % 2
    y = np.random.default_rng(0).gamma(2, 1 + 4 * group)
    model = make_single_chain_regressor(**NOISELESS, loss=loss, quantile=0.9, n_estimators=100).fit(
        group[:, None], y
    )
    assert_allclose(model.predict([[0], [1]]), [statistic(y[::2]), statistic(y[1::2])], rtol=0.01)


@pytest.mark.parametrize("loss", LOSS_NAMES)
@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_predictions_scale_with_target(loss, factor):
    X, y = make_regression_data()
    y = np.exp(y / 2)
    model = make_single_chain_regressor(loss=loss, quantile=0.7, n_estimators=10)
    assert_allclose(
        model.fit(X, y * factor).predict(X) / factor, model.fit(X, y).predict(X), rtol=1e-6
    )


@pytest.mark.parametrize("loss", ["huber", "absolute_error"])
def test_robust_losses_tolerate_ten_percent_outliers(loss):
    X, y = make_regression_data(1500)
    y_with_outliers = np.where(np.arange(1500) % 10 == 0, 1000, y)
    assert (
        make_single_chain_regressor(loss=loss, n_estimators=100, max_depth=3)
        .fit(X, y_with_outliers)
        .score(X, y)
        > 0.85
    )


def test_smooth_zero_one_classifies():
    X, y = make_classification_data(1000)
    assert (
        make_single_chain_classifier(loss="smooth_zero_one")
        .fit(X[:700], y[:700])
        .score(X[700:], y[700:])
        > 0.85
    )


def test_custom_loss_converges_to_minimum():
    model = make_single_chain_regressor(**NOISELESS, loss=Expectile(), n_estimators=100)
    assert model.fit(np.zeros((100, 1)), np.arange(100) % 2).predict([[0]]) == pytest.approx(0.9)
