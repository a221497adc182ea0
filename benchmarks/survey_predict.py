"""The prediction, explanation, serialization and import cases of `survey`."""

import subprocess
import sys
from collections import deque
from contextlib import nullcontext
from functools import partial

from threadpoolctl import threadpool_limits

from benchmarks import data, peers
from sgbt import load_model

N_TREES = 1000


def fit_models(split):
    import catboost
    import hessboost.sklearn
    import lightgbm
    import xgboost
    from sklearn import ensemble

    task = "Regressor" if split.task == "regression" else "Classifier"
    common_parameters = {"max_depth": 6, "learning_rate": 0.02}
    models = {
        "sgbt": peers.make_sglb_estimator(
            split,
            n_estimators=N_TREES,
            posterior_sampling=True,
            n_chains=1,
            early_stopping=False,
            **common_parameters,
        ),
        "catboost": getattr(catboost, f"CatBoost{task}")(
            iterations=N_TREES,
            posterior_sampling=True,
            verbose=0,
            allow_writing_files=False,
            **common_parameters,
        ),
        "hessboost": getattr(hessboost.sklearn, f"Hessboost{task}")(
            n_estimators=N_TREES, **common_parameters
        ),
        "xgboost": getattr(xgboost, f"XGB{task}")(n_estimators=N_TREES, **common_parameters),
        "lightgbm": getattr(lightgbm, f"LGBM{task}")(
            n_estimators=N_TREES, num_leaves=64, verbose=-1, **common_parameters
        ),
        "sklearn": getattr(ensemble, f"HistGradientBoosting{task}")(
            max_iter=N_TREES, max_leaf_nodes=64, early_stopping=False, **common_parameters
        ),
    }
    return {name: model.fit(split.X, split.y) for name, model in models.items()}


def make_predict_calls(models, method, X, n_threads):
    def predict_with_thread_limit(model):
        with threadpool_limits(n_threads) if len(X) > 100 else nullcontext():
            return getattr(model, method)(X)

    calls = {name: partial(predict_with_thread_limit, model) for name, model in models.items()}
    calls["catboost"] = partial(getattr(models["catboost"], method), X, thread_count=n_threads)
    return calls


def make_import_call(statement):
    return partial(subprocess.run, [sys.executable, "-c", statement], check=True)


def generate_prediction_jobs(seed, thread_counts, directory):
    """Yield a name, a number of threads, and a call for each library."""
    import catboost
    import xgboost

    for task, method in [("binary", "predict_proba"), ("regression", "predict")]:
        split = data.make_synthetic_split(20_000, 20, task, seed + 1, n_test=1_000_000)
        models, X = fit_models(split), split.X_test
        for n_threads in thread_counts:
            for name in ("sgbt", "hessboost", "xgboost", "lightgbm"):
                models[name].set_params(n_jobs=n_threads)
            for n_rows in (1, 100):
                yield (
                    f"{method}, {n_rows} rows",
                    n_threads,
                    make_predict_calls(models, method, X[:n_rows], n_threads),
                )
            # The slower peers would take minutes on a million rows.
            yield (
                f"{method}, 50,000 rows",
                n_threads,
                make_predict_calls(models, method, X[:50_000], n_threads),
            )
            fastest_models = {name: models[name] for name in ("sgbt", "catboost", "hessboost")}
            yield (
                f"{method}, 1,000,000 rows",
                n_threads,
                make_predict_calls(fastest_models, method, X, n_threads),
            )

    sgbt_model, catboost_model, X = (
        models["sgbt"].calibrate(X[:2000], split.y_test[:2000]),
        models["catboost"],
        X[2000:102_000],
    )
    for n_threads in thread_counts:
        sgbt_model.set_params(n_jobs=n_threads)
        predict_virtual_ensembles = partial(
            catboost_model.virtual_ensembles_predict, X, "TotalUncertainty", thread_count=n_threads
        )
        for method in ("predict_uncertainty", "predict_interval", "novelty_score"):
            calls = {
                "sgbt": partial(getattr(sgbt_model, method), X),
                "catboost": predict_virtual_ensembles,
            }
            yield (
                f"{method}, 100,000 rows",
                n_threads,
                calls | {"own predict": partial(sgbt_model.predict, X)},
            )
        for n_rows in (1000, 20_000):
            compute_shap_values = partial(
                catboost_model.get_feature_importance,
                catboost.Pool(X[:n_rows]),
                "ShapValues",
                thread_count=n_threads,
            )
            yield (
                f"contributions, {n_rows:,} rows",
                n_threads,
                {
                    "sgbt": partial(sgbt_model.predict_contributions, X[:n_rows]),
                    "catboost": compute_shap_values,
                },
            )
    staged_calls = {
        name: lambda model=models[name]: deque(model.staged_predict(X[:10_000]), 1)
        for name in ("sgbt", "catboost", "sklearn")
    }
    yield "staged_predict, 10,000 rows", 1, staged_calls
    save_functions = {
        "sgbt": sgbt_model.save_model,
        "catboost": partial(catboost_model.save_model, format="json"),
        "xgboost": models["xgboost"].save_model,
    }
    yield (
        "save as JSON",
        1,
        {
            name: partial(save, str(directory / f"{name}.json"))
            for name, save in save_functions.items()
        },
    )
    load_functions = {
        "sgbt": load_model,
        "catboost": partial(catboost.CatBoostRegressor().load_model, format="json"),
        "xgboost": xgboost.XGBRegressor().load_model,
    }
    yield (
        "load from JSON",
        1,
        {
            name: partial(load, str(directory / f"{name}.json"))
            for name, load in load_functions.items()
        },
    )
    estimators = {
        "sgbt": "SGLBRegressor",
        "catboost": "CatBoostRegressor",
        "lightgbm": "LGBMRegressor",
    }
    yield (
        "import",
        1,
        {
            name: make_import_call(f"from {name} import {class_name}")
            for name, class_name in estimators.items()
        },
    )
