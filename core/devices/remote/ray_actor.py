"""The Ray actor of a slot.

It travels by value to nodes that need not have mpconsole, so it imports none of our code until
it has unpacked the copy that comes with it.
"""

import importlib
import io
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import ray

# In the background, because Ray kills a worker's own children when the worker ends.
_WATCHDOG = """exec 3<&0
{ cat <&3; "$1" -P -m mpconsole.core.devices.remote.node "$2"; rm -rf "$2"; } >/dev/null 2>&1 &
"""


class Actor:
    async def open(self, code: bytes, resource: str, setup: bytes) -> str:
        """Set the node up, and return its id."""
        folder = watched_folder()
        zipfile.ZipFile(io.BytesIO(code)).extractall(f"{folder}/code")
        sys.path.insert(0, f"{folder}/code")
        context = ray.get_runtime_context()
        node_id = str(context.get_node_id())
        assigned = context.get_accelerator_ids().get(resource, [])
        host = socket.gethostname()
        if sum(node["Alive"] and node["NodeManagerHostname"] == host for node in ray.nodes()) > 1:
            host += f"-{node_id[:4]}"
        module = importlib.import_module("mpconsole.core.devices.remote.node")
        self._node = module.Node(folder, node_id, host, assigned, setup)
        return node_id

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._node, method)(*arguments)


def watched_folder() -> str:
    """A new folder. When this process ends, the folder goes, and all that was started for it.

    Ray kills an actor at any moment, with no warning. So the watchdog is there before the folder,
    and waits for the end of its input, which this process holds open.
    """
    folder = f"{tempfile.gettempdir()}/mpconsole-{secrets.token_hex(8)}"
    theirs, _held_open = os.pipe()
    subprocess.run(
        ["sh", "-c", _WATCHDOG, "mpconsole-watchdog", sys.executable, folder],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([f"{folder}/code", *sys.path])},
        stdin=theirs,
        start_new_session=True,
        check=True,
    )
    os.close(theirs)
    Path(folder).mkdir(mode=0o700)
    return folder
