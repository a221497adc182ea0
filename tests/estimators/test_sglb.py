import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt import SGLBClassifier, SGLBRegressor
from tests.helpers import (
    make_classification_data,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)


@pytest.mark.parametrize(
    "parameters",
    [
        {"loss": "hinge"},
        {"loss": "quantile", "quantile": None},
        {"quantile": 1.0},
        {"n_estimators": 0},
        {"n_estimators": 2.5},
        {"learning_rate": float("nan")},
        {"max_depth": 40},
        {"grow_policy": "leafwise"},
        {"max_bins": 1},
        {"l2_regularization": -1},
        {"subsample": 0},
        {"max_features": "sqrt"},
        {"categorical_features": ["absent"]},
        {"categorical_features": [True]},
        {"monotonic_cst": [1]},
        {"monotonic_cst": [2, 0, 0, 0]},
        {"diffusion_temperature": 0},
        {"model_shrink_rate": 3, "learning_rate": 0.5},
        {"model_shrink_rate": 1, "model_shrink_mode": "decreasing"},
        {"posterior_sampling": True, "langevin": False},
        {"posterior_sampling": True, "diffusion_temperature": 10},
        {"posterior_sampling": True, "model_shrink_rate": 0.1},
        {"posterior_sampling": True, "model_shrink_mode": "decreasing"},
        {"n_chains": 0},
        {"n_jobs": 0},
        {"cv": [([0, 1], [1, 2])]},
    ],
    ids=str,
)
def test_invalid_parameter_raises_value_error(parameters):
    model = SGLBRegressor(**parameters)
    with pytest.raises(ValueError, match=next(iter(parameters))) as error:
        model.fit(*make_regression_data(50))
    assert all(name in str(error.value) for name in parameters)
    assert not hasattr(model, "n_features_in_")


def test_cv_and_validation_rows_conflict():
    X, y = make_regression_data(50)
    with pytest.raises(ValueError, match="cv and X_val"):
        SGLBRegressor(cv=3).fit(X, y, X_val=X, y_val=y)


@pytest.mark.parametrize(
    "parameters", [{"loss": "smooth_zero_one"}, {"monotonic_cst": [1, 0, 0, 0]}]
)
def test_binary_only_parameters_reject_three_classes(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        SGLBClassifier(**parameters).fit(*make_classification_data(60, 3))


@pytest.mark.parametrize("class_weight", [{1: 3}, "balanced"])
def test_class_weights_are_sample_weights(class_weight):
    X, y = make_classification_data()
    class_weights = np.array([1, 3]) if class_weight == {1: 3} else len(y) / (2 * np.bincount(y))
    expected = make_single_chain_classifier().fit(X, y, class_weights[y]).predict_proba(X)
    assert_allclose(
        make_single_chain_classifier(class_weight=class_weight).fit(X, y).predict_proba(X), expected
    )


@pytest.mark.parametrize("n_classes", [2, 3, 9])
def test_last_staged_output_equals_prediction(n_classes):
    X, y = make_classification_data(600, n_classes, noise=0)
    model = make_single_chain_classifier(n_estimators=60).fit(X, y)
    for name in ("predict", "predict_proba", "decision_function"):
        *_, last_stage = getattr(model, f"staged_{name}")(X)
        assert_array_equal(last_stage, getattr(model, name)(X))
    assert model.score(X, y) > 0.85


def test_rows_in_the_same_leaves_get_the_same_prediction():
    X, y = make_regression_data()
    model = make_single_chain_regressor(n_estimators=2, max_depth=2).fit(X, y)
    leaves = model.apply(X)
    assert leaves.shape == (400, 2)
    assert len(np.unique(leaves, axis=0)) == len(np.unique(model.predict(X)))


def test_fitting_needs_less_than_twice_the_memory_of_x():
    X = np.random.default_rng(0).standard_normal((400_000, 28), dtype=np.float32)
    y = X[:, 0] + X[:, 1]
    tracemalloc.start()
    make_single_chain_regressor(n_estimators=2).fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * X.nbytes
