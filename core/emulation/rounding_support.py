"""What compensated rounding refuses. Free of torch, so that a spec is checked before a run."""

import shutil
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import check_writable
from mpconsole.core.policies.dtypes import number_format

ROUNDABLE = ("bfloat8_b", "bfloat4_b", "mxfp8", "mxfp4")

# Its presence says that the weights in a folder are ours to replace.
CHECKPOINT_MARKER = ".mpconsole-checkpoint"


def check_roundable(dtype: str) -> None:
    """Refuse a format whose cast would move weights that we had put on its grid."""
    low = number_format(dtype)
    if low.name in ROUNDABLE:
        return
    reason = (
        "a checkpoint already holds that precision"
        if low.bits >= 16
        else "its scales are not powers of two, so the toolchain's own cast would work out new "
        "ones and round the weights a second time"
    )
    choices = ", ".join(number_format(name).short for name in ROUNDABLE)
    raise InputError(
        f"--round cannot round to {low.short}: {reason}; drop --round, or lower to one of {choices}"
    )


def check_checkpoint_folder(folder: Path) -> None:
    """Refuse a folder that cannot be written, or that holds someone else's files."""
    check_writable(folder, folder=True)
    if folder.is_dir() and any(folder.iterdir()) and not (folder / CHECKPOINT_MARKER).exists():
        raise InputError(
            f"{folder} holds files that mpconsole did not write: "
            "move them, or name another folder for the checkpoint"
        )


def check_space(folder: Path, needed: int, what: str) -> None:
    """Refuse to start on `needed` bytes that the disk of `folder` has no room for."""
    folder = folder.resolve()
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if needed > free:
        raise InputError(
            f"{what} needs {needed / 1e6:,.0f} MB in {folder}, which has {free / 1e6:,.0f} MB "
            "free: make room, or use another disk"
        )
