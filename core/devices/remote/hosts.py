"""The hosts that `--hosts` and `--launcher` name, and the command that reaches each."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mpconsole.core.devices.vendors import device_config
from mpconsole.core.errors import InputError, located
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import user_folder
from mpconsole.core.files.reading import user_path

ALL = "all"
MAX_COPIES = 256

# None of these touches the checks of a host's key.
_SSH = (
    *("ssh", "-T", "-o", "BatchMode=yes"),
    *("-o", "ControlMaster=no"),  # it may use the user's master, but we would end one of its own
    *("-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none"),
)
# All else goes through its input, so that it does not matter how a launcher quotes its words.
_SHELL = "/bin/sh"
_HOST = re.compile(r"(?P<name>[\w\[][\w.@:%/\[\]-]*)(?:\*(?P<copies>[1-9]\d{0,5}))?")


class Host(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of the user's hosts.yaml."""

    ssh: str | None = None  # by default its name, unless it has a launcher
    launcher: str | None = None
    devices: str | int | list[str | int] | None = None
    python: str | None = None
    setup: str | None = None  # lines of bash, run before that Python
    folder: str | None = None  # stands for a run's working folder
    watch: bool | None = None  # in the console. By default not behind a launcher, which may queue


@dataclass(frozen=True)
class Route:
    name: str  # empty for a bare launcher
    host: Host
    pythons: tuple[str, ...]  # the first that is there is used
    devices: str

    @property
    def label(self) -> str:
        return self.name or self.host.launcher or ""

    @property
    def may_queue(self) -> bool:
        return self.host.launcher is not None

    @property
    def watched(self) -> bool:
        return not self.may_queue if self.host.watch is None else self.host.watch

    def command(self) -> list[str]:
        launcher = (self.host.launcher or "").replace("\N{NO-BREAK SPACE}", " ")  # as pasted
        if self.host.ssh:
            return [*_SSH, "--", self.host.ssh, f"{launcher} {_SHELL}".strip()]
        program, *words = shlex.split(launcher)
        return [str(Path(program).expanduser()) if program[:1] == "~" else program, *words, _SHELL]

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """For its command. srun passes all on, but this host's cards are not its job's."""
        schedules = Path(self.command()[0]).name == "srun"
        left_out = device_config().hiding if schedules else set()
        return {name: value for name, value in env.items() if name not in left_out}

    def check(self, workdir: str) -> None:
        program = self.command()[0]
        if not shutil.which(user_path(program, workdir) if "/" in program else program):
            raise InputError(f"cannot run {program}: no such program, or it is not executable")


def hosts_file() -> Path:
    return user_folder("hosts.yaml")


def named_hosts() -> dict[str, Host]:
    """An entry may be just where to ssh, or empty; and the file just a list of names."""
    path = hosts_file()
    written = (read_yaml(path) if path.exists() else None) or {}
    if isinstance(written, list):
        written = dict.fromkeys(convert(written, list[str], path))
    hosts = {}
    for name, entry in convert(written, dict[str | int, object], path).items():
        fields = {"ssh": entry} if isinstance(entry, str) else entry or {}
        host = convert(fields, Host, f"{path}, {name}")
        with located(f"{path}, {name}"):
            _check_launcher(host.launcher)
        hosts[str(name)] = host if host.ssh or host.launcher else replace(host, ssh=str(name))
    return hosts


def routes(
    hosts: str | None, launcher: str | None, devices: str | None = None, python: str | None = None
) -> list[Route]:
    """A launcher that is given runs on each host, in place of the host's own."""
    _check_launcher(launcher)
    found = []
    for name, host, copies in _listed(hosts) if hosts is not None else [("", Host(), 1)]:
        host = replace(host, launcher=launcher or host.launcher)
        if copies > (MAX_COPIES if host.launcher else 1):
            raise InputError(f"{name}*{copies}: a host has one copy, and a launcher {MAX_COPIES}")
        pythons = [host.python] if host.python else [sys.executable, python, "python3", "python"]
        own = ",".join(map(str, host.devices)) if isinstance(host.devices, list) else host.devices
        chosen = devices or (ALL if own is None else str(own))
        for label in [f"{name}.{n + 1}" for n in range(copies)] if copies > 1 else [name]:
            found.append(Route(label, host, tuple(filter(None, pythons)), chosen))
    return found


def _listed(hosts: str) -> list[tuple[str, Host, int]]:
    named = named_hosts()
    text = re.sub(r"\s*\*\s*", "*", hosts.strip())
    words = re.findall(r"[^\s,;'\"]+", text[1:-1] if re.fullmatch(r"\[.*]", text) else text)
    if words == [ALL] and ALL not in named:
        words = list(named)
        if not words:
            raise InputError(f"--hosts all means those in {hosts_file()}, which has none")
    if not words:
        raise InputError("--hosts names no host")
    listed: dict[str, tuple[str, Host, int]] = {}
    for word in words:
        if not (found := _HOST.fullmatch(word)):
            raise InputError(f"cannot read the host {word!r}: write a name or USER@HOST")
        if (name := found["name"]) in listed:
            raise InputError(f"--hosts names {name} twice, and timed work never shares a device")
        listed[name] = name, named.get(name) or Host(ssh=name), int(found["copies"] or 1)
    return list(listed.values())


def _check_launcher(launcher: str | None) -> None:
    try:
        words = shlex.split(launcher or "")
    except ValueError as error:
        raise InputError(f"cannot read the launcher {launcher!r}: {error}") from None
    if launcher is not None and not words:
        raise InputError("the launcher is empty")
