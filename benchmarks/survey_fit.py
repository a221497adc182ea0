"""The training cases of `survey`, each with the equivalent parameters of the peers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import GridSearchCV

from benchmarks import data, peers
from benchmarks.pfl_peer import fit_pfl
from sgbt import Feature, FederatedGBDTClassifier

# Each loss under the peers' names. None means that the peer has no such loss.
LOSSES = {
    "absolute_error": ("MAE", "reg:absoluteerror"),
    "huber": ("Huber:delta=1", "reg:pseudohubererror"),
    "quantile": ("Quantile:alpha=0.5", None),
    "poisson": ("Poisson", "count:poisson"),
    "gamma": (None, "reg:gamma"),
    "tweedie": ("Tweedie:variance_power=1.5", "reg:tweedie"),
    "gaussian": ("RMSEWithUncertainty", None),
}


def transform_split(split, name, transform):
    return replace(
        split, name=f"{split.name}, {name}", X=transform(split.X), X_test=transform(split.X_test)
    )


def convert_to_text_columns(X):
    frame = pd.DataFrame(X).add_prefix("x")
    return frame.assign(
        **{
            f"x{j}": (frame[f"x{j}"] * 4).round().astype(int).astype(str).radd("L")
            for j in range(3)
        }
    )


def generate_cases(seed):
    """Yield a split and the parameters of sgbt, CatBoost and hessboost. None skips a peer."""
    make_split = partial(data.make_synthetic_split, seed=seed + 1, n_test=20_000)
    default_parameters = {}, {}, {}
    for shape in [
        (300, 4),
        (3_000, 12),
        (30_000, 20),
        (300_000, 20),
        (5_000_000, 8),
        (5_000, 2_000),
    ]:
        yield make_split(*shape, "regression" if shape[1] % 8 else "binary"), *default_parameters
    for n_classes in (7, 26):
        yield make_split(15_000, 20, "multiclass", n_classes=n_classes), *default_parameters
    base_split = make_split(60_000, 20, "regression")
    yield (
        transform_split(base_split, "pandas", lambda X: pd.DataFrame(X).add_prefix("x")),
        *default_parameters,
    )
    yield transform_split(base_split, "polars", pl.DataFrame), *default_parameters
    yield transform_split(base_split, "categories", convert_to_text_columns), *default_parameters
    yield (
        transform_split(
            base_split, "missing", lambda X: np.where(np.roll(X, 7, axis=0) > 1, np.nan, X)
        ),
        *default_parameters,
    )
    yield (
        transform_split(
            make_split(30_000, 200, "regression"),
            "sparse",
            lambda X: scipy.sparse.csr_matrix(X * (X > 1.3)),
        ),
        *default_parameters,
    )
    yield (
        replace(
            base_split,
            name=f"{base_split.name}, weighted",
            sample_weight=np.random.default_rng(seed).gamma(3, size=60_000),
        ),
        *default_parameters,
    )
    monotonic_cst = [1] + [0] * 19
    yield (
        replace(base_split, name=f"{base_split.name}, monotone"),
        {"monotonic_cst": monotonic_cst},
        {"monotone_constraints": monotonic_cst},
        None,  # hessboost rejects constraints with Langevin noise.
    )
    validation_split = replace(
        base_split,
        name=f"{base_split.name}, early stopping",
        validation=(base_split.X_test, base_split.y_test),
    )
    yield (
        validation_split,
        {"early_stopping": True, "n_iter_no_change": 10},
        {"early_stopping_rounds": 10},
        {},
    )
    positive_split = replace(
        base_split, y=np.exp(base_split.y / 4), y_test=np.exp(base_split.y_test / 4)
    )
    for loss, (catboost, hessboost) in LOSSES.items():
        split = replace(positive_split, name=f"60,000 x 20 {loss}")
        if loss in ("absolute_error", "huber", "quantile"):
            split = replace(base_split, name=split.name, regression_metric=mean_absolute_error)
        yield (
            split,
            {"loss": loss, "quantile": 0.5},
            catboost and {"loss_function": catboost},
            hessboost and {"objective": hessboost},
        )


def make_grid_search_calls(split, n_threads):
    """Return each library's grid search over depth and learning rate, parallel across fits."""
    import catboost

    sgbt_model = peers.make_sglb_estimator(
        split, n_estimators=100, posterior_sampling=True, n_chains=1, early_stopping=False, n_jobs=1
    )
    catboost_model = catboost.CatBoostRegressor(
        iterations=100,
        posterior_sampling=True,
        thread_count=1,
        verbose=0,
        allow_writing_files=False,
    )
    grid = {"max_depth": [4, 6], "learning_rate": [0.05, 0.2]}
    return {
        name: lambda model=model: (
            GridSearchCV(model, grid, cv=3, n_jobs=n_threads).fit(split.X, split.y).predict
        )
        for name, model in [("sgbt", sgbt_model), ("catboost", catboost_model)]
    }


def generate_federated_jobs(seed):
    """Yield fits of pfl's algorithm on 1,500 clients of 12 rows, in cohorts of 400."""
    split, client_ids = (
        data.make_synthetic_split(18_000, 10, "binary", seed),
        np.arange(18_000) // 12,
    )
    common_parameters = {"cohort_size": 400, "learning_rate": 0.5}
    estimator = FederatedGBDTClassifier(
        n_estimators=3,
        max_depth=3,
        features=[Feature(j, (-3, 3), n_questions=8) for j in range(10)],
        classes=[0, 1],
        min_samples_leaf=1,  # pfl has no minimum leaf size.
        early_stopping=False,  # pfl trains on all rows.
        n_jobs=1,
        **common_parameters,
    )
    fit_peer = partial(
        fit_pfl, split.X.astype(float), split.y, client_ids, [(-3, 3)] * 10, **common_parameters
    )
    fit_peer = partial(fit_peer, is_binary=True, n_trees=3, depth=3, n_questions=8)
    for name, clipping_bound, epsilon in [
        ("plain", None, None),
        ("clipped", 5.0, None),
        ("private", 5.0, 2),
    ]:
        model = clone(estimator).set_params(clipping_bound=clipping_bound, epsilon=epsilon)
        calls = {
            "sgbt": partial(model.fit, split.X, split.y, client_ids=client_ids),
            "pfl": partial(fit_peer, clip=clipping_bound, privacy=epsilon and (epsilon, 1e-6)),
        }
        yield f"federated fit, {name}", 1, calls
