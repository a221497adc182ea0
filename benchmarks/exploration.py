"""Active learning by knowledge uncertainty, and novelty detection against CatBoost's GP samples."""

from functools import partial, partialmethod
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from benchmarks import data, peers
from sgbt import SGLBRegressor

INITIAL_ROW_COUNT, QUERY_COUNT, QUERY_BATCH_SIZE = 200, 3, 20
POOL_ROW_COUNT, UNEXPLORED_POOL_FRACTION = 2000, 0.1


def permute_columns(X, rng):
    return pd.DataFrame({name: rng.permutation(X[name].to_numpy()) for name in X})


def make_out_of_range_rows(split, columns):
    """Return the test rows, each with one of the numeric ``columns`` at its maximum plus range."""
    names = [name for name in columns if name not in peers.get_text_columns(split.X)]
    X = split.X_test.astype(dict.fromkeys(names, float))
    for index, name in enumerate(names):
        X.iloc[index :: len(names), X.columns.get_loc(name)] = (
            2 * split.X[name].max() - split.X[name].min()
        )
    return X if names else None


def compute_novelty_auc(score, X, X_novel):
    return roc_auc_score(
        np.repeat([0, 1], [len(X), len(X_novel)]), np.append(score(X), score(X_novel))
    )


def sample_task_rows(n_rows, unexplored_fraction, rng):
    """Return X in [-1, 1]^4 and y, with ``unexplored_fraction`` of the rows at ``X[:, 0] > 0``."""
    X = rng.uniform(-1, 1, (n_rows, 4))
    X[:, 0] = np.abs(X[:, 0]) * np.where(rng.random(n_rows) < unexplored_fraction, 1, -1)
    signal = 2 * np.sin(4 * X[:, 0]) + 2 * X[:, 0] * X[:, 1] + X[:, 2]
    return X, signal + 0.3 * rng.standard_normal(n_rows)


def compute_rmse_after_queries(seed, n_threads, by_knowledge):
    """Return the RMSE on the whole domain after labelling `QUERY_COUNT` batches of the pool."""
    rng = np.random.default_rng(seed)
    X, y = sample_task_rows(INITIAL_ROW_COUNT, 0, rng)
    X_pool, y_pool = sample_task_rows(POOL_ROW_COUNT, UNEXPLORED_POOL_FRACTION, rng)
    X_test, y_test = sample_task_rows(2000, 0.5, rng)
    model = SGLBRegressor(random_state=seed, n_jobs=n_threads)
    for _ in range(QUERY_COUNT):
        if by_knowledge:
            priority = model.fit(X, y).predict_uncertainty(X_pool).knowledge
        else:
            priority = rng.random(len(y_pool))
        queried, remaining = np.split(np.argsort(-priority), [QUERY_BATCH_SIZE])
        X, y = np.concatenate([X, X_pool[queried]]), np.concatenate([y, y_pool[queried]])
        X_pool, y_pool = X_pool[remaining], y_pool[remaining]
    return root_mean_squared_error(y_test, model.fit(X, y).predict(X_test))


def measure_active_learning(seed, n_threads):
    active_rmse = compute_rmse_after_queries(seed, n_threads, by_knowledge=True)
    random_rmse = compute_rmse_after_queries(seed, n_threads, by_knowledge=False)
    return {
        "RMSE, by knowledge": active_rmse,
        "RMSE, at random": random_rmse,
        "fraction of seeds won": float(active_rmse < random_rmse),
    }


def run_active_learning(options, cache):
    methods, n_threads = {"sgbt": measure_active_learning}, max(options.threads)
    scores_by_seed = {
        seed: cache.measure_case(f"jobs/active_learning/{seed}", methods, seed, n_threads)
        for seed in range(options.seed, options.seed + (options.splits or 3 * options.repeats))
    }
    return pd.concat(scores_by_seed, names=["seed", "method"])


def fit_sgbt_detector(split, seed, n_threads):
    return SGLBRegressor(random_state=seed, n_jobs=n_threads).fit(split.X, split.y).novelty_score


def fit_gaussian_process_detector(split, seed, n_threads):
    """Return a function from X to the variance of CatBoost's ten default posterior samples."""
    import catboost

    X, y = peers.encode_one_hot(split.X, split.X), (split.y - split.y.mean()) / split.y.std()
    # sample_gaussian_process has no parameters for its threads or its log files.
    constructor = partialmethod(
        catboost.CatBoostRegressor.__init__, thread_count=n_threads, allow_writing_files=False
    )
    with patch.object(catboost.CatBoostRegressor, "__init__", constructor):
        models = catboost.sample_gaussian_process(X, y, random_seed=seed)

    def compute_variance(X):
        encoded = peers.encode_one_hot(X, split.X)
        return np.var([model.predict(encoded, thread_count=n_threads) for model in models], axis=0)

    return compute_variance


def measure_detector(fit_detector, split, seed, n_threads):
    score = fit_detector(split, seed, n_threads)
    novel_rows = {
        "permuted columns": permute_columns(split.X_test, np.random.default_rng(seed)),
        "out of range": make_out_of_range_rows(split, split.X.columns[split.X.nunique() > 1]),
    }
    return {
        f"AUC, {label}": compute_novelty_auc(score, split.X_test, X_novel)
        for label, X_novel in novel_rows.items()
        if X_novel is not None
    }


def run_novelty(options, cache, max_rows=10_000):
    """Compare the detectors on the regression sets of under ``max_rows`` rows."""
    methods = {
        "sgbt": partial(measure_detector, fit_sgbt_detector),
        "catboost GP": partial(measure_detector, fit_gaussian_process_detector),
    }
    scores_by_dataset = {
        name: cache.measure_splits(
            f"jobs/novelty/{name}",
            methods,
            data.load_seeded_splits(options.data, name, options),
            max(options.threads),
        )
        for name in data.list_regression_datasets(options.data)
        if len(data.read_frame(options.data, name)) < max_rows
    }
    return pd.concat(scores_by_dataset, names=["set"])
