"""A real SuperLink and SuperNodes on loopback, and the transport on a mock grid."""

import json
import time
from types import SimpleNamespace

import pytest

from examples.flower.deployment import Deployment
from sgbt import FederatedGBDTClassifier, flower
from sgbt.federated.transports import flower as flower_transport
from tests.nvflare.checks import assert_equals_simulation, read_pooled_rows, write_tables

pytestmark = pytest.mark.deployment

PARAMETERS = {"n_estimators": 2, "max_depth": 2, "random_state": 0}
ESTIMATOR = FederatedGBDTClassifier(pipelined=True, **PARAMETERS)


def test_deployment_with_unrelated_node_matches_simulation_and_failed_run_raises(tmp_path):
    tables = write_tables(tmp_path)
    with Deployment(tmp_path, tables) as deployment:
        deployment.start_node("unrelated", {"project": "other"})
        run_id = deployment.submit_run(folder=tmp_path / "out", parameters=json.dumps(PARAMETERS))
        deployment.wait_for_run(run_id)
        with pytest.raises(RuntimeError, match=r"failed.*absolute path"):
            deployment.wait_for_run(deployment.submit_run(folder="relative"))
    assert_equals_simulation([tmp_path / name for name in ["out", *tables]], tables, ESTIMATOR)


class MockGrid:
    """Runs a ClientApp for each node config in this process. A node with None never replies."""

    def __init__(self, app, node_configs):
        from flwr.app import Context, RecordDict

        self._app, self._replies = app, {}
        self._contexts = {
            node_id: config and Context(1, node_id, config, RecordDict(), {})
            for node_id, config in enumerate(node_configs, start=10)
        }

    def get_node_ids(self):
        return list(self._contexts)

    def push_messages(self, messages):
        for message in messages:
            if context := self._contexts[message.metadata.dst_node_id]:
                self._replies[message.object_id] = self._app(message, context)
        return [message.object_id for message in messages]

    def pull_messages(self, message_ids):
        for message_id in self._replies.keys() & message_ids:
            reply = self._replies.pop(message_id)
            # Like the SuperLink's own error replies, these do not identify the node.
            yield SimpleNamespace(
                metadata=SimpleNamespace(reply_to_message_id=message_id),
                has_error=reply.has_error,
                **{"error": reply.error} if reply.has_error() else {"content": reply.content},
            )


@pytest.fixture
def tables(tmp_path):
    return write_tables(tmp_path)


@pytest.fixture
def create_grid(tables, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setattr(flower_transport, "_POLL_INTERVAL", 0.001)
    monkeypatch.setattr(flower_transport, "_MIN_TIMEOUT", 0.5)
    # Flower sets these in the process of a ServerApp or ClientApp, and a Message needs them.
    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(f"flwr.supercore.task_identity.TaskIdentity._{name}", 1)

    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flower"))

    def load_rows(context):
        config = context.node_config
        return read_pooled_rows({"site": tables[config.get("table", config["site"])]})

    return lambda node_configs: MockGrid(flower.client_app(load_rows), node_configs)


@pytest.mark.parametrize(
    ("other_config", "run_config"),
    [
        (None, {}),
        ({"site": "without a table"}, {}),
        ({"site": "south", "table": "east"}, {"site-names": "north, east, west"}),
    ],
    ids=["silent", "without-data", "site-of-another-study"],
)
def test_unrelated_node_does_not_abort_or_block(
    other_config, run_config, create_grid, tables, tmp_path
):
    grid = create_grid([other_config, *({"site": name} for name in tables)])
    start_time = time.monotonic()
    app = flower.server_app(ESTIMATOR, n_sites=3, folder=tmp_path / "out", timeout=20)
    app(grid, SimpleNamespace(run_config=run_config))
    assert time.monotonic() - start_time < 20
    assert_equals_simulation([tmp_path / "out"], tables, ESTIMATOR)


def test_surplus_site_without_names_raises_value_error(create_grid, tables, tmp_path):
    grid = create_grid([{"site": name, "table": "east"} for name in [*tables, "south"]])
    with pytest.raises(ValueError, match=r"south.*site_names"):
        flower.fit(ESTIMATOR, grid, n_sites=3, folder=tmp_path / "out")


def test_error_reply_is_logged_once_and_named_in_timeout_error(create_grid, tmp_path, caplog):
    grid = create_grid([{"site": "north"}, {"site": "east"}, {"name": "west"}])
    with pytest.raises(TimeoutError, match=r"node 12 replied with the error.*no 'site'"):
        flower.fit(ESTIMATOR, grid, n_sites=3, folder=tmp_path / "out", timeout=0.5)
    assert caplog.text.count("node 12 replied with the error") == 1


def test_site_enforces_the_policy_in_its_node_config(create_grid, tables, tmp_path):
    (path := tmp_path / "policy.toml").write_text("min_sites = 4\n")
    grid = create_grid([{"site": name, "policy": str(path)} for name in tables])
    with pytest.raises(ValueError, match="min_sites=4"):
        flower.fit(ESTIMATOR, grid, n_sites=3, folder=tmp_path / "out")


def test_invalid_policy_is_described_only_in_the_site_log(create_grid, tables, tmp_path, caplog):
    (path := tmp_path / "policy.toml").write_text("confidential = 4\n")
    grid = create_grid([{"site": name, "policy": str(path)} for name in tables])
    with pytest.raises(ValueError, match=r"'east' refused.*policy is invalid") as error:
        flower.fit(ESTIMATOR, grid, n_sites=3, folder=tmp_path / "out")
    assert "confidential" in caplog.text
    assert "confidential" not in str(error.value)
