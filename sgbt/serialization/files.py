"""Write files atomically, and read JSON documents that carry a checksum."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from sgbt.serialization.encoding import check_condition, translate_decoding_errors
from sgbt.serialization.migrations import check_format_version
from sgbt.serialization.model_schema import FORMAT_VERSION

# Bounds the memory that parsing a file can allocate.
MAX_FILE_BYTES = 2**31
# Upper bound on the format name, version and checksum that precede the content.
_MAX_HEADER_BYTES = 1000

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write ``content`` to ``path``. If the write fails, ``path`` is unchanged."""
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".sgbt-{secrets.token_hex(8)}.tmp")
    if not target_path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the directory {target_path.parent} does not exist."
        )
    try:
        with temporary_path.open("xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _encode_canonical_json(document: Any) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def write_document(path: PathLike, format_name: str, content: dict[str, Any]) -> None:
    """Write ``content`` as JSON with ``format_name``, the format version and a checksum."""
    body = _encode_canonical_json(content)
    header = {
        "format": format_name,
        "version": FORMAT_VERSION,
        "sha256": hashlib.sha256(body).hexdigest(),
    }
    if len(body) > MAX_FILE_BYTES - _MAX_HEADER_BYTES:
        raise ValueError(
            f"Cannot write {path}: it has {len(body):,} bytes, and the limit is {MAX_FILE_BYTES:,}."
        )
    write_atomically(path, json.dumps(header).encode()[:-1] + b', "content": ' + body + b"}\n")


def read_json(path: PathLike) -> Any:
    """Parse the JSON file at ``path``, which may have at most `MAX_FILE_BYTES` bytes."""
    size = Path(path).stat().st_size
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}.")
    with translate_decoding_errors(f"The JSON in {path}"):
        return json.loads(Path(path).read_bytes())


def read_document(path: PathLike, format_name: str) -> Any:
    """Return the content of a file that `write_document` wrote with ``format_name``."""
    return read_versioned_document(path, format_name)[0]


def read_versioned_document(path: PathLike, format_name: str) -> tuple[Any, int]:
    """Return the content of a file of the format ``format_name``, and its version."""
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != format_name:
        raise ValueError(
            f"{path} is not an {format_name} file. For other libraries' models, see sgbt.io."
        )
    check_format_version(document.get("version"), str(path))
    with translate_decoding_errors(str(path)):
        digest = hashlib.sha256(_encode_canonical_json(document["content"])).hexdigest()
        check_condition(
            digest == document["sha256"],
            f"sha256 must be the checksum of the content, {digest}, got {document['sha256']}",
        )
    return document["content"], document["version"]
