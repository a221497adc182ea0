"""Additive sketches, whose total shows which strings exist but not which client holds them.

A *count-min sketch* bounds how often each string occurs. A *string table* is an invertible Bloom
lookup table: every string adds its bytes to several buckets, and a bucket with one string reveals
it. A *tag* is a keyed hash that replaces a string in both, and is meaningless without the key.
"""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import compress

import numpy as np

from sgbt._utils.arrays import Array

# With five hashes, a table within its capacity fails to decode less than once in a million keys.
N_HASHES = 5
TAG_BYTES = 9
# An entry holds this many bytes of a string, so that its product with a count fits in int64.
_CHUNK_BYTES = 3
_HEADER_SIZE = 3  # A bucket starts with its count, checksum and length.


def compute_tags(strings: Sequence[bytes], key: bytes) -> list[bytes]:
    """Return the keyed BLAKE2b hash of each string."""
    return [blake2b(string, digest_size=TAG_BYTES, key=key).digest() for string in strings]


def hash_strings(strings: Sequence[bytes]) -> Array:
    """Return 32-bit hashes (n_strings, N_HASHES + 1), of which the last is for checksums."""
    n_bytes = 4 * (N_HASHES + 1)
    digests = b"".join(blake2b(string, digest_size=n_bytes).digest() for string in strings)
    return np.frombuffer(digests, "<u4").reshape(-1, N_HASHES + 1).astype(np.int64)


def find_buckets(strings: Sequence[bytes], n_buckets: int) -> Array:
    """Return each string's indices in a sketch, shape (n_strings, N_HASHES)."""
    return hash_strings(strings)[:, :N_HASHES] % n_buckets + n_buckets * np.arange(N_HASHES)


def build_count_min_sketch(strings: Sequence[bytes], counts: Array, n_buckets: int) -> Array:
    """Return a count-min sketch of shape (N_HASHES * n_buckets,)."""
    sketch = np.zeros(N_HASHES * n_buckets, dtype=np.int64)
    np.add.at(sketch, find_buckets(strings, n_buckets), counts[:, None])
    return sketch


class InvertibleBloomLookupTable:
    """Holds about ``capacity`` strings of up to ``n_bytes``. Its first entry counts longer ones."""

    def __init__(self, capacity: int, n_bytes: int) -> None:
        self._buckets_per_hash = capacity // 2 + 32
        self._n_chunks = -(-n_bytes // _CHUNK_BYTES)
        self._shape = N_HASHES * self._buckets_per_hash, _HEADER_SIZE + self._n_chunks
        self.size = 1 + self._shape[0] * self._shape[1]

    def encode_strings(self, strings: Sequence[bytes], counts: Array) -> Array:
        width = _CHUNK_BYTES * self._n_chunks
        lengths = np.array([len(string) for string in strings], dtype=np.int64)
        fits = lengths <= width
        strings, lengths = list(compress(strings, fits)), lengths[fits]
        padded = np.frombuffer(b"".join(string.ljust(width, b"\0") for string in strings), np.uint8)
        chunks = padded.reshape(-1, self._n_chunks, _CHUNK_BYTES) @ 256 ** np.arange(_CHUNK_BYTES)
        hashes = hash_strings(strings)
        entries = np.column_stack([np.ones_like(lengths), hashes[:, -1] >> 8, lengths, chunks])
        table = np.zeros(self._shape, dtype=np.int64)
        for index, section in enumerate(np.split(table, N_HASHES)):
            np.add.at(section, hashes[:, index] % len(section), entries * counts[fits, None])
        return np.append(counts[~fits].sum(), table)

    def sum_counts(self, total: Array) -> int:
        """Return the sum of all strings' counts, which needs no decoding."""
        return int(total[0] + total[1:].reshape(self._shape)[: self._buckets_per_hash, 0].sum())

    def decode_strings(self, total: Array) -> dict[bytes, int] | None:
        """Return each string's count, or None if the table is too full."""
        table = total[1:].reshape(self._shape).copy()
        counts: dict[bytes, int] = {}
        while table.any():
            occupied = table[table[:, 0] > 0]
            entries, remainders = np.divmod(occupied, occupied[:, :1])
            is_exact = ~remainders.any(axis=1)
            new_counts = {}
            for entry, count in zip(entries[is_exact], occupied[is_exact, 0].tolist(), strict=True):
                chunks = entry[_HEADER_SIZE:].astype("<u4").view(np.uint8).reshape(-1, 4)
                string = chunks[:, :_CHUNK_BYTES].tobytes()[: entry[2]]
                is_new = string not in counts and string not in new_counts
                if is_new and hash_strings([string])[0, -1] >> 8 == entry[1]:
                    new_counts[string] = count
            if not new_counts:
                return None
            decoded = self.encode_strings(list(new_counts), np.array(list(new_counts.values())))
            table -= decoded[1:].reshape(self._shape)
            counts |= new_counts
        return counts
