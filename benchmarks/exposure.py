"""Claim counts and amounts of motor_claims, with the logarithm of the exposure as an offset."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import mean_tweedie_deviance

from benchmarks import data, peers
from benchmarks.conformal_peers import CONFIDENCE_LEVEL
from benchmarks.quantile_peers import EARLY_STOPPING_ROUNDS
from sgbt import SGLBRegressor

TARGETS = {"poisson": "claim_count", "tweedie": "claim_amount"}
POWERS = {"poisson": 1.0, "tweedie": 1.5}
# Most policies last a whole year, so these are thirds of a year and not of the rows.
EXPOSURE_EDGES = (1 / 3, 2 / 3)
MAX_ITERATIONS = 5000


def load_claims_split(directory, loss, seed):
    X = data.read_frame(directory, "motor_claims").astype({"postcode": "category"})
    y = X[TARGETS[loss]].to_numpy(float)
    return data.split_at_random("motor_claims", X.drop(columns=list(TARGETS.values())), y, seed)


def score_means(split, loss, predict):
    return {
        "deviance": mean_tweedie_deviance(split.y_test, predict(split.X_test), power=POWERS[loss]),
        "predicted / actual training total": predict(split.X).sum() / split.y.sum(),
    }


def score_coverage(distribution, y, exposure):
    """Return the coverage in each third of exposure, and the same without the effect of ties.

    A closed interval covers more than its level at a point mass. The second figure counts only the
    fraction of that mass which lies between the interval's two quantile levels.
    """
    lower, upper = distribution.interval(CONFIDENCE_LEVEL).T
    start, stop = distribution.cdf(np.nextafter(y, -np.inf)), distribution.cdf(y)
    levels = start + np.random.default_rng(0).random(len(y)) * (stop - start)
    is_covered = pd.DataFrame(
        {
            "coverage": (lower <= y) & (y <= upper),
            "randomized coverage": np.abs(levels - 0.5) <= CONFIDENCE_LEVEL / 2,
        }
    )
    coverage = is_covered.groupby(np.digitize(exposure, EXPOSURE_EDGES)).mean().unstack()
    return {f"{name}, third {index + 1}": value for (name, index), value in coverage.items()}


def measure_sgbt(loss, split, seed, n_threads):
    model = SGLBRegressor(
        loss=loss, exposure_feature="exposure", random_state=seed, n_jobs=n_threads
    ).fit(split.X, split.y)
    distribution = model.predict_distribution(split.X_test)
    coverage = score_coverage(distribution, split.y_test, split.X_test["exposure"])
    return score_means(split, loss, model.predict) | coverage


def fit_lightgbm(loss, train, validation, seed, n_threads):
    import lightgbm

    def make_dataset(X, y, offset):
        return lightgbm.Dataset(X, y, init_score=offset)

    parameters = {"objective": loss, "seed": seed, "num_threads": n_threads, "verbose": -1}
    if validation is None:
        return partial(lightgbm.train(parameters, make_dataset(*train)).predict, raw_score=True)
    # Claims have little signal, so the validation rows also choose the size of the trees.
    boosters = [
        lightgbm.train(
            parameters | {"learning_rate": 0.03, "num_leaves": n_leaves},
            make_dataset(*train),
            MAX_ITERATIONS,
            valid_sets=[make_dataset(*validation)],
            callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        for n_leaves in (4, 8, 31)
    ]
    best = min(boosters, key=lambda booster: booster.best_score["valid_0"][loss])
    return partial(best.predict, raw_score=True)


def fit_catboost(loss, train, validation, seed, n_threads):
    import catboost

    def make_pool(X, y=None, offset=None):
        return catboost.Pool(X, y, baseline=offset, cat_features=peers.get_text_columns(X))

    model = catboost.CatBoostRegressor(
        loss_function="Poisson" if loss == "poisson" else f"Tweedie:variance_power={POWERS[loss]}",
        iterations=validation and MAX_ITERATIONS,
        early_stopping_rounds=validation and EARLY_STOPPING_ROUNDS,
        random_seed=seed,
        thread_count=n_threads,
        verbose=0,
        allow_writing_files=False,
    ).fit(make_pool(*train), eval_set=validation and make_pool(*validation))
    return lambda X: model.predict(make_pool(X), prediction_type="RawFormulaVal")


def measure_peer(fit, loss, split, seed, n_threads, early_stopping=False, numeric_postcode=False):
    # Given an offset, the peers fit no intercept. CatBoost's steps also depend on the unit of y.
    rate = split.y.sum() / split.X["exposure"].sum()
    unit = rate if loss == "tweedie" else 1.0

    def select_features(X):
        X = peers.convert_text_to_categories(X.drop(columns="exposure"), split.X)
        return X.astype({"postcode": int}) if numeric_postcode else X

    def compute_offset(X):
        return np.log(X["exposure"].to_numpy() * rate / unit)

    parts = (
        peers.split_validation_rows(split.X, split.y) if early_stopping else [(split.X, split.y)]
    )
    train, *validation = [(select_features(X), y / unit, compute_offset(X)) for X, y in parts]
    predict_raw = fit(loss, train, validation[0] if validation else None, seed, n_threads)
    return score_means(
        split, loss, lambda X: unit * np.exp(predict_raw(select_features(X)) + compute_offset(X))
    )


def run_motor_claims(loss, options, cache):
    lightgbm, catboost = (partial(measure_peer, fit, loss) for fit in (fit_lightgbm, fit_catboost))
    methods = {
        "sgbt": partial(measure_sgbt, loss),
        "lightgbm": lightgbm,
        "lightgbm early stopping": partial(lightgbm, early_stopping=True),
        # LightGBM overfits a column of many categories.
        "lightgbm early stopping, numeric postcode": partial(
            lightgbm, early_stopping=True, numeric_postcode=True
        ),
        "catboost": catboost,
        "catboost early stopping": partial(catboost, early_stopping=True),
    }
    seeds = range(options.seed, options.seed + (options.splits or 1))
    splits = ((seed, load_claims_split(options.data / "jobs", loss, seed)) for seed in seeds)
    return cache.measure_splits(f"jobs/motor_claims/{loss}", methods, splits, max(options.threads))
