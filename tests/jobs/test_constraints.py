"""interaction_cst, min_samples_leaf, scoring, and exact leaves for the quantile loss."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import get_scorer, mean_absolute_error, roc_auc_score

from sgbt import (
    Feature,
    FederatedGBDTClassifier,
    FederatedGBDTRegressor,
    SGLBClassifier,
    SGLBRegressor,
)
from sgbt.tree.leaf_values import compute_leaf_quantiles
from tests.helpers import (
    NOISELESS,
    SHORT_FIT,
    SINGLE_CHAIN,
    make_classification_data,
    make_estimators,
    make_mixed_frame,
    make_regression_data,
    make_target,
)


def list_branch_columns(estimator):
    """Return the set of columns on the path to each leaf."""
    branches = []
    for chain in estimator.model_.chains:
        for tree in chain.trees:
            columns = chain.feature_columns[tree.structure.splits.feature]
            routes = tree.structure.compute_leaf_routes()[0]
            branches += [set(columns[route[route >= 0]].tolist()) for route in routes]
    return branches


@pytest.mark.parametrize("seed", range(8))
def test_branches_stay_within_random_interaction_groups(seed):
    rng, (X, y) = np.random.default_rng(seed), make_mixed_frame(seed=seed)
    groups = [set(rng.choice(5, rng.integers(1, 4), replace=False).tolist()) for _ in range(2)]
    model = make_estimators()[seed % 4].set_params(
        interaction_cst=[[X.columns[index] for index in group] for group in groups],
        grow_policy=["symmetric", "depthwise"][seed // 4],
        max_features=rng.choice([0.5, 1.0]),
        n_estimators=10,
    )
    branches = list_branch_columns(model.fit(X, make_target(model, y)))
    groups.append(set(range(5)).difference(*groups))
    assert all(any(branch <= group for group in groups) for branch in branches)
    assert max(map(len, branches)) > 1


@pytest.mark.parametrize(("name", "max_columns"), [("no_interactions", 1), ("pairwise", 2)])
@pytest.mark.parametrize(
    "model",
    [
        SGLBRegressor(**SINGLE_CHAIN, grow_policy="depthwise"),
        FederatedGBDTRegressor(
            epsilon=100,
            features=[Feature(i, (-3, 3)) for i in range(4)],
            target_bounds=(-6, 6),
            noise_seed=0,
        ),
    ],
)
def test_named_interaction_constraints_limit_columns(model, name, max_columns):
    model = clone(model).set_params(interaction_cst=name, n_estimators=5)
    assert max(map(len, list_branch_columns(model.fit(*make_regression_data(2000))))) == max_columns


@pytest.mark.parametrize("grow_policy", ["auto", "symmetric"])
@pytest.mark.parametrize("subsample", [0.5, 1.0])
def test_min_samples_leaf_counts_rows_not_weights(grow_policy, subsample):
    X, y = make_regression_data(300)
    X, y = np.tile(X, (2, 1)), np.tile(y, 2)
    model = SGLBRegressor(
        **SINGLE_CHAIN,
        n_estimators=15,
        min_samples_leaf=24,
        grow_policy=grow_policy,
        subsample=subsample,
    )
    leaves = model.fit(X, y, sample_weight=np.full(600, 10.0)).apply(X)
    assert min(np.unique_counts(column).counts.min() for column in leaves.T) == 24


@pytest.mark.parametrize("scoring", ["roc_auc", "accuracy", None])
@pytest.mark.parametrize("model", [SGLBClassifier(n_chains=1), FederatedGBDTClassifier()])
def test_early_stopping_keeps_iteration_of_best_score(model, scoring):
    X, y = make_classification_data(900, noise=1.5)
    model = clone(model).set_params(**SHORT_FIT | {"n_estimators": 25}, scoring=scoring)
    model.fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    scores = [
        record["validation_score"] for record in model.history_ if "validation_score" in record
    ]
    assert model.n_estimators_ == 1 + np.argmax(scores)
    if scoring == "roc_auc":
        # A federated AUC comes from a histogram.
        assert max(scores) == pytest.approx(
            roc_auc_score(y[300:], model.decision_function(X[300:])), abs=1e-3
        )
    elif isinstance(model, SGLBClassifier):
        assert max(scores) == pytest.approx(model.score(X[300:], y[300:]))


def test_callable_scoring_receives_rows_of_X():
    X, y = make_mixed_frame()

    def score_flagged_rows(estimator, X, y):
        return -mean_absolute_error(y, estimator.predict(X), sample_weight=X["flag"])

    model = SGLBRegressor(**SHORT_FIT, n_chains=1, scoring=score_flagged_rows)
    model.fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:])
    expected = score_flagged_rows(model, X[200:], y[200:])
    assert max(record["validation_score"] for record in model.history_) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SGLBRegressor(scoring="neg_crps"), "scoring='neg_crps' is neither"),
        (FederatedGBDTRegressor(scoring="roc_auc"), "cannot be computed from the clients' sums"),
        (FederatedGBDTRegressor(scoring=get_scorer("r2")), "cannot be computed from"),
        (SGLBRegressor(interaction_cst=[0, 1]), "a list of lists of columns"),
        (SGLBRegressor(interaction_cst=[[0, 9]]), "interaction_cst refers to the column 9"),
    ],
)
def test_invalid_parameter_raises(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*make_regression_data(60))


def test_leaf_quantiles_minimize_pinball_loss():
    rng = np.random.default_rng(0)
    leaves, residuals, weight = (
        rng.choice([0, 1, 3], 90).astype(np.uint8),
        rng.normal(size=90),
        rng.random(90),
    )
    quantiles = compute_leaf_quantiles(leaves, residuals, weight, 0.8, 5)
    for leaf in (0, 1, 3):
        mask = leaves == leaf
        expected = np.quantile(residuals[mask], 0.8, weights=weight[mask], method="inverted_cdf")
        assert quantiles[leaf] == expected
    assert quantiles[2] == quantiles[4] == 0


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [(SGLBRegressor(**NOISELESS), 1e-9), (FederatedGBDTRegressor(early_stopping=False), 0.05)],
)
def test_one_full_step_predicts_median_of_each_leaf(model, tolerance):
    X, y = make_regression_data(1000)
    model.set_params(
        loss="absolute_error", n_estimators=1, learning_rate=1, max_depth=2, l2_regularization=0
    )
    leaves = model.fit(X, y).apply(X)[:, 0]
    expected = np.array([np.median(y[leaves == leaf]) for leaf in range(4)])
    np.testing.assert_allclose(model.predict(X), expected[leaves], atol=tolerance)
