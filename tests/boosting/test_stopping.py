import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from tests.helpers import (
    make_classification_data,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)

EARLY_STOPPING = {
    "early_stopping": True,
    "n_estimators": 500,
    "n_iter_no_change": 10,
    "model_shrink_rate": 0.02,
}


def make_categorical_frame(X):
    low_cardinality, high_cardinality = (X[:, 3] * 2).round(), (X[:, 1] * 60).round()
    return pd.DataFrame(
        {
            "a": X[:, 0],
            "b": X[:, 2],
            "few": pd.Categorical(low_cardinality),
            "many": pd.Categorical(high_cardinality),
        }
    )


@pytest.mark.parametrize("validation_source", ["X_val", "cv"])
@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
def test_early_stopping_returns_model_of_best_iteration(validation_source, policy):
    X, y = make_regression_data(600, noise=1.0)
    X = make_categorical_frame(X)
    model = make_single_chain_regressor(**EARLY_STOPPING, grow_policy=policy)
    if validation_source == "cv":
        model.set_params(cv=[(np.arange(400), np.arange(400, 600))]).fit(X, y)
    else:
        model.fit(X[:400], y[:400], X_val=X[400:], y_val=y[400:])

    longer_model = make_single_chain_regressor(
        model_shrink_rate=0.02, grow_policy=policy, n_estimators=model.n_estimators_ + 10
    )
    stages = list(longer_model.fit(X[:400], y[:400]).staged_predict(X[400:]))
    errors = [np.mean((stage - y[400:]) ** 2) for stage in stages]
    assert np.argmin(errors) + 1 == model.n_estimators_ < 490
    assert_array_equal(model.predict(X[400:]), stages[np.argmin(errors)])


def test_internal_validation_split_stops_early_on_random_labels():
    X, y = make_classification_data(500, n_classes=3)
    assert (
        make_single_chain_classifier(**EARLY_STOPPING)
        .fit(X, np.random.default_rng(0).permutation(y))
        .n_estimators_
        < 15
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"model_shrink_mode": "decreasing"},
        {"diffusion_temperature": "posterior"},
        {"random_state": np.random.RandomState(0)},
    ],
    ids=["constant", "decreasing", "posterior", "generator"],
)
def test_warm_start_equals_uninterrupted_fit(parameters):
    X, y = make_regression_data()
    X = make_categorical_frame(X)
    model = make_single_chain_regressor(model_shrink_rate=0.05, **parameters)
    uninterrupted_model = clone(model).fit(X, y)
    model.set_params(n_estimators=12, warm_start=True).fit(X, y).set_params(n_estimators=30).fit(
        X, y
    )
    assert_array_equal(model.predict(X), uninterrupted_model.predict(X))


def test_warm_start_on_new_rows_keeps_trees_and_learns_new_categories():
    X_initial = pd.DataFrame({"city": ["b", "c"] * 50})
    X_new = pd.DataFrame({"city": ["a", "b", "c"] * 50})
    model = make_single_chain_regressor(warm_start=True).fit(X_initial, [0, 1] * 50)
    initial_predictions = model.predict(X_initial)
    model.set_params(n_estimators=90).fit(X_new, [5, 0, 1] * 50)
    assert_array_equal(list(model.staged_predict(X_initial))[29], initial_predictions)
    assert model.predict(X_new[:3]) == pytest.approx([5, 0, 1], abs=0.1)
