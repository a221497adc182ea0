"""Determine the columns, classes and categories from aggregated sketches."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from sgbt.data.table import Column
from sgbt.federated import messages
from sgbt.federated.aggregator import Aggregator
from sgbt.federated.server.conflicts import (
    SiteConflictError,
    check_class_labels,
    check_column_kinds,
)
from sgbt.federated.server.session import SubProtocol
from sgbt.federated.sketches import N_HASHES
from sgbt.preprocessing.categorical_encoding import MAX_RANKED_CATEGORIES

# The limit on a string table's entries bounds the size of a message.
_MAX_TABLE_SIZE = 2**25
# A retry costs a round, so a table that is too small grows by these large factors.
_CAPACITY_GROWTH = 8
_STRING_BYTES_GROWTH = 4
# The first tables fit typical schemas and category names.
_INITIAL_SCHEMA_CAPACITY = 256
_INITIAL_SCHEMA_BYTES = 63
_INITIAL_NAME_BYTES = 33
# Enough for most columns, at about 130 kB for each.
_INITIAL_TAG_CAPACITY = 1024
# At most one bucket in this many reaches the required support, so few rare tags pass all hashes.
_BUCKETS_PER_COMMON_TAG = 4
# This limits a count-min sketch to 20 MB. Larger tables require more support of a category.
_MAX_BUCKETS = 2**19
# A category with less support than this, among few or many categories, has no usable mean target.
_MIN_SUPPORT_AMONG_FEW = 3
_MIN_SUPPORT_AMONG_MANY = 5


def _collect_strings(
    request: messages.SchemaRequest | messages.CategoryTagsRequest | messages.CategoryNamesRequest,
    description: str,
) -> SubProtocol[dict[bytes, int]]:
    """Return the count of each string, enlarging the table of ``request`` until it decodes."""
    while request.size <= _MAX_TABLE_SIZE:
        total = yield request
        string_counts = request.table.decode_strings(total)
        if string_counts is not None and not total[0]:
            return string_counts
        if string_counts is None:
            request = replace(request, capacity=request.capacity * _CAPACITY_GROWTH)
        if total[0]:
            request = replace(request, n_bytes=request.n_bytes * _STRING_BYTES_GROWTH)
    raise ValueError(
        f"The clients' {description} exceed the string table limit of {_MAX_TABLE_SIZE} entries. "
        "Declare the columns and categories in features."
    )


def learn_schema(
    aggregator: Aggregator, names_only: bool = False
) -> SubProtocol[messages.DatasetSchema]:
    """Return the clients' common schema: the columns, without categories, and the classes."""
    request = messages.SchemaRequest(
        capacity=_INITIAL_SCHEMA_CAPACITY, n_bytes=_INITIAL_SCHEMA_BYTES, names_only=names_only
    )
    schema_counts: dict[str, dict[int, dict[Any, int]]] = defaultdict(lambda: defaultdict(dict))
    for string, count in (yield from _collect_strings(request, "columns and classes")).items():
        field, index, value = json.loads(string)
        schema_counts[field][index][value] = count

    # The sites have arranged their columns alike.
    [(n_columns, n_clients)] = schema_counts["width"][0].items()
    names = tuple(name for _, [name] in sorted(schema_counts["name"].items()))
    columns = [Column("empty" if names_only else "number")] * n_columns
    for index, counts in schema_counts["kind"].items():
        counts["number"] = n_clients - sum(counts.values())
        kinds = sorted(kind for kind in counts if counts[kind] and kind != "empty") or ["empty"]
        check_column_kinds(aggregator, index, names[index] if names else None, kinds)
        columns[index] = Column(kinds[0])
    check_class_labels(aggregator, list(schema_counts["class"][0]))
    classes = tuple(sorted(schema_counts["class"][0]))
    n_targets, *others = sorted(schema_counts["targets"][0])
    if others:
        raise SiteConflictError(f"The sites' y have {[n_targets, *others]} columns. Use the same.")
    return messages.DatasetSchema(
        names=names, columns=tuple(columns), classes=classes, n_targets=n_targets
    )


def _learn_common_tags(column: int, rule: messages.SupportRule) -> SubProtocol[list[bytes]]:
    """Return the tags whose exact support reaches the minimum.

    No size or decision depends on hash collisions, and hence on the clients' key.
    """
    request = messages.CategoryTagsRequest(column=column, rule=rule, capacity=_INITIAL_TAG_CAPACITY)
    total = yield request
    supports = request.table.decode_strings(total)
    required_support = max(rule.min_support, _MIN_SUPPORT_AMONG_MANY)
    if supports is None or len(supports) > request.capacity:
        total_support = request.table.sum_counts(total)
        scaled_support = _BUCKETS_PER_COMMON_TAG * total_support
        required_support = max(required_support, math.ceil(scaled_support / _MAX_BUCKETS))
        n_buckets = math.ceil(scaled_support / required_support)
        sketch = yield messages.CategorySketchRequest(column=column, rule=rule, n_buckets=n_buckets)
        n_false_positives = total_support // _BUCKETS_PER_COMMON_TAG**N_HASHES
        capacity = max(request.capacity, total_support // required_support + n_false_positives)
        buckets = np.flatnonzero(sketch >= required_support)
        request = replace(request, capacity=capacity, n_buckets=n_buckets, buckets=buckets)
        supports = yield from _collect_strings(request, f"categories in column {column}")
    elif len(supports) <= MAX_RANKED_CATEGORIES:
        max_support = max(supports.values(), default=0)
        required_support = max(rule.min_support, min(_MIN_SUPPORT_AMONG_FEW, max_support))
    return [tag for tag, support in supports.items() if support >= required_support]


def learn_categories(column: int, rule: messages.SupportRule) -> SubProtocol[tuple[str, ...]]:
    """Return the categories that have enough support. No other name is sent."""
    tags = tuple(sorted(tag.hex() for tag in (yield from _learn_common_tags(column, rule))))
    if not tags:
        return ()
    request = messages.CategoryNamesRequest(
        column=column, rule=rule, tags=tags, capacity=len(tags), n_bytes=_INITIAL_NAME_BYTES
    )
    names = yield from _collect_strings(request, f"categories in column {column}")
    if len(names) != len(tags):
        raise ValueError(
            f"The clients named {len(names)} of the {len(tags)} common categories in column "
            f"{column}. A site's rows must not change during training."
        )
    return tuple(sorted(name.decode(errors="surrogatepass") for name in names))
