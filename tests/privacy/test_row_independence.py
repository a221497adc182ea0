"""Under epsilon, changing one value changes only how its own row is read."""

import csv
import datetime
import io
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from sgbt import Feature, FederatedGBDTClassifier, FederatedGBDTRegressor
from sgbt.data.input_data import InputData
from sgbt.data.validation import convert_numbers_leniently, encode_labels_leniently
from sgbt.federated.client.dataset import load_client_dataset
from sgbt.federated.client.worker import ClientWorker
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from tests.federated.aggregators import record_queries

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROW_COUNT = 120
DATES = (datetime.date(2024, 1, 1), datetime.date(2024, 12, 31))
# Each declaration, with two CSV fields and the numbers or codes that they must be read as.
COLUMNS = {
    "number": ({"bounds": (0, 3)}, ["1.0", "2.5e0"], [1, 2.5]),
    "flag": ({"kind": bool}, ["TRUE", "false"], [1, 0]),
    "grade": ({"categories": [1, 2.5]}, ["1.0", "2.50"], [1, 2]),
    "bit": ({"categories": [0, 1]}, ["0", "1"], [1, 2]),
    "answer": ({"categories": [False, True]}, ["False", "True"], [1, 2]),
    "postcode": ({"categories": ["007", "010"]}, ["007", "010"], [1, 2]),
    "account": ({"categories": [2**60 + 1, 5]}, [str(2**60 + 1), str(2**60 + 2)], [1, 1]),
    "date": ({"bounds": DATES}, ["2024-01-31", "2024-07-01"], [1706659200e6, 1719792000e6]),
    "holiday": ({"categories": DATES}, ["2024/01/01", "2024/12/31"], [1, 2]),
    "time": (
        {"bounds": (datetime.time(0), datetime.time(23))},
        ["01:00:00", "10:00:00"],
        [3600e6, 36000e6],
    ),
}
FEATURES = [Feature(name, **declaration) for name, (declaration, _, _) in COLUMNS.items()]
FIELDS = {name: fields for name, (_, fields, _) in COLUMNS.items()}
FIELDS |= {"y": ["0.0", "1.0"], "weight": ["1", "0.50"]}
CSV_REPLACEMENTS = [
    *("?", "", " ", "True", "1", "0.5", "-1", "nan", "-inf", "1e999", "9" * 30, str(2**63)),
    *("2024-03-01", "2024-03-01T10:00:00+02:00", "12:30:00", "1,5", 'a"\nb', "é", "1+2j"),
]
OBJECT_REPLACEMENTS = [
    *("?", None, pd.NA, pd.NaT, np.nan, True, 0.5, 1 + 0j, 1j, b"\xff", "\ud800", 10**5000),
    *(Decimal("sNaN"), Decimal("1e999999999"), [1], [1, 2], {"a": 1}, np.ones(2), object()),
    *(np.timedelta64(1, "ns"), np.datetime64("300000-01-01"), datetime.date.max, pd.Period("2024")),
]


def read_with_pandas(text):
    return pd.read_csv(io.StringIO(text), parse_dates=["date", "holiday"])


def read_with_polars(text):
    return pl.read_csv(io.StringIO(text), infer_schema_length=None, try_parse_dates=True)


CSV_READERS = [read_with_pandas, read_with_polars]


def write_csv(columns):
    buffer = io.StringIO()
    csv.writer(buffer).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return buffer.getvalue()


@pytest.mark.parametrize("read_csv", CSV_READERS)
@pytest.mark.parametrize("replacement", CSV_REPLACEMENTS, ids=lambda text: text[:25])
def test_csv_field_does_not_change_other_rows(read_csv, replacement):
    frame = read_csv(write_csv({name: [*fields, replacement] for name, fields in FIELDS.items()}))
    table = InputData(frame).read_table(
        [feature.create_column() for feature in FEATURES], lenient=True
    )
    for index, (name, (_, _, expected)) in enumerate(COLUMNS.items()):
        assert_array_equal(table.get_column(index, slice(2)), expected, err_msg=name)
    assert_array_equal(encode_labels_leniently(frame["y"], 3, (0, 1))[:2], [0, 1])
    assert_array_equal(convert_numbers_leniently(frame["weight"], 3, "sample_weight")[:2], [1, 0.5])


def make_object_array(values):
    return np.fromiter(values, object)


@pytest.mark.parametrize("container", [list, make_object_array, pd.Series])
@pytest.mark.parametrize("replacement", OBJECT_REPLACEMENTS, ids=lambda value: type(value).__name__)
def test_object_does_not_change_other_rows(container, replacement):
    if container is pd.Series and isinstance(replacement, int) and replacement > 1:
        container = partial(pd.Series, dtype=object)
    values = container([replacement, 0, 1, 2**60 + 1])
    if isinstance(values, list):
        X = [[value] for value in values]
    else:
        X = values.to_frame() if isinstance(values, pd.Series) else values[:, None]
    classes = (0, 1, 2**60 + 1)
    for feature, expected in [
        (Feature(0, (0, 1)), [0, 1, 2.0**60]),
        (Feature(0, categories=classes), [1, 2, 3]),
        (Feature(0, DATES), [np.nan] * 3),
    ]:
        table = InputData(X).read_table([feature.create_column()], lenient=True)
        assert_array_equal(table.get_column(0, slice(1, None)), expected)
    assert_array_equal(convert_numbers_leniently(values, 4, "y")[1:], [0, 1, 2.0**60])
    assert_array_equal(encode_labels_leniently(values, 4, classes)[1:], [0, 1, 2])


@pytest.mark.parametrize("feature", [Feature(0, DATES), Feature(0, categories=DATES)])
def test_extreme_date_does_not_change_other_rows(feature):
    X = np.array([["2024-01-01"], ["300000-01-01"]], "datetime64[D]")
    table = InputData(X).read_table([feature.create_column()], lenient=True)
    assert table.get_column(0, slice(1)) == (1 if feature.categories else 1704067200e6)


def compute_response(query, frame, weight):
    """Return the total of ``query`` over the rows of ``frame``, without noise."""
    arguments = {"y": frame["y"], "sample_weight": weight}
    dataset = load_client_dataset(InputData(frame), arguments, query.loading_config)
    return ClientWorker(dataset).handle_query(query)


@pytest.mark.parametrize("seed", range(len(FIELDS)))
@pytest.mark.slow
def test_one_changed_value_changes_each_release_by_at_most_its_bound(seed, monkeypatch):
    read_csv = CSV_READERS[seed // 2 % 2]
    rng, log = np.random.default_rng(seed), record_queries(monkeypatch)
    columns = {name: rng.choice(fields, ROW_COUNT).tolist() for name, fields in FIELDS.items()}
    name, row = list(FIELDS)[seed], rng.integers(ROW_COUNT)
    settings = {"epsilon": 5.0, "features": FEATURES, "random_state": seed, "noise_seed": seed}
    if rng.random() < 0.5:
        settings |= {"n_estimators": 2, "max_depth": 2, "clipping_bound": 2.0}
    if seed % 2:
        model = FederatedGBDTRegressor(**settings, target_bounds=(0, 1))
    else:
        model = FederatedGBDTClassifier(**settings, classes=[0, 1])
    frame = read_csv(write_csv(columns))
    model.fit(frame, frame["y"], frame["weight"])
    releases = [query for query, _, _ in log if query.compute_noise_stddevs() is not None]
    assert releases
    # The bound is for adding or removing a row, so both versions are compared with its absence.
    weight = np.array(columns["weight"], dtype=float) * (np.arange(ROW_COUNT) != row)
    totals_without_row = [compute_response(query, frame, weight) for query in releases]
    for replacement in [columns[name][row], "?", *rng.choice(CSV_REPLACEMENTS, 2)]:
        columns[name][row] = replacement
        frame = read_csv(write_csv(columns))
        for query, total in zip(releases, totals_without_row, strict=True):
            change = (compute_response(query, frame, frame["weight"]) - total) / FIXED_POINT_SCALE
            for request, part in zip(query.requests, query.split_total(change), strict=True):
                assert np.linalg.norm(part) <= request.clipping_bound, (
                    request.purpose,
                    replacement,
                )


def test_private_model_predicts_equally_from_text_and_parsed_columns():
    text = write_csv({name: fields * 100 for name, fields in FIELDS.items()})
    unparsed, parsed = pd.read_csv(io.StringIO(text), dtype=str), read_with_polars(text)
    model = FederatedGBDTRegressor(
        epsilon=50.0, features=FEATURES[:6] + FEATURES[7:], target_bounds=(0, 1), noise_seed=0
    ).fit(unparsed, unparsed["y"])
    assert_array_equal(model.predict(unparsed), model.predict(parsed))
    assert model.score(parsed, parsed["y"]) > 0.9


@pytest.mark.parametrize(
    ("categories", "message"), [(["7", "007"], "'007' equals '7'"), (["a", "NaN"], "missing")]
)
def test_declared_categories_that_parse_equally_raise(categories, message):
    model = FederatedGBDTClassifier(
        epsilon=1.0, features=[Feature(0, categories=categories)], classes=[0, 1]
    )
    with pytest.raises(ValueError, match=message):
        model.fit([["x"], ["y"]], [0, 1])
