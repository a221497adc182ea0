"""One shard of the training rows, which may be in another process.

The split search uses a noisy sample of its rows, and the leaves use exact sums over all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import (
    N_UINT16_VALUES,
    RandomStreams,
    StreamId,
    draw_coarse_normals,
    draw_uint16,
)
from sgbt.backends.base import SearchSampling
from sgbt.backends.quantization import GradientQuantizer
from sgbt.backends.worker import BinnedDataset, PartitionWorker, TreeUpdate
from sgbt.losses import Loss
from sgbt.preprocessing.binning import count_edges_below
from sgbt.tree.coarse_layout import CoarseLayout
from sgbt.tree.grower import list_children
from sgbt.tree.histogram import (
    BlockedHistogramBuilder,
    SmallHistogramBuilder,
    find_child_rows,
    find_rows_in_nodes,
    scatter_add,
)
from sgbt.tree.layout import HistogramLayout, LevelRoute
from sgbt.tree.leaf_values import RESIDUAL_EDGES, GradientStatistics

# The part of a row sample that is drawn uniformly, which bounds the inverse probabilities.
_UNIFORM_FRACTION = 0.5
# These prevent division by zero when all derivatives are 0.
_MIN_GRADIENT, _MIN_HESSIAN_SUM = 1e-20, 1e-30


@dataclass(frozen=True, kw_only=True)
class ShardConfig:
    """What all shards of a fit share."""

    layout: HistogramLayout
    coarse: CoarseLayout
    loss: Loss
    sampling: SearchSampling
    streams: RandomStreams
    n_chains: int
    # Whether every level scatters all rows, and none subtracts a sibling from its parent.
    is_small: bool
    # Maps the dispersion to the standard deviation of the Langevin noise on one row's gradient.
    compute_noise_scale: Callable[[float], float] | None

    def get_grid(self, iteration: int) -> int:
        return iteration % (1 << self.coarse.shift)


def compute_dispersion(square_sum: float, hessian_sum: float) -> float:
    return square_sum / max(hessian_sum, _MIN_HESSIAN_SUM)


def _sample_by_gradient(
    gradient: Array, fraction: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return rows drawn with a probability that grows with their gradient, and its inverse."""
    threshold = np.abs(gradient, dtype=np.float32)
    threshold = threshold[0] if len(threshold) == 1 else threshold.sum(axis=0)
    mean_threshold = fraction * N_UINT16_VALUES
    mean_gradient = max(float(threshold.mean()), _MIN_GRADIENT)
    threshold *= (1 - _UNIFORM_FRACTION) * mean_threshold / mean_gradient
    threshold += _UNIFORM_FRACTION * mean_threshold
    sample = (draw_uint16(rng, len(threshold)) < threshold).nonzero()[0]
    return sample, np.maximum(N_UINT16_VALUES / np.ceil(threshold.take(sample, mode="clip")), 1)


class Shard(PartitionWorker):
    """A partition whose histograms hold packed gradients and Hessians.

    A method's ``route`` is that of the level that was split since the last call, if any.
    """

    def __init__(self, rows: BinnedDataset, config: ShardConfig, index: int) -> None:
        super().__init__(rows, config.layout, config.n_chains)
        self._config, self.index = config, index
        counts = rows.duplicate_counts if config.sampling.noise_ignores_weights else rows.weight
        self._noise_factor = None if counts is None else np.sqrt(counts).astype(np.float32)

    def __reduce__(self) -> tuple[type, tuple[BinnedDataset, ShardConfig, int]]:
        # Between two iterations, everything else follows from these.
        return Shard, (self.rows, self._config, self.index)

    @cached_property
    def _small_builder(self) -> SmallHistogramBuilder:
        return SmallHistogramBuilder(self.rows.binned, self._config.coarse)

    @cached_property
    def _code_builder(self) -> BlockedHistogramBuilder:
        return BlockedHistogramBuilder.from_binned(
            self.rows.binned, self.layout, self._config.coarse
        )

    def compute_derivatives(self, iteration: int, shrinkage_factor: float) -> Array:
        """Shrink the margins, and keep their weighted derivatives. Return the plain gradient."""
        rows, self._iteration, self._depth = self.rows, iteration, 0
        self.shrink_margins(shrinkage_factor)
        gradient, hessian = self._config.loss.derivatives(rows.y, rows.margin)
        self._exact = GradientStatistics(gradient, hessian)
        if rows.weight is not None:
            self._exact = GradientStatistics(gradient * rows.weight, hessian * rows.weight)
        return gradient

    def begin_iteration(self, iteration: int, shrinkage_factor: float) -> Array:
        """Return the totals for `GradientQuantizer`, and then those for `compute_dispersion`."""
        config, gradient = self._config, self.compute_derivatives(iteration, shrinkage_factor)
        weighted, hessian = self._exact
        totals = float(np.einsum("kn,kn->", weighted, gradient)), float(hessian.sum())
        noise_scale = None
        if config.compute_noise_scale is not None:
            noise_scale = config.compute_noise_scale(compute_dispersion(*totals))
        return np.array([*self._sample_search_rows(noise_scale), *totals])

    def _sample_search_rows(self, noise_scale: float | None) -> tuple[float, float]:
        """Draw the rows and noise of the search. Return the totals for `GradientQuantizer`."""
        config, iteration = self._config, self._iteration
        outputs = config.sampling.select_outputs(config.loss, config.streams, iteration)
        rng = config.streams.create_generator(StreamId.STRUCTURE, iteration, self.index)
        gradient, hessian = self._exact.gradient[outputs], self._exact.hessian[outputs]
        noise_factor, weight, self._sample = self._noise_factor, None, None
        if config.sampling.row_fraction < 1:
            self._sample, weight = _sample_by_gradient(gradient, config.sampling.row_fraction, rng)
            gradient = gradient.take(self._sample, 1, mode="clip")
            hessian = hessian.take(self._sample, 1, mode="clip")
            noise_factor = None if noise_factor is None else noise_factor[self._sample]
        if noise_scale is not None:
            noise = draw_coarse_normals(rng, gradient.size).reshape(gradient.shape)
            noise *= noise_scale
            if noise_factor is not None:
                noise *= noise_factor
            if weight is not None:
                # A sampled row represents `weight` rows, whose noise would be independent.
                noise /= np.sqrt(weight)
            gradient = gradient + noise
        if weight is not None:
            gradient, hessian = gradient * weight, hessian * weight
        self._search = GradientStatistics(gradient, hessian)
        return max(np.abs(gradient).sum(axis=1).tolist()), max(hessian.sum(axis=1).tolist())

    def _follow_route(self, route: LevelRoute | None) -> Array:
        routes = {} if route is None else {self._depth: route}
        self._depth += len(routes)
        return self.route_rows(self._iteration, self._depth, routes.__getitem__)

    def build_root_histograms(self, quantizer: GradientQuantizer) -> Array:
        config, self._packed = self._config, quantizer.pack_derivatives(*self._search)
        del self._search
        grid, paths = config.get_grid(self._iteration), self._follow_route(None)
        if config.is_small:
            self._packed = np.concatenate([self._packed] * len(self.rows.binned), axis=1)
            return self._small_builder.build_histograms(grid, self._packed, paths, self.n_chains)
        self._builder = self._code_builder.select_grid(self._sample, grid, config.coarse.shift)
        if self._sample is not None and self.n_chains > 1:
            paths = paths.take(self._sample, mode="clip")
        return self._builder.build_histograms(self._packed, None, paths, self.n_chains)

    def build_child_histograms(self, route: LevelRoute, sides: Array | int | None) -> Array:
        """Return histograms of the children on ``sides`` or, for small data, of all children."""
        paths, parents = self._follow_route(route), route[0]
        n_paths = self.n_chains << self._depth
        n_parents = n_paths // 2 if parents is None else len(parents)
        if sides is not None:
            paths = paths if self._sample is None else paths.take(self._sample, mode="clip")
            rows, slots = find_child_rows(paths, parents, sides, n_paths)
            packed = self._packed.take(rows, axis=1, mode="clip")
            return self._builder.build_histograms(packed, rows, slots, n_parents)
        grid, n_open = self._config.get_grid(self._iteration), 2 * n_parents
        if n_open == n_paths:
            return self._small_builder.build_histograms(grid, self._packed, paths, n_open)
        # Rows of closed nodes go to one more slot, which is dropped.
        slots = np.full(n_paths, n_open)
        slots[list_children(parents, n_paths)] = np.arange(n_open)
        slots = slots.take(paths)
        return self._small_builder.build_histograms(grid, self._packed, slots, n_open + 1)[:, :-1]

    def count_rows(self, nodes: Array) -> Array:
        """Return fine histograms of the input rows in ``nodes``, whether sampled or not."""
        n_paths, counts = self.n_chains << self._depth, self.rows.duplicate_counts
        rows, slots = find_rows_in_nodes(self._follow_route(None), nodes, n_paths)
        counts = np.ones(len(rows), dtype=np.int64) if counts is None else counts[rows]
        return self.histogram_builder.build_histograms(counts[None], rows, slots, len(nodes))

    def sum_leaves(self, route: LevelRoute | None) -> Array:
        """Return gradient sums, Hessian sums and weights, shape (2 * n_outputs + 1, n_paths)."""
        channels = [*self._exact.gradient, *self._exact.hessian, self.rows.get_weights()]
        for name in ("_exact", "_packed", "_builder", "_sample"):
            vars(self).pop(name, None)
        paths = self._follow_route(route).astype(np.int32)
        return scatter_add(paths, channels, self.n_chains << self._depth, float)

    def sum_replayed_leaves(self, update: TreeUpdate) -> Array:
        """Begin the iteration of ``update``, and return `sum_leaves` for its structure."""
        self.compute_derivatives(update.iteration, update.shrinkage_factor)
        self._depth = len(update.routes)
        self.route_rows(update.iteration, self._depth, update.routes.__getitem__)
        return self.sum_leaves(None)

    def sum_residual_histograms(self) -> Array:
        """Return the weights between `RESIDUAL_EDGES`, shape (n_targets, n_bins * n_paths)."""
        paths, n_paths = self._follow_route(None), self.n_chains << self._depth
        residuals = self.compute_residuals(self._config.loss.n_targets)
        size, weight = (len(RESIDUAL_EDGES) + 1) * n_paths, self.rows.weight
        cells = (count_edges_below(RESIDUAL_EDGES, item).astype(np.intp) for item in residuals)
        return np.array(
            [np.bincount(item * n_paths + paths, weight, size) for item in cells], float
        )

    def write_residuals(self, out: Array) -> None:
        """Write the rows' paths, their weights, and their residuals for each target."""
        out[0], out[1] = self._follow_route(None), self.rows.get_weights()
        out[2:] = self.compute_residuals(len(out) - 2)
