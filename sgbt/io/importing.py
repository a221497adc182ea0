"""Shared by the importers: build a fitted federated estimator that supports ``warm_start``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, exp, inf, log2
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.input_data import MAX_COLUMNS
from sgbt.data.table import Column
from sgbt.estimators.federated import FederatedGBDTClassifier, FederatedGBDTRegressor
from sgbt.losses import Loss, Scaling, SquaredError
from sgbt.losses.multi_target import get_target_loss, stack_scalings
from sgbt.model.ensemble import Chain, Model
from sgbt.preprocessing.categorical_encoding import CategoryEncoding
from sgbt.serialization.consistency import check_model
from sgbt.serialization.encoding import check_condition
from sgbt.tree.structure import MAX_STORED_DEPTH, SplitConditions, Tree, TreeStructure
from sgbt.uncertainty.calibration import Calibration


@dataclass(frozen=True, slots=True)
class Leaf:
    value: float
    cover: float | None


@dataclass(frozen=True, slots=True)
class Split:
    column: int
    left: Any
    right: Any
    missing_left: bool
    gain: float
    threshold: float = 0.5
    right_codes: tuple[int, ...] | None = None  # Zero-based; None for a numeric split.


type NodeParser = Callable[[Any], Leaf | Split]


class ModelBuilder:
    """Builds a model from imported trees, with one derived feature per set of category codes."""

    def __init__(self, n_outputs: int) -> None:
        self._n_outputs = n_outputs
        self._code_sets: dict[tuple[int, tuple[int, ...]], int] = {}
        self._trees: list[Tree] = []

    def add_tree(
        self, root: Any, parse_node: NodeParser, output: int, weight: float, max_nodes: float = inf
    ) -> None:
        """Append the tree at ``root``, whose leaf values times ``weight`` add to index ``output``.

        ``parse_node`` is also called on each split's ``left`` and ``right``. More than
        ``max_nodes`` nodes indicate a cycle.
        """
        splits: dict[int, Split] = {}
        leaves: dict[int, Leaf] = {}
        node_queue = [(1, root)]
        for position, source in node_queue:
            check_condition(len(node_queue) <= max_nodes, "a tree has a cycle")
            node = parse_node(source)
            if isinstance(node, Leaf):
                leaves[position] = node
                continue
            if position >= 2**MAX_STORED_DEPTH:
                raise ValueError(f"a tree is deeper than {MAX_STORED_DEPTH} levels")
            if not 0 <= node.column < MAX_COLUMNS:
                raise ValueError(f"feature index {node.column} is not in [0, {MAX_COLUMNS})")
            splits[position] = node
            node_queue += [(2 * position, node.left), (2 * position + 1, node.right)]
        conditions = SplitConditions(
            np.array([self._get_feature_index(split) for split in splits.values()], np.intp),
            np.array([split.threshold for split in splits.values()], float),
            np.array([split.missing_left for split in splits.values()], bool),
        )
        structure = TreeStructure(conditions, np.array(list(splits), dtype=np.int64))
        ordered_leaves = [leaves[position] for position in structure.leaf_positions.tolist()]
        values = np.zeros((len(ordered_leaves), self._n_outputs))
        values[:, output] = [weight * leaf.value for leaf in ordered_leaves]
        if not np.isfinite(values).all() or np.isnan(conditions.threshold).any():
            raise ValueError("a leaf value is not finite, or a threshold is NaN")
        covers = np.array([leaf.cover for leaf in ordered_leaves], dtype=float)
        cover = None if np.isnan(covers).any() else covers
        gain = np.array([split.gain for split in splits.values()], float)
        self._trees.append(Tree(structure, values, cover, gain))

    def _get_feature_index(self, split: Split) -> int:
        """Return the column index, or a negative placeholder that `build_model` replaces."""
        if split.right_codes is None:
            return split.column
        placeholder = -1 - len(self._code_sets)
        return self._code_sets.setdefault((split.column, split.right_codes), placeholder)

    @property
    def max_category_codes(self) -> dict[int, int]:
        max_codes: dict[int, int] = {}
        for column, codes in self._code_sets:
            max_codes[column] = max(max_codes.get(column, 0), *codes, 0)
        return max_codes

    @property
    def min_column_count(self) -> int:
        max_indices = [int(tree.structure.splits.feature.max(initial=0)) for tree in self._trees]
        return 1 + max([*max_indices, *self.max_category_codes, 0])

    def _estimate_scaling(self, loss: Loss, base_margin: Array) -> Scaling:
        """Return a scaling with each target's approximate scale, which ``warm_start`` needs."""
        if loss.is_censored:
            return loss.scaling(base_margin[0], exp(base_margin[1]))
        squares = (np.mean(tree.values**2, axis=0) for tree in self._trees)
        leaf_norms = np.sqrt(sum(squares, np.zeros(self._n_outputs)))
        centers = np.exp(base_margin) if loss.get_link().name == "log" else base_margin
        # Scaling by a power of two is exact.
        scalings = [
            get_target_loss(loss).scaling(centers[index], 2.0 ** ceil(log2(leaf_norms[index] or 1)))
            for index in range(loss.n_targets)
        ]
        return stack_scalings(scalings)

    def build_model(self, columns: tuple[Column, ...], loss: Loss, base_margin: Array) -> Model:
        """Return the model; ``base_margin`` (n_outputs,) is its initial raw prediction."""
        if len(columns) < self.min_column_count:
            raise ValueError(
                f"The model uses {self.min_column_count} columns, and features has {len(columns)}."
            )
        encodings = []
        for column, codes in self._code_sets:
            lookup_table = np.zeros(max(codes, default=0) + 2)
            lookup_table[np.array(codes, dtype=np.intp) + 1] = 1
            encodings.append(CategoryEncoding(column, lookup_table))
        scaling = self._estimate_scaling(loss, base_margin)
        for tree in self._trees:
            feature = tree.structure.splits.feature
            feature[feature < 0] = len(columns) - 1 - feature[feature < 0]
        chain = Chain(
            n_columns=len(columns),
            scaling=scaling,
            baseline_prediction=(base_margin - scaling.offset) / scaling.factor,
            encodings=tuple(encodings),
            features_with_missing_values=tuple(range(len(columns))),
        )
        trees = [tree.scale_values(1 / np.array(scaling.factor)) for tree in self._trees]
        model = Model(columns=columns, loss=loss, chains=(chain.append_trees(trees),))
        check_model(model)
        return model


def build_fitted_estimator(model: Model, names: Sequence[str] | None, classes: Any) -> Any:
    estimator: Any
    if model.loss.is_classification:
        estimator, n_classes = FederatedGBDTClassifier(), max(2, model.loss.n_outputs)
        estimator.classes_ = np.arange(n_classes) if classes is None else np.asarray(classes)
        if estimator.classes_.shape != (n_classes,):
            raise ValueError(f"classes must list the model's {n_classes} labels, got {classes!r}.")
    else:
        loss = get_target_loss(model.loss)
        estimator = FederatedGBDTRegressor(loss="squared_error" if loss == SquaredError() else loss)
    estimator.model_, estimator.n_features_in_ = model, len(model.columns)
    estimator.history_, estimator.n_rounds_, estimator.privacy_report_ = [], 0, None
    estimator.calibration_ = Calibration()
    if names:
        estimator.feature_names_in_ = np.array(names, dtype=object)
    return estimator


def parse_features(features: Any, min_column_count: int) -> tuple[int, list[str] | None]:
    """Return the column count and names for ``features``, which is a count, names or None."""
    if features is None or isinstance(features, int | np.integer):
        return int(features or min_column_count), None
    return len(features), list(features)
