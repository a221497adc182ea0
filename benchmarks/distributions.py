"""The CRPS of default predictive distributions against the peers', and sgbt's NLL and PIT.

Every CRPS is estimated from the quantiles at the same 99 levels.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import kstest, kstwo

from benchmarks import data, peers, quantile_peers, report
from benchmarks.cache import ScoreCache, is_peer

PEERS = {
    "chimeraboost": quantile_peers.predict_chimeraboost,
    "hessboost flow": quantile_peers.predict_hessboost_flow,
    **{
        f"hessboost {family}": partial(quantile_peers.predict_hessboost_parametric, family=family)
        for family in ("normal", "student_t", "lognormal")
    },
    "catboost normal": partial(quantile_peers.predict_catboost_normal, early_stopping=False),
    "catboost stopped": partial(quantile_peers.predict_catboost_normal, early_stopping=True),
    "catboost quantiles": quantile_peers.predict_catboost_quantiles,
    "ngboost": quantile_peers.predict_ngboost,
}


def compute_crps(quantiles, y):
    """Return the CRPS of ``quantiles`` (n_rows, n_levels): twice the mean pinball loss.

    The levels are the midpoints of ``n_levels`` equal bins of [0, 1].
    """
    levels = (np.arange(quantiles.shape[1]) + 0.5) / quantiles.shape[1]
    error = y[:, None] - quantiles
    return 2 * np.mean(error * (levels - (error < 0)))


def compute_randomized_pit(distribution, y, rng):
    """Return the probability integral transform of ``y``, drawn uniformly within point masses."""
    # A step of one ulp would be lost when the distribution rescales its argument.
    left_limit = distribution.cdf(y - 1e-9 * y.std())
    return left_limit + rng.random(len(y)) * (distribution.cdf(y) - left_limit)


def measure_sgbt(split, seed, n_threads):
    model = peers.make_sglb_estimator(split, random_state=seed, n_jobs=n_threads)
    distribution = model.fit(split.X, split.y).predict_distribution(split.X_test)
    pit = compute_randomized_pit(distribution, split.y_test, np.random.default_rng(seed))
    return {
        "crps": compute_crps(distribution.icdf(quantile_peers.LEVELS[:, None]).T, split.y_test),
        "nll": -distribution.logpdf(split.y_test).mean(),
        "pit ks": kstest(pit, "uniform").statistic,
        "pit ks critical": kstwo.isf(0.05, len(pit)),
    }


def measure_peer(predict_quantiles, split, seed, n_threads):
    return {"crps": compute_crps(predict_quantiles(split, seed, n_threads), split.y_test)}


def measure_dataset(name, options, cache):
    splits = data.load_seeded_splits(options.data, name, options)
    methods = {"sgbt": measure_sgbt}
    methods |= {method: partial(measure_peer, predict) for method, predict in PEERS.items()}
    if splits[0][1].y.min() <= 0:
        del methods["hessboost lognormal"]
    return cache.measure_splits(f"distributions/{name}", methods, splits, max(options.threads))


def print_comparison(scores_by_dataset):
    """Print each method's mean CRPS on the splits that have scores for all measured methods."""
    common_crps = {
        name: scores["crps"].unstack().dropna() for name, scores in scores_by_dataset.items()
    }
    crps = pd.DataFrame({name: frame.mean() for name, frame in common_crps.items()}).T
    split_counts = pd.Series({name: len(frame) for name, frame in common_crps.items()})
    peer_crps = crps[[method for method in PEERS if method in crps]]
    sgbt_crps = crps[[method for method in crps if not is_peer(method)]]
    ratios = sgbt_crps.div(peer_crps.min(axis=1), axis=0).add_suffix(" / best peer")
    columns = [split_counts.rename("splits"), sgbt_crps, peer_crps, ratios]
    report.print_frame(pd.concat(columns, axis=1).rename_axis("set"))
    print(
        "\nAn empty cell was not measured. The lognormal family needs a positive target. From",
        f"{quantile_peers.NGBOOST_LARGE_ROW_COUNT:,} training rows, NGBoost is limited to 300",
        "iterations at a learning rate of 0.1.",
    )
    for label, column in ratios.items():
        if column.count():
            print(
                f"{label} on {column.count()} sets: geometric mean",
                f"{report.compute_geometric_mean(column.dropna()):.3f},",
                f"maximum {column.max():.3f} ({column.idxmax()}).",
            )


def print_absolute_scores(scores_by_dataset, directory):
    scores = pd.concat(scores_by_dataset, names=["set"])
    scores = scores[[not is_peer(method) for method in scores.index.get_level_values("method")]]
    if scores.empty:
        return
    groups = scores.groupby(["set", "method"])
    has_standard_splits = groups["crps"].apply(
        lambda group: (directory / f"{group.name[0]}.splits.npy").exists()
    )
    columns = {
        "splits": groups.size(),
        "standard splits": has_standard_splits,
        "CRPS": groups["crps"].mean(),
        "CRPS standard error": groups["crps"].sem(),
        "NLL": groups["nll"].mean(),
        "NLL standard error": groups["nll"].sem(),
        "PIT KS statistic": groups["pit ks"].mean(),
        "5% critical value": groups["pit ks critical"].mean(),
    }
    report.print_frame(pd.DataFrame(columns))


def run_benchmark(options):
    if options.data is None:
        raise SystemExit("This benchmark needs --data.")
    cache = ScoreCache(options)
    scores_by_dataset = {
        name: scores
        for name in data.list_regression_datasets(options.data)
        if data.is_selected(name, options)
        and not (scores := measure_dataset(name, options, cache)).empty
    }
    if not scores_by_dataset:
        raise SystemExit("No scores match --only and --methods.")
    print_comparison(scores_by_dataset)
    print_absolute_scores(scores_by_dataset, options.data)
