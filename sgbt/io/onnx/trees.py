"""A `Model` whose raw predictions are tensors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.offsets import Offset
from sgbt.data.table import Rows, Table
from sgbt.io import exporting
from sgbt.io.exporting import FlatTree
from sgbt.io.onnx.calendar_parts import compute_calendar_part
from sgbt.io.onnx.graph import ML_DOMAIN
from sgbt.io.onnx.inputs import InputTable
from sgbt.io.onnx.numpy_functions import find_indices, take_values
from sgbt.io.onnx.tensor import Traced
from sgbt.model.ensemble import Model
from sgbt.preprocessing.calendar_encoding import CalendarEncoding
from sgbt.preprocessing.categorical_encoding import CategoryEncoding, Encoding
from sgbt.preprocessing.joint_encoding import PairEncoding, compute_pair_keys

_ALL_ROWS = slice(None)
# float32 holds every integer up to 2**24, which leaves room for the rounding of each leaf.
_MAX_INTEGER_SUM = 2**23


def _compute_derived_feature(encoding: Encoding, table: Table) -> Traced:
    if isinstance(encoding, CalendarEncoding):
        return compute_calendar_part(encoding, table.get_column(encoding.column, _ALL_ROWS))
    if isinstance(encoding, PairEncoding):
        keys = compute_pair_keys(table, encoding.columns, _ALL_ROWS)
        return take_values(encoding.lookup_table, find_indices(encoding.keys, keys) + 1)
    if isinstance(encoding, CategoryEncoding):
        # The last two entries are for codes beyond the table, and for missing values.
        n_codes, codes = len(encoding.lookup_table), table.get_column(encoding.column, _ALL_ROWS)
        values = encoding.encode_values(np.append(np.arange(n_codes + 1), np.nan))
        indices = np.where(np.isnan(codes), n_codes + 1, codes.clip(max=n_codes))
        return take_values(values, indices.astype(np.int64))
    return encoding.compute_values(table, _ALL_ROWS)


def _sum_trees(
    features: Traced, trees: Sequence[FlatTree], feature_ids: list[Array], leaves: list[Array]
) -> Traced:
    """Return the sums (k, n_rows) of ``leaves``, each (n_leaves, k), rounded to float32."""
    attribute_chunks: dict[str, list[Array]] = defaultdict(list)
    n_outputs = leaves[0].shape[1]
    for tree_index, (flat_tree, values) in enumerate(zip(trees, leaves, strict=True)):
        nodes, splits = flat_tree.nodes, flat_tree.nodes.conditions
        split_attributes = {
            "featureids": feature_ids[tree_index],
            "values": splits.threshold,
            "truenodeids": nodes.left,
            "falsenodeids": nodes.left + 1,
            "missing_value_tracks_true": splits.missing_left.astype(int),
        }
        for name, entries in split_attributes.items():
            attribute_chunks[f"nodes_{name}"].append(nodes.scatter_to_nodes(entries, nodes.splits))
        attribute_chunks["nodes_nodeids"].append(np.arange(len(nodes)))
        attribute_chunks["nodes_treeids"].append(np.full(len(nodes), tree_index))
        attribute_chunks["target_treeids"].append(np.full(values.size, tree_index))
        attribute_chunks["target_nodeids"].append(nodes.leaves.repeat(n_outputs))
        attribute_chunks["target_ids"].append(np.tile(np.arange(n_outputs), len(nodes.leaves)))
        attribute_chunks["target_weights"].append(values.ravel())
    attributes: dict[str, Any] = {"domain": ML_DOMAIN, "n_targets": n_outputs}
    for name, chunks in attribute_chunks.items():
        if (array := np.concatenate(chunks)).dtype == float:
            attributes[f"{name}_as_tensor"] = features.graph.onnx.numpy_helper.from_array(array)
        else:
            attributes[name] = array.tolist()
    modes = ["BRANCH_LEQ" if child else "LEAF" for child in attributes["nodes_truenodeids"]]
    sums = features.T.apply_operator(
        "TreeEnsembleRegressor",
        shape=(1, n_outputs),
        dtype=np.float32,
        nodes_modes=modes,
        **attributes,
    )
    return sums.astype(float).T


class _TracedOffset(Offset):
    def compute_values(self, table: Table, rows: Rows) -> Traced:
        """Return the offset without checking it, because a graph cannot raise an error."""
        terms = [term.transform_values(table.get_column(term.column, rows)) for term in self.terms]
        return sum(terms) - self.center if terms else None


@dataclass(frozen=True, kw_only=True, eq=False)
class TracedModel(Model):
    """A model on ``inputs``, to which a table may append columns.

    With ``is_precise``, it has all outputs, to about 12 digits. Later steps compare them with
    thresholds, which would turn float32 rounding into a different interval or set. Otherwise it has
    only the outputs that the link function reads, to the precision of float32.
    """

    inputs: InputTable
    is_precise: bool
    _raw_by_table: dict[Table, Traced] = field(default_factory=dict)

    def predict_raw(self, table: Table, n_jobs: int | None = 1) -> Traced:
        if table not in self._raw_by_table:
            raw = self._compute_tree_sums(table)
            raw = raw + self.compute_intercept()[: len(raw), None]
            if (offset := self.offset.compute_values(table, _ALL_ROWS)) is not None:
                is_target = np.arange(len(raw)) < self.loss.n_targets
                raw = np.where(is_target[:, None], raw + offset, raw)
            self._raw_by_table[table] = raw
        return self._raw_by_table[table]

    def _compute_features(self, table: Table) -> tuple[Traced, list[Array]]:
        """Return the features that occur in splits, and each chain's indices into them."""
        n_inputs, n_columns = self.inputs.shape[1], len(self.columns)
        used_by_chain = [
            np.unique([item for tree in chain.trees for item in tree.structure.splits.feature])
            for chain in self.chains
        ]
        used_features = np.unique(np.concatenate(used_by_chain)).astype(np.intp)
        columns = used_features[used_features < n_columns]
        input_columns = columns[columns < n_inputs]
        parts = [self.inputs.get_block(input_columns, _ALL_ROWS)] if len(input_columns) else []
        parts += [table.get_column(i, _ALL_ROWS) for i in columns[columns >= n_inputs].tolist()]
        n_features, indices_by_chain = len(columns), []
        for chain, used in zip(self.chains, used_by_chain, strict=True):
            indices = np.zeros(n_columns + len(chain.encodings), np.intp)
            indices[columns] = np.arange(len(columns))
            for feature in used[used >= n_columns].astype(np.intp):
                parts.append(_compute_derived_feature(chain.encodings[feature - n_columns], table))
                indices[feature], n_features = n_features, n_features + 1
            indices_by_chain.append(indices)
        # The operator needs a feature, even if no tree has a split.
        return np.vstack(parts or [self.inputs.broadcast_rows(0.0)]), indices_by_chain

    def _compute_tree_sums(self, table: Table) -> Traced:
        has_all_outputs = self.is_precise or self.loss.is_classification
        n_outputs = self.loss.n_outputs if has_all_outputs else self.loss.n_targets
        if not (trees := list(exporting.iterate_flat_trees(self))):
            return self.inputs.broadcast_rows(np.zeros((n_outputs, 1)))
        features, indices_by_chain = self._compute_features(table)
        feature_ids = [
            indices_by_chain[self.chains.index(item.chain)][item.nodes.conditions.feature]
            for item in trees
        ]
        leaves = [item.tree.values[:, :n_outputs] for item in trees]
        # The operator's output is float32, so the scale and the intercept are applied after it.
        if not self.is_precise:
            unit = max(np.abs(values).max() for values in leaves) or 1.0
            return unit * _sum_trees(features, trees, feature_ids, [item / unit for item in leaves])
        # The integer parts have an exact sum in float32, and the remainders have a small one.
        bounds = np.sum([np.abs(values).max(axis=0) for values in leaves], axis=0)
        units = np.where(bounds > 0, bounds / _MAX_INTEGER_SUM, 1.0)
        leaves = [np.hstack(np.modf(values / units)) for values in leaves]
        sums = _sum_trees(features, trees, feature_ids, leaves)
        return (sums[:n_outputs] + sums[n_outputs:]) * units[:, None]


def trace_model(model: Model, inputs: InputTable, is_precise: bool = True) -> TracedModel:
    return TracedModel(
        columns=model.columns,
        loss=model.loss,
        chains=model.chains,
        offset=_TracedOffset(model.offset.terms, model.offset.center),
        inputs=inputs,
        is_precise=is_precise,
    )


def compute_logits(model: Model, raw: Traced) -> Traced:
    """Return a classifier's logits, shape (n_rows, n_classes)."""
    logits = raw.T / model.loss.get_link().unit
    return logits if len(raw) > 1 else logits * np.array([0.0, 1.0])


def compute_softmax(logits: Traced) -> Traced:
    return logits.apply_operator("Softmax", shape=logits.shape, axis=1)
