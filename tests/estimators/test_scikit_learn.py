import inspect

import numpy as np
import pytest
from numpydoc.docscrape import NumpyDocString
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from sgbt import FederatedGBDTClassifier, FederatedGBDTRegressor, SGLBClassifier, SGLBRegressor
from tests.helpers import (
    make_classification_data,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)

DEFAULT_SGLB_ESTIMATORS = [SGLBRegressor(), SGLBClassifier()]
ESTIMATORS = [
    # Fewer rounds than the default 200 save most of these checks' time.
    FederatedGBDTRegressor(n_estimators=30, learning_rate=0.2),
    FederatedGBDTClassifier(n_estimators=30, learning_rate=0.2),
    *DEFAULT_SGLB_ESTIMATORS,
    make_single_chain_regressor(),
    make_single_chain_classifier(),
]


@pytest.mark.slow
@estimator_checks.parametrize_with_checks(DEFAULT_SGLB_ESTIMATORS)
def test_estimator_checks_of_default_chains(estimator, check, monkeypatch):
    test_estimator_checks(estimator, check, monkeypatch)


@estimator_checks.parametrize_with_checks([*ESTIMATORS[:2], *ESTIMATORS[4:]])
def test_estimator_checks(estimator, check, monkeypatch):
    # Without it, scikit-learn skips its check of NumPy input under array API dispatch.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    ("estimator", "make_data"),
    [
        (make_single_chain_regressor(), make_regression_data),
        (make_single_chain_classifier(), make_classification_data),
    ],
)
def test_pipeline_search_selects_better_learning_rate(estimator, make_data):
    pipeline = make_pipeline(StandardScaler(), estimator)
    name = f"{pipeline.steps[-1][0]}__learning_rate"
    scoring = "r2" if make_data is make_regression_data else "neg_log_loss"
    search = GridSearchCV(pipeline, {name: np.array([1e-4, 0.2])}, cv=3, scoring=scoring)
    assert search.fit(*make_data()).best_params_ == {name: 0.2}


@pytest.mark.parametrize("estimator", ESTIMATORS[:4], ids=repr)
def test_signature_matches_documented_parameters(estimator):
    documented_names = [
        entry.name for entry in NumpyDocString(inspect.getdoc(estimator))["Parameters"]
    ]
    parameters = inspect.signature(type(estimator)).parameters
    assert documented_names == list(parameters)
    assert {parameter.kind for parameter in parameters.values()} == {inspect.Parameter.KEYWORD_ONLY}
