"""Turn splits on encoded categories into sets of categories, and bound the size of those sets.

A model stores one threshold for such a split. As a set, it has about half of the categories.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.io import exporting
from sgbt.io.exporting import FlatTree
from sgbt.model.ensemble import Chain, Model
from sgbt.preprocessing.categorical_encoding import CategoryEncoding
from sgbt.tree.structure import SplitConditions


class SplitKey(NamedTuple):
    """Identifies a split, which recurs across a symmetric tree's level and across trees."""

    chain: Chain
    feature: int
    threshold: float
    missing_left: bool

    @property
    def column(self) -> int:
        return int(self.chain.feature_columns[self.feature])


def get_split_key(flat_tree: FlatTree, index: int) -> SplitKey:
    splits = flat_tree.nodes.conditions
    fields = splits.feature, splits.threshold, splits.missing_left
    return SplitKey(flat_tree.chain, *(values.item(index) for values in fields))


class CategorySplits:
    """The categorical splits of ``model``, for the category codes ``get_codes(column_index)``."""

    def __init__(self, model: Model, get_codes: Callable[[int], Array]) -> None:
        self._model = model

        @cache
        def encode_codes(chain: Chain, feature: int) -> Array:
            encoding = chain.encodings[feature - chain.n_columns]
            assert isinstance(encoding, CategoryEncoding)
            return encoding.encode_values(get_codes(encoding.column))

        self._encode_codes = encode_codes

    def compute_right_mask(self, key: SplitKey) -> Array:
        """Return whether each code goes to the right child."""
        split = SplitConditions(*(np.array([value]) for value in key[1:]))
        return split.goes_right(self._encode_codes(key.chain, key.feature))

    def count_listed_categories(self, *, is_right: bool, counts_repeats: bool) -> Array:
        """Return each column's total of the categories on one side of its splits."""
        counts = np.zeros(len(self._model.columns), np.int64)
        for chain in self._model.chains:
            encodings = enumerate(chain.encodings, start=chain.n_columns)
            features = [index for index, item in encodings if isinstance(item, CategoryEncoding)]
            splits = SplitConditions.concatenate(
                [tree.structure.expand_splits()[1] for tree in chain.trees]
            )
            splits = splits[np.isin(splits.feature, features)]
            fields = splits.feature, splits.threshold, splits.missing_left
            repeats = Counter(zip(*(values.tolist() for values in fields), strict=True))
            for split, n_repeats in repeats.items():
                key = SplitKey(chain, *split)
                count = np.count_nonzero(self.compute_right_mask(key) == is_right)
                counts[key.column] += count * (n_repeats if counts_repeats else 1)
        return counts


def check_category_counts(
    estimator: Any, counts: Array, limit: int, format_name: str, remedy: str
) -> None:
    """Raise ValueError if the total of ``counts``, which has one entry per column, is too large."""
    if counts.sum() > limit:
        index = int(counts.argmax())
        raise ValueError(
            f"{format_name} lists the categories of every split, which would take {counts.sum():,} "
            f"entries, and the limit is {limit:,}. The main cause is column "
            f"{exporting.get_column_names(estimator)[index]!r}, which has "
            f"{len(estimator.model_.columns[index].levels):,} categories. {remedy}"
        )
