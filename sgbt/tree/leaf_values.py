"""Leaf values from gradient statistics, and their monotonic constraints.

A leaf with gradient sum G and Hessian sum H has the value

    -soft_threshold(G + noise * sqrt(H + l2), l1) / (H + l2),

clipped to ``max_delta_step``. The caller draws ``noise`` independently of the noise of the split
search, and applies the learning rate. A leaf with H below ``min_child_weight`` is 0, without noise.
"""

import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.tree.structure import TreeStructure

# Limits the pairwise comparison of leaves, whose cost is quadratic in their number.
MAX_MONOTONE_DEPTH = 10


# Keeps the weighted mean of empty leaves defined.
_RELATIVE_WEIGHT_OFFSET = 1e-12
# Absorbs the rounding error in a sum of weights.
_RANK_TOLERANCE = 1e-9
# In units of the target's spread. Each bin is about a quarter wider than the one before it.
RESIDUAL_EDGES = 0.002 * np.sinh(np.arange(-11, 11.1, 0.25))


class GradientStatistics(NamedTuple):
    """Gradient and Hessian sums, with the outputs on the first axis."""

    gradient: Array
    hessian: Array


@dataclass(frozen=True, kw_only=True, slots=True)
class Regularization:
    l2: float
    l1: float = 0.0
    min_child_weight: float = 0.0
    max_delta_step: float = 0.0  # 0 disables the limit.


def compute_newton_step(gradient: Array, hessian: Array, regularization: Regularization) -> Array:
    """Return the w that minimises ``gradient w + hessian w² / 2 + l1 |w|``.

    ``hessian`` must include ``l2``. The result is clipped to ``max_delta_step``.
    """
    if regularization.l1:
        gradient = gradient - gradient.clip(-regularization.l1, regularization.l1)
    newton_step: Array = -gradient / hessian
    if regularization.max_delta_step:
        return newton_step.clip(-regularization.max_delta_step, regularization.max_delta_step)
    return newton_step


def compute_leaf_values(
    statistics: GradientStatistics, regularization: Regularization, noise: Array | None = None
) -> Array:
    """Return the leaf values, in the shape of ``statistics.gradient``."""
    is_estimable = statistics.hessian >= max(regularization.min_child_weight, sys.float_info.min)
    hessian = np.where(is_estimable, statistics.hessian + regularization.l2, 1.0)
    gradient = statistics.gradient
    if noise is not None:
        gradient = gradient + noise * np.sqrt(hessian)
    return np.where(is_estimable, compute_newton_step(gradient, hessian, regularization), 0.0)


def compute_leaf_quantiles(
    leaves: Array, residuals: Array, weight: Array, level: float, n_leaves: int
) -> Array:
    """Return the weighted quantile of ``residuals`` in each leaf, or 0 where it is empty.

    Where an interval of values minimises the pinball loss, the result is its midpoint.
    """
    order = np.argsort(residuals)
    # Small integers have a stable radix sort.
    order = order[np.argsort(leaves[order], kind="stable")]
    counts, cumulative = np.bincount(leaves, minlength=n_leaves), weight[order].cumsum()
    ends = counts.cumsum()
    totals = np.append(0, cumulative)[ends]
    leaf_weights = np.diff(totals, prepend=0)
    ranks = totals - leaf_weights * (1 - level + np.array([[1], [-1]]) * _RANK_TOLERANCE)
    indices = cumulative.searchsorted(ranks).clip(ends - counts, ends - 1)
    return np.where(counts > 0, residuals[order[indices]].mean(axis=0), 0.0)


def interpolate_leaf_quantiles(weights: Array, level: float) -> Array:
    """Return quantiles (n_targets, n_leaves) from the residuals' weights between `RESIDUAL_EDGES`.

    ``weights`` has the shape (n_targets, n_bins, n_leaves).
    """
    cumulative = weights.cumsum(axis=1)
    # The fraction of each bin that lies below the quantile. An empty one counts as a whole.
    excess = level * cumulative[:, -1:] - (cumulative - weights)
    fractions = (excess / weights.clip(1e-200)).clip(0, 1)[:, 1:-1]
    quantiles = RESIDUAL_EDGES[0] + (fractions * np.diff(RESIDUAL_EDGES)[:, None]).sum(axis=1)
    return np.where(cumulative[:, -1] > 0, quantiles, 0)


def _find_ordered_leaf_pairs(structure: TreeStructure, monotonic_cst: Array) -> tuple[Array, Array]:
    """Return leaf indices for which ``values[lower_leaves] <= values[upper_leaves]`` must hold.

    Each leaf is a hyperrectangle. Two leaves are ordered if they are adjacent along a constrained
    feature and overlap in all other features.
    """
    split_indices, is_right = structure.compute_leaf_routes()
    splits = structure.splits
    features = np.unique(splits.feature)
    uses_feature = (splits.feature[split_indices] == features[:, None, None]) & (split_indices >= 0)
    threshold = splits.threshold[split_indices]
    lower_bounds = np.where(uses_feature & is_right, threshold, -np.inf).max(axis=2)
    upper_bounds = np.where(uses_feature & ~is_right, threshold, np.inf).min(axis=2)
    excludes_missing = uses_feature & (splits.missing_left[split_indices] == is_right)
    includes_missing = ~excludes_missing.any(axis=2)

    def compute_overlap(index: int) -> Array:
        lower, upper, missing = lower_bounds[index], upper_bounds[index], includes_missing[index]
        is_overlapping: Array = np.maximum.outer(lower, lower) < np.minimum.outer(upper, upper)
        return is_overlapping | np.logical_and.outer(missing, missing)

    n_disjoint_features = np.zeros((len(split_indices), len(split_indices)), dtype=np.uint16)
    for index in range(len(features)):
        n_disjoint_features += ~compute_overlap(index)
    is_ordered = np.zeros(n_disjoint_features.shape, dtype=bool)
    for index in np.flatnonzero(monotonic_cst[features]).tolist():
        is_nonempty = lower_bounds[index] < upper_bounds[index]
        is_adjacent = np.equal.outer(upper_bounds[index], lower_bounds[index])
        is_adjacent &= np.outer(is_nonempty, is_nonempty)
        is_adjacent &= n_disjoint_features == ~compute_overlap(index)
        is_ordered |= is_adjacent if monotonic_cst[features[index]] > 0 else is_adjacent.T
    lower_leaves, upper_leaves = np.nonzero(is_ordered)
    return lower_leaves, upper_leaves


def enforce_monotonicity(
    structure: TreeStructure, values: Array, weights: Array, monotonic_cst: Array
) -> Array:
    """Return ``values`` (n_leaves,) made monotonic by ``monotonic_cst`` (-1, 0 or 1 per feature).

    Pairs of leaves that violate a constraint are pooled to their mean, weighted by ``weights``,
    largest violation first. The input is the final leaf values, so the constraints also hold with
    noise, and for sums of trees.
    """
    if not monotonic_cst[structure.splits.feature].any():
        return values
    lower_leaves, upper_leaves = _find_ordered_leaf_pairs(structure, monotonic_cst)
    values, pool_ids = values.copy(), np.arange(len(values))
    weights = weights + _RELATIVE_WEIGHT_OFFSET * (1 + weights.max())
    while len(lower_leaves):
        violations = values[lower_leaves] - values[upper_leaves]
        max_index = violations.argmax()
        if violations[max_index] <= 0:
            break
        lower_id, upper_id = pool_ids[lower_leaves[max_index]], pool_ids[upper_leaves[max_index]]
        pool = np.flatnonzero((pool_ids == lower_id) | (pool_ids == upper_id))
        pool_ids[pool] = pool[0]
        values[pool] = (values[pool] * weights[pool]).sum() / weights[pool].sum()
    return values
