"""The client's side of a worker: a process that answers requests with `backends/serving.py`."""

from __future__ import annotations

import json
import socket
import subprocess
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from mpconsole.core.devices.jobs import Exit, module_command

HUNG_UP = Exit(error="the worker ended without an answer")
_MAX_REPLY_BYTES = 1 << 28


class Channel:
    """A socket to a worker, which gets the other end, `theirs`, as its standard input."""

    def __init__(self) -> None:
        self._socket, self.theirs = socket.socketpair()
        self._thread = ThreadPoolExecutor(1)

    def ask(self, request: object, log: Path) -> Future[Exit]:
        """Of plain JSON. Its output meanwhile goes to `log`. If it hangs up, that is `HUNG_UP`."""
        message = json.dumps({"log": str(log), "request": request})
        return self._thread.submit(self._exchange, message.encode() + b"\n")

    def close(self) -> None:
        """An idle worker takes this as its end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, if it waits for an answer
        self._thread.shutdown()
        self._socket.close()

    def _exchange(self, message: bytes) -> Exit:
        with suppress(OSError), self._socket.makefile("rb") as replies:
            self._socket.sendall(message)
            line = replies.readline(_MAX_REPLY_BYTES)
            if line.endswith(b"\n"):
                return Exit(**json.loads(line))
            if len(line) == _MAX_REPLY_BYTES:
                return Exit(error=f"the worker's answer is over {_MAX_REPLY_BYTES >> 20} MiB")
        return HUNG_UP


class Worker(Channel):
    """One of our modules as a plain child, which shares this process's group and device locks."""

    def __init__(
        self, module: str, env: Mapping[str, str] | None = None, output: IO[bytes] | None = None
    ) -> None:
        super().__init__()
        with self.theirs:
            self.process = subprocess.Popen(
                module_command(module),
                stdin=self.theirs.fileno(),
                stdout=output,
                stderr=output,
                env=env,
                close_fds=False,
            )

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        super().close()

    def _exchange(self, message: bytes) -> Exit:
        answer = super()._exchange(message)
        return unanswered(self.process.wait()) if answer is HUNG_UP else answer


def unanswered(code: int) -> Exit:
    return Exit(code=code) if code else Exit(code=0, error=HUNG_UP.error)
