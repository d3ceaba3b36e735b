"""How much of this host's memory a process may take.

A container, a Slurm job and a systemd unit each limit it through a cgroup. The kernel enforces the
limit of the process's own cgroup and of every one above it, but shows none of them as free memory.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_USABLE_SHARE = 0.8  # of free host memory; the rest is for everything else that runs
_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class _Version:
    """Where one version of cgroups keeps what."""

    controller: str  # as /proc/self/cgroup and the mount's options name it
    limits: tuple[str, ...]  # files
    held: tuple[str, ...]  # lines of memory.stat for what the kernel cannot simply drop


# By the type of their file system. Above memory.high a process is not killed, but all but stopped.
_VERSIONS = {
    "cgroup2": _Version("", ("memory.max", "memory.high"), ("anon", "shmem")),
    "cgroup": _Version("memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class _Limit:
    most: int
    held: int  # by all the processes that share the limit


def host_bytes() -> int:
    """All of this host's memory, or this process's share of it."""
    return min([psutil.virtual_memory().total, *(limit.most for limit in _limits())])


def usable_host_memory(share: float = _USABLE_SHARE) -> float:
    """That share of what is free now, under every limit."""
    left = (limit.most - limit.held for limit in _limits())
    return share * max(0, min([psutil.virtual_memory().available, *left]))


def _limits() -> Iterator[_Limit]:
    for folder, version in _cgroups():
        written = (_text(folder / name).strip() for name in version.limits)
        if limits := [int(limit) for limit in written if limit.isdecimal()]:  # or else "max"
            stat = dict(re.findall(r"(\w+) (\d+)", _text(folder / "memory.stat")))
            yield _Limit(min(limits), sum(int(stat.get(name, 0)) for name in version.held))


def _cgroups() -> Iterator[tuple[Path, _Version]]:
    """The folder of this process's memory cgroup, and those above it as far as they are mounted."""
    own = {
        controller: PurePosixPath(path)
        for controllers, path in re.findall(r"^\d+:(.*?):(.*)", _text(_PROCESS / "cgroup"), re.M)
        for controller in controllers.split(",")
    }
    for line in _text(_PROCESS / "mountinfo").splitlines():
        place, _, system = line.partition(" - ")
        root, mount = place.split()[3:5]
        kind, *_, options = system.split()
        version = _VERSIONS.get(kind)
        if version is None or version.controller not in ("", *options.split(",")):
            continue
        # A container has only its own part of the tree mounted, and may not know its place in it.
        path = own.get(version.controller, PurePosixPath(root))
        below = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
        for cgroup in (below, *below.parents):
            yield Path(mount, cgroup), version


def _text(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
