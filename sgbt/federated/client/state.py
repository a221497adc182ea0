"""A client's rows under one `TrainingConfig`.

All of it follows from the latest query alone. The state kept between queries is a cache.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from sgbt._utils.arrays import Array, convert_to_uniforms, mix_bits
from sgbt.backends.worker import PartitionWorker
from sgbt.boosting.initialization import bin_rows
from sgbt.federated.client.dataset import ClientDataset
from sgbt.federated.fixed_point import convert_to_fixed_point
from sgbt.federated.messages import TrainingConfig, TreeRequest
from sgbt.model.predictor import Forest
from sgbt.preprocessing.categorical_encoding import DropoutTable
from sgbt.tree.layout import LevelRoute
from sgbt.tree.structure import Tree, TreeStructure, compute_depths

# Keys of `sample_rows`. Smaller ones are iterations.
_VALIDATION_KEY = 2**32
_DROPOUT_KEY = 2**33
_SCORE_KEY = 2**34
STATISTIC_KEY = 2**35
_HASHED_BITS = 9


def clip_to_finite(values: Array, low: float, high: float) -> Array:
    values = values.clip(low, high)
    values[np.isnan(values)] = 0
    return values


class ClientState(PartitionWorker):
    """A partition whose sums are in fixed point, and whose samples depend on the rows' content.

    Both make a total independent of which client holds a row.
    """

    def __init__(self, dataset: ClientDataset, config: TrainingConfig) -> None:
        if config.offset.terms != dataset.offset_terms:
            raise ValueError("The config's exposure and offset are not the loaded columns.")
        self.config, self.client_indices = config, dataset.client_indices
        self.data = data = config.offset.attach_values(dataset.convert_to_schema(config.schema))
        self._dataset = dataset
        if config.category_dropout:
            self.data = data = replace(data, table=self._hide_categories())
        data = replace(data, y=config.clip_targets(data.y))
        super().__init__(bin_rows(data, config.chain, config.layout, config.loss), config.layout)
        self._n_trees = 0
        self._all_derivatives: Array | None = None

    def _hide_categories(self) -> DropoutTable:
        is_hidden = {}
        for column, fraction in self.config.category_dropout:
            is_hidden[column] = np.zeros(len(self.data.table), dtype=bool)
            is_hidden[column][self.data.rows] = self.sample_rows(fraction, _DROPOUT_KEY + column)
        return DropoutTable(self.data.table, is_hidden)

    def compute_feature_values(self, features: Array, rows: Array | slice) -> Array:
        data = self.data
        return self.config.chain.compute_feature_values(features, data.table, data.rows[rows])

    @cached_property
    def _row_hashes(self) -> Array:
        y = self.data.y
        if not self.config.loss.is_classification:
            # The standardised target, rounded, keeps the samples independent of the target's units.
            mantissas, exponents = np.frexp(
                self.config.loss.standardize_target(y, self.config.chain.scaling)
            )
            y = np.ldexp(np.rint(mantissas * 2**_HASHED_BITS), exponents - _HASHED_BITS) + 0.0
        hashes = replace(self.data, y=y).hash_rows()
        if self.config.indexes_duplicates:
            return mix_bits(hashes + self._dataset.duplicate_indices)
        return hashes

    def draw_uniforms(self, key: int = _SCORE_KEY) -> Array:
        """Return a number in [0, 1) for each row, the same for the same ``key``."""
        hashes, positions = self._row_hashes + np.uint64(key), self._dataset.positions
        if positions is not None and key >= _VALIDATION_KEY:
            hashes = mix_bits(hashes) + positions
        return convert_to_uniforms(hashes)

    def sample_rows(self, fraction: float, key: int) -> Array:
        """Return a mask of a random ``fraction`` of the rows, the same for the same ``key``."""
        return self.draw_uniforms(key) < fraction

    @cached_property
    def is_held_out(self) -> Array | None:
        # A site's own validation rows replace held-out ones, except under privacy.
        is_private = self._dataset.positions is not None
        fraction = self.config.validation_fraction * (is_private or not self._dataset.validation)
        return self.sample_rows(fraction, _VALIDATION_KEY) if fraction else None

    def select_held_out(self, cohort: Array | slice) -> Array:
        """Return the indices of the cohort's held-out rows, or of all if none are held out."""
        rows = np.arange(len(self.data.y))[cohort]
        return rows if self.is_held_out is None else rows[self.is_held_out[rows]]

    @cached_property
    def training_weight(self) -> Array | None:
        weight = self.data.weight
        if self.config.class_weights is not None:
            weight = self.data.get_weights() * self.config.class_weights[self.data.y]
        if self.is_held_out is not None:
            weight = ~self.is_held_out * (1.0 if weight is None else weight)
        return weight

    @cached_property
    def adds_support(self) -> Array:
        """A mask of the rows that train and are not duplicates."""
        weight = self.training_weight
        is_counted = self._dataset.get_counted_rows(self.config.support_rule)
        return is_counted if weight is None else is_counted & (weight > 0)

    def add_new_trees(self, trees: tuple[Tree, ...]) -> None:
        """Add those of ``trees``, which follow the config's chain, that are not added yet."""
        for tree in trees[self._n_trees :]:
            self._add_tree(len(self.config.chain.trees) + self._n_trees, tree)
            self._n_trees += 1
            self._all_derivatives = None

    def _add_tree(self, iteration: int, tree: Tree) -> None:
        structure, n_routed = tree.structure, self._paths.get(iteration, (None, None))[1]
        if n_routed == structure.depth:
            self.add_path_values(iteration, tree.values[structure.map_paths_to_leaves()].T)
        else:
            self._paths[iteration] = self._find_leaves(structure), structure.depth
            self.add_path_values(iteration, tree.values.T)

    def _find_leaves(self, structure: TreeStructure, rows: Array | slice = slice(None)) -> Array:
        if not structure.depth:
            return np.zeros(len(self.data.y[rows]), dtype=np.intp)
        forest = Forest([structure])
        features = self.compute_feature_values(forest.used_features, rows)
        return next(forest.iterate_leaf_indices(features))

    def find_paths(self, request: TreeRequest, rows: Array | slice) -> Array:
        """Return the path of each of ``rows`` through the request's unfinished tree."""
        structure, candidates = request.structure, request.candidate_indices
        if candidates is None:
            return structure.leaf_paths.take(self._find_leaves(structure, rows))
        positions = structure.positions
        depths = np.arange(structure.depth) if positions is None else compute_depths(positions)

        def get_route(depth: int) -> LevelRoute:
            in_level = depths == depth
            nodes = None if positions is None else positions[in_level] - 2**depth
            return nodes, candidates[in_level]

        return self.route_rows(request.iteration, structure.depth, get_route)[rows]

    def compute_derivatives(self, rows: Array | slice) -> tuple[Array, Array]:
        """Return gradients and Hessians that are finite and cannot overflow a sum."""
        limit, y, margin = self.config.max_row_value, self.rows.y, self.rows.margin
        with np.errstate(all="ignore"):
            gradient, hessian = self.config.loss.derivatives(y[rows], margin[:, rows])
        return clip_to_finite(gradient, -limit, limit), clip_to_finite(hessian, 0, limit)

    def get_unit_indices(self, rows: Array | slice) -> Array:
        """Return each row's privacy unit: its client index, or its row index."""
        if self.config.rows_are_units:
            return np.arange(len(self.data.y))[rows]
        return self.client_indices[rows]

    def get_training_weights(self, rows: Array | slice) -> Array | None:
        return None if self.training_weight is None else self.training_weight[rows]

    def compute_fixed_derivatives(self, rows: Array | slice) -> Array:
        """Return weighted gradients, then Hessians, as integers, shape (2 * n_outputs, n_rows)."""
        if self._all_derivatives is not None:
            return self._all_derivatives[:, rows]
        derivatives = np.concatenate(self.compute_derivatives(rows))
        values = convert_to_fixed_point(derivatives, self.get_training_weights(rows))
        if isinstance(rows, slice):
            self._all_derivatives = values
        return values
