"""Exact path-dependent SHAP values of a tree and of a model.

On the path to a leaf of value v, let z_j be the fraction of the cover that passes the splits of the
Shapley player j, and let o_j be 1 if the row follows all of them, and otherwise 0. The leaf's
contribution to j is

    v (o_j - z_j) * integral over t in [0, 1] of product over k != j of (o_k t + z_k (1 - t)).

The integrand is a polynomial, so Gauss-Legendre quadrature is exact. Paths share the products of
their common prefixes, so the cost is linear in the number of nodes.
"""

from functools import cache, cached_property

import numpy as np

from sgbt._utils.arrays import Array, split_into_chunks
from sgbt.data.offsets import Offset
from sgbt.data.table import Table
from sgbt.model.ensemble import Model, map_row_blocks
from sgbt.tree.structure import NodeTable, Tree

# Bounds the temporary arrays of a batch of rows, for cache locality.
_VALUES_PER_BATCH = 2**16
# Amortises the per-batch overhead for large trees.
_MIN_ROWS_PER_BATCH = 16


@cache
def _compute_quadrature(depth: int) -> tuple[Array, Array]:
    """Return Gauss-Legendre points and weights on [0, 1], exact for degrees below ``depth``."""
    points, weights = np.polynomial.legendre.leggauss((depth + 1) // 2)
    return (points[:, None] + 1) / 2, weights / 2


class TreeExplainer:
    """Computes SHAP values of ``tree``. ``players`` maps each feature index to its player."""

    def __init__(self, tree: Tree, players: Array) -> None:
        if tree.cover is None:
            raise ValueError(
                "Contributions need each node's cover, and this model was imported from a file "
                "without covers. Import XGBoost's own model file, or a dump made with_stats=True."
            )
        nodes = NodeTable(tree.structure)
        self._tree, self._nodes, self.splits = tree, nodes, tree.structure.splits
        cover = nodes.compute_covers(tree.cover)
        self.expected_value = cover[nodes.leaves] @ tree.values / cover[0]
        split_player = players[nodes.conditions.feature]
        self.players, player_indices = np.unique(split_player, return_inverse=True)
        node_player = np.append(-1, player_indices.repeat(2))
        self._player_node_mask = node_player == np.arange(len(self.players))[:, None]
        self._parent = np.append(0, nodes.splits.repeat(2))

        # For each node, the nearest ancestor that was reached by a split of the same player.
        ancestor, fraction = np.zeros(len(nodes), np.intp), np.ones(len(nodes))
        last_node_by_player = np.zeros((len(nodes), len(self.players)), dtype=np.intp)
        for _, children in nodes.levels:
            indices = np.arange(children.start, children.stop)
            parent, player = self._parent[children], node_player[children]
            ancestor[children] = last_node_by_player[parent, player]
            last_node_by_player[children] = last_node_by_player[parent]
            last_node_by_player[indices, player] = indices
            fraction[children] = fraction[ancestor[children]] * cover[children] / cover[parent]
        self._player_ancestor, self._cover_fraction = ancestor, fraction[:, None, None]

    def compute_shap_values(self, is_right: Array) -> Array:
        """Return values (n_players, n_outputs, n_rows) for ``is_right`` (n_splits, n_rows)."""
        structure, n_rows = self._tree.structure, is_right.shape[1]
        if structure.positions is not None:
            return self._compute_in_batches(is_right)
        nodes_per_level = 2 ** np.arange(structure.depth)
        if n_rows <= len(self._tree.values):
            return self._compute_in_batches(is_right.repeat(nodes_per_level, axis=0))
        # In a symmetric tree, the leaf index determines a row's direction at every split.
        leaf = np.zeros(n_rows, dtype=np.uint16)
        for branch in is_right:
            leaf += leaf + branch
        return self._shap_values_by_leaf.take(leaf, axis=2, mode="clip")

    @cached_property
    def _shap_values_by_leaf(self) -> Array:
        """The SHAP values of a symmetric tree, shape (n_players, n_outputs, n_leaves)."""
        branches = self._tree.structure.compute_leaf_routes()[1].T
        return self._compute_in_batches(branches.repeat(2 ** np.arange(len(branches)), axis=0))

    def _compute_in_batches(self, is_right: Array) -> Array:
        values_per_row = len(self._nodes) * len(_compute_quadrature(self._tree.structure.depth)[1])
        size = max(_MIN_ROWS_PER_BATCH, _VALUES_PER_BATCH // values_per_row)
        batches = split_into_chunks(is_right.shape[1], size)
        return np.concatenate([self._compute_batch(is_right[:, rows]) for rows in batches], axis=2)

    def _compute_batch(self, is_right: Array) -> Array:
        """Return `compute_shap_values` for ``is_right`` of the shape (n_internal_nodes, n_rows)."""
        nodes, player_ancestor = self._nodes, self._player_ancestor
        points, weights = _compute_quadrature(self._tree.structure.depth)
        follows_path = np.ones((len(nodes), 1, is_right.shape[1]), dtype=bool)
        follows_path[1::2, 0], follows_path[2::2, 0] = ~is_right, is_right
        for _, children in nodes.levels:
            follows_path[children] &= follows_path[player_ancestor[children]]
        factor = follows_path * points
        factor += self._cover_fraction * (1 - points)
        product = factor / factor[player_ancestor]
        for _, children in nodes.levels:
            product[children] *= product[self._parent[children]]
        coefficient = np.divide(follows_path - self._cover_fraction, factor, out=factor)
        coefficient -= coefficient[player_ancestor]
        coefficient *= weights[:, None]
        outputs = []
        for values in nodes.scatter_to_nodes(self._tree.values, nodes.leaves).T:
            subtree_sums = nodes.sum_over_subtrees(product * values[:, None, None])
            contributions = np.einsum("nqr,nqr->nr", subtree_sums, coefficient)
            outputs.append(self._player_node_mask @ contributions)
        return np.stack(outputs, axis=1)


def compute_contributions(model: Model, table: Table, n_jobs: int | None) -> Array:
    """Return SHAP values in units of the raw prediction, with the base value last.

    The shape is (n_columns + 1, n_outputs, n_rows). An offset's column contributes what it adds.
    """
    base_value = model.compute_intercept()
    chain_explainers = []
    for chain in model.chains:
        trees = model.iterate_scaled_trees(chain)
        explainers = [TreeExplainer(tree, chain.feature_columns) for tree in trees]
        base_value = base_value + sum(explainer.expected_value for explainer in explainers)
        chain_explainers.append([explainer for explainer in explainers if len(explainer.splits)])

    def compute_block(rows: slice) -> Array:
        result = np.zeros((len(model.columns) + 1, len(base_value), rows.stop - rows.start))
        result[-1] = base_value[:, None]
        for term in model.offset.terms:
            result[term.column, : model.loss.n_targets] = Offset((term,)).compute_values(
                table, rows
            )
        result[-1, : model.loss.n_targets] -= model.offset.center
        for chain, explainers in zip(model.chains, chain_explainers, strict=True):
            features = chain.compute_used_features(table, rows)
            totals = np.zeros((len(chain.feature_columns), *result.shape[1:]))
            for explainer in explainers:
                splits = explainer.splits
                values = features[chain.forest.used_features.searchsorted(splits.feature)]
                shap_values = explainer.compute_shap_values(splits[:, None].goes_right(values))
                for column, contributions in zip(explainer.players, shap_values, strict=True):
                    totals[column] += contributions
            result[:-1] += chain.attribute_to_columns(totals)
        return result

    # The block size also bounds the memory of the largest tree's (n_splits, n_rows) arrays.
    split_counts = [len(tree.structure.splits) for chain in model.chains for tree in chain.trees]
    width = max(table.shape[1] * len(base_value), *split_counts)
    return map_row_blocks(compute_block, (len(table), width), n_jobs)
