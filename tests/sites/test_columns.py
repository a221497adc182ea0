"""The checks before training, and the declarations that they use."""

import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from sgbt import Feature
from sgbt.federated import SitePolicy, check_rows
from sgbt.federated.options import convert_features
from tests.helpers import make_federated_classifier
from tests.sites.deployment import (
    LABELS,
    PRIVATE,
    SITE_INDICES,
    InProcessTransport,
    X,
    fit_on_sites,
)


def make_model(**parameters):
    return make_federated_classifier(n_estimators=1, max_depth=3, **parameters)


def create_transport(change_table=lambda table: table, change_labels=lambda labels: labels):
    transport = InProcessTransport()
    table, labels = transport.tables[1]
    transport.tables[1] = change_table(table), change_labels(labels)
    return transport


def test_columns_match_by_name_and_absent_ones_are_missing(tmp_path):
    transport = create_transport(lambda table: table.assign(extra="x")[["extra", "flag", "c", "b"]])
    transport.tables[2] = pl.from_pandas(transport.tables[2][0]), transport.tables[2][1]
    with pytest.warns(UserWarning, match=r"'site 1' lacks.*\['a', 'city'\]"):
        model = fit_on_sites(make_model(), transport, tmp_path)
    pooled = X.copy()
    pooled.loc[SITE_INDICES == 1, ["a", "city"]] = None
    expected = make_model().fit(pooled, LABELS, client_ids=SITE_INDICES)
    assert list(model.feature_names_in_) == list(X)
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


def test_site_neither_names_nor_reads_a_column_that_is_not_allowed(tmp_path):
    transport = InProcessTransport()
    transport.start_site(1, 1, policy=SitePolicy(allowed_columns=["b", "c", "city", "flag"]))
    with pytest.warns(UserWarning, match=r"'site 1'.*does not allow.*\['a'\]"):
        model = fit_on_sites(make_model(), transport, tmp_path)
    assert b'"a"' not in transport.log[0][1][1]
    expected = make_model().fit(X.assign(a=X.a.where(SITE_INDICES != 1)), LABELS)
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize(
    ("changes", "parameters", "expected_message"),
    [
        (
            {"change_table": lambda table: table.assign(a="text")},
            {},
            r"'a' as different types: 'category' at \['site 1'\], 'number' at \['site 0', 's",
        ),
        (
            {"change_table": lambda table: table.assign(city=table.city.str.lower())},
            {},
            r"category of 'city' differently: '\w+' at \[.*'site 2'\], '\w+' at \['site 1'\]",
        ),
        (
            {"change_labels": np.strings.capitalize},
            {},
            r"label of y differently: 'High' at \['site 1'\], 'high' at \['site 2'\]",
        ),
        (
            {"change_labels": lambda labels: 1 * (labels == "high")},
            {},
            r"y with different types:.* \d at \['site 1'\]",
        ),
        ({"change_table": lambda table: table.to_numpy()}, {}, r"\['site 1'\] have no column n"),
        ({"change_table": lambda table: table.add_prefix("x")}, {}, "'site 1'.*none of the run's"),
        (
            {"change_table": lambda table: table.iloc[:, ::-1]},
            {"features": [Feature(0)]},
            "features refers to columns by position",
        ),
    ],
)
def test_conflict_names_site_and_corrected_run_succeeds(
    changes, parameters, expected_message, tmp_path
):
    model, transport = make_model(**parameters), create_transport(**changes)
    with pytest.raises(ValueError, match=expected_message):
        fit_on_sites(model, transport, tmp_path)
    transport.tables = InProcessTransport().tables
    assert fit_on_sites(model, transport, tmp_path).classes_.tolist() == ["high", "low"]


def test_categories_that_one_site_tells_apart_are_no_conflict(tmp_path):
    cities = ["Oslo", "oslo"] * 300
    transport = create_transport(lambda table: table.assign(city=cities[: len(table)]))
    model = fit_on_sites(make_model(), transport, tmp_path)
    assert {"Oslo", "oslo"} <= set(model.model_.columns[3].levels)


def test_resumed_run_keeps_its_columns_when_sites_gain_one(tmp_path):
    transport = InProcessTransport()
    expected = fit_on_sites(make_model(), transport, tmp_path).predict_proba(X)
    for index, (table, labels) in transport.tables.items():
        transport.tables[index] = table.assign(new=1.0).iloc[:, ::-1], labels
    assert_array_equal(fit_on_sites(make_model(), transport, tmp_path).predict_proba(X), expected)


def test_declared_column_of_no_site_raises_before_any_query(tmp_path):
    transport = InProcessTransport()
    model = make_model(**PRIVATE | {"features": [Feature("A", (0, 1))]})
    with pytest.raises(ValueError, match=r"No site has or allows the columns \['A'\]"):
        fit_on_sites(model, transport, tmp_path)
    assert len(transport.log) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_private_site_logs_its_mismatches_locally_and_joins(tmp_path, caplog):
    transport = create_transport(lambda table: table.assign(a="secret"), np.strings.capitalize)
    fit_on_sites(make_model(**PRIVATE), transport, tmp_path)
    assert "site 1: Column 'a'" in caplog.text
    assert "site 1: y" in caplog.text
    for _, replies in transport.log[1:]:
        assert len({reply.partition(b"\n")[0] for reply in replies.values()}) == 1


def test_check_rows_describes_each_mismatch():
    table = pd.DataFrame({"age": [30, None, "old", 200], "sex": ["f", "F", None, "m"], "note": ""})
    features = [
        {"column": "age", "bounds": [0, 100]},
        {"column": "sex", "categories": ["f", "m"]},
        Feature("smoker", kind=bool),
    ]
    assert check_rows(
        table, ["no", "No", "No", "yes"], features=features, classes=["no", "yes"]
    ) == [
        "Column 'age': 1 of 4 rows are not numbers, and count as missing. The first is row 2.",
        "Column 'age': 1 of 4 rows are outside the bounds, and are clipped. The first is row 3.",
        "Column 'sex': 1 of 4 rows have a category that is not declared. The first is row 1.",
        "Column 'smoker' is absent, so all of its values count as missing.",
        "y: 2 of 4 rows have no label among ['no', 'yes'], and are left out. The first is row 1.",
    ]
    assert (
        check_rows(np.ones((2, 1)), [1, 2], features=[Feature(0, (0, 1))], target_bounds=(0, 2))
        == []
    )


def test_features_are_converted_from_json():
    declarations = json.loads(
        '[{"column": "age", "bounds": [0, 100], "kind": "int"},'
        ' {"column": "visit", "bounds": ["2020-01-01", "2021-01-01"]},'
        ' {"column": 2, "categories": ["f", "m"]}]'
    )
    assert convert_features([*declarations, Feature("x")]) == (
        Feature("age", (0, 100), int),
        Feature("visit", (datetime.datetime(2020, 1, 1), datetime.datetime(2021, 1, 1))),
        Feature(2, categories=["f", "m"]),
        Feature("x"),
    )


@pytest.mark.parametrize(
    ("declaration", "expected_message"),
    [
        ({"column": "a", "bound": [0, 1]}, "any of.*'bounds'.*got.*'bound'"),
        ({"bounds": [0, 1]}, "the key 'column'"),
        ("a", "must be a Feature"),
        ({"column": "a", "kind": "text"}, "kind must be"),
        ({"column": "a", "bounds": ["low", "high"]}, "bounds must be"),
    ],
)
def test_invalid_declaration_raises_value_error(declaration, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        convert_features([declaration])
