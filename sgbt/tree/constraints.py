"""Interaction constraints and minimum leaf sizes, as masks of the candidates that they exclude."""

from dataclasses import dataclass

import numpy as np

from sgbt._utils.arrays import Array


@dataclass(frozen=True, slots=True)
class InteractionConstraint:
    """A branch may use up to ``max_columns`` columns, which must all be in one of ``groups``."""

    groups: Array  # A mask of shape (n_groups, n_columns).
    max_columns: int
    feature_columns: Array  # The column of each feature. Derived features count as their column.

    def find_allowed_features(self, used_features: Array) -> Array:
        """Return a mask (n_nodes, n_features), given their ``used_features`` (n_nodes, d)."""
        used_columns = self.feature_columns[used_features]
        is_used = np.zeros((len(used_columns), self.groups.shape[1]), dtype=bool)
        np.put_along_axis(is_used, used_columns, True, axis=1)
        is_allowed = self.groups[:, used_columns].all(axis=2).T @ self.groups
        is_full = is_used.sum(axis=1, keepdims=True) >= self.max_columns
        return np.where(is_full, is_used, is_allowed)[:, self.feature_columns]


def find_small_splits(left: Array, right: Array, min_count: int, n_symmetric_trees: int) -> Array:
    """Return which candidates make a child too small, given counts (n_nodes, n_candidates)."""
    is_small: Array = (left < min_count) | (right < min_count)
    if n_symmetric_trees:
        # One candidate splits every node of a tree, and an empty child holds no rows to describe.
        by_tree = is_small.reshape(n_symmetric_trees, -1, is_small.shape[1])
        has_small_child = (is_small & (left > 0) & (right > 0)).reshape(by_tree.shape).any(axis=1)
        by_tree[:] = (has_small_child | by_tree.all(axis=1))[:, None]
    return is_small
