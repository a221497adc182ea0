"""Store every total on disk, so that a fit can resume without repeating a query.

The server is deterministic given the totals. A resumed run therefore replays them to where it
stopped, unfinished trees included, and under privacy it spends no budget twice.
"""

import hashlib
import math
import shutil
import zlib
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.imports import import_extra
from sgbt.federated.aggregator import Aggregator
from sgbt.federated.messages import ClippedRequest, DataLoadingConfig, Query
from sgbt.federated.protocol import QueryEncoder
from sgbt.federated.server.conflicts import check_category_spellings
from sgbt.federated.server.session import ServerSession, record_releases
from sgbt.privacy.ledger import PrivacyAccountant, PrivacyReport
from sgbt.serialization import model_schema
from sgbt.serialization.conversion import pack_record, unpack_record
from sgbt.serialization.encoding import decode_struct, encode_struct, translate_decoding_errors
from sgbt.serialization.files import read_document, write_atomically, write_document

# Below this fraction of the planned budget, the noise would have to more than double.
_MIN_BUDGET_FRACTION = 0.25


class RunRecord(model_schema.Record):
    """What a resumed run must share with the first."""

    settings: str  # A digest.
    seed: int
    run_id: str
    sites: tuple[str, ...]
    columns: tuple[str, ...]
    n_rows: int
    n_clients: int


class CheckpointStore:
    """The files in an output directory. As a context manager, it locks the directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._releases: list[model_schema.Release] = []
        (directory / "totals").mkdir(parents=True, exist_ok=True, mode=0o700)

    def __enter__(self) -> Self:
        # Two coordinators in one directory would each spend the whole privacy budget.
        self._lock = import_extra("filelock", "flower").FileLock(self.directory / "lock")
        try:
            self._lock.acquire(blocking=False)
        except TimeoutError:
            raise RuntimeError(f"Another training is running in {self.directory}.") from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def read_run(self, settings_digest: str) -> RunRecord | None:
        """Return the stored run, if it has a total or has spent budget, and check its settings."""
        if not any((self.directory / name).exists() for name in ("totals/0", "ledger.json")):
            return None
        run = self._read_record("training", RunRecord)
        if run is None or run.settings != settings_digest:
            raise self.create_mismatch_error("other settings")
        return run

    def write_run(self, run: RunRecord) -> None:
        self._write_record("training", run)

    def discard_totals(self) -> None:
        shutil.rmtree(self.directory / "totals")

    def read_ledger(self) -> PrivacyReport | None:
        struct = self._read_record("ledger", model_schema.PrivacyReport)
        return None if struct is None else unpack_record(struct)

    def write_ledger(self, report: PrivacyReport) -> None:
        # Releases are only appended, so each is packed once.
        self._releases += pack_record(report.releases[len(self._releases) :])
        struct = pack_record(replace(report, releases=()))
        self._write_record("ledger", msgspec.structs.replace(struct, releases=self._releases))

    def read_total(self, round_index: int, query_digest: bytes) -> Array | None:
        path = self.directory / "totals" / str(round_index)
        if not path.exists():
            return None
        content = path.read_bytes()
        if not content.startswith(query_digest):
            raise self.create_mismatch_error("other settings or another version of sgbt")
        try:
            values = zlib.decompress(content.removeprefix(query_digest))
        except zlib.error as error:
            raise ValueError(f"{path} is invalid: {error}.") from None
        return np.frombuffer(values, "<i8").astype(np.int64)

    def write_total(self, round_index: int, query_digest: bytes, total: Array) -> None:
        content = query_digest + zlib.compress(total.astype("<i8").tobytes(), level=1)
        write_atomically(self.directory / "totals" / str(round_index), content)

    def create_mismatch_error(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.directory} holds a training with {difference}. Restore them to resume it, or "
            "use a new directory, which spends any privacy budget again."
        )

    def _read_record(self, name: str, struct_type: type) -> Any:
        path = self.directory / f"{name}.json"
        if not path.exists():
            return None
        content = read_document(path, f"sgbt {name}")
        with translate_decoding_errors(str(path)):
            return decode_struct(content, struct_type)

    def _write_record(self, name: str, struct: model_schema.Record) -> None:
        write_document(self.directory / f"{name}.json", f"sgbt {name}", encode_struct(struct))


class CheckpointedSession(ServerSession):
    """``accountant`` holds the planned releases, and the stored ledger every actual attempt."""

    def __init__(
        self, aggregator: Aggregator, loading_config: DataLoadingConfig, store: CheckpointStore
    ) -> None:
        super().__init__(aggregator, loading_config)
        self._store, self._encoder = store, QueryEncoder()
        self._attempts: PrivacyAccountant | None = None
        self._has_sent_categories = False

    @property
    def privacy_report(self) -> PrivacyReport | None:
        return None if self._attempts is None else self._attempts.report

    def _send_query(self, query: Query, cohort: Array | None, starts_pass: bool) -> Array:
        planned_budget = 0.0
        if self.accountant is not None:
            if self._attempts is None:
                self._attempts = copy(self.accountant)
                self._attempts.report = self._store.read_ledger() or self.accountant.report
                # The stored report includes the budget of the model that its run started from.
                if not math.isclose(self._attempts.report.mu, self.accountant.report.mu):
                    raise self._store.create_mismatch_error("another initial model for warm_start")
            planned_budget = self.accountant.remaining_budget
            record_releases(self.accountant, query.requests, starts_pass)
        digest = hashlib.sha256(self._encoder.encode_query(query)).digest()
        total = self._store.read_total(len(self.history), digest)
        self.is_replaying = total is not None
        has_categories = bool(query.config and any(c.levels for c in query.config.schema.columns))
        if total is None:
            if has_categories and not self._has_sent_categories and self.accountant is None:
                assert query.config is not None
                check_category_spellings(self.aggregator, query.config.schema)
            total = self.aggregator.aggregate_with_retries(
                lambda: self._record_attempt(query, planned_budget)
            )
            self._store.write_total(len(self.history), digest, total)
        self._has_sent_categories |= has_categories
        return total

    def _record_attempt(self, query: Query, planned_budget: float) -> Query:
        """Add an attempt to the stored ledger, with more noise if failed ones used up budget."""
        attempts = self._attempts
        if attempts is None:
            return query
        site_fraction = (attempts.mu_per_site / attempts.mu) ** 2
        self.aggregator.planned_budget = attempts.remaining_budget * site_fraction
        if query.compute_noise_stddevs() is None:
            return query
        if attempts.remaining_budget < planned_budget * _MIN_BUDGET_FRACTION:
            raise RuntimeError(
                "Unanswered queries have used up the privacy budget. The finished trees are in "
                f"{self._store.directory / 'model.json'}."
            )
        factor = math.sqrt(max(1.0, planned_budget / attempts.remaining_budget))
        requests = tuple(
            replace(request, noise_stddev=request.noise_stddev * factor)
            if isinstance(request, ClippedRequest) and request.noise_stddev
            else request
            for request in query.requests
        )
        record_releases(attempts, requests, starts_pass=True)
        self._store.write_ledger(attempts.report)
        return replace(query, requests=requests)
