"""One fit on Parquet files through a local Dask cluster, beside ``xgboost.dask``."""

import resource
import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from sklearn.metrics import root_mean_squared_error

from benchmarks import report
from sgbt import SGLBRegressor

N_COLUMNS, ROWS_PER_FILE, N_TEST_ROWS, N_LOCAL_FILES = 20, 500_000, 200_000, 4
OPTIONS = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.2}


def make_frame(n_rows, seed):
    """Friedman's first function, with two more interactions and noise that depends on a column."""
    rng = np.random.default_rng(seed)
    X = rng.random((N_COLUMNS, n_rows), dtype=np.float32)
    y = 10 * np.sin(np.pi * X[0] * X[1]) + 20 * (X[2] - 0.5) ** 2 + 10 * X[3] + 5 * X[4]
    y += 4 * (X[5] > 0.7) * X[6] + 3 * np.abs(X[7] - X[8]) + (0.5 + X[9]) * rng.normal(size=n_rows)
    return pd.DataFrame({f"x{index}": values for index, values in enumerate(X)} | {"y": y})


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def fit_model(method, frame):
    if method == "xgboost.dask":
        from xgboost.dask import DaskXGBRegressor

        # Otherwise Dask gives X and y different partitions, which XGBoost rejects.
        model, frame = DaskXGBRegressor(**OPTIONS), frame.persist()
    else:
        model = SGLBRegressor(**OPTIONS, random_state=0)
    return model.fit(frame.drop(columns="y"), frame["y"])


def score_model(model, test):
    """Return the RMSE and the coverage of 90% intervals."""
    X, y = test.drop(columns="y"), test["y"]
    if not isinstance(model, SGLBRegressor):
        return root_mean_squared_error(y, model.get_booster().inplace_predict(X)), ""
    low, high = model.predict_interval(X).T
    return root_mean_squared_error(y, model.predict(X)), np.mean((low <= y) & (y <= high))


def fit_on_cluster(method, paths, test):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        frame = dd.read_parquet(paths)
        model, seconds = report.time_call(lambda: fit_model(method, frame))
        # The client's peak is that of this process, and so holds only for the first fit.
        memory = get_peak_megabytes(), max(client.run(get_peak_megabytes).values())
        report.print_row(
            method, len(paths) * ROWS_PER_FILE, seconds, *memory, *score_model(model, test)
        )


def run_benchmark(options):
    report.print_header("method", "rows", "fit, s", "client MB", "worker MB", "RMSE", "coverage")
    test = make_frame(N_TEST_ROWS, [options.seed, 0])
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{i}.parquet") for i in range(options.rows // ROWS_PER_FILE)]
        for index, path in enumerate(paths, start=1):
            make_frame(ROWS_PER_FILE, [options.seed, index]).to_parquet(path)
        for method in options.methods or ["sgbt", "xgboost.dask"]:
            fit_on_cluster(method, paths, test)
        fit_on_cluster("sgbt", paths[:N_LOCAL_FILES], test)
        frame = pd.read_parquet(paths[:N_LOCAL_FILES])
    model, seconds = report.time_call(lambda: fit_model("sgbt", frame))
    report.print_row("sgbt without Dask", len(frame), seconds, "", "", *score_model(model, test))
