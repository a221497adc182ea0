"""Client privacy for patients who have rows at several sites."""

import pickle

import numpy as np
import pytest
from sklearn.callback import FitCallback

from sgbt import Feature, load_model
from sgbt.federated import SecureAggregator
from sgbt.federated.client import site
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.protocol import Call, decode_message, decode_query
from sgbt.privacy.ledger import compute_epsilon
from tests.helpers import make_classification_data, make_federated_classifier

X, Y = make_classification_data(200)
SITE_COUNT = 3


class InProcessTransport:
    """Sites that all hold the same patients. One reply is lost at call ``lost_call_index``."""

    def __init__(self, lost_call_index=None):
        data = {"X": X, "y": Y, "client_ids": np.arange(len(X))}
        self.sites = [
            site.Site(name=f"site {index}", load=lambda: data, state={})
            for index in range(SITE_COUNT)
        ]
        self._state = {}
        self.noisy_requests = []
        self._call_count, self._lost_call_index = 0, lost_call_index

    def list_nodes(self):
        return list(range(SITE_COUNT))

    def send_message(self, nodes, message, timeout):
        call, payload = decode_message(message, Call)
        if call.kind == "query":
            requests = decode_query(payload, self._state).requests
            self.noisy_requests += [request for request in requests if not request.is_public]
        replies = {node: self.sites[node].handle_message(message) for node in nodes}
        if self._call_count == self._lost_call_index:
            del replies[0]
        self._call_count += 1
        return replies


def make_model(**parameters):
    features = [Feature(0, (-4, 4))]
    return make_federated_classifier(
        epsilon=2.0, features=features, classes=[0, 1], n_estimators=1, max_depth=2, **parameters
    )


def fit_model(model, transport, output_directory):
    return model.fit_federated(
        SecureAggregator(transport, n_sites=SITE_COUNT, timeout=0.05), output_directory
    )


def compute_client_epsilon(requests, sites_per_client, delta):
    """Return the epsilon of a client that reaches every request's bound at each of its sites."""
    ratios = [
        sites_per_client * request.clipping_bound / request.noise_stddev for request in requests
    ]
    return compute_epsilon(np.linalg.norm(ratios), delta)


@pytest.mark.parametrize(
    ("parameters", "sites_per_client", "lost_call_index"),
    [
        ({}, 3, None),
        ({}, 3, 5),
        ({"algorithm": "greedy"}, 3, 6),
        ({"max_sites_per_client": 1}, 1, None),
        ({"max_sites_per_client": 2}, 2, 5),
        ({"max_sites_per_client": 9}, 3, None),
        ({"privacy_unit": "row"}, 1, None),
    ],
    ids=str,
)
def test_noise_covers_all_sites_of_a_client(
    parameters, sites_per_client, lost_call_index, tmp_path
):
    transport = InProcessTransport(lost_call_index)
    report = fit_model(make_model(**parameters), transport, tmp_path).privacy_report_
    assert [(release.sensitivity, release.sigma) for release in report.releases] == [
        (sites_per_client * request.clipping_bound, request.noise_stddev)
        for request in transport.noisy_requests
    ]
    assert (
        1.5 < compute_client_epsilon(transport.noisy_requests, sites_per_client, report.delta) <= 2
    )
    assert load_model(tmp_path / "model.json").privacy_report_ == report


def test_client_at_all_sites_changes_total_by_reported_sensitivity(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "draw_rounded_gaussian", lambda sigma: np.zeros(len(sigma), np.int64))
    totals = []
    monkeypatch.setattr(
        "sgbt.federated.server.checkpoint.CheckpointStore.write_total",
        lambda _, __, ___, total: totals.append(total),
    )
    first_release = fit_model(
        make_model(), InProcessTransport(), tmp_path
    ).privacy_report_.releases[0]
    # The first release counts clients by size, so each patient adds the same vector to it.
    assert (
        np.linalg.norm(totals[1] / FIXED_POINT_SCALE) / len(X)
        == first_release.sensitivity
        == SITE_COUNT
    )


def test_warm_start_composes_both_fits(tmp_path):
    model, first, second = (
        make_model(warm_start=True),
        InProcessTransport(),
        InProcessTransport(lost_call_index=5),
    )
    fit_model(model, first, tmp_path / "first")
    report = fit_model(model, second, tmp_path / "second").privacy_report_
    requests = first.noisy_requests + second.noisy_requests
    assert compute_client_epsilon(requests, SITE_COUNT, report.delta) == pytest.approx(
        report.epsilon
    )


def test_warm_start_rejects_ledger_of_another_initial_model(tmp_path):
    model = fit_model(make_model(warm_start=True), InProcessTransport(), tmp_path)
    with pytest.raises(ValueError, match="another initial model"):
        fit_model(model, InProcessTransport(), tmp_path)


class ReleaseCounter(FitCallback):
    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        if context.task_name == "round":
            restored = pickle.loads(pickle.dumps(fitted_estimator))
            self.release_count = len(restored.privacy_report_.releases)

    def teardown(self, estimator, context):
        self.is_torn_down = True


def test_snapshot_reports_retried_releases(tmp_path):
    counter, transport = ReleaseCounter(), InProcessTransport(lost_call_index=5)
    fit_model(make_model().set_callbacks(counter), transport, tmp_path)
    # The three releases of the calibration follow the last snapshot.
    assert counter.release_count == len(transport.noisy_requests) - 3
    assert counter.is_torn_down
