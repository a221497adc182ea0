"""A persistent pool of joblib threads, and the resolution of ``n_jobs``.

One ``joblib.Parallel`` call has a latency of about 10 ms, longer than most tree levels take. Each
thread is therefore one long-running joblib task that reads jobs from a queue.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np
from joblib import Parallel, cpu_count, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController

# Just below 32 MiB, the maximum of glibc's dynamic mmap threshold.
_MMAP_THRESHOLD_BYTES = 31 * 2**20
# Below 128 KiB, the minimum of that threshold.
_SMALL_BLOCK_BYTES = 120 * 2**10


def retain_freed_memory() -> None:
    # Freeing a large block makes glibc retain freed memory (M_MMAP_THRESHOLD in mallopt(3)).
    # Otherwise page faults on each level's temporary arrays take a third of the fit time.
    np.empty(_MMAP_THRESHOLD_BYTES, dtype=np.uint8)


def reserve_heap(n_bytes: int) -> list[Any]:
    """Leave free memory in the calling thread's heap, for as long as the result is referenced.

    This is `retain_freed_memory` for Dask workers, whose MALLOC_TRIM_THRESHOLD_ makes glibc map and
    unmap each large array unless a free block fits it. Small blocks come from the heap, and merge
    when they are freed. The few that stay keep it from being trimmed.
    """
    blocks = [np.empty(_SMALL_BLOCK_BYTES, np.uint8) for _ in range(n_bytes // _SMALL_BLOCK_BYTES)]
    return blocks[:: -_MMAP_THRESHOLD_BYTES // _SMALL_BLOCK_BYTES]


@cache
def _find_thread_pools() -> Any:
    return ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[object]:
    """Use one BLAS thread. On tiny matrices, more only wait for each other when cores are busy."""
    return _find_thread_pools().limit(limits=1, user_api="blas")


class ThreadPool:
    """A context manager whose ``map`` runs on ``n_jobs`` threads, including the calling thread."""

    def __init__(self, n_jobs: int | None = 1) -> None:
        self._n_jobs = n_jobs
        self._n_threads = 0
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: Iterable[None] = ()

    def __enter__(self) -> Self:
        retain_freed_memory()
        return self

    def __exit__(self, *exception: object) -> None:
        for _ in range(self._n_threads - 1):
            self._jobs.put(None)
        list(self._threads)

    def map[T, Result](self, function: Callable[[T], Result], items: Sequence[T]) -> list[Result]:
        """Return ``[function(item) for item in items]``, computed in parallel."""
        if len(items) == 1:
            return [function(items[0])]
        if len(items) > 1 and not self._n_threads:
            self._start_threads()
        n_background_threads = min(len(items), self._n_threads) - 1
        if n_background_threads < 1:
            return [function(item) for item in items]

        results: list[Any] = [None] * len(items)
        pending_indices: SimpleQueue[int] = SimpleQueue()
        for index in range(len(items)):
            pending_indices.put(index)
        exit_errors: SimpleQueue[BaseException | None] = SimpleQueue()

        def process_items() -> None:
            try:
                while True:
                    index = pending_indices.get_nowait()
                    results[index] = function(items[index])
            except Empty:
                exit_errors.put(None)
            except BaseException as error:
                exit_errors.put(error)

        for _ in range(n_background_threads):
            self._jobs.put(process_items)
        process_items()
        for error in [exit_errors.get() for _ in range(n_background_threads + 1)]:
            if error is not None:
                raise error
        return results

    def _start_threads(self) -> None:
        self._n_threads = count_threads(self._n_jobs)
        if self._n_threads > 1:
            parallel = Parallel(self._n_threads, backend="threading", return_as="generator")
            self._threads = parallel(delayed(self._run_jobs)() for _ in range(self._n_threads - 1))

    def _run_jobs(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()


def _is_in_worker() -> bool:
    if get_active_backend()[0].nesting_level:
        return True
    # Dask's tasks are not nested in joblib's sense.
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker() is not None
    return False


def get_thread_limit() -> int:
    """Return the number of local cores that the calling task may use by default."""
    # joblib and Dask limit the cores of their worker processes through this variable. OpenMP allows
    # a list, whose first entry is for the outermost nesting level.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdecimal() and int(limit):
        return min(int(limit), cpu_count())
    return 1 if _is_in_worker() else cpu_count()


def count_threads(n_jobs: int | None) -> int:
    """Return the number of threads to run in this process for ``n_jobs``."""
    backend, configured_n_jobs = get_active_backend()
    if n_jobs is None:
        return min(count_threads(configured_n_jobs or -1), get_thread_limit())
    if getattr(backend, "uses_threads", False):
        return effective_n_jobs(n_jobs)
    # Other backends may count the cores of a whole cluster.
    return n_jobs if n_jobs > 0 else max(1, cpu_count() + 1 + n_jobs)


def count_workers(n_jobs: int | None) -> int:
    """Return the number of the active joblib backend's workers to use for ``n_jobs``."""
    backend, configured_n_jobs = get_active_backend()
    # A cluster's backend defaults to all of its workers, whatever this machine's limit is.
    default_n_jobs = get_thread_limit() if backend.default_n_jobs == 1 else backend.default_n_jobs
    return effective_n_jobs(n_jobs or configured_n_jobs or default_n_jobs)
