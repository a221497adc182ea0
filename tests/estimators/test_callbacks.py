import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.callback import FitCallback, ScoringMonitor
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sgbt import Feature, load_model
from tests.helpers import (
    make_estimators,
    make_federated_classifier,
    make_federated_regressor,
    make_mixed_frame,
    make_regression_data,
    make_single_chain_regressor,
    make_target,
    predict_outputs,
)

REGRESSORS = pytest.mark.parametrize("model", make_estimators()[::2], ids=["sglb", "federated"])
PRIVATE = {
    "epsilon": 5.0,
    "features": [Feature(index, (-4, 4)) for index in range(4)],
    "target_bounds": (-8, 8),
}


class SnapshotRecorder(FitCallback):
    def __init__(self, max_rounds=None):
        self.snapshots, self.max_rounds = [], max_rounds

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        if context.task_name != "round":
            return False
        self.snapshots.append(fitted_estimator)
        return context.task_id + 1 == self.max_rounds

    def __reduce__(self):
        # A snapshot's pickle includes its callbacks, and need not include the other snapshots.
        return FitCallback, ()


def record_snapshots(model, X, y, max_rounds=None):
    recorder = SnapshotRecorder(max_rounds)
    model.set_callbacks(recorder).fit(X, y)
    return recorder.snapshots


def restore_copies(model, directory):
    model.save_model(directory / "model.json")
    return load_model(directory / "model.json"), pickle.loads(pickle.dumps(model))


@REGRESSORS
def test_callback_sees_each_round_and_stops_fit(model):
    X, y = make_regression_data()
    model = clone(model)
    snapshots = record_snapshots(model, X, y, max_rounds=5)
    assert model.n_estimators_ == 5
    last = [snapshot.predict(X) for snapshot in snapshots if snapshot.n_estimators_ == 5]
    assert_allclose(model.model_.chain_weights @ last, model.predict(X))


@pytest.mark.parametrize("epsilon", [5.0, 1e4])
def test_callback_stops_additive_algorithm(epsilon):
    X, y = make_regression_data()
    model = make_federated_regressor(**PRIVATE | {"epsilon": epsilon})
    snapshots = record_snapshots(model, X, y, max_rounds=2)
    assert len(snapshots) == 2
    # Only the calibration follows the stop.
    assert model.privacy_report_.releases[:-3] == snapshots[-1].privacy_report_.releases
    assert_allclose(model.predict(X), snapshots[-1].predict(X), atol=1e-5)


@pytest.mark.parametrize("model", make_estimators(), ids=lambda model: type(model).__name__)
def test_snapshots_of_first_fit_survive_saving_and_pickling(model, tmp_path):
    X, y = make_mixed_frame()
    model = clone(model)
    for snapshot in record_snapshots(model, X, make_target(model, y), max_rounds=2)[:2]:
        for restored in restore_copies(snapshot, tmp_path):
            assert_array_equal(predict_outputs(restored, X), predict_outputs(snapshot, X))
            assert restored.history_ == snapshot.history_ != []


@pytest.mark.parametrize("warm_start", [False, True])
def test_non_private_fit_drops_previous_privacy_report(warm_start, tmp_path):
    X, y = make_regression_data()
    model = make_federated_regressor(**PRIVATE, warm_start=warm_start).fit(X, y)
    model.set_params(epsilon=None)
    for fitted in [*record_snapshots(model, X, y, max_rounds=2), model]:
        assert fitted.privacy_report_ is None
        assert [copy.privacy_report_ for copy in restore_copies(fitted, tmp_path)] == [None, None]


@pytest.mark.parametrize("algorithm", ["additive", "greedy"])
@pytest.mark.parametrize("warm_start", [False, True])
def test_private_snapshot_reports_its_own_budget(algorithm, warm_start, tmp_path):
    X, y = make_regression_data()
    model = make_federated_regressor(**PRIVATE, algorithm=algorithm, n_estimators=2).fit(X, y)
    model.set_params(epsilon=9.0, n_estimators=4, warm_start=warm_start)
    for snapshot in record_snapshots(model, X, y, max_rounds=2):
        report = snapshot.privacy_report_
        assert report.epsilon > 10 if warm_start else report.epsilon == 9
        assert report.releases == model.privacy_report_.releases[: len(report.releases)]
        assert snapshot.history_ == model.history_[: snapshot.n_rounds_]
        assert restore_copies(snapshot, tmp_path)[0].privacy_report_ == report


@pytest.mark.parametrize("warm_start", [False, True])
def test_sglb_snapshot_equals_shorter_fit(warm_start):
    X, y = make_regression_data()
    y = 100 * y + 7
    model = (
        make_single_chain_regressor(n_estimators=2, warm_start=warm_start).fit(X, y).calibrate(X, y)
    )
    snapshot = record_snapshots(model.set_params(n_estimators=5), X, y)[-2]
    expected = make_single_chain_regressor(n_estimators=4).fit(X, y)
    assert snapshot.history_ == model.history_[:-1]
    assert_array_equal(snapshot.novelty_score(X), expected.novelty_score(X))
    assert_allclose(
        snapshot.predict_uncertainty(X).data, np.var(y - snapshot.predict(X)), rtol=0.01
    )
    with pytest.raises(ValueError, match="calibrate"):
        snapshot.predict_interval(X)


def test_snapshot_keeps_label_dtype():
    X, y = make_regression_data()
    [snapshot] = record_snapshots(make_federated_classifier(), X, (y > 0).astype(np.uint8), 1)
    assert snapshot.predict(X).dtype == np.uint8


def test_snapshot_is_not_built_unless_requested(monkeypatch):
    class RoundCounter(FitCallback):
        round_count = 0

        def on_fit_task_end(self, estimator, context):
            self.round_count += context.task_name == "round"

    monkeypatch.setattr("sgbt.uncertainty.ensemble.EnsembleTrainer._build_snapshot", pytest.fail)
    counter = RoundCounter()
    make_single_chain_regressor(n_estimators=3).set_callbacks(counter).fit(*make_regression_data())
    assert counter.round_count == 3


@REGRESSORS
@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_scoring_monitor_receives_sample_weight(model, is_routing_enabled):
    X, y = make_regression_data()
    weight = 1 + 9 * (y > 1)
    with config_context(enable_metadata_routing=is_routing_enabled):
        monitor = ScoringMonitor(scoring_train="r2")
        model = clone(model).set_params(n_estimators=2).set_callbacks(monitor)
        model.fit(X, y, weight, X_val=X[:50], y_val=y[:50])
    [fit_scores, *_] = monitor.get_logs().train_scores
    assert fit_scores["r2"] == pytest.approx(r2_score(y, model.predict(X), sample_weight=weight))


@REGRESSORS
def test_pipeline_routes_transformed_validation_data(model):
    (X, y), (X_val, y_val) = make_regression_data(), make_regression_data(100, seed=1)
    X, X_val = 50 * X + 9, 50 * X_val + 9
    metadata = {"X_val": X_val, "y_val": y_val, "sample_weight": 1 + (y > 0)}
    if hasattr(model, "n_chains"):
        metadata["sample_weight_val"] = 1 + 9 * (y_val > 1)
    with config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val="r2")
        model = clone(model).set_params(n_estimators=3).set_callbacks(monitor)
        pipeline = make_pipeline(StandardScaler(), model).fit(X, y, **metadata)
    [fit_scores, *_] = monitor.get_logs().val_scores
    weight = metadata.get("sample_weight_val")
    expected = r2_score(y_val, pipeline.predict(X_val), sample_weight=weight)
    assert fit_scores["r2"] == pytest.approx(expected)
    assert any("validation_loss" in record for record in model.history_)
