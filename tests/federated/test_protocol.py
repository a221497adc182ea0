from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt import ClippingBound, Feature, ReportFormat
from sgbt.estimators import federated
from sgbt.federated import messages
from sgbt.federated.fixed_point import FIXED_POINT_SCALE, sum_by_group
from sgbt.federated.sketches import InvertibleBloomLookupTable
from tests.federated.aggregators import StatelessAggregator, record_queries
from tests.helpers import (
    NOISELESS,
    make_classification_data,
    make_federated_classifier,
    make_federated_regressor,
    make_mixed_frame,
    make_regression_data,
    make_single_chain_regressor,
)

PER_NODE_FEATURES = [Feature(j, (-3, 3), n_questions=5) for j in range(3)]
REPORT_FORMATS = [ReportFormat(True, *flags) for flags in product([False, True], repeat=4)]


@pytest.mark.parametrize("make_estimator", [make_federated_regressor, make_federated_classifier])
@pytest.mark.parametrize(
    "extra",
    [{}, {"subsample": 0.7, "early_stopping": True, "pipelined": True}],
    ids=["default", "sampled"],
)
def test_model_is_independent_of_client_partition(make_estimator, extra, monkeypatch):
    monkeypatch.setattr("sgbt.federated.simulation._ROWS_PER_BATCH", 3000)
    X, y = make_mixed_frame(10_000)
    y = y if make_estimator is make_federated_regressor else np.digitize(y, [-1, 0, 1])
    partitions = [np.zeros(len(y)), np.digitize(y, np.quantile(y, [0.25, 0.5, 0.75])), None]
    one, by_target, by_row = (
        make_estimator(n_estimators=4, **extra)
        .fit(X, y, client_ids=ids)
        .predict_contributions(X[:50])
        for ids in partitions
    )
    assert_array_equal(one, by_target)
    assert_array_equal(one, by_row)


@pytest.mark.parametrize(
    "settings",
    [
        {"clipping_bound": 2.0},
        {"clipping_bound": ClippingBound(4, 0.8, 0.9), "report": ReportFormat(), "cohort_size": 5},
        {"clipping_bound": 3.0, "features": PER_NODE_FEATURES, "alpha": 0.3},
        {"early_stopping": True, "pipelined": True, "grow_policy": "symmetric"},
        {},
    ],
    ids=["clipped", "cohorts", "per-node thresholds", "pipelined", "default"],
)
def test_batched_clients_equal_stateless_clients(settings, monkeypatch):
    X, y = make_mixed_frame(160)
    ids = np.random.default_rng(0).integers(8, size=160)
    ids[0] = 8
    batched = make_federated_classifier(n_estimators=3, **settings).fit(X, y > 0, client_ids=ids)
    monkeypatch.setattr(federated, "SimulatedAggregator", StatelessAggregator)
    separate = make_federated_classifier(n_estimators=3, **settings).fit(X, y > 0, client_ids=ids)
    assert_array_equal(separate.decision_function(X), batched.decision_function(X))
    assert separate.history_ == batched.history_
    assert len(np.unique(batched.decision_function(X))) > 5


@pytest.mark.parametrize(
    "report", REPORT_FORMATS, ids=lambda r: "".join(str(int(flag)) for flag in vars(r).values())
)
@pytest.mark.parametrize("features", [None, PER_NODE_FEATURES], ids=["grid", "per-node thresholds"])
def test_model_is_independent_of_report_format(report, features):
    X, y = make_mixed_frame()
    formatted, plain = (
        make_federated_regressor(n_estimators=3, features=features, report=report_format).fit(X, y)
        for report_format in (report, None)
    )
    assert_array_equal(formatted.predict(X), plain.predict(X))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((True, False, False, False), [1, 3, 2, 2, 5, 3, 4, 4]),
        ((False, True, False, False), [1, 3, 2, 2, 6]),
        ((False, False, True, False), [1, 2, 2, 0, 4]),
        ((False, False, False, True), [1, 2, -1, 0, 2]),
    ],
)
def test_report_entries_match_report_format(flags, expected, monkeypatch):
    log = record_queries(monkeypatch)
    X = np.array([[0, 2], [1, 0], [1, 0], [2, 2], [2, 2], [2, 2]]) + 0.5
    features = [Feature(j, (0, 3), n_questions=2) for j in range(2)]
    model = make_federated_regressor(features=features, report=ReportFormat(True, *flags))
    model.set_params(min_samples_leaf=1).fit(X, np.arange(6))
    root = next(
        total for query, _, total in log if isinstance(query.requests[0], messages.HistogramRequest)
    )
    assert (root[len(root) // 2 :] / FIXED_POINT_SCALE).tolist() == expected


def test_clipping_scales_whole_client_response(monkeypatch):
    X, y = make_classification_data(30)
    roots = []
    for bound in (None, 0.5):
        with monkeypatch.context() as patch:
            log = record_queries(patch)
            make_federated_classifier(
                clipping_bound=bound, report=ReportFormat(), min_samples_leaf=1
            ).fit(X, y, client_ids=np.zeros(30))
        roots.append(
            next(
                total / FIXED_POINT_SCALE
                for query, _, total in log
                if isinstance(query.requests[0], messages.HistogramRequest)
            )
        )
    assert_allclose(roots[1], roots[0] * 0.5 / np.linalg.norm(roots[0]), atol=1e-5)


@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
def test_federated_trees_equal_central_trees(policy):
    X, y = make_regression_data(1000)
    X = (X * 3).round()
    X[::9, 1] = np.nan
    shared = {
        "n_estimators": 8,
        "max_depth": 4,
        "l2_regularization": 1,
        "learning_rate": 0.3,
        "grow_policy": policy,
    }
    assert_allclose(
        make_federated_regressor(**shared, min_samples_leaf=1).fit(X, y).predict(X),
        make_single_chain_regressor(**NOISELESS | shared).fit(X, y).predict(X),
        atol=1e-6,
    )


@pytest.mark.parametrize("n_strings", [0, 1, 300])
def test_sum_of_string_tables_decodes_to_union(n_strings):
    strings = [f"é{i}".encode() * (i % 4) + bytes([i % 256, i // 256]) for i in range(n_strings)]
    table, counts = InvertibleBloomLookupTable(400, 20), np.arange(n_strings) + 1
    total = table.encode_strings(strings, counts) + table.encode_strings(strings[::2], counts[::2])
    assert table.decode_strings(total) == {
        s: int(c) * (2 - i % 2) for i, (s, c) in enumerate(zip(strings, counts, strict=True))
    }


def test_string_table_grows_for_long_names_and_many_classes():
    X = pd.DataFrame({"x" * 300: np.repeat([f"level {'y' * 200}{i}" for i in range(3)], 400)})
    model = make_federated_classifier(n_estimators=1).fit(X, np.arange(1200) // 2)
    assert model.classes_.tolist() == list(range(600))
    assert model.model_.columns[0].levels == tuple(X.iloc[::400, 0])


def test_rare_categories_are_not_disclosed():
    X = pd.DataFrame({"name": [f"person {i}" for i in range(3000)] + ["common"] * 200})
    assert make_federated_regressor().fit(X, np.arange(3200.0)).model_.columns[0].levels == (
        "common",
    )


def test_pipelining_needs_one_exchange_per_tree_at_equal_accuracy():
    X, y = make_regression_data(3000)
    pipelined_model, sequential_model = (
        make_federated_regressor(n_estimators=40, pipelined=pipelined).fit(X[:2000], y[:2000])
        for pipelined in (True, False)
    )
    assert sum(row["stage"] in ("splits", "leaves") for row in pipelined_model.history_) == 40 + 3
    assert pipelined_model.n_rounds_ <= 52
    assert (
        pipelined_model.score(X[2000:], y[2000:])
        > sequential_model.score(X[2000:], y[2000:]) - 0.01
    )


def test_sum_by_group_is_exact_beyond_float64_precision():
    values = np.array([[2**60, 5, 1], [-1, 7, -(2**60)]])
    expected = [[0, 5, 2**60 + 1], [0, 7, -(2**60) - 1]]
    assert sum_by_group(np.array([2, 1, 2]), values, 3).tolist() == expected


@pytest.mark.parametrize("groups", [[0, 3], [-1, 0], [0, 2**32], [0], [0, 1, 2]], ids=str)
def test_sum_by_group_rejects_invalid_groups(groups):
    with pytest.raises(ValueError, match=r"groups must have an index in \[0, 3\)"):
        sum_by_group(np.array(groups), np.ones((1, 2), np.int64), 3)
