"""A provisioned FLARE server and sites, with mutual TLS, on this machine's loopback interface."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import yaml
from nvflare.fuel.flare_api.flare_api import new_secure_session

from examples.nvflare.namespace import list_active_interfaces
from examples.nvflare.processes import START_TIMEOUT, LocalDeployment, is_listening, write_toml
from sgbt.nvflare import configure_kit, export_job

SERVER, ADMIN = "localhost", "lead@example.org"


class Deployment(LocalDeployment):
    """Provisions the kits in ``kits``. Each site's results go in ``home / name``."""

    def __init__(self, home, tables, **site_settings):
        if list_active_interfaces() != ["lo"]:
            raise RuntimeError(
                "FLARE probes other addresses, so this deployment needs a network namespace with "
                "only loopback. Start Python through examples/nvflare/namespace.py."
            )
        super().__init__(home, tables, {})
        self.kits = self.home / "study" / "prod_00"
        self._provision_kits()
        for name in [SERVER, *tables]:
            configure_kit(self.kits / name)
        # By default, all servers on a machine share one job store, which outlives them.
        resources = self.kits / SERVER / "local" / "resources.json"
        resources.write_text(resources.read_text().replace("/tmp/nvflare", str(self.home)))
        for name in tables:
            self.configure_site(name, **site_settings)

    def _provision_kits(self):
        project = yaml.safe_load(Path(__file__).with_name("project.yml").read_text())
        server, admin, *_ = project["participants"]
        sites = [{"name": name, "type": "client", "org": name} for name in self.tables]
        project["participants"] = [server | {"fed_learn_port": self.port}, admin, *sites]
        (self.home / "project.yml").write_text(yaml.safe_dump(project))
        command = [sys.executable, "-m", "nvflare.cli", "provision", "-p", "project.yml", "-w", "."]
        subprocess.run(command, cwd=self.home, check=True, stdout=subprocess.DEVNULL)

    def configure_site(self, name, **settings):
        """Write the site's ``sgbt.toml``, which it reads at the start of each job."""
        paths = {"table": self.tables[name], "output_directory": self.home / name}
        write_toml(
            self.kits / name / "local" / "sgbt.toml", paths | {"target": "target"} | settings
        )

    def _start_kit(self, name, kit_name):
        # start.sh would detach, and restart the process whenever it exits.
        self.start_process(name, self.kits / kit_name / "startup" / "sub_start.sh", "--once")

    def start_server(self):
        self._start_kit("server", SERVER)
        self.wait_until(lambda: is_listening(self.port), "the server")

    def start_site(self, name):
        self._start_kit(name, name)

    def open_session(self):
        return closing(new_secure_session(ADMIN, str(self.kits / ADMIN), timeout=START_TIMEOUT))

    def submit_job(self, job_directory):
        with self.open_session() as session:
            # The scheduler backs off for 10 s or more if a site is not yet connected.
            self.wait_until(
                lambda: (
                    self._processes.keys() - {"server"}
                    <= {client.name for client in session.get_connected_client_list()}
                ),
                "the sites",
            )
            return session.submit_job(str(job_directory))

    def submit_estimator(self, estimator, output_directory, **options):
        """Start a job, by default on all sites, and return its id."""
        options = {"sites": list(self.tables), "output_directory": output_directory} | options
        return self.submit_job(export_job(estimator, self.home / "jobs" / "sgbt", **options))

    def wait_for_job(self, job_id):
        """Return when the job has completed, or raise an error with the server's error log."""

        def check_processes(*_):
            self.check_processes()
            return True

        with self.open_session() as session:
            _, metadata = session.monitor_job_and_return_job_meta(job_id, 0, 0.5, check_processes)
            if metadata["status"] != "FINISHED:COMPLETED":
                result = Path(session.download_job_result(job_id))
                details = [
                    f"The job ended as {metadata['status']}.",
                    *metadata.get("job_deploy_detail", ()),
                    *(log.read_text() for log in result.glob("workspace/error_log.txt")),
                ]
                raise RuntimeError("\n".join(details))
