"""Output for `gs://` folders. It gathers with the run, and `gcloud` uploads it at the end."""

import asyncio
import re
import shutil
from pathlib import Path

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.streams.lines import printable

_SCHEME = "gs://"
_STAGING = "uploads"


def is_bucket(name: str | None) -> bool:
    return (name or "").startswith(_SCHEME)


def check(name: str) -> None:
    if not re.match(rf"{_SCHEME}[a-z0-9][\w.-]+(/|$)", name) or ".." in name.split("/"):
        raise InputError(f"cannot read {name}: write gs://BUCKET/FOLDER")
    if not shutil.which("gcloud"):
        raise InputError(f"writing to {name} needs gcloud, which is not installed: give a folder")


def staged(name: str, run: RunFolder) -> Path:
    return run.path / _STAGING / name.removeprefix(_SCHEME)


def shown(path: Path, run: RunFolder) -> str:
    """Where a file is to be found once the run has ended."""
    staging = run.path / _STAGING
    return f"{_SCHEME}{path.relative_to(staging)}" if path.is_relative_to(staging) else str(path)


async def upload(run: RunFolder) -> None:
    for bucket in sorted((run.path / _STAGING).glob("*")):
        gcloud = await asyncio.create_subprocess_exec(
            *("gcloud", "--quiet", "storage", "cp", "--recursive"),
            *sorted(bucket.iterdir()),
            f"{_SCHEME}{bucket.name}/",
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        errors = (await gcloud.communicate())[1].decode(errors="replace").strip()
        if gcloud.returncode:
            cause = printable(errors.rpartition("\n")[2])[:300]
            raise RunError(
                f"cannot upload to {_SCHEME}{bucket.name} ({cause}): the files are in {bucket}, "
                f"and `mpconsole resume {run.id}` tries again"
            )
