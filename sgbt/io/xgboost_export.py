"""Write a model in XGBoost's JSON format."""

import json
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.special import expit
from sklearn.utils.validation import validate_data

from sgbt._utils.arrays import Array
from sgbt._utils.imports import import_extra
from sgbt.data.table import Column
from sgbt.io import exporting
from sgbt.io.category_splits import CategorySplits, check_category_counts, get_split_key
from sgbt.io.exporting import FlatTree
from sgbt.io.xgboost_schema import INTEGER_TYPE_CODES, compute_base_margin
from sgbt.losses.multi_target import get_target_loss
from sgbt.model.ensemble import Model

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NO_PARENT = 2**31 - 1
# Writing and parsing the JSON takes about 100 bytes for each category of each split.
_MAX_LISTED_CATEGORIES = 20_000_000


@dataclass(frozen=True, slots=True)
class _Categories:
    """One column's categories in the order of XGBoost's codes, and sgbt's code for each."""

    values: Array  # Integers, or strings with dtype object.
    codes: Array


def _get_model_categories(column: Column) -> _Categories:
    """Return the levels of ``column``, with their integer dtype in training, by default int64."""
    values = np.array(column.spellings or column.levels, dtype=object)
    integer_dtype = column.integer_dtype or "int64"
    if column.levels and not column.spellings and column.fits_dtype(integer_dtype):
        values = np.array(list(map(int, column.levels)), dtype=integer_dtype)
    return _Categories(values, np.arange(1, len(values) + 1))


def _read_frame_categories(X: Any, estimator: Any) -> list[_Categories]:
    """Return the categories of each column of the data frame ``X``, with their dtype."""
    if not nw.dependencies.is_into_dataframe(X):
        raise TypeError(f"X must be a data frame, got {type(X).__name__}.")
    validate_data(estimator, X, reset=False, skip_check_array=True)
    categories = []
    frame = nw.from_native(X, eager_only=True)
    for series, column in zip(frame.iter_columns(), estimator.model_.columns, strict=True):
        is_categorical = series.dtype in (nw.Categorical, nw.Enum)
        if column.kind != "empty" and is_categorical != (column.kind == "category"):
            raise ValueError(
                f"Column {series.name!r} of X has dtype {series.dtype}, but XGBoost requires a "
                f"{'numeric' if is_categorical else 'categorical'} dtype for it."
            )
        values = series.cat.get_categories().to_numpy() if is_categorical else np.empty(0, object)
        if values.dtype.kind not in "iu":
            values = values.astype(object)
            if not all(isinstance(value, str) for value in values):
                raise ValueError(
                    f"XGBoost requires integer or string categories, but column {series.name!r} "
                    f"of X has {values[:3].tolist()}."
                )
        codes = exporting.encode_categories(values.tolist(), column)
        categories.append(_Categories(values, codes))
    return categories


def _get_right_codes(flat_tree: FlatTree, index: int, category_splits: CategorySplits) -> list[int]:
    """Return XGBoost's codes of the categories that the categorical split ``index`` sends right."""
    is_right = category_splits.compute_right_mask(get_split_key(flat_tree, index))
    # XGBoost rejects an empty set, so that gets a code that no category has.
    return np.flatnonzero(is_right).tolist() or [len(is_right)]


def _check_size(estimator: Any, category_splits: CategorySplits, n_outputs: int) -> None:
    """Raise ValueError if the lists of categories would be too long. Each output has a copy."""
    counts = category_splits.count_listed_categories(is_right=True, counts_repeats=True)
    remedy = "Export to ONNX, which stores each category once, or group the rare categories."
    check_category_counts(estimator, n_outputs * counts, _MAX_LISTED_CATEGORIES, "XGBoost", remedy)


def _convert_thresholds(thresholds: Array) -> Array:
    """Return float32 ``c`` such that XGBoost's ``x < c`` matches ``x <= thresholds``."""
    thresholds = thresholds.clip(-_FLOAT32_MAX, _FLOAT32_MAX * (1 - 1e-6))
    nearest = thresholds.astype(np.float32)
    below = np.nextafter(nearest, np.float32(-_FLOAT32_MAX))
    # A threshold at the midpoint of two adjacent float32 values must still separate them.
    is_midpoint = thresholds <= np.nextafter((below.astype(float) + nearest) / 2, np.inf)
    return np.where(is_midpoint, nearest, np.nextafter(nearest, np.float32(np.inf))).astype(float)


def _build_tree_structure(flat_tree: FlatTree, category_splits: CategorySplits) -> dict[str, Any]:
    """Return the fields of an XGBoost tree that do not depend on the leaf values."""
    nodes, splits = flat_tree.nodes, flat_tree.nodes.conditions
    is_categorical = splits.feature >= flat_tree.chain.n_columns
    categorical_indices = np.flatnonzero(is_categorical).tolist()
    code_sets = [
        _get_right_codes(flat_tree, index, category_splits) for index in categorical_indices
    ]
    cover = np.ones(len(nodes.leaves)) if flat_tree.tree.cover is None else flat_tree.tree.cover
    split_fields = {
        "left_children": (nodes.left, -1),
        "right_children": (nodes.left + 1, -1),
        "split_indices": (flat_tree.chain.feature_columns[splits.feature], 0),
        "split_type": (is_categorical.astype(int), 0),
        "default_left": (splits.missing_left.astype(int), 0),
        "loss_changes": (flat_tree.compute_split_gains(), 0),
    }
    return {
        name: nodes.scatter_to_nodes(values, nodes.splits, leaf_default).tolist()
        for name, (values, leaf_default) in split_fields.items()
    } | {
        "parents": [_NO_PARENT, *nodes.splits.repeat(2).tolist()],
        "sum_hessian": nodes.compute_covers(cover).tolist(),
        "categories": [code for codes in code_sets for code in codes],
        "categories_nodes": nodes.splits[is_categorical].tolist(),
        "categories_segments": [0, *accumulate(map(len, code_sets))][:-1],
        "categories_sizes": list(map(len, code_sets)),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(flat_tree.chain.n_columns),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
    }


def _serialize_categories(categories: list[_Categories]) -> dict[str, Any]:
    """Return the ``cats`` field, which XGBoost uses to recode a data frame's categories."""
    encoded, sorted_indices = [], []
    for values in (column.values for column in categories):
        if values.dtype != object:
            type_code = INTEGER_TYPE_CODES[values.dtype.name]
            encoded.append({"type": type_code, "values": values.tolist()})
            sorted_indices += np.argsort(values).tolist()
            continue
        names = [value.encode() for value in values]
        offsets = [0, *accumulate(map(len, names))] if names else []
        encoded.append({"offsets": offsets, "utf8_bytes": list(b"".join(names))})
        sorted_indices += sorted(range(len(names)), key=names.__getitem__)
    if not sorted_indices:
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    segments = [0, *accumulate(len(column.values) for column in categories)]
    return {"enc": encoded, "feature_segments": segments, "sorted_idx": sorted_indices}


def _compute_aft_scale(model: Model) -> float:
    # The log scale is the same in all leaves of a tree.
    steps = [flat_tree.tree.values[0, 1] for flat_tree in exporting.iterate_flat_trees(model)]
    return float(np.exp(model.compute_intercept()[1] + sum(steps)))


def _build_objective(model: Model, intercept: Array) -> tuple[dict[str, Any], Array]:
    """Return the ``objective`` field, and the inverse link of ``intercept`` as the base score."""
    loss: Any = get_target_loss(model.loss)
    link = loss.get_link().name
    if loss.is_censored:
        parameters = {
            "aft_loss_distribution": "logistic",
            "aft_loss_distribution_scale": str(_compute_aft_scale(model)),
        }
        return {"name": "survival:aft", "aft_loss_param": parameters}, np.exp(intercept)
    if link == "softmax":
        parameters = {"num_class": str(len(intercept))}
        return {"name": "multi:softprob", "softmax_multiclass_param": parameters}, intercept
    if link == "log" and loss.power < 2:
        power = {"tweedie_variance_power": str(loss.power)}
        return {"name": "reg:tweedie", "tweedie_regression_param": power}, np.exp(intercept)
    name, inverse_link = {
        "log": ("reg:gamma", np.exp),
        "logistic": ("binary:logistic", expit),
        "identity": ("reg:squarederror", np.positive),
    }[link]
    return {"name": name, "reg_loss_param": {"scale_pos_weight": "1"}}, inverse_link(intercept)


def to_xgboost(estimator: Any, X: Any = None, *, drop_offset: bool = False) -> Any:
    """Export the predictions of a fitted estimator as an XGBoost model.

    Parameters
    ----------
    estimator : estimator
        A fitted sgbt estimator.
    X : data frame, default=None
        A frame with the categories and dtypes that the booster will receive; its rows are ignored.
        XGBoost accepts only the categories, and the one integer dtype, that a booster records. By
        default these are the estimator's levels, with the integer dtype of its training data.
    drop_offset : bool, default=False
        Whether to export a model with ``exposure_feature`` or ``offset_feature``, which a booster
        cannot store. Pass it ``log(exposure) + offset`` as ``base_margin``. Without that, it
        predicts for the exposure 1 and the offset 0.

    Returns
    -------
    xgboost.Booster
        It predicts the targets, or the probabilities of ``classes_`` in their order. Several chains
        become one list of trees.

    Raises
    ------
    ValueError
        If the splits would list more than 20 million categories in total, or the model has another
        part that XGBoost cannot store.
    """
    xgboost, model = import_extra("xgboost", "xgboost"), exporting.get_fitted_model(estimator)
    link, output_matrix = exporting.get_link_function(model, "XGBoost")
    exporting.check_no_derived_features(estimator, "XGBoost")
    exporting.check_supported_feature_types(estimator, "XGBoost", "instant", "duration")
    if (unit := model.loss.get_link().unit) != 1 or not drop_offset:
        remedy = "Pass drop_offset=True, and give the booster those values as base_margin."
        exporting.check_no_offset(estimator, "XGBoost", remedy if unit == 1 else "Use to_onnx.")
    remedy = "Subtract an offset from it before fitting."
    exporting.check_float32_thresholds(estimator, "XGBoost", remedy)
    names = list(getattr(estimator, "feature_names_in_", []))
    if set("".join(names)) & set("[]<"):
        # XGBoost rejects these characters in feature names, so columns are matched by index.
        names = []

    if X is None:
        categories = [_get_model_categories(column) for column in model.columns]
    else:
        categories = _read_frame_categories(X, estimator)
    n_outputs = output_matrix.shape[1]
    category_splits = CategorySplits(model, lambda index: categories[index].codes)
    _check_size(estimator, category_splits, n_outputs)
    intercept = exporting.compute_intercept(model) @ output_matrix
    # A base_margin replaces the base score, which must therefore hold none of the intercept.
    base_margin = np.zeros_like(intercept) if model.offset.terms else intercept
    objective, base_score = _build_objective(model, base_margin)
    # XGBoost clips and rounds the base score, so the remainder is added to the first trees.
    remainder = intercept - compute_base_margin(base_score, objective["name"])

    trees: list[dict[str, Any]] = []
    for flat_tree in exporting.iterate_flat_trees(model, output_matrix):
        fields, nodes = _build_tree_structure(flat_tree, category_splits), flat_tree.nodes
        thresholds = _convert_thresholds(nodes.conditions.threshold)
        conditions = nodes.scatter_to_nodes(thresholds, nodes.splits)
        leaf_values = flat_tree.tree.values + (0.0 if trees else remainder)
        for values in nodes.scatter_to_nodes(leaf_values, nodes.leaves).T:
            fields["base_weights"] = values.tolist()
            fields["split_conditions"] = (conditions + values).tolist()
            trees.append(fields | {"id": len(trees)})

    ensemble = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, n_outputs)),
        "tree_info": [tree_index % n_outputs for tree_index in range(len(trees))],
        "trees": trees,
        "cats": _serialize_categories(categories),
    }
    feature_types = ["c" if len(column.values) else "float" for column in categories]
    learner = {
        "attributes": {},
        "feature_names": names,
        "feature_types": feature_types if "c" in feature_types else [],
        "gradient_booster": {"name": "gbtree", "model": ensemble},
        "learner_model_param": {
            "base_score": json.dumps(base_score.tolist()),
            "boost_from_average": "0",
            "num_class": str(n_outputs if link == "softmax" else 0),
            "num_feature": str(len(model.columns)),
            "num_target": str(model.loss.n_targets),
        },
        "objective": objective,
    }
    document = json.dumps({"learner": learner, "version": [3, 5, 0]}, ensure_ascii=False)
    return xgboost.Booster(model_file=bytearray(document.encode()))
