"""Read XGBoost's models and JSON dumps."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sgbt import losses
from sgbt._utils.arrays import Array
from sgbt._utils.constraints import NONE, make_integer_range
from sgbt._utils.imports import import_extra
from sgbt.data.input_data import get_column_index
from sgbt.data.scalars import normalize_category
from sgbt.data.table import Column
from sgbt.io import xgboost_schema as schema
from sgbt.io.importing import Leaf, ModelBuilder, Split, build_fitted_estimator, parse_features
from sgbt.io.xgboost_forest import compute_class_indices, infer_num_parallel_tree
from sgbt.losses.multi_target import repeat_loss
from sgbt.serialization.encoding import translate_decoding_errors
from sgbt.serialization.files import read_json

# A dump casts the thresholds of integer columns to int32. Overflow gives one of these values.
_INT32_LIMITS = (-(2**31), 2**31 - 1)
# Enough bytes to find the "[" that starts a dump after leading whitespace.
_HEADER_SIZE = 64
# The scale of the logistic distribution that has the variance of each of XGBoost's. "extreme" is
# absent because its prediction is not the median.
_LOGISTIC_SCALES = {"logistic": 1.0, "normal": math.sqrt(3) / math.pi}


def _convert_threshold(condition: float) -> float:
    """Return the largest float64 ``x`` for which ``float32(x) < float32(condition)``."""
    above = np.float32(condition)
    below = np.nextafter(above, np.float32(-np.inf))
    midpoint = (float(below) + float(above)) / 2
    return midpoint if np.float32(midpoint) < above else math.nextafter(midpoint, -math.inf)


def _convert_objective(objective: schema.Objective, n_classes: int) -> losses.Loss:
    name = objective.name
    if name in ("multi:softprob", "multi:softmax") and n_classes > 2:
        return losses.MultinomialLogLoss(n_classes)
    if name == "reg:tweedie":
        power = objective.tweedie_regression_param.get("tweedie_variance_power", "1.5")
        return losses.Tweedie(float(power))
    if name == "reg:quantileerror":
        quantile = objective.quantile_loss_param.get("quantile_alpha", "0.5")
        return losses.Quantile(float(quantile.strip("[]()")))
    losses_by_objective: dict[str, losses.Loss] = {
        "reg:squarederror": losses.SquaredError(),
        "reg:absoluteerror": losses.Quantile(0.5),
        "reg:pseudohubererror": losses.Huber(),
        "count:poisson": losses.Tweedie(1.0),
        "reg:gamma": losses.Tweedie(2.0),
        "survival:aft": losses.AFT(),
        "binary:logistic": losses.BinaryLogLoss(),
        "multi:softprob": losses.BinaryLogLoss(),
        "multi:softmax": losses.BinaryLogLoss(),
    }
    if name not in losses_by_objective:
        raise ValueError(f"sgbt has no loss for XGBoost's objective {name!r}.")
    return losses_by_objective[name]


def _convert_aft_scale(objective: schema.Objective) -> float:
    parameters = objective.aft_loss_param
    if (distribution := parameters["aft_loss_distribution"]) not in _LOGISTIC_SCALES:
        raise ValueError(
            f"aft_loss_distribution must be 'logistic' or 'normal', got {distribution!r}, with "
            "which XGBoost does not predict the median."
        )
    return float(parameters["aft_loss_distribution_scale"]) * _LOGISTIC_SCALES[distribution]


def _get_output_index_and_sign(class_index: int, n_classes: int) -> tuple[int, float]:
    """Return a tree's output index and sign. A two-class softmax becomes one log-odds output."""
    return (0, 2.0 * class_index - 1) if n_classes == 2 else (class_index, 1.0)


def _build_columns(
    n_columns: int,
    names: Sequence[str] | None,
    stored_levels: dict[int, list[Any]],
    builder: ModelBuilder,
    categories: Mapping[Any, Sequence[Any]],
) -> tuple[Column, ...]:
    columns = [Column()] * n_columns
    max_codes = builder.max_category_codes
    declared_levels = {
        get_column_index(key, names or (), n_columns, "categories"): list(levels)
        for key, levels in categories.items()
    }
    stored_levels = stored_levels | declared_levels
    for index in sorted(stored_levels.keys() | max_codes.keys()):
        levels: Sequence[Any] | None = stored_levels.get(index)
        label = repr(names[index] if names else index)
        if not levels and names:
            raise ValueError(
                f"The model records no levels, or non-ASCII levels, for the categorical column "
                f"{label}. Pass categories={{{label}: [...]}}, in code order."
            )
        levels = levels or range(max_codes.get(index, 0) + 1)
        if index in declared_levels and len(levels) <= max_codes.get(index, 0):
            raise ValueError(
                f"categories lists {len(levels)} levels for the column {label}, but the model uses "
                f"the code {max_codes[index]}."
            )
        normalized_levels = tuple(map(normalize_category, levels))
        spellings = tuple(level for level in levels if isinstance(level, str))
        integer_dtype = levels[0].dtype.name if isinstance(levels[0], np.integer) else None
        columns[index] = Column("category", normalized_levels, spellings, integer_dtype)
        if len(columns[index].codes.keys() - {""}) < len(levels):
            raise ValueError(
                f"The column {label} has an empty level, or levels that differ only in whitespace "
                "or Unicode form, which sgbt treats as equal."
            )
    return tuple(columns)


def _parse_model_node(tree: schema.Tree, code_sets: Mapping[int, Any], node: int) -> Leaf | Split:
    if tree.left_children[node] < 0:
        return Leaf(float(np.float32(tree.split_conditions[node])), tree.sum_hessian[node])
    is_categorical = tree.split_type[node] == 1
    return Split(
        column=tree.split_indices[node],
        left=tree.left_children[node],
        right=tree.right_children[node],
        missing_left=tree.default_left[node],
        gain=max(0.0, tree.loss_changes[node]),
        threshold=0.5 if is_categorical else _convert_threshold(tree.split_conditions[node]),
        right_codes=code_sets[node] if is_categorical else None,
    )


def _read_stored_levels(learner: schema.Learner) -> dict[int, list[Any]]:
    stored_levels: dict[int, list[Any]]
    stored_levels = {index: [] for index, kind in enumerate(learner.feature_types) if kind == "c"}
    dtypes = {code: dtype for dtype, code in schema.INTEGER_TYPE_CODES.items()}
    for index, encoded in enumerate(learner.gradient_booster.model.cats.enc):
        values: list[Any] = encoded.utf8_bytes or encoded.values
        if encoded.offsets is not None:
            text = np.array(values, dtype=np.int64).astype(np.uint8).tobytes()
            # Before `utf8_bytes`, some releases wrote character offsets instead of byte offsets.
            spans = pairwise(encoded.offsets) if encoded.utf8_bytes or text.isascii() else ()
            values = [text[start:end].decode() for start, end in spans]
        elif encoded.type in dtypes:
            values = list(np.array(values).astype(dtypes[encoded.type]))
        if values:
            stored_levels[index] = values
    return stored_levels


def _decode_booster(booster: Any) -> schema.Learner:
    # XGBoost writes NaN and Infinity, which msgspec's JSON parser rejects.
    document = json.loads(booster.save_raw("json"))
    try:
        return schema.convert_document(document, schema.Document, "The XGBoost model").learner
    except ValueError as error:
        # The schema reports the first mismatch, which need not be the option that caused it.
        parameters = json.loads(booster.save_config())["learner"]
        options = parameters["learner_train_param"]
        raise ValueError(
            f"{error}. sgbt imports trees without vector leaves (multi_strategy). "
            f"This model has booster={options['booster']!r}, objective={options['objective']!r} "
            f"and num_target={parameters['learner_model_param']['num_target']}."
        ) from None


def _import_booster(booster: Any, classes: Any, categories: Mapping[Any, Sequence[Any]]) -> Any:
    learner = _decode_booster(booster)
    ensemble, parameters = learner.gradient_booster.model, learner.learner_model_param
    n_classes, objective = parameters.num_class, learner.objective.name
    if (n_targets := parameters.num_target) > 1 and (
        objective == "reg:quantileerror" or not objective.startswith(("reg:", "count:"))
    ):
        raise ValueError(
            f"sgbt imports several regression targets, but not several labels or quantiles. This "
            f"model has objective={objective!r} and num_target={n_targets}."
        )
    loss = repeat_loss(_convert_objective(learner.objective, n_classes), n_targets)
    if n_classes > 1 and not objective.startswith("multi:"):
        raise ValueError(f"num_class={n_classes} requires a multi: objective, got {objective!r}.")
    builder, trees = ModelBuilder(loss.n_outputs), ensemble.trees
    weights = ensemble.weight_drop or [1.0] * len(trees)
    with translate_decoding_errors("The XGBoost model"):
        for tree, class_index, weight in zip(trees, ensemble.tree_info, weights, strict=True):
            parse_node = partial(_parse_model_node, tree, tree.get_code_sets())
            output, sign = _get_output_index_and_sign(class_index, n_classes)
            builder.add_tree(0, parse_node, output, sign * weight, len(tree.left_children))
    names, stored_levels = learner.feature_names, _read_stored_levels(learner)
    columns = _build_columns(parameters.num_feature, names, stored_levels, builder, categories)
    base_score = json.loads(parameters.base_score)
    base_margin = _convert_base_score(base_score, objective, n_classes, n_targets)
    if loss.is_censored:
        base_margin = np.append(base_margin, math.log(_convert_aft_scale(learner.objective)))
    return build_fitted_estimator(builder.build_model(columns, loss, base_margin), names, classes)


def _convert_base_score(
    base_score: Any, objective: str, n_classes: int, n_targets: int = 1
) -> Array:
    margin, n_scores = schema.compute_base_margin(base_score, objective), max(n_classes, n_targets)
    if margin.shape not in ((1,), (n_scores,)) or not np.isfinite(margin).all():
        raise ValueError(
            f"base_score must be one finite number, or one per class of a multiclass objective, "
            f"got {base_score!r}. Multiple targets are not supported in a dump."
        )
    margin = np.resize(margin, n_scores)
    return np.diff(margin) if n_classes == 2 else margin


def _iterate_splits(roots: Sequence[schema.DumpNode]) -> Iterator[schema.DumpNode]:
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.children:
            yield node
            pending += node.children


def _resolve_columns(splits: list[schema.DumpNode], names: list[str] | None) -> dict[str, int]:
    """Map each split's feature name to a column index: all by name, or all by position."""
    split_names = {str(node.split) for node in splits}
    unknown_names = sorted(split_names - set(names or ()))
    if not unknown_names:
        return {name: index for index, name in enumerate(names or ())}
    if all(re.fullmatch(r"f?[0-9]+", name) for name in split_names):
        return {name: int(name.removeprefix("f")) for name in split_names}
    raise ValueError(
        f"The dump uses the columns {unknown_names}. Pass features, the list of all column names "
        "in order."
    )


def _check_dump_thresholds(splits: Sequence[schema.DumpNode]) -> None:
    """Raise ValueError if the dump shows that a split's threshold cannot be recovered."""
    default_directions: dict[str | int | None, bool] = {}
    for node in splits:
        if node.split_condition is None and node.children:
            # False versus True, and present versus missing, are dumped identically. Only a column
            # with missing values is split twice on a path, or has both default directions.
            is_left = node.no == node.children[0].nodeid
            if default_directions.setdefault(node.split, is_left) != is_left or any(
                descendant.split == node.split for descendant in _iterate_splits(node.children)
            ):
                raise ValueError(
                    f"The bool column {node.split!r} had missing values in training, and the dump "
                    "omits its thresholds. Import the file that save_model writes."
                )
        if isinstance(node.split_condition, int) and node.split_condition in _INT32_LIMITS:
            raise ValueError(
                f"A threshold of the integer column {node.split!r} overflowed int32 in the dump. "
                "Import the file that save_model writes."
            )


def _parse_dump_node(column_indices: Mapping[str, int], node: schema.DumpNode) -> Leaf | Split:
    if node.children is None:
        return Leaf(float(np.float32(node.get_leaf_value())), node.cover)
    yes_child, no_child = node.get_yes_no_children()
    if node.split_condition is not None and node.missing not in (node.yes, node.no):
        raise ValueError(f"missing of node {node.nodeid} must be the id of one of its children")
    threshold, right_codes, missing_id = 0.5, None, node.missing
    match node.split_condition:
        case None:
            # For a bool column, "no" is the child for missing values. False goes to the first.
            (left, right), missing_id = node.children, node.no
        case list(codes):
            left, right, right_codes = no_child, yes_child, tuple(codes)
        case condition:
            left, right, threshold = yes_child, no_child, _convert_threshold(condition)
    return Split(
        column=column_indices[str(node.split)],
        left=left,
        right=right,
        missing_left=missing_id == left.nodeid,
        gain=max(0.0, node.gain),
        threshold=threshold,
        right_codes=right_codes,
    )


def _check_dump_parameters(path: Any, objective: str | None, base_score: Any, classes: Any) -> int:
    """Return XGBoost's ``num_class``. Raise a ValueError if a parameter for a dump is missing."""
    if objective == "survival:aft":
        raise ValueError(
            f"{path} is a dump, which does not record the distribution of 'survival:aft'. Import "
            "the file that save_model writes."
        )
    # Nothing in a dump reveals these values, so any default could be silently wrong.
    required = {"objective": objective, "base_score": base_score}
    if is_multiclass := str(objective).startswith("multi:"):
        required["classes"] = classes
    if missing_names := [name for name, value in required.items() if value is None]:
        raise ValueError(
            f"{path} is a dump, which does not record {', '.join(missing_names)}. Pass "
            "objective='binary:logistic', base_score=0.5 or the model's own values, and classes "
            "for a multiclass objective."
        )
    if is_multiclass and len(classes) < 2:
        raise ValueError(f"classes must list at least 2 labels, got {classes!r}.")
    return len(classes) if is_multiclass else 0


def _read_dump_trees(
    path: Any, names: list[str] | None, n_classes: int, weight_drop: Any, forest_size: int | None
) -> ModelBuilder:
    """Return a builder with the trees of a dump. ``forest_size`` is ``num_parallel_tree``."""
    description = f"The dump {path}"
    roots = schema.convert_document(read_json(path), list[schema.DumpNode], description)
    if len(roots) % (trees_per_iteration := max(n_classes, 1) * (forest_size or 1)):
        raise ValueError(
            f"The dump has {len(roots)} trees, but classes and num_parallel_tree imply a multiple "
            f"of {trees_per_iteration}."
        )
    weights = np.asarray(weight_drop, dtype=float)
    if weights.shape not in ((), (len(roots),)):
        raise ValueError(
            f"weight_drop must be a number or have shape ({len(roots)},), one weight per tree, got "
            f"shape {weights.shape}."
        )
    splits = list(_iterate_splits(roots))
    _check_dump_thresholds(splits)
    parse_node = partial(_parse_dump_node, _resolve_columns(splits, names))
    if n_classes and forest_size is None:
        with translate_decoding_errors(description):
            forest_size = infer_num_parallel_tree(roots, parse_node, n_classes)
        if forest_size is None:
            raise ValueError(
                f"{description} does not record num_parallel_tree, and its trees do not "
                "determine it. Pass the model's num_parallel_tree (1 by default in XGBoost)."
            )
    builder = ModelBuilder(n_classes if n_classes > 2 else 1)
    weights = np.broadcast_to(weights, len(roots))
    classes = compute_class_indices(np.arange(len(roots)), max(n_classes, 1), forest_size or 1)
    with translate_decoding_errors(description):
        for root, class_index, weight in zip(roots, classes, weights, strict=True):
            output, sign = _get_output_index_and_sign(class_index, n_classes)
            builder.add_tree(root, parse_node, output, sign * weight)
    return builder


def _load_booster(source: Any) -> Any:
    """Return the Booster of a model or a model file, or None if ``source`` is a dump's path."""
    if hasattr(source, "get_booster"):
        if source.missing is not None and not np.isnan(source.missing):
            raise ValueError(f"missing must be NaN, got a model with missing={source.missing}.")
        # XGBModel.predict uses the trees up to best_iteration after early stopping.
        model = source.get_booster()
        return model[: source.best_iteration + 1] if hasattr(source, "best_iteration") else model
    if hasattr(source, "save_raw"):
        return source
    with Path(source).open("rb") as file:
        if not (header := file.read(_HEADER_SIZE)):
            raise ValueError(f"{source} is empty.")
        if header.removeprefix(BOM_UTF8).lstrip().startswith(b"["):
            return None
        content = bytearray(header + file.read())
    return import_extra("xgboost", "xgboost").Booster(model_file=content)


def from_xgboost(
    path_or_booster: Any,
    *,
    classes: Any = None,
    categories: Mapping[Any, Sequence[Any]] | None = None,
    objective: str | None = None,
    base_score: Any = None,
    features: int | Sequence[str] | None = None,
    weight_drop: float | Sequence[float] = 1,
    num_parallel_tree: int | None = None,
) -> Any:
    """Import an XGBoost model as a federated estimator, which supports ``warm_start=True``.

    Parameters
    ----------
    path_or_booster : path, Booster or XGBModel
        A model in any format that XGBoost reads, or the JSON of ``dump_model``.
    classes : list, default=None
        The labels of XGBoost's classes 0, 1, ...
    categories : dict, default=None
        For each categorical column whose levels the model does not record, the levels in the order
        of their codes.
    objective : str, default=None
        Required for a dump, which does not record it. A multiclass dump also requires ``classes``.
    base_score : float or list, default=None
        Required for a dump: XGBoost's ``base_score``, not transformed to a margin.
    features : int or list of str, default=None
        For a dump, the number or the names of all columns.
    weight_drop : float or list of float, default=1
        For the dump of a DART model, the weight of each tree.
    num_parallel_tree : int, default=None
        For a multiclass dump, the number of trees per class and iteration. By default it is
        inferred from the trees, and a ValueError is raised if they do not determine it.

    Returns
    -------
    FederatedGBDTRegressor or FederatedGBDTClassifier
        The fitted estimator.
    """
    source, categories = path_or_booster, categories or {}
    if (booster := _load_booster(source)) is not None:
        return _import_booster(booster, classes, categories)
    n_classes = _check_dump_parameters(source, objective, base_score, classes)
    (NONE | make_integer_range(1)).check_value("num_parallel_tree", num_parallel_tree)
    loss = _convert_objective(schema.Objective(str(objective)), n_classes)
    names = parse_features(features, 0)[1]
    builder = _read_dump_trees(source, names, n_classes, weight_drop, num_parallel_tree)
    n_columns = parse_features(features, builder.min_column_count)[0]
    columns = _build_columns(n_columns, names, {}, builder, categories)
    base_margin = _convert_base_score(base_score, str(objective), n_classes)
    return build_fitted_estimator(builder.build_model(columns, loss, base_margin), names, classes)
