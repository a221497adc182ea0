"""Several targets on water_quality, and the absolute and quantile losses against CatBoost's."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import mean_pinball_loss, root_mean_squared_error
from sklearn.multioutput import MultiOutputRegressor

from benchmarks import data, peers, report
from benchmarks.quantile_peers import EARLY_STOPPING_ROUNDS
from sgbt import SGLBRegressor

QUANTILE_LEVELS = (0.5, 0.9)


def measure_targets(split, seed, n_threads, is_joint):
    model = SGLBRegressor(random_state=seed, n_jobs=n_threads)
    model = model if is_joint else MultiOutputRegressor(model)
    start_time = time.process_time()
    _, seconds = report.time_call(partial(model.fit, split.X, split.y))
    cpu_seconds = time.process_time() - start_time
    prediction = model.predict(split.X_test)
    errors = root_mean_squared_error(split.y_test, prediction, multioutput="raw_values")
    return {
        "RMSE / standard deviation": np.mean(errors / split.y.std(axis=0)),
        "fit seconds": seconds,
        "fit CPU seconds": cpu_seconds,
    }


def run_water_quality(options, cache):
    frame = data.read_frame(options.data / "jobs", "water_quality")
    targets = frame.filter(regex="^target_")
    X, y = frame.drop(columns=targets.columns), targets.to_numpy()
    methods = {
        "sgbt in one fit": partial(measure_targets, is_joint=True),
        "sgbt in a fit per target": partial(measure_targets, is_joint=False),
    }
    splits = data.make_random_splits("water_quality", X, y, options)
    return cache.measure_splits("jobs/water_quality", methods, splits, max(options.threads))


def fit_sgbt_quantile(level, split, seed, n_threads):
    loss = {"loss": "absolute_error"} if level == 0.5 else {"loss": "quantile", "quantile": level}
    return peers.fit_sgbt(split, random_state=seed, n_jobs=n_threads, **loss)


def fit_catboost_quantile(level, split, seed, n_threads, early_stopping=False):
    parameters = {"loss_function": "MAE" if level == 0.5 else f"Quantile:alpha={level}"}
    if early_stopping:
        (X, y), validation = peers.split_validation_rows(peers.fill_missing_text(split.X), split.y)
        split = replace(split, X=X, y=y, validation=validation)
        parameters |= {"iterations": 5000, "early_stopping_rounds": EARLY_STOPPING_ROUNDS}
    return peers.fit_catboost(split, random_seed=seed, thread_count=n_threads, **parameters)


def measure_pinball_loss(fit, level, split, seed, n_threads):
    prediction = fit(level, split, seed, n_threads)(split.X_test)
    return {
        "pinball loss": mean_pinball_loss(split.y_test, prediction, alpha=level),
        "fraction below": np.mean(split.y_test <= prediction),
    }


def run_quantile_losses(options, cache):
    """Run on the regression sets that ``--only`` names or, if it names none, on all."""
    fit_functions = {
        "sgbt": fit_sgbt_quantile,
        "catboost": fit_catboost_quantile,
        "catboost early stopping": partial(fit_catboost_quantile, early_stopping=True),
    }
    names = data.list_regression_datasets(options.data)
    scores = {
        (name, level): cache.measure_splits(
            f"jobs/quantile_losses/{name}/{level}",
            {key: partial(measure_pinball_loss, fit, level) for key, fit in fit_functions.items()},
            data.load_seeded_splits(options.data, name, options),
            max(options.threads),
        )
        for name in [name for name in names if name in options.only] or names
        for level in QUANTILE_LEVELS
    }
    return pd.concat(scores, names=["data set", "level"])
