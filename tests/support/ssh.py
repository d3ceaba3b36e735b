"""A real OpenSSH server on loopback, with keys made for the test."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from support.commands import wait_for

_PASSED_ON = ("PATH", "MPCONSOLE_HOME", "MPCONSOLE_LOCKS", "XDG_CONFIG_HOME", "HF_HOME")


@contextmanager
def ssh_server(folder):
    """Yields a function that turns a command into the `ssh` command that runs it.

    The folder gets `ssh_config`, in which every host is this server.
    """
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (sshd and shutil.which("ssh")):
        pytest.skip("OpenSSH's server and client are not both installed")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", folder / name], check=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": folder / "host",
        "AuthorizedKeysFile": folder / "user.pub",
        "AuthenticationMethods": "publickey",
        "PidFile": "none",
        "StrictModes": "no",
        "UsePAM": "no",
        "AcceptEnv": "*",
    }
    command = [sshd, "-D", "-f", os.devnull, *_options(settings)]
    check = subprocess.run([*command, "-t"], capture_output=True, text=True)
    if check.returncode:
        pytest.skip(f"sshd cannot start here: {check.stderr.strip()}")
    log = folder / "sshd.log"
    log.touch()
    client = {
        "HostName": "127.0.0.1",
        "Port": port,
        "User": getpass.getuser(),
        "IdentityFile": folder / "user",
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "UserKnownHostsFile": folder / "known",
    }
    (folder / "ssh_config").write_text("".join(f"{k} {value}\n" for k, value in client.items()))

    def over_ssh(*words, terminal=True):
        variables = [f"{name}={os.environ[name]}" for name in _PASSED_ON if name in os.environ]
        remote = shlex.join(["exec", "env", "LC_ALL=C.UTF-8", *variables, *map(str, words)])
        flags = ["-F", str(folder / "ssh_config"), "-t" if terminal else "-T", "-oBatchMode=yes"]
        return ["ssh", *flags, "127.0.0.1", remote]

    server = subprocess.Popen([*command, "-E", log])
    try:
        wait_for(lambda: "listening" in log.read_text() or server.poll() is not None)
        login = subprocess.run(over_ssh("true", terminal=False), capture_output=True, text=True)
        if login.returncode:
            pytest.skip(f"sshd lets nobody in here: {log.read_text().strip().splitlines()[-1]}")
        yield over_ssh
    finally:
        server.terminate()
        server.wait()


def _options(settings):
    return [f"-o{name}={value}" for name, value in settings.items()]
