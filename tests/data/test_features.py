"""Containers, dtypes and values of X, on all four estimators."""

import datetime
import io
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.base import clone

from sgbt import load_model
from tests.helpers import make_mixed_frame, make_regression_data, make_target, predict_outputs


def fit_clone(model, X, y):
    return clone(model).fit(X, make_target(model, y))


def fit_and_predict(model, X, y):
    return predict_outputs(fit_clone(model, X, y), X)


def compute_holdout_score(model, X, y):
    """Fit on the first half of the rows, and return the score on the second half."""
    n_train, y = len(y) // 2, make_target(model, y)
    return clone(model).fit(X[:n_train], y[:n_train]).score(X[n_train:], y[n_train:])


def convert_to_polars(X):
    return pl.from_arrow(pa.Table.from_pandas(X))


FRAME_CONVERTERS = {
    "category": lambda X: X.astype(
        {"city": pd.CategoricalDtype(["Oslo", "unused", "Lima", "Kyiv"])}
    ),
    "nullable": lambda X: X.convert_dtypes(),
    "arrow-backed": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda X: X.astype(object),
    "object array": lambda X: X.to_numpy(),
    "lists": lambda X: X.to_numpy().tolist(),
    "mixed missing markers": lambda X: X.assign(
        city=pd.Series(
            [
                [None, np.nan, pd.NA, ""][row_index % 4] if pd.isna(city) else city
                for row_index, city in enumerate(X.city)
            ],
            dtype=object,
        )
    ),
    "arrow": pa.Table.from_pandas,
    "polars": convert_to_polars,
    "polars category": lambda X: convert_to_polars(X).cast({"city": pl.Categorical}),
    "polars enum": lambda X: convert_to_polars(X).cast({"city": pl.Enum(["Lima", "Oslo", "Kyiv"])}),
}


@pytest.mark.parametrize("kind", FRAME_CONVERTERS)
@pytest.mark.slow
def test_model_is_independent_of_frame_type(model, kind):
    X, y = make_mixed_frame()
    assert_array_equal(
        fit_and_predict(model, FRAME_CONVERTERS[kind](X), y), fit_and_predict(model, X, y)
    )


@pytest.mark.parametrize(
    "column",
    [[1.0, 2.0, np.nan], ["a", "b", None], pd.array([True, False, None])],
    ids=["number", "text", "boolean"],
)
@pytest.mark.parametrize("targets", [[0, 1, 1], [1, 0, 1]])
def test_missing_value_direction_is_learned(model, column, targets):
    index = np.arange(300) % 3
    X = pd.DataFrame(
        {"x": pd.Series(column)[index].reset_index(drop=True), "empty": None, "nan": np.nan}
    )
    y = np.array(targets)[index]
    assert clone(model).set_params(max_depth=1).fit(X, y).score(X, y) > 0.99


def test_unseen_category_and_missing_value_follow_documented_rule(model):
    X, y = make_mixed_frame()
    model, rows = fit_clone(model, X, y), X[:20]
    # The effects are -2 for a missing city, -1 for Lima and 2 for Kyiv. Quito is unseen.
    missing, lowest, unseen, highest = (
        predict_outputs(model, rows.assign(city=city)).reshape(len(rows), -1)[:, -1].mean()
        for city in (None, "Lima", "Quito", "Kyiv")
    )
    assert missing <= lowest < unseen <= highest
    missing_outputs, median_outputs = (
        predict_outputs(model, rows.assign(a=value)) for value in (np.nan, X.a.median())
    )
    assert np.median(np.abs(missing_outputs - median_outputs)) < 0.2


def test_row_prediction_is_independent_of_container(model):
    X, y = make_mixed_frame()
    model = fit_clone(model, X.astype({"city": "category"}), y)
    expected = predict_outputs(model, X)
    assert_array_equal(predict_outputs(model, FRAME_CONVERTERS["category"](X)), expected)
    for row in (0, X.b.isna().idxmax(), X.city.isna().idxmax()):
        values = {
            name: [None if pd.isna(value) else value]
            for name, value in X.astype(object).iloc[row].items()
        }
        for single_row in (pd.DataFrame(values), pl.DataFrame(values), pa.table(values)):
            assert_array_equal(predict_outputs(model, single_row), expected[[row]])


@pytest.mark.slow
def test_high_cardinality_column_improves_score_and_unique_id_preserves_it(model):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(7000, size=100_000), rng.normal(size=100_000)
    X, y = (
        pd.DataFrame({"x": x, "level": np.char.add("L", codes.astype(str))}),
        x + rng.normal(size=7000)[codes],
    )
    model.set_params(n_estimators=8)
    if "min_samples_leaf" in model.get_params():
        # Most categories have fewer rows than the default min_samples_leaf.
        model.set_params(min_samples_leaf=1)
    categorical_score = compute_holdout_score(model, X, y)
    assert categorical_score > compute_holdout_score(model, X[["x"]], y) + 0.1
    assert (
        compute_holdout_score(
            model, X.assign(id=np.char.add("r", np.arange(len(y)).astype(str))), y
        )
        > categorical_score - 0.01
    )


@pytest.mark.parametrize(
    ("values", "value_pattern"),
    [
        ([1, 2.5, "tall"] * 20, "tall"),
        ([*map(str, range(58)), "?", "?"], r"\?"),
        (["1,5", "2,25"] * 30, "1,5"),
        (["2024-05-01", "2024-05-02"] * 30, "2024-05-01"),
    ],
)
def test_numeric_text_raises_unless_declared_categorical(model, values, value_pattern):
    X, y = (
        pd.DataFrame({"size": pd.Series(values, dtype=object), "text": ["a", "b"] * 30}),
        np.arange(60.0) % 2,
    )
    with pytest.raises(ValueError, match=f"'size'.*{value_pattern}.*categorical_features"):
        fit_clone(model, X, y)
    assert np.isfinite(fit_and_predict(model.set_params(categorical_features=["size"]), X, y)).all()


def test_changed_column_type_raises_value_error(model):
    X, y = make_mixed_frame()
    for value in ("many", pd.Timestamp("2024-01-01")):
        with pytest.raises(ValueError, match="'a' held numbers"):
            fit_clone(model, X, y).predict(X.assign(a=value))


def test_predictions_are_independent_of_time_zone_and_unit(model):
    seconds = np.random.default_rng(0).integers(10**5, size=300)
    timestamps = pd.Series(pd.to_datetime(1_700_000_000 + seconds, unit="s", utc=True)).mask(
        seconds % 17 == 0
    )
    X, y = (
        pd.DataFrame({"when": timestamps, "wait": pd.to_timedelta(seconds[::-1], unit="s")}),
        1.0 * seconds + seconds[::-1],
    )
    model = fit_clone(model, X, y)
    X_other_units = pd.DataFrame(
        {
            "when": timestamps.dt.tz_convert("Asia/Tokyo").dt.as_unit("s"),
            "wait": X.wait.dt.as_unit("ms"),
        }
    )
    for equivalent in (
        X_other_units,
        convert_to_polars(X_other_units),
        pa.Table.from_pandas(X_other_units),
        X_other_units.astype(object),
    ):
        assert_array_equal(predict_outputs(model, equivalent), predict_outputs(model, X))
    assert model.score(X, make_target(model, y)) > 0.85


def test_dates_are_instants_at_midnight(model):
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(day) for day in range(100)]
    model = fit_clone(model, pl.DataFrame({"day": days}), np.arange(100.0))
    assert_array_equal(
        *(
            predict_outputs(model, pd.DataFrame({"day": dates}))
            for dates in (days, pd.to_datetime(days))
        )
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: 1.7e9 + 1e-3 * x,
        lambda x: 1e-12 * x,
        lambda x: np.where(np.abs(x) > 2.2, x * np.inf, x),
    ],
    ids=["offset", "tiny", "infinite"],
)
def test_score_is_independent_of_feature_scale(model, transform):
    X, y = make_regression_data(1200)
    assert compute_holdout_score(model, transform(X), y) == pytest.approx(
        compute_holdout_score(model, X, y), abs=0.02
    )


@pytest.mark.parametrize(
    "transform", [lambda X: X.iloc[:, ::-1], lambda X: X.iloc[:, 1:], lambda X: X.assign(extra=1)]
)
def test_mismatched_columns_raise_scikit_learn_error(model, transform):
    X, y = make_mixed_frame()
    with pytest.raises(ValueError, match="feature names should match"):
        fit_clone(model, X, y).predict(transform(X))


def test_special_characters_in_column_names_are_saved(model, tmp_path):
    X, y = make_mixed_frame()
    X.columns = ["a[0]", "b, c", "温度", 'say "$x$"', "<\n>"]
    model = fit_clone(model, X, y)
    model.save_model(tmp_path / "model.json")
    loaded = load_model(tmp_path / "model.json")
    assert list(loaded.feature_names_in_) == list(X.columns)
    assert_array_equal(predict_outputs(loaded, X), predict_outputs(model, X))


def make_memory_map(X, directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r")


ARRAY_CONVERTERS = {
    "csr": lambda X, _: scipy.sparse.csr_matrix(X),
    "csc": lambda X, _: scipy.sparse.csc_array(X),
    "coo": lambda X, _: scipy.sparse.coo_array(X.astype(np.int8)),
    "float32": lambda X, _: X.astype(np.float32),
    "float16": lambda X, _: X.astype(np.float16),
    "int8": lambda X, _: X.astype(np.int8),
    "fortran": lambda X, _: np.asfortranarray(X),
    "read-only and memory-mapped": make_memory_map,
}


@pytest.mark.parametrize("kind", ARRAY_CONVERTERS)
def test_model_is_independent_of_array_format(model, kind, tmp_path):
    X, y = make_regression_data(2500)
    X = (2 * X).round()
    X_converted, model = (
        ARRAY_CONVERTERS[kind](X.copy(), tmp_path),
        model.set_params(categorical_features=[2], n_estimators=5),
    )
    assert_array_equal(fit_and_predict(model, X_converted, y), fit_and_predict(model, X, y))
    assert_array_equal(
        X_converted.toarray() if scipy.sparse.issparse(X_converted) else X_converted, X
    )


CSV_WRITERS = {
    "crlf": lambda X: X.to_csv(index=False, lineterminator="\r\n"),
    "quoted": lambda X: X.to_csv(index=False, quoting=1),
    "byte order mark": lambda X: "\ufeff" + X.to_csv(index=False),
    "decomposed accents": lambda X: unicodedata.normalize("NFD", X.to_csv(index=False)),
    "upper-case booleans": lambda X: (
        X.to_csv(index=False).replace("True", "TRUE").replace("False", "FALSE")
    ),
    "no-break space": lambda X: X.to_csv(index=False).replace(" ", "\xa0", 20),
    "padded": lambda X: X.assign(city=X.city + " ").to_csv(index=False),
}


@pytest.mark.parametrize("dialect", CSV_WRITERS)
@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
@pytest.mark.slow
def test_model_is_independent_of_csv_dialect(model, dialect, read_csv):
    X, y = make_mixed_frame()
    X["city"] = X.city.replace("Lima", "São Tomé")
    X_parsed, model = (
        read_csv(io.BytesIO(CSV_WRITERS[dialect](X).encode())),
        model.set_params(n_estimators=5),
    )
    assert_array_equal(
        predict_outputs(fit_clone(model, X_parsed, y), X), fit_and_predict(model, X, y)
    )


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
@pytest.mark.parametrize(("options", "column"), [({"na_rep": "?"}, "b"), ({"decimal": ","}, "a")])
def test_ambiguous_csv_error_names_column(model, read_csv, options, column):
    X, y = make_mixed_frame()
    with pytest.raises(ValueError, match=f"Column '{column}'"):
        fit_clone(model, read_csv(io.BytesIO(X.to_csv(index=False, **options).encode())), y)


def test_oversized_input_raises_value_error(model):
    for shape in [(10**9, 2), (2, 10**6)]:
        with pytest.raises(ValueError, match="the limits are"):
            model.fit(np.broadcast_to(0.0, shape), [0, 1])


@pytest.mark.parametrize(
    ("categories", "equivalent"),
    [
        ([0.1, 0.2], np.float32([0.1, 0.2])),
        ([False, True], ["False", "True"]),
        (pd.to_datetime([1, 2], unit="D"), pd.Categorical(pd.to_datetime([1, 2], unit="D"))),
        ([2**60, 2**60 + 1], pd.array([2**60, 2**60 + 1, None], dtype="Int64")),
        (["007", "010"], [7, 10]),
    ],
    ids=["float32", "boolean", "dates", "large integers", "leading zeros"],
)
def test_category_matches_across_dtypes(model, categories, equivalent):
    X = pd.DataFrame({"x": pd.Series(categories).repeat(50)})
    model = fit_clone(model.set_params(categorical_features=["x"]), X, np.arange(100.0))
    assert_array_equal(
        predict_outputs(model, pd.DataFrame({"x": equivalent}))[:2], predict_outputs(model, X[::50])
    )
