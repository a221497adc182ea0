"""Grow a tree level by level from aggregated gradient statistics, without access to rows.

The *path* of a node at depth d is its d branch directions as a binary number, with right as 1. Its
*slot* is its index among the level's open nodes, which are those that may still be split.
Several chains' trees can grow together, and each path then begins with its tree's index.

A node's *score* is twice the reduction of its second-order loss by its Newton step: G² / (H + l2)
without ``l1`` or ``max_delta_step``. A split's *gain* is its children's scores minus its parent's,
summed over the outputs, as in XGBoost.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import RandomStreams, StreamId, draw_coarse_normals
from sgbt.tree.constraints import InteractionConstraint
from sgbt.tree.leaf_values import Regularization, compute_newton_step
from sgbt.tree.structure import NO_SPLITS, SplitConditions, TreeStructure

# Paths are stored as uint16.
MAX_DEPTH = 16
# Entries per level, which take 4 GiB as int64.
MAX_HISTOGRAM_SIZE = 2**29
# Scores are computed in batches that fit in the CPU cache.
_SCORES_PER_BATCH = 12_000
# A gain below this fraction of the parent's score may be rounding error.
_GAIN_TOLERANCES: dict[type, float] = {np.float32: 1e-6, np.float64: 1e-14}
# Exceeds any noisy ranking, and is finite in float32 so that 0 times it is 0.
_INVALID_SPLIT_PENALTY = 1e35
# Prevents division by zero in an empty node, and is a normal float32.
_MIN_HESSIAN = 1e-30
_ROOT_SLOTS = np.zeros(1, dtype=np.intp)
_BRANCHES = np.arange(2)


@dataclass(frozen=True, kw_only=True, slots=True)
class TreeParams:
    """The hyperparameters of tree growth."""

    max_depth: int
    symmetric: bool
    regularization: Regularization
    min_split_gain: float = 0.0
    max_features: float = 1.0  # The fraction of features sampled for each split.
    random_strength: float = 0.0
    max_search_bins: int = 32  # As in `CoarseLayout`, if the search may sample thresholds.
    monotonic_cst: Array | None = None  # -1, 0 or 1 for every feature.
    constrains_search: bool = True  # Whether the split search applies monotonic_cst.
    interaction_cst: InteractionConstraint | None = None

    def extend_constraints(self, feature_columns: Array) -> TreeParams:
        """Return a copy whose constraints also cover the features derived from the columns."""
        monotonic, interaction = self.monotonic_cst, self.interaction_cst
        if monotonic is not None:
            monotonic = np.pad(monotonic, (0, len(feature_columns) - len(monotonic)))
        if interaction is not None:
            interaction = replace(interaction, feature_columns=feature_columns)
        return replace(self, monotonic_cst=monotonic, interaction_cst=interaction)


def check_histogram_size(
    params: TreeParams,
    n_total_bins: int,
    n_outputs: int,
    max_nodes: float,
    limit: int = MAX_HISTOGRAM_SIZE,
) -> None:
    """Raise a ValueError if the deepest level's histograms exceed ``limit`` entries."""
    n_nodes = 2 ** (params.max_depth - 1)
    size = (n_nodes if params.symmetric else min(n_nodes, max_nodes)) * n_total_bins * n_outputs
    if size > limit:
        raise ValueError(
            f"max_depth={params.max_depth} with {n_total_bins:,} total bins and {n_outputs} "
            f"outputs needs {size:,.0f} histogram entries per level, and the limit is "
            f"{limit:,}. Lower max_depth or max_bins."
        )


class LevelStatistics(Protocol):
    """The gradient statistics of a level's open nodes. The last candidate sends all rows left."""

    features: Array  # The feature that constraints and sampling see in each candidate.
    candidates: SplitConditions  # Those of each tree in turn.
    n_outputs: int
    dtype: type[np.floating]
    dispersion: float  # The typical gain of an uninformative split.
    is_excluded: Array | None  # (n_nodes, n_candidates), for candidates that must not be chosen.

    def write_left(self, slots: slice, out: Array) -> None:
        """Write the left-child sums of the nodes ``slots`` to ``out``.

        ``out`` has the shape (2, n_outputs, n_nodes, n_candidates): gradients, then Hessians.
        """

    def get_thresholds(self, slots: Array, candidate_indices: Array) -> Array | None:
        """Return node-specific thresholds for ``candidate_indices``, or None if there are none."""


class LevelSplits(NamedTuple):
    """The splits at one depth. A symmetric level has no ``slots`` or ``nodes``.

    It has a split for each tree, which is the last candidate if the tree has no valid one.
    """

    slots: Array | None
    nodes: Array | None
    candidate_indices: Array
    thresholds: Array | None
    gain: Array


class GrownTrees(NamedTuple):
    """Tree i has the leaves from ``leaf_bounds[i]`` up to the next bound, among ``leaf_paths``."""

    structures: list[TreeStructure]
    gains: list[Array]
    leaf_paths: Array  # Padded with 0 (left) below each leaf.
    leaf_bounds: list[int]


def list_children(parents: Array | None, n_paths: int) -> Array:
    """Return the paths of the children of ``parents`` or, if that is None, all ``n_paths``."""
    return np.arange(n_paths) if parents is None else (2 * parents[:, None] + _BRANCHES).ravel()


def compute_split_scores(
    sums: Array,
    regularization: Regularization,
    *,
    n_pooled: int | None,
    monotonic_cst: Array | None,
) -> Array:
    """Return the children's total score, shape (n_nodes / n_pooled, n_candidates).

    ``sums`` has the axes (gradient or Hessian, left or right, output, node, candidate). Only its
    left half must be filled, and it is overwritten. The last candidate sends every row left, so its
    score is the parent's. A candidate also gets the parent's score if it violates its entry of
    ``monotonic_cst`` or, if ``n_pooled`` is None and nodes split separately, if a child is below
    ``min_child_weight``.
    """
    left = sums[:, 0]
    np.subtract(left[..., -1:].copy(), left, out=sums[:, 1])
    gradient, hessian = sums[0], sums[1]
    has_min_weight = is_invalid = None
    if regularization.min_child_weight:
        has_min_weight = hessian >= regularization.min_child_weight
        is_invalid = None if n_pooled else ~has_min_weight.any(axis=1).all(axis=0)
    if regularization.l2 >= 1:
        hessian += regularization.l2
    else:
        # A child's Hessian sum has the rounding error of its parent's, and may have rounded to 0.
        min_hessian = np.finfo(sums.dtype).eps * hessian[0, ..., -1:] + _MIN_HESSIAN
        hessian += np.maximum(regularization.l2, min_hessian)
    if monotonic_cst is not None:
        left_step, right_step = compute_newton_step(gradient[:, 0], hessian[:, 0], regularization)
        is_violation = monotonic_cst * (right_step - left_step) < 0
        is_invalid = is_violation if is_invalid is None else is_invalid | is_violation

    if regularization.l1 or regularization.max_delta_step:
        step = compute_newton_step(gradient, hessian, regularization)
        scores = -step * (2 * gradient + hessian * step) - 2 * regularization.l1 * np.abs(step)
    else:
        scores = np.square(gradient, out=gradient)
        scores /= hessian
    if has_min_weight is not None:
        scores *= has_min_weight
    if is_invalid is not None:
        scores = scores.sum(axis=(0, 1))
        scores = np.where(is_invalid, scores[:, -1:], scores)
    n_nodes, n_candidates = sums.shape[-2:]
    if n_pooled == n_nodes:
        return np.add.reduce(scores.reshape(-1, 1, n_candidates))
    scores = np.add.reduce(scores.reshape(-1, n_nodes, n_candidates))
    return np.add.reduce(scores.reshape(-1, n_pooled, n_candidates), 1) if n_pooled else scores


class TreeGrower:
    """Grows the structures of one iteration's ``n_trees`` trees. Leaf values come separately.

    The children of a level's i-th split have the slots 2i and 2i + 1 in the next level.
    """

    def __init__(
        self, iteration: int, params: TreeParams, streams: RandomStreams, n_trees: int = 1
    ) -> None:
        self.iteration, self.params, self.n_trees = iteration, params, n_trees
        self.levels: list[LevelSplits] = []
        self.depth = 0
        self.open_nodes = np.arange(n_trees)  # The path of the node in each slot.
        self.is_grown = False
        self._streams = streams

    def split_level(self, stats: LevelStatistics, thread_pool: ThreadPool) -> None:
        """Append the best splits as a level. Set ``is_grown`` if none is valid or at max_depth."""
        self._features, self._candidates = stats.features, stats.candidates
        level = self._find_splits(stats, self._compute_scores(stats, thread_pool))
        if level is not None:
            self.levels.append(level)
            self.depth += 1
            self.open_nodes = list_children(level.nodes, self.n_trees << self.depth)
        self.is_grown = level is None or self.depth == self.params.max_depth

    @cached_property
    def result(self) -> GrownTrees:
        """The final structures. They are cached, so read them only when ``is_grown`` is True."""
        return self.get_current_trees()

    def get_current_trees(self) -> GrownTrees:
        """Return the structures of the levels grown so far."""
        n_trees, levels, depth = self.n_trees, self.levels, self.depth
        roots = np.arange(n_trees)
        if not levels:
            structures = [TreeStructure(NO_SPLITS, None)] * n_trees
            return GrownTrees(structures, [np.empty(0)] * n_trees, roots, list(range(n_trees + 1)))
        indices = np.concatenate([level.candidate_indices for level in levels])
        gains = np.concatenate([level.gain for level in levels])
        depths = np.arange(depth).repeat([len(level.gain) for level in levels])
        positions, is_split = None, indices < len(self._features) - 1
        if self.params.symmetric:
            trees, leaf_paths = np.arange(len(indices)) % n_trees, np.arange(n_trees << depth)
            if not is_split.all():
                left_bits = np.bincount(trees, ~is_split << (depth - 1 - depths)).astype(np.intp)
                leaf_paths = leaf_paths[leaf_paths & left_bits.repeat(1 << depth) == 0]
        else:
            nodes = np.concatenate([level.nodes for level in levels if level.nodes is not None])
            trees, positions = nodes >> depths, nodes & ((1 << depths) - 1) | (1 << depths)
            # Each split adds one leaf: the leftmost under its right child.
            leaf_paths = np.concatenate([roots << depth, (2 * nodes + 1) << (depth - 1 - depths)])
            leaf_paths.sort()
        splits = self._candidates[indices + len(self._features) * trees]
        thresholds: list[Any] = [level.thresholds for level in levels]
        if thresholds[0] is not None:
            splits.threshold = np.concatenate(thresholds)
        if n_trees == 1:
            bounds = [0, len(leaf_paths)]
            return GrownTrees([TreeStructure(splits, positions)], [gains], leaf_paths, bounds)
        is_selected = (trees == roots[:, None]) & is_split
        structures = [
            TreeStructure(
                splits[mask], positions[mask] if positions is not None and mask.any() else None
            )
            for mask in is_selected
        ]
        bounds = leaf_paths.searchsorted(np.arange(n_trees + 1) << depth).tolist()
        return GrownTrees(structures, [gains[mask] for mask in is_selected], leaf_paths, bounds)

    def _find_splits(self, stats: LevelStatistics, scores: Array) -> LevelSplits | None:
        """Return the level's best valid splits, or None if there are none."""
        indices, gain, is_valid = self._select_splits(scores, stats)
        if self.params.symmetric:
            if self.n_trees > 1:
                indices, is_valid = np.where(is_valid, indices, scores.shape[1] - 1), is_valid.any()
            thresholds = stats.get_thresholds(_ROOT_SLOTS, indices)
            return LevelSplits(None, None, indices, thresholds, gain) if is_valid else None
        if not len(slots := np.flatnonzero(is_valid)):
            return None
        indices = indices[slots]
        thresholds = stats.get_thresholds(slots, indices)
        return LevelSplits(slots, self.open_nodes[slots], indices, thresholds, gain[slots])

    def _compute_scores(self, stats: LevelStatistics, thread_pool: ThreadPool) -> Array:
        """Return `compute_split_scores` for each open node, or for each symmetric tree."""
        params, n_candidates, n_open = self.params, len(stats.features), len(self.open_nodes)
        monotonic_cst = None
        if params.monotonic_cst is not None and params.constrains_search:
            monotonic_cst = params.monotonic_cst[stats.features]
        # With a power of two, a batch holds whole trees or a part of one.
        batch_size = 1 << (_SCORES_PER_BATCH // (n_candidates * stats.n_outputs)).bit_length()
        n_pooled = min(batch_size, 1 << self.depth) if params.symmetric else None

        def score_batch(start: int) -> Array:
            n_nodes = min(batch_size, n_open - start)
            buffer = np.empty((2, 2, stats.n_outputs, n_nodes, n_candidates), stats.dtype)
            slots, left = slice(start, start + n_nodes), buffer[:, 0]
            stats.write_left(slots, left)
            if stats.is_excluded is not None:
                # A candidate that sends every row left has no gain.
                np.copyto(left, left[..., -1:].copy(), where=stats.is_excluded[slots])
            return compute_split_scores(
                buffer, params.regularization, n_pooled=n_pooled, monotonic_cst=monotonic_cst
            )

        if n_open <= batch_size:
            return score_batch(0)
        # For small batches, the threading overhead exceeds the speedup.
        use_threads = n_candidates * stats.n_outputs > 2 * _SCORES_PER_BATCH
        map_batches = thread_pool.map if use_threads else map
        scores = np.concatenate(list(map_batches(score_batch, range(0, n_open, batch_size))))
        if params.symmetric and len(scores) > self.n_trees:
            scores = np.add.reduce(scores.reshape(self.n_trees, -1, n_candidates), axis=1)
        return scores

    @cached_property
    def _generator(self) -> np.random.Generator:
        return self._streams.create_generator(StreamId.SEARCH, self.iteration)

    def _get_branch_features(self) -> Array:
        """Return the features above each open node, or those of each symmetric tree."""
        features = np.empty((self.n_trees, 0), dtype=np.intp)
        for level in self.levels:
            parents = features if level.slots is None else features[level.slots]
            features = np.column_stack([parents, self._features[level.candidate_indices]])
            features = features if level.slots is None else features.repeat(2, axis=0)
        return features

    def _draw_excluded_candidates(self, n_splits: int) -> Array | None:
        """Return the mask (n_splits, n_candidates) of the features that a split may not use."""
        params, features, is_allowed = self.params, self._features, None
        if params.interaction_cst is not None:
            is_allowed = params.interaction_cst.find_allowed_features(self._get_branch_features())
        if params.max_features < 1:
            is_eligible = np.bincount(features)[None] > 0
            if is_allowed is not None:
                is_eligible = is_eligible & is_allowed[:, : is_eligible.size]
            keys = self._generator.random((n_splits, is_eligible.shape[1])) - is_eligible
            n_sampled = (params.max_features * is_eligible.sum(axis=1, keepdims=True)).round()
            is_allowed = is_eligible & (keys.argsort().argsort() < n_sampled.clip(1))
        return None if is_allowed is None else ~is_allowed.take(features, axis=1)

    def _draw_ranking_noise(self, dispersion: float) -> Array:
        """Return the level's noise for each candidate, which the nodes of one tree share."""
        params = self.params
        if self.depth == 0:
            shape = params.max_depth, self.n_trees, len(self._features)
            self._noise = draw_coarse_normals(self._generator, math.prod(shape)).reshape(shape)
            self._noise *= params.random_strength * dispersion**0.5
        noise: Array = self._noise[self.depth]
        if params.symmetric or self.n_trees == 1:
            return noise
        return noise.take(self.open_nodes >> self.depth, axis=0)

    def _select_splits(self, scores: Array, stats: LevelStatistics) -> tuple[Array, Array, Any]:
        """Return the best candidate index, its gain and its validity for each row of ``scores``."""
        is_single_split = len(scores) == 1
        # Python scalars are faster than arrays of one element.
        parent_score = scores.item(-1) if is_single_split else scores[:, -1:]
        tolerance = _GAIN_TOLERANCES[stats.dtype]
        min_gain = self.params.min_split_gain + tolerance * parent_score
        ranking = gains = scores - parent_score
        if self.params.min_split_gain < 0:
            # Exclude candidates that send all rows left, which min_split_gain < 0 would accept.
            np.putmask(gains, gains == 0, -np.inf)
        if (is_excluded := self._draw_excluded_candidates(len(scores))) is not None:
            np.putmask(gains, is_excluded, -np.inf)
        if self.params.random_strength:
            ranking = np.sqrt(np.maximum(gains, 0))
            ranking += self._draw_ranking_noise(stats.dispersion)
            # Faster than a masked assignment, whose branches cannot be predicted.
            ranking -= (gains <= min_gain) * np.float32(_INVALID_SPLIT_PENALTY)
        best_indices = ranking.argmax(axis=1)
        if is_single_split:
            gain = gains.take(best_indices)
            return best_indices, gain, gain.item() > min_gain
        gain = gains[np.arange(len(best_indices)), best_indices]
        return best_indices, gain, gain > min_gain[:, 0]
