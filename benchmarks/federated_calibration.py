"""Default federated fits on every data set: loss against LightGBM, coverage, and the CRPS."""

import warnings

import numpy as np
import pandas as pd

from benchmarks import data, peers, report
from benchmarks.cache import ScoreCache
from benchmarks.privacy import get_public_metadata
from sgbt.metrics import coverage_score, mean_crps

# The CRPS of this many test rows is precise to about 2%, and its ratio far more so.
MAX_CRPS_ROWS = 2000


def score_model(model, split):
    scores = {"loss": split.compute_loss(split.predict_test(model))}
    if split.task != "regression":
        sets = model.predict_set(split.X_test)
        return scores | {"coverage": coverage_score(split.y_test, sets, labels=model.classes_)}
    distribution = model.predict_distribution(split.X_test[:MAX_CRPS_ROWS])
    return scores | {
        "coverage": coverage_score(split.y_test, model.predict_interval(split.X_test)),
        "crps": mean_crps(split.y_test[:MAX_CRPS_ROWS], distribution),
    }


def measure_federated(split, seed, n_threads):
    model = peers.make_federated_estimator(split, random_state=seed, n_jobs=n_threads)
    return score_model(model.fit(split.X, split.y), split)


def measure_private(split, seed, n_threads):
    model = peers.make_federated_estimator(
        split, **get_public_metadata(split), epsilon=1, noise_seed=seed, n_jobs=n_threads
    )
    with warnings.catch_warnings(action="ignore"):
        return score_model(model.fit(split.X, split.y), split)


def measure_central(split, seed, n_threads):
    if split.task != "regression":
        return {}
    model = peers.make_sglb_estimator(split, random_state=seed, n_jobs=n_threads)
    return score_model(model.fit(split.X, split.y), split)


def measure_lightgbm(split, seed, n_threads):
    predict = peers.fit_lightgbm(split, random_state=seed, n_jobs=n_threads)
    return {"loss": split.compute_loss(predict(split.X_test))}


METHODS = {
    "sgbt federated": measure_federated,
    "sgbt private": measure_private,
    "sgbt SGLB": measure_central,
    "lightgbm": measure_lightgbm,
}


def run_benchmark(options):
    cache, rows = ScoreCache(options), {}
    for name in data.list_datasets(options.data):
        if data.is_selected(name, options):
            splits = data.load_seeded_splits(options.data, name, options)
            scores = cache.measure_splits(
                f"federated/{name}", METHODS, splits, max(options.threads)
            )
            means = scores.groupby("method").mean(numeric_only=True)
            means = means.reindex(index=METHODS, columns=["loss", "coverage", "crps"])
            federated = means.loc["sgbt federated"]
            rows[name] = {
                "loss over LightGBM's": federated["loss"] / means.loc["lightgbm", "loss"],
                "coverage": federated["coverage"],
                "CRPS over SGLB's": federated["crps"] / means.loc["sgbt SGLB", "crps"],
                "coverage at epsilon 1": means.loc["sgbt private", "coverage"],
            }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("data set")
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    report.print_frame(table)
