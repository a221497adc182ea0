"""Times of day, periods, wide integers, and categories that have another dtype at prediction."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt import Feature
from sgbt.data.input_data import InputData, extend_columns
from sgbt.data.table import Column
from tests.helpers import (
    make_federated_regressor,
    make_single_chain_classifier,
    make_target,
    predict_outputs,
)

TIMES = [datetime.time(0, 0, 1), datetime.time(13, 30), None]
PERIODS = pd.DataFrame({"x": pd.PeriodIndex(["1970-01", "1970-02", None], freq="M")})
WIDE_INTEGERS = [2**100, 2**100 + 1, None]


def read_column(X, column=None, categorical=()):
    features = InputData(X)
    columns = features.infer_columns(set(categorical)) if column is None else [column]
    return columns[0], features.read_table(columns).get_column(0, slice(None))


def make_object_column(values):
    return pd.DataFrame({"x": pd.Series(values, dtype=object)})


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_time_of_day_is_duration_since_midnight(make_frame):
    column, values = read_column(make_frame({"x": TIMES}))
    assert column.kind == "duration"
    assert_array_equal(values, [1e6, 13.5 * 3600e6, np.nan])


@pytest.mark.parametrize("X", [PERIODS, PERIODS.astype(object), pa.table(PERIODS)])
def test_period_is_its_first_instant(X):
    column, values = read_column(X)
    assert column.kind == "instant"
    assert_array_equal(values, [0, 31 * 86400e6, np.nan])


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"x": WIDE_INTEGERS}),
        pl.DataFrame({"x": WIDE_INTEGERS}, schema={"x": pl.Int128}),
        pl.DataFrame({"x": WIDE_INTEGERS}, schema={"x": pl.UInt128}),
        pa.table({"x": pa.array(WIDE_INTEGERS, pa.decimal128(38, 0))}),
    ],
)
def test_128_bit_integers_are_numbers_or_exact_categories(X):
    assert_array_equal(read_column(X)[1], [2.0**100, 2.0**100, np.nan])
    assert_array_equal(read_column(X, categorical=[0])[1], [1, 2, np.nan])


def test_128_bit_integer_target_is_accepted():
    y = pl.Series([0, 1] * 20, dtype=pl.Int128)
    X = pl.DataFrame({"x": y})
    assert make_single_chain_classifier().fit(X, y).predict(X).tolist() == y.to_list()


def test_time_of_day_bounds_are_accepted_and_pickled():
    X = pd.DataFrame({"x": [datetime.time(6), datetime.time(18)] * 50})
    feature = Feature("x", (datetime.time(0), datetime.time(23)))
    model = make_federated_regressor(features=[feature], n_estimators=30).fit(X, [0, 1] * 50)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X[:2]), [0, 1], atol=0.05)


def test_integer_is_one_category_in_any_type():
    X = make_object_column([1, 1.0, "1.0", "1", " 1.00", "1.1", "1.10"])
    column, codes = read_column(X, categorical=[0])
    assert column.levels == ("1", "1.1", "1.10")
    assert_array_equal(codes, [1, 1, 1, 1, 1, 2, 3])


@pytest.mark.parametrize(
    ("categories", "values", "expected"),
    [
        (("1.0", "2.0", "a"), ["1.0", "2.0", "a", 2, 2.0, "3.0"], [1, 2, 3, 2, 2, 0]),
        (("1", "1.0", "1.00"), ["1", "1.0", "1.00", 1], [1, 2, 3, 1]),
        (("a  b", "c\xa0d", "c d"), ["a  b", "a b", "c\xa0d", "c d"], [1, 1, 2, 3]),
        (("1.0", "1.00"), ["1.0", "1.00"], [1, 2]),
    ],
)
def test_stored_categories_in_another_normal_form_keep_their_codes(categories, values, expected):
    column, X = Column("category", categories), make_object_column(values)
    assert_array_equal(read_column(X, column)[1], expected)
    (extended,) = extend_columns([column], InputData(X))
    assert len(extended.levels) == len(categories) + expected.count(0)


def test_unknown_text_does_not_match_similar_text():
    column, _ = read_column(make_object_column(["7", "1.1", "a", "b"]), categorical=[0])
    assert_array_equal(read_column(make_object_column(["07", "1.10"]), column)[1], [0, 0])


def test_numbers_for_text_column_raise(model):
    X = pd.DataFrame({"plan": pd.Categorical(["basic", "plus", "0"] * 40)})
    y = make_target(model, np.arange(120.0) % 3)
    model.fit(X, y)
    for numbers in (X.plan.cat.codes, X.plan.cat.codes.astype(float).astype(object)):
        with pytest.raises(ValueError, match="'plan' held text such as 'basic'"):
            model.predict(X.assign(plan=numbers))
    assert_array_equal(
        predict_outputs(model, X.assign(plan=np.nan)), predict_outputs(model, X.assign(plan=None))
    )
