"""Outlives a slot's actor, to end its children and remove its folder.

Ray kills an actor with no warning when its runner dies, and a lost node may leave processes
behind. This program waits for the end of its standard input, which the actor holds open.
"""

import os
import shutil
import sys

from mpconsole.core.devices.processes import end_all

SLOT_MARKER = "MPCONSOLE_SLOT"


def main(folder: str) -> None:
    if os.fork():  # Ray kills a worker's own children when the worker ends
        return
    sys.stdin.buffer.read()
    end_all([], SLOT_MARKER, folder)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
