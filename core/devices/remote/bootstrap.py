"""The first of our code on another host. It travels as text or by value, and unpacks the rest."""

import base64
import importlib
import io
import os
import secrets
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

MARK = b"@mpconsole "  # sets our lines off from whatever a login or a launcher prints

# In the background, because Ray kills a worker's own children when the worker ends.
_WATCHDOG = """exec 3<&0
{ read _ <&3; cd "$2/code" && "$1" -m mpconsole.core.devices.remote.node "$2"
  command -p rm -rf "$2"; } >/dev/null 2>&1 &
"""


def new_node(code: bytes) -> Any:
    folder = _watched_folder()
    zipfile.ZipFile(io.BytesIO(code)).extractall(f"{folder}/code")
    sys.path.insert(0, f"{folder}/code")
    return importlib.import_module("mpconsole.core.devices.remote.node").Node(folder)


def _watched_folder() -> str:
    """A new folder. When this process ends, the folder goes, and all that was started for it.

    A node may be killed at any moment, with no warning. So the watchdog is there before the
    folder, and waits for the end of its input, which this process holds open.
    """
    folder = f"{tempfile.gettempdir()}/mpconsole-{secrets.token_hex(8)}"
    theirs, _held_open = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _WATCHDOG, "mpconsole-watchdog", sys.executable, folder],
        stdin=theirs,
        start_new_session=True,
        check=True,
    )
    os.close(theirs)
    Path(folder).mkdir(mode=0o700)
    return folder


def main() -> None:
    """At the far end of a link. Its first line has the link's patience, and our code."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    outgoing.write(b"\n" + MARK + b"null\n")
    outgoing.flush()
    if first := next(filter(None, map(bytes.split, incoming)), None):
        node = new_node(base64.b64decode(first[1]))
        link = importlib.import_module("mpconsole.core.devices.remote.link")
        link.serve(node, incoming, outgoing, float(first[0]))


if __name__ == "__main__":
    main()
