import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from sgbt import ClippingBound, Feature, ReportFormat
from sgbt.federated.server.features import ThresholdRule
from sgbt.io import to_table
from tests import reference
from tests.federated.aggregators import record_queries
from tests.helpers import (
    make_classification_data,
    make_federated_classifier,
    make_federated_regressor,
    make_mixed_frame,
    make_regression_data,
)

PER_NODE_FEATURES = [Feature(j, (-3, 3), n_questions=6) for j in range(4)]


def get_training_history(model, key):
    return [row[key] for row in model.history_ if row["stage"] in ("splits", "leaves")]


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["in order", "out of order"])
def test_per_node_thresholds_match_recursive_reference(is_binary, order):
    X, y = make_classification_data(600) if is_binary else make_regression_data(600)
    make_estimator = make_federated_classifier if is_binary else make_federated_regressor
    model = make_estimator(
        n_estimators=4, features=PER_NODE_FEATURES[::order], base_prediction=0, min_samples_leaf=1
    ).fit(X, y)
    expected = reference.fit_depthwise_boosting(
        X,
        y,
        is_binary=is_binary,
        bounds=[(-3, 3)] * 4,
        n_questions=6,
        n_trees=4,
        depth=3,
        learning_rate=0.3,
    )
    assert_allclose(
        model.decision_function(X) if is_binary else model.predict(X), expected, atol=1e-6
    )


@pytest.mark.parametrize("is_random", [False, True])
def test_integer_thresholds_are_distinct_and_within_node_range(is_random):
    method = "random" if is_random else "equidistant"
    rule = ThresholdRule(Feature(0, kind=int, n_questions=5, question_method=method), 0, 20)
    lower, upper = np.array([-np.inf, 3.0, 6.5, 6.5]), np.array([np.inf, 7.2, 12.5, 7.5])
    thresholds = rule.compute_thresholds(lower, upper, np.random.default_rng(0))
    cuts = [np.floor(row[row < np.inf]).tolist() for row in thresholds]
    assert len(set(cuts[0])) == 5
    assert cuts[1:] == [[4, 5, 6], [7, 8, 9, 10, 11], []]


def test_random_thresholds_exclude_range_margins():
    rule = ThresholdRule(Feature(0, n_questions=250, question_method="random"), 0, 100)
    [thresholds] = rule.compute_thresholds(
        np.array([50.0]), np.array([np.inf]), np.random.default_rng(0)
    )
    assert 51 <= thresholds[0] < 52
    assert 98 < thresholds[-1] <= 99


@pytest.mark.parametrize(
    ("growth", "sizes"),
    [("none", [30, 30, 30]), ("linear", [30, 60, 90]), ("power", [30, 60, 100])],
)
def test_cohorts_grow_by_layer_and_shrink_for_leaves(growth, sizes, monkeypatch):
    log = record_queries(monkeypatch, includes_calibration=False)
    X, y = make_regression_data(1000)
    model = make_federated_regressor(
        n_estimators=2, cohort_size=30, cohort_size_per_layer=growth, leaf_nodes_reduction_factor=4
    )
    model.fit(X, y, client_ids=np.arange(1000) // 10)
    assert get_training_history(model, "cohort_size") == [*sizes, 7] * 2
    assert [100 if cohort is None else len(set(cohort)) for _, cohort, _ in log[-4:]] == [*sizes, 7]


def test_leaf_cohort_sums_are_rescaled_before_regularization():
    X, y = np.tile([[0.0], [1.0]], (200, 1)), np.tile([0.0, 1.0], 200)
    whole, quarter = (
        make_federated_regressor(l2_regularization=100, leaf_nodes_reduction_factor=factor).fit(
            X, y, client_ids=np.arange(400) // 2
        )
        for factor in (1, 4)
    )
    assert_allclose(quarter.predict(X), whole.predict(X))


@pytest.mark.parametrize(("use_offset", "first"), [(False, 2.0), (True, 8.0)])
def test_clipping_bound_decays_by_layer_and_tree(use_offset, first):
    X, y = make_regression_data()
    model = make_federated_regressor(
        n_estimators=2,
        max_depth=1,
        warm_start=True,
        clipping_bound=ClippingBound(8, 0.25, 0.5, use_offset),
    )
    assert get_training_history(model.fit(X, y), "clipping_bound") == [8, 2, 4, 1]
    assert get_training_history(model.set_params(n_estimators=3).fit(X, y), "clipping_bound") == [
        first,
        first / 4,
    ]


def test_constant_target_gives_single_leaf_scaled_by_learning_rate():
    X, _ = make_regression_data(99)
    model = make_federated_regressor(
        n_estimators=1, base_prediction=0, features=PER_NODE_FEATURES
    ).fit(X, np.full(99, 5.0))
    assert len(to_table(model)) == 1
    assert_allclose(model.predict(X), 0.3 * 5 * 99 / 100, rtol=1e-6)


def test_min_split_gain_is_relative_to_parent():
    X, y = np.repeat([[0], [1]], 50, axis=0), np.repeat([99.0, 101.0], 50)
    settings = {"n_estimators": 1, "l2_regularization": 0, "base_prediction": 0}
    sizes = [
        len(to_table(make_federated_regressor(**settings, min_split_gain=gain).fit(X, y)))
        for gain in (99, 101)
    ]
    assert sizes == [3, 1]


def test_first_order_report_gives_newton_leaf_values():
    X, y = make_regression_data()
    model = make_federated_regressor(
        n_estimators=1,
        report=ReportFormat(second_order=False),
        l2_regularization=1,
        alpha=0.5,
        base_prediction=0,
    ).fit(X, y)
    leaf = model.apply(X)[:, 0]
    assert_allclose(
        model.predict(X), 0.3 * (np.bincount(leaf, y) / (np.bincount(leaf) + 1))[leaf], atol=1e-6
    )
    assert len(set(leaf)) > 2


def test_alpha_interpolates_with_parent_round_estimate(monkeypatch):
    log = record_queries(monkeypatch, includes_calibration=False)
    X = np.tile([[0.0], [1.0]], (100, 1))
    y = 5 * X[:, 0] + np.random.default_rng(0).normal(size=200)
    settings = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1, "l2_regularization": 0}
    model = make_federated_regressor(**settings, cohort_size=40, alpha=0.25).fit(X, y)
    split_mean, leaf_mean = (y[cohort[cohort % 2 == 1]].mean() for _, cohort, _ in log[-2:])
    assert model.predict([[1.0]]) == pytest.approx(0.25 * split_mean + 0.75 * leaf_mean)


@pytest.mark.parametrize("missing_target", [0, 1])
def test_missing_value_is_routed_to_exactly_one_child(missing_target):
    X = np.repeat([[-1], [1], [np.nan]], 20, axis=0)
    y = np.repeat([0.0, 1.0, missing_target], 20)
    settings = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1, "l2_regularization": 0}
    model = make_federated_regressor(**settings, features=PER_NODE_FEATURES[:1]).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-6)
    assert to_table(model)[0]["cover"] == 60


@pytest.mark.parametrize("report", [None, ReportFormat(second_order=False)])
def test_node_without_split_candidates_is_leaf(report):
    X, y = make_regression_data()
    features = [Feature(0, kind=bool, n_questions=3)]
    model = make_federated_regressor(
        n_estimators=1, max_depth=5, features=features, report=report
    ).fit(X > 0, y)
    assert [row["threshold"] for row in to_table(model)] == [0.5, None, None]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "cohort_size": 200,
            "features": [Feature(0, (-3, 3), n_questions=4, question_method="random")],
        },
    ],
)
def test_warm_start_equals_uninterrupted_fit(settings):
    X, y = make_classification_data()
    model = make_federated_classifier(**settings, n_estimators=4, warm_start=True).fit(X, y)
    assert_array_equal(
        model.set_params(n_estimators=10).fit(X, y).predict_proba(X),
        make_federated_classifier(**settings).fit(X, y).predict_proba(X),
    )


@pytest.mark.parametrize("pipelined", [False, True])
def test_validation_client_metrics_select_best_iteration(pipelined):
    X, y = make_regression_data(500, noise=1.5)
    ids = np.arange(300) ** 2 // 5000
    model = make_federated_regressor(
        n_estimators=100, n_iter_no_change=5, pipelined=pipelined, early_stopping="auto"
    )
    model.fit(X[:200], 10 * y[:200], X_val=X[200:], y_val=10 * y[200:], client_ids_val=ids)
    scored = [row for row in model.history_ if "validation_mse" in row]
    best = min(scored, key=lambda row: row["validation_mse"])
    assert best["validation_trees"] == model.n_estimators_ < scored[-1]["validation_trees"] < 100

    error = np.abs(model.predict(X[200:]) - 10 * y[200:])
    metrics = model.evaluate(X[200:], 10 * y[200:], ids)
    assert metrics["mse"] == pytest.approx(np.mean(error**2))
    assert metrics["per_client_mae"] == pytest.approx(
        np.mean([error[ids == i].mean() for i in set(ids)])
    )
    assert {name: best[f"validation_{name}"] for name in metrics} == pytest.approx(
        metrics, rel=1e-5
    )


def test_classifier_metrics_use_threshold():
    X, y = make_classification_data()
    model = make_federated_classifier(val_cohort_size=50, early_stopping=False).fit(
        X, y, X_val=X, y_val=y
    )
    metrics, probability = model.evaluate(X, y, threshold=0.9), model.predict_proba(X)[:, 1]
    assert metrics["accuracy"] == np.mean((probability > 0.9) == y)
    assert metrics["log_loss"] == pytest.approx(log_loss(y, probability))
    accuracy = [row["validation_accuracy"] for row in model.history_ if "validation_loss" in row][
        -1
    ]
    assert 50 * accuracy == pytest.approx(round(50 * accuracy))


@pytest.mark.parametrize(
    "loss", ["absolute_error", "huber", "poisson", "gamma", "tweedie", "gaussian"]
)
def test_regression_loss_reaches_high_score(loss):
    X, y = make_regression_data()
    assert make_federated_regressor(loss=loss, n_estimators=40).fit(X, y + 9).score(X, y + 9) > 0.9


def test_monotone_constraints_hold():
    X, y = make_regression_data()
    model = make_federated_regressor(monotonic_cst=[0, 1, 0, 0], cohort_size=50).fit(X, y)
    sweep = np.zeros((50, 4))
    sweep[:, 1] = np.linspace(-3, 3, 50)
    assert np.diff(model.predict(sweep)).min() >= 0


@pytest.mark.parametrize("routing", [False, True])
def test_client_ids_are_routed_through_pipeline_and_grid_search(routing):
    X, y = make_classification_data(120)
    with sklearn.config_context(enable_metadata_routing=routing):
        model = make_federated_classifier(n_estimators=2)
        model = model.set_fit_request(client_ids=True) if routing else model
        search = GridSearchCV(
            Pipeline([("scale", StandardScaler()), ("gbdt", model)]),
            {"gbdt__max_depth": [1, 2]},
            cv=2,
        )
        search.fit(X, y, **{"client_ids" if routing else "gbdt__client_ids": np.arange(120) % 7})
    assert set(get_training_history(search.best_estimator_[-1], "cohort_size")) == {7}


@pytest.mark.parametrize(
    ("settings", "ids", "message"),
    [
        ({"cohort_size": 5}, [0, 1] * 10, "cohort_size=5 is larger than the population of 2"),
        ({}, [0, 1], "client_ids"),
        ({"features": [Feature(9)]}, None, "Feature refers to the column 9"),
        ({"features": [Feature(0), Feature(0)]}, None, "twice"),
        ({"features": ["a"]}, None, "features"),
        (
            {"pipelined": True, "cohort_size_per_layer": "power"},
            None,
            "pipelined.*cohort_size_per_layer",
        ),
        ({"clipping_bound": 0}, None, "clipping_bound"),
    ],
)
def test_invalid_parameter_raises_value_error(settings, ids, message):
    with pytest.raises(ValueError, match=message):
        make_federated_regressor(**settings).fit(*make_regression_data(20), client_ids=ids)


@pytest.mark.parametrize(
    "arguments",
    [
        {"bounds": (1, 1)},
        {"bounds": (0, np.inf)},
        {"bounds": 3},
        {"kind": str},
        {"n_questions": -1},
        {"question_method": "best"},
        {"categories": []},
        {"categories": ["a"], "bounds": (0, 1)},
    ],
    ids=str,
)
def test_invalid_feature_argument_raises_value_error(arguments):
    with pytest.raises(ValueError, match=f"Feature 'age'.*{next(iter(arguments))}"):
        Feature("age", **arguments)


@pytest.mark.parametrize("loss", ["huber", "absolute_error"])
def test_robust_losses_ignore_target_outliers(loss):
    X, y = make_regression_data(1500)
    contaminated = np.where(np.arange(1500) % 20 == 0, 1000, y)
    assert (
        make_federated_regressor(loss=loss, n_estimators=60).fit(X, contaminated).score(X, y) > 0.85
    )


@pytest.mark.parametrize("epsilon", [None, 1e4])
def test_warm_start_on_fewer_features_evaluates_initial_trees_on_all_columns(epsilon):
    frame, _ = make_mixed_frame(3000)
    y = 3 * frame.a.clip(-1, 1) + 4 * (frame.city == "Oslo") + (frame.c > 0)
    model = make_federated_regressor(n_estimators=40, warm_start=True).fit(frame, y)
    model.set_params(
        n_estimators=60,
        features=[Feature("c", (-3, 3))],
        target_bounds=(-4, 9),
        epsilon=epsilon,
        public_model=True,
    )
    assert np.mean((model.fit(frame, y).predict(frame) - y) ** 2) < 0.1


def test_early_stopping_samples_duplicate_rows_independently():
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(8000, 2))
    y = rng.random(8000) < 0.2 + 0.6 * (X[:, 0] > 1)
    model = make_federated_classifier(n_estimators=30, early_stopping=True)
    probabilities = model.fit(X, y).predict_proba(X)[:, 1]
    assert_allclose(probabilities, 0.2 + 0.6 * (X[:, 0] > 1), atol=0.07)
    assert 7000 < model.model_.chains[0].trees[0].cover.sum() < 7400
    partitioned = model.fit(X, y, client_ids=rng.integers(7, size=8000)).predict_proba(X)[:, 1]
    assert_array_equal(partitioned, probabilities)


def test_scalar_base_prediction_is_broadcast_to_all_classes():
    X, y = make_classification_data(n_classes=3)
    model = make_federated_classifier(base_prediction=0.5, learning_rate=1e-9).fit(X, y)
    assert_allclose(model.predict_proba(X), 1 / 3, atol=1e-6)


def test_booleans_match_categories_declared_as_strings():
    frame = pd.DataFrame({"smoker": np.arange(200) % 2 == 0})
    model = make_federated_regressor(
        n_estimators=30, features=[Feature("smoker", categories=["False", "True"])]
    )
    assert_allclose(model.fit(frame, 1.0 * frame.smoker).predict(frame), frame.smoker, atol=0.01)


@pytest.mark.parametrize("kind", [float, int, bool])
def test_node_of_missing_values_has_no_thresholds(kind):
    rule = ThresholdRule(Feature(0, kind=kind, n_questions=3), 0, 1)
    assert np.isposinf(rule.compute_thresholds(np.array([np.inf]), np.array([np.inf]), None)).all()
