"""Gradients and Hessians as packed integers, whose sums are exact in any order."""

import math

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.tree.grower import LevelSplits
from sgbt.tree.histogram import select_smaller_children
from sgbt.tree.structure import SplitConditions

_HALF_RANGE = 2**32
# Half of int32's range is left for rounding, which adds at most one unit per row.
_SUM_BITS = 30
# Keeps the reciprocal of a unit within float32.
_MIN_TOTAL = 1e-15


def _choose_unit(total: float) -> float:
    # A power of two keeps integer weights exact.
    return math.ldexp(1.0, math.frexp(max(total, _MIN_TOTAL))[1] - _SUM_BITS)


class GradientQuantizer:
    """Quantizes rows whose absolute gradients and Hessians have the given totals.

    A row's gradient is the upper half of one int64 and its Hessian the lower, so that one scatter
    builds both histograms. The units are chosen so that no sum of rows overflows its half. Rounding
    affects only the split search, because leaves use exact sums.
    """

    def __init__(self, absolute_gradient_sum: float, hessian_sum: float) -> None:
        self._gradient_unit = _choose_unit(absolute_gradient_sum)
        self._hessian_unit = _choose_unit(hessian_sum)

    def get_units(self) -> Array:
        """Return the factors that convert a packed integer, and its lower half, to floats."""
        units = [self._gradient_unit / _HALF_RANGE, self._hessian_unit]
        return np.array(units, dtype=np.float32).reshape(2, 1, 1, 1)

    def pack_derivatives(self, gradient: Array, hessian: Array) -> Array:
        packed: Array = np.rint(gradient * (1 / self._gradient_unit)).astype(np.int64)
        packed <<= 32
        # Rounding up keeps a node with rows from looking empty.
        packed += np.ceil(hessian * (1 / self._hessian_unit)).astype(np.int64)
        return packed


class QuantizedLevelStatistics:
    """`LevelStatistics` from packed ``left`` sums of shape (n_outputs, n_nodes, n_candidates)."""

    dtype: type[np.floating] = np.float32

    def __init__(
        self,
        left: Array,
        features: Array,
        candidates: SplitConditions,
        units: Array,
        dispersion: float,
    ) -> None:
        self.left, self.features, self.candidates = left, features, candidates
        self.n_outputs = len(left)
        self.dispersion = dispersion
        self.is_excluded: Array | None = None
        self._units = units

    def write_left(self, slots: slice, out: Array) -> None:
        packed = self.left[:, slots]
        # The lower half adds less than half a unit to the gradient, so it need not be removed.
        out[0] = packed
        out[1] = packed.astype(np.int32)
        out *= self._units

    def get_thresholds(self, slots: Array, candidate_indices: Array) -> None:
        return None

    def select_smaller_children(self, level: LevelSplits) -> Array | int:
        """Return the side with the smaller Hessian sum for each split of ``level``."""
        slots, indices = level.slots, level.candidate_indices
        if slots is None:
            slots = np.arange(self.left.shape[1]).reshape(len(indices), -1)
            indices = indices[:, None]
        left, total = self.left[0, slots, indices], self.left[0, slots, -1]
        return select_smaller_children(level, left & (_HALF_RANGE - 1), total & (_HALF_RANGE - 1))
