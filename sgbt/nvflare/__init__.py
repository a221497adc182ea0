"""Federated training as an NVIDIA FLARE job. It needs the extra ``sgbt[nvflare]``."""

from sgbt._utils.imports import import_extra

import_extra("nvflare", "nvflare")

from sgbt.nvflare.executor import SiteExecutor  # noqa: E402
from sgbt.nvflare.job import CoordinatorController, export_job  # noqa: E402
from sgbt.nvflare.kit import configure_kit  # noqa: E402

__all__ = ["CoordinatorController", "SiteExecutor", "configure_kit", "export_job"]
