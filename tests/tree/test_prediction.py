import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgbt.model.predictor import EnsemblePredictor, Forest
from sgbt.tree.structure import SplitConditions, Tree, TreeStructure
from tests import reference


def make_random_tree(rng, depth, is_symmetric):
    positions, frontier = [], [1]
    for _ in range(depth):
        frontier = [node for node in frontier if rng.random() < 0.75]
        positions += frontier
        frontier = [2 * node + branch for node in frontier for branch in (0, 1)]
    size = depth if is_symmetric else len(positions)
    thresholds = rng.choice([*range(30), np.inf], size)
    conditions = SplitConditions(rng.integers(3, size=size), thresholds, rng.random(size) < 0.5)
    structure = TreeStructure(
        conditions, None if is_symmetric else np.array(positions, dtype=np.int64)
    )
    return Tree(structure, rng.normal(size=(len(structure.leaf_positions), 2)), None, np.ones(size))


@pytest.mark.parametrize("n_rows", [1, 203, 301])
@pytest.mark.parametrize("depth", [0, 3, 9, 12])
@pytest.mark.parametrize("symmetric_fraction", [0, 0.5, 1])
def test_traversal_kernels_match_reference_traversal(n_rows, depth, symmetric_fraction):
    rng = np.random.default_rng(depth)
    depths = [depth, *rng.integers(depth + 1, size=11)]
    trees = [
        make_random_tree(rng, tree_depth, rng.random() < symmetric_fraction)
        for tree_depth in depths
    ]
    X = rng.choice([*range(30), np.nan, np.inf, -np.inf], (n_rows, 3))
    forest = Forest([tree.structure for tree in trees])
    for tree, leaves in zip(
        trees, forest.iterate_leaf_indices(X.T[forest.used_features]), strict=True
    ):
        positions, conditions = tree.structure.expand_splits()
        splits = reference.make_split_dict(
            positions, conditions.feature, conditions.threshold, conditions.missing_left
        )
        assert_array_equal(
            tree.structure.leaf_positions[leaves],
            [reference.find_leaf_position(row, splits) for row in X],
        )


@pytest.mark.parametrize("n_trees", [1, 16, 37])
@pytest.mark.parametrize(("depth", "is_symmetric"), [(4, True), (4, False), (12, False)])
def test_states_follow_recurrence_for_any_batch_and_tree_count(n_trees, depth, is_symmetric):
    rng = np.random.default_rng(n_trees)
    trees = [make_random_tree(rng, rng.choice([depth, 1, 2]), is_symmetric) for _ in range(n_trees)]
    X = rng.choice([*range(30), np.nan], (3, 3000))
    baseline, shrinkage_factors = (
        rng.normal(size=2),
        rng.choice([1, 0.9, 1e-16], n_trees, p=[0.4, 0.4, 0.2]),
    )

    def compute_states(length, rows, lengths):
        forest = Forest([tree.structure for tree in trees[:length]])
        predictor = EnsemblePredictor(
            forest, baseline, [tree.values for tree in trees[:length]], shrinkage_factors[:length]
        )
        return list(predictor.iterate_states(X[forest.used_features, rows], lengths))

    staged, expected = compute_states(n_trees, slice(None), range(1, n_trees + 1)), baseline
    forest = Forest([tree.structure for tree in trees])
    for index, leaves in enumerate(forest.iterate_leaf_indices(X[forest.used_features])):
        expected = shrinkage_factors[index] * expected + trees[index].values[leaves]
        assert_allclose(staged[index].T, expected, atol=1e-13)
        for rows in (slice(1), slice(70)):
            assert_array_equal(
                compute_states(index + 1, rows, [index + 1])[0], staged[index][:, rows]
            )
