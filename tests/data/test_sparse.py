import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sgbt import FederatedGBDTClassifier, FederatedGBDTRegressor, SGLBClassifier, SGLBRegressor
from sgbt.data.dataset import Dataset
from sgbt.data.table import MatrixTable, SparseTable
from sgbt.preprocessing import screening

ESTIMATORS = [
    SGLBRegressor(
        n_estimators=20, n_chains=1, learning_rate=0.5, grow_policy="depthwise", random_state=0
    ),
    FederatedGBDTRegressor(n_estimators=20, learning_rate=0.5, random_state=0),
]


def make_sparse_data(n_rows=1500, n_columns=400, seed=0):
    """Three sparse columns act by their presence, their sign and their size. Column 0 is dense."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.04)
    X[:, 0] = rng.normal(size=n_rows)
    y = X[:, 0] / 2 + 3 * (X[:, 100] != 0) + 3 * np.sign(X[:, 200])
    y += 3 * (X[:, 300] != 0) * np.sign(np.abs(X[:, 300]) - 0.67)
    return X, y + rng.normal(size=n_rows) / 10


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_sparse_columns_are_found_whatever_their_storage(estimator):
    (X, y), (X_new, y_new) = make_sparse_data(), make_sparse_data(seed=1)
    expected = estimator.fit(X, y).predict(X_new)
    assert estimator.score(X_new, y_new) > 0.7
    assert set(np.argsort(estimator.feature_importances_)[-4:]) == {0, 100, 200, 300}
    assert_allclose(
        estimator.fit(sparse.coo_array(X), y).predict(sparse.csc_array(X_new)), expected
    )
    frame = pd.DataFrame(X).astype(
        dict.fromkeys({*range(1, 400)} - {200}, pd.SparseDtype(float, 0))
    )
    assert_allclose(estimator.fit(frame, y).predict(X_new), expected)


@pytest.mark.parametrize("estimator_class", [SGLBClassifier, FederatedGBDTClassifier])
@pytest.mark.slow
def test_memory_follows_stored_values(estimator_class):
    X = sparse.random_array((10_000, 10_000), density=0.001, format="csr", rng=0)
    y = X[:, :500].sum(axis=1) > 0
    tracemalloc.start()
    estimator_class(n_estimators=2, n_jobs=1).fit(X, y).predict_proba(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One byte for each value would take 100 MB.
    assert peak < 80e6


def test_screening_sums_equal_loop_over_columns():
    rng, (X, _) = np.random.default_rng(0), make_sparse_data(200)
    gradient, hessian = rng.normal(size=(2, 200)), rng.random((2, 200))
    sums = screening.ScreeningTerms(sparse.csr_array(X)).compute_sums(gradient, hessian)
    for index in range(0, 400, 37):
        values = X[:, index]
        logs = np.rint(4 * np.log(np.abs(values) + (values == 0)))
        terms = [values > 0, values < 0, logs]
        expected = [gradient @ term for term in terms] + [
            hessian @ term for term in [*terms, logs**2]
        ]
        assert_allclose(sums[..., index], expected, atol=1e-9)


def test_row_hash_is_independent_of_which_columns_are_sparse():
    X, y = make_sparse_data(200)
    X[3, 7] = np.nan
    expected = Dataset.from_table(SparseTable(sparse.csr_array(X), {}), y, None).hash_rows()
    assert len(set(expected)) == 200
    assert_array_equal(
        Dataset.from_table(MatrixTable(X[:9]), y[:9], None).hash_rows(), expected[:9]
    )


def test_many_classes_are_predicted_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("sgbt.estimators.rowwise._VALUES_PER_CHUNK", 2**16)
    X = np.random.default_rng(0).normal(size=(40_000, 2))
    model = SGLBClassifier(n_estimators=2, n_chains=1).fit(X[:2000], np.arange(2000) % 200)
    tracemalloc.start()
    labels = model.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One float for each row and class would take 64 MB.
    assert peak < 40e6
    assert_array_equal(labels[-300:], model.predict_proba(X[-300:]).argmax(axis=1))
