"""The files in a site's output directory, which outlive runs and restarts."""

import datetime
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sgbt._utils.imports import import_extra
from sgbt.serialization.encoding import translate_decoding_errors
from sgbt.serialization.files import write_atomically


class LedgerEntry(msgspec.Struct):
    """The cost of one response. Costs compose by addition."""

    unit: str
    mu_squared: Annotated[float, msgspec.Meta(ge=0)]


def compute_ledger_total(entries: list[LedgerEntry]) -> float:
    return math.fsum(entry.mu_squared for entry in entries)


class SiteRecords:
    """A site's identity key, ledger, audit log, fixed values and model."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.directory, self.identity_key_path = directory, directory / "identity.key"

    @contextmanager
    def lock_files(self) -> Iterator[None]:
        """Exclude the site's other processes, which would otherwise spend the same budget."""
        with import_extra("filelock", "flower").FileLock(self.directory / "site.lock"):
            yield

    def read_identity_key(self) -> bytes | None:
        return self.identity_key_path.read_bytes() if self.identity_key_path.exists() else None

    def read_ledger(self) -> list[LedgerEntry]:
        path = self.directory / "ledger.jsonl"
        with translate_decoding_errors(str(path)):
            content = path.read_bytes() if path.exists() else b""
            return msgspec.json.Decoder(LedgerEntry).decode_lines(content)

    def append_to_ledger(self, entry: LedgerEntry, run_id: str) -> None:
        fields = {"run_id": run_id} | msgspec.structs.asdict(entry)
        self._append_line("ledger.jsonl", fields, is_durable=True)

    def append_to_audit_log(self, fields: Mapping[str, Any]) -> None:
        self._append_line("audit.jsonl", fields, is_durable=False)

    def read_value(self, name: str) -> str | None:
        path = self.directory / name
        return path.read_text("ascii") if path.exists() else None

    def write_value(self, name: str, value: str) -> None:
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, value.encode("ascii"))

    def write_model(self, content: bytes) -> None:
        write_atomically(self.directory / "model.json", content)

    def _append_line(self, name: str, fields: Mapping[str, Any], is_durable: bool) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        with (self.directory / name).open("ab") as file:
            file.write(json.dumps({"time": time, **fields}).encode() + b"\n")
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
