"""A site's side of a deployment: validate a call, compute the response, add noise, and mask it."""

import hashlib
import json
import logging
import math
import threading
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from sgbt._utils.arrays import Array
from sgbt.federated.client import admission, query_checks
from sgbt.federated.client.admission import RejectionError, check_requirement
from sgbt.federated.client.budget import charge_query
from sgbt.federated.client.declarations import find_unusable_values
from sgbt.federated.client.policy import SitePolicy
from sgbt.federated.client.records import SiteRecords
from sgbt.federated.client.responder import Responder
from sgbt.federated.client.table import SiteTable, hash_dataset
from sgbt.federated.evaluation import summarize_evaluations
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.messages import DataLoadingConfig, Query
from sgbt.federated.protocol import (
    Call,
    Participant,
    QueryDecoder,
    Reply,
    decode_message,
    encode_message,
)
from sgbt.privacy import masking
from sgbt.privacy.identity import sign_session_key
from sgbt.privacy.noise import draw_rounded_gaussian
from sgbt.serialization.encoding import encode_struct
from sgbt.serialization.files import PathLike

_logger = logging.getLogger(__name__)
# Flower stores the sequence number as a 64-bit integer.
_MAX_SEQUENCE_NUMBER = 2**62


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(encode_struct(value)).encode()).hexdigest()


class _LoadedRun(NamedTuple):
    digest: str  # Of the run's id, columns and loading config.
    table: SiteTable
    responder: Responder


class Site:
    """One site, which responds to the messages of a `SecureAggregator`.

    A site that lives for a whole run keeps its rows and the model in memory. One that is created
    for each message rebuilds them from ``load`` and ``state``.

    Parameters
    ----------
    name : str
        The site's name, which must be unique and must not change between runs.
    load : callable
        Returns ``(X, y)``, or a dict that may also hold ``sample_weight`` and ``client_ids``. The
        same keys with the suffix ``_val`` give the site's validation rows.
    state : dict-like
        Storage that outlives one message, but need not outlive a restart.
    policy : SitePolicy, default=None
        The rules that the site enforces.
    output_directory : str or path-like, default=None
        The directory of the site's ledger, audit log, roster, identity key and delivered model.
        Without it, the site gets no model, and remembers only what ``state`` holds.
    min_sites : int, default=3
        The site rejects a call that lists fewer sites. The policy's value takes precedence.
    allow_unmasked : bool, default=False
        Whether the site responds without secure aggregation. The policy's value takes precedence.
    """

    def __init__(
        self,
        *,
        name: str,
        load: Callable[[], Any],
        state: MutableMapping[str, Any],
        policy: SitePolicy | None = None,
        output_directory: PathLike | None = None,
        min_sites: int = 3,
        allow_unmasked: bool = False,
    ) -> None:
        policy = SitePolicy() if policy is None else policy
        if not isinstance(policy, SitePolicy):
            raise TypeError(f"policy must be a SitePolicy, got {policy!r}. Use its from_file.")
        if policy.allow_unmasked is None:
            policy = replace(policy, allow_unmasked=allow_unmasked)
        self.policy = replace(policy, min_sites=policy.min_sites or min_sites)
        self.name, self.load, self.state = name, load, state
        self._records = None if output_directory is None else SiteRecords(Path(output_directory))
        for field in ("max_epsilon", "public_keys"):
            if getattr(policy, field) is not None and self._records is None:
                raise ValueError(f"A policy with {field} needs the site's output_directory.")
        self._decoder, self._lock = QueryDecoder(state), threading.Lock()
        self._table: SiteTable | None = None
        self._run: _LoadedRun | None = None

    def handle_message(self, message: bytes) -> bytes:
        """Return the encoded reply to an encoded call. Any error becomes a refusal."""
        # A transport may deliver a retry while the previous call is still running.
        with self._lock:
            digest = hashlib.sha256(message).hexdigest()
            audit_entry: dict[str, Any] = {"message_sha256": digest}
            try:
                reply, payload = self._handle_call(message, audit_entry)
            except Exception as error:
                reply, payload = self._create_refusal(error), b""
            try:
                if self._records is not None:
                    outcome = {"status": reply.status, "reason": reply.reason}
                    self._records.append_to_audit_log(audit_entry | outcome)
            except OSError as error:
                reply, payload = self._create_refusal(error), b""
            return encode_message(reply, payload)

    def _create_refusal(self, error: Exception) -> Reply:
        if isinstance(error, RejectionError):
            reason = str(error)
            _logger.warning("%s refused a call. %s", self.name, reason, exc_info=error.__cause__)
        else:
            reason = "Loading its data or computing its response failed. See its own log."
            _logger.error("%s could not respond to a call.", self.name, exc_info=error)
        return Reply(status="refused", name=self.name, reason=reason)

    def _handle_call(self, message: bytes, audit_entry: dict[str, Any]) -> tuple[Reply, bytes]:
        try:
            call, payload = decode_message(message, Call)
        except ValueError as error:
            raise RejectionError(str(error)) from None
        audit_entry |= {"kind": call.kind, "run_id": call.run_id}
        if call.kind == "hello":
            return self._begin_session(), b""
        keys = [participant.key for participant in call.participants]
        if "key" not in self.state or masking.derive_public_key(self.state["key"]) not in keys:
            return Reply(status="restarted"), b""
        audit_entry["participants"] = [participant.name for participant in call.participants]
        admission.check_participants(call, self._describe_participant(), self.policy)
        check_requirement(
            self.state["sequence_number"] < call.sequence_number < _MAX_SEQUENCE_NUMBER,
            f"It reuses no mask, so sequence_number={call.sequence_number} must be new.",
        )
        if call.kind == "model":
            if self._records is not None:
                self._records.write_model(payload)
            self.state["sequence_number"] = call.sequence_number
            return Reply(status="ok"), b""

        try:
            query = self._decoder.decode_query(payload)
        except ValueError as error:
            raise RejectionError(str(error)) from None
        audit_entry["is_private"] = query.loading_config.is_private
        audit_entry["requests"] = [
            getattr(request, "purpose", type(request).__name__) for request in query.requests
        ]
        run = self._admit_query(call, query, audit_entry)
        self._decoder.store_model()
        self.state["sequence_number"] = call.sequence_number
        # Masks cancel only among sites that got the same messages, and so hold the same model.
        nonce = self.state["transcript"] = hashlib.sha256(
            self.state["transcript"] + audit_entry["message_sha256"].encode()
        ).digest()

        response = self._compute_response(call, query, run, keys)
        self._record_evaluation(query, response)
        if call.kind == "query" and (noise := query.compute_noise_stddevs()) is not None:
            response += draw_rounded_gaussian(noise / math.sqrt(call.honest_sites))
        if call.kind == "secret" or (call.is_masked and call.kind != "lookup"):
            response = masking.mask_vector(response, self.state["key"], keys, nonce)
        return Reply(status="ok"), response.astype("<i8").tobytes()

    def _record_evaluation(self, query: Query, response: Array) -> None:
        """Write the site's own results, which are exact and never leave it."""
        evaluations = [getattr(request, "evaluation", None) for request in query.requests]
        if self._records is not None and evaluations and all(evaluations):
            totals = query.split_total(response / FIXED_POINT_SCALE)
            try:
                results = summarize_evaluations(list(filter(None, evaluations)), totals)
                self._records.write_value("evaluation.json", json.dumps(results, indent=2))
            except Exception:
                # A refusal would depend on the exact response.
                _logger.exception("%s could not write its evaluation.", self.name)

    def _begin_session(self) -> Reply:
        """Generate a new key, and load the table again."""
        identity_key = self._records and self._records.read_identity_key()
        check_requirement(
            identity_key or self.policy.public_keys is None,
            "Its policy has public_keys, but its output directory has no identity key. Create one "
            "with python -m sgbt.federated create-key.",
        )
        self._run = self._table = None
        table = self._get_table()
        private_key, signature = masking.generate_private_key(), b""
        public_key = masking.derive_public_key(private_key)
        if identity_key:
            signature = sign_session_key(identity_key, self.name, public_key)
        self.state.update(key=private_key, signature=signature, sequence_number=0, transcript=b"")
        self._decoder.discard_model()
        return Reply(
            status="ok",
            name=self.name,
            key=public_key,
            signature=signature,
            columns=table.names,
            n_columns=table.n_columns,
            min_sites=self.policy.min_sites or 1,
            max_colluding_sites=admission.get_max_colluding_sites(self.policy),
        )

    def _describe_participant(self) -> Participant:
        public_key = masking.derive_public_key(self.state["key"])
        return Participant(self.name, public_key, self.state["signature"])

    def _get_table(self) -> SiteTable:
        if self._table is None:
            self._table = SiteTable(self.load(), self.policy.allowed_columns)
        return self._table

    def _admit_query(self, call: Call, query: Query, audit_entry: dict[str, Any]) -> _LoadedRun:
        """Return the rows for ``query``, after recording its cost. Reject it if it is unsafe."""
        policy, config = self.policy, query.loading_config
        check_requirement(
            bool(query.requests) == (call.kind == "query"),
            f"A call with kind='query' needs requests, and no other has any, got {call.kind!r}.",
        )
        if config.is_private:
            query_checks.check_private_loading(config)
            check_requirement(
                call.kind in ("count", "query"), f"A {call.kind!r} call has no noise."
            )
        if policy.max_epsilon is not None:
            check_requirement(
                config.is_private,
                f"Its policy has max_epsilon={policy.max_epsilon:g}, so it sends nothing without "
                "noise. Set epsilon.",
            )
        else:
            # Without max_epsilon nothing bounds the noise, so it cannot replace the cell size.
            check_requirement(
                not config.is_private or policy.min_cell_size == 1,
                "Its policy has min_cell_size, so it joins a private run only with max_epsilon.",
            )
            query_checks.check_cell_size(query, policy.min_cell_size)
        run = self._load_run(call, config)
        self._check_roster(call, is_exact=call.kind == "query" and not config.is_private)
        if config.is_private:
            query_checks.check_private_query(query, run.responder.dataset.schema)
        if policy.max_epsilon is not None:
            assert self._records is not None
            epsilon = charge_query(call, query, policy, self._records, run.table.has_client_ids)
            audit_entry["total_epsilon"] = epsilon
        if config.is_private and call.kind == "count":
            self._log_unusable_values(call, config, run.table)
        return run

    def _log_unusable_values(self, call: Call, config: DataLoadingConfig, table: SiteTable) -> None:
        # The findings depend on the rows, so the site reports them only locally, and still joins.
        for finding in find_unusable_values(table, call.columns, config):
            _logger.warning("%s: %s", self.name, finding)

    def _load_run(self, call: Call, config: DataLoadingConfig) -> _LoadedRun:
        """Return the run's rows, which must be those with which the site began it."""
        digest = _hash_json([call.run_id, call.columns, config])
        if self._run is None or self._run.digest != digest:
            prefix = f"runs/{_hash_json(call.run_id)}"
            check_requirement(
                self._fix_value(f"{prefix}.settings", digest) == digest,
                "The run's columns or privacy settings have changed since it began.",
            )
            table = self._get_table()
            dataset = table.read_dataset(call.columns, config)
            rows_digest = table.compute_fingerprint(call.columns, config)
            check_requirement(
                self._fix_value(f"{prefix}.rows", rows_digest) == rows_digest,
                "Its rows have changed since the run began. Restore them to resume it.",
            )
            self._run = _LoadedRun(digest, table, Responder(dataset))
        return self._run

    def _check_roster(self, call: Call, is_exact: bool) -> None:
        """An exact total, less a total over other sites, reveals the sites in only one of them."""
        names = json.dumps(sorted(participant.name for participant in call.participants))
        if self.policy.allow_roster_change:
            if is_exact and self._read_value("roster.json") != names:
                self._write_value("roster.json", names)
            return
        roster = self._read_value("roster.json")
        if roster is None and is_exact:
            roster = self._fix_value("roster.json", names)
        check_requirement(
            roster is None or roster.strip() == names,
            f"It has sent exact sums among {roster}, so it does not respond among {names}, unless "
            "its policy has allow_roster_change=true.",
        )

    def _read_value(self, name: str) -> str | None:
        return self.state.get(name) if self._records is None else self._records.read_value(name)

    def _write_value(self, name: str, value: str) -> None:
        if self._records is None:
            self.state[name] = value
        else:
            self._records.write_value(name, value)

    def _fix_value(self, name: str, value: str) -> str:
        """Return the first value that was ever given for ``name``."""
        if self._records is None:
            return self.state.setdefault(name, value)
        with self._records.lock_files():
            if (stored := self._records.read_value(name)) is None:
                self._records.write_value(name, value)
        return stored or value

    def _compute_response(
        self, call: Call, query: Query, run: _LoadedRun, keys: list[bytes]
    ) -> Array:
        dataset = run.responder.dataset
        if call.kind == "count":
            n_rows = 0 if query.loading_config.hides_row_count else run.table.n_rows
            return np.array([n_rows, dataset.n_clients])
        if call.kind == "lookup":
            return run.responder.find_values(call.lookups)
        if call.kind == "secret":
            # The rows outlive a restart, and a resumed run needs the key of its stored totals.
            return masking.build_secret_shares(hash_dataset(dataset), self.state["key"], keys)
        tag_key = b""
        if query.needs_tag_key:
            try:
                tag_key = masking.recover_secret(call.padded_secret, self.state["key"], keys)
            except ValueError:
                raise RejectionError("Category requests need a valid padded_secret.") from None
        return run.responder.compute_response(query, tag_key)
