"""X and the other inputs of a fit as aligned, delayed partitions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from sgbt._utils.arrays import Array
from sgbt._utils.dask import compute_values, is_dask_collection, list_partitions
from sgbt._utils.imports import import_extra
from sgbt.data.raw_columns import convert_to_array
from sgbt.data.validation import check_numeric_vector, check_weights

# The number of results that one task merges, which bounds its memory.
_MERGE_WIDTH = 8


class Partition(NamedTuple):
    """Rows as the user gave them."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None

    def take_rows(self, rows: Array | slice) -> Partition:
        return Partition(*(_take_rows(values, rows) for values in self))


def read_weights(partition: Partition) -> Array | None:
    """Return the weights as given. Unlike a whole table, a partition may have only zeros."""
    values, n_rows = partition.sample_weight, len(partition.X)
    if values is None:
        return None
    values = np.full(n_rows, values) if np.isscalar(values) else values
    weight = check_numeric_vector(values, n_rows, "sample_weight")
    return check_weights(weight, n_rows, "sample_weight", rescale=False) if weight.any() else weight


def _take_rows(values: Any, rows: Array | slice) -> Any:
    if values is None or np.isscalar(values):
        return values
    return values.iloc[rows] if hasattr(values, "iloc") else values[rows]


def _concatenate_rows(*parts: Any) -> Any:
    if parts[0] is None or np.isscalar(parts[0]):
        return parts[0]
    parts = tuple(part for part in parts if len(part)) or parts[:1]
    if not hasattr(parts[0], "iloc"):
        return np.concatenate(parts)
    joined = import_extra("pandas", "dask").concat(parts, ignore_index=True)
    # pandas drops the categorical dtype if the partitions have different categories.
    dtypes = parts[0].dtypes.items() if joined.ndim > 1 else ()
    categorical = {name: "category" for name, dtype in dtypes if dtype.name == "category"}
    return joined.astype(categorical) if categorical else joined


def concatenate_partitions(partitions: Sequence[Partition]) -> Partition:
    return Partition(*(_concatenate_rows(*parts) for parts in zip(*partitions, strict=True)))


@contextmanager
def _name_partition(index: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note(f"This is in partition {index} of X, where the rows are counted from 0.")
        raise


def _call_on_partition(function: Callable[[int, Partition], Any], index: int, *values: Any) -> Any:
    with _name_partition(index):
        if issparse(values[0]):
            raise TypeError(
                "X is a Dask array of sparse chunks, and a fit on a cluster bins every value. "
                "Pass X.compute(), which stays sparse."
            )
        return function(index, Partition(*values))


def _has_known_lengths(values: Any) -> bool:
    return hasattr(values, "chunks") and not np.isnan(values.shape[0])


class PartitionedInput:
    """``inputs``, whose X is a Dask frame or array, in the partitions of X."""

    def __init__(self, client: Any, inputs: Partition) -> None:
        self.client, self._X = client, inputs.X
        self._delayed = import_extra("dask", "dask").delayed
        self._X_parts = list_partitions(inputs.X)
        others = map(self._align_rows, inputs._fields[1:], inputs[1:], strict=True)
        self._parts = list(zip(self._X_parts, *others, strict=True))

    @cached_property
    def lengths(self) -> list[int]:
        return self._count_rows(self._X, self._X_parts)

    def _count_rows(self, values: Any, parts: Sequence[Any]) -> list[int]:
        if _has_known_lengths(values):
            return list(values.chunks[0])
        return compute_values(self.client, list(map(self._delayed(len), parts)))

    def _align_rows(self, name: str, values: Any) -> list[Any]:
        if values is None or np.isscalar(values):
            return [values] * len(self._X_parts)
        if is_dask_collection(values):
            parts = list_partitions(values)
            # Two columns of one frame have the same partitions. Each is checked when it is read.
            is_unknown = not (_has_known_lengths(values) or _has_known_lengths(self._X))
            if is_unknown and len(parts) == len(self._X_parts):
                return parts
            lengths = self._count_rows(values, parts)
        else:
            parts = [values if hasattr(values, "iloc") else convert_to_array(values)]
            lengths = [len(parts[0])]
        if sum(lengths) != sum(self.lengths):
            raise ValueError(f"X has {sum(self.lengths):,} rows, but {name} has {sum(lengths):,}.")
        take_rows = self._delayed(_take_rows) if is_dask_collection(values) else _take_rows
        starts, aligned = np.cumsum([0, *lengths]), []
        for start, stop in pairwise(np.cumsum([0, *self.lengths]).tolist()):
            first = min(int(starts.searchsorted(start, "right")) - 1, len(parts) - 1)
            pieces = [
                take_rows(parts[i], slice(max(start - int(starts[i]), 0), stop - int(starts[i])))
                for i in range(first, max(first + 1, int(starts.searchsorted(stop))))
            ]
            aligned.append(self._delayed(_concatenate_rows)(*pieces))
        return aligned

    def map_partitions(self, function: Callable[[int, Partition], Any]) -> list[Any]:
        """Return a delayed ``function(index, partition)`` for each partition."""
        shared = self._delayed(partial(_call_on_partition, function), traverse=False)
        return [shared(index, *values) for index, values in enumerate(self._parts)]

    def reduce_partitions[Result](
        self,
        function: Callable[[int, Partition], Result],
        merge: Callable[[Sequence[Result]], Result],
    ) -> Result:
        """Merge the partitions' results on the workers, in an order that they do not affect."""
        results = self.map_partitions(function)
        while len(groups := list(batched(results, _MERGE_WIDTH, strict=False))) > 1:
            results = [self._delayed(merge)(list(group)) for group in groups]
        return compute_values(self.client, [self._delayed(merge)(results)])[0]

    def sample_rows(self, max_rows: int) -> Partition:
        """Return about ``max_rows`` random rows, or all if there are no more."""
        fraction = max_rows / max(sum(self.lengths), 1)
        return self.reduce_partitions(partial(_sample_partition, fraction), concatenate_partitions)


def _sample_partition(fraction: float, index: int, partition: Partition) -> Partition:
    is_sampled = np.random.default_rng(index).random(len(partition.X)) < fraction
    return partition.take_rows(np.flatnonzero(is_sampled))
