"""Random keys in [0, 1) that equal groups, or equal rows, share in every partition."""

from hashlib import blake2b
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array, convert_to_uniforms, mix_bits
from sgbt.data.labels import find_distinct_labels
from sgbt.data.validation import check_vector


def compute_keys(hashes: Array, seed: int) -> Array:
    return convert_to_uniforms(mix_bits(hashes.copy()) + np.uint64(seed))


def _hash_label(label: Any) -> int:
    # A whole number has one hash, whichever dtype its partition has.
    if isinstance(label, int | float | np.number) and label == int(label):
        return int(label) % 2**64
    return int.from_bytes(
        blake2b(str(label).encode(errors="surrogatepass"), digest_size=8).digest()
    )


def compute_group_keys(groups: Any, n_rows: int, seed: int) -> Array:
    labels, inverse = find_distinct_labels(check_vector(groups, n_rows, "groups"), "groups")
    if labels.dtype.kind in "biumM":
        hashes = labels.astype(np.int64).view(np.uint64)
    else:
        hashes = np.fromiter(map(_hash_label, labels.tolist()), np.uint64)
    return compute_keys(hashes, seed)[inverse]
