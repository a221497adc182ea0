"""Harrell's concordance index for durations that are known to lie in intervals."""

import numpy as np

from sgbt._utils.arrays import Array


def _sum_weights_below(values: Array, weight: Array, ends: Array, limits: Array) -> Array:
    """Return ``weight[:end][values[:end] < limit].sum()`` for each end and limit, all integers.

    A prefix is a union of aligned blocks whose sizes are powers of two, as in a Fenwick tree.
    """
    sums, indices, stride = np.zeros(len(ends)), np.arange(len(values)), values.max() + 2
    for bit in range(len(values).bit_length()):
        keys = (indices >> bit) * stride + values
        order = np.argsort(keys)
        cumulative = np.append(0, weight[order].cumsum())
        has_block = (ends >> bit) & 1 == 1
        blocks = (ends[has_block] >> bit) - 1
        stops = keys[order].searchsorted(blocks * stride + limits[has_block])
        sums[has_block] += cumulative[stops] - cumulative[blocks << bit]
    return sums


def compute_concordance(bounds: Array, predictions: Array, weight: Array) -> float:
    """Return the weighted fraction of the pairs of known order that ``predictions`` order alike.

    ``bounds`` has the shape (n_rows, 2). A tie in the predictions counts as a half.
    """
    lower, upper = bounds.T
    # A censored duration exceeds its lower bound, so it follows an event at that time.
    lower = np.where((lower < upper) & (lower > 0), np.nextafter(lower, np.inf), lower)
    order, ranks = np.argsort(upper), np.unique(predictions, return_inverse=True)[1]
    n_earlier = upper[order].searchsorted(lower)
    total = (np.append(0, weight[order].cumsum())[n_earlier] * weight).sum()
    if not total:
        raise ValueError(
            "The concordance index needs two rows whose order is known, and y has none: no "
            "duration ends before the lower bound of another."
        )
    below, not_above = (
        _sum_weights_below(ranks[order], weight[order], n_earlier, ranks + step) for step in (0, 1)
    )
    return float(((below + not_above) / 2 * weight).sum() / total)
