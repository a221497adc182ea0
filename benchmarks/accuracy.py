"""The test loss of default fits, over that of the best of the strongest peers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, StratifiedKFold

from benchmarks import data, peers, report
from benchmarks.cache import ScoreCache, is_peer

N_BAGS = 5
# pytabkit's tuned defaults (Holzmüller, Grinsztajn and Steinwart, 2024).
LIGHTGBM_COMMON = {"n_estimators": 1000, "subsample_freq": 1, "min_child_weight": 1e-7}
LIGHTGBM_REGRESSION = {"learning_rate": 0.05, "subsample": 0.7, "num_leaves": 100}
LIGHTGBM_CLASSIFICATION = {"learning_rate": 0.04, "subsample": 0.75, "num_leaves": 50}


def fit_sgbt(split, seed, n_threads, **parameters):
    return peers.fit_sgbt(split, random_state=seed, n_jobs=n_threads, **parameters)


def fit_chimeraboost(split, seed, n_threads, **parameters):
    from chimeraboost import ChimeraBoostClassifier, ChimeraBoostRegressor

    is_regression = split.task == "regression"
    model = (ChimeraBoostRegressor if is_regression else ChimeraBoostClassifier)(
        random_state=seed, thread_count=n_threads, ensemble_n_jobs=n_threads, **parameters
    )
    text_columns = peers.get_text_columns(split.X)
    model.fit(peers.fill_missing_text(split.X), split.y, cat_features=text_columns or None)
    return peers.make_predictor(model, split, peers.fill_missing_text)


def fit_catboost(split, seed, n_threads):
    X_val, y_val = split.validation
    split = replace(split, validation=(peers.fill_missing_text(X_val), y_val))
    options = {"random_seed": seed, "thread_count": n_threads, "early_stopping_rounds": 100}
    return peers.fit_catboost(split, **options)


def fit_lightgbm(split, seed, n_threads):
    is_regression = split.task == "regression"
    parameters = LIGHTGBM_COMMON | (
        LIGHTGBM_REGRESSION if is_regression else LIGHTGBM_CLASSIFICATION
    )
    parameters |= {"min_child_samples": 3 if is_regression else 40, "early_stopping_rounds": 300}
    return peers.fit_lightgbm(split, random_state=seed, n_jobs=n_threads, **parameters)


def fit_bagged(fit_model, split, seed, n_threads):
    """Return the mean of one model for each fold, which stops early on that fold."""
    splitter = KFold if split.task == "regression" else StratifiedKFold
    predictors = []
    for train, test in splitter(N_BAGS, shuffle=True, random_state=seed).split(split.X, split.y):
        validation = split.X.iloc[test], split.y[test]
        fold = replace(split, X=split.X.iloc[train], y=split.y[train], validation=validation)
        predictors.append(fit_model(fold, seed, n_threads))
    return lambda X: np.mean([predict(X) for predict in predictors], axis=0)


FITS = {
    "sgbt": fit_sgbt,
    "sgbt derived": partial(fit_sgbt, derived_features=True),
    "chimeraboost": fit_chimeraboost,
    "chimeraboost bagged": partial(fit_chimeraboost, n_ensembles=N_BAGS),
    "lightgbm bagged": partial(fit_bagged, fit_lightgbm),
    "catboost bagged": partial(fit_bagged, fit_catboost),
}


def measure_loss(fit_model, split, seed, n_threads):
    return {"loss": split.compute_loss(fit_model(split, seed, n_threads)(split.X_test))}


def print_summary(rows):
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("set")
    ratios = table.select_dtypes("number")
    table.loc["geometric mean"], table.loc["median"] = (
        np.exp(np.log(ratios).mean()),
        ratios.median(),
    )
    report.print_frame(table)


def run_benchmark(options):
    cache, rows = ScoreCache(options), {}
    methods = {name: partial(measure_loss, fit_model) for name, fit_model in FITS.items()}
    for name in data.list_datasets(options.data):
        if data.is_selected(name, options):
            splits = data.load_seeded_splits(options.data, name, options)
            scores = cache.measure_splits(f"accuracy/{name}", methods, splits, max(options.threads))
            losses = scores.groupby("method")["loss"].mean()
            peer_losses = losses[list(map(is_peer, losses.index))]
            rows[name] = {"best peer": peer_losses.idxmin()}
            rows[name] |= (losses.drop(peer_losses.index) / peer_losses.min()).to_dict()
    print_summary(rows)
