"""Recognise Dask collections without importing Dask, and wait for a cluster without hanging."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from sgbt._utils.imports import import_extra

# Seconds between two checks of the cluster, and for which it may have no worker.
POLLING_INTERVAL, _NO_WORKER_TIMEOUT = 1.0, 120.0


def is_dask_collection(value: Any) -> bool:
    dask = sys.modules.get("dask")
    return dask is not None and bool(dask.is_dask_collection(value))


def find_client() -> Any:
    """Return the current ``distributed.Client``, or None."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed and distributed.get_client()
    except ValueError:
        return None


def list_partitions(collection: Any) -> list[Any]:
    """Return a delayed value for each block of rows of a Dask frame, series or array."""
    # Optimised, two columns of a frame would each read it, and be partitioned or shuffled apart.
    if not hasattr(collection, "chunks"):
        return list(collection.to_delayed(optimize_graph=False))
    if collection.ndim > 1:
        collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return list(collection.to_delayed(optimize_graph=False).ravel())


def wait_for_futures(client: Any, futures: Sequence[Any]) -> None:
    """Return when all ``futures`` have finished, or raise the error of the first that failed."""
    distributed, last_seen = import_extra("distributed", "dask"), time.monotonic()
    while not all(future.done() for future in futures):
        try:
            distributed.wait(futures, timeout=POLLING_INTERVAL)
        except TimeoutError:
            if client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > _NO_WORKER_TIMEOUT:
                raise RuntimeError(
                    f"The Dask cluster has had no worker for {_NO_WORKER_TIMEOUT:g} seconds."
                ) from None
    for future in futures:
        if future.status != "finished":
            future.result()


def compute_values(client: Any, values: Sequence[Any]) -> list[Any]:
    """Return the results of the delayed ``values``."""
    futures = client.compute(list(values))
    while True:
        wait_for_futures(client, futures)
        try:
            return [future.result(_NO_WORKER_TIMEOUT) for future in futures]
        except TimeoutError:
            # A result was lost with its worker, and Dask is computing it again.
            if all(future.done() for future in futures):
                raise
