"""Edit the local configuration of a FLARE startup kit."""

import json
from pathlib import Path

from nvflare.apis.workspace import Workspace

from sgbt.nvflare.executor import SiteExecutor
from sgbt.nvflare.job import CoordinatorController
from sgbt.serialization.files import PathLike, read_json, write_atomically

# With log streaming on, FLARE adds this to each job, which must start for its refusal to be seen.
_STREAMER = "nvflare.app_common.logging.job_log_streamer.JobLogStreamer"
# With these rights, an administrator could run code at a site, or read its files and logs.
_DENIED_RIGHTS = {"byoc": "none", "shell_commands": "none"}
# The rights that "any" grants a role, apart from those. A right that is not listed is denied.
_OTHER_RIGHTS = ("submit_job", "clone_job", "manage_job", "download_job", "view", "operate")


def configure_kit(kit_directory: PathLike) -> None:
    """Prepare the startup kit of a server or a site, before it starts.

    This adds sgbt's component to ``class_allow_list``. At a site it also removes FLARE's own
    components from that list, turns off log streaming, and denies every role the rights to ship
    code and to run shell commands. The command ``python -m sgbt.nvflare KIT_DIRECTORY`` does the
    same.

    Parameters
    ----------
    kit_directory : str or path-like
        The directory that contains ``startup`` and ``local``. The files ``resources.json`` and, at
        a site, ``authorization.json`` are written in ``local``, and keep their other settings.
    """
    kit = Path(kit_directory)
    is_site = (kit / "startup" / "fed_client.json").exists()
    if not is_site and not (kit / "startup" / "fed_server.json").exists():
        raise ValueError(
            f"kit_directory must contain startup/fed_client.json or startup/fed_server.json, but "
            f"{kit} has neither."
        )
    workspace = Workspace(str(kit))
    resources = read_json(workspace.get_resources_file_path())
    component = SiteExecutor if is_site else CoordinatorController
    class_path = f"{component.__module__}.{component.__name__}"
    class_paths = {*resources.get("class_allow_list", ()), class_path}
    documents = {"resources.json": resources}
    if is_site:
        # Some of FLARE's own components read and write files at paths that the job chooses.
        class_paths -= {path for path in class_paths if path.startswith("nvflare.")} - {_STREAMER}
        resources["allow_log_streaming"] = False
        authorization = read_json(workspace.get_authorization_file_path())
        permissions = authorization["permissions"]
        for role, rights in permissions.items():
            granted = rights if isinstance(rights, dict) else dict.fromkeys(_OTHER_RIGHTS, rights)
            permissions[role] = granted | _DENIED_RIGHTS
        documents["authorization.json"] = authorization
    resources["class_allow_list"] = sorted(class_paths)
    for name, document in documents.items():
        write_atomically(kit / "local" / name, json.dumps(document, indent=2).encode())
