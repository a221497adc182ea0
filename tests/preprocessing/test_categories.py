import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss, r2_score, roc_auc_score

from sgbt import SGLBClassifier, SGLBRegressor
from tests.helpers import (
    NOISELESS,
    make_federated_regressor,
    make_patient_visits,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)


def make_category_frame(codes):
    return pd.DataFrame({"level": [f"L{code}" for code in codes]})


def test_one_split_separates_any_two_sets_of_categories():
    rng = np.random.default_rng(0)
    codes = rng.integers(30, size=1500)
    y = rng.integers(2, size=30)[codes] * 1.0
    parameters = {"n_estimators": 1, "learning_rate": 1, "max_depth": 1, "l2_regularization": 0}
    model = make_single_chain_regressor(**NOISELESS | parameters).fit(make_category_frame(codes), y)
    assert model.predict(make_category_frame(codes)) == pytest.approx(y, abs=1e-9)


def test_high_cardinality_score_is_close_to_bayes_predictor():
    rng = np.random.default_rng(0)
    effect, codes = rng.normal(size=3000), rng.integers(3000, size=30_000)
    y = effect[codes] + rng.normal(size=len(codes))
    train, test = slice(20_000), slice(20_000, None)
    posterior_means = np.bincount(codes[train], y[train], 3000) / (
        np.bincount(codes[train], None, 3000) + 1
    )
    model = make_single_chain_regressor().fit(make_category_frame(codes[train]), y[train])
    assert (
        model.score(make_category_frame(codes[test]), y[test])
        > r2_score(y[test], posterior_means[codes[test]]) - 0.02
    )


def test_duplicate_rows_do_not_leak_target_into_encoding():
    rng = np.random.default_rng(0)
    probabilities, codes = rng.random(500), rng.integers(500, size=10_000)
    y = rng.random(len(codes)) < probabilities[codes]
    model = make_single_chain_classifier().fit(make_category_frame(codes[:7000]), y[:7000])
    assert (
        roc_auc_score(y[7000:], model.predict_proba(make_category_frame(codes[7000:]))[:, 1]) > 0.78
    )


@pytest.mark.parametrize("weight", [None, 20.0])
def test_unique_id_column_has_zero_importance(weight):
    X, y = make_regression_data()
    frame = pd.DataFrame(X, columns=list("abcd")).assign(
        id=[f"row{index}" for index in range(len(y))]
    )
    assert (
        make_single_chain_regressor().fit(frame, y, sample_weight=weight).feature_importances_[-1]
        == 0
    )


def test_uninformative_categories_do_not_leak_target():
    rng = np.random.default_rng(0)
    X, y = make_category_frame(rng.integers(2000, size=12_000)), rng.integers(2, size=12_000)
    model = make_single_chain_classifier().fit(X[:6000], y[:6000])
    assert log_loss(y[6000:], model.predict_proba(X[6000:])) < np.log(2) + 0.015


def test_category_without_main_effect_is_learned():
    rng = np.random.default_rng(0)
    codes, x = rng.integers(12, size=4000), rng.normal(size=4000)
    X, y = make_category_frame(codes).assign(x=x), rng.choice([-1, 1], 12)[codes] * x
    assert (
        make_single_chain_regressor(n_estimators=100)
        .fit(X[:3000], y[:3000])
        .score(X[3000:], y[3000:])
        > 0.95
    )


def test_multiclass_target_determined_by_category_is_learned():
    codes = np.random.default_rng(0).integers(24, size=2000)
    assert_array_equal(
        make_single_chain_classifier()
        .fit(make_category_frame(codes), codes % 6)
        .predict(make_category_frame(codes)),
        codes % 6,
    )


@pytest.mark.parametrize(("n_patients", "n_visits"), [(300, 5), (40, 30), (12, 120)])
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.slow
def test_identifier_column_preserves_score_on_new_patients(n_patients, n_visits, has_groups):
    X_new, y_new = make_patient_visits(2000, 1, seed=9)
    model = SGLBRegressor(n_estimators=40, n_chains=2, max_depth=3, random_state=0, n_jobs=1)

    def score_columns(columns, seed):
        X, y = make_patient_visits(n_patients, n_visits, seed)
        model.fit(X[columns], y, groups=X["patient"] if has_groups else None)
        return model.score(X_new[columns], y_new)

    score_differences = [
        score_columns(["risk", "patient"], seed) - score_columns(["risk"], seed)
        for seed in range(4)
    ]
    assert np.mean(score_differences) > -0.04


def test_identifier_column_predicts_known_patients():
    X, y = make_patient_visits(300, 8, seed=0)
    is_test = np.arange(len(y)) % 8 == 0
    model = SGLBClassifier(n_estimators=60, random_state=0, n_jobs=1).fit(
        X[~is_test], y[~is_test] > 0
    )
    assert model.score(X[is_test], y[is_test] > 0) > 0.99


def test_federated_identifier_column_preserves_score_on_new_patients():
    X, y = make_patient_visits(150, 20, seed=0)
    X_new, y_new = make_patient_visits(2000, 1, seed=9)
    model = make_federated_regressor(n_estimators=30)
    expected = model.fit(X[["risk"]], y).score(X_new[["risk"]], y_new)
    assert model.fit(X, y).score(X_new, y_new) > expected - 0.05
    assert model.score(X, y) > 0.9
