"""The card that this process times kernels on, and what sets its speed."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys

_QUERIES = (
    ("nvidia-smi", "--query-gpu=uuid,driver_version,power.limit", "--format=csv,noheader"),
    ("rocm-smi", "--showdriverversion", "--showmaxpower", "--json"),
)
_QUERY_SECONDS = 60


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def device_name() -> str:
    torch = sys.modules.get("torch")
    if interpreting():
        return "cpu"
    return str(torch.cuda.get_device_name()) if torch and torch.cuda.is_available() else ""


def synchronize() -> None:
    """Raises for as long as the process lives, once a kernel has faulted."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()


@functools.cache
def driver_and_power() -> str:
    """As the vendor's tool gives them. Two cards that are set up alike give the same text."""
    lines = [line for query in _QUERIES if shutil.which(query[0]) for line in _answer(query)]
    uuid = _uuid()
    own = [line for line in lines if uuid and uuid in line] or lines
    return "; ".join(sorted({_without_uuid(line) for line in own}))


def _answer(query: tuple[str, ...]) -> list[str]:
    try:
        done = subprocess.run(
            query, stdin=subprocess.DEVNULL, capture_output=True, timeout=_QUERY_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return [f"{query[0]} gave no answer"]
    return done.stdout.decode(errors="replace").strip().splitlines()


def _uuid() -> str:
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return ""
    return str(getattr(torch.cuda.get_device_properties(torch.cuda.current_device()), "uuid", ""))


def _without_uuid(line: str) -> str:
    return line.partition(",")[2].strip() if line.startswith("GPU-") else line
