"""Right-censored survival on rotterdam, and over the six sites of tcga_brca.

The scores are scikit-survival's. It declares an older scikit-learn than it needs, so install it
with ``pip install --no-deps scikit-survival``.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks import data, peers
from benchmarks.quantile_peers import EARLY_STOPPING_ROUNDS
from sgbt import FederatedGBDTRegressor, SGLBRegressor

# The Brier score is integrated between these quantiles of the test rows' times.
BRIER_QUANTILES, N_BRIER_TIMES = (0.1, 0.9), 50
MAX_ITERATIONS = 2000
# The distributions of XGBoost's standardized log duration, and the scales that validation compares.
AFT_DISTRIBUTIONS = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}
AFT_SCALES = (0.5, 0.7, 1.0, 1.4)
# The column "size" of rotterdam is ordinal.
TUMOR_SIZES = {"<=20": 0, "20-50": 1, ">50": 2}


def pop_durations(frame):
    """Remove the outcome from ``frame``, and return it as scikit-survival's structured array."""
    from sksurv.util import Surv

    return Surv.from_arrays(frame.pop("event") == 1, frame.pop("time"))


def compute_concordance(y, risks):
    from sksurv.metrics import concordance_index_censored

    return concordance_index_censored(y["event"], y["time"], risks)[0]


def predict_sgbt(split, times, seed, n_threads):
    """Return the test rows' risks, and survival probabilities of shape (n_rows, n_times)."""
    model = SGLBRegressor(loss="aft", random_state=seed, n_jobs=n_threads).fit(split.X, split.y)
    survival = model.predict_distribution(split.X_test).ccdf(times[:, None]).T
    return -model.predict(split.X_test), survival


def predict_xgboost(split, times, seed, n_threads, early_stopping=False):
    import xgboost

    def make_matrix(X, y):
        upper = np.where(y["event"], y["time"], np.inf)
        return xgboost.DMatrix(X, label_lower_bound=y["time"], label_upper_bound=upper)

    def train_booster(distribution, scale):
        parameters = {
            "objective": "survival:aft",
            "aft_loss_distribution": distribution,
            "aft_loss_distribution_scale": scale,
            # Unless the metric is named, XGBoost 3.5 computes it without the two parameters above.
            "eval_metric": "aft-nloglik",
            # XGBoost fits no intercept for this objective.
            "base_score": np.median(split.y["time"]),
            "seed": seed,
            "nthread": n_threads,
        }
        if not early_stopping:
            return xgboost.train(parameters, make_matrix(split.X, split.y), 100)
        train, validation = peers.split_validation_rows(split.X, split.y)
        return xgboost.train(
            parameters | {"eta": 0.05, "max_depth": 3, "subsample": 0.8},
            make_matrix(*train),
            MAX_ITERATIONS,
            evals=[(make_matrix(*validation), "validation")],
            callbacks=[
                xgboost.callback.EarlyStopping(rounds=EARLY_STOPPING_ROUNDS, save_best=True)
            ],
            verbose_eval=False,
        )

    candidates = product(AFT_DISTRIBUTIONS, AFT_SCALES) if early_stopping else [("normal", 1.0)]
    boosters = {candidate: train_booster(*candidate) for candidate in candidates}
    name, scale = min(boosters, key=lambda key: early_stopping and boosters[key].best_score)
    locations = boosters[name, scale].predict(xgboost.DMatrix(split.X_test), output_margin=True)
    return -locations, AFT_DISTRIBUTIONS[name].sf(np.log(times), locations[:, None], scale)


def predict_sksurv(split, times, seed, n_threads, **parameters):
    from sksurv.ensemble import GradientBoostingSurvivalAnalysis

    model = GradientBoostingSurvivalAnalysis(random_state=seed, **parameters).fit(split.X, split.y)
    curves = model.predict_survival_function(split.X_test)
    return model.predict(split.X_test), np.array([curve(times) for curve in curves])


def measure_survival(predict, split, seed, n_threads):
    from sksurv.metrics import integrated_brier_score

    times = np.linspace(*np.quantile(split.y_test["time"], BRIER_QUANTILES), N_BRIER_TIMES)
    risks, survival = predict(split, times, seed, n_threads)
    # The censoring distribution must extend to the last test time.
    all_durations = np.concatenate([split.y, split.y_test])
    return {
        "concordance": compute_concordance(split.y_test, risks),
        "integrated Brier score": integrated_brier_score(
            all_durations, split.y_test, survival, times
        ),
    }


def run_rotterdam(options, cache):
    if not (peers.is_installed("sksurv") and peers.is_installed("xgboost")):
        return pd.DataFrame()
    predictors = {
        "sgbt": predict_sgbt,
        "xgboost": predict_xgboost,
        "xgboost early stopping, tuned": partial(predict_xgboost, early_stopping=True),
        "sksurv": predict_sksurv,
        "sksurv early stopping": partial(
            predict_sksurv, n_estimators=MAX_ITERATIONS, subsample=0.5, n_iter_no_change=20
        ),
    }
    X = data.read_frame(options.data / "jobs", "rotterdam")
    y, X["size"] = pop_durations(X), X["size"].map(TUMOR_SIZES.__getitem__)
    scores = {
        (seed, method): measure_survival(predict, split, seed, max(options.threads))
        for seed, split in data.make_random_splits("rotterdam", X, y, options)
        for method, predict in predictors.items()
    }
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis(["seed", "method"])


def measure_sites(estimator_class, scope, split, seed, n_threads):
    """Score on the test rows of all sites, as FLamby does. Several models' scores are averaged."""
    X, X_test = (frame.drop(columns="client") for frame in (split.X, split.X_test))
    sites = split.X["client"].to_numpy()

    def compute_score(rows, **fit_parameters):
        if not split.y["event"][rows].any():
            # A site without events has nothing to rank by.
            return 0.5
        model = estimator_class(loss="aft", random_state=seed, n_jobs=n_threads)
        model.fit(X[rows], split.y[rows], **fit_parameters)
        return compute_concordance(split.y_test, -model.predict(X_test))

    if scope == "each site":
        return {"concordance": np.mean([compute_score(sites == site) for site in np.unique(sites)])}
    fit_parameters = {"client_ids": sites} if scope == "six sites" else {}
    return {"concordance": compute_score(slice(None), **fit_parameters)}


def run_tcga_brca(options, cache):
    if not peers.is_installed("sksurv"):
        return pd.DataFrame()
    methods = {
        "sgbt federated, six sites": partial(measure_sites, FederatedGBDTRegressor, "six sites"),
        "sgbt federated, pooled": partial(measure_sites, FederatedGBDTRegressor, "pooled"),
        "sgbt federated, each site": partial(measure_sites, FederatedGBDTRegressor, "each site"),
        "sgbt SGLB, pooled": partial(measure_sites, SGLBRegressor, "pooled"),
        "sgbt SGLB, each site": partial(measure_sites, SGLBRegressor, "each site"),
    }
    X = data.read_frame(options.data / "jobs", "tcga_brca")
    y, is_test = pop_durations(X), X.pop("split").to_numpy() == "test"
    flamby = data.Split("tcga_brca", "regression", X[~is_test], y[~is_test], X[is_test], y[is_test])
    splits = {
        "FLamby": [(options.seed, flamby)],
        "random": data.make_random_splits("tcga_brca", X, y, options),
    }
    scores = {
        name: cache.measure_splits(f"jobs/tcga_brca/{name}", methods, pairs, max(options.threads))
        for name, pairs in splits.items()
    }
    return pd.concat(scores, names=["split"])
