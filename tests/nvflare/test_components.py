"""The job definition and a site's configuration, without starting FLARE."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sgbt import Feature, FederatedGBDTRegressor, SGLBRegressor
from sgbt.nvflare import configure_kit, export_job
from sgbt.nvflare.executor import create_site
from sgbt.nvflare.job import _read_estimator

pytestmark = pytest.mark.deployment

OPTIONS = {"sites": ["a", "b", "c"], "output_directory": "/srv/study"}


def test_job_holds_parameters_as_json_and_no_code(tmp_path):
    features = [
        # FLARE would substitute this string in a component's arguments.
        Feature("ward", categories=["{SITE_NAME}", "{"]),
        Feature("day", (np.datetime64("2020-01-01"), np.datetime64("2021-01-01"))),
    ]
    estimator = FederatedGBDTRegressor(epsilon=1.0, features=features, target_bounds=(0, 9))
    job = export_job(estimator, tmp_path / "study", **OPTIONS)
    assert {path.suffix for path in job.rglob("*") if path.is_file()} == {".json"}
    assert [path.name for path in job.glob("app_a/*/*")] == ["config_fed_client.json"]
    assert json.loads((job / "meta.json").read_text())["deploy_map"].keys() == {
        f"app_{name}" for name in ["server", *OPTIONS["sites"]]
    }
    assert _read_estimator(job / "app_server" / "config").get_params() == estimator.get_params()


def test_job_of_the_manual_requires_its_three_sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(Path(__file__).parents[2] / "examples" / "nvflare" / "export_job.py")
    metadata = json.loads((tmp_path / "jobs" / "study" / "meta.json").read_text())
    assert metadata["mandatory_clients"] == ["north", "east", "west"]


def test_job_holds_the_model_of_a_fitted_estimator(tmp_path):
    X = [[index] for index in range(60)]
    estimator = FederatedGBDTRegressor(n_estimators=2, warm_start=True).fit(X, range(60))
    job = export_job(estimator, tmp_path / "study", **OPTIONS)
    restored = _read_estimator(job / "app_server" / "config")
    assert_array_equal(restored.predict(X), estimator.predict(X))
    assert restored.warm_start


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"estimator": SGLBRegressor()}, "got SGLBRegressor"),
        ({"estimator": FederatedGBDTRegressor(epsilon=-1)}, "epsilon"),
        ({"sites": "north"}, "sites"),
        ({"sites": ["a", "a", "b"]}, "different names"),
        ({"sites": []}, "sites"),
        ({"output_directory": "relative"}, "absolute path"),
        ({"timeout": 0}, "timeout"),
        ({"honest_sites": 4}, "honest_sites"),
    ],
)
def test_invalid_argument_raises_before_the_job_is_written(change, expected_message, tmp_path):
    arguments = {"estimator": FederatedGBDTRegressor()} | OPTIONS | change
    with pytest.raises((TypeError, ValueError), match=expected_message):
        export_job(job_directory=tmp_path / "study", **arguments)
    assert not (tmp_path / "study").exists()


def test_configure_kit_restricts_every_role_and_keeps_other_settings(tmp_path):
    with pytest.raises(ValueError, match=r"startup/fed_client\.json"):
        configure_kit(tmp_path)
    files = {
        "startup/fed_client.json": {},
        "local/resources.json.default": {
            "class_allow_list": ["nvflare.Class", "other.Class"],
            "client": 1,
        },
        "local/authorization.json.default": {
            "permissions": {"project_admin": "any", "lead": {"view": "o:site", "byoc": "any"}}
        },
    }
    for name, document in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(document))
    configure_kit(tmp_path)
    subprocess.run([sys.executable, "-m", "sgbt.nvflare", tmp_path], check=True)
    assert json.loads((tmp_path / "local/resources.json").read_text()) == {
        "class_allow_list": ["other.Class", "sgbt.nvflare.executor.SiteExecutor"],
        "client": 1,
        "allow_log_streaming": False,
    }
    roles = json.loads((tmp_path / "local/authorization.json").read_text())["permissions"]
    denied = {"byoc": "none", "shell_commands": "none"}
    assert roles["lead"] == {"view": "o:site"} | denied
    assert roles["project_admin"].items() >= (denied | {"submit_job": "any"}).items()


SITE_CONFIG = 'table = "rows.csv"\ntarget = "y"\noutput_directory = "results"\n'


def test_site_reads_the_columns_that_its_config_names(tmp_path):
    for name in ("rows.csv", "validation.csv"):
        (tmp_path / name).write_text("id,day,w,y\n007,2020-01-02,2,a\n7,2020-01-03,1,b\n")
    (tmp_path / "sgbt.toml").write_text(
        f'{SITE_CONFIG}client_ids = "id"\nsample_weight = "w"\ndate_columns = ["day"]\n'
        'validation_table = "validation.csv"\n'
    )
    data = create_site("north", tmp_path).load()
    days = pd.to_datetime(["2020-01-02", "2020-01-03"]).tolist()
    for key in ("X", "X_val"):
        assert data.pop(key).to_dict("list") == {"day": days}
    assert {key: list(values) for key, values in data.items()} == {
        "y": ["a", "b"],
        "y_val": ["a", "b"],
        "sample_weight": [2, 1],
        "client_ids": ["007", "7"],
    }


def test_site_paths_are_relative_to_its_config(tmp_path):
    (tmp_path / "sgbt.toml").write_text(f'{SITE_CONFIG}policy = "policy.toml"\n')
    (tmp_path / "policy.toml").write_text("max_epsilon = 2.0\n")
    assert create_site("north", tmp_path).policy.max_epsilon == 2.0
    assert (tmp_path / "results").is_dir()


def test_misspelled_site_setting_raises_value_error(tmp_path):
    (tmp_path / "sgbt.toml").write_text(f'{SITE_CONFIG}polcy = "policy.toml"\n')
    with pytest.raises(ValueError, match="unknown field `polcy`"):
        create_site("north", tmp_path)


def test_site_component_does_not_import_sklearn():
    code = "import sys, sgbt.nvflare; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
