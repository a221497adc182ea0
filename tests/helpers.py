"""Data and estimators that many tests share."""

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from sgbt import FederatedGBDTClassifier, FederatedGBDTRegressor, SGLBClassifier, SGLBRegressor

SINGLE_CHAIN = {"n_chains": 1, "early_stopping": False, "random_state": 0}
GREEDY = {"subsample": 1.0, "max_features": 1.0, "random_strength": 0}
SHORT_FIT = {"n_estimators": 10, "learning_rate": 0.3, "max_depth": 3, "random_state": 0}
NOISELESS = SINGLE_CHAIN | GREEDY | {"langevin": False}


def make_single_chain_regressor(**parameters):
    return SGLBRegressor(**{"n_estimators": 30, "learning_rate": 0.2} | SINGLE_CHAIN | parameters)


def make_single_chain_classifier(**parameters):
    return SGLBClassifier(**{"n_estimators": 30, "learning_rate": 0.2} | SINGLE_CHAIN | parameters)


def compute_signal(X):
    return X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 0] * (X[:, 2] > 0)


def make_regression_data(n_rows=400, n_features=4, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    return X, compute_signal(X) + noise * rng.standard_normal(n_rows)


def make_classification_data(n_rows=400, n_classes=2, seed=0, noise=0.3):
    X, y = make_regression_data(n_rows, seed=seed, noise=noise)
    return X, np.digitize(y, np.linspace(-2, 2, n_classes + 1)[1:-1])


def make_federated_regressor(**parameters):
    return FederatedGBDTRegressor(**SHORT_FIT | {"early_stopping": False} | parameters)


def make_federated_classifier(**parameters):
    return FederatedGBDTClassifier(**SHORT_FIT | {"early_stopping": False} | parameters)


def make_mixed_frame(n_rows=300, seed=0):
    """Return a frame with text, missing values and a boolean, and a target that uses them all."""
    X, y = make_regression_data(n_rows, seed=seed)
    rng = np.random.default_rng(seed)
    city_index, flag = rng.integers(4, size=n_rows), rng.random(n_rows) < 0.5
    frame = pd.DataFrame(X[:, :3].round(2), columns=["a", "b", "c"])
    frame["city"] = np.array(["Oslo", "Lima", "Kyiv", None], dtype=object)[city_index]
    frame["flag"] = flag
    is_missing = rng.random(n_rows) < 0.15
    frame.loc[is_missing, "b"] = np.nan
    return frame, y + np.array([1, -1, 2, -2])[city_index] + flag + 2 * is_missing


def predict_outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def make_target(model, y):
    return (y > np.median(y)).astype(int) if is_classifier(model) else y


def make_estimators():
    """Return the four estimators with few trees. The SGLB ones hold rows out, as by default."""
    parameters = SHORT_FIT | {"n_estimators": 20}
    return [
        SGLBRegressor(**parameters, n_chains=3),
        SGLBClassifier(**parameters, n_chains=3),
        FederatedGBDTRegressor(**parameters),
        FederatedGBDTClassifier(**parameters),
    ]


def make_patient_visits(n_patients, n_visits, seed):
    """Return visits whose target is constant for each patient, and half explained by ``risk``."""
    rng = np.random.default_rng(seed)
    risk, patient = rng.normal(size=n_patients), np.arange(n_patients).repeat(n_visits)
    X = pd.DataFrame(
        {
            "risk": risk[patient] + 0.1 * rng.normal(size=len(patient)),
            "patient": [f"P{seed}-{index}" for index in patient],
        }
    )
    return X, (risk + rng.normal(size=n_patients))[patient]
