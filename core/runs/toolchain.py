"""A fingerprint of the software that a run's results depend on."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.runs.spec import RunSpec

_WATCHED = re.compile(r"mpconsole|torch|transformers|triton|jax|libtpu|ttnn|tt_|pjrt|vllm", re.I)


def fingerprint(spec: RunSpec) -> dict[str, str]:
    """Versions by package. Where `--python` has one too, its version counts."""
    sites = [Path(entry) for entry in sys.path]
    with suppress(InputError):  # it may be another host's
        if spec.python:
            sites[:0] = Path(spec.interpreter).parent.parent.glob("lib/python*/*-packages")
    versions: dict[str, str] = {}
    for site in sites:  # by folder names: importing any of these packages takes seconds
        for installed in sorted(site.glob("*.dist-info")):
            name, _, version = installed.stem.partition("-")
            if _WATCHED.match(name):
                versions.setdefault(name, version)
    return versions


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    return ", ".join(
        f"{name} {before.get(name, 'absent')} -> {now.get(name, 'absent')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    )
