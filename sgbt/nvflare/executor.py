"""A site's component of a FLARE job, and the file in which the site configures it."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from nvflare.apis.executor import Executor
from nvflare.app_common.logging.constants import is_log_streaming_allowed

from sgbt._utils.imports import import_extra
from sgbt.federated import Site, SitePolicy
from sgbt.federated.transports.nvflare import refuse_handshake, serve_messages

_CONFIG_NAME = "sgbt.toml"

_logger = logging.getLogger(__name__)


class _SiteConfig(msgspec.Struct, forbid_unknown_fields=True):
    table: str
    target: str
    output_directory: str
    policy: str | None = None
    validation_table: str | None = None
    sample_weight: str | None = None
    client_ids: str | None = None
    date_columns: list[str] = []


def _read_table(path: Path, config: _SiteConfig) -> dict[str, Any]:
    """Return X, y and the other arguments that ``config`` takes from the columns of a CSV file."""
    pandas = import_extra("pandas", "nvflare")
    table = pandas.read_csv(
        path,
        # As numbers, "007" and "7" would be one client.
        dtype={config.client_ids: str} if config.client_ids else None,
        parse_dates=config.date_columns,
        # Otherwise each chunk of a large file gets its own column types.
        low_memory=False,
    )
    data = {"X": table}
    for key in ("target", "sample_weight", "client_ids"):
        if (column := getattr(config, key)) is not None:
            if column not in table:
                raise ValueError(f"{key}={column!r} is not among the columns of {path}.")
            data["y" if key == "target" else key] = table.pop(column)
    return data


def _load_tables(directory: Path, config: _SiteConfig) -> dict[str, Any]:
    data = _read_table(directory / config.table, config)
    if config.validation_table is not None:
        validation = _read_table(directory / config.validation_table, config)
        data |= {"X_val": validation["X"], "y_val": validation["y"]}
    return data


def create_site(name: str, directory: Path) -> Site:
    """Return the site that is configured in ``directory``, which is the base of relative paths."""
    # Editors on Windows may start the file with a byte order mark.
    text = (directory / _CONFIG_NAME).read_text("utf-8-sig")
    config = msgspec.toml.decode(text, type=_SiteConfig)
    return Site(
        name=name,
        load=partial(_load_tables, directory, config),
        state={},
        policy=None if config.policy is None else SitePolicy.from_file(directory / config.policy),
        output_directory=directory / config.output_directory,
    )


class SiteExecutor(Executor):
    """The component that runs one `~sgbt.federated.Site` for the whole job.

    It takes no arguments from the job. The site names its table, policy and output directory in
    ``local/sgbt.toml`` in its own startup kit.
    """

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        if is_log_streaming_allowed(fl_ctx):
            return refuse_handshake(
                "It has allow_log_streaming=true, which would send its tracebacks to the server. "
                "It must run `python -m sgbt.nvflare` on its kit, and restart."
            )
        directory = Path(fl_ctx.get_engine().get_workspace().get_site_config_dir())
        try:
            site = create_site(fl_ctx.get_identity_name(), directory)
        # FLARE would keep the text of an exception for the admin command show_errors.
        except Exception:
            _logger.exception("Could not set up the site from %s.", directory / _CONFIG_NAME)
            return refuse_handshake(
                f"Its local/{_CONFIG_NAME} or its policy is missing or invalid. See its own log."
            )
        return serve_messages(site.handle_message, fl_ctx)
