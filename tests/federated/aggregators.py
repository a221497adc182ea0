"""Aggregators that expose the messages between the server and the clients."""

import numpy as np

from sgbt.federated.client.worker import ClientWorker
from sgbt.federated.messages import RowStatisticRequest
from sgbt.federated.protocol import QueryEncoder, decode_query
from sgbt.federated.simulation import SimulatedAggregator


class StatelessAggregator(SimulatedAggregator):
    """Separate clients that keep no state, and receive each query in full as bytes."""

    def compute_responses(self, query, cohort):
        received = decode_query(QueryEncoder().encode_query(query), {})
        clients = range(self.n_clients) if cohort is None else cohort
        datasets = [self.dataset.take_clients(slice(index, index + 1)) for index in clients]
        return np.array([ClientWorker(dataset).handle_query(received) for dataset in datasets])

    def aggregate_query(self, query, cohort):
        return self.compute_responses(query, cohort).sum(axis=0)


def record_queries(monkeypatch, includes_calibration=True):
    """Return a list that receives (query, cohort, total) for each exchange of later simulations."""
    log, aggregate_query = [], SimulatedAggregator.aggregate_query

    def record_query(self, query, cohort):
        total = aggregate_query(self, query, cohort)
        if includes_calibration or not isinstance(query.requests[0], RowStatisticRequest):
            log.append((query, cohort, total.copy()))
        return total

    monkeypatch.setattr(SimulatedAggregator, "aggregate_query", record_query)
    return log
