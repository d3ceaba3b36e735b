"""A real Ray cluster on this host, in a network namespace that has nothing but loopback.

Ray can swap 127.0.0.1 for the host's address, and its usage statistics call home. So no test
starts or contacts Ray outside such a namespace.
"""

import importlib.util
import itertools
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support.commands import wait_for
from support.namespaces import namespace

ADDRESS = "127.0.0.1:6379"
_RAY = str(Path(sys.executable).with_name("ray"))
_NODE_MARKER = "MPCONSOLE_TEST_NODE"
_QUIET = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",
}


@contextmanager
def _loopback_only():
    """The words that run a command in a new namespace, with a Ray token made for it."""
    with namespace("-n", "ip link set lo up") as inside:
        settings = ("RAY_USAGE_STATS_ENABLED=0", "RAY_AUTH_MODE=token")
        yield [*inside, "env", *settings, f"RAY_AUTH_TOKEN={secrets.token_hex(16)}"]


class Cluster:
    def __init__(self, inside, folder):
        self.inside = inside
        self._folder = folder
        self.nodes = []
        self._ports = itertools.count(20000, 1000)

    def add_node(self, name, gpus, resources=None, lacking=(), env=None):
        """The first is the head. `lacking` names folders that this node finds empty."""
        role = [f"--address={ADDRESS}"]
        if not self.nodes:
            role = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
            role.append(f"--temp-dir={self._folder}")
        first_port = next(self._ports)
        start = [
            *(_RAY, "start", *role, "--node-ip-address=127.0.0.1"),
            *("--num-cpus=1", f"--num-gpus={gpus}", "--object-store-memory=80000000"),
            *(f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}"),
            f"--resources={json.dumps(resources or {})}",
        ]
        hide = [f"mount -t tmpfs none {shlex.quote(str(folder))}" for folder in lacking]
        script = " && ".join([*hide, f"exec {shlex.join(start)}"])
        self.nodes.append(name)
        own = {"NODE": name, _NODE_MARKER: f"{self._folder}/{name}", "TMPDIR": self._folder}
        log = Path(self._folder, f"{name}.log")
        with log.open("w") as output:
            started = subprocess.run(
                [*self.inside, *(("unshare", "-m") if hide else ()), "sh", "-c", script],
                env=os.environ | _QUIET | own | {"MPCONSOLE_LOCKS": self.locks} | (env or {}),
                cwd="/",
                stdout=output,
                stderr=output,
                timeout=600,
                start_new_session=True,
            )
        assert started.returncode == 0, log.read_text()

    @property
    def locks(self):
        return f"{self._folder}/locks"

    def kill_node(self, name):
        """As a power cut would: every process of the node at once, with no goodbye."""

        def members():
            found = []
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get(_NODE_MARKER) == f"{self._folder}/{name}":
                        found += [process, *process.children(recursive=True)]
            return found

        def kill():
            doomed = members()
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in doomed:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            return not doomed

        wait_for(kill)
        self.nodes.remove(name)

    def stop(self):
        for name in self.nodes[::-1]:
            self.kill_node(name)


@contextmanager
def ray_cluster():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("the ray extra is not installed")
    # Not under pytest's folder, whose paths are too long for Ray's sockets.
    with (
        _loopback_only() as inside,
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,
    ):
        cluster = Cluster(inside, folder)
        try:
            yield cluster
        finally:
            cluster.stop()
