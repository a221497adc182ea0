"""Clients that are all in this process, and respond in batches."""

import secrets
import threading
from collections.abc import Sequence
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.parallel import ThreadPool
from sgbt.data.input_data import InputData
from sgbt.data.table import Column
from sgbt.data.validation import warn_of_outliers
from sgbt.federated.aggregator import Aggregator
from sgbt.federated.client.dataset import ClientDataset, load_client_dataset
from sgbt.federated.client.worker import ClientWorker
from sgbt.federated.messages import DataLoadingConfig, Query
from sgbt.federated.settings import FederatedSettings
from sgbt.privacy.noise import create_byte_source, draw_rounded_gaussian

# A batch is large enough to hide NumPy's overhead per call, and bounds the temporary arrays.
_ROWS_PER_BATCH = 2**17


class SimulatedAggregator(Aggregator):
    """Clients whose rows are all in memory. A federated estimator's ``fit`` creates one.

    Parameters
    ----------
    X, y, sample_weight, client_ids, X_val, y_val, client_ids_val
        As in `sgbt.FederatedGBDTRegressor.fit`.
    """

    validation: SimulatedAggregator | None

    def __init__(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        client_ids: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        client_ids_val: Any = None,
    ) -> None:
        if (X_val is None) != (y_val is None) or (X_val is None and client_ids_val is not None):
            raise ValueError("X_val and y_val must be given together, also for client_ids_val.")
        self.fit_arguments = {"X": X, "y": y, "sample_weight": sample_weight}
        self.fit_arguments |= {"client_ids": client_ids, "client_ids_val": client_ids_val}
        self.fit_arguments |= {"X_val": X_val, "y_val": y_val}
        self.rows_are_clients = client_ids is None
        self.local_inputs = [InputData(X)]
        if X_val is not None:
            self.validation = type(self)(X_val, y_val, client_ids=client_ids_val)
            self.local_inputs += self.validation.local_inputs

    def check_settings(self, settings: FederatedSettings, output_directory: Path | None) -> None:
        if output_directory is not None:
            raise ValueError(
                "output_directory holds the checkpoints of real sites, and a simulation has none. "
                "Leave it at None, and call save_model."
            )

    def connect_clients(
        self,
        settings: FederatedSettings,
        loading_config: DataLoadingConfig,
        thread_pool: ThreadPool,
        site_names: Sequence[str] = (),
    ) -> None:
        self._load_clients(loading_config, thread_pool, None)
        self._random_bytes = create_byte_source(settings.noise_seed)
        loss, data = settings.target.regression_loss, self.dataset.data
        if not (loading_config.is_private or loss is None):
            warn_of_outliers(data, loss, "y")
        if self.validation is not None and settings.val_cohort_size != 0:
            self.validation._load_clients(loading_config, thread_pool, self.dataset)

    def aggregate_query(self, query: Query, cohort: Array | None) -> Array:
        in_cohort = None
        if cohort is not None:
            in_cohort = np.zeros(self.n_clients, dtype=bool)
            in_cohort[cohort] = True
        total, lock = np.zeros(query.size, dtype=np.int64), threading.Lock()

        def add_response(batch: tuple[slice, ClientWorker]) -> None:
            clients, worker = batch
            response = worker.handle_query(query, None if in_cohort is None else in_cohort[clients])
            with lock:
                np.add(total, response, out=total)

        self._thread_pool.map(add_response, self._batches)
        noise = query.compute_noise_stddevs()
        return total if noise is None else total + draw_rounded_gaussian(noise, self._random_bytes)

    def restore_spellings(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        if self._is_private:
            return columns
        pairs = zip(columns, self.dataset.schema.columns, strict=True)
        return tuple(column.copy_spellings(column, local) for column, local in pairs)

    def _load_clients(
        self, config: DataLoadingConfig, thread_pool: ThreadPool, training: ClientDataset | None
    ) -> None:
        """Load the rows in batches. Validation clients get the ``training`` rows."""
        inputs, arguments = self.local_inputs[0], self.fit_arguments
        self._is_private, self._thread_pool = config.is_private, thread_pool
        self.dataset = dataset = load_client_dataset(inputs, arguments, config, training)
        self.n_clients, self.n_rows = dataset.n_clients, inputs.shape[0]
        n_rows = len(dataset.client_indices)
        # An even number of batches balances two threads.
        n_batches = 1 if n_rows < _ROWS_PER_BATCH // 2 else 2 * -(-n_rows // (2 * _ROWS_PER_BATCH))
        first_clients = dataset.client_indices[np.arange(1, n_batches) * n_rows // n_batches]
        boundaries = np.unique([0, *first_clients, self.n_clients]).tolist()
        tag_key = secrets.token_bytes()
        self._batches = [
            (clients, ClientWorker(dataset.take_clients(clients), tag_key))
            for clients in starmap(slice, pairwise(boundaries))
        ]
