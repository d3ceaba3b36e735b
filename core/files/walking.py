"""The files that a person means by a folder."""

import os
from pathlib import Path

from mpconsole.core.errors import InputError

# Where runs write by default. It lies in the working folder, which may be a corpus or a model too.
EXPERIMENTS = Path("mixed_precision_experiments")


def visible_files(folder: Path) -> tuple[list[Path], int]:
    """At any depth and through links, in order; and how many hidden names were left out.

    Our own results are none of them.
    """

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    found, hidden, seen = [], 0, set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # links may lead in a circle
            folders.clear()
            continue
        seen.add(real)
        hidden += sum(name.startswith(".") for name in (*folders, *files))
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and name != EXPERIMENTS.name
        )
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(found), hidden
