"""A fingerprint of the software that a run's results depend on."""

import re
import sys
from pathlib import Path

_WATCHED = re.compile(r"torch|transformers|triton|jax|libtpu|ttnn|tt_|pjrt|vllm", re.I)


def fingerprint(python: str) -> dict[str, str]:
    """Versions by package, read from folder names: importing any of these takes seconds."""
    own = [Path(entry) for entry in sys.path]
    theirs = Path(python).parent.parent.glob("lib/python*/*-packages")
    versions = {}
    for site in own if python == sys.executable else theirs:
        for installed in site.glob("*.dist-info"):
            name, _, version = installed.stem.partition("-")
            if _WATCHED.match(name):
                versions[name] = version
    return versions


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    return ", ".join(
        f"{name} {before.get(name, 'absent')} -> {now.get(name, 'absent')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    )
