"""The commands that look after mpconsole and its host: `doctor`, `cache` and `completion`."""

import importlib.metadata
import locale
import os
import platform
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
from click.shell_completion import get_completion_class

from mpconsole.core.devices.host import DeviceStatus, HostStatus, host_status, torch_problems
from mpconsole.core.devices.locks import lock_folder
from mpconsole.core.devices.remote.hosts import routes
from mpconsole.core.devices.remote.watching import WatchedHost
from mpconsole.core.devices.slots import slots_for
from mpconsole.core.devices.supervisor import hardware
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.home import home
from mpconsole.core.files.writing import check_writable
from mpconsole.core.measure.llama_cpp import HOW_TO_GET, find_programs
from mpconsole.core.quantities import byte_size, clock
from mpconsole.core.runs import control
from mpconsole.core.streams.lines import printable
from mpconsole.tui.cli.output import json_option, print_json, print_lines, print_table, say

_PACKAGES = ("mpconsole", "torch", "transformers", "triton", "textual", "numpy", "ray", "gguf")
_VERDICTS = {True: "pass", False: "FAIL", None: "skip"}
_WITHOUT_A_CARD = "self-test on the CPU, with no card that PyTorch can use: Triton is interpreted"
_LOW_DISK_BYTES = 10**9
_SMALLEST_TERMINAL = (80, 24)


@click.command()
@click.option("--hosts", metavar="LIST", help="Show these hosts' devices too: a,b or all.")
@click.option("--launcher", metavar="COMMAND", help="Likewise, those behind this prefix.")
@click.option("--self-test", is_flag=True, help="Try every device path here, offline, in minutes.")
@click.option("--devices", metavar="LIST", help="Those that --self-test uses.  [default: all]")
@json_option
def doctor(
    hosts: str | None, launcher: str | None, self_test: bool, devices: str | None, as_json: bool
) -> None:
    """Show this host's devices and their holders, versions, disk and terminal."""
    if self_test and (hosts or launcher):
        raise InputError("--self-test tries the host that it runs on: run it there")
    if self_test:
        _self_test(devices, as_json)
        return
    found, disk, terminal = [host_status(), *_other_hosts(hosts, launcher)], _disk(), _terminal()
    report = {
        "host": socket.gethostname(),
        "devices": [device for host in found for device in host.devices],
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "llama_cpp": str(programs) if (programs := find_programs()) else None,
        "disk": disk,
        "terminal": terminal,
        "problems": [
            *(problem for host in found for problem in host.problems),
            *torch_problems(),
            *_disk_problems(disk),
            *_terminal_problems(terminal),
        ],
    }
    if as_json:
        print_json(report)
    else:
        _print(report)


def _self_test(devices: str | None, as_json: bool) -> None:
    from mpconsole.core.self_test import SelfTest

    slots_for(devices, os.environ)  # refused once, and not by every check
    started, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="mpconsole-self-test-"))
    test, checks = SelfTest(folder, devices), []
    card = hardware(gpu.model for gpu in test.gpus)
    tell = say if as_json else click.echo
    tell(f"self-test on {card}" if card else _WITHOUT_A_CARD)
    for check in test.checks():
        checks.append(check)
        tell(printable(f"{_VERDICTS[check.passed]}  {check.name}: {check.figures}"))
    counts = Counter(check.passed for check in checks)
    seconds = round(time.monotonic() - started, 1)
    tally = f"{counts[True]} passed, {counts[False]} failed, {counts[None]} skipped"
    tell(f"{tally}, in {clock(seconds)}")
    if counts[False]:
        tell(f"for the logs: MPCONSOLE_HOME={home()} mpconsole runs")
    else:
        shutil.rmtree(folder)
    if as_json:
        outcome = {"passed": not counts[False], "seconds": seconds, "checks": checks}
        print_json({"host": socket.gethostname(), "card": card or None, **outcome})
    sys.exit(1 if counts[False] else 0)


def _other_hosts(hosts: str | None, launcher: str | None) -> list[HostStatus]:
    if hosts is None and launcher is None:
        return []
    watched = [WatchedHost(route) for route in routes(hosts, launcher)]
    with ThreadPoolExecutor(len(watched)) as threads:
        return list(threads.map(WatchedHost.status, watched))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _disk() -> dict[str, Any]:
    usage = shutil.disk_usage(next(path for path in (home(), *home().parents) if path.exists()))
    return {
        "home": str(home()),
        "locks": str(lock_folder()),
        "free": usage.free,
        "total": usage.total,
    }


def _terminal() -> dict[str, Any]:
    columns, lines = shutil.get_terminal_size()
    name = os.environ.get("TERM", "")
    if os.environ.get("NO_COLOR") or name in ("", "dumb"):
        colours = 0
    elif os.environ.get("COLORTERM", "").lower() in ("truecolor", "24bit"):
        colours = 1 << 24
    else:
        colours = 256 if "256" in name else 16
    return {
        "interactive": sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty(),
        "term": name,
        "columns": columns,
        "lines": lines,
        "colours": colours,
        "encoding": locale.getencoding(),
        "tmux": "TMUX" in os.environ,
        "ssh": "SSH_CONNECTION" in os.environ,
    }


def _disk_problems(disk: dict[str, Any]) -> list[str]:
    problems = []
    if disk["free"] < _LOW_DISK_BYTES:
        problems.append(f"little room is left in {disk['home']}: try `mpconsole cache --clear`")
    for folder, variable in ((disk["home"], "MPCONSOLE_HOME"), (disk["locks"], "MPCONSOLE_LOCKS")):
        try:
            check_writable(Path(folder), folder=True)
        except InputError as error:
            problems.append(f"{error}; {variable} names another folder")
    return problems


def _terminal_problems(terminal: dict[str, Any]) -> list[str]:
    columns, lines = _SMALLEST_TERMINAL
    small = terminal["columns"] < columns or terminal["lines"] < lines
    return [f"the console needs {columns}x{lines}"] if terminal["interactive"] and small else []


def _print(report: dict[str, Any]) -> None:
    disk, terminal = report["disk"], report["terminal"]
    print_table(("device", "model", "load", "memory", "held by"), map(_row, report["devices"]))
    versions = (f"{name} {version or 'absent'}" for name, version in report["versions"].items())
    traits = [
        terminal["term"] or "no TERM",
        f"{terminal['columns']}x{terminal['lines']}",
        f"{terminal['colours']:,} colours",
        terminal["encoding"],
        *(f"in {layer}" for layer in ("tmux", "ssh") if terminal[layer]),
    ]
    print_lines(
        [
            "",
            f"host      {report['host']}",
            f"versions  {', '.join(versions)}",
            f"llama.cpp {report['llama_cpp'] or f'not on PATH; get it with {HOW_TO_GET}'}",
            f"disk      {byte_size(disk['free'])} free for {disk['home']}",
            f"terminal  {', '.join(traits) if terminal['interactive'] else 'none'}",
            *(f"warning: {problem}" for problem in report["problems"]),
        ]
    )


def _row(device: DeviceStatus) -> tuple[str, ...]:
    load = "-" if device.load is None else f"{device.load:.0f} %"
    return (device.name, device.model, load, device.memory or "-", str(device.holder or "nobody"))


@click.command("cache")
@click.option("--clear", is_flag=True, help="Delete it all. Runs and exports stay.")
@json_option
def cache_command(clear: bool, as_json: bool) -> None:
    """Show the size of the cache of references, scores, roundings and trials."""
    size = cache.size()
    if clear:
        control.clear_cache()
    if as_json:
        print_json({"bytes": size, "cleared": clear})
    else:
        print_lines([f"{'freed' if clear else 'the cache holds'} {byte_size(size)}"])


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that lets a shell complete commands, options and runs."""
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(
        completer(context.find_root().command, {}, "mpconsole", "_MPCONSOLE_COMPLETE").source()
    )
