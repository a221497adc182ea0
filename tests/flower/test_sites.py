"""The coordinator and the sites, connected by an in-process transport."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal
from scipy.stats import chisquare

from sgbt import flower, load_model
from sgbt.federated import SimulatedAggregator
from sgbt.federated.client import responder, site
from sgbt.federated.protocol import Call, Reply, decode_message, encode_message
from sgbt.federated.server.checkpoint import CheckpointStore
from sgbt.privacy.ledger import compute_consumed_budget
from tests.helpers import make_federated_classifier, make_federated_regressor, predict_outputs
from tests.sites.deployment import (
    LABELS,
    PRIVATE,
    SITE_INDICES,
    TARGET,
    InProcessTransport,
    SimulatedCrash,
    X,
    fit_on_sites,
)


@pytest.mark.parametrize(
    ("make_estimator", "y"),
    [(make_federated_classifier, LABELS), (make_federated_regressor, TARGET)],
)
@pytest.mark.parametrize(
    "settings",
    [{}, {"pipelined": True, "early_stopping": True, "clipping_bound": 50.0}],
    ids=["default", "pipelined"],
)
def test_site_model_equals_simulation_exactly(make_estimator, y, settings, tmp_path):
    simulated = make_estimator(n_estimators=4, **settings).fit(X, y, client_ids=SITE_INDICES)
    fit_on_sites(make_estimator(n_estimators=4, **settings), InProcessTransport(y), tmp_path)
    real = load_model(tmp_path / "model.json")
    assert_array_equal(predict_outputs(real, X), predict_outputs(simulated, X))
    assert real.history_ == simulated.history_


def test_masked_responses_are_uniform_and_masks_are_unique(tmp_path):
    transport = InProcessTransport()
    fit_on_sites(make_federated_classifier(n_estimators=2), transport, tmp_path)
    for site_vectors in zip(
        *(vectors for _, _, vectors in transport.iterate_queries()), strict=True
    ):
        received = np.concatenate(site_vectors)
        assert np.abs(received).min() > 2**32
        assert len(np.unique(received)) == len(received)
        assert chisquare(np.bincount(received.view(np.uint8))).pvalue > 1e-6


def test_site_noise_is_calibrated_to_honest_sites(tmp_path, monkeypatch):
    sigmas, draw = [], site.draw_rounded_gaussian
    monkeypatch.setattr(
        site, "draw_rounded_gaussian", lambda sigma: sigmas.append(sigma[0]) or draw(sigma)
    )
    model = fit_on_sites(make_federated_classifier(**PRIVATE), InProcessTransport(), tmp_path)
    assert np.hypot(*sigmas[:2]) / 2**24 == pytest.approx(model.privacy_report_.releases[0].sigma)
    assert len(sigmas) == 3 * (model.n_rounds_ - 1)
    assert model.score(X, LABELS) > 0.65


def make_restart_hook(*call_indices):
    def before_call(transport, n_sent):
        if n_sent in call_indices:
            del transport.sites[max(transport.sites)]
            transport.start_site(2, node=100 + n_sent)

    return before_call


def test_restarted_site_does_not_change_model(tmp_path):
    model = fit_on_sites(
        make_federated_classifier(n_estimators=3),
        InProcessTransport(before_call=make_restart_hook(3, 12)),
        tmp_path,
    )
    assert_array_equal(
        model.predict_proba(X),
        make_federated_classifier(n_estimators=3).fit(X, LABELS).predict_proba(X),
    )


def test_offline_site_raises_timeout_error_and_training_resumes(tmp_path):
    transport = InProcessTransport(
        before_call=lambda transport, n_sent: n_sent == 17 and transport.sites.pop(2)
    )
    model = make_federated_classifier(n_estimators=4, random_state=None, max_features=0.5)
    with pytest.raises(TimeoutError, match=r"2 of the 3 sites.*same output directory"):
        fit_on_sites(model, transport, tmp_path, timeout=0.05)
    assert {len(call.participants) for call, _, _ in transport.iterate_queries()} == {3}
    finished = load_model(tmp_path / "model.json")
    assert finished.n_estimators_ == 2

    resumed_network = InProcessTransport()
    fit_on_sites(model, resumed_network, tmp_path)
    assert_array_equal(list(model.staged_predict_proba(X))[1], finished.predict_proba(X))
    assert len(resumed_network.log) == 3 + model.n_rounds_ - 14
    with pytest.raises(ValueError, match="other settings"):
        fit_on_sites(model.set_params(max_depth=2), InProcessTransport(), tmp_path)


@pytest.mark.parametrize("failure", ["restart", "crash"])
def test_attempts_are_recorded_before_sending_and_within_budget(failure, tmp_path):
    ledger_lengths = []

    def before_call(transport, n_sent):
        report = CheckpointStore(tmp_path).read_ledger()
        ledger_lengths.append(len(report.releases) if report else 0)
        if failure == "restart":
            make_restart_hook(6)(transport, n_sent)

    transport, model = (
        InProcessTransport(before_call=before_call),
        make_federated_classifier(**PRIVATE),
    )
    if failure == "crash":
        send = transport.send_message

        def crash_after_sending(*call):
            replies = send(*call)
            if len(transport.log) == 7:
                raise SimulatedCrash
            return replies

        transport.send_message = crash_after_sending
        with pytest.raises(SimulatedCrash):
            fit_on_sites(model, transport, tmp_path)
    report = fit_on_sites(model, transport, tmp_path).privacy_report_
    noisy = [
        [request for request in query.requests if getattr(request, "noise_stddev", None)]
        for _, query, _ in transport.iterate_queries()
    ]
    assert [request.noise_stddev for requests in noisy for request in requests] == [
        release.sigma for release in report.releases
    ]
    assert sorted(set(ledger_lengths)) == sorted(
        set(np.cumsum([len(requests) for requests in noisy]))
    )
    assert 0.99 * report.mu**2 < compute_consumed_budget(report.releases) <= report.mu**2
    assert report.releases[-1].exchange == model.n_rounds_ - 1


def get_refusal_reason(transport, message):
    reply, payload = decode_message(transport.sites[0].handle_message(message), Reply)
    assert (reply.status, payload) == ("refused", b"")
    return reply.reason


def renumber_call(message):
    call, payload = decode_message(message, Call)
    return encode_message(replace(call, sequence_number=10**6), payload)


def get_last_query(transport):
    """Return the last message about a tree."""
    return [message for message, _ in transport.log if b'"iteration"' in message][-1]


def test_site_rejects_replay(tmp_path):
    transport = InProcessTransport()
    fit_on_sites(make_federated_classifier(n_estimators=1), transport, tmp_path)
    assert "reuses no mask" in get_refusal_reason(transport, get_last_query(transport))


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda message: b"\x80\x04cos\nsystem\n", "invalid"),
        (lambda message: message[:-40], "invalid"),
        (lambda message: message.replace(b'"protocol": 3', b'"protocol": 9'), "protocol version 9"),
        (
            lambda message: message.replace(b'"n_outputs": 1', b'"n_outputs": 1000000000000'),
            "The response has .* limit",
        ),
        (lambda message: message + bytes(2**20), "limit"),
    ],
)
def test_site_rejects_malformed_message_with_reason(
    corrupt, expected_message, tmp_path, monkeypatch
):
    transport = InProcessTransport()
    fit_on_sites(make_federated_classifier(n_estimators=1), transport, tmp_path)
    monkeypatch.setattr("sgbt.federated.protocol.MAX_MESSAGE_BYTES", 2**20)
    message = corrupt(renumber_call(get_last_query(transport)))
    assert re.search(expected_message, get_refusal_reason(transport, message))


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda reply: reply + b"x", "bytes, not 16"),
        (lambda reply: b"{", "unusable"),
        (lambda reply: reply.replace(b'"protocol": 3', b'"protocol": 0'), "protocol version 0"),
    ],
)
def test_malformed_reply_raises_value_error_with_site_name(corrupt, expected_message, tmp_path):
    transport = InProcessTransport()
    send = transport.send_message
    transport.send_message = lambda *call: {
        node: corrupt(reply) if node == 1 and len(transport.log) > 1 else reply
        for node, reply in send(*call).items()
    }
    with pytest.raises(ValueError, match=f"site 'site 1'.*{expected_message}"):
        fit_on_sites(make_federated_classifier(), transport, tmp_path)


def test_site_exception_details_appear_only_in_site_log(tmp_path, caplog):
    transport = InProcessTransport()
    table, y = transport.tables[1]
    transport.tables[1] = table.assign(a=["confidential", *table.a[1:]]), y
    with pytest.raises(ValueError, match=r"site 1.*column 'a'.*its own log"):
        fit_on_sites(make_federated_classifier(), transport, tmp_path)
    assert "confidential" in caplog.text
    assert not any(
        b"confidential" in reply for _, replies in transport.log for reply in replies.values()
    )


@pytest.mark.parametrize(
    ("settings", "options", "expected_message"),
    [
        ({}, {"n_sites": 2}, "min_sites=3"),
        ({}, {"is_masked": False}, "allow_unmasked"),
        ({"cohort_size": 2}, {}, "cohort_size"),
        (PRIVATE | {"noise_seed": 0}, {}, "noise_seed"),
    ],
)
def test_unsafe_deployment_raises_value_error(settings, options, expected_message, tmp_path):
    transport = InProcessTransport(n_sites=options.get("n_sites", 3))
    with pytest.raises(ValueError, match=expected_message):
        fit_on_sites(make_federated_classifier(**settings), transport, tmp_path, **options)


def test_flower_rejects_a_relative_directory():
    with pytest.raises(ValueError, match="absolute"):
        flower.fit(make_federated_classifier(), None, n_sites=3, folder="relative")


def test_output_directory_is_required_for_sites_and_rejected_in_simulation(tmp_path):
    with pytest.raises(ValueError, match="need an output_directory"):
        fit_on_sites(make_federated_classifier(), InProcessTransport(), None)
    with pytest.raises(ValueError, match="a simulation has none"):
        make_federated_classifier().fit_federated(SimulatedAggregator(X, LABELS), tmp_path)


def test_query_size_does_not_grow_with_the_number_of_trees(tmp_path):
    transport = InProcessTransport()
    fit_on_sites(make_federated_classifier(n_estimators=20, max_depth=2), transport, tmp_path)
    sizes = [len(message) for message, _ in transport.log if b'"iteration"' in message]
    assert sum(sizes[-15:]) < 1.05 * sum(sizes[-45:-30])


SITE_SCRIPT = """
import pickle, sys
from sgbt.federated import Site

replies = [
    [Site(name="site 1", load=lambda: data, state=state).handle_message(item) for item in messages]
    for data, state, messages in pickle.load(sys.stdin.buffer)
]
pickle.dump((replies, "sklearn" in sys.modules), sys.stdout.buffer)
"""


def test_site_created_for_each_message_responds_alike_without_importing_sklearn(tmp_path):
    runs, expected = [], []
    for make_estimator, y in [
        (make_federated_classifier, LABELS),
        (make_federated_regressor, TARGET),
    ]:
        transport, model = InProcessTransport(y), make_estimator(n_estimators=3, max_depth=2)
        fit_on_sites(model.set_params(early_stopping=True), transport, tmp_path / str(len(runs)))
        # The subprocess continues after the "hello" call, with the key that it generated.
        state = {"key": transport.sites[1].state["key"], "signature": b""}
        state |= {"sequence_number": 0, "transcript": b""}
        runs.append((transport.tables[1], state, [message for message, _ in transport.log[1:]]))
        expected.append([replies[1] for _, replies in transport.log[1:]])
    process = subprocess.run(
        [sys.executable, "-c", SITE_SCRIPT],
        input=pickle.dumps(runs),
        stdout=subprocess.PIPE,
        check=True,
    )
    assert pickle.loads(process.stdout) == (expected, False)


def test_site_rejects_bins_out_of_range(tmp_path):
    transport = InProcessTransport()
    fit_on_sites(make_federated_classifier(n_estimators=1), transport, tmp_path)
    message = next(message for message, _ in transport.log if b'"missing_bin"' in message)
    message = renumber_call(message).replace(b'"missing_bin": ', b'"missing_bin": 99')
    assert "bins numbered" in get_refusal_reason(transport, message)


def test_site_rejects_a_query_that_skips_trees(tmp_path):
    transport = InProcessTransport()
    fit_on_sites(make_federated_classifier(n_estimators=2), transport, tmp_path)
    message = renumber_call(get_last_query(transport))
    message = message.replace(b'"n_stored_trees": 1', b'"n_stored_trees": 5')
    assert "follows 5 trees, but" in get_refusal_reason(transport, message)


def test_locked_output_directory_raises_runtime_error(tmp_path):
    with CheckpointStore(tmp_path), pytest.raises(RuntimeError, match="Another training"):
        fit_on_sites(make_federated_classifier(), InProcessTransport(), tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_client_privacy_hides_the_number_of_rows(tmp_path):
    transport = InProcessTransport()
    for name, (table, y) in transport.tables.items():
        transport.tables[name] = {"X": table, "y": y, "client_ids": np.arange(len(y)) % 7}
    fit_on_sites(
        make_federated_classifier(**PRIVATE | {"privacy_unit": "client"}), transport, tmp_path
    )
    assert sum(next(transport.iterate_queries())[2]).tolist() == [0, 21]


@pytest.mark.parametrize("extra", [{}, {"client_ids": None}])
def test_client_privacy_without_client_ids_raises_before_any_release(extra, tmp_path):
    transport = InProcessTransport()
    for name, (table, y) in transport.tables.items():
        transport.tables[name] = {"X": table, "y": y} | extra
    with pytest.raises(ValueError, match=r"Return client_ids.*privacy_unit='row'"):
        fit_on_sites(
            make_federated_classifier(**PRIVATE | {"privacy_unit": "client"}), transport, tmp_path
        )
    assert [call.kind for call, _, _ in transport.iterate_queries()] == ["count"]
    assert CheckpointStore(tmp_path).read_ledger() is None


@pytest.mark.parametrize("is_masked", [True, False])
def test_sites_share_a_tag_key_that_no_message_contains(is_masked, tmp_path, monkeypatch):
    tag_keys, clients = [], responder.ClientWorker
    monkeypatch.setattr(
        responder,
        "ClientWorker",
        lambda dataset, key=b"": tag_keys.append(key) or clients(dataset, key),
    )
    transport = InProcessTransport(allow_unmasked=True)
    model = make_federated_classifier(n_estimators=1)
    fit_on_sites(model, transport, tmp_path, is_masked=is_masked)
    [tag_key] = set(tag_keys) - {b""}
    assert len(tag_key) == 32
    assert model.model_.columns[3].levels == ("Kyiv", "Lima", "Oslo")
    visible = [message for message, _ in transport.log]
    for _, _, vectors in transport.iterate_queries():
        visible += [vector.tobytes() for vector in [*vectors, sum(vectors)]]
    assert not any(tag_key in content or tag_key.hex().encode() in content for content in visible)


# Calls 3, 4 and 5 request the key shares, the tags and the names.
@pytest.mark.parametrize("call_index", [3, 4, 5])
@pytest.mark.parametrize("event", ["restart", "resume"])
def test_tag_key_is_stable_across_restart_and_resume(event, call_index, tmp_path):
    model = make_federated_classifier(n_estimators=1)
    if event == "restart":
        fit_on_sites(model, InProcessTransport(before_call=make_restart_hook(call_index)), tmp_path)
    else:
        transport = InProcessTransport(
            before_call=lambda transport, n_sent: n_sent == call_index and transport.sites.pop(2)
        )
        with pytest.raises(TimeoutError):
            fit_on_sites(model, transport, tmp_path)
        fit_on_sites(model, InProcessTransport(), tmp_path)
    expected = make_federated_classifier(n_estimators=1).fit(X, LABELS, client_ids=SITE_INDICES)
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
    assert model.history_ == expected.history_


def test_sites_with_many_clients_match_simulation(tmp_path):
    transport, client_ids = (
        InProcessTransport(),
        100 * SITE_INDICES + np.digitize(X.c, np.linspace(-2, 2, 12)),
    )
    for name, (table, y) in transport.tables.items():
        transport.tables[name] = {
            "X": table,
            "y": y,
            "client_ids": client_ids[name == SITE_INDICES],
        }
    model = fit_on_sites(make_federated_classifier(n_estimators=2), transport, tmp_path)
    expected = make_federated_classifier(n_estimators=2).fit(X, LABELS, client_ids=client_ids)
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
    assert model.history_ == expected.history_
