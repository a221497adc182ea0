"""One test for each way in which a private fit could leak."""

import pickle
from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import beta
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from sgbt import (
    ClippingBound,
    Feature,
    FederatedGBDTClassifier,
    FederatedGBDTRegressor,
    ReportFormat,
)
from sgbt.estimators import federated
from sgbt.federated import simulation
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.privacy.ledger import PrivacyAccountant, compute_epsilon
from sgbt.privacy.noise import draw_rounded_gaussian
from tests.federated.aggregators import StatelessAggregator, record_queries
from tests.helpers import (
    make_classification_data,
    make_mixed_frame,
    make_regression_data,
    predict_outputs,
)

FEATURES = [Feature(j, (-4, 4)) for j in range(4)]
MIXED = [
    *(Feature(name, (-3, 3)) for name in "ab"),
    Feature("city", categories=["Oslo", "Lima"]),
    Feature("flag", kind=bool),
]
GREEDY = {"n_estimators": 2, "max_depth": 2, "clipping_bound": 2.0}
METHODS = pytest.mark.parametrize(
    "method",
    [{}, {"epsilon": 1e4, "n_estimators": 2}, GREEDY],
    ids=["effects", "effects and trees", "greedy"],
)


def make_classifier(**parameters):
    return FederatedGBDTClassifier(
        **{"epsilon": 1.0, "features": FEATURES, "classes": [0, 1], "random_state": 0} | parameters
    )


def make_regressor(**parameters):
    return FederatedGBDTRegressor(
        **{"epsilon": 1.0, "features": FEATURES, "target_bounds": (-8, 8), "random_state": 0}
        | parameters
    )


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        (make_classifier(features=None), r"features=\[Feature\("),
        (
            make_classifier(features=[Feature(0)]),
            r"Feature\(0, bounds=\(low, high\)\) or Feature\(0, categories",
        ),
        (make_classifier(classes=None), r"classes=\[0, 1\]"),
        (make_regressor(target_bounds=None), r"target_bounds=\("),
        (make_classifier(epsilon=0), "epsilon=1.0"),
        (make_classifier(epsilon=np.inf), "epsilon=1.0"),
        (make_classifier(delta=0), "delta=1e-6"),
        (make_classifier(delta=1), "delta=1e-6"),
        (make_classifier(early_stopping=True), "public_validation=True"),
    ],
)
def test_invalid_privacy_parameter_raises_value_error_with_example(model, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        model.fit(*make_classification_data(20))


def test_values_are_clipped_and_unknown_categories_are_missing():
    X, y = make_mixed_frame()
    clean = X.assign(a=X.a.clip(-3, 3), city=X.city.replace("Kyiv", None))
    X.loc[X.a.abs() > 3, "a"] *= 1e9
    first, second = (
        make_regressor(features=MIXED, target_bounds=(-2, 2), noise_seed=0).fit(*data)
        for data in [(X, y), (clean, y.clip(-2, 2))]
    )
    assert_array_equal(first.predict(X), second.predict(clean))
    assert b"Kyiv" not in pickle.dumps(first)


@METHODS
@pytest.mark.parametrize("make_estimator", [make_classifier, make_regressor])
def test_estimator_depends_on_rows_only_through_released_totals(
    make_estimator, method, monkeypatch, capsys
):
    """Given the same totals, entirely different rows must give the same bytes and log lines."""
    model = make_estimator(features=MIXED, verbose=2, privacy_unit="row", **method)
    X, y = make_mixed_frame()
    with monkeypatch.context() as patch:
        log = record_queries(patch)
        first = (
            pickle.dumps(clone(model).fit(X, y > 0, client_ids=np.arange(300) // 3)),
            capsys.readouterr(),
        )
    totals = (total for _, _, total in log)
    monkeypatch.setattr(simulation.SimulatedAggregator, "aggregate_query", lambda *_: next(totals))
    other = X.assign(a=np.nan, b=1e30, city="secret", c="more secrets")
    second = (
        pickle.dumps(clone(model).fit(other, y > 99, y > 0, client_ids=np.arange(300) % 100)),
        capsys.readouterr(),
    )
    assert first == second


@METHODS
def test_noise_of_every_entry_matches_privacy_report(method, monkeypatch):
    log, noises = record_queries(monkeypatch), []
    monkeypatch.setattr(
        simulation,
        "draw_rounded_gaussian",
        lambda sigma, source: noises.append(sigma) or draw_rounded_gaussian(sigma, source),
    )
    report = (
        make_classifier(**method)
        .fit(*make_classification_data(), client_ids=np.arange(400) // 4)
        .privacy_report_
    )
    (schema, _, _), *rest = log
    assert schema.requests[0].names_only
    sizes = [request.size for query, _, _ in rest for request in query.requests]
    assert_array_equal(
        np.concatenate(noises),
        np.repeat([release.sigma * FIXED_POINT_SCALE for release in report.releases], sizes),
    )
    assert all(total.dtype == np.int64 for _, _, total in rest)
    mu = np.linalg.norm([release.sensitivity / release.sigma for release in report.releases])
    assert 0.5 * report.epsilon < compute_epsilon(mu, report.delta) <= report.epsilon
    assert report.delta <= 0.01 / 100


def test_random_state_does_not_seed_noise():
    X, y = make_classification_data()
    first, second = (make_classifier().fit(X, y) for _ in range(2))
    assert not np.array_equal(first.predict_proba(X), second.predict_proba(X))
    assert str(first.privacy_report_).startswith(
        "(epsilon=1, delta=1e-06)-differentially private for each client"
    )
    assert str(make_classifier(noise_seed=0).fit(X, y).privacy_report_).startswith("No guarantee")


@pytest.mark.parametrize(
    "extra",
    [{}, {"cohort_size_per_layer": "power", "leaf_nodes_reduction_factor": 3}, {"pipelined": True}],
    ids=str,
)
def test_consumed_budget_of_each_client_is_within_epsilon(extra, monkeypatch):
    log = record_queries(monkeypatch)
    model = make_classifier(**GREEDY | {"n_estimators": 9}, cohort_size=23, **extra).fit(
        *make_classification_data(), client_ids=np.arange(400) // 4
    )
    consumed_budget = np.zeros(100)
    for query, cohort, _ in log[1:]:
        consumed_budget[slice(None) if cohort is None else cohort] += sum(
            (request.clipping_bound / request.noise_stddev) ** 2 for request in query.requests
        )
    assert 0.3 < compute_epsilon(consumed_budget.max() ** 0.5, model.privacy_report_.delta) <= 1


class SensitivityCheckingAggregator(StatelessAggregator):
    """Asserts that the norm of each client's response is within the recorded sensitivity."""

    max_norm_ratio = 0.0

    def aggregate_query(self, query, cohort):
        responses = self.compute_responses(query, cohort)
        if query.compute_noise_stddevs() is None:
            return responses.sum(axis=0)
        parts = query.split_total(responses)
        for request, part in zip(query.requests, parts, strict=True):
            norm_ratio = (
                np.linalg.norm(part / FIXED_POINT_SCALE, axis=1).max() / request.clipping_bound
            )
            assert norm_ratio <= 1, request.purpose
            SensitivityCheckingAggregator.max_norm_ratio = max(
                SensitivityCheckingAggregator.max_norm_ratio, norm_ratio
            )
        return responses.sum(axis=0) + draw_rounded_gaussian(
            query.compute_noise_stddevs(), np.random.default_rng(len(responses)).bytes
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(18))
def test_extreme_rows_and_clients_never_exceed_the_sensitivity(seed, monkeypatch):
    monkeypatch.setattr(federated, "SimulatedAggregator", SensitivityCheckingAggregator)
    monkeypatch.setattr(SensitivityCheckingAggregator, "max_norm_ratio", 0.0)
    rng, unit = np.random.default_rng(seed), ["client", "row"][seed % 2]
    ids = np.repeat(np.arange(4), [1, 2, 3, 400]) if unit == "client" else np.arange(6)
    extremes = [np.nan, np.inf, -np.inf, 1e300, -4, 4, 0, 0]
    X, weight = (
        rng.choice(extremes, (len(ids), 4)),
        rng.choice([0, 1, 1, 1e12, 1e12, -1, np.nan], len(ids)),
    )
    X[ids == ids[-1]], weight[-1] = X[-1], 1e12
    flags = list(product([False, True], repeat=5))[rng.integers(32)]
    method = [
        {"features": FEATURES[:2]},
        {"epsilon": 1e8, "n_estimators": 2, "features": FEATURES[:2]},
        GREEDY
        | {
            "report": ReportFormat(*flags),
            "clipping_bound": ClippingBound(0.01, 0.5),
            "features": [Feature(0, (-4, 4), n_questions=3), Feature(1, (0, 9), int)],
        },
    ][seed // 2 % 3]
    settings = method | {"privacy_unit": unit, "weight_bound": rng.choice([1.0, 50.0])}
    if seed // 6 == 0:
        model, y = (
            make_regressor(**settings, loss=["squared_error", "gaussian"][seed % 2]),
            rng.choice(extremes, len(ids)),
        )
    else:
        model, y = (
            make_classifier(
                **settings,
                classes=range(1 + seed // 6),
                class_weight=["balanced", {0: 1e6}][seed % 2],
            ),
            rng.integers(4, size=len(ids)),
        )
    y[ids == ids[-1]] = 1
    assert np.isfinite(predict_outputs(model.fit(X, y, weight, client_ids=ids), X)).all()
    assert SensitivityCheckingAggregator.max_norm_ratio > 0.5


def test_row_privacy_clips_each_row_of_a_large_client(monkeypatch):
    X, y = make_classification_data()
    models = [
        make_classifier(privacy_unit="row", noise_seed=0, **GREEDY).fit(X, y, client_ids=ids)
        for ids in (np.zeros(400), None)
    ]
    assert_array_equal(*(model.predict_proba(X) for model in models))


def test_weights_are_clipped_and_never_rescaled():
    X, y = make_classification_data()

    def fit_with_weight(weight):
        return (
            make_classifier(noise_seed=0, weight_bound=2)
            .fit(X, y, np.full(400, weight))
            .predict_proba(X)
        )

    with pytest.warns(UserWarning, match="weight_bound"):
        assert_array_equal(fit_with_weight(1e9), fit_with_weight(2))
    assert not np.allclose(fit_with_weight(0.01), fit_with_weight(1), atol=0.1)


def test_invalid_row_contributes_zero_without_error():
    X, y = make_classification_data()
    X, bad_y = X.astype(object), y.astype(object)
    X[0, 0], X[1, 1], bad_y[2:5] = "?", {"a": 1}, ["other", None, 7]
    clean = X.copy()
    clean[0, 0] = clean[1, 1] = np.nan
    with pytest.warns(UserWarning, match="left out|missing"):
        invalid_model = make_classifier(noise_seed=0).fit(X, bad_y)
    zeroed = make_classifier(noise_seed=0).fit(clean, y, ~np.isin(np.arange(400), [2, 3, 4]))
    assert_array_equal(invalid_model.predict_proba(clean), zeroed.predict_proba(clean))


def test_release_is_recorded_before_query_is_sent(monkeypatch):
    log, record_releases, order = record_queries(monkeypatch), PrivacyAccountant.record_releases, []
    monkeypatch.setattr(
        PrivacyAccountant,
        "record_releases",
        lambda *arguments: (order.append(len(log)), record_releases(*arguments)),
    )
    make_classifier().fit(*make_classification_data())
    assert order == list(range(1, len(log)))


def test_validation_rows_must_be_declared_public():
    X, y = make_classification_data()
    with pytest.raises(ValueError, match="public_validation=True"):
        make_classifier().fit(X, y, X_val=X, y_val=y)
    model = make_classifier(public_validation=True).fit(X, y, X_val=X, y_val=y)
    accuracy = [row["validation_accuracy"] for row in model.history_ if "validation_loss" in row][
        -1
    ]
    assert accuracy == pytest.approx(model.score(X, y), abs=0.03)


@METHODS
def test_warm_start_reports_composed_epsilon(method):
    X, y = make_classification_data()
    model = make_classifier(**method, warm_start=True).fit(X, y)
    first = model.privacy_report_
    total = model.set_params(n_estimators=4).fit(X, y).privacy_report_
    assert total.releases[: len(first.releases)] == first.releases != total.releases
    assert total.epsilon == pytest.approx(compute_epsilon(first.mu * 2**0.5, 1e-6))


def test_warm_start_from_non_private_model_requires_public_model():
    X, y = make_classification_data()
    model = (
        make_classifier(epsilon=None, n_estimators=3, warm_start=True)
        .fit(X, y)
        .set_params(epsilon=1.0)
    )
    with pytest.raises(ValueError, match="public_model=True"):
        model.fit(X, y)
    assert model.set_params(public_model=True).fit(X, y).privacy_report_.epsilon == 1


def estimate_epsilon_lower_bound(monkeypatch, noise_factor, n_runs=250):
    """Return a 99% lower bound on epsilon, from distinguishing fits with and without one client."""
    log, generator = (
        record_queries(monkeypatch, includes_calibration=False),
        np.random.default_rng(0),
    )
    monkeypatch.setattr(
        simulation,
        "draw_rounded_gaussian",
        lambda sigma, _: draw_rounded_gaussian(noise_factor * sigma, generator.bytes),
    )
    model = make_classifier(
        features=FEATURES[:1],
        n_estimators=1,
        max_depth=1,
        clipping_bound=0.1,
        max_bins=2,
        base_prediction=0,
    )
    X, y, detections = np.zeros((2, 1)), [0, 0], Counter()
    for is_present in [False, True] * n_runs:
        log.clear()
        model.fit(X, y, [0, is_present])
        gradient = (
            sum(total[: len(total) // 2].sum() for _, _, total in log[2:]) / FIXED_POINT_SCALE
        )
        detections[is_present] += gradient > 0.09
    true_positive_rate, false_positive_rate = (
        beta.ppf(0.005, detections[True], n_runs - detections[True] + 1),
        beta.ppf(0.995, detections[False] + 1, n_runs - detections[False]),
    )
    return np.log((true_positive_rate - 1e-6) / false_positive_rate)


@pytest.mark.slow
def test_audited_epsilon_is_below_reported_epsilon(monkeypatch):
    assert estimate_epsilon_lower_bound(monkeypatch, noise_factor=1) < 1


@pytest.mark.slow
def test_audit_detects_insufficient_noise(monkeypatch):
    assert estimate_epsilon_lower_bound(monkeypatch, noise_factor=0.03) > 1


@pytest.mark.slow
def test_score_converges_to_non_private_score_with_epsilon():
    X, y = make_regression_data(7000, noise=0.5)
    scores = [
        make_regressor(epsilon=epsilon, noise_seed=0)
        .fit(X[:5000], y[:5000])
        .score(X[5000:], y[5000:])
        for epsilon in (0.3, 3, 1e7, None)
    ]
    assert 0.5 < scores[0] < scores[1] < scores[2]
    assert scores[2] > scores[3] - 0.01


@pytest.mark.parametrize("n_classes", [2, 4])
def test_clients_of_ten_rows_learn_at_epsilon_one(n_classes):
    X, y = make_classification_data(20_000, n_classes)
    model = make_classifier(
        classes=range(n_classes),
        noise_seed=0,
        monotonic_cst=[1, 0, 0, 0] if n_classes == 2 else None,
    )
    probabilities = model.fit(X, y, client_ids=np.arange(20_000) // 10).predict_proba(X)
    assert roc_auc_score(pd.get_dummies(y), probabilities) > 0.88
    assert model.n_rounds_ <= 60


def test_one_class_clients_do_not_bias_the_probabilities():
    X, y = make_regression_data(20_000, noise=2.0)
    y = y > np.quantile(y, 0.8)
    model = make_classifier(epsilon=3.0, noise_seed=0).fit(
        X, y, client_ids=np.argsort(np.argsort(y, kind="stable")) // 20
    )
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.2, abs=0.025)


def test_loose_target_bounds_preserve_score():
    X, y = make_regression_data(4000)
    assert make_regressor(target_bounds=(-10, 1000), noise_seed=0).fit(X, y).score(X, y) > 0.7


def test_warm_start_with_other_privacy_unit_raises_value_error():
    X, y = make_classification_data()
    model = make_classifier(warm_start=True).fit(X, y)
    assert "for each client of one row" in str(model.privacy_report_)
    with pytest.raises(ValueError, match="protects single rows"):
        model.fit(X, y, client_ids=np.arange(400) // 4)


def test_overflowing_noise_raises_value_error():
    with pytest.raises(ValueError, match="clipping_bound"):
        make_classifier(clipping_bound=1e15).fit(*make_classification_data())


def test_too_few_clients_warns():
    with pytest.warns(UserWarning, match="privacy_unit='row'"):
        make_classifier().fit(*make_classification_data(), client_ids=np.arange(400) % 3)


def test_leaf_reduction_factor_does_not_reduce_split_cohort():
    model = make_classifier(epsilon=1e4, n_estimators=3, max_depth=2, leaf_nodes_reduction_factor=4)
    sizes = [
        exchange["cohort_size"] for exchange in model.fit(*make_classification_data()).history_
    ]
    assert sizes[-11:-2] == [400, 400, 100] * 3
