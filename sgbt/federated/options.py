"""The public settings objects of federated training."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from sgbt._utils import constraints
from sgbt._utils.imports import export_from
from sgbt.data.scalars import is_missing, measure_scalar, normalize_time, parse_time
from sgbt.data.table import Column
from sgbt.data.type_inference import create_category_column
from sgbt.preprocessing.binning import MAX_BINS


@export_from("sgbt")
@dataclass(frozen=True)
class Feature:
    """A column that federated training may use, and what is publicly known about it.

    Parameters
    ----------
    column : int or str
        The column's index or name.
    bounds : (low, high), default=None
        The range of its values: numbers, dates, times or durations. Values outside count as the
        nearest bound. Differential privacy needs ``bounds`` or ``categories``.
    kind : {float, int, bool}, default=float
        An ``int`` feature is only cut between integers, and a ``bool`` one only in the middle.
    n_questions : int, default=None
        The number of candidate thresholds within each node's part of the range. None uses the same
        bins for all nodes, and 0 excludes the column.
    question_method : {"equidistant", "random"}, default="equidistant"
        How those thresholds are placed.
    categories : list, default=None
        The levels of a categorical column. Any other value counts as missing.
    """

    column: int | str
    bounds: tuple[Any, Any] | None = None
    kind: type = float
    n_questions: int | None = None
    question_method: str = "equidistant"
    categories: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        column_name = constraints.make_instance_constraint(str, "a name")
        columns = constraints.make_integer_range(0) | column_name
        columns.check_value("Feature's column", self.column)
        name = f"Feature {self.column!r}"
        if not any(self.kind is kind for kind in (float, int, bool)):
            raise ValueError(f"{name}: kind must be float, int or bool, got {self.kind!r}.")
        counts = constraints.NONE | constraints.make_integer_range(0, MAX_BINS - 2)
        counts.check_value(f"{name}: n_questions", self.n_questions)
        methods = constraints.make_options("equidistant", "random")
        methods.check_value(f"{name}: question_method", self.question_method)
        (constraints.NONE | constraints.LIST).check_value(f"{name}: categories", self.categories)
        if self.categories is not None:
            self._check_categories(name, self.categories)
        elif self.bounds is not None:
            self._check_bounds(name, self.bounds)

    def _check_categories(self, name: str, categories: Any) -> None:
        if self.bounds is not None or self.n_questions is not None:
            raise ValueError(f"{name}: categories cannot be combined with bounds or n_questions.")
        if isinstance(categories, set | frozenset):
            categories = sorted(categories, key=str)
        object.__setattr__(self, "categories", tuple(categories))
        if not self.create_column().levels:
            raise ValueError(f"{name}: categories must hold at least one level.")

    def _check_bounds(self, name: str, bounds: Any) -> None:
        message = f"{name}: bounds must be a finite (low, high) with low < high, got {bounds!r}."
        try:
            (low_kind, low), (high_kind, high) = (measure_scalar(bound, name) for bound in bounds)
        except TypeError, ValueError:
            raise ValueError(message) from None
        if low_kind != high_kind or not 0 < high - low < np.inf:
            raise ValueError(message)
        if self.kind is int and np.floor(high) <= np.ceil(low):
            raise ValueError(f"{name}: with kind=int, bounds must span two integers, got {bounds}.")
        object.__setattr__(self, "bounds", tuple(map(normalize_time, bounds)))

    @property
    def numeric_bounds(self) -> tuple[float, float] | None:
        """The bounds as numbers, with times in microseconds."""
        if self.bounds is None:
            return (0.0, 1.0) if self.kind is bool and self.categories is None else None
        return measure_scalar(self.bounds[0], "")[1], measure_scalar(self.bounds[1], "")[1]

    @property
    def is_declared(self) -> bool:
        """Whether the column can be read without looking at its values."""
        return self.categories is not None or self.numeric_bounds is not None

    def create_column(self) -> Column:
        if self.categories is not None:
            present = [value for value in self.categories if not is_missing(value)]
            return create_category_column(present, sort=False)
        return Column("number" if self.bounds is None else measure_scalar(self.bounds[0], "")[0])


def _convert_feature(declaration: Feature | Mapping[str, Any]) -> Feature:
    if isinstance(declaration, Feature):
        return declaration
    keys = [field.name for field in fields(Feature)]
    if not isinstance(declaration, Mapping) or not {"column"} <= declaration.keys() <= set(keys):
        raise ValueError(
            "Each item of features must be a Feature, or a dict with the key 'column' and any of "
            f"{keys[1:]}, got {declaration!r}."
        )
    arguments = dict(declaration)
    # JSON and TOML have no types, and JSON has no dates.
    if isinstance(kind := arguments.get("kind"), str):
        arguments["kind"] = {"float": float, "int": int, "bool": bool}.get(kind, kind)
    if isinstance(bounds := arguments.get("bounds"), list | tuple):
        arguments["bounds"] = tuple(
            (isinstance(bound, str) and parse_time(bound)) or bound for bound in bounds
        )
    return Feature(**arguments)


def convert_features(
    features: Iterable[Feature | Mapping[str, Any]] | None,
) -> tuple[Feature, ...] | None:
    """Return the ``features`` parameter with each dict converted to a `Feature`."""
    return None if features is None else tuple(map(_convert_feature, features))


@export_from("sgbt")
@dataclass(frozen=True)
class ClippingBound:
    """A limit on the L2 norm of a client's report that changes as training goes on.

    The limit is ``base_value * layer_multiplier**depth * tree_multiplier**(tree - offset)``.

    Parameters
    ----------
    base_value : float
        The limit at the first tree's root.
    layer_multiplier : float, default=1
        The factor for each level of depth, in (0, 1].
    tree_multiplier : float, default=1
        The factor for each previous tree, in (0, 1].
    use_tree_offset : bool, default=False
        Whether the offset is the number of trees that a warm start began with, rather than 0.
    """

    base_value: float
    layer_multiplier: float = 1.0
    tree_multiplier: float = 1.0
    use_tree_offset: bool = False

    def __post_init__(self) -> None:
        constraints.POSITIVE.check_value("ClippingBound's base_value", self.base_value)
        multipliers = constraints.make_interval("(0, 1]")
        for name in ("layer_multiplier", "tree_multiplier"):
            multipliers.check_value(f"ClippingBound's {name}", getattr(self, name))
        constraints.BOOLEAN.check_value("ClippingBound's use_tree_offset", self.use_tree_offset)

    def compute_limit(self, depth: int, tree: int, first_tree: int) -> float:
        """Return the limit at ``depth`` in ``tree``, for a fit that starts at ``first_tree``."""
        age = tree - first_tree if self.use_tree_offset else tree
        return float(self.base_value * self.layer_multiplier**depth * self.tree_multiplier**age)


@export_from("sgbt")
@dataclass(frozen=True)
class ReportFormat:
    """How a client lays out its sums left and right of each candidate threshold.

    Only ``second_order`` changes the model by itself. The others change the report's length and
    norm, and so what clipping and noise do to it.

    Parameters
    ----------
    second_order : bool, default=True
        Whether Hessians are reported for splits. They always are for leaves.
    both_sides : bool, default=True
        Whether all right sums are reported, or only one more number after the left ones.
    node_sum : bool, default=False
        Whether that number is the node's total, or else the last right sum.
    per_feature_difference : bool, default=False
        Whether successive differences are taken within each feature.
    per_node_difference : bool, default=False
        Whether successive differences are then taken across the whole node.
    """

    second_order: bool = True
    both_sides: bool = True
    node_sum: bool = False
    per_feature_difference: bool = False
    per_node_difference: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            constraints.BOOLEAN.check_value(f"ReportFormat's {name}", value)
