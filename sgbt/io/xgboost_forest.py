"""Infer ``num_parallel_tree``, which assigns the trees of a multiclass dump to their classes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from sklearn.metrics.pairwise import cosine_similarity

from sgbt._utils.arrays import Array
from sgbt.io.importing import Leaf, NodeParser, Split

# These bound the cost. The sampling error of a correlation is about 0.02.
_ROW_COUNT, _TREE_SAMPLE_SIZE = 2000, 150
# The minimum t statistic against every other layout. Ordered classes can resemble a forest, and a
# small forest of heavily subsampled trees can resemble num_parallel_tree=1.
_MIN_SCORE = 4.0
# A larger forest does not, so num_parallel_tree=1 then needs less evidence.
_RELAXED_MIN_SCORE, _RELAXED_MIN_TREES_PER_CLASS = 2.5, 5
# A few trees can agree at random, so their standard deviation gets this floor.
_MIN_STANDARD_DEVIATION = 0.05


def compute_class_indices(tree_indices: Array, n_classes: int, num_parallel_tree: int) -> Array:
    """Each iteration holds ``num_parallel_tree`` consecutive trees for each class in turn."""
    return tree_indices // num_parallel_tree % n_classes


def _correlate_trees(roots: Sequence[Any], parse_node: NodeParser) -> Array:
    """Return the correlations (n_trees, n_trees) on rows drawn from the trees' split values."""
    split_values: defaultdict[int, list[float]] = defaultdict(list)
    nodes = list(roots)
    for node in map(parse_node, nodes):
        if isinstance(node, Split):
            split_values[node.column] += node.right_codes or [node.threshold]
            nodes += [node.left, node.right]
    rng = np.random.default_rng(0)
    columns = {}
    for index, values in split_values.items():
        # The offset draws both sides of a threshold, and leaves category codes recognizable.
        samples = rng.choice(np.array(values, float), _ROW_COUNT)
        columns[index] = np.nextafter(samples, rng.choice([-np.inf, np.inf], _ROW_COUNT))
    predictions = np.zeros((len(roots), _ROW_COUNT))
    pending = [(index, root, np.arange(_ROW_COUNT)) for index, root in enumerate(roots)]
    while pending:
        tree_index, source, rows = pending.pop()
        if isinstance(node := parse_node(source), Leaf):
            predictions[tree_index, rows] = node.value
            continue
        if node.right_codes is None:
            is_right = columns[node.column][rows] > node.threshold
        else:
            is_right = np.isin(np.rint(columns[node.column][rows]), node.right_codes)
        pending.append((tree_index, node.left, rows[~is_right]))
        pending.append((tree_index, node.right, rows[is_right]))
    return cosine_similarity(predictions - predictions.mean(axis=1, keepdims=True))


def _compare_layouts(correlations: Array, first: Array, second: Array) -> float:
    """Return the t statistic for trees correlating more with their class in the ``first`` layout.

    A layout has a positive weight for each pair of trees of one class. All shapes are (n, n).
    """
    weights = np.array([first * (second == 0), second * (first == 0)])
    totals = weights.sum(axis=2)
    is_informative = totals.all(axis=0)
    if not is_informative.any():
        return 0.0
    means = (weights * correlations).sum(axis=2)[:, is_informative] / totals[:, is_informative]
    differences = means[0] - means[1]
    deviation = np.hypot(differences.std(), _MIN_STANDARD_DEVIATION)
    return float(differences.mean() * np.sqrt(len(differences)) / deviation)


def infer_num_parallel_tree(
    roots: Sequence[Any], parse_node: NodeParser, n_classes: int
) -> int | None:
    """Return the ``num_parallel_tree`` whose classes clearly correlate best, or None."""
    trees_per_class = len(roots) // n_classes
    if trees_per_class <= 1:
        return 1
    candidates = [size for size in range(1, trees_per_class + 1) if trees_per_class % size == 0]
    # The first trees have the most signal, and the others tell large forests apart.
    indices = np.union1d(
        np.arange(min(len(roots), _TREE_SAMPLE_SIZE)),
        np.linspace(0, len(roots) - 1, _TREE_SAMPLE_SIZE, dtype=int),
    )
    correlations = _correlate_trees([roots[int(index)] for index in indices], parse_node)
    layouts = {}
    for size in candidates:
        classes = compute_class_indices(indices, n_classes, size)
        iterations = indices // (size * n_classes)
        # The correlation within a class decays with the distance in iterations.
        distances = np.abs(iterations[:, None] - iterations)
        layouts[size] = (classes[:, None] == classes) / (1 + distances) ** 2
    scores = dict.fromkeys(candidates, np.inf)
    for first, second in combinations(candidates, 2):
        score = _compare_layouts(correlations, layouts[first], layouts[second])
        scores[first], scores[second] = min(scores[first], score), min(scores[second], -score)
    best = max(scores, key=scores.__getitem__)
    is_relaxed = best == 1 and trees_per_class >= _RELAXED_MIN_TREES_PER_CLASS
    min_score = _RELAXED_MIN_SCORE if is_relaxed else _MIN_SCORE
    return best if scores[best] >= min_score else None
