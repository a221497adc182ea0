import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgbt import SGLBClassifier, SGLBRegressor
from sgbt.io import to_table
from tests import reference
from tests.helpers import (
    SHORT_FIT,
    make_federated_classifier,
    make_mixed_frame,
    make_single_chain_classifier,
    make_single_chain_regressor,
)


@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
@pytest.mark.parametrize("n_rows", [5, 300])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_contributions_match_brute_force_shapley_values(policy, n_rows, n_classes):
    X, y = make_mixed_frame()
    X = X.drop(columns="flag")
    model = make_single_chain_classifier(n_estimators=3, max_depth=5, grow_policy=policy).fit(
        X, np.digitize(y, [0, 2][: n_classes - 1])
    )
    table = [
        row | {"player": row["feature"] and X.columns.get_loc(row["feature"])}
        for row in to_table(model)
    ]
    trees = [[row for row in table if row["tree"] == tree] for tree in range(3)]
    expected = [
        sum(reference.compute_shapley_values(row, nodes, 4) for nodes in trees)
        for row in X[:5].to_numpy()
    ]
    assert_allclose(model.predict_contributions(X[:n_rows])[:5, :-1], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("model", "predict_raw"),
    [
        (SGLBRegressor(**SHORT_FIT, model_shrink_rate=0.2), lambda model, X: model.predict(X)),
        (
            make_single_chain_regressor(loss="gaussian", max_depth=9, n_estimators=2),
            lambda model, X: model.predict(X),
        ),
        (make_single_chain_regressor(loss="poisson"), lambda model, X: np.log(model.predict(X))),
        (SGLBClassifier(**SHORT_FIT), lambda model, X: model.decision_function(X)),
        (
            make_federated_classifier(min_split_gain=1e9),
            lambda model, X: model.decision_function(X),
        ),
    ],
)
def test_contributions_sum_to_the_raw_prediction(model, predict_raw):
    X, y = make_mixed_frame()
    model.fit(X, np.digitize(y, [-1, 0, 2]))
    X = make_mixed_frame(seed=1)[0]
    assert_allclose(model.predict_contributions(X).sum(axis=1), predict_raw(model, X), atol=1e-9)
