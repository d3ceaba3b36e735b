"""The rank processes of one worker. They stay warm, and a smaller case uses the first few."""

import json
import os
import selectors
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil

from mpconsole.core.bench.protocol import Raised, Skipped
from mpconsole.core.devices.job import module_command
from mpconsole.core.devices.processes import describe_exit

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class RankDied(RuntimeError):
    pass


class _Rank:
    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        # The ranks share a host, so they listen on nothing but loopback.
        env = os.environ | {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
        with theirs:
            self.process = subprocess.Popen(
                module_command("mpconsole.backends.bench.rank"),
                stdin=theirs.fileno(),
                env=env,
                close_fds=False,  # it holds the device's lock too
            )


class Crew:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ranks: list[_Rank] = []
        self._meetings = 0
        self._group_size = 0

    def meeting_file(self, ranks: int) -> str:
        """Where `ranks` ranks find each other; the same file for as long as their group lasts."""
        if ranks > 1 and ranks != self._group_size:
            self._meetings, self._group_size = self._meetings + 1, ranks
        return str(self._folder / str(self._meetings))

    def ask(self, requests: Sequence[object], reply_type: Any) -> list[Any]:
        """One request for each rank. If one gives up, its reply comes last, and all are ended."""
        while len(self._ranks) < len(requests):
            self._ranks.append(_Rank())
        log = _own_log()
        replies: list[Any] = []
        with selectors.DefaultSelector() as waiting:
            for number, request in enumerate(requests):
                channel = self._ranks[number].channel
                channel.sendall(msgspec.json.encode({"log": log, "request": request}) + b"\n")
                waiting.register(channel, selectors.EVENT_READ, number)
            while len(replies) < len(requests):
                ready, _ = waiting.select()[0]
                waiting.unregister(ready.fileobj)
                replies.append(self._reply(ready.data, reply_type))
                if isinstance(replies[-1], Raised | Skipped):
                    self.dismiss()
                    break
        return replies

    def dismiss(self) -> None:
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.wait()
            rank.channel.close()
        self._ranks, self._group_size = [], 0

    def _reply(self, number: int, reply_type: Any) -> Any:
        rank = self._ranks[number]
        try:
            with rank.channel.makefile("rb") as replies:
                answer = json.loads(replies.readline())
        except (ConnectionError, ValueError):
            raise RankDied(f"rank {number}: {describe_exit(rank.process.wait())}") from None
        if "error" in answer:
            return Raised(answer["error"].strip().partition("\n")[0])
        return msgspec.convert(answer["reply"], reply_type)


def _own_log() -> str:
    files = psutil.Process().open_files()
    return next((file.path for file in files if file.fd == sys.stdout.fileno()), os.devnull)
