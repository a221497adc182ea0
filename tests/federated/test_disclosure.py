"""Limits on what a fit without ``epsilon`` discloses about small sets of rows."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt import Feature, ReportFormat
from sgbt.data.dataset import Dataset
from sgbt.data.table import Column, MatrixTable
from sgbt.federated import messages, sketches
from sgbt.federated.client.support import compute_split_excess, find_counted_rows
from sgbt.preprocessing.binning import FeatureBins
from sgbt.tree.layout import HistogramLayout
from tests.federated.aggregators import record_queries
from tests.helpers import (
    make_federated_classifier,
    make_federated_regressor,
    make_mixed_frame,
    make_regression_data,
)

PER_NODE_FEATURES = [Feature(index, (-3, 9), n_questions=30) for index in range(4)]
SETTINGS = {
    "default": {},
    "symmetric": {"grow_policy": "symmetric"},
    "clipped": {"clipping_bound": 50.0, "report": ReportFormat(per_node_difference=True)},
    "first order": {"report": ReportFormat(second_order=False)},
    "per-node thresholds": {"features": PER_NODE_FEATURES},
    "cohorts": {"cohort_size": 150, "alpha": 0.5},
    "pipelined": {"pipelined": True, "subsample": 0.7, "random_strength": 1.0},
}


def make_visits(seed):
    """Return 200 clients of 3 rows, and one of 50 rows with extreme features and targets."""
    X, y = make_regression_data(650, seed=seed)
    client_ids = np.append(np.arange(600) // 3, np.full(50, 200))
    X[600:, 0] += 6
    X[600:, 1] = np.nan
    X[:600:40, 1] = np.nan
    y[600:] += 30
    return X, y, client_ids


def find_leaf_rows(model, X):
    return [np.flatnonzero(tree == leaf) for tree in model.apply(X).T for leaf in np.unique(tree)]


def find_requests(log, request_type):
    """Return each recorded request of this type with its total."""
    return [
        (request, part)
        for query, _, total in log
        for request, part in zip(query.requests, query.split_total(total), strict=True)
        if isinstance(request, request_type)
    ]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", SETTINGS)
def test_every_leaf_has_min_samples_leaf_rows_of_several_clients(name, seed):
    X, y, client_ids = make_visits(seed)
    weights = np.random.default_rng(seed).uniform(1, 40, len(y))
    model = make_federated_regressor(n_estimators=4, max_depth=5, **SETTINGS[name])
    leaves = find_leaf_rows(model.fit(X, y, weights, client_ids=client_ids), X)
    assert min(np.bincount(client_ids[rows]).clip(max=5).sum() for rows in leaves) >= 10
    assert len(leaves) > 4 * 3


def test_every_bin_has_min_samples_leaf_rows_of_several_clients(monkeypatch):
    log = record_queries(monkeypatch, includes_calibration=False)
    X, y, client_ids = make_visits(0)
    make_federated_regressor(n_estimators=1).fit(X, y, client_ids=client_ids)
    for values, bins in zip(X.T, log[-1][0].config.bins, strict=True):
        indices = bins.assign_bins(values)
        supports = [
            np.bincount(client_ids[indices == index]).clip(max=5).sum()
            for index in range(bins.n_bins)
        ]
        assert min(supports) >= 10
        assert len(supports) > 20


def test_split_excess_matches_a_loop_over_candidates():
    rng = np.random.default_rng(0)
    layout = HistogramLayout({0: FeatureBins(np.arange(5.0), 6), 1: FeatureBins(np.arange(3.0), 1)})
    values, groups = rng.uniform(-1, 6, (2, 90)), np.arange(90) % 7
    values[0, rng.random(90) < 0.3] = np.nan
    binned = np.stack(
        [bins.assign_bins(row) for bins, row in zip(layout.bins.values(), values, strict=True)]
    )
    goes_right = layout.candidates.goes_right(values[layout.candidates.feature].T)
    expected = np.zeros((2, 3, len(layout.candidates)), dtype=int)
    for side in (0, 1):
        for group in range(7):
            expected[side, group % 3] += ((goes_right[groups == group] == side).sum(0) - 4).clip(0)
    assert_array_equal(compute_split_excess(binned, groups, groups % 3, 3, layout, 4), expected)


def test_leaf_with_too_few_rows_in_its_cohort_has_no_value(monkeypatch):
    log = record_queries(monkeypatch, includes_calibration=False)
    X, y = make_regression_data(400)
    model = make_federated_regressor(n_estimators=1, leaf_nodes_reduction_factor=5).fit(X, y)
    values = model.model_.chains[0].trees[0].values[:, 0]
    counts = np.bincount(model.apply(X)[log[-1][1], 0], minlength=len(values))
    assert_array_equal(values != 0, counts >= 10)
    assert 0 < np.count_nonzero(values) < len(values)


def test_cohort_below_min_samples_leaf_raises_value_error():
    with pytest.raises(ValueError, match=r"min_samples_leaf=10.*Raise cohort_size"):
        make_federated_regressor(cohort_size=5).fit(*make_regression_data())


@pytest.mark.parametrize("n_clients", [3, 25, 400])
def test_model_is_independent_of_randomly_assigned_clients(n_clients):
    X, y = make_mixed_frame(2000)
    client_ids = np.random.default_rng(0).integers(n_clients, size=2000)
    model = make_federated_regressor(n_estimators=3)
    expected = model.fit(X, y).predict(X)
    assert_array_equal(model.fit(X, y, client_ids=client_ids).predict(X), expected)


@pytest.mark.parametrize("seed", range(3))
def test_range_counts_do_not_localize_individual_values(seed, monkeypatch):
    log = record_queries(monkeypatch)
    salaries = np.random.default_rng(seed).lognormal(11, 0.5, 150).round(2)
    make_federated_regressor(n_estimators=1).fit(salaries[:, None], salaries)
    widths = []
    for request, total in find_requests(log, messages.RangeCountRequest):
        counts = request.unpack_total(total).row_counts
        widths += [*(request.upper[counts > 0] - request.lower[counts > 0])]
        assert total.max() <= 150 * 2**16
    assert min(widths) > 1000


@pytest.mark.parametrize(
    ("offset", "scale"), [(1.7e9, 1.0), (-1.7e9, 1e-2), (1234567890.123, 1.0), (0, 1e-12)]
)
@pytest.mark.parametrize("n_rows", [200, 3000])
def test_small_differences_are_learned_in_few_exchanges(offset, scale, n_rows):
    values = np.random.default_rng(0).normal(size=n_rows)
    X, y = offset + scale * values[:, None], offset + scale * np.tanh(values)
    model = make_federated_regressor(n_estimators=20).fit(X, y)
    assert model.score(X, y) > 0.95
    assert sum(row["stage"] == "set-up" for row in model.history_) <= 10


@pytest.mark.parametrize(
    "values", [[-1, 0, 1, np.inf], [-np.inf, 0.1, 0.2, 0.3], [2020, 2021, 2022, 2023]]
)
def test_discrete_values_with_equal_rows_are_learned(values):
    X, y = np.repeat(values, 50)[:, None], np.repeat([0.0, 1, 2, 3], 50)
    assert_allclose(make_federated_regressor(n_estimators=25).fit(X, y).predict(X), y, atol=0.01)


def test_equal_rows_of_a_large_discrete_table_are_learned():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"store": np.char.add("S", (np.arange(6000) % 60).astype(str))})
    probability = np.where(np.arange(6000) % 60 < 30, 0.2, 0.8)
    model = make_federated_classifier().fit(X, rng.random(6000) < probability)
    assert len(model.model_.columns[0].levels) == 60
    assert np.abs(model.predict_proba(X)[:, 1] - probability).mean() < 0.05


@pytest.mark.parametrize("repetition", ["weights", "all rows", "one row"])
@pytest.mark.parametrize("n_clients", [None, 3])
def test_weights_and_duplicates_add_no_support(repetition, n_clients):
    X, y = make_regression_data(300)
    y[0] = 50
    frame = pd.DataFrame({"x": X[:, 0], "name": [f"person {index}" for index in range(300)]})
    duplicate_counts = np.where(np.arange(300) == 0, 60, 1 if repetition == "one row" else 12)
    rows = np.arange(300).repeat(1 if repetition == "weights" else duplicate_counts)
    model = make_federated_regressor(n_estimators=3, max_depth=6).fit(
        frame.iloc[rows],
        y[rows],
        duplicate_counts if repetition == "weights" else None,
        client_ids=n_clients and np.arange(len(rows)) % n_clients,
    )
    assert model.model_.columns[1].levels == ()
    assert 10 <= min(map(len, find_leaf_rows(model, frame))) < 30


@pytest.mark.parametrize(("n_clients", "expected"), [(3, ("c0", "c1", "c2")), (40, ())])
def test_single_client_category_is_disclosed_only_with_few_clients(n_clients, expected):
    client_ids = np.arange(2000) % n_clients
    X, y = make_regression_data(2000)
    frame = pd.DataFrame({"x": X[:, 0], "client": [f"c{index}" for index in client_ids]})
    model = make_federated_regressor(n_estimators=1).fit(frame, y, client_ids=client_ids)
    assert model.model_.columns[1].levels == expected


@pytest.mark.parametrize("n_rare", [30, 1020, 1030, 4000])
def test_only_supported_category_names_are_sent_for_any_tag_key(n_rare, monkeypatch):
    log = record_queries(monkeypatch)
    names = [f"person {index}" for index in range(n_rare)] + ["nine"] * 9 + ["ten"] * 10
    frame, y = pd.DataFrame({"name": names}), np.arange(len(names), dtype=float)
    first, second = (make_federated_regressor(n_estimators=1).fit(frame, y) for _ in range(2))
    assert first.history_ == second.history_
    assert [
        request.table.decode_strings(total)
        for request, total in find_requests(log, messages.CategoryNamesRequest)
    ] == [{b"ten": 10}] * 2
    tables = find_requests(log, messages.CategoryTagsRequest)
    assert not np.array_equal(tables[0][1], tables[len(tables) // 2][1])


def test_tags_are_keyed_blake2b():
    expected = hashlib.blake2b(b"name", digest_size=sketches.TAG_BYTES, key=b"key").digest()
    assert sketches.compute_tags([b"name"], b"key") == [expected]


def test_rare_declared_category_is_predicted_as_an_unseen_one():
    names = ["a"] * 100 + ["b"] * 100 + ["rare"] * 4
    y = np.repeat([0.0, 5, 9], [100, 100, 4]) + np.linspace(0, 0.1, 204)
    model = make_federated_regressor(features=[Feature("name", categories=["rare", "a", "b"])])
    model.fit(pd.DataFrame({"name": names}), y)
    for encoding in model.model_.chains[0].encodings:
        assert encoding.lookup_table[1] == encoding.lookup_table[0]


def test_rare_large_targets_are_learned():
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(4000) < 20, rng.normal(size=4000)]
    model = make_federated_regressor(n_estimators=40).fit(X, rng.random(4000) + 3e7 * X[:, 0])
    assert_allclose(model.predict(X[:20]), 3e7, rtol=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson", "gaussian"])
def test_one_huge_target_gives_finite_predictions(loss):
    X, y = make_regression_data()
    y = np.append(1e100, y[1:] + 9)
    assert np.isfinite(make_federated_regressor(loss=loss).fit(X, y).predict(X)).all()


def test_thresholds_do_not_round_to_a_range_boundary_in_float32():
    X, y = make_regression_data()
    model = make_federated_regressor().fit(X, y)
    thresholds = np.concatenate(
        [tree.structure.splits.threshold for tree in model.model_.chains[0].trees]
    )
    round_values = np.arange(-64, 65)[:, None] / 32
    distances = round_values - thresholds
    assert not ((distances > 0) & (thresholds.astype(np.float32) == round_values)).any()


@pytest.mark.parametrize(
    ("n_patients", "n_visits", "n_features"), [(15, 1, 2), (40, 1, 2), (80, 1, 1), (20, 2, 2)]
)
def test_duplicates_of_identified_row_count_once(n_patients, n_visits, n_features):
    ids = np.arange(1, n_patients + 1).repeat(n_visits)
    X = np.c_[ids, np.random.default_rng(0).normal(size=len(ids))].repeat(12, axis=0)
    data = Dataset(MatrixTable(X[:, :n_features]), np.arange(len(X)), X[:, 1], None)
    columns = (Column("category", tuple(map(str, range(n_patients)))), Column())[:n_features]
    assert_array_equal(X[find_counted_rows(data, columns), 0], ids)


@pytest.mark.parametrize(("period", "n_periods"), [(168, 5), (24, 7)])
def test_repeated_schedule_is_learned_in_pairs_of_hours(period, n_periods):
    profile = np.random.default_rng(0).normal(size=period)
    X, y = np.tile(np.arange(period), n_periods)[:, None], np.tile(profile, n_periods)
    # Two hours are the fewest that have 10 rows.
    expected = profile.reshape(-1, 2).mean(axis=1).var() / profile.var()
    assert make_federated_regressor(n_estimators=100).fit(X, y).score(X, y) > 0.8 * expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sentinel", [500, 777])
def test_frequent_integer_among_rare_ones_gets_its_own_bin(sentinel, seed, monkeypatch):
    log = record_queries(monkeypatch, includes_calibration=False)
    values = np.append(np.random.default_rng(seed).integers(1000, size=1500), [sentinel] * 15)
    y = 10.0 * (values == sentinel) + np.linspace(0, 1, len(values))
    make_federated_regressor(n_estimators=1).fit(values[:, None], y)
    indices = log[-1][0].config.bins[0].assign_bins(values.astype(float))
    assert_array_equal(indices == indices[-1], values == sentinel)
    assert np.bincount(indices).min() >= 10
