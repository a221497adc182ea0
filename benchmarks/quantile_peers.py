"""Peers that predict distributions. Each ``predict_*`` returns test quantiles at `LEVELS`."""

from dataclasses import replace

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.stats import norm

from benchmarks import peers

LEVELS = (np.arange(99) + 0.5) / 99
# ChimeraBoost's default grid. Its minimum leaf size grows to 198 rows if it is fitted on `LEVELS`.
FITTED_LEVELS = np.arange(1, 20) / 20
EARLY_STOPPING_ROUNDS = 50
# The number of draws in hessboost's documentation. Sampling error adds about 0.5% to the CRPS.
N_FLOW_DRAWS = 200
# From this number of training rows, NGBoost takes minutes at its default learning rate.
NGBOOST_LARGE_ROW_COUNT = 2000


def interpolate_quantiles(quantiles):
    """Map quantiles at `FITTED_LEVELS` to `LEVELS`, linearly in the normal score of the level."""
    spline = make_interp_spline(norm.ppf(FITTED_LEVELS), np.sort(quantiles, axis=1), k=1, axis=1)
    return spline(norm.ppf(LEVELS))


def compute_normal_quantiles(mean, variance):
    return mean[:, None] + np.sqrt(variance)[:, None] * norm.ppf(LEVELS)


def predict_chimeraboost(split, seed, n_threads):
    from chimeraboost import ChimeraBoostQuantileRegressor

    model = ChimeraBoostQuantileRegressor(FITTED_LEVELS, random_state=seed, thread_count=n_threads)
    model.fit(split.X, split.y, cat_features=peers.get_text_columns(split.X) or None)
    return interpolate_quantiles(model.predict(split.X_test))


def predict_hessboost_flow(split, seed, n_threads):
    from hessboost.diffusion import DiffusionModel, DiffusionParams

    parameters = DiffusionParams.flow_matching()
    parameters = replace(
        parameters, seed=seed, training={**parameters.training, "nthread": n_threads}
    )
    X, X_test = (peers.convert_text_to_categories(X, split.X) for X in (split.X, split.X_test))
    draws = DiffusionModel.fit(parameters, X, split.y).sample(X_test, N_FLOW_DRAWS, seed=seed)
    return np.quantile(draws[:, :, 0], LEVELS, axis=1, method="hazen").T


def predict_hessboost_parametric(split, seed, n_threads, family):
    import hessboost

    X, X_test = (peers.convert_text_to_categories(X, split.X) for X in (split.X, split.X_test))
    center, scale = (0, 1) if family == "lognormal" else (split.y.mean(), split.y.std())
    train, validation = peers.split_validation_rows(X, (split.y - center) / scale)
    booster = hessboost.train(
        {"objective": f"dist:{family}", "eta": 0.05, "seed": seed, "nthread": n_threads},
        hessboost.DMatrix(*train),
        2000,
        evals=[(hessboost.DMatrix(*validation), "validation")],
        early_stopping_rounds=EARLY_STOPPING_ROUNDS,
        verbose_eval=False,
    )
    distribution = booster.predict_distribution(
        X_test, iteration_range=(0, booster.best_iteration + 1)
    )
    return center + scale * np.column_stack([distribution.quantile(level) for level in LEVELS])


def predict_catboost_normal(split, seed, n_threads, early_stopping):
    predict = peers.fit_catboost_uncertainty(split, early_stopping, seed, n_threads)
    return compute_normal_quantiles(*predict(split.X_test)[:2])


def predict_catboost_quantiles(split, seed, n_threads):
    from catboost import CatBoostRegressor

    center, scale = split.y.mean(), split.y.std()
    train, validation = peers.split_validation_rows(
        peers.fill_missing_text(split.X), (split.y - center) / scale
    )
    model = CatBoostRegressor(
        loss_function=f"MultiQuantile:alpha={','.join(map(str, FITTED_LEVELS))}",
        cat_features=peers.get_text_columns(split.X),
        random_seed=seed,
        thread_count=n_threads,
        verbose=0,
        allow_writing_files=False,
    ).fit(*train, eval_set=validation, early_stopping_rounds=EARLY_STOPPING_ROUNDS)
    quantiles = model.predict(peers.fill_missing_text(split.X_test))
    return center + scale * interpolate_quantiles(quantiles)


def predict_ngboost(split, seed, n_threads):
    from ngboost import NGBRegressor

    is_large = len(split.y) >= NGBOOST_LARGE_ROW_COUNT
    model = NGBRegressor(
        n_estimators=300 if is_large else 2000,
        learning_rate=0.1 if is_large else 0.01,
        early_stopping_rounds=EARLY_STOPPING_ROUNDS,
        random_state=seed,
        verbose=False,
    ).fit(peers.encode_one_hot(split.X, split.X), split.y)
    distribution = model.pred_dist(
        peers.encode_one_hot(split.X_test, split.X), max_iter=model.best_val_loss_itr + 1
    )
    return compute_normal_quantiles(distribution.loc, distribution.scale**2)
