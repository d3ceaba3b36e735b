"""Linux namespaces of a test's own, which need no privileges."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def namespace(kind, set_up):
    """The words that run a command in a new namespace: `-n` for a network, `-m` for mounts."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("a namespace needs unshare and nsenter")
    with subprocess.Popen(
        ["unshare", "-r", kind, "sh", "-c", f"{set_up} && echo ready && exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        if (said := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"no namespace can be made here: {said}")
        yield ["nsenter", "-t", str(holder.pid), "-U", kind, "--preserve-credentials"]
