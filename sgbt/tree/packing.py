"""Many trees as a few concatenated arrays, which are far faster to store and to send."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.tree.structure import SplitConditions, Tree, TreeStructure

TREE_ARRAY_DTYPES = {
    "n_splits": "int64",
    "is_symmetric": "bool",
    "has_cover": "bool",
    "position": "int64",
    "feature": "int64",
    "threshold": "float64",
    "missing_left": "bool",
    "gain": "float64",
    "value": "float64",
    "cover": "float64",
}


def concatenate_trees(trees: Sequence[Tree]) -> dict[str, Array]:
    """Concatenate each array of ``trees`` across the trees, in their order."""
    structures = [tree.structure for tree in trees]
    parts: dict[str, Any] = {
        "n_splits": [[len(structure.splits) for structure in structures]],
        "is_symmetric": [[structure.positions is None for structure in structures]],
        "has_cover": [[tree.cover is not None for tree in trees]],
        "position": [item.positions for item in structures if item.positions is not None],
        "feature": [structure.splits.feature for structure in structures],
        "threshold": [structure.splits.threshold for structure in structures],
        "missing_left": [structure.splits.missing_left for structure in structures],
        "gain": [tree.gain for tree in trees],
        "value": [tree.values for tree in trees] or [np.empty((0, 1))],
        "cover": [tree.cover for tree in trees if tree.cover is not None],
    }
    return {
        name: np.concatenate(parts[name] or [[]]).astype(dtype, copy=False)
        for name, dtype in TREE_ARRAY_DTYPES.items()
    }


def count_tree_entries(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return each tree's number of entries in each of the concatenated arrays."""
    n_splits, is_symmetric = arrays["n_splits"], arrays["is_symmetric"]
    n_leaves = np.where(is_symmetric, 2 ** (n_splits * is_symmetric), n_splits + 1)
    return {
        "position": n_splits * ~is_symmetric,
        **dict.fromkeys(["feature", "threshold", "missing_left", "gain"], n_splits),
        "value": n_leaves,
        "cover": n_leaves * arrays["has_cover"],
    }


def split_trees(arrays: Mapping[str, Array]) -> tuple[Tree, ...]:
    """Invert `concatenate_trees`. The trees' arrays are views."""
    parts = [
        [arrays[name][start:stop] for start, stop in pairwise([0, *counts.cumsum().tolist()])]
        for name, counts in count_tree_entries(arrays).items()
    ]
    flags = arrays["is_symmetric"].tolist(), arrays["has_cover"].tolist()
    return tuple(
        Tree(
            TreeStructure(SplitConditions(*splits), None if is_symmetric else positions),
            values,
            cover if has_cover else None,
            gain,
        )
        for is_symmetric, has_cover, positions, *splits, gain, values, cover in zip(
            *flags, *parts, strict=True
        )
    )
