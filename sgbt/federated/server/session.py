"""The server's connection to the clients. It records every exchange and its privacy cost."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sgbt._utils.arrays import Array
from sgbt.federated import messages
from sgbt.federated.aggregator import Aggregator
from sgbt.federated.messages import ClippedRequest, DataLoadingConfig, Query, Request
from sgbt.privacy.ledger import PrivacyAccountant, PrivacyReport
from sgbt.tree.structure import Tree

# Yields requests, is sent their totals, and returns its result.
type SubProtocol[Result] = Generator[Request, Array, Result]


def record_releases(
    accountant: PrivacyAccountant, requests: Sequence[Request], starts_pass: bool
) -> None:
    """Charge ``requests`` to the budget. Raise a RuntimeError if one would leak without noise."""
    releases = []
    for request in requests:
        if isinstance(request, ClippedRequest) and request.clipping_bound and request.noise_stddev:
            releases.append((request.purpose, request.clipping_bound, request.noise_stddev))
        elif not request.is_public:
            raise RuntimeError(f"A {type(request).__name__} was not sent, as it has no noise.")
    if releases:
        accountant.record_releases(releases, starts_pass)


@dataclass
class ServerSession:
    """Each query carries the current ``config``, and the ``trees`` finished since its chain."""

    aggregator: Aggregator
    loading_config: DataLoadingConfig
    accountant: PrivacyAccountant | None = None
    config: messages.TrainingConfig | None = None
    trees: tuple[Tree, ...] = ()
    history: list[dict[str, Any]] = field(default_factory=list)
    is_replaying: bool = False  # Whether the last total came from a checkpoint.

    @property
    def privacy_report(self) -> PrivacyReport | None:
        """The guarantee, with every release so far."""
        return None if self.accountant is None else self.accountant.report

    def run_round(
        self,
        requests: Sequence[Request],
        cohort: Array | None = None,
        starts_pass: bool = True,
        **record: Any,
    ) -> list[Array]:
        """Return the total of each request, from one exchange. ``record`` goes into the history.

        ``starts_pass`` is False only if ``cohort`` shares no client with the others of its pass.
        """
        query = Query(self.loading_config, tuple(requests), self.config, self.trees)
        total = self._send_query(query, cohort, starts_pass)
        cohort_size = self.aggregator.n_clients if cohort is None else len(cohort)
        defaults = {"stage": "set-up", "cohort_size": cohort_size, "clipping_bound": None}
        self.history.append(defaults | {"bytes_per_client": total.nbytes} | record)
        return query.split_total(total)

    def run_subprotocols(
        self, subprotocols: dict[Any, SubProtocol[Any]], **record: Any
    ) -> dict[Any, Any]:
        """Run all subprotocols concurrently, so that they share their exchanges."""
        results = {}
        totals: dict[Any, Any] = dict.fromkeys(subprotocols)
        while True:
            requests = {}
            for key, total in totals.items():
                try:
                    requests[key] = subprotocols[key].send(total)
                except StopIteration as stop:
                    results[key] = stop.value
            if not requests:
                return results
            totals = dict(
                zip(requests, self.run_round(list(requests.values()), **record), strict=True)
            )

    def _send_query(self, query: Query, cohort: Array | None, starts_pass: bool) -> Array:
        if self.accountant is not None:
            record_releases(self.accountant, query.requests, starts_pass)
        return self.aggregator.aggregate_query(query, cohort)
