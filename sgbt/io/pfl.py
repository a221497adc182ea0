"""Read and write pfl's ``gbdt.json``: nested trees, whose rows go to "yes" when x <= condition."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sgbt import losses
from sgbt._utils import constraints
from sgbt.data.table import Column
from sgbt.io import exporting
from sgbt.io.exporting import FlatTree
from sgbt.io.importing import Leaf, ModelBuilder, Split, build_fitted_estimator, parse_features
from sgbt.io.xgboost_schema import DumpNode, convert_document
from sgbt.serialization.encoding import check_condition, translate_decoding_errors
from sgbt.serialization.files import PathLike, read_json, write_atomically

_FILE_NAME = "gbdt.json"


def _parse_node(node: DumpNode) -> Leaf | Split:
    if node.children is None:
        return Leaf(node.get_leaf_value(), None)
    check_condition(node.missing is None, "it is an XGBoost dump, which requires from_xgboost")
    if not isinstance(node.split_condition, int | float) or node.split is None:
        raise ValueError(f"node {node.nodeid} needs a split and a numeric split_condition")
    left, right = node.get_yes_no_children()
    column, threshold = int(node.split), node.split_condition
    return Split(column, left, right, missing_left=False, gain=1.0, threshold=threshold)


def from_pfl(
    path: PathLike,
    task: str | None = None,
    *,
    features: int | Sequence[str] | None = None,
    base_prediction: float = 0.0,
    classes: Any = None,
) -> Any:
    """Import pfl's trees as a federated estimator, which supports ``warm_start=True``.

    Parameters
    ----------
    path : str or path-like
        ``gbdt.json``, or its directory.
    task : {"binary", "regression"}
        The learning task, which the file does not record.
    features : int or list of str, default=None
        The number or the names of all columns. By default, the largest split index plus one.
    base_prediction : float, default=0
        The pfl model's ``base_prediction``, which the file does not record.
    classes : list, default=None
        The labels of the classes 0 and 1.

    Returns
    -------
    FederatedGBDTRegressor or FederatedGBDTClassifier
        The fitted estimator.
    """
    constraints.make_options("binary", "regression").check_value("task", task)
    constraints.FINITE.check_value("base_prediction", base_prediction)
    path = Path(path) / _FILE_NAME if Path(path).is_dir() else path
    builder, roots = ModelBuilder(1), convert_document(read_json(path), list[DumpNode], str(path))
    with translate_decoding_errors(f"The pfl file {path}"):
        check_condition(roots, "it holds no trees")
        for root in roots:
            builder.add_tree(root, _parse_node, output=0, weight=1.0)
    n_columns, names = parse_features(features, builder.min_column_count)
    loss = losses.BinaryLogLoss() if task == "binary" else losses.SquaredError()
    model = builder.build_model((Column(),) * n_columns, loss, np.array([float(base_prediction)]))
    return build_fitted_estimator(model, names, classes)


def _build_nested_tree(flat_tree: FlatTree, offset: float = 0.0) -> dict[str, Any]:
    nodes, splits = flat_tree.nodes, flat_tree.nodes.conditions
    node_records: list[dict[str, Any]] = [{"nodeid": index} for index in range(len(nodes))]
    for node, value in zip(nodes.leaves, flat_tree.tree.values[:, 0].tolist(), strict=True):
        node_records[node]["leaf"] = value + offset
    for split, node in enumerate(nodes.splits.tolist()):
        node_records[node] |= {
            "depth": int(nodes.positions[node]).bit_length() - 1,
            "split": int(splits.feature[split]),
            "split_condition": min(float(splits.threshold[split]), float(np.finfo(float).max)),
            "yes": 2 * split + 1,
            "no": 2 * split + 2,
            "children": node_records[2 * split + 1 : 2 * split + 3],
        }
    return node_records[0]


def to_pfl(estimator: Any, folder: PathLike, *, drop_missing: bool = False) -> Path:
    """Write ``gbdt.json``, for a pfl model with ``base_prediction=0``.

    Parameters
    ----------
    estimator : estimator
        A fitted regressor of one target or two-class classifier, on numeric columns.
    folder : str or path-like
        The output directory, which is created if it does not exist.
    drop_missing : bool, default=False
        Whether to discard learned directions for missing values, which pfl does not support.

    Returns
    -------
    pathlib.Path
        The path of the written file.
    """
    model = exporting.get_fitted_model(estimator)
    link, output_matrix = exporting.get_link_function(model, "pfl")
    if link == "softmax":
        raise ValueError("pfl does not support more than two classes (multiclass).")
    if link == "log":
        raise ValueError(f"pfl does not support the log link of {model.loss}.")
    if model.loss.n_targets > 1:
        raise ValueError(f"pfl does not support several targets, got {model.loss.n_targets}.")
    exporting.check_no_offset(estimator, "pfl", "Use to_onnx.")
    exporting.check_no_derived_features(estimator, "pfl")
    exporting.check_supported_feature_types(estimator, "pfl", "category", "instant", "duration")
    trees = list(exporting.iterate_flat_trees(model, output_matrix))
    for flat_tree in [] if drop_missing else trees:
        splits = flat_tree.tree.structure.splits
        has_missing = np.isin(splits.feature, flat_tree.chain.features_with_missing_values)
        if len(features := splits.feature[splits.missing_left & has_missing]):
            raise ValueError(
                f"pfl does not support the direction for missing values of column "
                f"{exporting.get_column_names(estimator)[features[0]]!r}. If X will never "
                "have missing values, pass drop_missing=True."
            )
    # The format has no base score, so the intercept is added to the first tree.
    intercept = float((exporting.compute_intercept(model) @ output_matrix)[0])
    document = [_build_nested_tree(trees[0], intercept), *map(_build_nested_tree, trees[1:])]
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_atomically(Path(folder) / _FILE_NAME, json.dumps(document).encode())
    return Path(folder) / _FILE_NAME
