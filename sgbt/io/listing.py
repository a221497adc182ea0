"""A model's trees as a table and as text."""

from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from sgbt._utils import constraints
from sgbt._utils.arrays import Array
from sgbt.io import exporting
from sgbt.io.category_splits import CategorySplits, SplitKey, check_category_counts, get_split_key
from sgbt.io.exporting import FlatTree
from sgbt.model.ensemble import Model

# Keeps a condition of `to_text` on about one line.
_MAX_DISPLAYED_LEVELS = 8
# The lists of `to_table` take 8 bytes for each category.
_MAX_LISTED_CATEGORIES = 100_000_000
_SPLIT_KEYS = (
    "feature",
    "part",
    "threshold",
    "left_levels",
    "missing_left",
    "left",
    "right",
    "gain",
)
_TIME_DTYPES = {"instant": "M8[us]", "duration": "m8[us]"}
# Larger thresholds, in microseconds, could overflow those dtypes.
_MAX_TIME = 2**62


def _create_category_splits(model: Model) -> CategorySplits:
    return CategorySplits(model, lambda index: np.arange(1, len(model.columns[index].levels) + 1))


def _cache_left_levels(model: Model, convert: Callable[[Array], Any]) -> Callable[[SplitKey], Any]:
    """Return a function that applies ``convert`` to the left levels, once for equal splits."""
    category_splits = _create_category_splits(model)
    get_levels = cache(lambda index: np.array(model.columns[index].levels, dtype=object))
    return cache(
        lambda key: convert(get_levels(key.column)[~category_splits.compute_right_mask(key)])
    )


def _build_records(
    tree_index: int,
    flat_tree: FlatTree,
    model: Model,
    names: list[str],
    get_left_levels: Callable[[SplitKey], Any],
) -> list[dict[str, Any]]:
    """Return the `to_table` record of each node of one tree."""
    tree, nodes, splits = flat_tree.tree, flat_tree.nodes, flat_tree.nodes.conditions
    covers = [None] * len(nodes)
    if tree.cover is not None:
        covers = nodes.sum_over_subtrees(nodes.scatter_to_nodes(tree.cover, nodes.leaves)).tolist()
    records: list[dict[str, Any]] = [
        {"tree": tree_index, "node": node, "depth": position.bit_length() - 1}
        | dict.fromkeys(_SPLIT_KEYS)
        | {"leaf": None, "value": None, "cover": covers[node]}
        for node, position in enumerate(nodes.positions.tolist())
    ]
    leaf_values = tree.values[:, 0] if tree.values.shape[1] == 1 else tree.values
    for leaf, value in enumerate(leaf_values.tolist()):
        records[nodes.leaves[leaf]].update(leaf=leaf, value=value)
    for index, gain in enumerate(flat_tree.compute_split_gains().tolist()):
        record, threshold = records[nodes.splits[index]], float(splits.threshold[index])
        record.update(left=2 * index + 1, right=2 * index + 2, gain=gain)
        record["missing_left"] = bool(splits.missing_left[index])
        if encoding := flat_tree.get_joint_encoding(index):
            record.update(feature=encoding.format_name(names), threshold=threshold)
            continue
        column_index = flat_tree.get_column_index(index)
        column, record["feature"] = model.columns[column_index], names[column_index]
        if part := flat_tree.get_calendar_part(index):
            record.update(part=part, threshold=threshold)
        elif column.levels:
            record["left_levels"] = get_left_levels(get_split_key(flat_tree, index))
        elif column.kind in _TIME_DTYPES and abs(threshold) < _MAX_TIME:
            record["threshold"] = np.int64(np.floor(threshold)).astype(_TIME_DTYPES[column.kind])
        else:
            record["threshold"] = threshold
    return records


def to_table(estimator: Any) -> list[dict[str, Any]]:
    """List every node of every tree, in records that ``pandas.DataFrame`` and polars accept.

    Parameters
    ----------
    estimator : estimator
        A fitted sgbt estimator.

    Returns
    -------
    list of dict
        The keys are ``tree``, ``node``, ``depth`` and ``cover``; for splits ``feature``,
        ``threshold`` or ``left_levels``, ``missing_left``, ``left``, ``right`` and ``gain``; for
        leaves ``leaf`` and ``value``. A row's leaf values sum to its raw prediction minus the
        intercept and the offset, which `to_text` shows. With several outputs, ``value`` is a list:
        one entry for each class or target, followed by each log scale that the loss has. If a split
        is on a calendar part of a date, ``part`` is its name, such as ``"month"``, and
        ``threshold`` applies to that part. Equal splits share one ``left_levels`` list.

    Raises
    ------
    ValueError
        If those lists would have more than 100 million categories in total.
    """
    model = exporting.get_fitted_model(estimator)
    category_splits = _create_category_splits(model)
    counts = category_splits.count_listed_categories(is_right=False, counts_repeats=False)
    remedy = "Use to_text, which abbreviates the lists, or group the rare categories."
    check_category_counts(estimator, counts, _MAX_LISTED_CATEGORIES, "to_table", remedy)
    names, trees = exporting.get_column_names(estimator), exporting.iterate_flat_trees(model)
    get_left_levels = _cache_left_levels(model, np.ndarray.tolist)
    return [
        record
        for tree_index, flat_tree in enumerate(trees)
        for record in _build_records(tree_index, flat_tree, model, names, get_left_levels)
    ]


def _format_levels(levels: Array) -> str:
    items = list(map(repr, levels[:_MAX_DISPLAYED_LEVELS]))
    if len(levels) > len(items):
        items.append(f"and {len(levels) - len(items)} more")
    return ", ".join(items)


def _format_condition(record: dict[str, Any]) -> str:
    levels, threshold = record["left_levels"], record["threshold"]
    if levels is None:
        condition = f"<= {threshold:.12g}" if isinstance(threshold, float) else f"<= {threshold}"
    else:
        condition = f"in [{levels}]"
    part = f".{record['part']}" if record["part"] else ""
    return f"{record['feature']!r}{part} {condition}{' or missing' * record['missing_left']}"


def _format_subtree(records: list[dict[str, Any]], node: int) -> list[str]:
    record = records[node]
    indent = "    " * (record["depth"] + 1)
    if record["leaf"] is not None:
        return [f"{indent}{', '.join(f'{value:+.4g}' for value in np.ravel(record['value']))}"]
    return [
        f"{indent}if {_format_condition(record)}:",
        *_format_subtree(records, record["left"]),
        f"{indent}else:",
        *_format_subtree(records, record["right"]),
    ]


def to_text(estimator: Any, *, max_trees: int | None = 10) -> str:
    """Format the first trees as nested conditions.

    Parameters
    ----------
    estimator : estimator
        A fitted sgbt estimator.
    max_trees : int or None, default=10
        The maximum number of trees to format. None formats all.

    Returns
    -------
    str
        The intercept, any offset, and each tree's contribution to the raw prediction.
    """
    (constraints.NONE | constraints.make_integer_range(1)).check_value("max_trees", max_trees)
    model = exporting.get_fitted_model(estimator)
    intercept = exporting.compute_intercept(model)
    lines = [f"intercept: {', '.join(f'{value:.6g}' for value in intercept)}"]
    if offset := exporting.format_offset(estimator):
        lines.append(f"offset: {offset}")
    names = exporting.get_column_names(estimator)
    format_left_levels = _cache_left_levels(model, _format_levels)
    for tree_index, flat_tree in enumerate(islice(exporting.iterate_flat_trees(model), max_trees)):
        records = _build_records(tree_index, flat_tree, model, names, format_left_levels)
        lines += [f"tree {tree_index}:", *_format_subtree(records, 0)]
    n_trees = sum(len(chain.trees) for chain in model.chains)
    if max_trees is not None and n_trees > max_trees:
        lines.append(f"and {n_trees - max_trees} more trees")
    return "\n".join(lines)
