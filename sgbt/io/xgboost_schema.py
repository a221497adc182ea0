"""Schemas of XGBoost's JSON model, and of its JSON dump, whose layout pfl also uses.

An unknown field may change the predictions, so every struct forbids unknown fields. A model is
decoded as the installed XGBoost serializes it, which converts the layouts of older files.
"""

from typing import Any, Literal

import msgspec
import numpy as np

from sgbt._utils.arrays import Array

_INTEGER_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
#: XGBoost's type code (``Value::ValueKind``) for each dtype of integer categories.
INTEGER_TYPE_CODES = {dtype: code for code, dtype in enumerate(_INTEGER_DTYPES, start=9)}
# XGBoost clips a logistic base score to [epsilon, 1 - epsilon].
_PROBABILITY_EPSILON = np.float32(1e-6)


class _StrictStruct(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    pass


class TreeParameters(_StrictStruct, frozen=True):
    num_deleted: int
    num_feature: int
    num_nodes: int
    size_leaf_vector: Literal["0", "1"]


class Tree(_StrictStruct, frozen=True):
    """Arrays indexed by node. At a leaf, ``split_conditions`` holds the leaf value."""

    id: int
    tree_param: TreeParameters
    base_weights: list[float]
    categories: list[int]
    categories_nodes: list[int]
    categories_segments: list[int]
    categories_sizes: list[int]
    default_left: list[bool]
    left_children: list[int]
    right_children: list[int]
    loss_changes: list[float]
    parents: list[int]
    split_conditions: list[float]
    split_indices: list[int]
    split_type: list[Literal[0, 1]]
    sum_hessian: list[float]

    def get_code_sets(self) -> dict[int, tuple[int, ...]]:
        """Return the category codes that go right, for each categorical split's node index."""
        nodes, codes = self.categories_nodes, self.categories
        spans = zip(nodes, self.categories_segments, self.categories_sizes, strict=True)
        return {node: tuple(codes[start : start + size]) for node, start, size in spans}


class ColumnCategories(_StrictStruct, frozen=True):
    """Integers with a ``type`` code, or the bytes of strings with their ``offsets``.

    From XGBoost 3.5, the bytes are in ``utf8_bytes`` instead of ``values``.
    """

    values: list[int] = []
    utf8_bytes: list[int] | None = None
    offsets: list[int] | None = None
    type: int | None = None


class Categories(_StrictStruct, frozen=True):
    enc: list[ColumnCategories]
    feature_segments: list[int]
    sorted_idx: list[int]


class EnsembleParameters(_StrictStruct, frozen=True):
    num_parallel_tree: int
    num_trees: int


class Ensemble(_StrictStruct, frozen=True):
    """``tree_info`` is each tree's class or target index, and ``weight_drop`` its DART weight."""

    gbtree_model_param: EnsembleParameters
    cats: Categories
    iteration_indptr: list[int]
    tree_info: list[int]
    trees: list[Tree]
    weight_drop: list[float] = []


class TreeBooster(_StrictStruct, frozen=True):
    name: Literal["gbtree"]
    model: Ensemble


class LearnerParameters(_StrictStruct, frozen=True):
    base_score: str
    boost_from_average: int
    num_class: int
    num_feature: int
    num_target: int


class Objective(_StrictStruct, frozen=True):
    """The parameters affect training only; ``name`` determines the link function."""

    name: str
    aft_loss_param: dict[str, str] = {}
    poisson_regression_param: dict[str, str] = {}
    pseudo_huber_param: dict[str, str] = {}
    quantile_loss_param: dict[str, str] = {}
    reg_loss_param: dict[str, str] = {}
    softmax_multiclass_param: dict[str, str] = {}
    tweedie_regression_param: dict[str, str] = {}


class Learner(_StrictStruct, frozen=True):
    attributes: dict[str, str]
    feature_names: list[str]
    feature_types: list[Literal["c", "float", "i", "int", "q"]]
    gradient_booster: TreeBooster
    learner_model_param: LearnerParameters
    objective: Objective


class Document(_StrictStruct, frozen=True):
    learner: Learner
    version: tuple[int, int, int]


class DumpNode(_StrictStruct, frozen=True):
    """A leaf or a split. A split on a bool column has no ``split_condition`` or ``missing``."""

    nodeid: int
    leaf: float | None = None
    cover: float | None = None
    depth: int | None = None
    split: str | int | None = None
    split_condition: int | float | list[int] | None = None
    yes: int | None = None
    no: int | None = None
    missing: int | None = None
    gain: float = 1.0
    children: tuple[DumpNode, DumpNode] | None = None

    def get_leaf_value(self) -> float:
        if self.leaf is None:
            raise ValueError(f"node {self.nodeid} has neither a leaf value nor children")
        return self.leaf

    def get_yes_no_children(self) -> tuple[DumpNode, DumpNode]:
        children: dict[int | None, DumpNode] = {node.nodeid: node for node in self.children or ()}
        if len(children) < 2 or children.keys() != {self.yes, self.no}:
            raise ValueError(f"yes and no of node {self.nodeid} must be the ids of its children")
        return children[self.yes], children[self.no]


def convert_document[T](document: Any, schema: type[T], description: str) -> T:
    """Validate parsed JSON against ``schema``; the error names the offending field."""
    try:
        # XGBoost writes scalar parameters as strings, and bools as integers.
        return msgspec.convert(document, schema, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{description} has content that sgbt does not support: {error}") from None


def compute_base_margin(base_score: Any, objective: str) -> Array:
    """Apply the link function of ``objective`` to ``base_score`` in float32, as XGBoost does."""
    score = np.atleast_1d(np.asarray(base_score, dtype=np.float32))
    if objective == "binary:logistic":
        score = -np.log(1 / score.clip(_PROBABILITY_EPSILON, 1 - _PROBABILITY_EPSILON) - 1)
    elif objective in ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft"):
        if not (score > 0).all():
            raise ValueError(f"base_score must be positive for {objective!r}, got {base_score}.")
        score = np.log(score)
    return score.astype(float)
