"""Estimate a column's distribution from row counts in successively finer ranges.

The first ranges are delimited by the powers of two, so no prior bounds are needed. A range of high
weight is then cut evenly, into no more parts than its row count allows. A range with most of its
parent's rows is also narrowed to the bit prefix common to its rows, which resolves small
differences on a large offset in few rounds.
"""

from dataclasses import dataclass

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.federated.fixed_point import INFINITY_KEY, MANTISSA_BITS, WEIGHT_SCALE, convert_to_floats
from sgbt.federated.messages import RangeCountRequest, SupportRule
from sgbt.federated.server.session import SubProtocol
from sgbt.preprocessing.binning import FeatureBins, cap_mass, find_bins_from_mass

# Without a minimum support, a round requests about this many ranges, which bounds its size.
_RANGES_PER_ROUND = 4096
# A rare value is located to within one part, so a minimum support also limits the parts to this.
_DEFAULT_PARTS = 16
# One round for the exponent, one cut, and six prefixes cover all bits of a float64.
_MAX_ROUNDS = 8
# Frequent discrete values would need every round, so later rounds cut only large fractions.
_FULL_ROUNDS = 5
_MIN_LATE_FRACTION = 1 / 32
# A cluster on the boundary of two parts leaves about half of its rows in each.
_CONCENTRATED_FRACTION = 0.4
# Among few parts, a cluster needs this multiple of the weight that an even spread gives.
_CLUSTER_WEIGHT_RATIO = 4
# A range is cut while it has more than this fraction of a bin's weight, to keep bins balanced.
_MAX_RANGE_BIN_FRACTION = 0.5
# Moving a threshold by this fraction of a range's width reassigns almost none of its rows.
_MAX_FLOAT32_STEP_FRACTION = 1e-3
# A range may hold a frequent value if it is this much denser than this many ranges on each side.
_SPIKE_DENSITY_RATIO = 2.0
_SPIKE_NEIGHBOURS = 4
# `first` is a key, and the range holds 2 ** `n_bits` keys.
_RANGE_DTYPE = np.dtype(
    [(name, np.int64) for name in ("first", "n_bits", "mass", "row_count", "support")]
    + [("is_cluster", bool)]
)


@dataclass(frozen=True, slots=True)
class Distribution:
    """Sorted, disjoint ranges with the weight and support of each."""

    lower: Array
    upper: Array
    weight: Array
    support: Array
    has_missing: bool

    def get_midpoints(self) -> tuple[Array, Array]:
        """Return one value for each range, and the weights."""
        return self.lower / 2 + self.upper / 2, self.weight

    def compute_bins(self, max_bins: int, min_support: int) -> FeatureBins:
        """Return quantile bins, in each of which the ranges' support sums to ``min_support``."""
        if not len(self.weight):
            return FeatureBins(np.empty(0), 0)
        starts = self._merge_ranges(min_support)
        ends = np.append(starts[1:], len(self.weight)) - 1
        weight = np.add.reduceat(self.weight, starts)
        lower = self.lower[starts]
        upper = _separate_in_float32(lower, self.upper[ends])
        return find_bins_from_mass(lower, upper, weight, self.has_missing, max_bins)

    def _merge_ranges(self, min_support: int) -> Array:
        """Return the index at which each run of ranges with ``min_support`` in all starts."""
        with np.errstate(over="ignore"):
            gaps = self.lower[1:] - self.upper[:-1]
        is_spike = _find_spikes(self.lower, self.upper, self.support, min_support)
        starts, run_support = [0], 0
        for index, support in enumerate(self.support.tolist()):
            # Rare values between two complete runs join the one without a spike, or the nearer one.
            if support >= min_support and 0 < (start := starts[-1]) < index:
                if is_spike[start - 1] == is_spike[index]:
                    starts[-1] += int(gaps[start - 1 : index].argmax())
                elif is_spike[index]:
                    starts[-1] = index
            run_support += support
            if run_support >= min_support:
                starts.append(index + 1)
                run_support = 0
        return np.array(starts[:-1] or [0])

    def find_inner_range(self, min_support: int) -> tuple[float, float] | None:
        """Return finite limits with ``min_support`` rows at or beyond each, or None."""
        outer_support = np.minimum(self.support.cumsum(), self.support[::-1].cumsum()[::-1])
        is_inner = outer_support >= min_support
        values = self.lower[is_inner & np.isfinite(self.lower)]
        return (values[0], values[-1]) if len(values) > 1 else None


def _find_spikes(lower: Array, upper: Array, support: Array, min_support: int) -> Array:
    """Return a mask of the sorted ranges whose support is ``min_support`` above the expected."""
    indices, cumulative = np.arange(len(lower)), np.append(0, support.cumsum())
    first = (indices - _SPIKE_NEIGHBOURS).clip(min=0)
    last = (indices + _SPIKE_NEIGHBOURS).clip(max=len(lower) - 1)
    with np.errstate(all="ignore"):
        # On a slope, only the denser side is a valid reference. An end range has one side.
        nearby_density = np.fmax(
            (cumulative[:-1] - cumulative[first]) / (lower - lower[first]),
            (cumulative[last + 1] - cumulative[1:]) / (upper[last] - upper),
        )
        expected = np.where(lower == upper, 0, nearby_density * (upper - lower))
        return (support >= expected + min_support) & (support > _SPIKE_DENSITY_RATIO * expected)


def _separate_in_float32(lower: Array, upper: Array) -> Array:
    """Return ``upper``, lowered by two float32 steps where a wide range touches the next.

    Ranges start at round numbers, which data often hold. A threshold one float64 below such a
    number would round to it in a float32 export, and send it to the other side. The midpoint of
    the new gap is itself a float32.
    """
    next_lower = np.append(lower[1:], np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        previous = np.nextafter(next_lower.astype(np.float32), np.float32(-np.inf))
        step = 2 * (next_lower - previous)
        is_wide = (step > 0) & (step < _MAX_FLOAT32_STEP_FRACTION * (upper - lower))
        touches_next = np.nextafter(upper, np.inf) == next_lower
        return np.where(is_wide & touches_next, next_lower - step, upper)


def learn_total_weight() -> SubProtocol[Distribution]:
    """Return a distribution of the target with a single, infinite range."""
    lower, upper = np.array([-np.inf]), np.array([np.inf])
    request = RangeCountRequest(column=None, rule=SupportRule(), lower=lower, upper=upper)
    totals = request.unpack_total((yield request))
    return Distribution(lower, upper, totals.mass / WEIGHT_SCALE, totals.support, False)


def learn_missing_values(column: int, rule: SupportRule) -> SubProtocol[Distribution]:
    """Return a distribution without ranges that only records if ``column`` has missing values."""
    empty = np.empty(0)
    request = RangeCountRequest(column=column, rule=rule, lower=empty, upper=empty)
    missing_support = request.unpack_total((yield request)).missing_support
    return Distribution(empty, empty, empty, empty, missing_support >= rule.min_support)


def _compute_limits(ranges: Array) -> tuple[Array, Array]:
    """Return the lowest and the highest float of each range."""
    last = ranges["first"] + ((1 << ranges["n_bits"]) - 1)
    return convert_to_floats(ranges["first"]), convert_to_floats(last)


def _count_cut_bits(parents: Array, min_support: int) -> Array:
    """Return log2 of the number of parts into which to cut each range."""
    priority = np.where(parents["row_count"] > 1, parents["mass"], 1.0)
    n_parts = np.maximum(_RANGES_PER_ROUND * priority / priority.sum(), _DEFAULT_PARTS)
    n_bits = np.log2(n_parts).round()
    if min_support > 1:
        n_bits = np.log2((parents["row_count"] // min_support).clip(2, _DEFAULT_PARTS))
    return np.minimum(n_bits.astype(np.int64), parents["n_bits"])


def _cut_ranges(parents: Array, cut_bits: Array) -> tuple[Array, Array]:
    """Return the parts of all ``parents``, and the index of each part's parent."""
    n_parts = 1 << cut_bits
    parent_indices = np.arange(len(parents)).repeat(n_parts)
    parts = parents[parent_indices]
    parts["n_bits"] -= cut_bits[parent_indices]
    ranks = np.arange(len(parts)) - (n_parts.cumsum() - n_parts)[parent_indices]
    parts["first"] += ranks << parts["n_bits"]
    return parts, parent_indices


def _narrow_clusters(clusters: Array, bit_counts: Array) -> Array:
    """Return each range narrowed to its rows' common prefix.

    `RangeCountRequest` describes ``bit_counts``.
    """
    narrowed = clusters.copy()
    first, n_bits = narrowed["first"], narrowed["n_bits"]
    is_common_prefix = np.ones(len(clusters), dtype=bool)
    row_counts, *set_counts, remainder_counts = bit_counts
    for set_count in set_counts:
        is_common_prefix &= ((set_count == 0) | (set_count == row_counts)) & (n_bits > 0)
        n_bits -= is_common_prefix
        first += (is_common_prefix & (set_count > 0)).astype(np.int64) << n_bits
    n_bits[is_common_prefix & (remainder_counts == 0)] = 0
    return narrowed


def learn_distribution(
    column: int | None, n_bins: int, rule: SupportRule, target: int = 0
) -> SubProtocol[Distribution]:
    """Learn a column, or ``target`` if ``column`` is None, finely enough for ``n_bins`` bins."""
    parts = np.zeros(2 * 0x7FF + 1, dtype=_RANGE_DTYPE)
    parts["first"] = np.arange(-0x7FF, 0x800) << MANTISSA_BITS
    parts["n_bits"] = np.where(parts["first"] == INFINITY_KEY, 0, MANTISSA_BITS)
    final_ranges = parents = parts[:0]
    parent_indices = np.empty(0, dtype=np.intp)
    for round_index in range(_MAX_ROUNDS):
        lower, upper = _compute_limits(parts)
        clusters = parents[parents["is_cluster"]]
        prefixes = np.stack([clusters["first"], clusters["n_bits"]])
        request = RangeCountRequest(
            column=column,
            rule=rule,
            lower=lower,
            upper=upper,
            prefix_ranges=prefixes,
            target=target,
        )
        totals = request.unpack_total((yield request))
        parts["mass"], parts["support"] = totals.mass, totals.support
        parts["row_count"] = totals.row_counts
        if round_index:
            parts["is_cluster"] = _find_clusters(parts, parents, parent_indices)
            narrowed = parents.copy()
            narrowed[parents["is_cluster"]] = _narrow_clusters(clusters, totals.bit_counts)
            is_narrower = (narrowed["n_bits"][parent_indices] < parts["n_bits"]) & (totals.mass > 0)
            parts[is_narrower] = narrowed[parent_indices[is_narrower]]
        parts = parts[totals.mass > 0]
        ranges = np.concatenate([final_ranges, parts])
        if not len(parts):
            break
        capped_mass = cap_mass(ranges["mass"], n_bins)
        max_mass = _MAX_RANGE_BIN_FRACTION / n_bins * capped_mass.sum()
        is_cut = (capped_mass[len(final_ranges) :] > max_mass) & (parts["row_count"] > 1)
        is_cut |= round_index == 0
        is_cut &= parts["n_bits"] > 0
        if rule.min_support > 1:
            is_cut &= parts["row_count"] >= 2 * rule.min_support
            is_cut &= parts["support"] >= rule.min_support
            if round_index >= _FULL_ROUNDS:
                is_cut &= parts["mass"] > _MIN_LATE_FRACTION * ranges["mass"].sum()
            # A spike is bisected while it has the support, to separate it from its neighbours.
            order = np.argsort(ranges["first"])
            is_spike = np.empty(len(ranges), dtype=bool)
            limits, support = _compute_limits(ranges[order]), ranges["support"][order]
            is_spike[order] = _find_spikes(*limits, support, rule.min_support)
            is_cut |= is_spike[len(final_ranges) :] & (parts["n_bits"] > 0)
        if not is_cut.any():
            break
        final_ranges, parents = np.concatenate([final_ranges, parts[~is_cut]]), parts[is_cut]
        parts, parent_indices = _cut_ranges(parents, _count_cut_bits(parents, rule.min_support))
    ranges = ranges[np.argsort(ranges["first"])]
    weight, has_missing = ranges["mass"] / WEIGHT_SCALE, totals.missing_support >= rule.min_support
    return Distribution(*_compute_limits(ranges), weight, ranges["support"], has_missing)


def _find_clusters(parts: Array, parents: Array, parent_indices: Array) -> Array:
    """Return which ``parts`` hold far more of their parent's weight than an even spread gives."""
    fraction = parts["mass"] / parents["mass"][parent_indices]
    n_parts = np.bincount(parent_indices)[parent_indices]
    return fraction >= np.clip(_CLUSTER_WEIGHT_RATIO / n_parts, _CONCENTRATED_FRACTION, 1)


def request_bin_support(column: int, bins: FeatureBins, rule: SupportRule) -> RangeCountRequest:
    """Return the request whose totals `merge_unsupported_bins` needs."""
    lower = np.append(-np.inf, np.nextafter(bins.edges, np.inf))
    upper = np.append(bins.edges, np.inf)
    return RangeCountRequest(column=column, rule=rule, lower=lower, upper=upper)


def merge_unsupported_bins(bins: FeatureBins, support: Array, min_support: int) -> FeatureBins:
    """Return ``bins`` with each whose ``support`` is below ``min_support`` joined to another."""
    is_kept = np.zeros(len(bins.edges), dtype=bool)
    is_kept[np.flatnonzero(support >= min_support)[:-1]] = True
    return select_edges(bins, is_kept)


def select_edges(bins: FeatureBins, is_kept: Array) -> FeatureBins:
    """Return ``bins`` with only the edges where ``is_kept`` holds."""
    missing_bin = int(is_kept[: bins.missing_bin].sum()) + bins.has_missing
    return FeatureBins(bins.edges[is_kept], missing_bin)
