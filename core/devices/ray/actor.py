"""The Ray actor of a slot.

It travels by value to nodes that need not have mpconsole, so it imports none of our code until
it has unpacked the copy that comes with it.
"""

import importlib
import io
import socket
import sys
import tempfile
import zipfile
from typing import Any

import ray


class Actor:
    async def open(self, code: bytes, resource: str, order: bytes) -> str:
        """Set the node up, and return its id."""
        folder = tempfile.mkdtemp(prefix="mpconsole-")
        zipfile.ZipFile(io.BytesIO(code)).extractall(f"{folder}/code")
        sys.path.insert(0, f"{folder}/code")
        context = ray.get_runtime_context()
        node_id = str(context.get_node_id())
        assigned = context.get_accelerator_ids().get(resource, [])
        host = socket.gethostname()
        if sum(node["Alive"] and node["NodeManagerHostname"] == host for node in ray.nodes()) > 1:
            host += f"-{node_id[:4]}"
        module = importlib.import_module("mpconsole.core.devices.ray.node")
        self._node = module.Node(folder, node_id, host, assigned, order)
        return node_id

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._node, method)(*arguments)
