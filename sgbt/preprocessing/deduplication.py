"""Sort rows into a canonical order, and merge duplicates by summing their weights.

Rows are sorted by a hash of their bins. Weighted and repeated rows, in any order and any units,
therefore get the same random draws and give the same model.
"""

from dataclasses import dataclass, replace

import numpy as np

from sgbt._utils.arrays import Array, find_run_starts, split_into_chunks
from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.data.dataset import Dataset
from sgbt.preprocessing.categorical_encoding import N_CATEGORY_FOLDS

# 2**64 divided by the golden ratio. It is odd, so the multiplication is a bijection.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
# Mixes the high bits of the product into the low bits.
_HASH_SHIFT = 29
# Rows are hashed in chunks, for cache locality and as units of work for threads.
_ROWS_PER_CHUNK = 2**18


@dataclass(frozen=True, slots=True)
class DeduplicatedDataset:
    data: Dataset
    source_indices: Array  # The input row index of each row's first occurrence.
    duplicate_counts: Array | None
    fold: Array | None


def compute_dense_ranks(codes: Array) -> Array:
    """Return the dense ranks of ``codes``, which do not depend on absent categories."""
    integer_codes = np.nan_to_num(codes).astype(np.intp)
    return np.cumsum(np.bincount(integer_codes) > 0).astype(np.uint32)[integer_codes]


def _compute_row_digests(keys: list[Array], thread_pool: ThreadPool) -> Array:
    """Return a uint64 hash of each row of the integer columns ``keys``."""
    digests = np.zeros(len(keys[0]), dtype=np.uint64)

    def hash_chunk(rows: slice) -> None:
        digest = digests[rows]
        for key in keys:
            digest += key[rows]
            digest *= np.uint64(_HASH_MULTIPLIER)
            digest ^= digest >> np.uint64(_HASH_SHIFT)

    thread_pool.map(hash_chunk, split_into_chunks(len(digests), _ROWS_PER_CHUNK))
    return digests


def _sort_rows_by_digest(digests: Array, tiebreakers: list[Array]) -> tuple[Array, Array]:
    """Return the row order by ``digests`` and ``tiebreakers``, and the start of each equal run."""
    # np.sort is several times faster than argsort, so the row index is packed into the low bits.
    index_mask = np.uint64(2 ** len(digests).bit_length() - 1)
    packed = np.sort(digests & ~index_mask | np.arange(len(digests), dtype=np.uint64))
    order = (packed & index_mask).view(np.int64)
    is_tied = np.zeros(len(order) + 1, dtype=bool)
    is_tied[1:-1] = packed[1:] ^ packed[:-1] <= index_mask
    tied_indices = np.flatnonzero(is_tied[1:] | is_tied[:-1])
    keys = [key[order[tied_indices]] for key in (*tiebreakers, digests)]
    tie_order = np.lexsort(keys)
    order[tied_indices] = order[tied_indices][tie_order]
    is_start = np.ones(len(order), dtype=bool)
    is_start[tied_indices] = False
    is_start[tied_indices[find_run_starts(*(key[tie_order] for key in keys))]] = True
    return order, np.flatnonzero(is_start)


def _assign_category_folds(data: Dataset, order: Array, rng: np.random.Generator) -> Array:
    """Return a fold index for each row index in ``order``. Rows of one group share a fold."""
    if data.groups is None:
        # Duplicates are assigned independently. In one fold, a category's rows of one class would
        # be encoded by its rows of the other class.
        return rng.integers(N_CATEGORY_FOLDS, size=len(order))
    groups, group_index = np.unique(data.groups[order], return_inverse=True)
    return (rng.permutation(len(groups)) % N_CATEGORY_FOLDS)[group_index]


def deduplicate_rows(
    data: Dataset,
    keys: list[Array],
    tiebreakers: list[Array],
    fold_streams: RandomStreams | None,
    thread_pool: ThreadPool,
) -> DeduplicatedDataset:
    """Merge the rows of ``data`` that are equal in all columns of ``keys`` and ``tiebreakers``.

    If ``fold_streams`` is not None, rows are first assigned to category encoding folds, and only
    duplicates within a fold are merged.
    """
    order, starts = _sort_rows_by_digest(_compute_row_digests(keys, thread_pool), tiebreakers)
    fold = None
    if fold_streams is not None:
        rng = fold_streams.create_generator(StreamId.CATEGORY_FOLDS)
        fold = _assign_category_folds(data, order, rng)
        run_index = np.searchsorted(starts, np.arange(len(order)), side="right")
        fold_order = np.lexsort([fold, run_index])
        order, starts = order[fold_order], find_run_starts(run_index, fold[fold_order])
        fold = fold[fold_order][starts]
    if len(starts) == len(order):
        return DeduplicatedDataset(data.take_rows(order), order, None, fold)
    source_indices = order[starts]
    weight = np.add.reduceat(data.get_weights()[order], starts)
    merged = replace(data.take_rows(source_indices), weight=weight)
    return DeduplicatedDataset(merged, source_indices, np.diff(starts, append=len(order)), fold)
