"""Private training compared with DP-EBM and pfl.

Splits are 70/30 and delta is 1/n. As in the papers, each set's ranges and categories are taken as
public. Each figure is the mean over ``10 * repeats // 3`` splits.
"""

import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks import data, peers, report
from sgbt import Feature

DATASET_NAMES = ["adult", "bank", "credit_default", "magic", "abalone", "california"]
# S-BDT's results after a parameter search (Peinemann and others, 2024).
PUBLISHED_SCORES = [
    ("adult", 0.03, 5e-8, 0.849),
    ("adult", 0.1, 5e-8, 0.876),
    ("adult", 0.5, 5e-8, 0.893),
    ("abalone", 0.05, 5e-8, 2.920),
    ("abalone", 0.1, 5e-8, 2.754),
    ("abalone", 0.5, 5e-8, 2.582),
]


def compute_score(split, prediction):
    """Return the test RMSE for regression, or else the AUC."""
    return (
        split.compute_loss(prediction)
        if split.task == "regression"
        else roc_auc_score(split.y_test, prediction[:, 1])
    )


def get_public_metadata(split):
    X, y = pd.concat([split.X, split.X_test]), np.append(split.y, split.y_test)
    text_columns = peers.get_text_columns(X)
    features = [
        Feature(name, categories=sorted(X[name].dropna().unique()))
        if name in text_columns
        else Feature(name, (X[name].min(), X[name].max()))
        for name in X
        if X[name].nunique() > 1
    ]
    return {"features": features} | (
        {"target_bounds": (y.min(), y.max())}
        if split.task == "regression"
        else {"classes": np.unique(y)}
    )


def evaluate_sgbt(split, epsilon, delta=None, client_ids=None):
    unit, n_units = (
        ("row", len(split.y)) if client_ids is None else ("client", client_ids.max() + 1)
    )
    model = peers.make_federated_estimator(
        split,
        **get_public_metadata(split),
        epsilon=epsilon,
        delta=delta or 1 / n_units,
        privacy_unit=unit,
    )
    _, seconds = report.time_call(partial(model.fit, split.X, split.y, client_ids=client_ids))
    return compute_score(split, split.predict_test(model)), seconds, model.n_rounds_


def impute_missing(X, X_train):
    return peers.fill_missing_text(X).fillna(X_train.median(numeric_only=True))


def evaluate_dp_ebm(split, epsilon):
    from interpret import privacy

    metadata, is_regression = get_public_metadata(split), split.task == "regression"
    target_parameters = (
        dict(
            zip(
                ["privacy_target_min", "privacy_target_max"], metadata["target_bounds"], strict=True
            )
        )
        if is_regression
        else {}
    )
    estimator_class = (
        privacy.DPExplainableBoostingRegressor
        if is_regression
        else privacy.DPExplainableBoostingClassifier
    )
    model = estimator_class(
        epsilon=epsilon,
        delta=1 / len(split.y),
        feature_types=[
            "nominal" if feature.categories else "continuous" for feature in metadata["features"]
        ],
        privacy_bounds={
            index: feature.bounds
            for index, feature in enumerate(metadata["features"])
            if feature.bounds
        },
        **target_parameters,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _, seconds = report.time_call(partial(model.fit, impute_missing(split.X, split.X), split.y))
    return compute_score(
        split, peers.make_predictor(model, split)(impute_missing(split.X_test, split.X))
    ), seconds


def load_splits(options, name):
    return [
        data.load_split(options.data, name, options.seed + i, 0.3)
        for i in range(10 * options.repeats // 3)
    ]


def compare_row_privacy(options, names):
    has_peer = peers.is_installed("interpret") and options.methods != ["sgbt"]
    report.print_header("AUC, or RMSE", "epsilon", "sgbt", "DP-EBM", "exchanges", "speed-up")
    for name, epsilon in product(names, [0.1, 1, 10, None]):
        splits = load_splits(options, name)[: None if epsilon else options.repeats]
        sgbt_score, seconds, n_rounds = np.mean(
            [evaluate_sgbt(split, epsilon) for split in splits], axis=0
        )
        peer_result = (
            np.mean([evaluate_dp_ebm(split, epsilon) for split in splits], axis=0)
            if has_peer and epsilon in (0.1, 1, 10)
            else None
        )
        report.print_row(
            name,
            epsilon,
            sgbt_score,
            "" if peer_result is None else peer_result[0],
            round(n_rounds),
            "" if peer_result is None else f"{peer_result[1] / seconds:.1f}",
        )


def compare_published_results(options, names):
    report.print_header("AUC, or RMSE", "epsilon", "delta", "sgbt", "S-BDT, as published")
    for name, epsilon, delta, published_score in PUBLISHED_SCORES:
        if name in names:
            scores = [
                evaluate_sgbt(split, epsilon, delta)[0] for split in load_splits(options, name)
            ]
            report.print_row(name, epsilon, delta, np.mean(scores), published_score)


def run_benchmark(options):
    if options.data is None:
        raise SystemExit("This benchmark needs --data.")
    names = [
        name
        for name in DATASET_NAMES
        if name in data.list_datasets(options.data) and data.is_selected(name, options)
    ]
    compare_row_privacy(options, names)
    compare_published_results(options, names)
