"""Compute the bin edges of one feature, and the bin index of each value.

A value is in bin ``i`` when ``edges[i - 1] < value <= edges[i]``. Missing values, if training saw
any, have one more bin after the last.

The arguments ``lower``, ``upper`` and ``mass``, each of shape (n_ranges,), describe sorted,
disjoint ranges and their weights. Gap ``i`` lies between the ranges ``i`` and ``i + 1``.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import convolve1d

from sgbt._utils.arrays import Array, find_run_starts, split_into_chunks

# Bin indices are stored as uint8.
MAX_BINS = 256
_MAX_FLOAT = np.finfo(float).max
# A column of very many values is summarised by this many quantiles, far more than it has bins.
_N_PROBES = 2**12
# Special values may take one bin in this many.
_BINS_PER_SPECIAL_CUT = 8
# A column is discrete if its values have this much weight on average.
_MIN_DISCRETE_MASS = 2.0
# Among very many values, one with this many copies is unlikely to repeat at random.
_MIN_RUN_LENGTH = 8
# A lookup table must fit in the cache, and is faster only for many values.
_MAX_LOOKUP_BUCKETS = 2**16
_MIN_LOOKUP_VALUES = 2000
# Chunks of this many values keep the temporary arrays small.
_LOOKUP_CHUNK_SIZE = 2**17
# Capping lowers the mean bin mass, so it is repeated until no value exceeds that by this factor.
_MAX_BIN_MASS_RATIO = 1.5
_MAX_CAP_ITERATIONS = 8

# A few float64 operations err by at most 16 units in the last place of their result.
_FLOAT64_NOISE = 16 * np.finfo(float).eps
# Cancellation, as in sin(pi), errs in proportion to the column's spread instead.
_NOISE_PER_SPREAD = 1e-10
# The limit keeps a frequent, huge sentinel from turning all other differences into noise.
_MAX_CANCELLATION_NOISE = 1e-9
# A float32 export cannot reliably separate values with a smaller relative difference.
_FLOAT32_NOISE = 4 * float(np.finfo(np.float32).eps)
# A larger difference may be real at any magnitude, as between timestamps.
_MAX_NOISE = 2.0**-8
# Rounded copies of one number are this much closer to each other than to any other value.
_NOISE_ISOLATION = 100.0
# The difference of two numbers near 1 is a multiple of this.
_CANCELLATION_STEP = np.finfo(float).eps / 4

# Fewer rows cannot support a separate leaf.
_MIN_SPECIAL_MASS = 3.0
# The mass or gap that is typical at a value is the mean of its four neighbours on each side.
_NEIGHBOUR_WEIGHTS = np.array([1, 1, 1, 1, 0, 1, 1, 1, 1]) / 8
# Independent draws rarely exceed the typical mass, or the typical gap, by these factors.
_SPIKE_RATIO = 4.0
_GAP_RATIO = 30.0
# Scores are clipped and rounded so that ties keep their order when a column changes its units.
_MAX_SPECIAL_SCORE = 1e6
_SPECIAL_SCORE_DECIMALS = 4


@dataclass(frozen=True, slots=True)
class FeatureBins:
    """The sorted ``edges`` of one feature's bins.

    ``missing_bin`` is a separate last bin, or the median's bin if training saw no missing value.
    """

    edges: Array
    missing_bin: int
    is_discrete: bool = False  # Whether each bin holds one repeated value.

    def __post_init__(self) -> None:
        # Histogram builders do not check bounds, so they rely on this invariant.
        if self.edges.ndim != 1 or not 0 <= self.missing_bin < self.n_bins <= MAX_BINS:
            raise ValueError(
                f"A feature needs 1-D edges and bins numbered from 0 to at most {MAX_BINS - 1}, "
                f"got edges of shape {self.edges.shape} and missing_bin={self.missing_bin}."
            )

    @property
    def has_missing(self) -> bool:
        return self.missing_bin > len(self.edges)

    @property
    def n_bins(self) -> int:
        return len(self.edges) + 1 + self.has_missing

    def assign_bins(self, values: Array) -> Array:
        """Return the uint8 bin index of each of ``values``."""
        bins = count_edges_below(self.edges, values).astype(np.uint8, copy=False)
        bins[np.isnan(values)] = self.missing_bin
        return bins


def count_edges_below(edges: Array, values: Array) -> Array:
    """Return ``np.searchsorted(edges, values)`` in a small dtype. The result for NaN is undefined.

    A monotone map sends values and edges to the buckets of a lookup table. Only a value in the same
    bucket as an edge needs a binary search, which makes this several times faster.
    """
    dtype = np.min_scalar_type(len(edges))
    n_buckets = min(_MAX_LOOKUP_BUCKETS, len(values) // 2)
    # Any monotone map is valid, so float32 values need no wider arithmetic.
    float_type = np.float32 if values.dtype == np.float32 else np.float64
    with np.errstate(all="ignore"):
        scale = float_type((n_buckets - 3) / (edges[-1] - edges[0]) if len(edges) > 1 else 0.0)
        origin = float_type(edges[0] if len(edges) else 0.0)
        if len(values) < _MIN_LOOKUP_VALUES or not 0 < scale < np.inf or np.isinf(origin):
            return np.searchsorted(edges, values).astype(dtype)

        def find_buckets(points: Array) -> Array:
            position: Array = np.subtract(points, origin, dtype=float_type)
            position *= scale
            position += 1.5
            return position.clip(0, n_buckets - 1, out=position).astype(np.intp)

        edge_buckets = find_buckets(edges.astype(float_type))
        bin_indices = np.arange(len(edges) + 1, dtype=np.min_scalar_type(-len(edges) - 1))
        lookup = bin_indices.repeat(np.diff(edge_buckets, prepend=0, append=n_buckets))
        lookup[edge_buckets] = -1
        counts = np.empty(len(values), dtype)
        for chunk in split_into_chunks(len(values), _LOOKUP_CHUNK_SIZE):
            chunk_counts = lookup.take(find_buckets(values[chunk]), mode="clip")
            ambiguous = np.flatnonzero(chunk_counts < 0)
            chunk_counts[ambiguous] = np.searchsorted(edges, values[chunk][ambiguous])
            counts[chunk] = chunk_counts
    return counts


def cap_mass(mass: Array, n_bins: int) -> Array:
    """Return ``mass``, capped so that no value fills much more than one of ``n_bins`` bins."""
    if len(mass) <= n_bins:
        return np.ones(len(mass))
    for _ in range(_MAX_CAP_ITERATIONS):
        mean_bin_mass = mass.sum() / n_bins
        if mass.max() <= _MAX_BIN_MASS_RATIO * mean_bin_mass:
            break
        mass = np.minimum(mass, mean_bin_mass)
    return mass


def find_balanced_cuts(mass: Array, n_bins: int) -> Array:
    """Return the gap indices that divide ``mass`` into at most ``n_bins`` bins of similar mass."""
    mass = cap_mass(mass, n_bins)
    cumulative = np.cumsum(mass)
    cuts = np.searchsorted(cumulative, cumulative[-1] * np.arange(1, n_bins) / n_bins)
    return np.unique(cuts.clip(max=len(mass) - 2))


def compute_midpoints(lower: Array, upper: Array) -> Array:
    """Return finite thresholds with ``lower <= threshold < upper``."""
    lower, upper = (side.astype(float).clip(-_MAX_FLOAT, _MAX_FLOAT) for side in (lower, upper))
    midpoints = lower / 2 + upper / 2
    # A value such as 0.2, midway between 0.1 and 0.3, must go left however the sum was rounded.
    with np.errstate(over="ignore"):
        shifted = midpoints + 4 * np.spacing(np.maximum(np.abs(lower), np.abs(upper)))
        is_inexact = midpoints.astype(np.float32) != midpoints
        midpoints = np.where(is_inexact & (shifted < upper), shifted, midpoints)
    return np.where((lower <= midpoints) & (midpoints < upper), midpoints, lower)


def find_bins_from_mass(
    lower: Array,
    upper: Array,
    mass: Array,
    has_missing: bool,
    max_bins: int,
    keep_discrete: bool = False,
) -> FeatureBins:
    """Return at most ``max_bins`` quantile bins for the ranges, separating special values.

    With ``keep_discrete``, a discrete column may exceed ``max_bins`` to give each value a bin.
    """
    lower, upper = lower.astype(float), upper.astype(float)
    if (is_noise := find_noise_gaps(lower, upper, mass)).any():
        starts = np.flatnonzero(np.append(True, ~is_noise))
        lower, upper = lower[starts], np.maximum.reduceat(upper, starts)
        mass = np.add.reduceat(mass, starts)
    n_bins = min(max_bins, MAX_BINS - has_missing)
    max_values = min(MAX_BINS - 1, float(mass.sum()) / _MIN_DISCRETE_MASS)
    if is_discrete := keep_discrete and len(mass) <= max_values:
        n_bins = len(mass)
    if len(mass) <= n_bins:
        cuts = np.arange(len(mass) - 1)
    else:
        special_cuts = find_special_cuts(lower, upper, mass, n_bins // _BINS_PER_SPECIAL_CUT)
        cuts = np.union1d(find_balanced_cuts(mass, n_bins - len(special_cuts)), special_cuts)
    edges = compute_midpoints(upper[cuts], lower[cuts + 1])
    if has_missing:
        return FeatureBins(edges, len(edges) + 1, is_discrete)
    cumulative = np.cumsum(np.add.reduceat(mass, np.append(0, cuts + 1)))
    return FeatureBins(edges, int(np.searchsorted(cumulative, cumulative[-1] / 2)), is_discrete)


def _find_rare_repeats(sorted_values: Array) -> Array:
    """Return the values with many copies, unless the column has many such values."""
    run_ends = sorted_values[_MIN_RUN_LENGTH - 1 :]
    repeated = run_ends[run_ends == sorted_values[: len(run_ends)]]
    distinct = repeated[find_run_starts(repeated)]
    return distinct if len(distinct) <= MAX_BINS else distinct[:0]


def _find_range_ends(sorted_values: Array, weight: Array | None) -> Array:
    """Return the end index of each run of equal values, or of quantile ranges if runs are many."""
    if np.count_nonzero(sorted_values[1:] != sorted_values[:-1]) > 4 * _N_PROBES:
        probabilities = np.arange(1, _N_PROBES + 1) / _N_PROBES
        if weight is None:
            probes = np.ceil(len(sorted_values) * probabilities).astype(np.intp) - 1
        else:
            cumulative = weight.cumsum()
            probes = cumulative.searchsorted(cumulative[-1] * probabilities)
        probed = sorted_values.take(probes, mode="clip")
        starts = find_run_starts(probed)
        if len(starts) > _N_PROBES // 2:
            # A value that several probes hit is frequent, and gets a separate range.
            frequent_values = probed[starts[np.diff(starts, append=_N_PROBES) > 1]]
            rare_repeats = _find_rare_repeats(sorted_values)
            isolated = np.concatenate([frequent_values, sorted_values[[0, -1]], rare_repeats])
            ends = np.union1d(
                sorted_values.searchsorted(np.append(probed[starts], isolated), "right"),
                sorted_values.searchsorted(isolated),
            )
            return np.union1d(ends[ends > 0], len(sorted_values))
    return np.append(find_run_starts(sorted_values)[1:], len(sorted_values))


def find_bins(
    values: Array, weight: Array | None, max_bins: int, keep_discrete: bool = False
) -> FeatureBins:
    """Return quantile bins for ``values`` (n_rows,). A ``weight`` counts like repeated rows."""
    if weight is None:
        sorted_values = np.sort(values)
    else:
        order = np.argsort(values)
        sorted_values, weight = values[order], weight[order]
    has_missing = bool(np.isnan(sorted_values[-1]))
    n_present = np.searchsorted(sorted_values, np.nan) if has_missing else len(values)
    if n_present == 0:
        return FeatureBins(np.empty(0), 0)
    weight = None if weight is None else weight[:n_present]
    ends = _find_range_ends(sorted_values[:n_present], weight)
    starts = np.append(0, ends[:-1])
    mass = ends - starts if weight is None else np.add.reduceat(weight, starts)
    lower, upper = sorted_values[starts], sorted_values[ends - 1]
    return find_bins_from_mass(lower, upper, mass, has_missing, max_bins, keep_discrete)


def _find_tight_gaps(lower: Array, upper: Array, tolerance: Array) -> Array:
    """Return a mask of the gaps inside isolated clusters no wider than ``tolerance``."""
    gaps, tolerance = lower[1:] - upper[:-1], np.fmin(tolerance, _MAX_NOISE)
    is_small = gaps <= tolerance[1:]
    if not is_small.any():
        return is_small
    cluster_indices = np.append(0, np.cumsum(~is_small))
    starts = find_run_starts(cluster_indices)
    width = upper[np.append(starts[1:], len(lower)) - 1] - lower[starts]
    outer_gaps = np.concatenate([[np.inf], gaps[~is_small], [np.inf]])
    clearance = np.minimum(outer_gaps[:-1], outer_gaps[1:])
    is_tight = (width <= tolerance[starts]) & (clearance >= _NOISE_ISOLATION * width)
    return is_small & is_tight[cluster_indices[1:]]


def _is_rounded_zero(lower: Array, upper: Array) -> bool:
    """Return whether every range holds a cancellation error, such as ``sin**2 + cos**2 - 1``."""
    if max(-lower[0], upper[-1]) > _FLOAT64_NOISE:
        return False
    return bool((np.ceil(lower / _CANCELLATION_STEP) * _CANCELLATION_STEP <= upper).all())


def find_noise_gaps(lower: Array, upper: Array, mass: Array) -> Array:
    """Return a mask of the gaps that only separate differently rounded copies of one number."""
    if _is_rounded_zero(lower, upper):
        return np.ones(len(mass) - 1, dtype=bool)
    with np.errstate(over="ignore", invalid="ignore"):
        cumulative = mass.cumsum()
        first, last = cumulative.searchsorted(cumulative[-1] * np.array([0.1, 0.9]))
        spread, magnitude = upper[last] - lower[first], np.abs(lower)
        cancellation = np.fmin(_NOISE_PER_SPREAD * spread, _MAX_CANCELLATION_NOISE)
        is_fine = _find_tight_gaps(lower, upper, np.fmax(_FLOAT64_NOISE * magnitude, cancellation))
        is_coarse = _find_tight_gaps(lower, upper, _FLOAT32_NOISE * np.fmax(magnitude, spread))
    # Coarse rounding affects several values. A single cluster may be real data beside a sentinel.
    n_clusters = np.count_nonzero(is_coarse[find_run_starts(is_coarse)]) if is_coarse.any() else 0
    return is_fine | is_coarse if n_clusters > 1 else is_fine


def _divide_by_neighbours(values: Array) -> Array:
    """Return each of ``values`` divided by the mean of its neighbours."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(values / convolve1d(values, _NEIGHBOUR_WEIGHTS, mode="mirror"))


def find_special_cuts(lower: Array, upper: Array, mass: Array, max_cuts: int) -> Array:
    """Return up to ``max_cuts`` sorted gap indices that isolate special values, such as sentinels.

    Such a value is far more frequent than its neighbours, is distant from them, or is a repeated
    minimum or maximum. The gaps with the highest scores are kept.
    """
    # A range of several values is one of many in a continuous column, where each has one row.
    value_mass = np.where(lower == upper, mass, 1.0)
    spike = _divide_by_neighbours(value_mass) / _SPIKE_RATIO
    spike[[0, -1]] = np.inf
    spike[value_mass < _MIN_SPECIAL_MASS] = 0
    with np.errstate(over="ignore", invalid="ignore"):
        separation = _divide_by_neighbours(lower[1:] - upper[:-1]) / _GAP_RATIO
    mass_below = mass.cumsum()[:-1]
    separation[np.minimum(mass_below, mass.sum() - mass_below) < _MIN_SPECIAL_MASS] = 0
    score = np.max([spike[:-1], spike[1:], separation], axis=0)
    score = score.clip(max=_MAX_SPECIAL_SCORE).round(_SPECIAL_SCORE_DECIMALS)
    cuts = np.flatnonzero(score > 1)
    return np.sort(cuts[np.argsort(-score[cuts], kind="stable")[:max_cuts]])
