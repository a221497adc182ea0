"""Gaussian noise, rounded to integers.

Adding it to an integer aggregate equals rounding the exact Gaussian mechanism's output, which costs
no privacy and leaves no low-order floating-point bits that leak the aggregate.
"""

import os
from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from sgbt._utils.arrays import Array

# Maps a byte count to that many random bytes.
RandomBytes = Callable[[int], bytes]

# A float64 sample is quantized to at most 2**20 steps per standard deviation. That leaves 32 unused
# mantissa bits, so floating-point error does not bias any step.
_BITS_PER_DRAW = 20
# Standard deviation of the recursive sample, in quantization steps. It attenuates the periodic
# quantization error by the factor exp(-2 pi² 4²), about 1e-137.
_SMOOTHING_STEPS = 4.0
# Leaves 512 standard deviations below the int64 limit.
_MAX_SIGMA = 2.0**54


def create_byte_source(seed: int | None) -> RandomBytes:
    """Return ``os.urandom`` if ``seed`` is None, or else an insecure generator for experiments."""
    return os.urandom if seed is None else np.random.default_rng(seed).bytes


def _sample_standard_normal(size: int, source: RandomBytes) -> Array:
    high_bits, low_bits = np.frombuffer(source(16 * size), dtype=np.uint64).reshape(2, -1)
    # A 127-bit uniform variate gives the tails the same resolution as the centre.
    tail_probability = (high_bits + (low_bits | np.uint64(1)) * 2.0**-64) * 2.0**-65
    return ndtri(tail_probability) * np.where(low_bits & np.uint64(1), 1, -1)


def draw_rounded_gaussian(sigma: Array, source: RandomBytes = os.urandom) -> Array:
    """Sample one int64 for each standard deviation in ``sigma``, of shape (n_entries,).

    One float64 has too few bits for a large ``sigma``. So a sample is rounded to a multiple of a
    power of two, and a recursive call with the remaining variance supplies the lower bits.
    """
    if not (sigma < _MAX_SIGMA).all():
        raise ValueError(
            f"The noise standard deviation {sigma.max():.3g} would overflow int64. "
            "Decrease clipping_bound or increase epsilon."
        )
    shift = (np.frexp(sigma)[1] - _BITS_PER_DRAW).clip(0)
    fine_sigma = np.where(shift > 0, np.ldexp(_SMOOTHING_STEPS, shift), 0.0)
    coarse_noise = _sample_standard_normal(len(sigma), source) * np.sqrt(sigma**2 - fine_sigma**2)
    noise = np.rint(np.ldexp(coarse_noise, -shift)).astype(np.int64) << shift
    return noise + draw_rounded_gaussian(fine_sigma, source) if shift.any() else noise
