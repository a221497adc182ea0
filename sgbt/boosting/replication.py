"""Grow one chain in several processes, each of which runs the trainer on its own shards.

They share every sum, and so choose the same splits. Only the leader keeps the trees.
"""

from collections import deque
from collections.abc import Iterator

from sgbt._utils.parallel import ThreadPool
from sgbt._utils.process_group import GroupLauncher, ProcessGroup
from sgbt.backends.local import LocalBackend
from sgbt.boosting.trainer import BoostingParams, grow_trees
from sgbt.tree.structure import Tree


def follow_leader(
    group: ProcessGroup, backend: LocalBackend, params: BoostingParams, iterations: range
) -> None:
    backend.group = group
    deque(grow_trees(backend, params, iterations, ThreadPool()), maxlen=0)


def grow_trees_in_group(
    backend: LocalBackend,
    params: BoostingParams,
    iterations: range,
    thread_pool: ThreadPool,
    launcher: GroupLauncher,
) -> Iterator[list[Tree]]:
    """Yield `grow_trees`. The followers join at the first iteration after they have started."""
    trees = grow_trees(backend, params, iterations, thread_pool)
    for iteration in iterations:
        if launcher.is_ready() and backend.n_shards >= launcher.size:
            remaining = range(iteration, iterations.stop)
            arguments = [(item, params, remaining) for item in backend.divide_shards(launcher.size)]
            backend.group = launcher.create_group(arguments)
            del arguments
        yield next(trees)
