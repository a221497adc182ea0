"""The state of one partition of the rows: a local shard, validation rows or a federated client."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.table import Rows
from sgbt.tree.histogram import BlockedHistogramBuilder
from sgbt.tree.layout import HistogramLayout, LevelRoute

_MAX_UINT8_PATHS = 2**8


@dataclass(frozen=True, kw_only=True, slots=True)
class BinnedDataset:
    """Rows in the form that training uses."""

    binned: Array  # (n_features, n_rows), in the order of a `HistogramLayout`.
    y: Array  # Standardised.
    weight: Array | None
    margin: Array  # (n_outputs, n_rows), the chain's last state plus ``offset``.
    offset: Array | None = None  # In the shape and the units of ``margin``.
    # The number of input rows that each row represents. None is 1 for all.
    duplicate_counts: Array | None = None

    def take_rows(self, rows: Rows) -> BinnedDataset:
        """Return a subset, with a copy of ``margin``."""
        counts = self.duplicate_counts
        return BinnedDataset(
            binned=self.binned[:, rows] if isinstance(rows, slice) else self.binned.take(rows, 1),
            y=self.y[rows],
            weight=None if self.weight is None else self.weight[rows],
            margin=self.margin[:, rows].copy(),
            offset=None if self.offset is None else self.offset[:, rows],
            duplicate_counts=None if counts is None else counts[rows],
        )

    def append_rows(self, other: BinnedDataset) -> BinnedDataset:
        """Return the rows of both, without ``duplicate_counts``."""
        parts = self, other
        return BinnedDataset(
            binned=np.hstack([part.binned for part in parts]),
            y=np.concatenate([part.y for part in parts]),
            weight=np.concatenate([part.get_weights() for part in parts]),
            margin=np.hstack([part.margin for part in parts]),
            offset=None if self.offset is None else np.hstack([self.offset, other.get_offset()]),
        )

    def get_weights(self) -> Array:
        return np.ones(len(self.y)) if self.weight is None else self.weight

    def get_offset(self) -> Array:
        return np.zeros(self.margin.shape) if self.offset is None else self.offset


class TreeUpdate(NamedTuple):
    """A finished iteration in terms of bins, by which any partition can repeat it."""

    iteration: int
    shrinkage_factor: float
    routes: list[LevelRoute]
    values: Array  # (n_outputs, n_paths)


class PartitionWorker:
    """Keeps the margins of ``rows`` up to date, and each row's path in the unfinished trees.

    Each of ``n_chains`` chains has an equal, consecutive part of the rows.
    """

    def __init__(self, rows: BinnedDataset, layout: HistogramLayout, n_chains: int = 1) -> None:
        self.rows, self.layout, self.n_chains = rows, layout, n_chains
        self._roots = np.arange(n_chains, dtype=np.uint8).repeat(len(rows.y) // n_chains)
        # By iteration: the paths, and the number of levels that they include.
        self._paths: dict[int, tuple[Array, int]] = {}

    @cached_property
    def histogram_builder(self) -> BlockedHistogramBuilder:
        return BlockedHistogramBuilder.from_binned(self.rows.binned, self.layout)

    def shrink_margins(self, factor: float) -> None:
        if factor != 1:
            np.multiply(self.rows.margin, factor, out=self.rows.margin)
            if self.rows.offset is not None:
                # Only the chain shrinks.
                np.add(self.rows.margin, (1 - factor) * self.rows.offset, out=self.rows.margin)

    def route_rows(
        self, iteration: int, depth: int, get_route: Callable[[int], LevelRoute]
    ) -> Array:
        """Return each row's path through ``depth`` levels. Only new levels are evaluated."""
        paths, n_routed = self._paths.get(iteration) or (self._roots.copy(), 0)
        for level in range(n_routed, depth):
            if self.n_chains << (level + 1) > _MAX_UINT8_PATHS:
                paths = paths.astype(np.uint16, copy=False)
            self.layout.route_rows(self.rows.binned, paths, get_route(level), level, self.n_chains)
        self._paths[iteration] = paths, depth
        return paths

    def compute_residuals(self, n_targets: int) -> Array:
        """Return the standardised targets minus the margins, shape (n_targets, n_rows)."""
        return self.rows.y.T - self.rows.margin[:n_targets]

    def add_path_values(self, iteration: int, values: Array) -> None:
        """Add ``values`` (n_outputs, n_paths) to the margins, by the paths of ``iteration``."""
        paths, _ = self._paths.pop(iteration)
        np.add(self.rows.margin, values.take(paths, axis=1, mode="clip"), out=self.rows.margin)

    def replay_tree(self, update: TreeUpdate) -> None:
        """Update the margins for a tree that was grown without these rows."""
        self.shrink_margins(update.shrinkage_factor)
        self.route_rows(update.iteration, len(update.routes), update.routes.__getitem__)
        self.add_path_values(update.iteration, update.values)
