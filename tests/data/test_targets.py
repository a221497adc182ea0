"""Handling of targets, weights and client ids, and of interrupted fits."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

from sgbt import FederatedGBDTRegressor, SGLBRegressor
from sgbt.boosting import trainer
from tests.helpers import (
    make_classification_data,
    make_estimators,
    make_mixed_frame,
    make_regression_data,
    make_target,
    predict_outputs,
)


def parametrize_estimators(*indices):
    return pytest.mark.parametrize(
        "estimator",
        [make_estimators()[index] for index in indices],
        ids=lambda estimator: type(estimator).__name__,
    )


REGRESSORS, CLASSIFIERS, FEDERATED = (
    parametrize_estimators(0, 2),
    parametrize_estimators(1, 3),
    parametrize_estimators(2, 3),
)


@REGRESSORS
@pytest.mark.parametrize(("factor", "offset"), [(1e-8, 0), (1e8, 0), (1, 1e9)])
def test_outputs_are_equivariant_to_affine_target_transform(estimator, factor, offset):
    X, y = make_mixed_frame()
    y = (y * 1024).round() / 1024
    base_model, transformed_model = (
        clone(estimator).fit(X, y),
        clone(estimator).fit(X, y * factor + offset),
    )
    assert_allclose(
        (transformed_model.predict(X) - offset) / factor, base_model.predict(X), atol=1e-5
    )
    assert_allclose(
        transformed_model.predict_contributions(X)[:, :-1] / factor,
        base_model.predict_contributions(X)[:, :-1],
        atol=1e-5,
    )
    assert_allclose(
        (transformed_model.predict_interval(X) - offset) / factor,
        base_model.predict_interval(X),
        atol=1e-4,
    )
    if hasattr(base_model, "predict_uncertainty"):
        assert_allclose(
            transformed_model.predict_uncertainty(X).total / factor**2,
            base_model.predict_uncertainty(X).total,
            rtol=1e-3,
        )


@REGRESSORS
@pytest.mark.parametrize("constant", [0.0, -7.3, 1e12])
def test_constant_target_is_predicted(estimator, constant):
    X, _ = make_regression_data(100)
    model = clone(estimator).fit(X, np.full(100, constant))
    assert_allclose(
        getattr(model, "predict_interval", model.predict)(X), constant, rtol=1e-9, atol=1e-12
    )


@REGRESSORS
@pytest.mark.parametrize("outlier", [1e4, -1e15])
def test_outlier_is_reported_and_robust_loss_ignores_it(estimator, outlier):
    X, y = make_regression_data(1200)
    robust_model = clone(estimator).set_params(loss="huber")
    expected_score = robust_model.fit(X[:600], y[:600]).score(X[600:], y[600:])
    y[7] = outlier
    with pytest.warns(UserWarning, match=r"rows \[7\].*huber"):
        assert np.isfinite(clone(estimator).fit(X[:600], y[:600]).predict(X)).all()
    assert robust_model.fit(X[:600], y[:600]).score(X[600:], y[600:]) > expected_score - 0.05


@REGRESSORS
def test_rare_large_targets_are_kept(estimator):
    X, y = make_regression_data(1000)
    X[:, 3], y[:12] = np.arange(1000) < 12, 1e5 + y[:12]
    assert clone(estimator).fit(X, y).predict(X[:12]).min() > 5e4


@pytest.mark.parametrize("n_rows", [2, 200])
def test_two_rows_one_feature_and_separable_classes_give_finite_output(model, n_rows):
    X, y = np.arange(n_rows)[:, None], np.arange(n_rows) >= n_rows / 2
    assert np.isfinite(
        predict_outputs(model.set_params(l2_regularization=0, learning_rate=1).fit(X, y), X)
    ).all()


@CLASSIFIERS
@pytest.mark.parametrize(
    "labels",
    [
        np.array([1, 3, 7], np.int8),
        np.array(["no", "sí", "maybe"]),
        np.array([False, True]),
        np.array(["a", "b"], object),
        np.array([-1.0, 1.0]),
    ],
    ids=str,
)
def test_predicted_labels_keep_values_and_dtype(estimator, labels):
    X, y = make_classification_data(300, len(labels), noise=0)
    order = np.argsort(y)
    X, y = X[order], labels[y[order]]
    predicted = clone(estimator).fit(X, y).predict(X)
    assert predicted.dtype == y.dtype
    assert np.mean(predicted == y) > 0.85


@CLASSIFIERS
def test_class_with_one_row_is_supported(estimator):
    X, y = make_classification_data()
    y[0] = 2
    model = clone(estimator).fit(X, pd.Series(y, dtype="category"))
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.score(X, y) > 0.85


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 1, np.nan, 1], "NaN"),
        ([0, 1, np.inf, 1], "infinity"),
        (["a", None, "b", "a"], "missing"),
        (["a", np.nan, "b", "a"], "NaN"),
        (np.ones((4, 2, 2)), "1d array"),
        ([0, 1], "each of the 4 rows"),
    ],
)
def test_invalid_target_error_names_cause(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.eye(4), y)


@REGRESSORS
@pytest.mark.parametrize(
    ("loss", "value", "message"),
    [("poisson", -1, "negative"), ("tweedie", -1e-9, "negative"), ("gamma", 0, "0|zero")],
)
def test_target_outside_loss_support_raises_value_error(estimator, loss, value, message):
    with pytest.raises(ValueError, match=message):
        clone(estimator).set_params(loss=loss).fit(np.eye(4), [1, 2, value, 3])


def test_normalized_uniform_weights_equal_no_weights(model):
    X, y = make_mixed_frame(256)
    y = make_target(model, y)
    assert_array_equal(
        predict_outputs(clone(model).fit(X, y, np.full(256, 1 / 256)), X),
        predict_outputs(model.fit(X, y), X),
    )


def test_zero_weight_drops_row(model):
    X, y = make_mixed_frame()
    y, is_kept = make_target(model, y), np.arange(300) % 4 > 0
    X.loc[~is_kept, ["a", "city"]], y[~is_kept] = (np.nan, "Aarhus"), 9
    assert_array_equal(
        predict_outputs(clone(model).fit(X, y, is_kept), X),
        predict_outputs(model.fit(X[is_kept], y[is_kept]), X),
    )


@pytest.mark.parametrize(
    "weight", [[1, -1, 1, 1], [1, np.nan, 1, 1], [0, 0, 0, 0], [1, 1], ["a"] * 4], ids=str
)
def test_invalid_weights_raise_value_error(model, weight):
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(np.eye(4), [0, 1, 0, 1], weight)


@FEDERATED
def test_text_client_ids_are_accepted_and_missing_id_raises(estimator):
    X, y = make_classification_data()
    client_ids = np.where(np.arange(400) < 200, "half", np.where(y == 1, "ones", "zeros")).astype(
        object
    )
    client_ids[-1] = "single"
    assert_array_equal(
        predict_outputs(clone(estimator).fit(X, y, client_ids=client_ids), X),
        predict_outputs(clone(estimator).fit(X, y), X),
    )
    client_ids[5] = None
    with pytest.raises(ValueError, match=r"client_ids.*missing value: row 5"):
        clone(estimator).fit(X, y, client_ids=client_ids)


def test_exceeded_limit_error_states_limit(model):
    X, y = make_regression_data(2000)
    with pytest.raises(ValueError, match=r"max_depth.*1 to 16"):
        clone(model).set_params(max_depth=40, grow_policy="symmetric").fit(X, y > 0)
    X_wide = np.random.default_rng(0).normal(size=(300, 500))
    with pytest.raises(ValueError, match=r"max_depth=16.*limit"):
        clone(model).set_params(max_depth=16, grow_policy="symmetric").fit(X_wide, y[:300] > 0)
    for target in (y, np.arange(2000)) if is_classifier(model) else ():
        with pytest.raises(ValueError, match=r"1,000.*use a regressor"):
            model.fit(X, target)


@pytest.mark.parametrize("is_warm_start", [False, True])
def test_interrupted_fit_restores_state_and_leaks_no_resources(
    model, is_warm_start, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sgbt.backends.local.ROWS_PER_SHARD", 100)
    monkeypatch.setattr("sgbt.federated.simulation._ROWS_PER_BATCH", 100)
    X, y = make_classification_data()
    model.set_params(n_estimators=3, warm_start=True, n_jobs=2)
    initial_attributes = dict(
        vars(model.fit(X, y).set_params(n_estimators=6) if is_warm_start else model)
    )
    worker_counts = threading.active_count(), len(multiprocessing.active_children())

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "renew_leaves", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert vars(model).keys() == initial_attributes.keys()
    assert all(vars(model)[name] is value for name, value in initial_attributes.items())
    deadline = time.monotonic() + 10
    while threading.active_count() > worker_counts[0] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threading.active_count() <= worker_counts[0]
    assert len(multiprocessing.active_children()) <= worker_counts[1]
    assert not list(tmp_path.iterdir())


def test_fit_needs_no_working_directory_and_predict_is_thread_safe(model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # Unlike a read-only directory, a deleted one also prevents writes by root.
    tmp_path.rmdir()
    X, y = make_mixed_frame()
    model.fit(X, make_target(model, y))
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda n_rows: predict_outputs(model, X[:n_rows]), [1, 300, 30, 200] * 3)
        )
    for result in results:
        assert_array_equal(result, predict_outputs(model, X)[: len(result)])


@pytest.mark.filterwarnings("ignore:y holds")
@pytest.mark.parametrize("estimator_class", [SGLBRegressor, FederatedGBDTRegressor])
def test_rare_payouts_are_learned_unaltered(estimator_class):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(4000) < 20, rng.normal(size=4000)])
    y = rng.uniform(0, 10, 4000) + 1e6 * X[:, 0]
    prediction = estimator_class(random_state=0, n_jobs=1).fit(X, y).predict(X)
    assert_allclose(prediction[:20].mean(), 1e6, rtol=0.05)
    assert np.abs(prediction[20:] - 5).mean() < 100
