"""Fit chains on rows in memory.

A *batch* is a list of jobs that differ only in their rows and random streams. Its chains grow in
one vectorised pass, and stop together on their mean validation loss.
"""

import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain as concatenate

from joblib import Parallel, delayed
from joblib.parallel import get_active_backend

from sgbt._utils.arrays import split_into_chunks
from sgbt._utils.parallel import ThreadPool, count_threads, count_workers, get_thread_limit
from sgbt._utils.process_group import GroupLauncher
from sgbt.backends.local import LocalBackend, count_shards
from sgbt.backends.sharded import FinishedIteration
from sgbt.backends.stacking import StackedLayout
from sgbt.boosting.initialization import find_sparse_columns
from sgbt.boosting.jobs import ChainJob, FittedChain
from sgbt.boosting.monitoring import ValidationMonitor, run_jobs
from sgbt.boosting.planning import bin_job, plan_training
from sgbt.boosting.replication import follow_leader, grow_trees_in_group
from sgbt.boosting.settings import DataSize
from sgbt.boosting.sparse import SparseFeatures
from sgbt.boosting.trainer import BoostingParams, get_remaining_iterations, renew_leaves
from sgbt.tree.grower import MAX_DEPTH

# Rows times iterations, below which sending work to other processes takes longer than doing it.
_MIN_PARALLEL_WORK = 100_000
_MIN_SHARDED_WORK = 1_000_000
# Above this many values, or nodes times columns, a batch gains nothing and outgrows the CPU cache.
_MAX_BATCH_VALUES, _MAX_BATCH_NODES = 2_000_000, 2**17
# A batch is padded to its longest chain's rows, and shares their default parameters.
_MAX_SIZE_RATIO = 1.5


def split_into_batches(jobs: Sequence[ChainJob]) -> list[Sequence[ChainJob]]:
    """Return batches of consecutive ``jobs``, which must have equal settings but for streams."""
    sizes, first = [len(job.training.y) for job in jobs], jobs[0]
    lengths = {len(job.initial_chain.trees) if job.initial_chain else 0 for job in jobs}
    width, depth = len(first.columns), first.settings.tree_params.max_depth
    max_chains = min(
        _MAX_BATCH_VALUES // (max(sizes) * (width + first.loss.n_outputs)),
        _MAX_BATCH_NODES // (width << depth),
        1 << min(MAX_DEPTH - depth, 8),
    )
    is_uneven = len(lengths) > 1 or max(sizes) > _MAX_SIZE_RATIO * min(sizes)
    if is_uneven or len(first.training.table.sparse_columns):
        max_chains = 1
    return [jobs[part] for part in split_into_chunks(len(jobs), max_chains)]


def _count_processes(jobs: Sequence[ChainJob], n_shards: int, n_jobs: int | None) -> int:
    is_small = len(jobs[0].training.y) * jobs[0].settings.n_iterations < _MIN_SHARDED_WORK
    # A daemon, such as a Dask worker, cannot start processes.
    if is_small or n_shards == 1 or multiprocessing.current_process().daemon:
        return 1
    return min(n_shards, count_threads(n_jobs))


def _refit_leaves(
    fitted: Sequence[FittedChain],
    history: Sequence[FinishedIteration],
    backend: LocalBackend,
    params: BoostingParams,
) -> list[FittedChain]:
    """Repeat the iterations of ``history`` with new leaf values, from the rows of ``backend``."""
    trees = []
    for finished in history[: max(len(item.chain.trees) for item in fitted)]:
        trees.append(renew_leaves(finished.grown, backend.sum_replayed_leaves(finished), params))
        backend.add_trees(finished.grown, trees[-1])
    return [
        replace(item, refitted=replace(item.chain, trees=chain_trees[: len(item.chain.trees)]))
        for item, chain_trees in zip(fitted, zip(*trees, strict=True), strict=True)
    ]


def fit_batch(jobs: Sequence[ChainJob], n_jobs: int | None, is_alone: bool) -> list[FittedChain]:
    """Fit one batch. ``is_alone`` says that no other batch can occupy a second core."""
    first = jobs[0]
    sparse_columns = find_sparse_columns(first.training, first.columns)
    is_sparse = bool(len(sparse_columns))
    n_shards = count_shards(len(first.training.y), is_alone and not is_sparse)
    n_shards = n_shards if len(jobs) == 1 else 1
    n_processes = 1 if is_sparse else _count_processes(jobs, n_shards, n_jobs)
    with GroupLauncher(follow_leader, n_processes) as launcher, ThreadPool(n_jobs) as thread_pool:
        binned = [bin_job(job, sparse_columns, thread_pool) for job in jobs]
        chains, parts = [item.chain for item in binned], [item.rows for item in binned]
        layouts = [item.layout for item in binned]
        stack = StackedLayout(layouts, [chain.feature_columns for chain in chains])
        size = DataSize.from_rows(parts[0])
        params, options = plan_training(first, binned[0], stack, size)
        held_out = None if first.held_out is None else ValidationMonitor(jobs, chains, stack)
        validation = held_out.worker if held_out else None
        # Merging duplicates may have left far fewer rows.
        n_shards = min(n_shards, count_shards(size.n_rows, is_alone))
        backend = LocalBackend(stack.stack_rows(parts), stack, options, validation, n_shards)
        iterations = get_remaining_iterations(len(chains[0].trees), first.settings.n_iterations)
        if is_sparse:
            features = SparseFeatures(first, binned[0], sparse_columns)
            chains = [features.record_missing_values(chains[0])]
            trees = features.grow_trees(backend, params, iterations, validation)
        else:
            trees = grow_trees_in_group(backend, params, iterations, thread_pool, launcher)
        # Sparse columns have other bins in every few trees, so those cannot be repeated.
        refits_leaves = first.refits_leaves and not is_sparse
        parts = parts if refits_leaves else []
        del binned
        fitted = run_jobs(jobs, chains, trees, backend, held_out, params.shrinkage)
    if not (refits_leaves and held_out):
        return fitted
    rows = stack.stack_rows([a.append_rows(b) for a, b in zip(parts, held_out.parts, strict=True)])
    return _refit_leaves(fitted, backend.history, LocalBackend(rows, stack, options), params)


def _fit_batch_in_worker(jobs: Sequence[ChainJob], max_threads: int) -> list[FittedChain]:
    return fit_batch(jobs, min(max_threads, get_thread_limit()), is_alone=False)


def fit_chains(
    batches: Sequence[Sequence[ChainJob]], n_jobs: int | None, in_process: bool = False
) -> Iterator[FittedChain]:
    """Fit the batches in joblib's workers, which divide any remaining cores among them."""
    backend, job = get_active_backend()[0], batches[0][0]
    is_small = len(job.training.y) * job.settings.n_iterations < _MIN_PARALLEL_WORK
    # Inside another parallel job joblib offers only threads, where chains contend for the GIL.
    uses_threads = getattr(backend, "uses_threads", False)
    n_cores = 1 if in_process or is_small or uses_threads else count_workers(n_jobs)
    n_workers = min(n_cores, len(batches))
    if n_workers == 1:
        return concatenate.from_iterable(
            fit_batch(jobs, n_jobs, len(batches) == 1) for jobs in batches
        )
    tasks = [delayed(_fit_batch_in_worker)(jobs, n_cores // n_workers) for jobs in batches]
    is_lazy, is_cluster = backend.supports_return_generator, backend.default_n_jobs != 1
    parallel = Parallel(n_workers, return_as="generator" if is_lazy else "list")
    if len(batches) > n_workers or is_cluster or not is_lazy:
        return concatenate.from_iterable(parallel(tasks))
    # This process would be idle, and it can begin while the workers start.
    others = parallel(tasks[1:])
    first = fit_batch(batches[0], n_cores // n_workers, is_alone=False)
    return concatenate(first, *others)
