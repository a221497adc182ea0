"""Run one federated fit: connect the clients, agree on a schema, and call the algorithm."""

import json
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import RandomStreams
from sgbt.boosting.callbacks import IterationEvent, ProgressReporter
from sgbt.federated.aggregator import Aggregator
from sgbt.federated.algorithms.private_additive import fit_private_additive_model
from sgbt.federated.algorithms.private_greedy import fit_private_greedy_model
from sgbt.federated.algorithms.standard import fit_standard_model
from sgbt.federated.messages import DataLoadingConfig, DatasetSchema
from sgbt.federated.server.categories import learn_schema
from sgbt.federated.server.checkpoint import CheckpointedSession, CheckpointStore, RunRecord
from sgbt.federated.server.conflicts import SiteConflictError
from sgbt.federated.server.evaluation import evaluate_model
from sgbt.federated.server.job import TrainingJob
from sgbt.federated.server.session import ServerSession
from sgbt.federated.settings import AlgorithmName, FederatedSettings
from sgbt.losses import Loss
from sgbt.model.ensemble import Chain, Model
from sgbt.privacy.ledger import PrivacyAccountant, PrivacyReport
from sgbt.serialization.files import write_atomically
from sgbt.uncertainty.calibration import CalibratedModel, Calibration

_ALGORITHMS: dict[AlgorithmName, Callable[[TrainingJob], CalibratedModel]] = {
    "standard": fit_standard_model,
    "greedy": fit_private_greedy_model,
    "additive": fit_private_additive_model,
}
# The default delta is at most this, and far below 1 / n_units, at which one unit could be exposed.
_MAX_DEFAULT_DELTA, _DELTA_TIMES_UNITS = 1e-6, 0.01
# Units times mu: the largest possible total, in multiples of the noise of a single release.
_MIN_USEFUL_SIGNAL_TO_NOISE_RATIO = 15.0
# Writing model.json takes linear time, so fast runs skip trees. The totals hold those too.
_SAVE_INTERVAL_PER_SAVE_DURATION = 20


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    output_directory: Path
    settings_digest: str
    # Writes a model file with these fitted attributes.
    save_snapshot: Callable[[dict[str, Any], Path], None]


@dataclass(kw_only=True)
class Coordinator:
    """``initial_model``, its column names and its report are those that a warm start continues."""

    aggregator: Aggregator
    settings: FederatedSettings
    seed: int
    initial_model: Model | None
    initial_names: tuple[str, ...] = ()
    initial_report: PrivacyReport | None
    initial_validation_fraction: float = 0.0
    checkpoint: CheckpointOptions | None

    @contextmanager
    def open_session(self) -> Iterator[DatasetSchema]:
        """Connect the clients, and yield their schema. `fit_model` runs inside this context."""
        aggregator, settings, checkpoint = self.aggregator, self.settings, self.checkpoint
        aggregator.check_settings(settings, checkpoint.output_directory if checkpoint else None)
        self._validation = None if settings.val_cohort_size == 0 else aggregator.validation
        settings.check_privacy(
            self._validation is not None,
            self.initial_model is not None and self.initial_report is None,
        )
        loading_config = settings.create_loading_config(self.initial_model)
        self._n_sites = aggregator.n_sites
        with ThreadPool(settings.n_jobs) as thread_pool:
            if checkpoint is None:
                aggregator.connect_clients(settings, loading_config, thread_pool)
                yield self._discover_schema(ServerSession(aggregator, loading_config))
                return
            with CheckpointStore(checkpoint.output_directory) as store:
                self._connect_sites(store, checkpoint.settings_digest, loading_config, thread_pool)
                session = CheckpointedSession(aggregator, loading_config, store)
                try:
                    yield self._discover_schema(session)
                except SiteConflictError:
                    store.discard_totals()
                    raise

    def _connect_sites(
        self,
        store: CheckpointStore,
        settings_digest: str,
        loading_config: DataLoadingConfig,
        thread_pool: ThreadPool,
    ) -> None:
        """Connect the sites of a new run and store it, or those of the stored run and check it."""
        aggregator, run = self.aggregator, store.read_run(settings_digest)
        if run is None:
            aggregator.run_id, aggregator.column_names = secrets.token_hex(16), self.initial_names
            aggregator.connect_clients(self.settings, loading_config, thread_pool)
            names = aggregator.site_names, aggregator.column_names
            sizes = aggregator.n_rows, aggregator.n_clients
            store.write_run(
                RunRecord(settings_digest, self.seed, aggregator.run_id, *names, *sizes)
            )
            return
        other_sites_error = store.create_mismatch_error(f"the sites {list(run.sites)}")
        self.seed, self._n_sites = run.seed, len(run.sites)
        min_sites = 1 if loading_config.is_private else self._n_sites
        if not min_sites <= aggregator.n_sites <= self._n_sites:
            raise other_sites_error
        aggregator.run_id, aggregator.column_names = run.run_id, run.columns
        aggregator.connect_clients(self.settings, loading_config, thread_pool, run.sites)
        if not set(aggregator.site_names) <= set(run.sites):
            raise other_sites_error
        has_same_sizes = (aggregator.n_rows, aggregator.n_clients) == (run.n_rows, run.n_clients)
        if aggregator.site_names == run.sites and not has_same_sizes:
            raise store.create_mismatch_error("other rows at its sites")
        # The stored queries follow from the original sizes, also after a site has left.
        aggregator.n_rows, aggregator.n_clients = run.n_rows, run.n_clients

    def fit_model(
        self, schema: DatasetSchema, loss: Loss, progress: ProgressReporter
    ) -> dict[str, Any]:
        """Train, and return the estimator's fitted attributes."""
        session, next_save_time = self._session, 0.0
        unsaved_event: IterationEvent | None = None

        def collect_attributes(model: Model, calibration: Calibration) -> dict[str, Any]:
            return {
                "calibration_": calibration,
                "model_": replace(model, columns=self.aggregator.restore_spellings(model.columns)),
                "privacy_report_": session.privacy_report,
                # Copied, because validation metrics are added to a record later.
                "history_": [dict(record) for record in session.history],
                "n_rounds_": len(session.history),
            }

        def build_snapshot(chain: Chain, history: Any = None) -> dict[str, Any]:
            return collect_attributes(job.create_model(chain), Calibration())

        def save_checkpoint(event: IterationEvent) -> None:
            nonlocal next_save_time, unsaved_event
            unsaved_event = event
            # A replayed tree adds nothing to the file.
            if not session.is_replaying and (start := time.monotonic()) >= next_save_time:
                self._save_model(build_snapshot(event.get_chain()))
                interval = _SAVE_INTERVAL_PER_SAVE_DURATION * (time.monotonic() - start)
                next_save_time, unsaved_event = start + interval, None

        n_estimators = self.settings.n_estimators
        is_length_known = n_estimators != "auto" and session.accountant is None
        progress.begin_fit(1, int(n_estimators) if is_length_known else None, build_snapshot)
        validation_session = None
        if self._validation is not None:
            validation_session = ServerSession(self._validation, session.loading_config)
        job = TrainingJob(
            session=session,
            validation_session=validation_session,
            schema=schema,
            settings=self.settings,
            loss=loss,
            streams=RandomStreams(self.seed),
            initial_model=self.initial_model,
            initial_validation_fraction=self.initial_validation_fraction,
            callbacks=[save_checkpoint] * bool(self.checkpoint) + progress.create_callbacks(0),
        )
        try:
            fitted = _ALGORITHMS[self._algorithm](job)
        except BaseException:
            if unsaved_event is not None and not session.is_replaying:
                self._save_model(build_snapshot(unsaved_event.get_chain()))
            raise
        if path := self._save_model(
            attributes := collect_attributes(fitted.model, fitted.calibration)
        ):
            self.aggregator.deliver_model(path.read_bytes())
        progress.end_chain(0, fitted.model.n_iterations)
        return attributes

    def evaluate_model(
        self, schema: DatasetSchema, calibrated: CalibratedModel, confidence_level: float
    ) -> dict[str, Any]:
        """Return the metrics and, under privacy, what they cost."""
        results = evaluate_model(self._session, schema, calibrated, confidence_level)
        if (report := self._session.privacy_report) is not None:
            results |= {"epsilon": report.epsilon, "delta": report.delta}
        if self.checkpoint is not None:
            content = json.dumps(results, indent=2).encode()
            write_atomically(self.checkpoint.output_directory / "evaluation.json", content)
        return results

    def _save_model(self, attributes: dict[str, Any]) -> Path | None:
        if self.checkpoint is None:
            return None
        path = self.checkpoint.output_directory / "model.json"
        self.checkpoint.save_snapshot(attributes, path)
        return path

    def _discover_schema(self, session: ServerSession) -> DatasetSchema:
        n_clients, validation = self.aggregator.n_clients, self._validation
        self.settings.check_cohorts(n_clients, validation.n_clients if validation else None)
        self._algorithm = self.settings.select_algorithm(n_clients)
        self._session = session
        if self.settings.epsilon is not None:
            session.accountant = self._create_accountant(self.settings.epsilon)
        subprotocol = learn_schema(self.aggregator, names_only=session.accountant is not None)
        return session.run_subprotocols({0: subprotocol})[0]

    def _create_accountant(self, epsilon: float) -> PrivacyAccountant:
        aggregator, settings, previous = self.aggregator, self.settings, self.initial_report
        rows_are_units = settings.privacy_unit == "row" or aggregator.rows_are_clients
        n_units = aggregator.n_rows if rows_are_units else aggregator.n_clients
        if previous is not None and previous.units_are_rows != rows_are_units:
            units = ["clients", "single rows"]
            raise ValueError(
                f"warm_start=True continues a model that protects {units[previous.units_are_rows]}"
                f", but privacy_unit and client_ids now specify {units[rows_are_units]}."
            )
        max_sites = min(settings.max_sites_per_client or self._n_sites, self._n_sites)
        accountant = PrivacyAccountant(
            epsilon,
            settings.delta or min(_MAX_DEFAULT_DELTA, _DELTA_TIMES_UNITS / n_units),
            settings.privacy_unit,
            units_are_rows=rows_are_units,
            is_guaranteed=settings.noise_seed is None,
            previous_report=previous,
            sites_per_unit=1 if rows_are_units else int(max_sites),
        )
        if n_units * accountant.mu_per_site < _MIN_USEFUL_SIGNAL_TO_NOISE_RATIO:
            warnings.warn(
                f"epsilon={epsilon!r} on only {n_units} {settings.privacy_unit}s leaves almost "
                "nothing to learn. To protect the people within a few large sites, set "
                "privacy_unit='row', or give each person a client id.",
                stacklevel=2,
            )
        return accountant
