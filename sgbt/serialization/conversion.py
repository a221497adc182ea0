"""Convert runtime objects and fitted attributes to and from the structs of `model_schema`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict as get_struct_fields

from sgbt import losses
from sgbt._utils.arrays import Array
from sgbt.data.offsets import Offset, OffsetTerm
from sgbt.data.table import Column
from sgbt.losses.multi_target import MultiTargetLoss, get_target_loss, repeat_loss
from sgbt.losses.selection import resolve_classification_loss
from sgbt.model.ensemble import Chain, Model, StageCalibration
from sgbt.preprocessing.calendar_encoding import CalendarEncoding
from sgbt.preprocessing.categorical_encoding import CategoryEncoding
from sgbt.preprocessing.joint_encoding import PairEncoding, Projection
from sgbt.privacy.ledger import PrivacyReport, Release
from sgbt.serialization import model_schema as schema
from sgbt.serialization.calibration_checks import check_calibration
from sgbt.serialization.consistency import check_model
from sgbt.serialization.encoding import (
    check_condition,
    check_values,
    encode_struct,
    prefix_field_errors,
)
from sgbt.tree.grower import MAX_DEPTH
from sgbt.tree.packing import TREE_ARRAY_DTYPES, concatenate_trees, count_tree_entries, split_trees
from sgbt.tree.structure import MAX_STORED_DEPTH, Tree
from sgbt.uncertainty.calibration import Calibration
from sgbt.uncertainty.conformal import ConformalModel, DriftTracker
from sgbt.uncertainty.distance import DistanceModel
from sgbt.uncertainty.families import Family
from sgbt.uncertainty.novelty import FeatureRanges, NoveltyModel
from sgbt.uncertainty.quantiles import QuantileTable
from sgbt.uncertainty.regression import DistributionModel
from sgbt.uncertainty.residuals import ResidualModel, ScoreBin
from sgbt.uncertainty.shape import CosineLoss
from sgbt.uncertainty.shift import Shift
from sgbt.uncertainty.target_map import TargetMap

_LOSS_STRUCTS: dict[type, type] = {
    losses.SquaredError: schema.SquaredError,
    losses.Quantile: schema.Quantile,
    losses.Huber: schema.Huber,
    losses.Tweedie: schema.Tweedie,
    losses.Gaussian: schema.Gaussian,
    losses.AFT: schema.AFT,
    MultiTargetLoss: schema.MultiTargetLoss,
    losses.BinaryLogLoss: schema.BinaryLogLoss,
    losses.MultinomialLogLoss: schema.MultinomialLogLoss,
    losses.SmoothZeroOne: schema.SmoothZeroOne,
}
# A struct's fields are read from, and passed to, the same-named attributes of its runtime class.
_STRUCTS: dict[type, Any] = _LOSS_STRUCTS | {
    Calibration: schema.Calibration,
    Chain: schema.Chain,
    Column: schema.Column,
    ConformalModel: schema.ConformalModel,
    CosineLoss: schema.CosineLoss,
    DistanceModel: schema.DistanceModel,
    DistributionModel: schema.DistributionModel,
    DriftTracker: schema.DriftTracker,
    Family: schema.Family,
    Offset: schema.Offset,
    OffsetTerm: schema.OffsetTerm,
    FeatureRanges: schema.FeatureRanges,
    Model: schema.Model,
    NoveltyModel: schema.NoveltyModel,
    PrivacyReport: schema.PrivacyReport,
    QuantileTable: schema.QuantileTable,
    Release: schema.Release,
    ResidualModel: schema.ResidualModel,
    losses.Scaling: schema.Scaling,
    ScoreBin: schema.ScoreBin,
    Shift: schema.Shift,
    StageCalibration: schema.StageCalibration,
    TargetMap: schema.TargetMap,
}
_RUNTIME_CLASSES = {struct: cls for cls, struct in _STRUCTS.items()} | {schema.ShapeModel: Model}
_ENCODING_CLASSES = (CategoryEncoding, CalendarEncoding, Projection, PairEncoding)

# Sums and squares of leaf values below this bound cannot overflow float64.
_MAX_LEAF_VALUE = 1e100
FITTED_NAMES = frozenset(
    ["n_features_in_", *(f"{name}_" for name in schema.FittedState.__struct_fields__)]
)


def pack_record(value: Any) -> Any:
    """Return ``value`` with every runtime object in it replaced by its struct."""
    if isinstance(value, tuple):
        return tuple(map(pack_record, value))
    if isinstance(value, _ENCODING_CLASSES):
        return schema.Encoding(**asdict(value))
    if (struct_type := _STRUCTS.get(type(value))) is None:
        if isinstance(value, losses.Loss):
            raise ValueError(
                f"The custom loss {type(value).__name__} cannot be serialized to a model file or "
                "message. Use a built-in loss, or pickle the estimator."
            )
        return value
    return struct_type(
        **{
            name: (pack_trees if name == "trees" else pack_record)(getattr(value, name))
            for name in struct_type.__struct_fields__
        }
    )


def unpack_record(value: Any, field: str = "") -> Any:
    """Return the runtime objects for ``value``. ``field`` is its name in error messages."""
    if isinstance(value, list | tuple):
        return tuple(unpack_record(item, f"{field}[{index}]") for index, item in enumerate(value))
    if isinstance(value, schema.Trees):
        with prefix_field_errors(field.removesuffix(".trees")):
            return unpack_trees(value)
    if isinstance(value, schema.Encoding):
        return _unpack_encoding(value, field)
    if (runtime_class := _RUNTIME_CLASSES.get(type(value))) is None:
        return value
    fields = get_struct_fields(value).items()
    return runtime_class(
        **{name: unpack_record(item, f"{field}.{name}".lstrip(".")) for name, item in fields}
    )


def _unpack_encoding(struct: schema.Encoding, field: str) -> Any:
    values = {name: item for name, item in get_struct_fields(struct).items() if item is not None}
    if struct.part is None:
        del values["time_zone"]
    for encoding_class in _ENCODING_CLASSES:
        if encoding_class.__dataclass_fields__.keys() == values.keys():
            return encoding_class(**values)
    raise ValueError(f"{field} must have the fields of exactly one encoding, got {list(values)}")


def is_builtin_loss(loss: losses.Loss) -> bool:
    return type(get_target_loss(loss)) in _LOSS_STRUCTS


def pack_trees(trees: Sequence[Tree]) -> schema.Trees:
    return schema.Trees(**concatenate_trees(trees))


def check_positions(positions: Array, field: str = "positions") -> None:
    """Raise a ValueError that names ``field`` unless the heap indices ``positions`` form a tree.

    They do if they increase from the root, 1, and include the parent of every other node.
    """
    if len(positions):
        check_values(positions[:1], positions[:1] == 1, field, 1)
        is_increasing = np.append(True, positions[1:] > positions[:-1])
        check_values(positions, is_increasing, field, "greater than the previous entry")
        limit = 2**MAX_STORED_DEPTH
        check_values(positions, positions < limit, field, f"below 2**{MAX_STORED_DEPTH}")
        parents = np.maximum(positions >> 1, 1)
        has_parent = positions[positions.searchsorted(parents)] == parents
        check_values(positions, has_parent, field, "the child of another entry")


@prefix_field_errors("trees")
def unpack_trees(struct: schema.Trees) -> tuple[Tree, ...]:
    """Validate the concatenated arrays in ``struct``, and split them into trees."""
    arrays = get_struct_fields(struct)
    for name, dtype in TREE_ARRAY_DTYPES.items():
        array, ndim = arrays[name], 2 if name == "value" else 1
        check_condition(
            array.dtype == dtype and array.ndim == ndim,
            f"{name} must be {ndim}-dimensional {dtype}, got {array.dtype} of shape {array.shape}",
        )
    n_splits, is_symmetric = struct.n_splits, struct.is_symmetric
    for name in ("is_symmetric", "has_cover"):
        length = len(arrays[name])
        check_values(length, length == len(n_splits), name, f"of length {len(n_splits)}")
    max_splits = np.where(is_symmetric, MAX_DEPTH, len(struct.feature))
    for name, is_valid, expected in [
        ("n_splits", n_splits >= 0, "non-negative"),
        ("n_splits", n_splits <= max_splits, f"at most len(feature), or {MAX_DEPTH} if symmetric"),
        ("threshold", ~np.isnan(struct.threshold), "a number"),
        ("value", np.abs(struct.value) < _MAX_LEAF_VALUE, f"below {_MAX_LEAF_VALUE} in magnitude"),
        ("gain", np.isfinite(struct.gain), "finite"),
        ("cover", np.isfinite(struct.cover) & (struct.cover >= 0), "in [0, inf)"),
    ]:
        check_values(arrays[name], is_valid, name, expected)

    for name, counts in count_tree_entries(arrays).items():
        length = len(arrays[name])
        check_values(length, length == counts.sum(), name, f"of length {counts.sum()}")
    trees = split_trees(arrays)
    for index, tree in enumerate(trees):
        if tree.structure.positions is not None:
            check_positions(tree.structure.positions, f"position (tree {index})")
    return trees


def encode_state(attributes: dict[str, Any], omit_loss: bool = False) -> dict[str, Any]:
    """Return the fitted ``attributes`` as a `FittedState` of plain dicts and lists.

    ``omit_loss`` stores a placeholder, for a pickle that holds a custom loss beside the state.
    """
    model = attributes["model_"]
    placeholder = repeat_loss(losses.SquaredError(), model.loss.n_targets)
    state = schema.FittedState(
        model=pack_record(replace(model, loss=placeholder) if omit_loss else model),
        history=attributes.get("history_", []),
        n_rounds=attributes.get("n_rounds_", UNSET),
    )
    if "calibration_" in attributes:
        state.calibration = pack_record(attributes["calibration_"])
    if "privacy_report_" in attributes:
        report = attributes["privacy_report_"]
        state.privacy_report = pack_record(report)
    if "feature_names_in_" in attributes:
        state.feature_names_in = list(map(str, attributes["feature_names_in_"]))
    document = encode_struct(state)
    if (classes := attributes.get("classes_")) is not None:
        # Added after encoding, which would turn labels such as dates into text.
        labels = [item.item() if isinstance(item, np.generic) else item for item in classes]
        dtype = "str" if classes.dtype.kind == "U" else classes.dtype.name
        document["classes"] = {"dtype": dtype, "labels": labels}
    return document


def _unpack_classes(classes: schema.Classes, n_classes: int) -> Array:
    labels, dtype = classes.labels, np.dtype(classes.dtype)
    check_condition(
        len(set(labels)) == len(labels) == n_classes,
        f"classes must hold {n_classes} distinct labels, got {labels}",
    )
    check_condition(
        dtype.kind in "biufmMUO" and dtype.itemsize <= 16, f"classes has the dtype {dtype}"
    )
    return np.fromiter(labels, object) if dtype.kind == "O" else np.array(labels, dtype)


def unpack_state(
    state: schema.FittedState, is_classifier: bool, custom_loss: losses.Loss | None = None
) -> dict[str, Any]:
    """Return the fitted attributes in ``state``, after checking that they are consistent."""
    model = unpack_record(state.model)
    if custom_loss and is_classifier:
        custom_loss = resolve_classification_loss(custom_loss, max(2, custom_loss.n_outputs))
    if custom_loss:
        model = replace(model, loss=repeat_loss(custom_loss, model.loss.n_targets))
    check_model(model)
    check_condition(
        model.loss.is_classification == is_classifier,
        f"the loss {model.loss} does not match the estimator's task",
    )
    attributes = {"model_": model, "history_": state.history, "n_features_in_": len(model.columns)}
    if state.n_rounds is not UNSET:
        attributes["n_rounds_"] = state.n_rounds
    if state.calibration is not UNSET:
        calibration = attributes["calibration_"] = unpack_record(state.calibration, "calibration")
        check_calibration(calibration, model)
    else:
        attributes["calibration_"] = Calibration()
    if (report := state.privacy_report) is not UNSET:
        attributes["privacy_report_"] = unpack_record(report)
    if (names := state.feature_names_in) is not UNSET:
        check_condition(
            len(names) == len(model.columns),
            f"feature_names_in has {len(names)} names for {len(model.columns)} columns",
        )
        attributes["feature_names_in_"] = np.array(names, dtype=object)
    if is_classifier:
        if state.classes is UNSET:
            raise ValueError("a classifier needs classes")
        attributes["classes_"] = _unpack_classes(state.classes, max(2, model.loss.n_outputs))
    return attributes
