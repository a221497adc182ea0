"""Integer histograms of binned rows.

Integer addition is associative, so the result does not depend on the partitioning of rows over
threads or clients, and a node's histogram is exactly its parent's minus its sibling's.
"""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

from sgbt._utils.arrays import Array, split_into_chunks, sum_in_place
from sgbt.tree.coarse_layout import CoarseLayout
from sgbt.tree.grower import LevelSplits
from sgbt.tree.layout import HistogramLayout

# Bin indices relative to a block of this many features fit in uint16.
_FEATURES_PER_BLOCK = 32
# Bounds the temporary arrays of one scatter-add, for cache locality.
_VALUES_PER_SCATTER = 2**19
# Amortises the cost of zeroing each chunk's histogram.
_MIN_VALUES_PER_BIN = 4
# The binned matrix is transposed in chunks, for cache locality.
_ROWS_PER_TRANSPOSE = 2**13
# Bounds each thread's cache, which has one sparse matrix per output size.
_MAX_CACHED_MATRICES = 1000
_thread_local = threading.local()


def scatter_add(indices: Array, channels: Array | Sequence[Array], size: int, dtype: type) -> Array:
    """Return each channel's sums by the int32 ``indices``, shape (n_channels, size).

    Values are added in order. Densifying a sparse row sums its duplicate entries twice as fast as
    ``np.bincount`` and releases the GIL. SciPy does not check bounds there, so the caller must
    ensure that ``indices`` are in ``range(size)``.
    """
    # The matrices are cached, because constructing one takes longer than a small scatter-add.
    matrices = vars(_thread_local).setdefault("matrices", {})
    if size not in matrices:
        if len(matrices) > _MAX_CACHED_MATRICES:
            matrices.clear()
        matrices[size] = csr_array((1, size))
    matrix = matrices[size]
    sums: Array = np.empty((len(channels), size), dtype)
    empty_buffers = matrix.indices, matrix.data
    matrix.indices, matrix.indptr[1] = indices, len(indices)
    for index in range(len(channels)):
        matrix.data = np.ascontiguousarray(channels[index], dtype)
        matrix.toarray(out=sums[index : index + 1])
    matrix.indices, matrix.data = empty_buffers
    return sums


@lru_cache(maxsize=64)
def _compute_slot_offsets(n_slots: int, stride: int, width: int) -> Array:
    """Return ``slot * stride`` for each slot, broadcast to the shape (n_slots, width)."""
    return np.arange(0, n_slots * stride, stride, dtype=np.int32)[:, None].repeat(width, axis=1)


class BlockedHistogramBuilder:
    """Stores bin indices in blocks of features, so that each block needs one gather and scatter."""

    def __init__(self, bin_indices: Array, block_sizes: list[int], stride: int) -> None:
        self._bin_indices = bin_indices  # (n_blocks, n_rows, width), block-relative
        self._block_sizes = block_sizes
        self._stride = stride

    @classmethod
    def from_binned(
        cls, binned: Array, layout: HistogramLayout, coarse: CoarseLayout | None = None
    ) -> BlockedHistogramBuilder:
        """Return the builder for ``binned``, shape (n_features, n_rows).

        With ``coarse``, it holds codes, and only the result of `select_grid` builds histograms.
        """
        layout, shift = (layout, 0) if coarse is None else (coarse.layout, coarse.shift)
        n_features, n_rows = binned.shape
        width = -(-n_features // -(-n_features // _FEATURES_PER_BLOCK))
        block_starts = layout.starts[::width].tolist()
        block_sizes = np.diff(block_starts, append=layout.n_total_bins).tolist()
        # An incomplete last block is padded with the index of an unused bin.
        shape, unused_bin = (len(block_sizes), n_rows, width), max(block_sizes)
        bin_indices = np.full(shape, unused_bin << shift, dtype=np.uint16)
        for rows in split_into_chunks(n_rows, _ROWS_PER_TRANSPOSE):
            for block, block_start in enumerate(block_starts):
                features = slice(block * width, (block + 1) * width)
                offset = ((layout.starts[features, None] - block_start) << shift).astype(np.uint16)
                bins = binned[features, rows]
                bins = bins if coarse is None else coarse.encode_bins(bins, features)
                bin_indices[block, rows, : len(offset)] = (bins + offset).T
        return cls(bin_indices, block_sizes, unused_bin + (n_features % width > 0))

    def select_grid(self, rows: Array | None, offset: int, shift: int) -> BlockedHistogramBuilder:
        """Return the builder for ``rows``, or for all, in one grid of a `CoarseLayout`."""
        indices = self._bin_indices
        indices = indices if rows is None else indices.take(rows, axis=1, mode="clip")
        if shift:
            indices = np.add(indices, offset, out=None if rows is None else indices)
            indices >>= shift
        return BlockedHistogramBuilder(indices, self._block_sizes, self._stride)

    def build_histograms(
        self, values: Array, rows: Array | None, slots: Array | None, n_slots: int
    ) -> Array:
        """Return histograms (n_channels, n_slots, n_total_bins) of ``values`` (n_channels, n).

        ``rows`` holds the n row indices, or is None for all rows. ``slots`` holds each row's
        histogram index in ``range(n_slots)``, or is None if all are 0.
        """
        slots = None if n_slots == 1 else slots
        n_values = max(_VALUES_PER_SCATTER, _MIN_VALUES_PER_BIN * n_slots * self._stride)
        chunk_size = n_values // self._bin_indices.shape[2]
        if values.shape[1] <= chunk_size:
            return self._build_chunk(values, slice(None) if rows is None else rows, slots, n_slots)
        chunks = split_into_chunks(values.shape[1], chunk_size)
        return sum_in_place(
            self._build_chunk(
                values[:, chunk],
                chunk if rows is None else rows[chunk],
                None if slots is None else slots[chunk],
                n_slots,
            )
            for chunk in chunks
        )

    def _build_chunk(
        self, values: Array, rows: Array | slice, slots: Array | None, n_slots: int
    ) -> Array:
        width, stride = self._bin_indices.shape[2], self._stride
        repeated_values = values.repeat(width, axis=1)
        if slots is not None:
            offsets = _compute_slot_offsets(n_slots, stride, width).take(slots, axis=0, mode="clip")
        histograms = []
        for block, size in zip(self._bin_indices, self._block_sizes, strict=True):
            row_bins = block[rows] if isinstance(rows, slice) else block.take(rows, 0, mode="clip")
            bin_indices = row_bins.astype(np.int32)
            if slots is not None:
                bin_indices += offsets
            sums = scatter_add(bin_indices.ravel(), repeated_values, n_slots * stride, np.int64)
            histograms.append(sums.reshape(-1, n_slots, stride)[..., :size])
        return histograms[0] if len(histograms) == 1 else np.concatenate(histograms, axis=2)


class SmallHistogramBuilder:
    """Builds histograms of few rows with a minimum of NumPy calls, whose overhead dominates."""

    def __init__(self, binned: Array, coarse: CoarseLayout) -> None:
        codes, starts = coarse.encode_bins(binned, slice(None)), coarse.layout.starts[:, None]
        self._grids = [
            (((codes + np.int32(offset)) >> coarse.shift) + starts).astype(np.int32)
            for offset in range(1 << coarse.shift)
        ]
        self._n_total_bins = np.int32(coarse.layout.n_total_bins)

    def build_histograms(self, grid: int, tiled_values: Array, slots: Array, n_slots: int) -> Array:
        """Return histograms (n_channels, n_slots, n_total_bins) of all rows, by their ``slots``.

        ``tiled_values`` (n_channels, n_features * n_rows) repeats the values for each feature.
        """
        indices = self._grids[grid] + np.multiply(slots, self._n_total_bins, dtype=np.int32)
        size = n_slots * int(self._n_total_bins)
        sums = scatter_add(indices.ravel(), tiled_values, size, np.int64)
        return sums.reshape(len(tiled_values), n_slots, -1)


def find_rows_in_nodes(path: Array, nodes: Array, n_paths: int) -> tuple[Array, Array]:
    """Return the indices of the rows whose ``path`` is in ``nodes``, and its index in ``nodes``."""
    slot_by_path = np.full(n_paths, -1, dtype=np.int32)
    slot_by_path[nodes] = np.arange(len(nodes))
    slots = slot_by_path.take(path, mode="clip")
    rows = (slots >= 0).nonzero()[0]
    return rows, slots.take(rows, mode="clip")


def find_child_rows(
    path: Array, parents: Array | None, sides: Array | int, n_paths: int
) -> tuple[Array, Array]:
    """Return the row indices in one child of each of ``parents``, and each row's parent's index.

    ``sides`` is 0 for the left child and 1 for the right. In symmetric trees ``parents`` is None,
    and one tree has a scalar side.
    """
    if isinstance(sides, int):
        rows = ((path & 1) == sides).nonzero()[0]
    elif parents is None:
        is_selected = (np.arange(n_paths) & 1) == sides.repeat(n_paths // len(sides))
        rows = is_selected.take(path, mode="clip").nonzero()[0]
    else:
        return find_rows_in_nodes(path, 2 * parents + sides, n_paths)
    return rows, path.take(rows, mode="clip") >> 1


def select_smaller_children(
    level: LevelSplits, left_weight: Array, total_weight: Array
) -> Array | int:
    """Return the side with the smaller weight for each split: of a node, or of a symmetric tree."""
    is_left_larger = 2 * left_weight - total_weight
    if level.nodes is None:
        is_left_larger = is_left_larger.reshape(len(level.candidate_indices), -1).sum(axis=1)
        if len(is_left_larger) == 1:
            return int(is_left_larger[0] > 0)
    return (is_left_larger > 0).astype(np.intp)


def subtract_sibling_histograms(
    child_sums: Array, parent_sums: Array, level: LevelSplits, sides: Array | int
) -> Array:
    """Return the left sums of all children, shape (n_channels, 2 * n_splits, n_candidates).

    ``child_sums`` (n_channels, n_splits, n_candidates) is for the children ``sides``. Their
    siblings' sums are computed by subtraction from ``parent_sums``.
    """
    n_channels, n_splits, n_candidates = child_sums.shape
    left_sums = np.empty((n_channels, n_splits, 2, n_candidates), dtype=np.int64)
    if isinstance(sides, int):
        left_sums[:, :, sides] = child_sums
        np.subtract(parent_sums, child_sums, out=left_sums[:, :, 1 - sides])
    else:
        split_indices, sides = np.arange(n_splits), sides.repeat(n_splits // len(sides))
        left_sums[:, split_indices, sides] = child_sums
        if parent_sums.shape[1] != n_splits:
            parent_sums = parent_sums[:, level.slots]
        left_sums[:, split_indices, 1 - sides] = parent_sums - child_sums
    return left_sums.reshape(n_channels, -1, n_candidates)
