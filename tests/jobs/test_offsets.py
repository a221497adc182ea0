"""exposure_feature and offset_feature, in all four estimators."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from sgbt import (
    Feature,
    FederatedGBDTClassifier,
    FederatedGBDTRegressor,
    SGLBClassifier,
    SGLBRegressor,
    load_model,
)
from tests.helpers import NOISELESS, SHORT_FIT

REGRESSORS = [SGLBRegressor, FederatedGBDTRegressor]
FEATURES = [
    Feature("risk", (-4, 4)),
    Feature("region", categories=["a", "b", "c"]),
    Feature("years", (0, 10)),
]


def make_policies(n_rows, seed, loss="poisson", years=None):
    rng = np.random.default_rng(seed)
    years = np.exp(rng.uniform(-2.3, 2.3, n_rows)) if years is None else np.full(n_rows, years)
    X = pd.DataFrame(
        {"risk": rng.normal(size=n_rows), "region": rng.choice(["a", "b", "c"], n_rows)}
    )
    rate = np.exp(0.4 * X["risk"].clip(-2, 2) + 0.5 * (X["region"] == "b")).to_numpy()
    counts = rng.poisson(rate * years)
    amounts = rng.gamma(2 * counts.clip(1), 50) * (counts > 0)
    return X.assign(years=years), counts if loss == "poisson" else amounts, rate


@cache
def fit_policies(estimator_class, loss="poisson", is_private=False):
    privacy = {}
    if is_private:
        privacy = {"epsilon": 2, "features": FEATURES, "target_bounds": (0, 50), "noise_seed": 0}
    model = estimator_class(loss=loss, exposure_feature="years", random_state=0, **privacy)
    return model.set_params(max_depth=3).fit(*make_policies(4000, 0, loss)[:2])


@pytest.mark.parametrize(
    "arguments",
    [(SGLBRegressor,), (FederatedGBDTRegressor,), (FederatedGBDTRegressor, "poisson", True)],
)
def test_exposure_multiplies_prediction_and_is_not_split_on(arguments):
    model, (X, _, rate) = fit_policies(*arguments), make_policies(500, 1, years=1.0)
    np.testing.assert_allclose(model.predict(X.assign(years=7.0)), 7 * model.predict(X))
    assert model.feature_importances_[2] == 0
    assert np.sqrt(np.mean(np.log(model.predict(X) / rate) ** 2)) < 0.15


@pytest.mark.parametrize("estimator_class", REGRESSORS)
@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_distribution_scales_with_exposure(estimator_class, loss):
    model, (X, y, _) = fit_policies(estimator_class, loss), make_policies(4000, 0, loss)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=1e-6)
    # The last exposure is beyond those of training.
    for years in (0.1, 1.0, 10.0, 30.0):
        X, y, _ = make_policies(1500, 2, loss, years)
        distribution = model.predict_distribution(X)
        np.testing.assert_allclose(distribution.mean(), model.predict(X))
        # A uniform draw within each point mass makes the coverage of discrete targets exact.
        upper, lower = distribution.cdf(y), distribution.cdf(y - 1e-6)
        levels = lower + np.random.default_rng(0).random(len(y)) * (upper - lower)
        assert np.mean(abs(levels - 0.5) < 0.45) == pytest.approx(0.9, abs=0.045)


def test_count_probabilities_agree_with_cdf_and_quantiles():
    distribution = fit_policies(SGLBRegressor).predict_distribution(make_policies(20, 3)[0])
    counts = np.arange(150)[:, None]
    cdf = distribution.cdf(counts)
    np.testing.assert_allclose(np.exp(distribution.logpdf(counts)).cumsum(axis=0), cdf, atol=1e-6)
    np.testing.assert_array_equal(distribution.icdf(0.8), (cdf >= 0.8).argmax(axis=0))


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_contributions_stages_and_files_include_exposure(estimator_class, tmp_path):
    model, X = fit_policies(estimator_class), make_policies(30, 1)[0]
    contributions = model.predict_contributions(X)
    np.testing.assert_allclose(contributions[:, 2], np.log(X["years"]))
    np.testing.assert_allclose(np.exp(contributions.sum(axis=1)), model.predict(X))
    np.testing.assert_allclose([*model.staged_predict(X)][-1], model.predict(X))
    model.save_model(tmp_path / "model.json")
    for copy in (load_model(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize("estimator_class", REGRESSORS)
def test_predictions_independent_of_exposure_unit(estimator_class):
    X, y, _ = make_policies(300, 0)
    model = estimator_class(
        loss="poisson", exposure_feature="years", **SHORT_FIT, early_stopping=False
    )
    if estimator_class is SGLBRegressor:
        model.set_params(n_chains=1)
    seconds = X.assign(years=X["years"] * 2**25)
    np.testing.assert_allclose(
        model.fit(seconds, y).predict(seconds), model.fit(X, y).predict(X), rtol=1e-4
    )


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
@pytest.mark.parametrize(
    "model",
    [
        SGLBRegressor(**SHORT_FIT | NOISELESS, model_shrink_rate=0.1),
        FederatedGBDTRegressor(**SHORT_FIT, early_stopping=False),
    ],
)
def test_offset_equals_fit_on_difference(model, loss):
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(300, 2)), 1000 + 50 * rng.normal(size=300)
    difference = X[:, 0] + rng.normal(size=300)
    expected = model.set_params(loss=loss, offset_feature=None).fit(X, difference).predict(X)
    X = np.column_stack([X, offset])
    predicted = model.set_params(offset_feature=2).fit(X, difference + offset).predict(X)
    np.testing.assert_allclose(predicted - offset, expected, atol=1e-5)


@pytest.mark.parametrize("estimator_class", [SGLBClassifier, FederatedGBDTClassifier])
def test_offset_keeps_coefficient_one_through_calibration(estimator_class):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2)) + np.array([0, 1])
    y = rng.random(3000) < expit(X[:, 0] + X[:, 1] - 2)
    model = estimator_class(offset_feature=1, **SHORT_FIT).fit(X[:2000], y[:2000])
    for fitted in (model, pickle.loads(pickle.dumps(model)).calibrate(X[2000:], y[2000:])):
        logits = fitted.decision_function(X)
        np.testing.assert_allclose(fitted.decision_function(X + np.array([0, 1.5])), logits + 1.5)
        assert np.abs(expit(logits) - expit(X.sum(axis=1) - 2)).mean() < 0.04
        assert fitted.predict_set(X)[np.arange(3000), y * 1].mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("estimator_class", REGRESSORS)
@pytest.mark.parametrize("value", [0.0, -1.0, np.nan, np.inf])
def test_invalid_exposure_raises_with_its_row(estimator_class, value):
    X, y, _ = make_policies(50, 0)
    X.loc[7, "years"] = value
    with pytest.raises(ValueError, match=r"exposure_feature .* positive and finite, but row 7"):
        estimator_class(loss="poisson", exposure_feature="years").fit(X, y)
    with pytest.raises(ValueError, match="but row 7"):
        fit_policies(estimator_class).predict(X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SGLBRegressor(exposure_feature="years"), "needs a loss with a log link"),
        (SGLBRegressor(offset_feature="region"), "must be a column of numbers"),
        (FederatedGBDTRegressor(offset_feature="days"), "offset_feature refers to the column"),
        (SGLBClassifier(offset_feature="years"), "more than two classes"),
        (
            FederatedGBDTRegressor(
                offset_feature="years", epsilon=1, features=FEATURES[:2], target_bounds=(0, 9)
            ),
            "public bounds for the exposure or offset 'years'",
        ),
    ],
)
def test_unsuitable_offset_raises(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*make_policies(60, 0)[:2])


def test_private_fit_skips_rows_with_invalid_exposure():
    X, y, _ = make_policies(2000, 0)
    X.loc[:4, "years"] = 0
    model = pickle.loads(pickle.dumps(fit_policies(FederatedGBDTRegressor, "poisson", True)))
    with pytest.warns(UserWarning, match="5 rows lack a usable exposure_feature"):
        model.fit(X, y)
    assert model.predict(X[5:]).sum() == pytest.approx(y[5:].sum(), rel=0.15)
