"""Find the classes of a classification target, and encode labels as class indices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.raw_columns import convert_to_array
from sgbt.data.scalars import normalize_text

# Each class is an output of every tree, and a target with more is probably continuous.
MAX_CLASSES = 1000
_SCALAR_TYPES = int | float | bytes | np.generic


def find_distinct_labels(labels: Array, name: str) -> tuple[Array, Array]:
    """Return the sorted distinct ``labels`` and the inverse indices. ``name`` is for errors."""
    try:
        if labels.dtype != object:
            return np.unique(labels, return_inverse=True)
        # Sorting only the distinct objects is many times faster.
        values = labels.tolist()
        indices = {label: index for index, label in enumerate(sorted(set(values)))}
        return np.fromiter(indices, object), np.fromiter(map(indices.__getitem__, values), np.intp)
    except TypeError as error:
        raise ValueError(
            f"{name} mixes label types that cannot be sorted: {error}. Convert them to one type."
        ) from None


def _normalize_label(label: Any) -> Any:
    return normalize_text(label) if isinstance(label, str) else label


def _cast_text(texts: Array, dtype: np.dtype[Any]) -> Array:
    """Return ``texts`` as ``dtype``, widened if it would truncate them."""
    if dtype.kind == "U":
        dtype = np.promote_types(dtype, texts.astype(str).dtype)
    return texts.astype(dtype)


def _merge_text_variants(classes: Array) -> Array:
    """Replace labels that share a normal form by that form. Other labels are unchanged."""
    variants = defaultdict(list)
    for label in classes.tolist():
        variants[normalize_text(label)].append(label)
    labels_by_casefold: dict[str, str] = {}
    for label in variants:
        if (other := labels_by_casefold.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"The class labels {other!r} and {label!r} differ only by case. Use one spelling "
                "if they are one class, or rename one."
            )
    merged = sorted(label if len(texts) > 1 else texts[0] for label, texts in variants.items())
    return _cast_text(np.fromiter(merged, object), classes.dtype)


def find_classes(labels: Array) -> Array:
    """Return the sorted classes of ``labels``. Raise a ValueError if they are not valid classes."""
    classes = find_distinct_labels(labels, "y")[0]
    values = classes.tolist()
    if all(isinstance(label, str) for label in values):
        classes = _merge_text_variants(classes)
    elif classes.dtype == object and all(isinstance(label, _SCALAR_TYPES) for label in values):
        classes = np.array(values)
    is_discrete = classes.dtype.kind != "f" or (classes == classes.round()).all()
    if not is_discrete or classes.dtype.kind not in "biufUO":
        kind = classes.dtype if is_discrete else "continuous"
        raise ValueError(
            f"Unknown label type: {kind}. y must contain integers, strings or booleans, "
            f"with at most {MAX_CLASSES:,} classes. If y is continuous, use a regressor."
        )
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. If y is "
            "continuous, use a regressor."
        )
    return classes


def check_classes(classes: Array) -> Array:
    """Return `find_classes` of ``classes``. Raise a ValueError if there are fewer than two."""
    classes = find_classes(classes)
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes[0]}; a classifier needs at least two.")
    return classes


def convert_labels_to_scalars(classes: Array) -> tuple[Any, ...]:
    """Return ``classes`` as the JSON scalars that federated clients and the server exchange."""
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in classes)
    for label in labels:
        if not isinstance(label, str | int | float):
            raise ValueError(
                "Federated training needs class labels that are strings, integers or booleans, "
                f"got {label!r} of type {type(label).__name__}. Convert the labels to text."
            )
    return labels


def restore_label_dtype(y: Any, classes: Array) -> Array:
    """Return the deserialized ``classes`` in the dtype of ``y``."""
    dtype = convert_to_array(y).dtype
    if classes.dtype.kind == "U":
        return _cast_text(classes, dtype)
    return classes if dtype.kind == "O" else classes.astype(dtype)


def find_class_indices(labels: Iterable[Any], classes: Iterable[Any]) -> list[int]:
    """Return the index in ``classes`` of each of ``labels``, or -1 if it is not a class."""
    # An exact match has priority, because a stored model may have two variants as classes.
    exact_indices = {label: index for index, label in enumerate(classes)}
    normalized_indices = {_normalize_label(label): index for label, index in exact_indices.items()}
    return [
        exact_indices.get(label, normalized_indices.get(_normalize_label(label), -1))
        for label in labels
    ]


def encode_labels(labels: Array, classes: Array) -> Array:
    """Return the int16 index in ``classes`` of each of ``labels``, or -1 if it is not a class."""
    distinct_labels, inverse = find_distinct_labels(labels, "y")
    indices = find_class_indices(distinct_labels.tolist(), classes.tolist())
    return np.array(indices, np.int16)[inverse]
