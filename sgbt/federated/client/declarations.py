"""Compare a site's rows with the public declarations of a private run. The results stay local."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data import validation
from sgbt.data.conversion import convert_column_leniently
from sgbt.data.scalars import KIND_NAMES
from sgbt.data.table import Column
from sgbt.federated.client.dataset import convert_target_leniently
from sgbt.federated.client.table import SiteTable
from sgbt.federated.messages import DataLoadingConfig
from sgbt.federated.options import Feature, convert_features

type _Bounds = tuple[float, float] | None

# As a category column without levels, every present value has the code 0, and no value raises.
_ANY_CATEGORY = Column("category")


def _describe_rows(is_affected: Array, label: str, problem: str) -> Iterator[str]:
    if count := np.count_nonzero(is_affected):
        first = int(is_affected.argmax())
        yield f"{label}: {count} of {len(is_affected)} rows {problem}. The first is row {first}."


def _check_bounds(values: Array, bounds: _Bounds, label: str) -> Iterator[str]:
    if bounds is not None:
        is_outside = (values < bounds[0]) | (values > bounds[1])
        yield from _describe_rows(is_outside, label, "are outside the bounds, and are clipped")


def _check_columns(
    table: SiteTable,
    names: Sequence[str],
    config: DataLoadingConfig,
    bounds: Mapping[int | str, _Bounds],
) -> Iterator[str]:
    inputs = table.select_columns(names)
    for name, column in config.used_columns or ():
        assert column is not None
        index = inputs.get_index(name, "A Feature")
        raw = inputs.get_raw_column(index)
        label = f"Column {raw.label}"
        if names and names[index] not in table.names:
            yield f"{label} is absent, so all of its values count as missing."
        elif column.kind == "category":
            is_unknown = convert_column_leniently(raw, column) == 0
            yield from _describe_rows(is_unknown, label, "have a category that is not declared")
        elif column.kind != "empty":
            values = convert_column_leniently(raw, column)
            is_invalid = np.isnan(values)
            if is_invalid.any():
                is_invalid &= convert_column_leniently(raw, _ANY_CATEGORY) == 0
            problem = f"are not {KIND_NAMES[column.kind]}, and count as missing"
            yield from _describe_rows(is_invalid, label, problem)
            yield from _check_bounds(values, bounds.get(name), label)


def _check_target(table: SiteTable, config: DataLoadingConfig, bounds: _Bounds) -> Iterator[str]:
    if config.classes is not None:
        values = validation.encode_labels_leniently(
            table.arguments["y"], table.n_rows, config.classes
        )
        problem = f"have no label among {list(config.classes)}, and are left out"
        yield from _describe_rows(np.isnan(values), "y", problem)
    else:
        values = convert_target_leniently(table.arguments["y"], table.n_rows, config)
        values = values.reshape(table.n_rows, -1)
        problem = "have no valid bounds" if config.is_censored else "have no number"
        yield from _describe_rows(np.isnan(values).any(axis=1), "y", f"{problem}, and are left out")
        if bounds is not None and not config.is_censored:
            pairs = np.broadcast_to(np.reshape(bounds, (-1, 2)), (values.shape[1], 2))
            for index, (column, pair) in enumerate(zip(values.T, pairs, strict=True)):
                yield from _check_bounds(column, pair, "y" + f"[:, {index}]" * (len(pairs) > 1))


def find_unusable_values(
    table: SiteTable,
    names: Sequence[str],
    config: DataLoadingConfig,
    feature_bounds: Mapping[int | str, _Bounds] | None = None,
    target_bounds: _Bounds = None,
) -> list[str]:
    """Describe the values that ``config`` would drop, and those that the bounds would clip."""
    findings = list(_check_columns(table, names, config, feature_bounds or {}))
    return findings + list(_check_target(table, config, target_bounds))


def check_rows(
    X: Any,
    y: Any,
    *,
    features: Iterable[Feature | Mapping[str, Any]],
    classes: Sequence[Any] | None = None,
    target_bounds: Any = None,
    is_censored: bool = False,
) -> list[str]:
    """Compare a site's rows with the declarations of a private run. This sends nothing.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The site's rows.
    y : array-like
        Their target, as in ``fit``.
    features : list of Feature or dict
        As in the estimator. Each needs bounds or categories.
    classes : list, default=None
        A classifier's labels.
    target_bounds : (low, high) or list of them, default=None
        The range of a regressor's target, or of each of several.
    is_censored : bool, default=False
        Whether ``y`` holds the bounds of durations, as for ``loss="aft"``.

    Returns
    -------
    list of str
        A description of each mismatch. The list is empty if training would use every value as is.
    """
    if (classes is None) == (target_bounds is None):
        raise ValueError("Give either classes, for a classifier, or target_bounds.")
    declared = convert_features(features) or ()
    for feature in declared:
        if not feature.is_declared:
            raise ValueError(f"Feature {feature.column!r} needs bounds or categories.")
    config = DataLoadingConfig(
        is_classifier=classes is not None,
        is_censored=is_censored,
        used_columns=tuple((feature.column, feature.create_column()) for feature in declared),
        classes=None if classes is None else tuple(classes),
    )
    table = SiteTable((X, y))
    names = [feature.column for feature in declared if isinstance(feature.column, str)]
    names = list(dict.fromkeys([*table.names, *names])) if table.names else []
    bounds = {feature.column: feature.numeric_bounds for feature in declared}
    # The conversions warn of the same values, without their number.
    with warnings.catch_warnings(action="ignore"):
        return find_unusable_values(table, names, config, bounds, target_bounds)
