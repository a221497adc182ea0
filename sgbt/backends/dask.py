"""The backend for binned partitions on the workers of a Dask cluster.

A *host* is a Dask actor that holds the shards of some partitions, and returns their sums. Its state
follows from its partitions and the calls so far, so a lost host is replaced by one that repeats
them. Each call states how many came before it, so a host in any other state is found out.
"""

from collections.abc import Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array, split_into_chunks, sum_in_place
from sgbt._utils.dask import POLLING_INTERVAL, wait_for_futures
from sgbt._utils.parallel import reserve_heap
from sgbt.backends.shard import Shard, ShardConfig
from sgbt.backends.sharded import ROWS_PER_SHARD, BackendOptions, ShardCall, ShardedBackend
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.validation import ValidationWorker
from sgbt.backends.worker import BinnedDataset, PartitionWorker, TreeUpdate
from sgbt.tree.leaf_values import interpolate_leaf_quantiles

# A shard's random streams are keyed by its partition's index times this, plus its index in that.
_MAX_SHARDS_PER_PARTITION = 2**20
# More losses without a result in between show that the partitions do not fit on the workers.
_MAX_CONSECUTIVE_LOSSES = 4
# For the temporary arrays of one shard, and for the derivatives that all keep during a tree.
_MIN_HEAP_BYTES, _HEAP_BYTES_PER_VALUE = 2**26, 24


class _Request(NamedTuple):
    n_trees: int
    n_calls: int  # Since the last tree.
    last_update: TreeUpdate | None  # In the first request after a tree.
    call: ShardCall
    by_partition: bool


class ShardHost:
    """The shards of ``partitions``, by index, after the trees ``updates`` and then ``calls``."""

    def __init__(
        self,
        partitions: dict[int, BinnedDataset],
        config: ShardConfig,
        progress: _Progress,
    ) -> None:
        self._shards = [
            [
                Shard(rows.take_rows(part), config, index * _MAX_SHARDS_PER_PARTITION + position)
                for position, part in enumerate(split_into_chunks(len(rows.y), ROWS_PER_SHARD))
            ]
            for index, rows in sorted(partitions.items())
        ]
        for shard in self._list_shards():
            for update in progress.updates:
                shard.replay_tree(update)
            for call in progress.calls:
                call(shard)
        self._n_trees, self._n_calls = len(progress.updates), len(progress.calls)
        self._heap: list[Any] = []

    def _list_shards(self) -> list[Shard]:
        return [shard for shards in self._shards for shard in shards]

    def handle_request(self, request: _Request) -> Array | Exception:
        """Return the shards' total, or each partition's, or the error of the call itself."""
        if (update := request.last_update) and request.n_trees == self._n_trees + 1:
            for shard in self._list_shards():
                shard.add_path_values(update.iteration, update.values)
            self._n_trees, self._n_calls = request.n_trees, 0
        if (self._n_trees, self._n_calls) != (request.n_trees, request.n_calls):
            raise RuntimeError("A host has missed or repeated a call.")
        self._n_calls += 1
        # By the second tree the shards have their lasting arrays. Only this thread's heap serves.
        if request.last_update and not self._heap:
            n_values = sum(shard.rows.margin.size for shard in self._list_shards())
            self._heap = reserve_heap(_MIN_HEAP_BYTES + _HEAP_BYTES_PER_VALUE * n_values)
        try:
            if request.by_partition:
                return np.array([sum_in_place(map(request.call, item)) for item in self._shards])
            return sum_in_place(map(request.call, self._list_shards()))
        except Exception as error:
            return error


class _Progress:
    """The finished trees, and the calls since the last. Dask does not search it for futures."""

    def __init__(self, updates: Sequence[TreeUpdate], calls: Sequence[ShardCall]) -> None:
        self.updates, self.calls = list(updates), list(calls)


class _Host(NamedTuple):
    indices: list[int]
    address: str
    future: Any
    actor: Any


class DaskBackend(ShardedBackend):
    """``partitions`` holds the future of a `BinnedDataset` and its number of rows, by index.

    ``monitored`` is a sample of those rows in this process.
    """

    def __init__(
        self,
        client: Any,
        partitions: dict[int, tuple[Any, int]],
        stack: StackedLayout,
        options: BackendOptions,
        validation: ValidationWorker | None,
        monitored: BinnedDataset,
    ) -> None:
        super().__init__(options, validation)
        self._set_layout(stack, is_small=False)
        self._client, self._partitions = client, partitions
        self._monitor = PartitionWorker(monitored, stack.layout)
        self._hosts: list[_Host] = []
        self._progress = _Progress([], [])

    def close(self) -> None:
        """Free the workers' memory, even if a traceback still refers to this backend."""
        futures = [host.future for host in self._hosts]
        self._client.cancel(futures + [future for future, _ in self._partitions.values()])
        self._hosts.clear()

    def _assign_partitions(self, indices: Sequence[int]) -> dict[str, list[int]]:
        """Divide ``indices`` among the workers, evenly by rows, and with few transfers."""
        sizes = {index: size for index, (_, size) in self._partitions.items()}
        loads = dict.fromkeys(self._client.nthreads(), 0)
        for host in self._hosts:
            if host.address in loads:
                loads[host.address] += sum(sizes[index] for index in host.indices)
        holders = self._client.who_has([self._partitions[index][0] for index in indices])
        assigned: dict[str, list[int]] = {}
        fair_load = sum(sizes.values()) / max(len(loads), 1)
        for index in sorted(indices, key=sizes.__getitem__, reverse=True) if loads else ():
            current = holders.get(self._partitions[index][0].key, ())
            holder_addresses = [
                key for key in current if loads.get(key, np.inf) + sizes[index] <= fair_load
            ]
            address = min(holder_addresses or loads, key=loads.__getitem__)
            loads[address] += sizes[index]
            assigned.setdefault(address, []).append(index)
        return assigned

    def _start_hosts(self) -> list[_Host]:
        """Return new hosts for the partitions that have none."""
        hosted = {index for host in self._hosts for index in host.indices}
        if not (indices := sorted(self._partitions.keys() - hosted)):
            return []
        wait_for_futures(self._client, [self._partitions[index][0] for index in indices])
        assigned = self._assign_partitions(indices)
        futures = [
            self._client.submit(
                ShardHost,
                {index: self._partitions[index][0] for index in partition_indices},
                self._config,
                self._progress,
                workers=[address],
                allow_other_workers=True,
                actor=True,
                pure=False,
            )
            for address, partition_indices in assigned.items()
        ]
        wait_for_futures(self._client, futures)
        holders, hosts = self._client.who_has(futures), []
        for partition_indices, future in zip(assigned.values(), futures, strict=True):
            # A host that is lost again by now is replaced in the next attempt.
            with suppress(TimeoutError, LookupError):
                actor = future.result(10 * POLLING_INTERVAL)
                hosts.append(
                    _Host(sorted(partition_indices), holders[future.key][0], future, actor)
                )
        self._hosts += hosts
        return hosts

    def _receive_result(self, host: _Host, response: Any) -> Array | Exception | None:
        """Return None if ``host`` is lost."""
        while response is not None:
            try:
                return response.result(POLLING_INTERVAL)
            except TimeoutError:
                if host.address not in self._client.who_has([host.future]).get(host.future.key, ()):
                    break
            except OSError, RuntimeError, LookupError:
                break
        return None

    def _send_request(self, host: _Host, request: _Request) -> Any:
        try:
            return host.actor.handle_request(request)
        except RuntimeError:
            return None

    def _run_call(self, call: ShardCall, by_partition: bool) -> list[tuple[list[int], Array]]:
        """Return each host's partitions and result."""
        updates, calls = self._progress.updates, self._progress.calls
        last_update = updates[-1] if updates and not calls else None
        request = _Request(len(updates), len(calls), last_update, call, by_partition)
        results: list[tuple[list[int], Array]] = []
        pending = list(self._hosts) or self._start_hosts()
        for _ in range(_MAX_CONSECUTIVE_LOSSES):
            responses = [self._send_request(host, request) for host in pending]
            for host, response in zip(pending, responses, strict=True):
                if isinstance(result := self._receive_result(host, response), Exception):
                    raise result
                if result is None:
                    self._hosts.remove(host)
                    self._client.cancel([host.future])
                else:
                    results.append((host.indices, result))
            if sum(len(indices) for indices, _ in results) == len(self._partitions):
                calls.append(call)
                return results
            pending = self._start_hosts()
        raise RuntimeError(
            f"Dask workers were lost {_MAX_CONSECUTIVE_LOSSES} times in one step of the fit. They "
            "may have run out of memory: add workers, or raise their memory_limit."
        )

    def _sum_integers(self, call: ShardCall) -> Array:
        return np.sum([result for _, result in self._run_call(call, False)], axis=0)

    def _sum_floats(self, call: ShardCall) -> Array:
        indices, sums = zip(*self._run_call(call, True), strict=True)
        return sum_in_place(np.concatenate(sums)[np.argsort(np.concatenate(indices))])

    def _update_shards(self, update: TreeUpdate) -> None:
        self._monitor.replay_tree(update)
        self._progress = _Progress([*self._progress.updates, update], [])

    def _compute_leaf_quantiles(self, level: float, n_paths: int) -> Array:
        weights = self._sum_floats(methodcaller("sum_residual_histograms"))
        return interpolate_leaf_quantiles(weights.reshape(len(weights), -1, n_paths), level)

    def _get_monitored_rows(self) -> BinnedDataset:
        return self._monitor.rows
