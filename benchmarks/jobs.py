"""Coverage on forecasting, drift, a rare class, skewed costs and new groups, at 90% confidence.

Also active learning, novelty detection, exposure, censored durations, several targets and quantile
losses. A job that is named for a data set reads it from the subdirectory ``jobs`` of ``--data``.
"""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks import (
    conformal_peers,
    data,
    durations,
    exploration,
    exposure,
    peers,
    report,
    targets,
)
from benchmarks.cache import ScoreCache
from benchmarks.conformal_peers import CONFIDENCE_LEVEL

TEST_YEARS = (2010, 2012, 2014)
SHIFT_INDEX, STREAM_ROW_COUNT, STREAM_BATCH_SIZE = 1000, 4000, 50
# Only 5% of the loans are bad, so their coverage needs a large test set.
LOANS_TEST_FRACTION = 0.4


def fit_sgbt(split, seed, n_threads, **parameters):
    model = peers.make_sglb_estimator(split, random_state=seed, n_jobs=n_threads, **parameters)
    return model.fit(split.X, split.y)


def predict_sgbt_interval(split, seed, n_threads, **parameters):
    model = fit_sgbt(split, seed, n_threads, **parameters)
    return model.predict_interval(split.X_test, CONFIDENCE_LEVEL)


def predict_sgbt_set(split, seed, n_threads):
    return fit_sgbt(split, seed, n_threads).predict_set(split.X_test, CONFIDENCE_LEVEL)


def score_intervals(intervals, y):
    lower, upper = intervals.T
    distance = np.abs(y - y.clip(lower, upper))
    return {
        "coverage": np.mean((lower <= y) & (y <= upper)),
        "width": np.mean(upper - lower),
        "interval score": np.mean(upper - lower + 2 * distance / (1 - CONFIDENCE_LEVEL)),
    }


def measure_intervals(predict_interval, split, seed, n_threads):
    return score_intervals(predict_interval(split, seed, n_threads), split.y_test)


def measure_sets(predict_set, split, seed, n_threads):
    sets = predict_set(split, seed, n_threads)
    coverages = {
        f"coverage of class {label}": sets[split.y_test == label, label].mean()
        for label in range(sets.shape[1])
    }
    return coverages | {"set size": sets.sum(axis=1).mean()}


def bind_methods(measure, predictors):
    return {method: partial(measure, predict) for method, predict in predictors.items()}


def load_year_split(directory, year):
    """Return the `Split` of house_prices that tests on ``year`` and trains on the years before."""
    X = data.read_frame(directory, "house_prices")
    X = X.assign(date=pd.to_datetime(X["date"])).sort_values("date", kind="stable")
    y = X.pop("target").to_numpy(float)
    is_train, is_test = X["date"].dt.year < year, X["date"].dt.year == year
    return data.Split(
        "house_prices", "regression", X[is_train], y[is_train], X[is_test], y[is_test]
    )


def run_house_prices(options, cache):
    predictors = {
        "sgbt": predict_sgbt_interval,
        "sgbt time_feature=None": partial(predict_sgbt_interval, time_feature=None),
        "mapie CV+": conformal_peers.predict_cross_conformal_interval,
        "mapie EnbPI": conformal_peers.predict_enbpi_interval,
        "mapie latest rows": conformal_peers.predict_split_conformal_interval,
    }
    scores_by_year = {
        year: cache.measure_case(
            f"jobs/house_prices/{year}/{options.seed}",
            bind_methods(measure_intervals, predictors),
            load_year_split(options.data / "jobs", year),
            options.seed,
            max(options.threads),
        )
        for year in TEST_YEARS
    }
    return pd.concat(scores_by_year, names=["year", "method"])


def make_shift_split(seed, n_train=2000):
    """Return a `Split` whose test rows are a stream with an abrupt shift at `SHIFT_INDEX`.

    There the noise changes from mean 0 and standard deviation 1 to mean 2 and deviation 2.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_train + STREAM_ROW_COUNT, 5))
    noise = rng.standard_normal(len(X))
    noise[n_train + SHIFT_INDEX :] = 2 + 2 * noise[n_train + SHIFT_INDEX :]
    y = 2 * X[:, 0] + 2 * np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] + noise
    return data.Split("shift", "regression", X[:n_train], y[:n_train], X[n_train:], y[n_train:])


def measure_stream(split, seed, n_threads, update):
    """Predict each batch of test rows before its targets reach ``update_calibration``."""
    model, batch_intervals = fit_sgbt(split, seed, n_threads), []
    for start in range(0, len(split.y_test), STREAM_BATCH_SIZE):
        batch = slice(start, start + STREAM_BATCH_SIZE)
        batch_intervals.append(model.predict_interval(split.X_test[batch], CONFIDENCE_LEVEL))
        if update:
            model.update_calibration(split.X_test[batch], split.y_test[batch])
    intervals = np.concatenate(batch_intervals)
    windows = {"after the shift": slice(SHIFT_INDEX, None), "last 1,000 rows": slice(-1000, None)}
    return score_intervals(intervals, split.y_test) | {
        f"coverage, {label}": score_intervals(intervals[rows], split.y_test[rows])["coverage"]
        for label, rows in windows.items()
    }


def run_shift(options, cache):
    methods = {
        "sgbt": partial(measure_stream, update=True),
        "sgbt without updates": partial(measure_stream, update=False),
    }
    seeds = range(options.seed, options.seed + (options.splits or options.repeats))
    splits = [(seed, make_shift_split(seed)) for seed in seeds]
    return cache.measure_splits("jobs/shift", methods, splits, max(options.threads))


def run_loans(options, cache):
    predictors = {
        "sgbt": predict_sgbt_set,
        "mapie per class": conformal_peers.predict_class_conditional_set,
    }
    splits = data.load_seeded_splits(
        options.data / "jobs", "loans", options, test_fraction=LOANS_TEST_FRACTION
    )
    methods = bind_methods(measure_sets, predictors)
    return cache.measure_splits("jobs/loans", methods, splits, max(options.threads))


def measure_interval_job(name, splits, options, cache):
    predictors = {
        "sgbt": predict_sgbt_interval,
        "mapie CV+": conformal_peers.predict_cross_conformal_interval,
    }
    methods = bind_methods(measure_intervals, predictors)
    return cache.measure_splits(f"jobs/{name}", methods, splits, max(options.threads))


def run_medical_costs(options, cache):
    splits = data.load_seeded_splits(options.data / "jobs", "medical_costs", options)
    return measure_interval_job("medical_costs", splits, options, cache)


def run_new_patients(options, cache):
    splits = data.load_seeded_splits(
        options.data, "parkinsons", options, by_client=True, client_as_feature=True
    )
    return measure_interval_job("new_patients", splits, options, cache)


JOBS = {
    "house_prices": run_house_prices,
    "shift": run_shift,
    "loans": run_loans,
    "medical_costs": run_medical_costs,
    "new_patients": run_new_patients,
    "active_learning": exploration.run_active_learning,
    "novelty": exploration.run_novelty,
    "motor_claims_poisson": partial(exposure.run_motor_claims, "poisson"),
    "motor_claims_tweedie": partial(exposure.run_motor_claims, "tweedie"),
    "rotterdam": durations.run_rotterdam,
    "tcga_brca": durations.run_tcga_brca,
    "water_quality": targets.run_water_quality,
    "quantile_losses": targets.run_quantile_losses,
}


def run_benchmark(options):
    if options.data is None:
        raise SystemExit("This benchmark needs --data.")
    cache = ScoreCache(options)
    for name, run_job in JOBS.items():
        if data.is_selected(name, options) and not (scores := run_job(options, cache)).empty:
            scores = scores.drop(columns=["version", "cpu seconds"], errors="ignore")
            groups = scores.groupby([level for level in scores.index.names if level != "seed"])
            print(f"\n## {name}")
            report.print_frame(groups.mean().assign(splits=groups.size()))
