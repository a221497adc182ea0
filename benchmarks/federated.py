"""Federated training without privacy: speed against pfl, accuracy against pooled training."""

from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import data, peers, report
from benchmarks.pfl_peer import fit_pfl
from sgbt import Feature, ReportFormat

FEATURES = [Feature(j, (-3, 3), n_questions=10) for j in range(14)]
PFL_PARAMETERS = {
    "n_estimators": 5,
    "max_depth": 3,
    "learning_rate": 0.9,
    "features": FEATURES,
    "clipping_bound": 5.0,
    "min_samples_leaf": 1,  # pfl has no minimum leaf size.
    "early_stopping": False,  # pfl trains on all rows.
    "n_jobs": 1,
}


def compare_with_pfl(options):
    split, client_ids = (
        data.make_synthetic_split(20_000, 14, "binary", options.seed),
        np.arange(20_000) // 10,
    )
    fit_peer = partial(
        fit_pfl,
        split.X.astype(float),
        split.y,
        client_ids,
        [(-3, 3)] * 14,
        is_binary=True,
        n_trees=5,
        depth=3,
        n_questions=10,
        cohort_size=500,
        learning_rate=0.9,
        clip=5.0,
    )
    model, seconds = report.time_call(fit_peer)
    report.print_header("2,000 clients, clipped", "seconds", "speed-up", "test loss")
    report.print_row("pfl", seconds, 1, split.compute_loss(model.predict(split.X_test)))
    for name, report_format in [
        ("sgbt, pfl's report format", ReportFormat()),
        ("sgbt, default format", None),
    ]:
        estimator = peers.make_federated_estimator(
            split,
            **PFL_PARAMETERS,
            cohort_size=500,
            report=report_format,
            random_state=options.seed,
        )
        _, sgbt_seconds = report.benchmark_interleaved(
            {name: partial(estimator.fit, split.X, split.y, client_ids=client_ids)}, options.repeats
        )[name]
        report.print_row(
            name,
            sgbt_seconds,
            round(seconds / sgbt_seconds),
            split.compute_loss(split.predict_test(estimator)),
        )


def measure_million_clients(options):
    split, client_ids = (
        data.make_synthetic_split(10_000_000, 14, "binary", options.seed),
        np.arange(10_000_000) // 10,
    )
    report.print_header("1,000,000 clients of 10 rows, 2 trees", "seconds", "peak GB, X included")
    for name, parameters in [("clipped, 10 questions", PFL_PARAMETERS), ("default", {})]:
        model = peers.make_federated_estimator(
            split, **parameters | {"n_estimators": 2, "n_jobs": max(options.threads)}
        )
        peak_bytes, seconds = report.time_call(
            partial(
                report.measure_peak_bytes,
                partial(model.fit, split.X, split.y, client_ids=client_ids),
            )
        )
        report.print_row(
            name, seconds, (peak_bytes + split.X.nbytes + split.y.nbytes + client_ids.nbytes) / 1e9
        )


def compare_with_central(options):
    report.print_header("100 depthwise trees", "central, s", "federated, s", "ratio")
    common_parameters = {
        "n_estimators": 100,
        "learning_rate": 0.1,
        "max_depth": 6,
        "grow_policy": "depthwise",
        "subsample": 1.0,
        "max_bins": 255,
        "l2_regularization": 1.0,
        "random_strength": 0,
        "early_stopping": False,
        "n_jobs": 1,
    }
    for n_rows, n_features in [(20_000, 14), (200_000, 28)]:
        split = data.make_synthetic_split(n_rows, n_features, "binary", options.seed)
        fits = {
            "central": partial(
                peers.fit_sgbt,
                split,
                **common_parameters,
                langevin=False,
                n_chains=1,
            ),
            "federated": partial(
                # Central training has no minimum leaf size.
                peers.make_federated_estimator(split, **common_parameters, min_samples_leaf=1).fit,
                split.X,
                split.y,
                client_ids=np.arange(n_rows) // 10,
            ),
        }
        central_seconds, federated_seconds = (
            seconds for _, seconds in report.benchmark_interleaved(fits, options.repeats).values()
        )
        report.print_row(
            split.name, central_seconds, federated_seconds, federated_seconds / central_seconds
        )


def fit_and_compute_auc(model, split, rows=slice(None), **metadata):
    model.fit(split.X[rows], split.y[rows], **metadata)
    return roc_auc_score(split.y_test, split.predict_test(model)[:, 1])


def compare_round_counts(options):
    split = data.load_split(options.data, "adult", options.seed)
    report.print_header("adult", "exchanges", "test AUC")
    report.print_row(
        "pooled",
        "",
        fit_and_compute_auc(peers.make_sglb_estimator(split, random_state=options.seed), split),
    )
    for name, parameters in [
        ("default", {}),
        ("pipelined=True, n_estimators=48", {"pipelined": True, "n_estimators": 48}),
    ]:
        model = peers.make_federated_estimator(split, **parameters)
        score = fit_and_compute_auc(model, split)
        report.print_row(name, model.n_rounds_, score)


def compare_hospitals(options):
    """Print the AUC of per-hospital, federated and pooled models on all hospitals' test rows."""
    scores = {}
    for split in (
        data.load_split(options.data, "heart", options.seed + i) for i in range(3 * options.repeats)
    ):
        auc_by_model = {
            f"{name} alone": fit_and_compute_auc(
                peers.make_sglb_estimator(split, random_state=0), split, split.client_ids == name
            )
            for name in np.unique(split.client_ids)
        }
        auc_by_model["federated"] = fit_and_compute_auc(
            peers.make_federated_estimator(split), split, client_ids=split.client_ids
        )
        auc_by_model["pooled"] = fit_and_compute_auc(
            peers.make_sglb_estimator(split, random_state=0), split
        )
        for name, score in auc_by_model.items():
            scores.setdefault(name, []).append(score)
    report.print_header("heart", "test AUC")
    for name, split_scores in scores.items():
        report.print_row(name, np.mean(split_scores))


def run_benchmark(options):
    dataset_names = data.list_datasets(options.data)
    # Each section's name for --only, its function, and whether its inputs are available.
    for name, run_section, is_available in [
        ("beside_pfl", compare_with_pfl, peers.is_installed("pfl")),
        ("beside_central", compare_with_central, True),
        ("million_clients", measure_million_clients, True),
        ("few_exchanges", compare_round_counts, "adult" in dataset_names),
        ("hospitals", compare_hospitals, "heart" in dataset_names),
    ]:
        if is_available and data.is_selected(name, options):
            run_section(options)
