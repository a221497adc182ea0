"""Start and stop the processes of a deployment on this machine. The Flower example uses it too."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

HOST = "127.0.0.1"
# Seconds in which a process must start. A machine that is busy can need over a minute.
START_TIMEOUT = 180


def find_free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


def write_toml(path, settings):
    """Write a flat TOML table. JSON's strings, numbers and lists are valid in TOML."""
    lines = [f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items()]
    path.write_text("".join(lines))


class LocalDeployment:
    """A context manager that starts a server and the sites, and stops all their processes on exit.

    ``tables`` maps the sites' names to CSV paths. Logs and all other files go in ``home``.
    Subclasses define ``start_server()`` and ``start_site(name)``.
    """

    def __init__(self, home, tables, environment):
        self.home, self.tables, self.port = Path(home), tables, find_free_port()
        self._processes = {}
        self._environment = os.environ | environment
        self._environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # All processes share this machine's cores.
        self._environment["OMP_NUM_THREADS"] = "1"

    def __enter__(self):
        # By default SIGTERM and SIGHUP end Python at once, so they are treated as Ctrl-C.
        self._handlers = {
            number: signal.signal(number, signal.default_int_handler)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        }
        try:
            self.start_server()
            for name in self.tables:
                self.start_site(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        # A second Ctrl-C must not interrupt this loop.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for name in list(self._processes):
            self.kill_process(name)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start_process(self, name, *command):
        with (self.home / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                command,
                cwd=self.home,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill_process(self, name):
        """Send SIGKILL to a site or to "server", and to all its descendants."""
        root = self._processes.pop(name)
        descendants = [psutil.Process(root.pid)] if root.poll() is None else []
        # Descendants have their own process groups. Suspending each one keeps it from forking.
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                descendants += process.children()
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()

    def check_processes(self):
        """Raise an error with the log of any process that has exited."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                log = (self.home / f"{name}.log").read_text()
                raise RuntimeError(f"{name} exited with the code {process.returncode}:\n{log}")

    def wait_until(self, is_ready, description, timeout=START_TIMEOUT):
        deadline = time.monotonic() + timeout
        while not is_ready():
            self.check_processes()
            if time.monotonic() > deadline:
                raise RuntimeError(f"Waited {timeout} seconds for {description}.")
            time.sleep(0.1)
