import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import DecisionTreeRegressor

from sgbt.preprocessing.binning import find_bins
from sgbt.tree import grower
from sgbt.tree.layout import HistogramLayout
from tests import reference
from tests.helpers import (
    NOISELESS,
    compute_signal,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)


def make_integer_data(n_rows, missing_fraction=0.0):
    rng = np.random.default_rng(0)
    X = rng.integers(12, size=(n_rows, 5)).astype(float)
    y = compute_signal(X / 4 - 1.4) + 0.3 * rng.normal(size=n_rows)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    return X, (y - y.mean()) / y.std()


XGBOOST_NAMES = {
    "l2_regularization": "reg_lambda",
    "l1_regularization": "reg_alpha",
    "min_split_gain": "gamma",
}


@pytest.mark.parametrize("n_rows", [1500, 6000])
@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"l2_regularization": 0.0},
        {"l1_regularization": 2.0},
        {"min_child_weight": 20.0},
        {"max_delta_step": 0.7},
        {"min_split_gain": 2.0},
        {"missing": 0.15},
        {"weighted": True},
    ],
    ids=str,
)
def test_depthwise_trees_match_xgboost(n_rows, task, overrides):
    overrides = dict(overrides)
    X, y = make_integer_data(n_rows, overrides.pop("missing", 0))
    weight = 1 + np.arange(n_rows) % 3 if overrides.pop("weighted", False) else None
    common_parameters = {"n_estimators": 8, "learning_rate": 0.3, "max_depth": 4}
    common_parameters |= {"l2_regularization": 1.0, "min_child_weight": 1.0} | overrides
    xgboost_parameters = {
        XGBOOST_NAMES.get(name, name): value for name, value in common_parameters.items()
    }
    sgbt_parameters = NOISELESS | common_parameters | {"grow_policy": "depthwise"}
    y = y if task == "regression" else y > 0
    xgboost_parameters["base_score"] = np.average(y, weights=weight)
    if task == "regression":
        actual = make_single_chain_regressor(**sgbt_parameters).fit(X, y, weight).predict(X)
        expected = (
            xgboost.XGBRegressor(**xgboost_parameters).fit(X, y, sample_weight=weight).predict(X)
        )
    else:
        actual = make_single_chain_classifier(**sgbt_parameters).fit(X, y, weight).predict_proba(X)
        expected = (
            xgboost.XGBClassifier(**xgboost_parameters)
            .fit(X, y, sample_weight=weight)
            .predict_proba(X)
        )
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("n_rows", [300, 5000])
@pytest.mark.parametrize(
    ("mode", "compute_shrinkage"),
    [
        ("constant", lambda iteration: 1 - 0.2 * 0.5),
        ("decreasing", lambda iteration: 1 - 0.2 / iteration),
    ],
)
def test_symmetric_trees_with_shrinkage_match_an_exhaustive_search(n_rows, mode, compute_shrinkage):
    X, y = make_integer_data(n_rows)
    parameters = {"n_estimators": 4, "max_depth": 3, "learning_rate": 0.5, "l2_regularization": 2}
    model = make_single_chain_regressor(
        **NOISELESS | parameters, model_shrink_rate=0.2, model_shrink_mode=mode
    )
    expected = reference.fit_symmetric_boosting(
        X, y, n_rounds=4, depth=3, learning_rate=0.5, l2=2, compute_shrinkage=compute_shrinkage
    )
    assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-10)


def test_single_deep_tree_matches_cart():
    X, y = make_integer_data(6000)
    parameters = {
        "n_estimators": 1,
        "learning_rate": 1,
        "l2_regularization": 0,
        "min_child_weight": 5,
    }
    model = make_single_chain_regressor(
        **NOISELESS | parameters, max_depth=11, grow_policy="depthwise"
    ).fit(X, y)
    cart = DecisionTreeRegressor(max_depth=11, min_samples_leaf=5).fit(X, y)
    assert np.mean(np.abs(model.predict(X) - cart.predict(X)) < 1e-9) > 0.99
    assert_allclose(model.feature_importances_, cart.feature_importances_, atol=1e-4)


@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
@pytest.mark.parametrize("randomization", [{"max_features": 0.25}, {"random_strength": 50.0}])
def test_randomized_search_varies_root_feature(policy, randomization):
    X, y = make_regression_data()

    def get_root_features(**overrides):
        parameters = NOISELESS | {"learning_rate": 1e-3, "grow_policy": policy} | overrides
        trees = make_single_chain_regressor(**parameters).fit(X, y).model_.chains[0].trees
        return {tree.structure.splits.feature[0] for tree in trees}

    assert get_root_features() == {0}
    assert len(get_root_features(**randomization)) > 2


@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
def test_monotone_constraints_hold_under_heavy_noise(policy):
    X, y = make_regression_data(800)
    X[::7, 2] = X[::5, 0] = np.nan
    parameters = {
        "monotonic_cst": [1, -1, 0, 0],
        "grow_policy": policy,
        "diffusion_temperature": 2.0,
    }
    model = make_single_chain_regressor(**parameters).fit(X, y)
    for feature, direction in [(0, 1), (1, -1)]:
        sweep = X[:60, None].repeat(80, axis=1)
        sweep[:, :, feature] = np.linspace(-3, 3, 80)
        differences = np.diff(model.predict(sweep.reshape(-1, 4)).reshape(60, 80))
        assert (direction * differences).min() >= 0
        assert np.abs(differences).max() > 0


@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
def test_valid_monotone_constraint_preserves_accuracy(policy):
    X, y = make_regression_data(2000)
    unconstrained_score, constrained_score = (
        make_single_chain_regressor(monotonic_cst=constraints, grow_policy=policy)
        .fit(X[:1000], y[:1000])
        .score(X[1000:], y[1000:])
        for constraints in (None, [1, 0, 0, 0])
    )
    assert constrained_score > unconstrained_score - 0.005


@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
def test_coarse_bins_match_search_over_rotating_thresholds(policy, monkeypatch):
    X, y = make_regression_data(6000, 8)
    X[::7, 1], X[:, 2] = np.nan, X[:, 2].round(1)
    parameters = NOISELESS | {"grow_policy": policy, "max_bins": 200, "n_estimators": 8}
    monkeypatch.setattr("sgbt.boosting.settings.choose_row_fraction", lambda *_: 1.0)
    subsampled_model = make_single_chain_regressor(**parameters | {"subsample": "auto"}).fit(X, y)
    layout = HistogramLayout({feature: find_bins(X[:, feature], None, 200) for feature in range(8)})
    n_values = np.array([len(bins.edges) + 1 for bins in layout.bins.values()])[layout.feature_rows]
    strides, bins = np.where(n_values > 128, 4, 1 + (n_values > 64)), layout.local_bins

    # The reference scores every threshold, and excludes those that the iteration skips.
    def exclude_other_candidates(tree, n_splits):
        is_searched = (bins + 1 + tree.iteration % 4 * strides // 4) % strides == 0
        return np.tile(~is_searched & (bins < n_values - 1), (n_splits, 1))

    monkeypatch.setattr(grower.TreeGrower, "_draw_excluded_candidates", exclude_other_candidates)
    assert_array_equal(
        subsampled_model.predict(X), make_single_chain_regressor(**parameters).fit(X, y).predict(X)
    )
