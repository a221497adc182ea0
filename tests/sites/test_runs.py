"""Whole runs on sites that have output directories: delivery, failures and membership."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sgbt import load_model
from sgbt.federated import SitePolicy
from sgbt.federated.__main__ import run_command
from sgbt.federated.client import worker
from sgbt.federated.protocol import Call, decode_message
from sgbt.privacy.ledger import compute_consumed_budget
from tests.helpers import make_federated_classifier
from tests.sites.deployment import (
    LABELS,
    PRIVATE,
    InProcessTransport,
    SimulatedCrash,
    X,
    fit_on_sites,
)


def make_model(**parameters):
    return make_federated_classifier(**{"n_estimators": 2, "max_depth": 2} | parameters)


def read_spent_budget(directory):
    lines = (directory / "ledger.jsonl").read_text().splitlines()
    return sum(json.loads(line)["mu_squared"] for line in lines)


def compute_answered_budget(transport, node):
    """Return the mu² of the noisy queries to which ``node`` has sent a response."""
    return sum(
        (request.clipping_bound / request.noise_stddev) ** 2
        for call, query, vectors in transport.iterate_queries()
        if len(vectors) > node
        for request in query.requests
        if not request.is_public
    )


@pytest.fixture
def create_policy(tmp_path, monkeypatch, capsys):
    """Create four sites' keys with the command, and return a factory of policies that pin them."""
    keys = {}
    for index in [*range(4), 0]:
        monkeypatch.setattr(sys, "argv", ["", "create-key", str(tmp_path / str(index))])
        run_command()
        key = capsys.readouterr().out.strip()
        assert keys.setdefault(f"site {index}", key) == key
    return lambda **rules: SitePolicy(public_keys=keys, **rules)


@pytest.mark.parametrize("pins_keys", [True, False])
def test_run_may_spend_whole_budget_and_next_is_refused(pins_keys, create_policy, tmp_path):
    policy = (create_policy if pins_keys else SitePolicy)(max_epsilon=5.0)
    transport = InProcessTransport(directory=tmp_path, policy=policy)
    model = fit_on_sites(make_model(**PRIVATE), transport, tmp_path / "first")
    assert {call.honest_sites for call, _, _ in transport.iterate_queries()} == {1 + pins_keys}
    spent = compute_consumed_budget(model.privacy_report_.releases)
    transport = InProcessTransport(directory=tmp_path, policy=policy)
    with pytest.raises(ValueError, match=r"'site 0' refused.*max_epsilon=5"):
        fit_on_sites(make_model(**PRIVATE | {"epsilon": 0.5}), transport, tmp_path / "second")
    for site in "012":
        assert read_spent_budget(tmp_path / site) == pytest.approx(spent)


def test_run_beyond_one_sites_budget_spends_nothing_at_any_site(tmp_path):
    transport = InProcessTransport(directory=tmp_path, policy=SitePolicy(max_epsilon=9.0))
    transport.start_site(2, 2, policy=SitePolicy(max_epsilon=4.0))
    with pytest.raises(ValueError, match=r"'site 2' refused.*would be epsilon=5"):
        fit_on_sites(make_model(**PRIVATE), transport, tmp_path / "run")
    assert not list(tmp_path.glob("*/ledger.json*"))
    model = fit_on_sites(make_model(**PRIVATE | {"epsilon": 4.0}), transport, tmp_path / "run")
    assert model.privacy_report_.epsilon == 4.0


def test_resident_sites_load_and_bin_once_and_get_the_model(tmp_path, monkeypatch):
    states, create_state = [], worker.ClientState
    monkeypatch.setattr(
        worker, "ClientState", lambda *items: states.append(1) or create_state(*items)
    )
    transport = InProcessTransport(directory=tmp_path, policy=SitePolicy(min_cell_size=10))
    tables = [transport.tables[0]]
    transport.start_site(0, 0, load=tables.pop)
    fit_on_sites(make_model(), transport, tmp_path / "run")
    # One for each config: the baseline, the categories, the trees and the calibration.
    assert len(states) == 3 * 4
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.json")}) == 1
    assert len(list(tmp_path.glob("*/model.json"))) == 4


def test_failed_delivery_warns_and_next_run_delivers(tmp_path):
    transport = InProcessTransport(directory=tmp_path)
    send = transport.send_message

    def stop_site_before_delivery(nodes, message, timeout):
        if decode_message(message, Call)[0].kind == "model":
            transport.sites.pop(2, None)
        return send(nodes, message, timeout)

    transport.send_message = stop_site_before_delivery
    with pytest.warns(UserWarning, match=r"\['site 2'\] have not confirmed"):
        model = fit_on_sites(make_model(), transport, tmp_path / "run")
    transport = InProcessTransport(directory=tmp_path)
    fit_on_sites(make_model(), transport, tmp_path / "run")
    assert [call.kind for call, _, _ in transport.iterate_queries()] == ["count"]
    delivered = load_model(tmp_path / "2" / "model.json")
    assert_array_equal(delivered.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("keeps_state", [True, False], ids=["each message", "restart"])
def test_site_notices_changed_rows(keeps_state, tmp_path):
    def change_rows(transport, n_sent):
        if n_sent == 10:
            table, labels = transport.tables[1]
            transport.tables[1] = table, labels[::-1]
            transport.start_site(1, 1, state=transport.sites[1].state if keeps_state else {})

    transport = InProcessTransport(
        before_call=change_rows, directory=None if keeps_state else tmp_path
    )
    with pytest.raises(ValueError, match=r"'site 1' refused. Its rows have changed"):
        fit_on_sites(make_model(), transport, tmp_path / "run")


def test_killed_coordinator_loses_no_finished_tree(tmp_path, monkeypatch):
    def kill_coordinator(transport, n_sent):
        if n_sent == 16:
            # A killed process writes nothing more.
            monkeypatch.setattr("sgbt.federated.coordinator.Coordinator._save_model", lambda *_: 0)
            raise SimulatedCrash

    first = InProcessTransport(before_call=kill_coordinator, directory=tmp_path)
    with pytest.raises(SimulatedCrash):
        fit_on_sites(make_model(n_estimators=4), first, tmp_path / "run")
    monkeypatch.undo()
    second = InProcessTransport(directory=tmp_path)
    model = fit_on_sites(make_model(n_estimators=4), second, tmp_path / "run")
    calls = [call for item in (first, second) for call, _, _ in item.iterate_queries()]
    assert sum(call.kind == "query" for call in calls) == model.n_rounds_
    expected = make_model(n_estimators=4).fit(X, LABELS)
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize("victim", ["site", "coordinator"])
def test_response_lost_in_a_crash_is_on_the_sites_ledger(victim, create_policy, tmp_path):
    transport = InProcessTransport(directory=tmp_path, policy=create_policy(max_epsilon=5.0))
    send, model = transport.send_message, make_model(**PRIVATE)

    def crash_after_response(*call):
        replies = send(*call)
        if len(transport.log) == 6:
            if victim == "coordinator":
                raise SimulatedCrash
            transport.start_site(0, 0)
            del replies[0]
        return replies

    transport.send_message = crash_after_response
    if victim == "coordinator":
        with pytest.raises(SimulatedCrash):
            fit_on_sites(model, transport, tmp_path / "run")
    report = fit_on_sites(model, transport, tmp_path / "run").privacy_report_
    answered = compute_answered_budget(transport, 0)
    assert read_spent_budget(tmp_path / "0") == pytest.approx(answered)
    assert compute_consumed_budget(report.releases) == pytest.approx(answered)
    assert answered <= report.mu**2


def drop_last_site(transport, n_sent):
    if n_sent == 6:
        del transport.sites[3]


@pytest.mark.parametrize("resumes", [False, True])
def test_private_run_goes_on_without_departed_site(resumes, create_policy, tmp_path):
    options = {"n_sites": 4, "directory": tmp_path}
    policy = create_policy(max_epsilon=5.0, min_sites=4 if resumes else 3)
    transport = InProcessTransport(before_call=drop_last_site, policy=policy, **options)
    model = make_model(**PRIVATE)
    if resumes:
        with pytest.raises(TimeoutError, match=r"Start \['site 3'\]"):
            fit_on_sites(model, transport, tmp_path / "run", n_sites=4)
        for index in range(3):
            transport.start_site(index, index, policy=create_policy(max_epsilon=5.0))
        fit_on_sites(model, transport, tmp_path / "run", n_sites=3)
    else:
        with pytest.warns(UserWarning, match=r"\['site 3'\] have been offline"):
            fit_on_sites(model, transport, tmp_path / "run", n_sites=4)
    calls = [call for call, _, _ in transport.iterate_queries()]
    assert {(len(call.participants), call.honest_sites) for call in calls} == {(4, 3), (3, 2)}
    assert 0.99 < compute_answered_budget(transport, 0) / model.privacy_report_.mu**2 <= 1
    assert model.score(X, LABELS) > 0.65


def test_exact_run_neither_resumes_nor_restarts_without_departed_site(tmp_path):
    transport = InProcessTransport(before_call=drop_last_site, n_sites=4, directory=tmp_path)
    with pytest.raises(TimeoutError):
        fit_on_sites(make_model(), transport, tmp_path / "run", n_sites=4)
    with pytest.raises(ValueError, match="holds a training with the sites"):
        fit_on_sites(make_model(), transport, tmp_path / "run")
    with pytest.raises(ValueError, match="allow_roster_change"):
        fit_on_sites(make_model(), InProcessTransport(directory=tmp_path), tmp_path / "new")


@pytest.mark.parametrize(
    ("parameters", "policy"), [(PRIVATE, None), ({}, SitePolicy(allow_roster_change=True))]
)
def test_late_site_joins_warm_start(parameters, policy, tmp_path):
    transport = InProcessTransport(n_sites=4, directory=tmp_path, policy=policy)
    model = make_model(warm_start=True, n_estimators=1, **parameters)
    fit_on_sites(model, transport, tmp_path / "a", site_names=["site 0", "site 1", "site 2"])
    n_trees = model.n_estimators_
    assert not (tmp_path / "3" / "model.json").exists()
    transport.tables[3] = transport.tables[3][0].iloc[:, ::-1], transport.tables[3][1]
    fit_on_sites(model.set_params(n_estimators=2), transport, tmp_path / "b", n_sites=4)
    assert load_model(tmp_path / "3" / "model.json").n_estimators_ > n_trees


class UnrelatedNode:
    def handle_message(self, message):
        return b"unrelated"


def test_unrelated_nodes_do_not_abort_run(tmp_path):
    transport = InProcessTransport()
    transport.sites[7] = UnrelatedNode()
    transport.start_site(8, node=8)  # Its loader fails.
    transport.list_nodes = lambda: [*transport.sites, 9]  # It never replies.
    model = fit_on_sites(make_model(), transport, tmp_path)
    assert_array_equal(model.predict_proba(X), make_model().fit(X, LABELS).predict_proba(X))


def test_surplus_site_raises_value_error_with_remedy(tmp_path):
    with pytest.raises(ValueError, match=r"'site 3'.*site_names"):
        fit_on_sites(make_model(), InProcessTransport(n_sites=4), tmp_path)


def test_loader_error_stays_in_the_sites_log(tmp_path, caplog):
    transport = InProcessTransport()
    transport.start_site(1, 1, load=lambda: np.float64("confidential"))
    with pytest.raises(ValueError, match=r"'site 1' refused.*its own log"):
        fit_on_sites(make_model(), transport, tmp_path)
    assert "Traceback" in caplog.text
    assert "confidential" in caplog.text
    [(_, replies)] = transport.log
    assert b"confidential" not in replies[1]
    assert b".py" not in replies[1]
