"""A provisioned FLARE server and three sites, which all tests in this module share."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

from examples.nvflare.deployment import SERVER, Deployment
from sgbt import FederatedGBDTClassifier
from sgbt.federated.protocol import Call, Reply, decode_message
from sgbt.nvflare import export_job
from tests.nvflare.checks import assert_equals_simulation, write_tables

pytestmark = pytest.mark.deployment

ESTIMATOR = FederatedGBDTClassifier(n_estimators=5, max_depth=3, random_state=0)
CONTROLLER = "sgbt.nvflare.job.CoordinatorController"
RECORDING_CONTROLLER = "tests.nvflare.recording.RecordingController"


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def export_to_all_sites(deployment, name):
    home, sites = deployment.home, list(deployment.tables)
    return export_job(ESTIMATOR, home / "jobs" / name, sites=sites, output_directory=home / name)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    home = tmp_path_factory.mktemp("flare")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        deployment = Deployment(home, write_tables(home))
    resources = deployment.kits / SERVER / "local" / "resources.json"
    replace_text(resources, f'"{CONTROLLER}"', f'"{CONTROLLER}", "{RECORDING_CONTROLLER}"')
    with deployment:
        yield deployment


@pytest.fixture(scope="module")
def output_directory(deployment):
    job = export_to_all_sites(deployment, "recorded")
    config = job / "app_server" / "config" / "config_fed_server.json"
    replace_text(config, CONTROLLER, RECORDING_CONTROLLER)
    deployment.wait_for_job(deployment.submit_job(job))
    return deployment.home / "recorded"


@pytest.fixture
def exchanges(output_directory):
    return pickle.loads((output_directory / "exchanges.pickle").read_bytes())


def test_server_and_every_site_have_the_simulated_model(deployment, output_directory):
    site_directories = [deployment.home / name for name in deployment.tables]
    assert_equals_simulation([output_directory, *site_directories], deployment.tables, ESTIMATOR)


def test_server_receives_only_masked_vectors(deployment, exchanges):
    for site in deployment.tables:
        vectors = []
        for message, replies in exchanges[1:]:
            assert replies[site].keys() <= {"payload", "__headers__"}
            header, payload = decode_message(replies[site]["payload"], Reply)
            if decode_message(message, Call)[0].kind != "hello":
                assert header == Reply(status="ok")
            vectors.append(np.frombuffer(payload, np.int64))
        received = np.concatenate(vectors)
        assert len(np.unique(received)) == len(received) > 10_000
        assert np.abs(received).min() > 2**24
        assert chisquare(np.bincount(received.view(np.uint8))).pvalue > 1e-6


def test_sites_reject_a_request_that_the_server_did_not_sign(exchanges):
    _, replies = exchanges[0]
    assert [reply.get_return_code() for reply in replies.values()] == ["BAD_REQUEST_DATA"] * 3
    assert not any("payload" in reply for reply in replies.values())


def test_kits_use_mutual_tls(deployment):
    for site in deployment.tables:
        config = json.loads((deployment.kits / site / "startup" / "fed_client.json").read_text())
        assert config["client"]["connection_security"] == "mtls"
    config = json.loads((deployment.kits / SERVER / "startup" / "fed_server.json").read_text())
    assert config["servers"][0]["connection_security"] == "mtls"


def read_server_files(deployment):
    """Return the content of the server's log, kit and job store, with archives unpacked."""
    contents = [(deployment.home / "server.log").read_bytes()]
    for directory in (deployment.kits / SERVER, deployment.home / "jobs-storage"):
        for path in filter(Path.is_file, directory.rglob("*")):
            contents.append(path.read_bytes())
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    contents += map(archive.read, archive.namelist())
    return b"".join(contents)


def test_site_traceback_does_not_reach_the_server(deployment, tmp_path):
    table = pd.read_csv(deployment.tables["east"])
    table.to_csv(path := tmp_path / "confidential.csv", index=False)
    deployment.configure_site("east", table=path, target="absent")
    try:
        with pytest.raises(RuntimeError, match=r"'east' refused.*its own log"):
            deployment.wait_for_job(deployment.submit_estimator(ESTIMATOR, tmp_path / "out"))
    finally:
        deployment.configure_site("east")
    # FLARE's default is to stream exactly this file.
    error_logs = (deployment.kits / "east").glob("*/error_log.txt")
    assert any("confidential.csv" in log.read_text() for log in error_logs)
    server_files = read_server_files(deployment)
    assert b"'east' refused" in server_files
    assert b"confidential.csv" not in server_files


def test_site_with_log_streaming_refuses_the_job(deployment, tmp_path):
    resources = deployment.kits / "west" / "local" / "resources.json"
    settings = '"allow_log_streaming": false', '"allow_log_streaming": true'
    replace_text(resources, *settings)
    try:
        with pytest.raises(RuntimeError, match=r"'west' refused.*allow_log_streaming"):
            deployment.wait_for_job(deployment.submit_estimator(ESTIMATOR, tmp_path / "out"))
    finally:
        replace_text(resources, *reversed(settings))


def test_sites_reject_a_job_with_code(deployment):
    job = export_to_all_sites(deployment, "with_code")
    (job / "app_east" / "custom").mkdir()
    (job / "app_east" / "custom" / "module.py").write_text("VALUE = 1\n")
    with pytest.raises(RuntimeError, match="BYOC not permitted"):
        deployment.wait_for_job(deployment.submit_job(job))
