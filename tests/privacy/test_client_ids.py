import io
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from sgbt import Feature
from sgbt.federated.client.ids import index_clients
from tests.helpers import make_classification_data, make_federated_classifier

X, Y = make_classification_data()
IDS = np.arange(len(X)) // 2
UNUSABLE_IDS = [None, np.nan, np.inf, pd.NA, pd.NaT, "", " ", "?", "nan", {}, Decimal("sNaN")]


def compute_indices(client_ids):
    return index_clients(client_ids, len(client_ids), "client_ids")[0].tolist()


def read_csv_column(fields):
    text = "id,other\n" + "".join(f"{cell},0\n" for cell in fields)
    return pd.read_csv(io.StringIO(text))["id"]


def fit_model(client_ids, sample_weight=None, **parameters):
    features = [Feature(index, (-4, 4)) for index in range(2)]
    model = make_federated_classifier(
        epsilon=3.0, features=features, classes=[0, 1], noise_seed=0, n_estimators=2, **parameters
    )
    return model.fit(X, Y, sample_weight, client_ids=client_ids)


def test_masked_id_is_missing():
    assert compute_indices(np.ma.array([5, 6, 7], mask=[0, 1, 0])) == [0, -1, 1]


def test_spellings_of_one_id_are_one_client():
    spellings = [1, 1.0, "1", "1.0", " 01 ", True, "True", np.float32(1), Decimal("1.00"), b"1"]
    assert compute_indices(spellings) == [0] * len(spellings)


def test_distinct_ids_of_any_type_are_distinct_clients():
    ids = [
        2**63,
        2**63 + 1,
        str(2**63 + 2),
        10**400,
        0.5,
        "1_23",
        "12_3",
        "a",
        "A",
        "1e999",
        "2e999",
    ]
    ids += [[1, 2], {"a": 1}, (1, "x"), uuid.UUID(int=5), pd.Timestamp("2020-01-01"), 1j]
    ids += [b"\xff", b"\x00\x01"]
    indices = compute_indices(ids * 2)
    assert indices[: len(ids)] == indices[len(ids) :]
    assert sorted(indices[: len(ids)]) == list(range(len(ids)))


@pytest.mark.parametrize(
    "make_column", [lambda ids: pd.Series(ids, dtype="Int64"), pl.Series, pa.array]
)
def test_null_does_not_merge_large_integer_ids(make_column):
    assert compute_indices(make_column([2**60, 2**60 + 1, None])) == [0, 1, -1]


@pytest.mark.parametrize("seed", range(40))
def test_changing_one_csv_field_preserves_other_client_indices(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.integers(15, size=40)
    fields = [rng.choice(["{}", "{:03d}", "{}.0"][: 1 + seed % 3]).format(n) for n in numbers]
    changed = rng.choice(["?", "", "x", "2.5", "True", "NA", "1e400", "-inf", "9" * 30])
    indices = compute_indices(read_csv_column([*fields, changed]))[:-1]
    expected = np.unique(numbers, return_inverse=True)[1]
    assert_array_equal(np.unique(indices, return_inverse=True)[1], expected)


@pytest.mark.parametrize("parameters", [{}, {"cohort_size": 50}], ids=str)
def test_row_without_id_contributes_nothing(parameters):
    client_ids, weight = IDS.astype(object), np.ones(len(X))
    for index, unusable_id in enumerate(UNUSABLE_IDS):
        client_ids[2 * index], weight[2 * index] = unusable_id, 0
    with pytest.warns(UserWarning, match=f"{len(UNUSABLE_IDS)} rows lack a usable client id"):
        model = fit_model(client_ids, **parameters)
    expected = fit_model(IDS, weight, **parameters)
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
    assert (model.privacy_report_, model.history_) == (expected.privacy_report_, expected.history_)


def test_row_without_id_is_used_under_row_privacy():
    model, expected = (fit_model(ids, privacy_unit="row") for ids in ([None, *IDS[1:]], IDS))
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_without_any_usable_id_does_not_raise():
    assert np.isfinite(fit_model([None] * len(X)).predict_proba(X)).all()


def test_position_is_independent_of_other_clients():
    ids = np.arange(40) // 4
    positions = index_clients(ids, 40, "client_ids")[1]
    changed_positions = index_clients(np.where(ids == 0, 99, ids), 40, "client_ids")[1]
    assert len(set(positions)) == 40
    assert (changed_positions == positions).tolist() == (ids != 0).tolist()
