"""The first pass over the partitions: their sizes, column types, labels and groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.cluster.keys import compute_group_keys
from sgbt.cluster.partitions import Partition, read_weights
from sgbt.data.input_data import InputData
from sgbt.data.labels import MAX_CLASSES, find_classes, find_distinct_labels
from sgbt.data.raw_columns import RawColumn
from sgbt.data.scalars import is_missing
from sgbt.data.table import Column
from sgbt.data.type_inference import infer_column
from sgbt.data.validation import check_vector

# The lowest keys of this many groups show how many groups there are, to about 2%.
N_SKETCHED_GROUPS = 4096


def _reduce_column(raw: RawColumn, is_categorical: bool) -> RawColumn:
    """Return the distinct values with their counts or, of numbers, the extremes and any NaN."""
    if raw.is_numeric and not is_categorical:
        values = raw.values
        extremes = [np.fmin.reduce(values), np.fmax.reduce(values), values.max()]
        return replace(raw, values=np.array(extremes, dtype=float), counts=np.ones(3))
    distinct, inverse = raw.find_distinct_values()
    dtype = raw.values.dtype
    values = np.fromiter(distinct, dtype, len(distinct))
    return replace(raw, values=values, counts=np.bincount(inverse, raw.counts).astype(float))


def _merge_columns(parts: Sequence[RawColumn], is_categorical: bool) -> RawColumn:
    # A partition of only missing values can have any dtype.
    typed = [part for part in parts if not all(map(is_missing, part.values))] or parts
    has_one_kind = len({part.kind for part in typed}) == 1
    arrays = [part.values for part in typed] + [np.full(1, np.nan)] * (len(typed) < len(parts))
    counts: list[Any] = [part.counts for part in typed] + [np.ones(1)] * (len(typed) < len(parts))
    has_one_dtype = len({array.dtype for array in arrays}) == 1
    merged = replace(
        typed[0],
        values=np.concatenate(arrays, dtype=None if has_one_dtype else object),
        kind=typed[0].kind if has_one_kind else None,
        counts=np.concatenate(counts),
    )
    if merged.is_numeric and not has_one_dtype:
        merged = replace(merged, values=merged.values.astype(float))
    return _reduce_column(merged, is_categorical)


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """Of some partitions. Only ``n_input_rows`` and ``columns`` include rows of weight 0."""

    n_input_rows: int = 0
    n_rows: int = 0
    total_weight: float = 0.0
    names: Sequence[Any] = ()
    columns: Sequence[RawColumn] = ()  # As from `_reduce_column`.
    categorical: frozenset[int] = frozenset()
    labels: Array | None = None  # Of a classifier, with the weight of each.
    label_weights: Array | None = None
    group_keys: Array | None = None  # The lowest `N_SKETCHED_GROUPS`.


def _sum_by_label(labels: Array, weight: Array | None) -> dict[str, Array]:
    distinct, inverse = find_distinct_labels(labels, "y")
    if len(distinct) > MAX_CLASSES:
        find_classes(distinct)
    return {"labels": distinct, "label_weights": np.bincount(inverse, weight).astype(float)}


def summarize_partition(
    categorical_features: Any, is_classifier: bool, seed: int, index: int, partition: Partition
) -> DatasetSummary:
    if not (n_rows := len(partition.X)):
        return DatasetSummary()
    inputs, weight = InputData(partition.X), read_weights(partition)
    rows = slice(None) if weight is None else np.flatnonzero(weight)
    categorical = frozenset(inputs.get_indices(categorical_features, "categorical_features"))
    fields: dict[str, Any] = {}
    if is_classifier:
        labels = check_vector(partition.y, n_rows, "y")[rows]
        fields |= _sum_by_label(labels, None if weight is None else weight[rows])
    if partition.groups is not None:
        keys = compute_group_keys(partition.groups, n_rows, seed)[rows]
        fields["group_keys"] = np.unique(keys)[:N_SKETCHED_GROUPS]
    return DatasetSummary(
        n_input_rows=n_rows,
        n_rows=n_rows if weight is None else int(np.count_nonzero(weight)),
        total_weight=float(n_rows if weight is None else weight.sum()),
        names=inputs.names,
        columns=[
            _reduce_column(inputs.get_raw_column(column), column in categorical)
            for column in range(inputs.shape[1])
        ],
        categorical=categorical,
        **fields,
    )


def merge_summaries(summaries: Sequence[DatasetSummary]) -> DatasetSummary:
    if not (summaries := [summary for summary in summaries if summary.n_input_rows]):
        return DatasetSummary()
    first, fields = summaries[0], dict[str, Any]()
    for summary in summaries:
        if (summary.names, len(summary.columns)) != (first.names, len(first.columns)):
            raise ValueError(
                f"The partitions of X must have the same columns, got {first.names} and "
                f"{summary.names}."
            )
    for name in ("labels", "label_weights", "group_keys"):
        if getattr(first, name) is not None:
            fields[name] = np.concatenate([getattr(summary, name) for summary in summaries])
    if "labels" in fields:
        fields |= _sum_by_label(fields["labels"], fields["label_weights"])
    if "group_keys" in fields:
        fields["group_keys"] = np.unique(fields["group_keys"])[:N_SKETCHED_GROUPS]
    by_column = zip(*(summary.columns for summary in summaries), strict=True)
    return replace(
        first,
        n_input_rows=sum(summary.n_input_rows for summary in summaries),
        n_rows=sum(summary.n_rows for summary in summaries),
        total_weight=sum(summary.total_weight for summary in summaries),
        columns=[
            _merge_columns(parts, i in first.categorical) for i, parts in enumerate(by_column)
        ],
        **fields,
    )


class SummarizedInput(InputData):
    """The columns of a `DatasetSummary`, which give the schema that the whole table would."""

    def __init__(self, summary: DatasetSummary) -> None:
        self._columns, self.names = summary.columns, list(summary.names)
        self.shape = summary.n_input_rows, len(summary.columns)

    def get_raw_column(self, index: int) -> RawColumn:
        return self._columns[index]

    def infer_column(self, index: int, is_categorical: bool) -> Column:
        return infer_column(self._columns[index], is_categorical)
