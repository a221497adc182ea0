"""Compute a site's exact responses, and keep its binned rows and margins between queries."""

from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.dataset import Dataset
from sgbt.data.table import MatrixTable
from sgbt.federated.client.dataset import ClientDataset
from sgbt.federated.client.worker import ClientWorker
from sgbt.federated.messages import Query, Request, TreeRequest
from sgbt.federated.protocol import Lookup


def _add_placeholder(dataset: ClientDataset) -> ClientDataset:
    """A worker without rows accepts any request, so a row of weight 0 takes their place."""
    dataset = replace(
        dataset, validation=dataset.validation and _add_placeholder(dataset.validation)
    )
    if len((data := dataset.data).rows):
        return dataset
    index, y = np.zeros(1, np.int32), np.zeros((1, *data.y.shape[1:]), data.y.dtype)
    table = MatrixTable(np.ones((1, data.table.shape[1])))
    return replace(
        dataset, data=Dataset(table, index, y, np.zeros(1)), client_indices=index, positions=None
    )


class Responder:
    """Whether a malformed private request fails here does not depend on the rows."""

    def __init__(self, dataset: ClientDataset) -> None:
        self.dataset, self._source = dataset, _add_placeholder(dataset)
        self._reset_worker()

    def compute_response(self, query: Query, tag_key: bytes) -> Array:
        return np.concatenate(
            [self._handle_request(query, request, tag_key) for request in query.requests]
        )

    def find_values(self, lookups: tuple[Lookup, ...]) -> Array:
        """Return 1 for each value that the site holds, and 0 for the others."""
        schema = self.dataset.schema

        def is_held(lookup: Lookup) -> bool:
            if lookup.field == "class":
                return lookup.value in schema.classes
            column = schema.columns[lookup.column]
            return lookup.value in (column.codes if lookup.field == "category" else [column.kind])

        return np.array(list(map(is_held, lookups)), np.int64)

    def _reset_worker(self) -> None:
        self._worker = ClientWorker(self._source)
        self._depths: dict[int, int] = {}

    def _handle_request(self, query: Query, request: Request, tag_key: bytes) -> Array:
        if isinstance(request, TreeRequest):
            # The worker's stored paths only grow, and longer ones fail if any row went right.
            if request.structure.depth < self._depths.get(request.iteration, 0):
                self._reset_worker()
            self._depths[request.iteration] = request.structure.depth
        worker = ClientWorker(self._source, tag_key) if tag_key else self._worker
        response = worker.handle_query(replace(query, requests=(request,)))
        # Entries beyond the size would get the noise of the next request.
        if len(response) != request.size:
            raise ValueError(f"A {type(request).__name__} has an inconsistent size.")
        return response
