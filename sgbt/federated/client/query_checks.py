"""Check that a query bounds what it reveals: by its noise, or else by its minimum support.

No check reads the site's rows, so a rejection reveals nothing about them.
"""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.federated.client.admission import RejectionError, check_requirement
from sgbt.federated.evaluation import Evaluation
from sgbt.federated.fixed_point import FIXED_POINT_SCALE, MAX_SUM
from sgbt.federated.messages import (
    ClippedRequest,
    DataLoadingConfig,
    DatasetSchema,
    Query,
    RangeCountRequest,
    Request,
    RowStatisticRequest,
    TrainingConfig,
)
from sgbt.serialization.calibration_checks import check_calibration

# Fields of a clipped request that add entries to the response after clipping.
_UNCLIPPED_FIELDS = ("has_support", "n_count_bins", "n_excess_candidates")
# With a value outside (0, inf) in one of these, a row's value can overflow before it is clipped.
_POSITIVE_FIELDS = ("row_bound", "max_rows_per_unit")
# All other arrays are vectors. One more axis could broadcast along the rows, which would make a
# row's value, or an error, depend on the number of other rows.
_MATRIX_FIELDS = (
    "candidates",
    "thresholds",
    "splits.feature",
    "splits.threshold",
    "splits.missing_left",
)
# In integer steps. A sum of narrower rounded shares is not a rounded Gaussian.
_MIN_SHARE_STDDEV = 4.0


def _is_positive(value: float | None) -> bool:
    return value is not None and 0 < value < math.inf


def _is_sorted(edges: Array) -> bool:
    # Among unsorted edges, np.searchsorted's result for one row depends on the previous row.
    return not np.isnan(edges).any() and bool((edges[..., 1:] >= edges[..., :-1]).all())


def _iterate_fields(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and value of each field that is not None, in nested dataclasses too."""
    for field in fields(value) if is_dataclass(value) else ():
        if (item := getattr(value, field.name)) is not None:
            yield prefix + field.name, item
            for part in item if isinstance(item, tuple) else [item]:
                yield from _iterate_fields(part, f"{prefix}{field.name}.")


def _check_dimensions(value: Any) -> None:
    for path, item in _iterate_fields(value):
        if isinstance(item, np.ndarray):
            is_matrix = path.endswith(_MATRIX_FIELDS) and ".structure." not in f".{path}"
            check_requirement(
                item.ndim == 1 + is_matrix,
                f"{path} must have ndim={1 + is_matrix}, got {item.ndim}.",
            )


def check_private_loading(config: DataLoadingConfig) -> None:
    """Raise a RejectionError unless ``config`` reads each row independently of the others."""
    check_requirement(
        config.used_columns is not None and all(column for _, column in config.used_columns),
        "Under privacy, features must declare each column.",
    )
    check_requirement(
        config.is_classifier == bool(config.classes) == (config.classes is not None),
        "Under privacy, a classifier must declare its classes, and a regressor none.",
    )
    check_requirement(_is_positive(config.weight_bound), "weight_bound must be in (0, inf).")


def check_private_query(query: Query, local_schema: DatasetSchema) -> None:
    """Raise a RejectionError unless each request is public, or noisy and within its bound.

    ``local_schema`` follows from the declarations and the columns' names alone.
    """
    for request in query.requests:
        if not request.is_public:
            _check_private_request(request)
            check_requirement(query.config, f"A {type(request).__name__} needs a config.")
    if query.config is not None:
        _check_private_config(query.config, query.loading_config, local_schema)
        for request in query.requests:
            if isinstance(request, RowStatisticRequest) and request.evaluation is not None:
                _check_evaluation(request.evaluation, query.config, request.target)


def _check_evaluation(evaluation: Evaluation, config: TrainingConfig, target: int) -> None:
    try:
        if evaluation.model_calibration is not None:
            model = config.create_model()
            model = model.target_models[target] if config.loss.n_targets > 1 else model
            check_calibration(evaluation.model_calibration, model)
    except ValueError as error:
        raise RejectionError(f"An evaluation is invalid: {error}") from None


def _check_private_request(request: Request) -> None:
    name = type(request).__name__
    check_requirement(
        isinstance(request, ClippedRequest)
        and _is_positive(request.clipping_bound)
        and _is_positive(request.noise_stddev),
        f"A {name} has no noise. Under privacy it needs a clipping_bound and a noise_stddev in "
        "(0, inf).",
    )
    _check_dimensions(request)
    for path, value in _iterate_fields(request):
        field = path.rpartition(".")[2]
        if field in _UNCLIPPED_FIELDS:
            check_requirement(not value, f"A {name} with {field} exceeds its clipping_bound.")
        elif field in _POSITIVE_FIELDS:
            check_requirement(_is_positive(value), f"A {name}'s {field} must be in (0, inf).")
        elif field.endswith("edges") and isinstance(value, np.ndarray):
            check_requirement(_is_sorted(value), f"A {name}'s {field} must be sorted.")
        elif field == "nodes":
            # A repeated node would be released twice for the price of one.
            is_distinct = value.dtype.kind == "i" and len(np.unique(value)) == value.size
            check_requirement(
                is_distinct and (value >= 0).all(), f"A {name}'s nodes must be distinct paths."
            )


def _check_private_config(
    config: TrainingConfig, loading_config: DataLoadingConfig, local_schema: DatasetSchema
) -> None:
    # After a mismatch, whether a response fails would depend on the rows' values.
    classes, loss, columns = local_schema.classes, config.loss, config.schema.columns
    check_requirement(
        config.schema.classes == classes
        and loss.is_classification == bool(classes)
        and (not classes or max(2, loss.n_outputs) == len(classes)),
        "The config's classes and loss must match the declared classes.",
    )
    check_requirement(
        config.schema.n_targets == loss.n_targets == local_schema.n_targets
        and loss.is_censored == loading_config.is_censored,
        "The config's loss must match the shape of y.",
    )
    check_requirement(
        len(columns) == len(local_schema.columns)
        and all(
            local.kind in ("empty", column.kind) or column.kind == "empty"
            for local, column in zip(local_schema.columns, columns, strict=True)
        ),
        "The config's columns must have the declared types.",
    )
    scaling, n_targets = config.chain.scaling, loss.n_targets
    n_ranges = 0 if classes or loss.is_censored else n_targets
    check_requirement(
        len(config.target_ranges) in (0, n_ranges)
        and np.shape(scaling.center) == np.shape(scaling.spread) == (n_targets,) * (n_targets > 1),
        "The config's target_ranges and scaling must have one entry for each numeric target.",
    )
    check_requirement(
        all(
            0 <= index < len(columns)
            and columns[index].kind == local_schema.columns[index].kind == "number"
            for index in config.offset.columns
        ),
        "The exposure and the offset must be declared as columns of numbers.",
    )
    check_requirement(
        not (config.rows_are_units and loading_config.hides_row_count),
        "With hides_row_count a row's sample depends on its client, so clients must be clipped.",
    )
    check_requirement(
        len(set(config.features)) == len(config.features)
        and all(bins.edges.ndim == 1 and _is_sorted(bins.edges) for bins in config.bins),
        "The config's features must be distinct, and their edges sorted.",
    )
    check_requirement(
        not config.indexes_duplicates,
        "Under privacy, indexes_duplicates would make a row's sample depend on other rows.",
    )
    weights = config.class_weights
    check_requirement(
        weights is None or (weights.shape == (len(classes),) and (abs(weights - 0.5) <= 0.5).all()),
        "Under privacy, class_weights must have a value in [0, 1] for each class.",
    )
    max_value = max(config.max_row_value, 1) * (loading_config.weight_bound or 0)
    check_requirement(
        config.max_row_value > 0 and max_value * FIXED_POINT_SCALE <= MAX_SUM,
        "max_row_value must be positive, and too small for a weighted row to overflow.",
    )


def compute_query_cost(query: Query, honest_sites: int) -> float:
    """Return the sum of (clipping_bound / noise_stddev)² over a checked query's requests."""
    ratios = []
    for request in query.requests:
        if isinstance(request, ClippedRequest) and not request.is_public:
            bound, stddev = request.clipping_bound or math.inf, request.noise_stddev or 0.0
            check_requirement(
                stddev * FIXED_POINT_SCALE >= _MIN_SHARE_STDDEV * math.sqrt(honest_sites),
                f"noise_stddev={stddev:.3g} is too little noise for integer totals.",
            )
            ratios.append(bound / stddev)
    return sum(ratio * ratio for ratio in ratios)


def _is_whole_table_count(request: Request) -> bool:
    if not isinstance(request, RangeCountRequest) or request.prefix_ranges.size:
        return False
    is_unbounded = request.lower.tolist() == [-np.inf] and request.upper.tolist() == [np.inf]
    return request.column is None and is_unbounded


def check_cell_size(query: Query, min_cell_size: int) -> None:
    """Raise a RejectionError if a support rule of ``query`` is below ``min_cell_size``."""
    requests = [request for request in query.requests if not _is_whole_table_count(request)]
    rules = [vars(request).get("rule") for request in requests]
    # An evaluation describes no cell in a model.
    if query.config is not None and not all(getattr(item, "evaluation", None) for item in requests):
        rules.append(query.config.support_rule)
    for rule in filter(None, rules):
        check_requirement(
            rule.min_support >= min_cell_size,
            f"Its policy has min_cell_size={min_cell_size}, so min_samples_leaf must be at least "
            f"that, got {rule.min_support}.",
        )
