"""The host that carried a run, for whoever reads its figures elsewhere."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from mpconsole.core.devices.machine import HERE

HOST = "host"  # a fact


class Host(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format."""

    python: str
    system: str
    processor: str
    cores: int  # that the run may use

    @staticmethod
    def here() -> "Host":
        return Host(
            python=platform.python_version(),
            system=f"{platform.system()} {platform.release()}",
            processor=_processor(),
            cores=HERE.cores(),
        )


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
