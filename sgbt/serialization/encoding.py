"""Convert structs that hold NumPy arrays to and from plain dicts and lists."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from sgbt._utils.arrays import Array
from sgbt.serialization.model_schema import EncodedArray

_STORAGE_DTYPES = {"float64": "<f8", "int64": "<i8", "bool": "u1"}


def check_condition(condition: Any, message: str) -> None:
    """Raise ``ValueError(message)`` if ``condition`` is false."""
    if not condition:
        raise ValueError(message)


def check_values(values: Any, is_valid: Any, field: str, expected: str | int) -> None:
    """Raise a ValueError that names ``field`` and the first invalid index and value in it.

    ``values`` is a scalar or an array, and ``is_valid`` is a boolean mask of the same shape.
    """
    if not np.all(is_valid):
        index = np.argwhere(np.logical_not(is_valid))[0].tolist()
        value = np.asarray(values)[*index]
        raise ValueError(f"{field}{index or ''} must be {expected}, got {value}")


@contextmanager
def prefix_field_errors(parent_field: str) -> Iterator[None]:
    """Prepend ``parent_field`` to the field name that a ValueError's message starts with."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{parent_field}.{error}") from None


def encode_array(array: Array) -> dict[str, Any]:
    """Return ``array`` as an `EncodedArray` dict with little-endian, base64-encoded data."""
    name: Any = {"f": "float64", "b": "bool"}.get(array.dtype.kind, "int64")
    data = array.astype(_STORAGE_DTYPES[name], copy=False).tobytes()
    return msgspec.to_builtins(EncodedArray(name, list(array.shape), data))


def decode_array(document: Any) -> Array:
    """Return the array in an `EncodedArray` dict."""
    encoded = msgspec.convert(document, EncodedArray)
    values = np.frombuffer(encoded.data, _STORAGE_DTYPES[encoded.dtype])
    return values.astype(encoded.dtype).reshape(encoded.shape)


def _encode_numpy(value: Array | np.generic) -> Any:
    return encode_array(value) if isinstance(value, np.ndarray) else value.item()


def encode_struct(struct: Any) -> Any:
    """Return ``struct`` as dicts, lists and scalars that JSON can hold."""
    return msgspec.to_builtins(struct, enc_hook=_encode_numpy)


def decode_struct(document: Any, struct_type: Any) -> Any:
    """Validate ``document`` against ``struct_type``, and return the struct."""
    return msgspec.convert(document, struct_type, dec_hook=lambda _, item: decode_array(item))


@contextmanager
def translate_decoding_errors(source: str) -> Iterator[None]:
    """Convert the exceptions that a malformed document causes to a ValueError naming ``source``."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{source} is invalid: the key {error} is missing.") from None
    except (
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ValueError(f"{source} is invalid: {str(error).rstrip('.')}.") from None
