"""A row with an unseen category is predicted about as well as without that column."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from sgbt import FederatedGBDTClassifier, FederatedGBDTRegressor, SGLBRegressor


@pytest.mark.parametrize("estimator_class", [SGLBRegressor, FederatedGBDTRegressor])
@pytest.mark.parametrize("n_categories", [4, 30])
def test_unseen_category_does_not_inherit_the_effect_of_missing(estimator_class, n_categories):
    rng = np.random.default_rng(0)
    codes, is_missing, x = (
        rng.integers(n_categories, size=2000),
        rng.random(2000) < 0.2,
        rng.normal(size=2000),
    )
    X = pd.DataFrame({"store": pd.Series(codes).map("s{}".format).mask(is_missing), "x": x})
    y = x + np.where(is_missing, 10, np.linspace(-0.5, 0.5, n_categories)[codes])
    model = estimator_class(n_estimators=60, learning_rate=0.3, random_state=0)
    model.fit(X, y + rng.normal(scale=0.3, size=2000))
    unseen, missing = model.predict(pd.DataFrame({"store": ["new", None], "x": 0.0}))
    assert unseen == pytest.approx(0, abs=0.6)
    assert missing == pytest.approx(10, abs=0.6)


def test_federated_identifier_beside_discrete_columns_is_not_the_only_predictor():
    rng = np.random.default_rng(0)
    symptoms = rng.integers(2, size=(400, 3))
    labels = symptoms.sum(axis=1) + rng.normal(scale=0.6, size=400) > 1.5
    X = pd.DataFrame(symptoms, columns=list("abc")).assign(id=[f"p{index}" for index in range(400)])
    rows = np.arange(60).repeat(40)
    X_train = X.iloc[rows].assign(visit=np.tile(np.arange(40) % 12, 60))
    X_new = X[60:].assign(visit=0)
    model = FederatedGBDTClassifier(
        n_estimators=40, learning_rate=0.3, min_samples_leaf=1, random_state=0
    )
    expected = model.fit(X_train.drop(columns="id"), labels[rows]).score(
        X_new.drop(columns="id"), labels[60:]
    )
    assert model.fit(X_train, labels[rows]).score(X_new, labels[60:]) > expected - 0.05
    assert model.score(X_train, labels[rows]) > 0.98


def test_identifier_with_few_categories_does_not_replace_their_attribute():
    rng = np.random.default_rng(0)
    stores, sizes = rng.integers(6, size=1500), np.linspace(-2, 2, 6)
    X = pd.DataFrame({"store": pd.Series(stores).map("s{}".format), "size": sizes[stores]})
    y = sizes[stores] + rng.normal(scale=0.3, size=1500)
    model = SGLBRegressor(n_chains=2, random_state=0).fit(
        X.assign(size=X["size"] + rng.normal(scale=0.1, size=1500)), y
    )
    assert r2_score(sizes[stores], model.predict(X.assign(store="new"))) > 0.8


@pytest.mark.parametrize("n_clients", [None, 3])
def test_model_omits_identifiers_of_duplicated_rows(n_clients):
    rng = np.random.default_rng(0)
    patients = pd.DataFrame(
        {"id": [f"p{index}" for index in range(40)], "age": rng.normal(size=40)}
    )
    X = patients.iloc[np.arange(40).repeat(12)]
    client_ids = n_clients and np.arange(len(X)) % n_clients
    model = FederatedGBDTRegressor(n_estimators=2).fit(X, X.age, client_ids=client_ids)
    assert model.model_.columns[0].levels == ()
