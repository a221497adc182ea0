"""Pairwise masks for secure aggregation. They hide each site's vector and cancel in the sum.

Each pair of sites derives a shared secret by X25519. For each round, HKDF derives a ChaCha20 key
from it. One site adds the keystream to its vector and the other subtracts it, modulo 2 ** 64.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.imports import import_extra

SECRET_WORDS = 4  # 256 bits


def import_primitive(module: str) -> Any:
    return import_extra(f"cryptography.hazmat.primitives.{module}", "flower")


def generate_private_key() -> bytes:
    return import_primitive("asymmetric.x25519").X25519PrivateKey.generate().private_bytes_raw()


def derive_public_key(private_key: bytes) -> bytes:
    key = import_primitive("asymmetric.x25519").X25519PrivateKey.from_private_bytes(private_key)
    return key.public_key().public_bytes_raw()


def _derive_key(secret: bytes, label: bytes) -> bytes:
    hkdf, sha256 = import_primitive("kdf.hkdf").HKDF, import_primitive("hashes").SHA256()
    return hkdf(sha256, length=8 * SECRET_WORDS, salt=None, info=label).derive(secret)


def _derive_pad(private_key: bytes) -> Array:
    return np.frombuffer(_derive_key(private_key, b"sgbt secret pad"), "<i8")


def build_secret_shares(seed: bytes, private_key: bytes, public_keys: Sequence[bytes]) -> Array:
    """Return a site's contribution to a secret of all sites, shape (n_sites * SECRET_WORDS,).

    The secret is the sum of the hashes of all sites' ``seed``. Each site must apply `mask_vector`
    to the result. The aggregate then holds one copy of the secret for each site, under a one-time
    pad that only that site can derive.
    """
    share = np.frombuffer(_derive_key(seed, b"sgbt secret share"), "<i8")
    shares = np.tile(share, (len(public_keys), 1))
    shares[public_keys.index(derive_public_key(private_key))] += _derive_pad(private_key)
    return shares.ravel()


def recover_secret(total: bytes, private_key: bytes, public_keys: Sequence[bytes]) -> bytes:
    """Return the secret in the ``total`` of all sites' `build_secret_shares`."""
    padded_secrets = np.frombuffer(total, "<i8").reshape(len(public_keys), SECRET_WORDS)
    padded_secret = padded_secrets[public_keys.index(derive_public_key(private_key))]
    return (padded_secret - _derive_pad(private_key)).astype("<i8").tobytes()


def mask_vector(
    vector: Array, private_key: bytes, public_keys: Sequence[bytes], label: bytes
) -> Array:
    """Return ``vector``, of shape (n_entries,), plus this site's pairwise masks, as int64.

    ``public_keys`` holds the keys of all sites, including this one. ``label`` must be unique to the
    round, as reusing it reuses the masks.
    """
    x25519, ciphers = import_primitive("asymmetric.x25519"), import_primitive("ciphers")
    local_key = x25519.X25519PrivateKey.from_private_bytes(private_key)
    local_public_key = derive_public_key(private_key)
    masked_vector = vector.astype(np.int64)
    for peer_public_key in set(public_keys) - {local_public_key}:
        shared_secret = local_key.exchange(
            x25519.X25519PublicKey.from_public_bytes(peer_public_key)
        )
        key = _derive_key(shared_secret, b"sgbt mask " + label)
        # Each key generates one keystream, so its nonce can be constant.
        algorithm = import_primitive("ciphers.algorithms").ChaCha20(key, bytes(16))
        stream = ciphers.Cipher(algorithm, mode=None).encryptor()
        mask = np.frombuffer(stream.update(bytes(masked_vector.nbytes)), "<i8")
        masked_vector += mask if local_public_key < peer_public_key else -mask
    return masked_vector
