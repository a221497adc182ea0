"""The steps of a tree on shards of rows, wherever those are.

Each shard has its own random streams, histograms are integers, and floats are added in the order of
the shards. The result is therefore independent of which process holds which shard.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams
from sgbt.backends.base import LeafStatistics, Scores, SearchSampling
from sgbt.backends.quantization import GradientQuantizer, QuantizedLevelStatistics
from sgbt.backends.shard import Shard, ShardConfig, compute_dispersion
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.validation import ValidationWorker, average_by_chain
from sgbt.backends.worker import BinnedDataset, TreeUpdate
from sgbt.losses import Loss
from sgbt.tree.coarse_layout import CoarseLayout
from sgbt.tree.constraints import find_small_splits
from sgbt.tree.grower import TreeGrower
from sgbt.tree.histogram import subtract_sibling_histograms
from sgbt.tree.layout import LevelRoute
from sgbt.tree.leaf_values import GradientStatistics
from sgbt.tree.structure import Tree

# Larger shards fall out of the CPU cache.
ROWS_PER_SHARD = 2**17
# The training loss is reported for this many rows, which in hash order are a random sample.
N_MONITORED_ROWS = 2048

# A call of one of a shard's methods, which can be pickled.
type ShardCall = Callable[[Shard], Array]


class FinishedIteration(NamedTuple):
    grown: TreeGrower
    update: TreeUpdate
    dispersion: float


class BackendOptions(NamedTuple):
    loss: Loss
    sampling: SearchSampling
    streams: RandomStreams
    compute_noise_scale: Callable[[float], float] | None = None  # As in `ShardConfig`.
    min_samples_leaf: int = 1


class ShardedBackend(ABC):
    """A `Backend` that grows one tree at a time for each chain. ``history`` records them."""

    def __init__(self, options: BackendOptions, validation: ValidationWorker | None) -> None:
        self._options, self._validation = options, validation
        self._iteration, self._shrinkage_factor = -1, 1.0
        self.history: list[FinishedIteration] = []

    @abstractmethod
    def _sum_integers(self, call: ShardCall) -> Array:
        """Return the sum of the shards' results, in any order."""

    @abstractmethod
    def _sum_floats(self, call: ShardCall) -> Array:
        """Return the sum of the shards' results, in one order whichever processes hold them."""

    @abstractmethod
    def _update_shards(self, update: TreeUpdate) -> None:
        """Add the values of ``update``, whose routes the shards have followed."""

    @abstractmethod
    def _compute_leaf_quantiles(self, level: float, n_paths: int) -> Array:
        """Return the residuals' quantile in each path, shape (n_targets, n_paths)."""

    @abstractmethod
    def _get_monitored_rows(self) -> BinnedDataset:
        """Return training rows in random order, with their current margins."""

    def _set_layout(self, stack: StackedLayout, is_small: bool) -> None:
        options, layout = self._options, stack.layout
        self._config = ShardConfig(
            layout=layout,
            coarse=(coarse := CoarseLayout(layout, options.sampling.max_bins)),
            loss=options.loss,
            sampling=options.sampling,
            streams=options.streams,
            n_chains=stack.n_chains,
            is_small=is_small,
            compute_noise_scale=options.compute_noise_scale,
        )
        chain_starts = len(layout.candidates) * np.arange(stack.n_chains)[:, None]
        self._candidates = [
            stack.candidates[(chain_starts + indices).ravel()]
            for indices in coarse.candidate_indices
        ]

    def shrink_model(self, factor: float) -> None:
        # Applied when the iteration begins, while the margins are in the CPU cache.
        self._shrinkage_factor = factor

    def aggregate_statistics(
        self, growing: Sequence[TreeGrower], grown: TreeGrower | None
    ) -> tuple[list[QuantizedLevelStatistics], LeafStatistics | None]:
        if grown is None:
            return [self._sum_level(growing[0])], None
        route = self._record_route(grown) if grown.depth > len(self._routes) else None
        return [], self._sum_leaves(grown, methodcaller("sum_leaves", route))

    def sum_replayed_leaves(self, finished: FinishedIteration) -> LeafStatistics:
        """Begin an iteration with the structure that another backend of this layout found."""
        grown, update, self._dispersion = finished
        self._routes, self._shrinkage_factor = update.routes, update.shrinkage_factor
        return self._sum_leaves(grown, methodcaller("sum_replayed_leaves", update))

    def add_trees(self, grown: TreeGrower, trees: Sequence[Tree]) -> None:
        values = np.concatenate([tree.values for tree in trees]).T
        if values.shape[1] < (n_paths := grown.n_trees << grown.depth):
            leaf_values, values = values, np.zeros((len(values), n_paths))
            values[:, grown.result.leaf_paths] = leaf_values
        update = TreeUpdate(grown.iteration, self._shrinkage_factor, self._routes, values)
        self._update_shards(update)
        if self._validation is not None:
            self._validation.replay_tree(update)
        self.history.append(FinishedIteration(grown, update, self._dispersion))

    def collect_scores(self, is_final: bool) -> list[Scores]:
        """Return each chain's metrics after the last iteration, unless ``is_final``."""
        rows, loss, n_chains = self._get_monitored_rows(), self._config.loss, self._config.n_chains
        if is_final:
            return [{}] * n_chains
        # Stacked chains are small, and their rows are monitored in full.
        part = slice(N_MONITORED_ROWS if n_chains == 1 else None)
        losses = loss.value(rows.y[part], rows.margin[:, part])
        weight = None if rows.weight is None else rows.weight[part]
        metrics = {"train_loss": average_by_chain(losses, weight, n_chains)}
        if self._validation is not None:
            metrics |= self._validation.compute_metrics(loss)
        return [
            {self._iteration + 1: dict(zip(metrics, values, strict=True))}
            for values in zip(*metrics.values(), strict=True)
        ]

    def _begin_iteration(self, iteration: int) -> GradientQuantizer:
        self._iteration, self._routes = iteration, list[LevelRoute]()
        self._fine_indices = self._config.coarse.candidate_indices[self._config.get_grid(iteration)]
        call = methodcaller("begin_iteration", iteration, self._shrinkage_factor)
        totals = self._sum_floats(call).tolist()
        if not math.isfinite(sum(totals)):
            raise ValueError(
                f"The gradients are no longer finite in round {iteration}. Lower learning_rate, "
                "raise diffusion_temperature, or check the loss's derivatives."
            )
        quantizer = GradientQuantizer(*totals[:2])
        self._units, self._dispersion = quantizer.get_units(), compute_dispersion(*totals[2:])
        return quantizer

    def _record_route(self, grower: TreeGrower) -> LevelRoute:
        level = grower.levels[-1]
        self._routes.append((level.nodes, self._fine_indices.take(level.candidate_indices)))
        return self._routes[-1]

    def _sum_level(self, grower: TreeGrower) -> QuantizedLevelStatistics:
        config, sides = self._config, None
        if grower.depth == 0:
            call = methodcaller("build_root_histograms", self._begin_iteration(grower.iteration))
        else:
            if not config.is_small:
                sides = self._level.select_smaller_children(grower.levels[-1])
            call = methodcaller("build_child_histograms", self._record_route(grower), sides)
        layout = config.coarse.layout
        left = layout.compute_left_sums(self._sum_integers(call))
        if sides is not None:
            left = subtract_sibling_histograms(left, self._level.left, grower.levels[-1], sides)
        candidates = self._candidates[config.get_grid(grower.iteration)]
        self._level: QuantizedLevelStatistics = QuantizedLevelStatistics(
            left, layout.candidates.feature, candidates, self._units, self._dispersion
        )
        if self._options.min_samples_leaf > 1:
            self._level.is_excluded = self._find_small_splits(grower)
        return self._level

    def _find_small_splits(self, grower: TreeGrower) -> Array:
        histograms = self._sum_integers(methodcaller("count_rows", grower.open_nodes))
        left = self._config.layout.compute_left_sums(histograms)[0].take(self._fine_indices, axis=1)
        n_symmetric, minimum = (
            grower.n_trees * grower.params.symmetric,
            self._options.min_samples_leaf,
        )
        return find_small_splits(left, left[:, -1:] - left, minimum, n_symmetric)

    def _sum_leaves(self, grower: TreeGrower, call: ShardCall) -> LeafStatistics:
        sums, leaf_paths, minimizers = self._sum_floats(call), grower.result.leaf_paths, None
        n_outputs, level = self._config.loss.n_outputs, self._config.loss.leaf_quantile
        if level is not None:
            minimizers = self._compute_leaf_quantiles(level, sums.shape[1])[:, leaf_paths]
        if len(leaf_paths) < sums.shape[1]:
            sums = sums.take(leaf_paths, axis=1)
        return LeafStatistics(
            sums=GradientStatistics(sums[:n_outputs], sums[n_outputs:-1]),
            cover=sums[-1].copy(),
            dispersion=self._dispersion,
            minimizers=minimizers,
        )
