"""The backend for rows on this machine, which are split into shards by their count alone."""

import copy
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array, split_evenly, sum_in_place
from sgbt._utils.process_group import ProcessGroup
from sgbt.backends.shard import Shard
from sgbt.backends.sharded import ROWS_PER_SHARD, BackendOptions, ShardCall, ShardedBackend
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.validation import ValidationWorker
from sgbt.backends.worker import BinnedDataset, TreeUpdate
from sgbt.tree.leaf_values import compute_leaf_quantiles

# From this many rows, a second process gains more than its messages cost.
_MIN_SHARDED_ROWS = 25_000
# Up to this many binned values, selecting the smaller children's rows costs more than it saves.
_MAX_SMALL_SIZE = 20_000


def count_shards(n_rows: int, is_alone: bool) -> int:
    """Return 1 or an even number, which balances two cores. Only a lone chain needs small ones."""
    if n_rows < (_MIN_SHARDED_ROWS if is_alone else 2 * ROWS_PER_SHARD):
        return 1
    return 2 * max(1, round(n_rows / (2 * ROWS_PER_SHARD)))


class LocalBackend(ShardedBackend):
    """The ``rows`` of all chains of ``stack``."""

    def __init__(
        self,
        rows: BinnedDataset,
        stack: StackedLayout,
        options: BackendOptions,
        validation: ValidationWorker | None = None,
        n_shards: int = 1,
    ) -> None:
        super().__init__(options, validation)
        self.n_shards, self.group = n_shards, ProcessGroup()
        self._parts = split_evenly(len(rows.y), n_shards)
        is_small = rows.binned.size <= _MAX_SMALL_SIZE * stack.n_chains
        self._set_layout(stack, is_small and options.sampling.row_fraction == 1)
        self._shards = [
            Shard(rows.take_rows(part), self._config, index)
            for index, part in enumerate(self._parts)
        ]

    def divide_shards(self, n_processes: int) -> list[LocalBackend]:
        """Keep the first part of the shards, and return a backend for each other process.

        Each needs its ``group``, and must then get the same calls as this one.
        """
        first, *others = split_evenly(len(self._shards), n_processes)
        replicas = [copy.copy(self) for _ in others]
        for replica, part in zip(replicas, others, strict=True):
            replica._shards, replica._validation, replica.history = self._shards[part], None, []
        self._shards = self._shards[first]
        return replicas

    def get_margins(self) -> Array:
        return np.hstack([shard.rows.margin for shard in self._shards])

    def replace_features(self, binned: Array, stack: StackedLayout) -> None:
        """Continue with other features of the same rows. The shards must not be divided."""
        self._set_layout(stack, is_small=False)
        self._shards = [
            Shard(replace(shard.rows, binned=binned[:, part]), self._config, shard.index)
            for shard, part in zip(self._shards, self._parts, strict=True)
        ]
        self.history.clear()

    def _sum_integers(self, call: ShardCall) -> Array:
        return self.group.sum_array(sum_in_place(map(call, self._shards)))

    def _sum_floats(self, call: ShardCall) -> Array:
        sums = list(map(call, self._shards))
        if self.n_shards == 1:
            return sums[0]
        by_shard, first = np.zeros((self.n_shards, *sums[0].shape)), self._shards[0].index
        by_shard[first : first + len(sums)] = sums
        return sum_in_place(self.group.sum_array(by_shard))

    def _update_shards(self, update: TreeUpdate) -> None:
        for shard in self._shards:
            shard.add_path_values(update.iteration, update.values)

    def _compute_leaf_quantiles(self, level: float, n_paths: int) -> Array:
        columns = np.zeros((2 + self._config.loss.n_targets, self._parts[-1].stop))
        for shard in self._shards:
            shard.write_residuals(columns[:, self._parts[shard.index]])
        paths, weight, *residuals = self.group.sum_array(columns)
        paths = paths.astype(np.uint16)
        return np.array(
            [compute_leaf_quantiles(paths, values, weight, level, n_paths) for values in residuals]
        )

    def _get_monitored_rows(self) -> BinnedDataset:
        return self._shards[0].rows
