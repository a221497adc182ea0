"""The calendar parts of date columns. pandas' ``dt`` accessors are the oracle."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt import SGLBClassifier, SGLBRegressor, io, load_model
from sgbt.data.input_data import InputData, extend_columns
from sgbt.data.table import Column
from sgbt.preprocessing.calendar_encoding import CalendarEncoding, select_calendar_encodings
from sgbt.serialization import model_schema
from sgbt.serialization.conversion import encode_state, unpack_state
from sgbt.serialization.encoding import decode_struct

PARTS = ["hour", "day_of_week", "day", "month", "day_of_year"]


def read_dates(X):
    inputs = InputData(X)
    columns = inputs.infer_columns(set())
    return inputs.read_table(columns).get_column(0, slice(None)), columns[0].time_zone or "UTC"


def make_dates(periods, freq="D", start="2020-01-01", tz=None):
    return pd.DataFrame({"date": pd.date_range(start, periods=periods, freq=freq, tz=tz)})


def make_regressor(**parameters):
    defaults = {"n_chains": 1, "early_stopping": False, "n_estimators": 40, "learning_rate": 0.3}
    return SGLBRegressor(**defaults | parameters, random_state=0, n_jobs=1)


def get_weekend_target(X):
    return (X["date"].dt.day_of_week > 4).to_numpy(float)


def get_parts(model):
    return {encoding.part for chain in model.chains for encoding in chain.encodings}


@pytest.fixture(scope="module")
def weekend_fit():
    X = make_dates(200, tz="America/New_York").assign(x=np.random.default_rng(0).normal(size=200))
    return make_regressor().fit(X, get_weekend_target(X)), X


@pytest.mark.parametrize(
    "time_zone",
    [
        None,
        "UTC",
        "America/New_York",
        "Australia/Lord_Howe",
        "Asia/Kathmandu",
        "-03:30",
        "dateutil/Asia/Tokyo",
    ],
)
@pytest.mark.parametrize("dtype", [None, object])
def test_parts_equal_pandas_accessors(time_zone, dtype):
    random_times = np.random.default_rng(0).integers(-2 * 10**15, 2 * 10**15, 2000).astype("M8[us]")
    boundaries = np.array(["NaT", "1969-12-31T23:59:59.999999", "1970", "2024-12-31"], "M8[us]")
    transitions = pd.date_range("2024-03-09", "2024-04-08", freq="29min", unit="us")
    dates = pd.Series(np.concatenate([random_times, boundaries, transitions]))
    if time_zone:
        dates = dates.dt.tz_localize("UTC").dt.tz_convert(time_zone)
    instants, name = read_dates(dates.astype(dtype or dates.dtype).to_frame())
    for part in PARTS:
        values = CalendarEncoding(0, part, name).encode_values(instants)
        assert_array_equal(values, getattr(dates.dt, part), err_msg=part)


@pytest.mark.parametrize("convert_frame", [pl.from_pandas, pa.table])
def test_time_zone_is_read_from_any_frame(convert_frame):
    assert read_dates(convert_frame(make_dates(3, tz="Europe/Oslo")))[1] == "Europe/Oslo"


def test_mixed_offsets_keep_local_dates():
    dates = make_dates(365, tz="Europe/Oslo")["date"]
    X = [[datetime.datetime.fromisoformat(date.isoformat())] for date in dates]
    instants, name = read_dates(X)
    assert_array_equal(CalendarEncoding(0, "day", name).encode_values(instants), dates.dt.day)


def test_extreme_dates_have_valid_parts():
    instants, _ = read_dates(np.array([["0001-01-01"], ["9999-12-31"], ["200000"]], "M8[D]"))
    months = CalendarEncoding(0, "month", "Asia/Tokyo").encode_values(instants)
    assert_array_equal(months, [1, 12, 1])


@pytest.mark.parametrize(
    ("X", "expected"),
    [
        (make_dates(30, "h"), []),
        (make_dates(48, "h"), ["hour"]),
        (make_dates(9), []),
        (make_dates(14), ["day_of_week"]),
        (make_dates(500, tz="Europe/Oslo"), ["day_of_week", "day"]),
        (make_dates(730), PARTS[1:]),
        (make_dates(24, "ME"), ["month"]),
        (make_dates(50, "YS"), []),
        (pd.concat([make_dates(14), make_dates(1, start="1900-01-01")]), ["day_of_week"]),
    ],
)
def test_only_recurring_parts_are_selected(X, expected):
    instants, time_zone = read_dates(X)
    encodings = select_calendar_encodings(0, instants, np.zeros(len(instants)), time_zone, ())
    assert [item.part for item in encodings] == expected


@pytest.mark.parametrize(
    ("part", "freq", "threshold"),
    [("hour", "h", 8), ("day_of_week", "D", 4), ("day", "D", 25), ("month", "MS", 9)],
)
def test_pattern_is_predicted_for_future_dates(part, freq, threshold):
    X = make_dates(400, freq, "1969-06-01", "Europe/Oslo")
    y = (getattr(X["date"].dt, part) > threshold).to_numpy(float)
    assert_allclose(make_regressor().fit(X[:300], y[:300]).predict(X[300:]), y[300:], atol=0.1)


def test_default_classifier_predicts_future_weekends_and_missing_dates():
    X = make_dates(300).mask(np.arange(300)[:, None] % 10 == 0)
    y = np.where(X["date"].isna(), 2, get_weekend_target(X))
    model = SGLBClassifier(random_state=0, n_jobs=1).fit(X[:200], y[:200])
    assert_array_equal(model.predict(X[200:]), y[200:])


def test_rows_that_differ_only_in_a_part_are_not_merged():
    X = make_dates(700)
    model = make_regressor(max_bins=8, n_estimators=1, max_depth=1)
    root, left, right = io.to_table(model.fit(X, get_weekend_target(X)))
    assert (root["feature"], root["part"], root["threshold"]) == ("date", "day_of_week", 4.5)
    assert (left["cover"], right["cover"]) == (500, 200)


def test_monotone_date_has_no_parts():
    X = make_dates(200)
    model = make_regressor(monotonic_cst=[1], n_chains=2)
    model.fit(X, get_weekend_target(X) + np.random.default_rng(0).normal(size=200))
    assert not get_parts(model.model_)
    assert not get_parts(model.calibration_.distribution_model.residual_model.scale_model)
    assert (np.diff(model.predict(X)) >= 0).all()


def test_warm_start_equals_single_fit(weekend_fit):
    expected, X = weekend_fit
    model = make_regressor(n_estimators=10, warm_start=True).fit(X, get_weekend_target(X))
    model.set_params(n_estimators=40).fit(X, get_weekend_target(X))
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-6)


def test_warm_start_keeps_and_adds_parts():
    X = make_dates(200).assign(label=["a", "b"] * 100)
    y = get_weekend_target(X)
    model = make_regressor(warm_start=True).fit(X[:9], y[:9])
    assert not any(node["part"] for node in io.to_table(model))
    model.set_params(n_estimators=80).fit(X, y)
    assert "'date'.day_of_week" in io.to_text(model, max_trees=None)
    model.set_params(n_estimators=120).fit(X[3:13], 2 * y[3:13])
    assert "day_of_week" in {node["part"] for node in io.to_table(model) if node["tree"] >= 80}


def test_warm_start_records_a_missing_time_zone():
    [column] = extend_columns([Column("instant")], InputData(make_dates(3, tz="Europe/Oslo")))
    assert column.time_zone == "Europe/Oslo"


def test_explanations_are_attributed_to_the_date_column(weekend_fit):
    model, X = weekend_fit
    contributions = model.predict_contributions(X)
    assert_allclose(contributions.sum(axis=1), model.predict(X), atol=1e-9)
    assert_allclose(contributions[:, 0], get_weekend_target(X) - 2 / 7, atol=0.05)
    assert model.feature_importances_[0] > 0.95
    assert "if 'date'.day_of_week <= 4.5" in io.to_text(model)


def test_prediction_uses_training_time_zone(weekend_fit):
    model, X = weekend_fit
    converted = X.assign(date=X["date"].dt.tz_convert("Pacific/Honolulu"))
    assert_array_equal(model.predict(converted), model.predict(X))


def test_mixing_naive_and_local_times_warns(weekend_fit):
    model, X = weekend_fit
    X_naive = X.assign(date=X["date"].dt.tz_localize(None))
    with pytest.warns(UserWarning, match=r"'date'.*tz_localize\('America/New_York'\)"):
        model.predict(X_naive)
    with pytest.warns(UserWarning, match=r"'date'.*tz_localize\(None\)"):
        make_regressor().fit(X_naive, get_weekend_target(X)).predict(X)


def test_serialization_preserves_parts(weekend_fit, tmp_path):
    model, X = weekend_fit
    model.save_model(tmp_path / "model.json")
    for loaded in (
        load_model(tmp_path / "model.json"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert loaded.model_.columns[0].time_zone == "America/New_York"
        assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"column": 1}, "column must be the index of a date column"),
        ({"part": "century"}, "century"),
        ({"part": None}, "exactly one encoding"),
        ({"time_zone": "Europe"}, "time_zone must be .* got Europe"),
        ({"time_zone": "+99:00"}, "time_zone must be"),
    ],
)
def test_invalid_stored_encoding_raises_value_error(weekend_fit, fields, message):
    state = encode_state(vars(weekend_fit[0]))
    state["model"]["chains"][0]["encodings"][0].update(fields)
    with pytest.raises(ValueError, match=message):
        unpack_state(decode_struct(state, model_schema.FittedState), is_classifier=False)


def test_xgboost_export_raises_only_if_trees_use_dates(weekend_fit):
    export_model, (model, X) = io.to_xgboost, weekend_fit
    with pytest.raises(ValueError, match=r"'date'.*day of the week"):
        export_model(model)
    X = X.assign(label=np.where(X["x"] > 0, "a", "b"), x=0.0)
    model = make_regressor(n_estimators=2, max_depth=1).fit(X, 1.0 * (X["label"] == "a"))
    assert export_model(model) is not None
