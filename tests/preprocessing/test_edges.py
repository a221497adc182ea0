import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sgbt.preprocessing.binning import count_edges_below, find_bins
from tests.helpers import make_federated_regressor


@pytest.mark.parametrize("seed", range(12))
def test_lookup_equals_searchsorted(seed):
    rng = np.random.default_rng(seed)
    values = [rng.normal(size=5000), rng.lognormal(0, 6, 5000), 1.7e9 + rng.random(5000)][seed % 3]
    values = values.astype([np.float64, np.float32][seed % 2])
    edges = np.unique(rng.choice(values, 200)).astype(float)
    values[:2] = -np.inf, np.inf
    assert_array_equal(count_edges_below(edges, values), np.searchsorted(edges, values))


def test_few_distinct_values_including_infinities_get_separate_bins():
    values = np.array([-np.inf, -1e308, 0, 1, 1 + 1e-8, 1e308, np.inf, np.nan])
    assert find_bins(values, None, 255).assign_bins(values).tolist() == list(range(8))


def test_weighted_edges_equal_edges_of_repeated_rows():
    rng = np.random.default_rng(0)
    values, weight = rng.normal(size=900), rng.integers(1, 9, 900)
    weighted, repeated = (
        find_bins(values, weight * 1.0, 32),
        find_bins(values.repeat(weight), None, 32),
    )
    assert_array_equal(weighted.edges, repeated.edges)


def test_dominant_value_does_not_reduce_bin_count():
    values = np.append(np.zeros(9500), np.arange(1.0, 501))
    assert 55 <= find_bins(values, None, 64).n_bins <= 64


@pytest.mark.parametrize("zero_fraction", [0, 0.3, 0.7])
def test_large_column_is_binned_at_weighted_quantiles(zero_fraction):
    rng = np.random.default_rng(0)
    values = rng.normal(size=300_000) * (rng.random(300_000) >= zero_fraction)
    weight = rng.integers(1, 4, len(values))
    bins = find_bins(values, weight.astype(float), 64)
    assert_array_equal(bins.edges, find_bins(values.repeat(weight), None, 64).edges)
    bin_weights = np.bincount(bins.assign_bins(values), weight * (values != 0))
    assert bins.n_bins >= 62
    assert bin_weights.max() < 1.1 * bin_weights.sum() / 62


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1.0, 1e30, 1e38, 1e60])
@pytest.mark.parametrize("n_edges", [2, 127, 128, 255, 3000])
def test_float32_values_are_counted_against_exact_edges(scale, n_edges):
    rng = np.random.default_rng(n_edges)
    edges = np.sort(rng.normal(size=n_edges)) * scale
    with np.errstate(over="ignore"):
        near_edges = np.append(edges, rng.normal(size=5000) * scale).astype(np.float32)
        values = np.concatenate(
            [near_edges, *(np.nextafter(near_edges, side) for side in (-np.inf, np.inf))]
        )
    assert_array_equal(count_edges_below(edges, values), edges.searchsorted(values.astype(float)))


@pytest.mark.parametrize("n_rows", [2000, 200_000])
@pytest.mark.parametrize(
    ("distribution", "special_value"),
    [("integer", -1), ("integer", -999), ("integer", 9999), ("normal", 0.0), ("normal", -9.0)],
)
def test_rare_special_value_gets_its_own_bin(distribution, special_value, n_rows):
    rng = np.random.default_rng(0)
    values = (
        rng.integers(1000, size=n_rows) if distribution == "integer" else rng.normal(size=n_rows)
    )
    values = np.append(values, np.full(10, float(special_value)))
    bins = find_bins(values, None, 64)
    bin_indices = bins.assign_bins(values)
    assert_array_equal(bin_indices == bin_indices[-1], values == special_value)
    assert bins.n_bins <= 64


def test_discrete_column_keeps_every_value_unless_max_bins_is_given():
    values = np.arange(2000.0) % 200
    assert find_bins(values, None, 64, keep_discrete=True).n_bins == 200
    assert find_bins(values, None, 64).n_bins <= 64


@pytest.mark.parametrize("period", [4, 7, 24, 60])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 100.0])
def test_rounding_noise_does_not_create_bins(period, scale):
    steps = np.arange(50 * period)
    values = scale * np.sin(2 * np.pi * steps / period)
    expected = np.unique(
        np.sin(2 * np.pi * (steps % period) / period).round(9), return_inverse=True
    )
    assert_array_equal(find_bins(values, None, 255).assign_bins(values), expected[1])


@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + 1e-3 * np.arange(50),
        np.append(0, 1.7e9 + 1e-3 * np.arange(50)),
        1.7e15 + np.arange(50),
        10.0 ** np.arange(-40, 0),
        np.append(np.arange(50.0), np.full(50, 1e30)),
        np.append(1e-9 * np.arange(50), np.full(50, -1.0)),
        1e-17 * np.arange(50),
        (1e9 * np.arange(5)[:, None] + np.arange(4)).ravel(),
    ],
    ids=[
        "seconds",
        "seconds and zero",
        "microseconds",
        "p-values",
        "huge sentinel",
        "nanomoles",
        "tiny units",
        "composite codes",
    ],
)
def test_small_real_differences_are_not_rounding_noise(values):
    assert find_bins(values, None, 255).n_bins == len(np.unique(values))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "add_noise",
    [
        lambda exact, uniform: (1e7 * uniform + exact) - 1e7 * uniform,
        lambda exact, uniform: np.where(uniform < 0.5, exact.astype(np.float32), exact),
        lambda exact, uniform: np.sin(uniform) ** 2 + np.cos(uniform) ** 2 - 1,
    ],
    ids=["balance", "mixed precision", "zero"],
)
def test_coarse_rounding_noise_is_not_split(add_noise, seed):
    rng = np.random.default_rng(seed)
    uniform = rng.random(800)
    values = add_noise(0.1 * rng.integers(12, size=800), uniform)
    _, expected = np.unique(values.round(6), return_inverse=True)
    assert_array_equal(find_bins(values, None, 255).assign_bins(values), expected)
    X = values[:, None]
    model = make_federated_regressor(n_estimators=10).fit(X, expected % 3 + uniform)
    assert_array_equal(model.predict(X), model.predict(X.round(6)))
