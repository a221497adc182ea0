"""Shared by the exporters: trees with explicit nodes, link functions and compatibility checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from sgbt._utils.arrays import Array
from sgbt.data.input_data import InputData
from sgbt.data.scalars import FLOAT32_LIMIT, KIND_NAMES
from sgbt.data.table import Column
from sgbt.estimators.base import BaseBoosting
from sgbt.losses.link import LinkName
from sgbt.model.ensemble import Chain, Model, add_offset
from sgbt.preprocessing.calendar_encoding import CalendarEncoding
from sgbt.preprocessing.joint_encoding import JointEncoding
from sgbt.serialization.conversion import is_builtin_loss
from sgbt.tree.structure import NodeTable, SplitConditions, Tree

TIME_KINDS = ("instant", "duration")
# A smaller fraction of the float32 spacing is float64 rounding error.
_ROUNDING_TOLERANCE = 1e-6
# With a spacing below this fraction of the thresholds' range, rounding affects few values.
_MAX_SPACING_FRACTION = 1e-3


@dataclass(frozen=True, slots=True)
class FlatTree:
    """A tree with its explicit nodes, and the chain that holds its encodings."""

    chain: Chain
    tree: Tree
    nodes: NodeTable

    def compute_split_gains(self) -> Array:
        """Return each split's gain. A symmetric tree divides a depth's gain among its nodes."""
        if self.tree.structure.positions is not None:
            return self.tree.gain
        nodes_per_depth = 2 ** np.arange(len(self.tree.gain))
        return (self.tree.gain / nodes_per_depth).repeat(nodes_per_depth)

    def get_column_index(self, split_index: int) -> int:
        return int(self.chain.feature_columns[self.nodes.conditions.feature[split_index]])

    def get_joint_encoding(self, split_index: int) -> JointEncoding | None:
        return self.chain.joint_encodings.get(self.nodes.conditions.feature[split_index])

    def get_calendar_part(self, split_index: int) -> str | None:
        index = self.nodes.conditions.feature[split_index] - self.chain.n_columns
        encoding = self.chain.encodings[index] if index >= 0 else None
        return encoding.part if isinstance(encoding, CalendarEncoding) else None


def get_fitted_model(estimator: Any) -> Model:
    if not isinstance(estimator, BaseBoosting):
        name = type(estimator).__name__
        raise TypeError(f"Expected an sgbt estimator, got a {name}. See sgbt.unwrap.")
    check_is_fitted(estimator)
    return estimator.model_


def get_column_names(estimator: Any) -> list[str]:
    default_names = (f"x{index}" for index in range(estimator.n_features_in_))
    return list(getattr(estimator, "feature_names_in_", default_names))


def encode_categories(values: Sequence[Any], column: Column) -> Array:
    """Return the code that ``predict`` gives each value: 0 if unseen, and NaN if missing."""
    if not values:
        return np.empty(0)
    matrix = np.array(values, dtype=object)[:, None]
    return InputData(matrix).read_table([column]).get_column(0, slice(None))


def iterate_flat_trees(model: Model, output_matrix: Array | None = None) -> Iterator[FlatTree]:
    """Yield the trees whose sum is the raw prediction minus the intercept.

    Leaf values are multiplied by ``output_matrix``, of shape (n_outputs, k), unless it is None.
    """
    for chain in model.chains:
        for tree in model.iterate_scaled_trees(chain):
            values = tree.values if output_matrix is None else tree.values @ output_matrix
            yield FlatTree(chain, replace(tree, values=values), NodeTable(tree.structure))


def check_builtin_loss(model: Model, format_name: str) -> None:
    if not is_builtin_loss(loss := model.loss):
        raise ValueError(f"{format_name} does not support the custom loss {type(loss).__name__}.")


def get_link_function(model: Model, format_name: str) -> tuple[LinkName, Array]:
    """Return the link function, and the matrix (n_outputs, k) from raw outputs to margins."""
    check_builtin_loss(model, format_name)
    loss = model.loss
    link, output_matrix = loss.get_link(), np.eye(loss.n_outputs)
    n_margins = loss.n_outputs if link.name == "softmax" else loss.n_targets
    return link.name, output_matrix[:, :n_margins] / link.unit


def compute_intercept(model: Model) -> Array:
    """Return the raw prediction minus the trees and the offset's terms, shape (n_outputs,)."""
    center = np.array([model.offset.center])
    return add_offset(model.compute_intercept()[:, None], -center, model.loss)[:, 0]


def format_offset(estimator: Any) -> str:
    """Return the sum of the offset's terms as a formula, which is empty without terms."""
    names = get_column_names(estimator)
    return " + ".join(
        f"log({names[term.column]!r})" if term.is_exposure else repr(names[term.column])
        for term in estimator.model_.offset.terms
    )


def check_no_offset(estimator: Any, format_name: str, remedy: str) -> None:
    if terms := estimator.model_.offset.terms:
        raise ValueError(
            f"{format_name} cannot store {' and '.join(term.parameter for term in terms)}: the "
            f"model adds {format_offset(estimator)} to its trees. {remedy}"
        )


def check_no_derived_features(estimator: Any, format_name: str) -> None:
    for chain in estimator.model_.chains:
        if chain.joint_encodings.keys() & set(chain.forest.used_features.tolist()):
            raise ValueError(
                f"{format_name} cannot store the projections and category pairs of "
                "derived_features=True. Export to ONNX, or fit with derived_features=False."
            )


def check_supported_feature_types(estimator: Any, format_name: str, *kinds: str) -> None:
    """Raise ValueError if a tree splits on a column whose kind is in ``kinds``."""
    model = estimator.model_
    for index in np.unique(np.concatenate([chain.used_columns for chain in model.chains])):
        kind = model.columns[index].kind
        if kind in kinds:
            parts = ", such as its month and day of the week," * (kind == "instant")
            remedy = f"Convert it to numbers{parts} before fitting."
            raise ValueError(
                f"{format_name} does not support {KIND_NAMES[kind]}, found in column "
                f"{get_column_names(estimator)[index]!r}. {remedy}"
            )


def _has_float32_resolution(thresholds: Array) -> bool:
    """Return whether float32 rounding moves a negligible fraction of values across thresholds."""
    spacing = np.spacing(np.abs(thresholds).astype(np.float32)).astype(float)
    # A threshold equal to a float32, or to the midpoint of two adjacent ones, is exact.
    half_spacings = 2 * thresholds / spacing
    is_rounded = np.abs(half_spacings - half_spacings.round()) > _ROUNDING_TOLERANCE
    if not is_rounded.any():
        return True
    max_spacing, threshold_range = spacing[is_rounded].max(), np.ptp(thresholds)
    if threshold_range <= _ROUNDING_TOLERANCE * max_spacing:
        return bool(max_spacing < 1)
    return bool(max_spacing < _MAX_SPACING_FRACTION * threshold_range)


def check_float32_thresholds(
    estimator: Any, format_name: str, remedy: str, auxiliary_models: Sequence[Model] = ()
) -> None:
    """Raise ValueError if a numeric column's thresholds need more precision than float32 has."""
    columns = estimator.model_.columns
    for chain in (item for model in (estimator.model_, *auxiliary_models) for item in model.chains):
        splits = SplitConditions.concatenate([tree.structure.splits for tree in chain.trees])
        for index in np.unique(splits.feature[splits.feature < len(columns)]):
            if columns[index].kind in TIME_KINDS:
                continue
            thresholds = np.unique(splits.threshold[splits.feature == index])
            if not _has_float32_resolution(thresholds[np.abs(thresholds) < FLOAT32_LIMIT]):
                raise ValueError(
                    f"{format_name} uses float32, which cannot distinguish the thresholds of "
                    f"column {get_column_names(estimator)[index]!r}. {remedy}"
                )
