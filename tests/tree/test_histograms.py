import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sgbt.preprocessing.binning import find_bins
from sgbt.tree import histogram
from sgbt.tree.histogram import scatter_add
from sgbt.tree.layout import HistogramLayout


def make_binned_data(rng, n_features, n_rows=500):
    X = rng.integers(rng.integers(2, 400, (n_features, 1)), size=(n_features, n_rows)).astype(float)
    X[::2][rng.random(X[::2].shape) < 0.2] = np.nan
    bins = {index: find_bins(column, None, 256) for index, column in enumerate(X)}
    return (
        X,
        HistogramLayout(bins),
        np.array([bins[index].assign_bins(column) for index, column in enumerate(X)]),
    )


@pytest.mark.parametrize("n_values", [0, 1, 5000])
def test_scatter_equals_add_at(n_values):
    rng = np.random.default_rng(0)
    bin_indices, values = (
        rng.integers(60, size=n_values, dtype=np.int32),
        rng.integers(-(2**50), 2**50, n_values),
    )
    expected = np.zeros(60, np.int64)
    np.add.at(expected, bin_indices, values)
    assert_array_equal(
        scatter_add(bin_indices, [values, -values], 60, np.int64), [expected, -expected]
    )
    floats = rng.normal(size=n_values).astype(np.float32)
    assert_array_equal(
        scatter_add(bin_indices, [floats], 60, float)[0], np.bincount(bin_indices, floats, 60)
    )


@pytest.mark.parametrize("n_features", [1, 5, 17, 35])
def test_left_sums_match_evaluating_every_split_candidate(n_features, monkeypatch):
    monkeypatch.setattr(histogram, "_VALUES_PER_SCATTER", 64)
    rng = np.random.default_rng(n_features)
    X, layout, binned = make_binned_data(rng, n_features, 3000)
    rows = np.flatnonzero(rng.random(3000) < 0.7)
    values, slots = rng.integers(-999, 999, (2, len(rows))), rng.integers(3, size=len(rows))
    histograms = histogram.BlockedHistogramBuilder.from_binned(binned, layout).build_histograms(
        values, rows, slots, 3
    )
    left_sums = layout.compute_left_sums(histograms)

    feature_values = X[layout.candidates.feature][:, rows].T
    goes_left = np.where(
        np.isnan(feature_values),
        layout.candidates.missing_left,
        feature_values <= layout.candidates.threshold,
    )
    for slot in range(3):
        assert_array_equal(left_sums[:, slot], values[:, slots == slot] @ goes_left[slots == slot])
    assert goes_left[:, -1].all()


@pytest.mark.parametrize("n_nodes", [1, 5, 50])
def test_binned_routing_matches_threshold_comparison(n_nodes):
    rng = np.random.default_rng(n_nodes)
    X, layout, binned = make_binned_data(rng, 4)
    path = rng.integers(64, size=500, dtype=np.uint8)
    nodes, candidate_indices = (
        np.sort(rng.permutation(64)[:n_nodes]),
        rng.integers(len(layout.candidates), size=n_nodes),
    )
    expected, splits = 2 * path, layout.candidates[candidate_indices]
    for index, node in enumerate(nodes):
        x = X[splits.feature[index]]
        expected += (path == node) & np.where(
            np.isnan(x), ~splits.missing_left[index], x > splits.threshold[index]
        )
    layout.route_rows(binned, path, (nodes, candidate_indices), depth=6)
    assert_array_equal(path, expected)
