"""Load the rows of one client, or of a batch of simulated clients, by a `DataLoadingConfig`."""

import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data import validation
from sgbt.data.dataset import Dataset
from sgbt.data.durations import convert_to_bounds, find_invalid_bounds
from sgbt.data.input_data import InputData, extend_columns
from sgbt.data.labels import convert_labels_to_scalars, find_class_indices
from sgbt.data.offsets import Offset, OffsetTerm, find_offset_terms
from sgbt.data.table import Column, Rows, Table, TableView
from sgbt.federated.client.ids import MISSING_CLIENT, get_client_indices, index_clients
from sgbt.federated.client.support import find_counted_rows
from sgbt.federated.messages import DataLoadingConfig, DatasetSchema, SupportRule

# The noise is calibrated to weight_bound, so weights below this fraction of it get a warning.
_MIN_WEIGHT_FRACTION = 0.1


@dataclass(frozen=True)
class ClientDataset:
    """Rows of positive weight, sorted by ``client_indices``, which are below ``n_clients``.

    Category codes and class indices refer to the local ``schema``.
    """

    schema: DatasetSchema
    data: Dataset
    client_indices: Array
    n_clients: int
    # The dataset that these rows are a slice of. Duplicates are found among all of its rows.
    source: tuple[ClientDataset, slice] | None = None
    validation: ClientDataset | None = None  # A site's own validation rows.
    offset_terms: tuple[OffsetTerm, ...] = ()  # Those whose values are valid in all rows.
    # Under privacy, a number that tells equal rows apart, and that no other unit changes.
    positions: Array | None = None

    def take_clients(self, clients: slice) -> ClientDataset:
        rows = slice(*np.searchsorted(self.client_indices, [clients.start, clients.stop]))
        data, indices = self.data.take_rows(rows), self.client_indices[rows] - clients.start
        n_clients, source = clients.stop - clients.start, (self, rows)
        positions = None if self.positions is None else self.positions[rows]
        return replace(
            self,
            data=data,
            client_indices=indices,
            n_clients=n_clients,
            source=source,
            positions=positions,
        )

    @cached_property
    def duplicate_indices(self) -> Array:
        """For each row, the number of equal rows before it, or 0 if it is only a copy of them."""
        if self.source is not None:
            return self.source[0].duplicate_indices[self.source[1]]
        hashes = self.data.hash_rows()
        order = np.lexsort([self.data.get_weights(), hashes])
        first, last = (
            hashes[order].searchsorted(hashes[order], side) for side in ("left", "right")
        )
        # A pair is often split between two sites, where each row gets 0 anyway.
        is_repeat = (last - first > 2) & self._is_counted[order]
        indices = np.empty(len(order), dtype=np.uint64)
        indices[order] = (np.arange(len(order)) - first) * is_repeat
        return indices

    @cached_property
    def _is_counted(self) -> Array:
        if self.source is not None:
            return self.source[0]._is_counted[self.source[1]]
        return find_counted_rows(self.data, self.schema.columns)

    def get_counted_rows(self, rule: SupportRule) -> Array:
        """Return the mask of the rows that add to a support under ``rule``."""
        return self._is_counted if rule.is_active else np.ones(len(self.data.y), dtype=bool)

    def convert_to_schema(self, schema: DatasetSchema) -> Dataset:
        """Return the rows with the category codes and class indices of ``schema``."""
        local, n_columns = self.schema, len(schema.columns)
        has_other_names = local.names and schema.names and local.names != schema.names
        if has_other_names or len(local.columns) != n_columns:
            expected = list(schema.names) or n_columns
            raise ValueError(f"The model has the columns {expected}, and a client has others.")
        data = replace(self.data, table=_RecodedTable(self.data.table, local, schema))
        if local.n_targets != schema.n_targets:
            raise ValueError(f"The model has {schema.n_targets} targets, and a client's y has not.")
        if not schema.classes:
            return data
        y = np.array(find_class_indices(local.classes, schema.classes), dtype=np.int16)[data.y]
        if (y < 0).any():
            raise ValueError(f"A client's y has a label outside the classes {[*schema.classes]}.")
        return replace(data, y=y)


class _RecodedTable(TableView):
    """A view of ``table`` whose category codes follow ``schema`` in place of ``local_schema``."""

    def __init__(self, table: Table, local_schema: DatasetSchema, schema: DatasetSchema) -> None:
        self._column_pairs = pairs = list(zip(local_schema.columns, schema.columns, strict=True))
        super().__init__(table, (i for i, (_, item) in enumerate(pairs) if item.kind == "category"))
        self._lookup_tables: dict[int, Array] = {}

    def get_column(self, index: int, rows: Rows) -> Array:
        values = self._source.get_column(index, rows)
        local, column = self._column_pairs[index]
        if column.kind != "category" or local is column:
            return values
        if index not in self._lookup_tables:
            codes = np.zeros(len(local.levels) + 1, dtype=np.float32)
            codes[[local.codes.get(level, 0) for level in column.levels]] = [*column.codes.values()]
            codes[0] = 0
            self._lookup_tables[index] = codes
        is_missing = np.isnan(values)
        codes = self._lookup_tables[index][np.where(is_missing, 0, values).astype(np.intp)]
        return np.where(is_missing, np.nan, codes)


def _infer_columns(inputs: InputData, config: DataLoadingConfig) -> tuple[Column, ...]:
    categorical = inputs.get_indices(config.categorical, "categorical_features")
    if config.used_columns is None:
        return inputs.infer_columns(categorical)
    columns = [Column("empty")] * inputs.shape[1]
    for name, declared in config.used_columns:
        index = inputs.get_index(name, "A Feature")
        columns[index] = declared or inputs.infer_column(index, index in categorical)
    return tuple(columns)


def _warn_of_excluded_rows(is_excluded: Array, field: str) -> None:
    if n_rows := np.count_nonzero(is_excluded):
        warnings.warn(f"{n_rows} rows lack a usable {field} and are left out.", stacklevel=2)


def _pad_rows(y: Sequence[Any], width: int | None) -> Sequence[Any] | Array:
    """Replace the rows of another width than ``width``, or than most rows have, by NaN."""

    def get_width(row: Any) -> int:
        is_sequence = isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.ndim)
        return len(row) if is_sequence else 0

    widths = list(map(get_width, y))
    if (width := width or statistics.mode(widths or [0])) <= 1:
        return [row if size <= 1 else np.nan for row, size in zip(y, widths, strict=True)]
    rows = np.full((len(y), width), np.nan, dtype=object)
    for index, row in enumerate(y):
        if widths[index] == width:
            rows[index] = np.fromiter(row, np.object_)
    return rows


def convert_target_leniently(y: Any, n_rows: int, config: DataLoadingConfig) -> Array:
    """Return the target with NaN where it is invalid. Its shape alone can raise an error."""
    if config.classes is not None:
        return validation.encode_labels_leniently(y, n_rows, config.classes)
    if config.is_censored and not nw.dependencies.is_into_dataframe(y):
        y = convert_to_bounds(y, n_rows, "y") if hasattr(y, "dtype") else y
    if isinstance(y, list | tuple):
        y = _pad_rows(y, 2 if config.is_censored else None)
    columns = validation.split_target_columns(y)
    target = np.column_stack(
        [validation.convert_numbers_leniently(c, n_rows, "y") for c in columns]
    )
    if config.is_censored:
        target[find_invalid_bounds(convert_to_bounds(target, n_rows, "y"))] = np.nan
    return target if len(columns) > 1 else target[:, 0]


def _read_private_target(
    y: Any, sample_weight: Any, table: Table, offset: Offset, config: DataLoadingConfig
) -> tuple[Array, Array]:
    """Return the target and the weights, which are 0 for invalid rows."""
    # Central validation raises on an invalid value and infers classes and scales from all rows.
    # Under privacy either would reveal a row, so each is read alone and warnings stay local.
    target = convert_target_leniently(y, n_rows := len(table), config)
    weights, bound = np.ones(n_rows), config.weight_bound or 0
    if sample_weight is not None:
        weights = validation.convert_numbers_leniently(sample_weight, n_rows, "sample_weight")
    is_valid = ~np.isnan(target).reshape(n_rows, -1).any(axis=1) & (weights >= 0)
    _warn_of_excluded_rows(~is_valid, "target or weight")
    for term in offset.terms:
        is_invalid = term.find_invalid_values(table.get_column(term.column, slice(None)))
        _warn_of_excluded_rows(is_invalid, term.parameter)
        is_valid &= ~is_invalid
    if (weights > bound).any():
        warnings.warn(f"Weights above weight_bound={bound} are clipped to it.", stacklevel=2)
    if is_valid.any() and weights[is_valid].max() < _MIN_WEIGHT_FRACTION * bound:
        message = f"Weights far below weight_bound={bound} are dominated by noise. Scale them up."
        warnings.warn(message, stacklevel=2)
    target = np.where(is_valid, target.T, 0).T.astype(float if config.classes is None else np.int16)
    return target, np.where(is_valid, weights.clip(0, bound), 0)


def load_client_dataset(
    inputs: InputData,
    arguments: Mapping[str, Any],
    config: DataLoadingConfig,
    training_data: ClientDataset | None = None,
    is_one_site: bool = False,
) -> ClientDataset:
    """Read ``inputs`` with the ``y``, ``sample_weight`` and ``client_ids`` in ``arguments``.

    Validation clients take the columns of ``training_data``. One site among others does not
    rescale its weights, because they must be comparable with those of the others.
    """
    n_rows, y, weights = inputs.shape[0], arguments["y"], arguments.get("sample_weight")
    name = "client_ids_val" if training_data else "client_ids"
    client_ids, positions = arguments.get("client_ids"), np.arange(n_rows, dtype=np.uint64)
    if config.is_private and client_ids is not None:
        clients, client_positions = index_clients(client_ids, n_rows, name)
        positions = client_positions if config.hides_row_count else positions
    else:
        clients = get_client_indices(client_ids, n_rows, name)
    columns = training_data.schema.columns if training_data else _infer_columns(inputs, config)
    if training_data and is_one_site and not config.is_private:
        # A category that this site has only in its validation rows may be common at other sites.
        pairs = zip(columns, extend_columns(columns, inputs), strict=True)
        columns = tuple(new if old.kind == "category" else old for old, new in pairs)
    table, classes = inputs.read_table(columns, lenient=config.is_private), config.classes or ()
    parameters = config.exposure_feature, config.offset_feature
    offset = Offset(find_offset_terms(*parameters, inputs.text_names, len(columns)))
    if config.is_private:
        target, weights = _read_private_target(y, weights, table, offset, config)
        lacks_client = clients == MISSING_CLIENT
        if config.hides_row_count:
            # Such a row may belong to any client, whose contribution it would take past the bound.
            _warn_of_excluded_rows(lacks_client, "client id")
            weights[lacks_client] = 0
        # They add no client, because the number of clients is public and that of such rows is not.
        clients[lacks_client] = 0
        data = Dataset.from_table(table, target, weights)
    else:
        rescales = not is_one_site
        weights = validation.check_weights(weights, n_rows, "sample_weight", rescale=rescales)
        if config.is_classifier:
            data, labels = validation.read_classification_target(table, y, weights, "y")
            classes = convert_labels_to_scalars(labels)
        else:
            y = validation.read_numeric_target(y, n_rows, "y", config.is_censored)
            data = Dataset.from_table(table, y, weights)
        offset.compute_values(table, data.rows)

    n_clients = int(clients.max()) + 1
    data = data.take_rows(np.argsort(clients[data.rows], kind="stable"))
    clients = clients[data.rows]
    # Under privacy the number of clients is public, and so must not depend on their rows.
    if not config.is_private and len(clients) < n_rows:
        clients = np.unique(clients, return_inverse=True)[1]
        n_clients = int(clients[-1]) + 1
    if (data.get_weights() == 1).all():
        data = replace(data, weight=None)
    n_targets = 1 if config.is_censored else len(data.target_columns)
    names = inputs.text_names
    schema = DatasetSchema(names=names, columns=columns, classes=classes, n_targets=n_targets)
    return ClientDataset(
        schema,
        data,
        clients,
        n_clients,
        offset_terms=offset.terms,
        positions=positions[data.rows] if config.is_private else None,
    )
