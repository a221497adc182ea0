"""Traverse many trees, and sum their leaf values.

`BitsetTraversal` evaluates each distinct split once, for 64 rows per word, and selects each level's
branch from its nodes' results by the preceding branches. `NodeTraversal` handles deep trees node by
node. Both yield *leaf codes* of the shape (n_trees, n_rows), in batches of a multiple of
``group_size`` trees. A tree's entry of ``leaf_by_code`` maps its codes to leaf indices, or is None
if they are equal.

Trees are summed in pairs, so that one lookup serves two trees, and pairs in groups, so that
shrinkage costs one multiplication per group. The summation order depends only on the tree index, so
a prediction is bit-identical for any batch of rows and any number of subsequent trees.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, pairwise
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array, find_run_starts, split_into_chunks, sum_in_place
from sgbt.preprocessing.binning import count_edges_below
from sgbt.tree.structure import SplitConditions, TreeStructure, compute_depths

# Small enough that the product of a group's shrinkage factors cannot underflow.
_GROUP_SIZE = 16
# Up to this row count, one lookup serves all groups.
_MAX_GROUPED_LOOKUP_ROWS = 2048
# A pair of trees has a uint16 index into its joint table.
_MAX_PAIR_TABLE_SIZE = 2**16
# Bounds the temporary arrays of node traversal, for cache locality.
_NODES_PER_BATCH = 2**15
# Bounds the temporary arrays of bitset traversal, for cache locality.
_BYTES_PER_BATCH = 2**20
# Up to this row count, the overhead of a loop over features dominates.
_MAX_DIRECT_COMPARISON_ROWS = 256
# Up to this many rows, or values of their state, NumPy's overhead per call is most of the time.
_MAX_UNPACKED_ROWS = _MAX_SCALAR_STATE_SIZE = 8
# The shifts and masks of an 8 x 8 bit matrix transposition.
_TRANSPOSE_STEPS = [
    (4, np.uint64(0x0F0F0F0F0F0F0F0F)),
    (2, np.uint64(0x3333333333333333)),
    (1, np.uint64(0x5555555555555555)),
]
# Bitset traversal returns paths as uint16.
_MAX_SYMMETRIC_BITSET_DEPTH = 16
# Bitset traversal evaluates all 2**depth nodes of a non-symmetric tree.
_MAX_BITSET_DEPTH = 10
# Binning a feature before the comparisons is faster above a threshold count, which is lower for
# batches of more than this many rows.
_LARGE_BATCH_ROWS = 2000
_MAX_UNBINNED_LARGE_BATCH, _MAX_UNBINNED = 16, 256


def _split_into_batches(length: int, size: int, group_size: int) -> list[slice]:
    """Split ``range(length)`` into slices of about ``size``, a multiple of ``group_size``."""
    size = max(1, size // group_size) * group_size
    return [slice(start, start + size) for start in range(0, length, size)]


class NodeTraversal:
    """Traverses one table of all splits. Entry 0 is a self-loop for rows that reached a leaf."""

    def __init__(self, structures: Sequence[TreeStructure], splits: SplitConditions) -> None:
        sentinel = SplitConditions(np.zeros(1, np.intp), np.full(1, np.inf), np.ones(1, bool))
        self._splits = SplitConditions.concatenate([sentinel, splits])
        self._depth = max(structure.depth for structure in structures)
        children, left_leaf_counts, roots = [np.zeros((1, 2), np.intp)], [np.zeros(1, np.intp)], []
        split_offset = 1
        for structure in structures:
            n_splits = len(structure.splits)
            if structure.positions is None:
                child_indices = np.arange(1, n_splits + 1)[:, None].repeat(2, axis=1)
                is_split = child_indices < n_splits
                left_leaf_counts.append(2 ** np.arange(n_splits)[::-1])
            else:
                child_positions = 2 * structure.positions[:, None] + np.arange(2)
                child_indices = np.searchsorted(structure.positions, child_positions)
                is_split = structure.positions.take(child_indices, mode="clip") == child_positions
                left_leaf_counts.append(np.diff(structure.find_first_leaves(child_positions))[:, 0])
            children.append(np.where(is_split, split_offset + child_indices, 0))
            roots.append(split_offset if n_splits else 0)
            split_offset += n_splits
        self._children = np.concatenate(children).ravel()
        self._left_leaf_counts = np.concatenate(left_leaf_counts)
        self._roots = np.array(roots)
        self.leaf_by_code: list[Array | None] = [None] * len(structures)

    def iterate_leaf_codes(self, features: Array, group_size: int) -> Iterator[Array]:
        n_rows = features.shape[1]
        rows, splits = np.arange(n_rows), self._splits
        for trees in _split_into_batches(len(self._roots), _NODES_PER_BATCH // n_rows, group_size):
            split_indices = self._roots[trees, None].repeat(n_rows, axis=1)
            leaf_indices = np.zeros_like(split_indices)
            for _ in range(self._depth):
                conditions = splits[split_indices]
                is_right = conditions.goes_right(features.take(conditions.feature * n_rows + rows))
                leaf_indices += is_right * self._left_leaf_counts.take(split_indices)
                split_indices = self._children.take(2 * split_indices + is_right)
            yield leaf_indices


def _pack_bits(mask: Array) -> Array:
    return np.packbits(mask, axis=-1, bitorder="little")


def _transpose_bits(branches: list[Array]) -> Array:
    """Convert up to 8 levels' ``branches``, each (n_trees, n_words), to a byte per tree and row.

    Each byte position of the eight bit planes is transposed as an 8 x 8 matrix, so bit k of byte i
    must represent the row ``k * n_bytes + i``.
    """
    planes = np.empty((8, *branches[0].shape), dtype=np.uint64)
    planes[len(branches) :] = 0
    for plane, branch in zip(planes, reversed(branches), strict=False):
        plane[:] = branch
    for shift, mask in _TRANSPOSE_STEPS:
        low, high = planes.reshape(4 // shift, 2, -1).transpose(1, 0, 2)
        delta = low >> np.uint64(shift)
        delta ^= high
        delta &= mask
        high ^= delta
        delta <<= np.uint64(shift)
        low ^= delta
    return planes.transpose(1, 0, 2).copy().reshape(planes.shape[1], -1).view(np.uint8)


class BitsetTraversal:
    """Leaf codes are paths. A shallower tree is padded at the root with split 0, always left."""

    def __init__(self, structures: Sequence[TreeStructure], splits: SplitConditions) -> None:
        order = np.lexsort((splits.missing_left, splits.threshold, splits.feature))
        sorted_splits = splits[order]
        keys = sorted_splits.feature, sorted_splits.threshold, sorted_splits.missing_left
        starts = find_run_starts(*keys)
        self._splits = sorted_splits[starts]
        split_ids = np.empty(len(order), dtype=np.intp)
        split_ids[order] = np.searchsorted(starts, np.arange(len(order)), side="right")

        self._depth = max(1, *(structure.depth for structure in structures))
        self._is_symmetric = all(structure.positions is None for structure in structures)
        width = self._depth if self._is_symmetric else 2**self._depth
        self._split_indices = np.zeros((width, len(structures)), dtype=np.intp)
        self.leaf_by_code: list[Array | None] = []
        end = 0
        for tree_column, structure in zip(self._split_indices.T, structures, strict=True):
            start, end = end, end + len(structure.splits)
            tree_splits, is_symmetric = split_ids[start:end], structure.positions is None
            self.leaf_by_code.append(None if is_symmetric else structure.map_paths_to_leaves())
            if self._is_symmetric:
                tree_column[width - len(tree_splits) :] = tree_splits
                continue
            positions = structure.expand_splits()[0]
            depths = compute_depths(positions)
            padded_positions = positions + ((2 ** (self._depth - structure.depth) - 1) << depths)
            tree_column[padded_positions] = tree_splits[depths] if is_symmetric else tree_splits

    @cached_property
    def _splits_by_feature(self) -> list[tuple[slice, Array, Array]]:
        """Each feature's slice of splits, finite thresholds, and threshold index per split."""
        feature_splits = []
        for start, end in pairwise([*find_run_starts(self._splits.feature), len(self._splits)]):
            edges, edge_indices = np.unique(self._splits.threshold[start:end], return_inverse=True)
            feature_splits.append((slice(start, end), edges[edges < np.inf], edge_indices))
        return feature_splits

    def _compute_split_bitsets(self, features: Array) -> Array:
        """Return is-right bitsets (1 + n_distinct_splits, n_words) in `_transpose_bits` order."""
        splits, n_rows = self._splits, features.shape[1]
        n_bytes = -(-n_rows // 64) * 8
        words = np.zeros((len(splits) + 1, n_bytes // 8), dtype=np.uint64)
        bits = words[1:].view(np.uint8)
        rows = np.arange(8 * n_bytes).reshape(8, -1).T.ravel()
        if n_rows <= _MAX_DIRECT_COMPARISON_ROWS:
            for chunk in split_into_chunks(len(splits), _BYTES_PER_BATCH // n_rows):
                is_right = np.zeros((len(bits[chunk]), 8 * n_bytes), dtype=bool)
                values = features.take(splits.feature[chunk], axis=0)
                is_right[:, :n_rows] = splits[chunk, None].goes_right(values)
                bits[chunk] = _pack_bits(is_right.take(rows, axis=1))
            return words
        max_unbinned = _MAX_UNBINNED_LARGE_BATCH if n_rows > _LARGE_BATCH_ROWS else _MAX_UNBINNED
        by_feature = self._splits_by_feature
        for column, (split_slice, edges, edge_indices) in zip(features, by_feature, strict=True):
            values, thresholds = column.take(rows, mode="clip"), splits.threshold[split_slice]
            is_missing = np.isnan(values)
            if len(thresholds) > max_unbinned:
                values = count_edges_below(edges, values)
                thresholds = edge_indices.astype(values.dtype)
            for chunk in split_into_chunks(len(thresholds), _BYTES_PER_BATCH // n_rows):
                bits[split_slice][chunk] = _pack_bits(values > thresholds[chunk, None])
            if is_missing.any():
                missing_bits = _pack_bits(is_missing)
                bits[split_slice] &= ~missing_bits
                bits[split_slice][~splits.missing_left[split_slice]] |= missing_bits
        return words

    def _select_branches(self, bits: Array, split_indices: Array) -> list[Array]:
        """Return each level's is-right bitsets (n_trees, n_words) from the split ``bits``."""
        if self._is_symmetric:
            return list(bits.take(split_indices, axis=0))
        branches: list[Array] = []
        for level in range(self._depth):
            node_bits = bits.take(split_indices[2**level : 2 ** (level + 1)], axis=0)
            for branch in branches:
                left, right = node_bits[: len(node_bits) // 2], node_bits[len(node_bits) // 2 :]
                right ^= left
                right &= branch
                right ^= left
                node_bits = right
            branches.append(node_bits[0])
        return branches

    def _find_paths(self, features: Array) -> Array:
        """Return the paths (n_trees, n_rows) of too few rows to gain from packed bits."""
        n_rows, n_trees = features.shape[1], self._split_indices.shape[1]
        is_right = np.zeros((len(self._splits) + 1, n_rows), dtype=np.uint8)
        is_right[1:] = self._splits[:, None].goes_right(features.take(self._splits.feature, axis=0))
        if self._is_symmetric:
            branches = is_right.take(self._split_indices, axis=0)
            bit_values = (1 << np.arange(self._depth)[::-1]).astype(np.uint16)
            return np.add.reduce(branches * bit_values[:, None, None], dtype=np.uint16)
        positions, trees = np.ones((n_trees, n_rows), dtype=np.intp), np.arange(n_trees)[:, None]
        for _ in range(self._depth):
            split_indices = self._split_indices.take(positions * n_trees + trees)
            positions += positions + is_right.take(split_indices * n_rows + np.arange(n_rows))
        return positions - (1 << self._depth)

    def iterate_leaf_codes(self, features: Array, group_size: int) -> Iterator[Array]:
        if features.shape[1] <= _MAX_UNPACKED_ROWS:
            yield self._find_paths(features)
            return
        bits, (width, n_trees) = self._compute_split_bitsets(features), self._split_indices.shape
        batch_size = _BYTES_PER_BATCH // (bits[0].nbytes * max(8, width // 4))
        for batch in _split_into_batches(n_trees, batch_size, group_size):
            split_indices, paths = self._split_indices[:, batch], []
            for trees in split_into_chunks(split_indices.shape[1], batch_size):
                branches = self._select_branches(bits, split_indices[:, trees])
                path = _transpose_bits(branches[-8:])
                if self._depth > 8:
                    path = _transpose_bits(branches[:-8]).astype(np.uint16) << 8 | path
                paths.append(path[:, : features.shape[1]])
            yield paths[0] if len(paths) == 1 else np.concatenate(paths)


class Forest:
    """Tree structures prepared for traversal. Inputs hold only the features ``used_features``."""

    def __init__(self, structures: Sequence[TreeStructure]) -> None:
        self._structures = structures
        splits = SplitConditions.concatenate([structure.splits for structure in structures])
        self.used_features, feature_indices = np.unique(splits.feature, return_inverse=True)
        self._splits = SplitConditions(feature_indices, splits.threshold, splits.missing_left)

    @cached_property
    def traversal(self) -> NodeTraversal | BitsetTraversal:
        is_symmetric = all(structure.positions is None for structure in self._structures)
        max_depth = _MAX_SYMMETRIC_BITSET_DEPTH if is_symmetric else _MAX_BITSET_DEPTH
        is_deep = any(structure.depth > max_depth for structure in self._structures)
        return (NodeTraversal if is_deep else BitsetTraversal)(self._structures, self._splits)

    def iterate_leaf_indices(self, features: Array) -> Iterator[Array]:
        """Yield each tree's leaf indices for ``features``, shape (len(used_features), n_rows)."""
        if self._structures:
            tree_codes = chain.from_iterable(self.traversal.iterate_leaf_codes(features, 1))
            for codes, leaf_by_code in zip(tree_codes, self.traversal.leaf_by_code, strict=True):
                yield codes if leaf_by_code is None else leaf_by_code.take(codes)


class EnsemblePredictor:
    """Computes ``state = shrinkage_factors[k] * state + values[k][leaf]`` for each tree k.

    ``forest`` must have at least one tree. The result equals this recurrence up to rounding.
    """

    def __init__(
        self, forest: Forest, baseline: Array, values: Sequence[Array], shrinkage_factors: Array
    ) -> None:
        self._traversal, self._baseline_prediction = forest.traversal, baseline
        padding = np.ones(-len(shrinkage_factors) % _GROUP_SIZE)
        group_factors = np.append(shrinkage_factors, padding).reshape(-1, _GROUP_SIZE)
        self._cumulative_shrinkage = group_factors.cumprod(axis=1).ravel().tolist()
        tables = [
            leaf_values if leaf_by_code is None else leaf_values.take(leaf_by_code, axis=0)
            for leaf_values, leaf_by_code in zip(values, self._traversal.leaf_by_code, strict=True)
        ]
        sizes = [len(table) for table in tables]
        self._offsets = np.cumsum([0, *sizes])
        divisors = np.repeat(self._cumulative_shrinkage[: len(sizes)], sizes)
        self._leaf_table = np.concatenate(tables) / divisors[:, None]

    def _get_tree_table(self, tree_index: int) -> Array:
        return self._leaf_table[self._offsets[tree_index] : self._offsets[tree_index + 1]]

    def _sum_tree_pair(self, codes: Array, tree_index: int) -> Array:
        """Return the sum (n_rows, n_outputs) of the one or two trees starting at ``tree_index``."""
        first_table = self._get_tree_table(tree_index)
        if len(codes) == 1:
            return first_table.take(codes[0], axis=0, mode="clip")
        second_table = self._get_tree_table(tree_index + 1)
        if first_table.size * len(second_table) > min(codes.shape[1] // 2, _MAX_PAIR_TABLE_SIZE):
            total = first_table.take(codes[0], axis=0, mode="clip")
            total += second_table.take(codes[1], axis=0, mode="clip")
            return total
        pair_codes = codes[0].astype(np.uint16)
        pair_codes *= len(second_table)
        pair_codes += codes[1].astype(np.uint16)
        pair_table = (first_table[:, None] + second_table).reshape(-1, first_table.shape[1])
        return pair_table.take(pair_codes, axis=0, mode="clip")

    def _sum_tree_groups(self, codes: Array, tree_index: int) -> Iterable[Array]:
        """Return each group's sum (n_rows, n_outputs) for ``codes`` (n_groups, n_trees, n_rows)."""
        n_groups, n_trees, n_rows = codes.shape
        pair_offsets = range(0, n_trees, 2)
        if n_rows > _MAX_GROUPED_LOOKUP_ROWS:
            return (
                sum_in_place(
                    self._sum_tree_pair(group_codes[offset : offset + 2], group_start + offset)
                    for offset in pair_offsets
                )
                for group_start, group_codes in zip(count(tree_index, _GROUP_SIZE), codes)
            )
        offsets = self._offsets[tree_index : tree_index + n_groups * n_trees]
        offsets = offsets.reshape(n_groups, n_trees, 1)

        if codes.size <= _NODES_PER_BATCH and n_trees == _GROUP_SIZE:
            values = self._leaf_table.take(offsets + codes, axis=0, mode="clip").swapaxes(0, 1)
            return sum_in_place(values[::2] + values[1::2])

        def look_up_values(offset: int) -> Array:
            return self._leaf_table.take(offsets[:, offset] + codes[:, offset], axis=0, mode="clip")

        return sum_in_place(
            sum_in_place(map(look_up_values, range(offset, min(offset + 2, n_trees))))
            for offset in pair_offsets
        )

    def _add_groups(self, state: Array, group_sums: Iterable[Array], n_summed: int) -> Array:
        """Return ``state`` after the groups that follow the first ``n_summed`` trees."""
        factors = self._cumulative_shrinkage[n_summed + _GROUP_SIZE - 1 :: _GROUP_SIZE]

        def apply_recurrence(value: Any, terms: Iterable[Any]) -> Any:
            for term, factor in zip(terms, factors, strict=False):
                value = (value + term) * factor
            return value

        if state.size > _MAX_SCALAR_STATE_SIZE or not isinstance(group_sums, np.ndarray):
            return apply_recurrence(state, group_sums)
        terms = group_sums.reshape(-1, state.size).T.tolist()
        return np.reshape(
            list(map(apply_recurrence, state.ravel().tolist(), terms, strict=True)), state.shape
        )

    def iterate_states(self, features: Array, tree_counts: Iterable[int]) -> Iterator[Array]:
        """Yield the state (n_outputs, n_rows) after each of the increasing ``tree_counts``."""
        n_rows, pending_counts, n_summed = features.shape[1], deque(tree_counts), 0
        state = self._baseline_prediction[None].repeat(n_rows, axis=0)
        for codes in self._traversal.iterate_leaf_codes(features, _GROUP_SIZE):
            while pending_counts and len(codes):
                n_trees = min(pending_counts[0] - n_summed, len(codes))
                if n_full := n_trees // _GROUP_SIZE * _GROUP_SIZE:
                    groups, codes = codes[:n_full].reshape(-1, _GROUP_SIZE, n_rows), codes[n_full:]
                    group_sums = self._sum_tree_groups(groups, n_summed)
                    state, n_summed = (
                        self._add_groups(state, group_sums, n_summed),
                        n_summed + n_full,
                    )
                if n_trees > n_full:
                    [partial_sum] = self._sum_tree_groups(codes[None, : n_trees - n_full], n_summed)
                    factor = self._cumulative_shrinkage[pending_counts.popleft() - 1]
                    yield ((state + partial_sum) * factor).T
                elif pending_counts[0] == n_summed:
                    pending_counts.popleft()
                    yield state.T
            if not pending_counts:
                return
