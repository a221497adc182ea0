"""The table that a site's loader returns, arranged in the columns of a run."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sgbt._utils.arrays import Array, mix_bits
from sgbt.data.hashing import hash_table_rows
from sgbt.data.input_data import InputData
from sgbt.data.raw_columns import convert_to_array
from sgbt.federated.client.admission import RejectionError, check_requirement
from sgbt.federated.client.dataset import ClientDataset, load_client_dataset
from sgbt.federated.messages import DataLoadingConfig

# Without privacy, weights are row counts that all sites must state on the same scale.
_MIN_MEAN_WEIGHT = 0.5
_KEYS = "X", "y", "sample_weight", "client_ids"


def hash_dataset(dataset: ClientDataset) -> bytes:
    """Return a hash of all rows and category names, whatever the order of the rows."""
    names = json.dumps([column.levels for column in dataset.schema.columns]).encode()
    return hashlib.sha256(names + np.sort(dataset.data.hash_rows()).tobytes()).digest()


def _hash_values(values: Array) -> Array:
    if values.dtype.kind in "biuf":
        return np.where(np.isnan(values), np.nan, values).astype(float).view(np.uint64)
    hash_text = cache(lambda text: zlib.crc32(text.encode(errors="backslashreplace")))
    return np.fromiter(map(hash_text, map(str, values.tolist())), np.uint64, len(values))


def _convert_to_matrix(values: Any, n_rows: int) -> Array:
    # A list may hold a nested value, which must not raise under privacy.
    array = np.fromiter(values, object) if isinstance(values, list) else convert_to_array(values)
    if array.dtype.names:
        return np.column_stack([array[name] for name in array.dtype.names])
    return array.reshape(n_rows, -1)


class SiteTable:
    """``loaded`` is the loader's result, of which only the ``allowed_columns`` are visible."""

    def __init__(self, loaded: Any, allowed_columns: Sequence[str] | None = None) -> None:
        data = loaded if isinstance(loaded, Mapping) else dict(zip(("X", "y"), loaded, strict=True))
        check_requirement(
            data.keys() <= {*_KEYS, *(f"{key}_val" for key in _KEYS)},
            "Its loader may return only X, y, sample_weight and client_ids, and the same with the "
            "suffix _val.",
        )
        validation = {
            key: data[f"{key}_val"] for key in _KEYS if data.get(f"{key}_val") is not None
        }
        check_requirement(
            not validation or validation.keys() >= {"X", "y"},
            "Its loader must return X_val and y_val together.",
        )
        self.validation = SiteTable(validation, allowed_columns) if validation else None
        self.arguments, self._inputs = data, InputData(data["X"])
        self.has_client_ids = data.get("client_ids") is not None
        self.n_rows, self.n_columns = self._inputs.shape
        self.names = self._inputs.text_names
        if allowed_columns is not None:
            self.names = tuple(name for name in self.names if name in allowed_columns)
            self.n_columns = len(self.names)
            check_requirement(self.names, "Its table has none of its policy's allowed_columns.")

    def select_columns(self, names: Sequence[str]) -> InputData:
        """Return the columns ``names``, with missing values in those that the table lacks."""
        check_requirement(
            bool(names) == bool(self.names), "Either all tables have column names, or none has."
        )
        if not names:
            return self._inputs
        frame = nw.from_native(self.arguments["X"], eager_only=True)
        absent = [nw.lit(np.nan).alias(name) for name in names if name not in self.names]
        return InputData(frame.with_columns(absent)[list(names)].to_native())

    def compute_fingerprint(self, names: Sequence[str], config: DataLoadingConfig) -> str:
        """Return a hash of the values that ``config`` reads, whatever the order of the rows.

        They are hashed before conversion. Otherwise the declarations could select a few rows, and
        a rejection would reveal whether those have changed.
        """
        inputs, indices = self.select_columns(names), range(len(names) or self.n_columns)
        used: Iterable[Any] = indices if config.used_columns is None else dict(config.used_columns)
        hashes = np.zeros(self.n_rows, np.uint64)
        if inputs.is_sparse and config.used_columns is None:
            table = inputs.read_table(inputs.infer_columns(set()))
            hashes, used = hash_table_rows(table, slice(None), hashes), ()
        columns = [inputs.get_raw_column(inputs.get_index(key, "A Feature")).values for key in used]
        for name in ("y", "sample_weight", "client_ids"):
            if (values := self.arguments.get(name)) is not None:
                columns += list(_convert_to_matrix(values, self.n_rows).T)
        for column in columns:
            hashes = mix_bits(hashes + _hash_values(column))
        suffix = self.validation.compute_fingerprint(names, config) if self.validation else ""
        return hashlib.sha256(np.sort(hashes).tobytes() + suffix.encode()).hexdigest()

    def read_dataset(
        self, names: Sequence[str], config: DataLoadingConfig, training: ClientDataset | None = None
    ) -> ClientDataset:
        """Validation rows are read in the columns of the ``training`` rows."""
        check_requirement(
            self.has_client_ids or not config.hides_row_count,
            "Its loader returns no client_ids, so privacy_unit='client' would protect the whole "
            "site as one client, and the model would learn nothing. Return client_ids from the "
            "loader, or set privacy_unit='row' if each person has one row.",
        )
        inputs, arguments = self.select_columns(names), dict(self.arguments)
        for column in [*config.categorical, *(name for name, _ in config.used_columns or ())]:
            exists = column in names if isinstance(column, str) else column < inputs.shape[1]
            check_requirement(exists, f"Its table has no column {column!r}.")
        if not self.has_client_ids:
            arguments["client_ids"] = np.zeros(self.n_rows, int)
        try:
            dataset = load_client_dataset(inputs, arguments, config, training, is_one_site=True)
        except (TypeError, ValueError) as error:
            # The error may quote a value, so only a name that the coordinator gave is passed on.
            for label in [*map(repr, names), *map(str, range(inputs.shape[1]))]:
                if str(error).startswith(f"Column {label} ") and not config.is_private:
                    reason = f"Its column {label} has values of the wrong type. See its own log."
                    raise RejectionError(reason) from error
            raise
        check_requirement(
            config.is_private or dataset.data.get_weights().mean() >= _MIN_MEAN_WEIGHT,
            "Its weights average below 1/2, but must be row counts.",
        )
        if self.validation is None:
            return dataset
        return replace(dataset, validation=self.validation.read_dataset(names, config, dataset))
