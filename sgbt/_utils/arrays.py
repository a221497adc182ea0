"""The array type and array utilities shared by all layers."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def split_evenly(length: int, n_slices: int) -> list[slice]:
    """Split ``range(length)`` into ``n_slices`` consecutive slices of nearly equal size."""
    bounds = (length * index // n_slices for index in range(n_slices + 1))
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def split_into_chunks(length: int, max_size: int) -> list[slice]:
    """Split ``range(length)`` into the minimum number of even slices of at most ``max_size``."""
    return split_evenly(length, max(1, -(-length // max(1, max_size))))


def sum_in_place(arrays: Iterable[Array]) -> Array:
    """Return the sum of ``arrays``, accumulated in order into the first array."""
    iterator = iter(arrays)
    total = next(iterator)
    for array in iterator:
        total += array
    return total


def mix_bits(words: Array) -> Array:
    """Apply SplitMix64's finaliser, a bijection, to the uint64 ``words`` in place."""
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def convert_to_uniforms(words: Array) -> Array:
    """Return a random number in [0, 1) for each of the uint64 ``words``, and overwrite them."""
    return (mix_bits(words) >> np.uint64(11)) * 2.0**-53


def find_run_starts(*keys: Array) -> Array:
    """Return the start index of each run in which all of the sorted ``keys`` are constant."""
    is_start = np.zeros(len(keys[0]), dtype=bool)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(is_start)


def weighted_quantile(values: Array, weights: Array, probabilities: ArrayLike) -> Array:
    """Return the quantiles of ``values`` at ``probabilities``, by the inverted weighted CDF.

    Unlike ``np.quantile``, this accepts all-zero ``weights``, and then returns the minimum.
    """
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    ranks = np.searchsorted(cumulative_weights, np.multiply(probabilities, cumulative_weights[-1]))
    return np.asarray(values[order.take(ranks, mode="clip")])
