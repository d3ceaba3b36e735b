"""Other hosts that are all this one: behind a real sshd, or a launcher that clears everything."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from mpconsole.core.devices.remote.hosts import hosts_file
from support.ssh import ssh_server


def bare_python():
    """One without our dependencies, and the oldest that a host may have, if pyenv has it."""
    versions = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    return str(next(versions.glob("3.9.*/bin/python"), Path(sys.executable).resolve()))


def name_hosts(**hosts):
    hosts_file().parent.mkdir(parents=True, exist_ok=True)
    hosts_file().write_text(yaml.safe_dump(hosts))


def launcher(home, node="far", hiding=()):
    """It starts in `/` with an empty environment, and finds the folders in `hiding` empty."""
    own = [f"NODE={node}", f"MPCONSOLE_LOCKS={home}/{node}-locks", f"MPCONSOLE_HOME={home}/{node}"]
    words = ["env", "-i", "-C", "/", *own]
    if hiding:
        mounts = [f"mount -t tmpfs none {shlex.quote(str(folder))}" for folder in hiding]
        words[:0] = ["unshare", "-rm", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"]
    return shlex.join(words)


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with ssh_server(folder := tmp_path_factory.mktemp("sshd")):
        yield folder / "ssh_config"


@pytest.fixture
def ssh_config(sshd, private_home, monkeypatch):
    """The user's, with hosts a and b. ssh finds it by the account, so a script has to name it."""
    config, script = private_home / "ssh_config", private_home / "bin" / "ssh"
    config.write_text(
        "".join(
            f"Host {name}\nSetEnv NODE={name} MPCONSOLE_LOCKS={private_home}/{name}-locks\n"
            for name in "ab"
        )
        + f"Host *\n{sshd.read_text()}"
    )
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {config} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)
    return config


def link_to(host, state):
    """The run's own ssh process for that host."""
    (link,) = (p for p in psutil.Process(state.owner.pid).children() if host in p.cmdline())
    return link
