"""The Ray actor of a slot. It travels by value with `bootstrap`, to nodes without mpconsole."""

import socket
from typing import Any

import ray

from mpconsole.core.devices.remote import bootstrap


class Actor:
    async def open(self, code: bytes, resource: str) -> tuple[str, str, list[str]]:
        """The Ray node's id and name, and the accelerators that Ray has given this actor."""
        self._node = bootstrap.new_node(code)
        context = ray.get_runtime_context()
        node_id, host = str(context.get_node_id()), socket.gethostname()
        if sum(node["Alive"] and node["NodeManagerHostname"] == host for node in ray.nodes()) > 1:
            host += f"-{node_id[:4]}"
        return node_id, host, list(map(str, context.get_accelerator_ids().get(resource, [])))

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._node, method)(*arguments)
