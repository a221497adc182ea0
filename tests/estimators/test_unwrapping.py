import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, StandardScaler

from sgbt import PredictiveDistribution, predict_distribution, unwrap
from sgbt.metrics import mean_crps
from tests.helpers import make_estimators, make_regression_data, make_target

LEVELS = np.array([[0.05], [0.3], [0.5], [0.8], [0.95]])
TRANSFORMS = {
    "log1p": {"func": np.log1p, "inverse_func": np.expm1},
    "sqrt": {"func": np.sqrt, "inverse_func": np.square},
    "negative": {"func": np.negative, "inverse_func": np.negative},
    "negative_log1p": {"func": lambda y: -np.log1p(y), "inverse_func": lambda y: np.expm1(-y)},
    "standard": {"transformer": StandardScaler()},
    "pandas": {"transformer": StandardScaler().set_output(transform="pandas")},
    "yeo_johnson": {"transformer": PowerTransformer()},
    "quantile": {"transformer": QuantileTransformer(n_quantiles=50, output_distribution="normal")},
    "uniform": {"transformer": QuantileTransformer(n_quantiles=50)},
}
POSITIVE_TRANSFORMS = TRANSFORMS | {
    "log": {"func": np.log, "inverse_func": np.exp},
    "reciprocal": {"func": np.reciprocal, "inverse_func": np.reciprocal},
    "square": {"func": np.square, "inverse_func": np.sqrt},
    "box_cox": {"transformer": PowerTransformer("box-cox")},
}

pytestmark = pytest.mark.filterwarnings("error")


def fit_transformed(X, y, **transform):
    model = TransformedTargetRegressor(make_estimators()[0], check_inverse=False, **transform)
    return model.fit(X, y)


def make_positive_data():
    X, y = make_regression_data(600, noise=0.8)
    return X, np.exp(y / 3)


@pytest.mark.parametrize("name", POSITIVE_TRANSFORMS)
def test_quantiles_cdf_and_density_are_consistent(name):
    X, y = make_positive_data()
    model = fit_transformed(X, y, **POSITIVE_TRANSFORMS[name])
    X_central = X[np.abs(X[:, :2]).max(axis=1) < 0.3]
    distribution = predict_distribution(model, X_central)
    base = model.regressor_.predict_distribution(X_central)

    def transform(values):
        return np.asarray(model.transformer_.transform(values.reshape(-1, 1))).reshape(values.shape)

    is_increasing = np.diff(transform(np.array([1.0, 2.0])))[0] > 0
    quantiles = distribution.icdf(LEVELS)
    expected = base.icdf(LEVELS if is_increasing else 1 - LEVELS)
    is_interior = (quantiles > y.min()) & (quantiles < y.max())
    assert is_interior.mean() > 0.8
    assert_allclose(transform(quantiles)[is_interior], expected[is_interior], atol=1e-8)
    assert np.abs(distribution.cdf(quantiles) - LEVELS)[is_interior].max() < 1e-6
    quantiles = np.where(is_interior, quantiles, 1.0)
    slope = np.abs(transform(quantiles + 1e-7) - transform(quantiles - 1e-7)) / 2e-7
    expected = base.logpdf(transform(quantiles)) + np.log(slope)
    assert_allclose(distribution.logpdf(quantiles), expected, atol=1e-4)


@pytest.mark.parametrize("name", POSITIVE_TRANSFORMS)
def test_tails_beyond_transform_domain_stay_finite_and_ordered(name):
    X, y = make_positive_data()
    model = fit_transformed(X, y**3 if name == "yeo_johnson" else y, **POSITIVE_TRANSFORMS[name])
    distribution = predict_distribution(model, X[:40])
    quantiles = distribution.icdf(np.array([0, 1e-9, 1e-4, 0.5, 1 - 1e-4, 1 - 1e-9, 1])[:, None])
    assert (quantiles[1:] >= quantiles[:-1]).all()
    assert np.isfinite([*quantiles[1:-1], distribution.mean()]).all()
    assert mean_crps(y[:40], distribution) < 10
    values = np.array([-np.inf, -1e30, -2, -1, 0, 0.5, 2, 1e30, np.inf])[:, None]
    probabilities = distribution.cdf(values)
    assert (np.diff(probabilities, axis=0) >= 0).all()
    assert_allclose(probabilities[[0, 1, -2, -1]].mean(axis=1), [0, 0, 1, 1], atol=1e-9)
    assert (distribution.logpdf(values) < np.inf).all()
    # A row's result does not depend on the other rows.
    assert_allclose(
        predict_distribution(model, X[:1]).icdf(LEVELS), distribution.icdf(LEVELS)[:, :1]
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_point_masses_survive_rounding(name, dtype):
    X, y = make_regression_data(600, noise=1)
    masses = np.array([0, 0.3, 3, 5, 19.99], dtype)
    y = masses[np.digitize(y, [-0.5, 0.3, 1, 2])]
    distribution = predict_distribution(fit_transformed(X, y, **TRANSFORMS[name]), X[:20])
    samples = distribution.sample(4000, rng=0)
    assert np.isin(samples, masses).mean() > 0.99
    for mass in masses:
        assert_allclose(
            np.exp(distribution.logpdf(mass)), (samples == mass).mean(axis=0), atol=0.04
        )
        assert_allclose(distribution.cdf(mass), (samples <= mass).mean(axis=0), atol=0.04)


def test_point_mass_at_the_end_of_a_square_root_domain_is_kept():
    X, y = make_regression_data(600, noise=1)
    # Exact zeros give the square root a point mass at the end of its range.
    model = fit_transformed(X, y.clip(0) ** 2, **TRANSFORMS["sqrt"])
    distribution = predict_distribution(model, X[:50])
    expected = model.regressor_.predict_distribution(X[:50]).cdf(0)
    assert expected.max() > 0.01
    assert_allclose(distribution.cdf(0), expected, atol=1e-8)
    assert_allclose(np.exp(distribution.logpdf(0)), expected, atol=1e-8)
    assert_array_equal(distribution.icdf(0), 0)


def test_tail_compression_at_pole_keeps_cdf_and_density_consistent():
    X, y = make_positive_data()
    model = fit_transformed(X, y, **POSITIVE_TRANSFORMS["reciprocal"])
    excess = model.regressor_.predict_distribution(X).cdf(0)
    assert excess.max() > 1e-4
    distribution = predict_distribution(model, X[[excess.argmax()]])
    tails = excess.max() * np.array([0.1, 1, 3])
    assert_allclose(distribution.ccdf(distribution.icdf(1 - tails)), tails, rtol=1e-4)
    values = np.geomspace(distribution.icdf(1 - tails[1])[0], 1e5, 2000)
    assert_allclose(np.trapezoid(np.exp(distribution.logpdf(values)), values), tails[1], rtol=0.2)


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_nested_meta_estimators_compose_transforms(output):
    X, y = make_positive_data()
    inner = TransformedTargetRegressor(make_estimators()[0], transformer=StandardScaler())
    search = GridSearchCV(make_pipeline(StandardScaler(), inner), {}, cv=2)
    outer = TransformedTargetRegressor(search, func=np.log, inverse_func=np.exp)
    with config_context(transform_output=output):
        model = FrozenEstimator(make_pipeline("passthrough", outer).fit(X, y))
        distribution = pickle.loads(pickle.dumps(predict_distribution(model, X)))
        scaler, inner = outer.regressor_.best_estimator_
        base_intervals = inner.regressor_.predict_interval(scaler.transform(X))
        expected = np.exp(base_intervals * np.log(y).std() + np.log(y).mean())
        assert isinstance(distribution, PredictiveDistribution)
        assert_allclose(distribution.interval(), expected)


@pytest.mark.parametrize(
    ("func", "inverse_func"),
    [(np.reciprocal, np.reciprocal), (np.positive, np.cos), (np.positive, np.zeros_like)],
)
def test_non_monotone_transform_raises_value_error(func, inverse_func):
    X, y = make_regression_data()
    model = fit_transformed(X, y + np.sign(y), func=func, inverse_func=inverse_func)
    with pytest.raises(ValueError, match="Use a monotone transform"):
        predict_distribution(model, X)


@pytest.mark.parametrize("index", [1, 3])
def test_classifier_has_no_distribution(index):
    model, (X, y) = make_estimators()[index], make_regression_data()
    with pytest.raises(TypeError, match="predict_proba"):
        predict_distribution(make_pipeline(model).fit(X, make_target(model, y)), X)


def test_unwrap_rejects_transformed_target():
    X, y = make_regression_data()
    with pytest.raises(NotFittedError):
        predict_distribution(TransformedTargetRegressor(make_estimators()[0]), X)
    with pytest.raises(TypeError, match=r"sgbt\.predict_distribution"):
        unwrap(fit_transformed(X, y), X)
