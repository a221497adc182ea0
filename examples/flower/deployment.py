"""A real SuperLink and SuperNodes on this machine's loopback interface."""

import json
import subprocess
from pathlib import Path

from examples.nvflare.processes import (
    HOST,
    LocalDeployment,
    find_free_port,
    is_listening,
    write_toml,
)

APP = Path(__file__).parent
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    # By default, a message waits up to 1 s for its ClientApp process to be started.
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
}


class Deployment(LocalDeployment):
    """Runs the Flower app in the directory ``app``. Each site's results go in ``home / name``."""

    def __init__(self, home, tables, app=APP, **site_settings):
        super().__init__(home, tables, ENVIRONMENT | {"FLWR_HOME": str(home)})
        self._app, self._site_settings = app, site_settings
        (self.home / "config.toml").write_text(
            f'[superlink]\ndefault = "local"\n'
            f'[superlink.local]\naddress = "{HOST}:{self.port}"\ninsecure = true\n'
        )

    def start_server(self):
        address = ["--host", HOST, "--port", str(self.port)]
        self.start_process("server", "flower-superlink", "--insecure", *address)
        self.wait_until(lambda: is_listening(self.port), "the SuperLink")

    def start_site(self, name):
        paths = {"table": self.tables[name], "output-directory": self.home / name}
        self.start_node(name, {"site": name} | paths | self._site_settings)

    def start_node(self, name, config):
        write_toml(path := self.home / f"{name}.toml", config)
        arguments = ["--superlink", f"{HOST}:{self.port}", "--node-config", path]
        address = ["--host", HOST, "--port", str(find_free_port())]
        self.start_process(name, "flower-supernode", "--insecure", *arguments, *address)

    def _run_flwr(self, *arguments):
        completed_process = subprocess.run(
            ["flwr", *arguments, "--format", "json"],
            env=self._environment,
            capture_output=True,
            text=True,
        )
        reply = json.loads(completed_process.stdout or "{}")
        if not reply.get("success"):
            raise RuntimeError(
                f"flwr {arguments[0]} failed: {completed_process.stdout}{completed_process.stderr}"
            )
        return reply

    def submit_run(self, **config):
        """Start a run with these entries of the app's config, and return its id."""
        write_toml(path := self.home / "run.toml", config)
        return self._run_flwr("run", str(self._app), "--run-config", str(path))["run-id"]

    def wait_for_run(self, run_id):
        """Return when the run has completed. ``flwr run`` itself exits with 0 on a failure too."""
        while True:
            [run] = self._run_flwr("list", "--run-id", str(run_id))["runs"]
            if run["status"] == "finished:completed":
                return
            if run["status"].startswith("finished"):
                raise RuntimeError(f"The run ended as {run['status']}: {run.get('status-details')}")
            self.check_processes()
            # This returns when the run ends. Polling would start a process for each request.
            command = ["flwr", "log", str(run_id), "--stream"]
            subprocess.run(command, env=self._environment, capture_output=True)
