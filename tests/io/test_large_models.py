"""Exports of models with very many categories or columns."""

import copy
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose

from sgbt import io
from sgbt.data.table import Column
from tests.helpers import make_regression_data, make_single_chain_regressor
from tests.io.onnx_helpers import run_export

N_CATEGORIES = N_COLUMNS = 50_000


@pytest.fixture(scope="module")
def many_categories():
    rng = np.random.default_rng(0)
    codes = rng.permutation(2 * N_CATEGORIES) % N_CATEGORIES
    X = pd.DataFrame({"id": [f"c{code}" for code in codes]})
    model = make_single_chain_regressor(n_estimators=12, max_depth=8, grow_policy="symmetric")
    return model.fit(X, rng.normal(size=N_CATEGORIES)[codes]), X[:200]


def test_xgboost_limit_raises_before_listing_categories(many_categories):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"limit is 20,000,000.*'id'.*50,000 categ.*ONNX"):
            io.to_xgboost(many_categories[0])
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_xgboost_limit_counts_only_categories_of_frame(many_categories):
    model, X = many_categories[0], many_categories[1].astype("category")
    actual = io.to_xgboost(model, X).predict(xgboost.DMatrix(X, enable_categorical=True))
    assert_allclose(actual, model.predict(X), atol=1e-5)


def test_table_shares_lists_of_equal_splits(many_categories, monkeypatch):
    model, X = many_categories
    records = io.to_table(model)
    lists = {id(record["left_levels"]): record["left_levels"] or [] for record in records}
    assert len(lists) <= 12 * 8 + 1
    is_left = X["id"].isin(records[0]["left_levels"])
    assert (is_left == (model.apply(X)[:, 0] < 2**7)).all()
    assert f"and {len(records[0]['left_levels']) - 8} more]" in io.to_text(model).splitlines()[2]
    n_entries = sum(map(len, lists.values()))
    monkeypatch.setattr("sgbt.io.listing._MAX_LISTED_CATEGORIES", n_entries - 1)
    with pytest.raises(ValueError, match=f"take {n_entries:,} entries.*'id'.*to_text"):
        io.to_table(model)


def test_onnx_size_is_linear_in_categories(many_categories):
    model, X = many_categories
    exported = io.to_onnx(model)
    assert exported.ByteSize() < 100 * N_CATEGORIES
    assert_allclose(run_export(exported, X)["prediction"], model.predict(X), atol=1e-5)


def test_unused_columns_do_not_enlarge_exports():
    X, y = make_regression_data(50)
    narrow = make_single_chain_regressor(n_estimators=5).fit(X, y)
    # Appending unused columns to a model is far quicker than fitting on them.
    wide = copy.copy(narrow)
    chains = tuple(replace(chain, n_columns=N_COLUMNS) for chain in narrow.model_.chains)
    wide.model_ = replace(narrow.model_, columns=(Column(),) * N_COLUMNS, chains=chains)
    wide.n_features_in_ = N_COLUMNS
    assert io.to_text(wide) == io.to_text(narrow)
    exported = io.to_onnx(wide, dtype=np.float64)
    assert exported.ByteSize() < 1.1 * io.to_onnx(narrow).ByteSize()
    outputs = run_export(exported, np.pad(X, [(0, 0), (0, N_COLUMNS - X.shape[1])]))
    assert_allclose(outputs["prediction"], narrow.predict(X), atol=1e-5)
