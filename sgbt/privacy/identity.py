"""Long-term Ed25519 keys, with which a site signs the key of each session."""

import os
from pathlib import Path

from sgbt._utils.imports import import_extra
from sgbt.privacy.masking import import_primitive


def _build_statement(site_name: str, session_key: bytes) -> bytes:
    return b"sgbt session key " + session_key.hex().encode() + b" of " + ascii(site_name).encode()


def create_identity_key(path: Path) -> str:
    """Create a private key at ``path`` unless one exists, and return its public key in hex."""
    key_type = import_primitive("asymmetric.ed25519").Ed25519PrivateKey
    if not path.exists():
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key_type.generate().private_bytes_raw())
    return key_type.from_private_bytes(path.read_bytes()).public_key().public_bytes_raw().hex()


def sign_session_key(identity_key: bytes, site_name: str, session_key: bytes) -> bytes:
    key = import_primitive("asymmetric.ed25519").Ed25519PrivateKey.from_private_bytes(identity_key)
    return key.sign(_build_statement(site_name, session_key))


def is_valid_signature(
    public_key: bytes, signature: bytes, site_name: str, session_key: bytes
) -> bool:
    key = import_primitive("asymmetric.ed25519").Ed25519PublicKey.from_public_bytes(public_key)
    try:
        key.verify(signature, _build_statement(site_name, session_key))
    except import_extra("cryptography.exceptions", "flower").InvalidSignature:
        return False
    return True
