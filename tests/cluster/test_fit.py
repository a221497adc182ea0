import os
import pickle
import signal
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix

from sgbt import SGLBClassifier, SGLBRegressor
from sgbt.backends import dask as dask_backend
from sgbt.cluster.keys import compute_group_keys

SHORT = {"n_estimators": 12, "learning_rate": 0.4, "n_chains": 1, "max_depth": 3, "random_state": 0}
UNEVEN = [0, 0, 3, 2500, 2500, 2600, 6000]


def make_frame(n_rows=6000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"])
    shop = rng.integers(100, size=n_rows)
    frame["shop"] = [f"shop {index}" for index in shop]
    effect = np.random.default_rng(1).normal(size=100)[shop]
    frame["y"] = frame["a"] + np.abs(frame["b"]) + effect + rng.normal(size=n_rows) / 2
    return frame


def split_frame(frame, bounds=UNEVEN):
    parts = [dask.delayed(frame.iloc[start:stop]) for start, stop in pairwise(bounds)]
    return dd.from_delayed(parts, meta=frame.iloc[:0])


def separate_target(frame):
    return frame.drop(columns="y"), frame["y"]


X_NEW, Y_NEW = separate_target(make_frame(3000, seed=5))


def compute_coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


def test_uneven_partitions_give_local_accuracy_and_coverage(client):
    frame, parameters = make_frame(), SHORT | {"n_estimators": 30}
    model = SGLBRegressor(**parameters).fit(*separate_target(split_frame(frame)))
    local = SGLBRegressor(**parameters).fit(*separate_target(frame))
    assert model.model_.columns == local.model_.columns
    assert model.score(X_NEW, Y_NEW) > local.score(X_NEW, Y_NEW) - 0.01
    assert 0.87 < compute_coverage(model, X_NEW, Y_NEW) < 0.93
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X_NEW), model.predict(X_NEW))


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_leaves_equal_those_of_all_rows(client, loss):
    rng = np.random.default_rng(0)
    X, weight = rng.integers(2, size=(6000, 1)), rng.integers(3, size=6000)
    y = 3 * X[:, 0] + rng.exponential(size=6000)
    parameters = {"n_estimators": 1, "learning_rate": 1, "l2_regularization": 0, "langevin": False}
    model = SGLBRegressor(**SHORT | parameters, early_stopping=False, loss=loss)
    model.fit(da.from_array(X, (1000, 1)), da.from_array(y, 700), sample_weight=weight)
    summarize = np.mean if loss == "squared_error" else np.median
    expected = [summarize(y.repeat(weight * (X[:, 0] == value))) for value in (0, 1)]
    assert_allclose(
        model.predict([[0], [1]]), expected, rtol=1e-9 if summarize is np.mean else 0.05
    )


@pytest.mark.slow
def test_model_is_independent_of_workers_and_survives_a_killed_one(process_client, monkeypatch):
    client, (X, y) = process_client, separate_target(split_frame(make_frame()))
    expected = SGLBRegressor(**SHORT).fit(X, y).predict(X_NEW)
    run_call, calls = dask_backend.DaskBackend._run_call, []

    def kill_worker(backend, *arguments):
        calls.append(len(backend._hosts))
        # In the middle of the fifth tree.
        if len(calls) == 23:
            address = backend._hosts[0].address
            os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)
        return run_call(backend, *arguments)

    monkeypatch.setattr(dask_backend.DaskBackend, "_run_call", kill_worker)
    assert_array_equal(SGLBRegressor(**SHORT).fit(X, y).predict(X_NEW), expected)
    assert calls[22] == 2
    monkeypatch.setattr(dask_backend.DaskBackend, "_run_call", run_call)
    client.retire_workers(list(client.nthreads())[1:])
    assert_array_equal(SGLBRegressor(**SHORT).fit(X, y).predict(X_NEW), expected)


def test_host_in_another_state_is_replaced(client, monkeypatch):
    X, y = separate_target(split_frame(make_frame()))
    expected = SGLBRegressor(**SHORT).fit(X, y).predict(X_NEW)
    send_request = dask_backend.DaskBackend._send_request

    def repeat_request(backend, host, request):
        if (request.n_trees, request.n_calls) == (3, 2) and not repeated:
            repeated.append(send_request(backend, host, request).result())
        return send_request(backend, host, request)

    repeated = []
    monkeypatch.setattr(dask_backend.DaskBackend, "_send_request", repeat_request)
    assert_array_equal(SGLBRegressor(**SHORT).fit(X, y).predict(X_NEW), expected)
    assert repeated


def test_classes_categories_and_flags_outside_the_sample_are_learned(client):
    frame = make_frame().assign(flag=0.0)
    frame["y"] = np.where(frame["y"] > 1, "high", "low")
    frame.loc[5997:, ["flag", "shop", "y"]] = 1.0, "last shop", "rare"
    model = SGLBClassifier(**SHORT, class_weight="balanced", early_stopping=False)
    model.fit(*separate_target(split_frame(frame)))
    assert model.classes_.tolist() == ["high", "low", "rare"]
    assert "last shop" in model.model_.columns[3].levels
    assert (model.predict(frame.drop(columns="y")[5997:]) == "rare").all()


@pytest.mark.parametrize("has_groups", [True, False])
def test_groups_and_copies_are_held_out_together(client, has_groups):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 3)).repeat(3, axis=0), rng.normal(size=2000).repeat(3)
    order = rng.permutation(6000)
    groups = da.from_array(order // 3, 1500) if has_groups else None
    model = SGLBRegressor(**SHORT | {"n_estimators": 25, "max_depth": 8, "learning_rate": 1.0})
    model.fit(da.from_array(X[order], 1500), da.from_array(y[order], 1500), groups=groups)
    assert model.n_estimators_ < 4
    assert compute_coverage(model, rng.normal(size=(3000, 3)), rng.normal(size=3000)) > 0.86


def test_exposure_total_and_warm_start_use_all_rows(client):
    frame = make_frame().assign(c=lambda frame: np.exp(frame["c"]))
    frame["y"] = np.random.default_rng(0).poisson(frame["c"] * np.exp(frame["a"] / 2))
    X, y = separate_target(split_frame(frame))
    model = SGLBRegressor(**SHORT, loss="poisson", exposure_feature="c", early_stopping=False)
    model.set_params(n_estimators=5, warm_start=True).fit(X, y).set_params(n_estimators=9).fit(X, y)
    assert model.n_estimators_ == 9
    assert model.predict(X).sum().compute() == pytest.approx(frame["y"].sum())


def test_validation_rows_can_be_on_the_cluster(client):
    X, y = separate_target(split_frame(make_frame()))
    X_val, y_val = separate_target(split_frame(make_frame(seed=2)))
    model = SGLBRegressor(**SHORT, scoring="r2").fit(X, y, X_val=X_val, y_val=y_val)
    assert model.history_[-1]["validation_score"] == pytest.approx(
        model.score(X_NEW, Y_NEW), abs=0.04
    )


def test_small_table_gives_the_local_model(client):
    frame = make_frame(600)
    frame["c"] = np.arange(600) // 100
    lazy_frame = split_frame(frame, [0, 0, 100, 600]).astype({"c": "category"})
    model = SGLBRegressor(**SHORT).fit(*separate_target(lazy_frame))
    expected = SGLBRegressor(**SHORT).fit(*separate_target(frame.astype({"c": "category"})))
    assert_array_equal(model.predict(X_NEW), expected.predict(X_NEW))


def test_predictions_are_lazy_and_equal_local_ones():
    X, y = separate_target(make_frame(600))
    lazy_X = split_frame(X, [0, 0, 100, 600])
    regressor, classifier = (
        SGLBRegressor(**SHORT).fit(X, y),
        SGLBClassifier(**SHORT).fit(X, np.where(y > 1, "yes", "no")),
    )
    for method in (
        regressor.predict,
        regressor.predict_interval,
        regressor.predict_members,
        regressor.predict_contributions,
        classifier.predict,
        classifier.predict_proba,
        classifier.predict_set,
    ):
        result = method(lazy_X)
        assert isinstance(result, da.Array)
        assert_array_equal(result.compute(), method(X))
    assert_allclose(regressor.predict(lazy_X, True)[1].compute(), regressor.predict(X, True)[1])
    total = classifier.predict_uncertainty(lazy_X).total
    assert_allclose(total.compute(), classifier.predict_uncertainty(X).total)


def test_invalid_input_raises_error_that_names_its_cause(client):
    frame = make_frame()
    X, y = separate_target(split_frame(frame))
    with pytest.raises(ValueError, match="X has 6,000 rows, but y has 5,999"):
        SGLBRegressor().fit(X, frame["y"][1:])
    with pytest.raises(ValueError, match="cv indexes rows in memory"):
        SGLBRegressor(cv=3).fit(X, y)
    with pytest.raises(ValueError, match=r"(?s)NaN.*row 4 .*partition 5"):
        SGLBRegressor().fit(X, y.where(y.index.to_series() != 2604))
    with pytest.raises(TypeError, match="sparse chunks"):
        SGLBRegressor().fit(da.ones((6000, 2)).map_blocks(csr_matrix), frame["y"])
    shuffled = split_frame(frame).map_partitions(pd.DataFrame.sample, frac=1, meta=frame.iloc[:0])
    with pytest.raises(ValueError, match=r"Call persist\(\)"):
        SGLBRegressor().fit(*separate_target(shuffled))


def test_warm_start_calibrates_only_on_rows_that_it_held_out_before(client):
    frame, model = make_frame(), SGLBRegressor(**SHORT | {"n_estimators": 2}, warm_start=True)
    model.fit(*separate_target(split_frame(frame)))
    model.set_params(n_estimators=3).fit(*separate_target(split_frame(frame)))
    assert compute_coverage(model, X_NEW, Y_NEW) > 0.87
    model.set_params(n_estimators=4).fit(*separate_target(split_frame(frame, [0, 3000, 6000])))
    with pytest.raises(ValueError, match="warm-started on other rows"):
        model.predict_interval(X_NEW)


def test_rare_events_outside_the_sample_are_learned(client):
    X = (np.arange(6000) % 3000 == 7)[:, None]
    model = SGLBRegressor(**SHORT, loss="poisson", early_stopping=False)
    low, high = model.fit(da.from_array(X, 2000), 5.0 * X[:, 0]).predict([[0], [1]])
    assert high > 20 * low > 0


def test_group_keys_are_exact_and_independent_of_dtype():
    assert len(set(compute_group_keys(10**18 + np.arange(50), 50, 0))) == 50
    keys = [compute_group_keys(np.array([-7, 3], dtype), 2, 0) for dtype in (int, float, object)]
    assert_array_equal(keys[1:], keys[:-1])
