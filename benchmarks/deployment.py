"""Real deployments of three sites on this machine, on the data set adult.

Times start when the coordinator begins to train, and exclude the start-up of the processes. The
cases, for ``--only``, are "flare", "xgboost" and "flower".
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import roc_auc_score

from benchmarks.data import is_selected, load_split
from benchmarks.report import print_header, print_row, time_call
from examples.flower import deployment as flower
from examples.nvflare import deployment as flare
from examples.nvflare.namespace import enter_network_namespace
from examples.nvflare.study import SITES, write_site_tables
from sgbt import FederatedGBDTClassifier, SGLBClassifier, load_model

# Flower's time per exchange does not depend on the number of trees.
FLOWER_TREES = 8
# xgboost-cpu has no federated learning, and FLARE 2.9 cannot deserialize XGBoost 3.3's settings.
IS_XGBOOST_SUPPORTED = (
    xgboost.__version__.startswith("3.1.") and xgboost.build_info()["USE_FEDERATED"]
)
XGBOOST_MAX_TREES = 1000
# The parameters of FLARE's own recipe, with one thread for each site.
XGBOOST_PARAMETERS = {
    "max_depth": 8,
    "eta": 0.1,
    "objective": "binary:logistic",
    "eval_metric": "auc",
    "tree_method": "hist",
    "nthread": 1,
}


def compute_auc(model, split):
    return roc_auc_score(split.y_test, split.predict_test(model)[:, 1])


def time_deployment(deployment, submit, wait, split):
    """Return a table row for the run that ``submit(output_directory)`` starts."""
    output_directory, launch_time = deployment.home / "result", time.time()
    with deployment:
        run_id = submit(output_directory)
        deployment.wait_until(output_directory.exists, "the coordinator")
        start_time = time.time()
        wait(run_id)
    copies = deployment.home.glob("*/model.json")
    seconds = max(path.stat().st_mtime for path in copies) - start_time
    # Each total is stored when it arrives, so the intervals include all computation.
    arrival_times = sorted(path.stat().st_mtime for path in output_directory.glob("totals/*"))
    model = load_model(output_directory / "model.json")
    return (
        compute_auc(model, split),
        model.n_estimators_,
        start_time - launch_time,
        seconds,
        len(arrival_times),
        np.diff(arrival_times).mean(),
    )


def run_flare(home, split, seed):
    deployment = flare.Deployment(home, write_site_tables(split.X.assign(target=split.y), home))
    estimator = FederatedGBDTClassifier(random_state=seed)
    return time_deployment(
        deployment,
        lambda directory: deployment.submit_estimator(estimator, directory),
        deployment.wait_for_job,
        split,
    )


def run_flower(home, split, seed):
    deployment = flower.Deployment(home, write_site_tables(split.X.assign(target=split.y), home))
    parameters = json.dumps({"n_estimators": FLOWER_TREES, "random_state": seed})
    return time_deployment(
        deployment,
        lambda directory: deployment.submit_run(folder=directory, parameters=parameters),
        deployment.wait_for_run,
        split,
    )


def write_xgboost_tables(home, split):
    """Write the sites' tables as FLARE's loader reads them, and return the encoded test rows."""
    encoded = pd.get_dummies(pd.concat([split.X, split.X_test]), dtype=float).to_numpy()
    rows = np.column_stack([split.y, encoded[: len(split.y)]])
    for index, name in enumerate(SITES):
        site_rows = rows[index :: len(SITES)]
        (home / "tables" / name).mkdir(parents=True)
        # A tenth of each site's rows is held out for early stopping.
        parts = np.split(site_rows, [len(site_rows) // 10])
        for part, file_name in zip(parts, ["valid.csv", "train.csv"], strict=True):
            np.savetxt(home / "tables" / name / file_name, part, fmt="%.9g", delimiter=",")
    return xgboost.DMatrix(encoded[len(split.y) :])


def run_xgboost(home, split, seed):
    """Run FLARE's histogram-based XGBoost, whose server sees each site's histograms."""
    # These modules need a build of XGBoost with federated learning.
    from nvflare.app_opt.xgboost.histogram_based_v2.csv_data_loader import CSVDataLoader
    from nvflare.app_opt.xgboost.histogram_based_v2.fed_controller import XGBFedController
    from nvflare.app_opt.xgboost.histogram_based_v2.fed_executor import FedXGBHistogramExecutor
    from nvflare.job_config.api import FedJob

    test_rows = write_xgboost_tables(home, split)
    controller = XGBFedController(
        num_rounds=XGBOOST_MAX_TREES,
        data_split_mode=0,
        secure_training=False,
        xgb_params=XGBOOST_PARAMETERS | {"seed": seed},
        xgb_options={"early_stopping_rounds": 20, "enable_explainability": False},
    )
    job = FedJob("xgboost", min_clients=len(SITES))
    job.to_server(controller)
    job.to_clients(FedXGBHistogramExecutor(data_loader_id="loader"))
    job.to_clients(CSVDataLoader(str(home / "tables")), id="loader")
    job.export_job(str(home / "jobs"))
    deployment = flare.Deployment(home, dict.fromkeys(SITES, ""))
    for path in deployment.kits.glob("*/local/resources.json"):
        resources = json.loads(path.read_text())
        resources["class_allow_list"].append("nvflare.app_opt.xgboost.")
        path.write_text(json.dumps(resources))
    launch_time, log = time.time(), home / f"{SITES[0]}.log"
    with deployment:
        job_id = deployment.submit_job(home / "jobs" / "xgboost")
        deployment.wait_until(lambda: "XGB data_split_mode" in log.read_text(), "XGBoost")
        start_time = time.time()
        deployment.wait_for_job(job_id)
    [path] = (deployment.kits / SITES[0] / job_id).rglob("model.json")
    model = xgboost.Booster(model_file=path)
    n_trees = model.best_iteration + 1
    auc = roc_auc_score(split.y_test, model.predict(test_rows, iteration_range=(0, n_trees)))
    return auc, n_trees, start_time - launch_time, path.stat().st_mtime - start_time, "", ""


def run_benchmark(options):
    if options.data is None:
        raise SystemExit("The deployment benchmark needs --data, with adult.csv or adult.csv.gz.")
    enter_network_namespace()
    split = load_split(options.data, "adult", options.seed)
    rows = {}
    for case, name, run_case in [
        ("flare", "sgbt on FLARE", run_flare),
        ("xgboost", f"XGBoost {xgboost.__version__} on FLARE", run_xgboost),
        ("flower", f"sgbt on Flower, n_estimators={FLOWER_TREES}", run_flower),
    ]:
        if not is_selected(case, options):
            continue
        if case == "xgboost" and not IS_XGBOOST_SUPPORTED:
            print(f"Skipping {name}, which needs: pip install 'xgboost==3.1.*' tensorboard")
            continue
        with tempfile.TemporaryDirectory() as directory:
            rows[name] = run_case(Path(directory), split, options.seed)
    if is_selected("flare", options):
        for estimator_class in (FederatedGBDTClassifier, SGLBClassifier):
            model = estimator_class(random_state=options.seed)
            _, seconds = time_call(lambda model=model: model.fit(split.X, split.y))
            row = compute_auc(model, split), model.n_estimators_, "", seconds, "", ""
            rows[f"{estimator_class.__name__}, pooled"] = row
    print_header(
        "method", "AUC", "trees", "start-up s", "training s", "exchanges", "s per exchange"
    )
    for name, row in rows.items():
        print_row(name, *row)
