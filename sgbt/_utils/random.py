"""Random streams keyed by seed, stream ID, iteration and position.

Each key gets a new generator, so a draw depends neither on the worker nor on the number of
iterations. The streams are not cryptographically secure; privacy noise has a separate source.
"""

import hashlib
import struct
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from scipy.special import ndtri

from sgbt._utils.arrays import Array

N_UINT16_VALUES = 2**16
_N_NORMAL_VALUES = 2**8


class StreamId(IntEnum):
    """The use of a random stream. Changing a value changes every seeded result."""

    CHAIN = 0
    FOLDS = 1
    CATEGORY_FOLDS = 2
    STRUCTURE = 3
    SEARCH = 4
    LEAVES = 5
    OUTPUTS = 6
    COHORT = 7
    SPLIT_CANDIDATES = 8
    CALIBRATION = 9
    VALIDATION = 10
    NOVELTY = 11
    CATEGORY_DROPOUT = 12
    SHIFT = 13
    SCREENING = 14
    PARTITION = 15


class _HashSeedSequence(ISeedSequence):
    """A seed sequence that hashes ``key``, several times faster than NumPy's ``SeedSequence``."""

    def __init__(self, key: tuple[int, int, int, int]) -> None:
        self._bytes = struct.pack("<4Q", *key)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        digest = hashlib.shake_128(self._bytes).digest(n_words * np.dtype(dtype).itemsize)
        return np.frombuffer(digest, dtype)


@dataclass(frozen=True, slots=True)
class RandomStreams:
    seed: int

    def create_generator(
        self, stream_id: StreamId, iteration: int = 0, position: int = 0
    ) -> np.random.Generator:
        """Return a generator determined by ``seed`` and the three arguments."""
        seed_sequence: Any = _HashSeedSequence((self.seed, int(stream_id), iteration, position))
        return np.random.Generator(np.random.SFC64(seed_sequence))

    def spawn_streams(self, stream_id: StreamId, position: int) -> RandomStreams:
        """Return independent streams, seeded from ``stream_id`` and ``position``."""
        rng = self.create_generator(stream_id, position=position)
        return RandomStreams(int(rng.integers(2**32)))


def draw_uint16(generator: np.random.Generator, size: int) -> Array:
    """Return ``size`` uniform uint16 values, four from each raw 64-bit draw."""
    return generator.bit_generator.random_raw(-(-size // 4)).view(np.uint16)[:size]


@cache
def _compute_normal_quantiles() -> Array:
    quantiles = ndtri((np.arange(_N_NORMAL_VALUES) + 0.5) / _N_NORMAL_VALUES)
    return (quantiles / quantiles.std()).astype(np.float32)


def draw_coarse_normals(generator: np.random.Generator, size: int) -> Array:
    """Return ``size`` normals of variance 1 and 8-bit resolution, which suffices in sums."""
    indices = generator.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
    return _compute_normal_quantiles().take(indices, mode="clip")
