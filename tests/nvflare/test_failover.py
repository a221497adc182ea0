"""Kill a site and then the server of a real deployment, on both transports."""

import json
import shutil

import pytest
from numpy.testing import assert_array_equal

from examples.flower import deployment as flower
from examples.nvflare import deployment as flare
from sgbt import Feature, FederatedGBDTClassifier, load_model
from sgbt.federated.client.records import SiteRecords, compute_ledger_total
from sgbt.federated.server.checkpoint import CheckpointStore
from sgbt.privacy.ledger import compute_consumed_budget
from tests.nvflare.checks import assert_equals_simulation, read_pooled_rows, write_tables

pytestmark = pytest.mark.failover

# Seconds for a Flower run to reach its first tree.
PROGRESS_TIMEOUT = 900
FLOWER_SERVER = """
from sgbt import Feature, FederatedGBDTClassifier
from sgbt.flower import server_app
app = server_app(FederatedGBDTClassifier(**{parameters}, features={features}))
"""


class FlareStudy:
    # FLARE is so fast that a short run would end before the second kill.
    n_estimators = 100

    def __init__(self, home, parameters, bounds=None, **site_settings):
        features = bounds and [Feature(*item) for item in bounds.items()]
        self._estimator = FederatedGBDTClassifier(**parameters, features=features)
        self.deployment = flare.Deployment(home, write_tables(home), **site_settings)
        self.wait_for_run = self.deployment.wait_for_job

    def submit_run(self):
        home = self.deployment.home
        return self.deployment.submit_estimator(self._estimator, home / "out", timeout=20)


class FlowerStudy:
    n_estimators = 4

    def __init__(self, home, parameters, bounds=None, **site_settings):
        app = shutil.copytree(flower.APP, home / "app")
        features = bounds and f"[Feature(*item) for item in {bounds}.items()]"
        code = FLOWER_SERVER.format(parameters=parameters, features=features)
        (app / "sgbt_demo" / "server.py").write_text(code)
        self.deployment = flower.Deployment(home, write_tables(home), app, **site_settings)
        self.wait_for_run = self.deployment.wait_for_run

    def submit_run(self):
        return self.deployment.submit_run(folder=self.deployment.home / "out", timeout=40)


def read_totals(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.glob("totals/[0-9]*")}


def run_with_failures(study):
    """Yield after a site was killed, after the server was killed, and after the run has ended."""
    deployment, output_directory = study.deployment, study.deployment.home / "out"
    with deployment:
        run_id = study.submit_run()
        deployment.wait_until((output_directory / "model.json").exists, "a tree", PROGRESS_TIMEOUT)
        deployment.kill_process("east")
        with pytest.raises(RuntimeError, match=r"2 of the 3 sites.*Start \['east'\]"):
            study.wait_for_run(run_id)
        first_totals = read_totals(output_directory)
        yield

        deployment.start_site("east")
        study.submit_run()
        deployment.wait_until(
            lambda: len(read_totals(output_directory)) > len(first_totals), "a new total"
        )
        deployment.kill_process("server")
    assert not (deployment.home / "east" / "model.json").exists(), "The run has already ended."
    second_totals = read_totals(output_directory)
    yield

    with deployment:
        study.wait_for_run(study.submit_run())
    assert first_totals.items() < second_totals.items() <= read_totals(output_directory).items()
    yield


@pytest.mark.parametrize("study_class", [FlareStudy, FlowerStudy])
def test_killed_site_and_server_lose_no_finished_tree(study_class, tmp_path):
    parameters = {"n_estimators": study_class.n_estimators, "max_depth": 2, "random_state": 0}
    parameters |= {"pipelined": True, "early_stopping": False}
    study = study_class(tmp_path, parameters)
    *snapshots, model = [load_model(tmp_path / "out/model.json") for _ in run_with_failures(study)]
    tables = study.deployment.tables
    X, _ = read_pooled_rows(tables)
    stages = list(model.staged_decision_function(X))
    for snapshot in snapshots:
        assert_array_equal(snapshot.decision_function(X), stages[snapshot.n_estimators_ - 1])
    directories = [tmp_path / name for name in ["out", *tables]]
    assert_equals_simulation(directories, tables, FederatedGBDTClassifier(**parameters))


@pytest.mark.parametrize("study_class", [FlareStudy, FlowerStudy])
def test_killed_site_and_server_spend_nothing_off_the_ledger(study_class, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("max_epsilon = 5.0\n")
    parameters = {"epsilon": 5.0, "privacy_unit": "row", "classes": [0, 1]}
    parameters |= {"algorithm": "greedy", "n_estimators": study_class.n_estimators, "max_depth": 1}
    study = study_class(tmp_path, parameters, {"a": (-3, 3), "b": (-3, 3)}, policy=policy)
    releases = ()
    for _ in run_with_failures(study):
        report = CheckpointStore(tmp_path / "out").read_ledger()
        assert report.releases[: len(releases)] == releases
        releases = report.releases
        # Each site charges its own ledger for every response that it sends.
        for name in study.deployment.tables:
            spent = compute_ledger_total(SiteRecords(tmp_path / name).read_ledger())
            assert 0 < spent <= compute_consumed_budget(releases) * (1 + 1e-9)
        assert compute_consumed_budget(releases) <= report.mu**2
    assert load_model(tmp_path / "out/model.json").privacy_report_.releases == releases


def test_flower_run_continues_after_a_site_restarts(tmp_path):
    parameters, tables = (
        {"n_estimators": 3, "max_depth": 2, "random_state": 0},
        write_tables(tmp_path),
    )
    with flower.Deployment(tmp_path, tables) as deployment:
        run_id = deployment.submit_run(folder=tmp_path / "out", parameters=json.dumps(parameters))
        deployment.wait_until((tmp_path / "out/model.json").exists, "a tree", PROGRESS_TIMEOUT)
        deployment.kill_process("east")
        deployment.start_site("east")
        deployment.wait_for_run(run_id)
    estimator = FederatedGBDTClassifier(pipelined=True, **parameters)
    assert_equals_simulation([tmp_path / "out"], tables, estimator)
