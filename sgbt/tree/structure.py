"""The structure, leaf values and node table of a fitted tree.

A node's *position* is its heap index: 1 for the root, and 2p and 2p + 1 for the children of p. A
row goes left if its value is at most the threshold. Leaves are indexed from left to right.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from sgbt._utils.arrays import Array

# `compute_depths` converts positions to float64, which must be exact.
MAX_STORED_DEPTH = 52
# A negligible cover for empty leaves, so that ratios of covers are defined.
_MIN_COVER_FRACTION = 1e-13


@dataclass(slots=True)
class SplitConditions:
    """Parallel arrays that describe splits or split candidates."""

    feature: Array
    threshold: Array
    missing_left: Array

    def __len__(self) -> int:
        return len(self.feature)

    def __getitem__(self, index: int | Array | slice | tuple[slice, None]) -> SplitConditions:
        return SplitConditions(self.feature[index], self.threshold[index], self.missing_left[index])

    def goes_right(self, values: Array) -> Array:
        """Return whether each of the feature ``values``, broadcast to the splits, goes right."""
        is_right: Array = values > self.threshold
        is_missing = np.isnan(values)
        return is_right | is_missing & ~self.missing_left if is_missing.any() else is_right

    @staticmethod
    def concatenate(parts: list[SplitConditions]) -> SplitConditions:
        parts = [NO_SPLITS, *parts]
        return SplitConditions(
            np.concatenate([part.feature for part in parts]),
            np.concatenate([part.threshold for part in parts]),
            np.concatenate([part.missing_left for part in parts]),
        )


NO_SPLITS = SplitConditions(np.empty(0, np.intp), np.empty(0), np.empty(0, bool))


def compute_depths(positions: Array) -> Array:
    """Return the depth of each node in ``positions``. The root has depth 0."""
    return np.frexp(positions)[1].astype(np.int64) - 1


@dataclass(frozen=True, eq=False)
class TreeStructure:
    """The splits of a tree.

    A symmetric tree has one split per level, and ``positions`` is None. Any other tree has one
    split per internal node, sorted by position.
    """

    splits: SplitConditions
    positions: Array | None

    @cached_property
    def depth(self) -> int:
        if self.positions is None or not len(self.positions):
            return len(self.splits)
        return int(self.positions[-1]).bit_length()

    @cached_property
    def leaf_positions(self) -> Array:
        n_paths = np.diff(self.leaf_paths, append=2**self.depth)
        return (self.leaf_paths + 2**self.depth) // n_paths

    @cached_property
    def leaf_paths(self) -> Array:
        """Each leaf's branch directions as ``depth`` bits, padded with 0 (left) below the leaf."""
        if self.positions is None:
            return np.arange(2**self.depth)
        # Each split adds one leaf: the leftmost under its right child.
        paths = np.zeros(len(self.positions) + 1, dtype=np.int64)
        paths[1:] = self._compute_paths(2 * self.positions + 1)
        paths.sort()
        return paths

    def _compute_paths(self, positions: Array) -> Array:
        return (positions << (self.depth - compute_depths(positions))) - 2**self.depth

    def find_first_leaves(self, positions: Array) -> Array:
        """Return the index of the leftmost leaf under each node in ``positions``."""
        return np.searchsorted(self.leaf_paths, self._compute_paths(positions))

    def map_paths_to_leaves(self) -> Array:
        """Return the leaf index of each of the ``2 ** depth`` paths."""
        return self.leaf_paths[1:].searchsorted(np.arange(2**self.depth), side="right")

    def expand_splits(self) -> tuple[Array, SplitConditions]:
        """Return the position and the split of every internal node, also for a symmetric tree."""
        if self.positions is not None:
            return self.positions, self.splits
        positions = np.arange(1, 2**self.depth)
        return positions, self.splits[compute_depths(positions)]

    def compute_leaf_routes(self) -> tuple[Array, Array]:
        """Return the split indices and the is-right flags on each leaf's path.

        Both have the shape (n_leaves, depth). The split index is -1 from the leaf's depth on.
        """
        depths = np.arange(self.depth)
        is_right = (self.leaf_paths[:, None] >> (self.depth - 1 - depths)) & 1 == 1
        if self.positions is None:
            return np.broadcast_to(depths, is_right.shape), is_right
        ancestor_distances = compute_depths(self.leaf_positions)[:, None] - depths
        ancestors = self.leaf_positions[:, None] >> ancestor_distances.clip(0)
        split_indices = np.searchsorted(self.positions, ancestors)
        return np.where(ancestor_distances > 0, split_indices, -1), is_right


@dataclass(frozen=True, eq=False, slots=True)
class Tree:
    """A fitted tree.

    ``values`` (n_leaves, n_outputs) includes the learning rate, but not later shrinkage. ``gain``
    has one entry per split. ``cover`` is each leaf's training weight, or None if unknown.
    """

    structure: TreeStructure
    values: Array
    cover: Array | None
    gain: Array

    def scale_values(self, factor: float | Array) -> Tree:
        return replace(self, values=self.values * factor)


class NodeTable:
    """An explicit list of a tree's nodes, for SHAP values and exports.

    Node 0 is the root, and split i has the children 2i + 1 and 2i + 2.
    """

    def __init__(self, structure: TreeStructure) -> None:
        split_positions, self.conditions = structure.expand_splits()
        self.positions = np.append(1, 2 * split_positions[:, None] + np.arange(2))
        self.splits = self.positions.searchsorted(split_positions)  # Node index per split.
        self.left = 2 * np.arange(len(self.splits)) + 1
        self.leaves = self.positions.searchsorted(structure.leaf_positions)
        level_bounds = compute_depths(split_positions).searchsorted(np.arange(structure.depth + 1))
        #: For each depth, a slice of split indices and a slice of their children's node indices.
        self.levels = [
            (slice(start, stop), slice(2 * start + 1, 2 * stop + 1))
            for start, stop in pairwise(level_bounds.tolist())
        ]

    def __len__(self) -> int:
        return len(self.positions)

    def sum_over_subtrees(self, values: Array) -> Array:
        """Set each internal node's entry of ``values`` (n_nodes, ...) to its children's sum."""
        for splits, children in reversed(self.levels):
            values[self.splits[splits]] = values[children][::2] + values[children][1::2]
        return values

    def scatter_to_nodes(self, values: Array, nodes: Array, fill_value: float = 0) -> Array:
        """Return an array (n_nodes, ...) with ``values`` at ``nodes``, and else ``fill_value``."""
        node_values = np.full((len(self), *values.shape[1:]), fill_value, dtype=values.dtype)
        node_values[nodes] = values
        return node_values

    def compute_covers(self, leaf_covers: Array) -> Array:
        """Return every node's cover, shape (n_nodes,). All covers are positive."""
        covers = np.maximum(leaf_covers, _MIN_COVER_FRACTION * leaf_covers.sum() or 1.0)
        return self.sum_over_subtrees(self.scatter_to_nodes(covers, self.leaves))
