"""The coordinator's side of secure aggregation: masks cancel only if every listed site responds.

An exact total without one site, compared with one that includes it, would reveal that site's data.
So an absent site is awaited, and only a private run, with its noisy totals, goes on without it.
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sgbt._utils import constraints
from sgbt._utils.arrays import Array
from sgbt._utils.parallel import ThreadPool
from sgbt.federated.aggregator import Aggregator
from sgbt.federated.messages import DataLoadingConfig, Query
from sgbt.federated.protocol import (
    Call,
    Lookup,
    Participant,
    QueryEncoder,
    Reply,
    decode_message,
    encode_message,
)
from sgbt.federated.server.columns import choose_columns
from sgbt.federated.server.membership import SiteSearch, describe_refusal
from sgbt.federated.settings import FederatedSettings
from sgbt.federated.transports import Transport
from sgbt.privacy.masking import SECRET_WORDS

type _Payloads = Mapping[int, bytes]

_logger = logging.getLogger(__name__)
# A site that fails this often on one query is unlikely to recover.
_MAX_ATTEMPTS = 5
# Initialization and calibration take up to 30 exchanges, and a private fit up to 80 in all.
_MIN_EXCHANGES = 80


class SecureAggregator(Aggregator):
    """Real sites, of whose responses the coordinator sees only the total.

    Parameters
    ----------
    transport : Transport
        Carries bytes to the sites and back.
    n_sites : int
        The number of sites. All of them respond to every query.
    timeout : float, default=600
        Seconds to wait for a response, and then for an absent site to return. After that, a
        private run goes on without the site if the others' ``min_sites`` allow it.
    honest_sites : int, default=None
        Under privacy, the guarantee holds while this many sites keep their share of the noise
        secret. By default all but one, because a site knows its own share, or fewer if a site's
        policy requires it.
    is_masked : bool, default=True
        Whether sites mask their responses. Otherwise the coordinator sees each site's sums.
    max_exchanges : int, default=None
        For a slow transport, the number of exchanges in which a fit should finish. It sets the
        estimator's ``pipelined`` and ``n_estimators``, if they are "auto".
    site_names : list of str, default=None
        The sites that take part. It is needed only if more than ``n_sites`` sites are online.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        n_sites: int,
        timeout: float = 600.0,
        honest_sites: int | None = None,
        is_masked: bool = True,
        max_exchanges: int | None = None,
        site_names: Sequence[str] | None = None,
    ) -> None:
        constraints.make_integer_range(1).check_value("n_sites", n_sites)
        constraints.POSITIVE.check_value("timeout", timeout)
        site_counts = constraints.NONE | constraints.make_integer_range(1, n_sites)
        site_counts.check_value("honest_sites", honest_sites)
        exchange_counts = constraints.NONE | constraints.make_integer_range(_MIN_EXCHANGES)
        exchange_counts.check_value("max_exchanges", max_exchanges)
        self._requested_names = tuple(site_names or ())
        if site_names is not None and (
            isinstance(site_names, str) or len({*site_names}) != n_sites
        ):
            raise ValueError(f"site_names must list n_sites={n_sites} names, got {site_names!r}.")
        self.n_sites, self.max_exchanges = n_sites, max_exchanges
        self._transport, self._timeout, self._is_masked = transport, timeout, is_masked
        self._honest_sites, self._n_calls = honest_sites, 0

    def check_settings(self, settings: FederatedSettings, output_directory: Path | None) -> None:
        if output_directory is None:
            raise ValueError(
                "Real sites need an output_directory, where each query is recorded before it is "
                "sent, so that an interrupted fit resumes without spending its budget again."
            )
        if settings.cohort_size is not None or settings.leaf_nodes_reduction_factor != 1:
            raise ValueError(
                "cohort_size and leaf_nodes_reduction_factor are for simulation. On real sites, "
                "totals over different cohorts would reveal single sites, so all take part."
            )
        if settings.noise_seed is not None:
            raise ValueError("noise_seed is for simulation. Real sites always draw secure noise.")

    def connect_clients(
        self,
        settings: FederatedSettings,
        loading_config: DataLoadingConfig,
        thread_pool: ThreadPool,
        site_names: Sequence[str] = (),
    ) -> None:
        self.site_names = self._requested_names or tuple(site_names)
        self._loading_config, self._n_expected_sites = loading_config, self.n_sites
        self.planned_budget = 0.0
        self._reset_connection()
        self._exchange_keys(may_drop_sites=bool(site_names) and loading_config.is_private)
        sites = list(self._members.values())
        self.column_names = choose_columns(sites, settings, self.column_names)
        payloads = self._send_until_complete("count", self._create_empty_query)
        self.n_rows, self.n_clients = self._sum_payloads(payloads, 2).tolist()

    def aggregate_query(self, query: Query, cohort: Array | None) -> Array:
        assert cohort is None, "Totals over different cohorts would reveal single sites."
        return self.aggregate_with_retries(lambda: query)

    def aggregate_with_retries(self, prepare_query: Callable[[], Query]) -> Array:
        queries: list[Query] = []

        def prepare_attempt() -> Query:
            queries.append(prepare_query())
            return queries[-1]

        payloads = self._send_until_complete("query", prepare_attempt)
        return self._sum_payloads(payloads, queries[-1].size)

    def find_holders(self, lookups: Sequence[Lookup]) -> list[list[str]]:
        holders: list[list[str]] = [[] for _ in lookups]
        if lookups:
            payloads = self._send_until_complete("lookup", self._create_empty_query, tuple(lookups))
            for node, site in self._members.items():
                for index in self._sum_payloads({node: payloads[node]}, len(lookups)).nonzero()[0]:
                    holders[index].append(site.name)
        return holders

    def deliver_model(self, content: bytes) -> None:
        pending, cause = set(self.site_names), ""
        try:
            for is_retry in (False, True):
                if is_retry:
                    self._exchange_keys(may_drop_sites=True)
                for node in self._send_call("model", content):
                    pending.discard(self._members[node].name)
                if not pending:
                    return
        except (TimeoutError, ValueError) as error:
            cause = f" {error}"
        # The model is finished and saved, so this is no reason to fail the fit.
        warnings.warn(
            f"The sites {sorted(pending)} have not confirmed that they have the model. Run again "
            f"with the same output directory, which spends no budget, or send them model.json."
            f"{cause}",
            stacklevel=2,
        )

    def _create_empty_query(self) -> Query:
        return Query(self._loading_config, requests=())

    def _reset_connection(self) -> None:
        """Forget everything that the sites were told, since one of them may have lost it."""
        self._members: dict[int, Reply] = {}
        self._padded_secret, self._encoder = b"", QueryEncoder()

    def _send_until_complete(
        self,
        kind: Literal["count", "lookup", "query"],
        prepare_query: Callable[[], Query],
        lookups: tuple[Lookup, ...] = (),
    ) -> _Payloads:
        for _ in range(_MAX_ATTEMPTS):
            if not self._members:
                self._exchange_keys(kind == "query" and self._loading_config.is_private)
            query, payloads = prepare_query(), None
            if query.needs_tag_key and not self._padded_secret:
                payload = self._encoder.encode_query(self._create_empty_query())
                shares = self._send_call("secret", payload)
                if len(shares) == len(self._members):
                    total = self._sum_payloads(shares, SECRET_WORDS * len(shares))
                    self._padded_secret = total.astype("<i8").tobytes()
                else:
                    payloads = shares
            if payloads is None:
                secret = self._padded_secret if query.needs_tag_key else b""
                payload = self._encoder.encode_query(query)
                payloads = self._send_call(kind, payload, padded_secret=secret, lookups=lookups)
            absent = [site.name for node, site in self._members.items() if node not in payloads]
            if not absent:
                return payloads
            _logger.warning("No response from %s. Waiting for all sites to return.", absent)
            self._reset_connection()
        raise TimeoutError(f"The sites {absent} failed to answer one query {_MAX_ATTEMPTS} times.")

    def _count_honest_sites(self) -> int:
        n_sites = len(self._members)
        if not self._is_masked:
            return 1
        if self._honest_sites is not None:
            # The sites that left may all have been honest ones.
            return max(1, self._honest_sites - (self.n_sites - n_sites))
        limits = [site.max_colluding_sites for site in self._members.values()]
        return max(1, n_sites - max(1, *(n_sites if limit is None else limit for limit in limits)))

    def _send_call(self, kind: Any, payload: bytes, **fields: Any) -> _Payloads:
        """Return the payloads of the sites that respond. Raise a ValueError if one refuses."""
        self._n_calls += 1
        sites = self._members
        call = Call(
            kind=kind,
            run_id=self.run_id,
            sequence_number=self._n_calls,
            participants=tuple(
                Participant(site.name, site.key, site.signature) for site in sites.values()
            ),
            columns=self.column_names,
            is_masked=self._is_masked,
            honest_sites=self._count_honest_sites(),
            planned_budget=self.planned_budget,
            **fields,
        )
        message, payloads = encode_message(call, payload), {}
        replies = self._transport.send_message(list(sites), message, self._timeout)
        for node, content in replies.items():
            try:
                reply, response = decode_message(content, Reply)
            except ValueError as error:
                sender = f"The site {sites[node].name!r}"
                raise ValueError(f"{sender} sent an unusable reply. {error}") from None
            if reply.status == "refused":
                raise ValueError(describe_refusal(sites[node].name, reply))
            if reply.status == "ok":
                payloads[node] = response
        return payloads

    def _sum_payloads(self, payloads: _Payloads, size: int) -> Array:
        total = np.zeros(size, dtype=np.int64)
        for node, payload in payloads.items():
            if len(payload) != total.nbytes:
                sender = f"The site {self._members[node].name!r}"
                raise ValueError(f"{sender} sent {len(payload):,} bytes, not {total.nbytes:,}.")
            total += np.frombuffer(payload, "<i8")
        return total

    def _exchange_keys(self, may_drop_sites: bool) -> None:
        """Wait for all sites, and have each generate a new key."""
        search = SiteSearch(self._transport, self._n_expected_sites, self.site_names)
        members = search.wait_for_sites(self._timeout)
        names = tuple(site.name for site in members.values())
        if len(members) < self._n_expected_sites:
            min_sites = max((site.min_sites for site in members.values()), default=1)
            if not may_drop_sites or len(members) < min_sites:
                raise search.create_timeout_error(self._timeout)
            warnings.warn(
                f"The sites {sorted({*self.site_names} - {*names})} have been offline for "
                f"{self._timeout:g} seconds, so the run goes on with {list(names)}.",
                stacklevel=2,
            )
        self.site_names, self._members, self._n_expected_sites = names, members, len(members)
