"""Messages over a pair of byte streams, as lines of JSON, and the far end that answers them.

Lines of ASCII pass through any launcher, however it buffers. Each end sends an empty line now and
then, so that a link that has gone silent is told from a job that has.
"""

from __future__ import annotations

import asyncio
import base64
import io
import json
import os
import queue
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from mpconsole.core.devices.remote.bootstrap import MARK
from mpconsole.core.devices.remote.node import Node

_BEATS = 10  # within the time that a link may be silent
_BYTES = "$bytes"
_READ_BYTES = 1 << 20


class Link:
    """`heard` gets each message, `noise` each other line, and `ended` the cause, in threads."""

    def __init__(
        self,
        incoming: io.BufferedIOBase,
        outgoing: IO[bytes],
        heard: Callable[[Any], object],
        ended: Callable[[str], object],
        noise: Callable[[bytes], object] = lambda _: None,
    ) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._heard, self._ended, self._noise = heard, ended, noise
        self._unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._silent_beats = 0

    def start(self) -> None:
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def watch(self, patience: float) -> None:
        """From now on, it ends if nothing comes for this many seconds."""
        threading.Thread(target=self._beat, args=(patience,), daemon=True).start()

    def send(self, message: object) -> None:
        self.send_line(MARK + json.dumps(message, default=_as_text).encode())

    def send_line(self, line: bytes) -> None:
        self._unsent.put(line + b"\n")

    def close(self) -> None:
        self._closed.set()
        self._unsent.put(b"")

    def _read(self) -> None:
        pending = bytearray()
        try:
            while chunk := self._incoming.read1(_READ_BYTES):
                self._silent_beats = 0
                *whole, rest = chunk.split(b"\n")
                for part in whole:
                    self._take(bytes(pending + part))
                    pending.clear()
                pending += rest
        except (OSError, ValueError):
            self._ended("its output is garbled: a launcher must pass it on unchanged")
        self._ended("")

    def _take(self, line: bytes) -> None:
        _, ours, text = line.partition(MARK)
        if ours:
            self._heard(json.loads(text, object_hook=_as_bytes))
        elif line.strip():
            self._noise(line)

    def _write(self) -> None:
        with suppress(OSError), self._outgoing:  # the reader will tell
            while line := self._unsent.get():
                self._outgoing.write(line)
                self._outgoing.flush()

    def _beat(self, patience: float) -> None:
        """It counts beats, so the time that this host has slept is not held against the other."""
        while not self._closed.wait(patience / _BEATS):
            self.send_line(b"")
            self._silent_beats += 1
            if self._silent_beats > _BEATS:
                self._ended(f"no answer in {patience:g} s")
                return


def _as_text(value: bytes) -> dict[str, str]:
    return {_BYTES: base64.b64encode(value).decode()}


def _as_bytes(fields: dict[str, Any]) -> object:
    return base64.b64decode(fields[_BYTES]) if _BYTES in fields else fields


def serve(node: Node, incoming: io.BufferedIOBase, outgoing: IO[bytes], patience: float) -> None:
    """Answer calls until the link ends or a scheduler says to leave. Then end every job."""

    async def until_ended() -> None:
        loop, over = asyncio.get_running_loop(), asyncio.Event()

        async def answer(number: int, method: str, *arguments: object) -> None:
            try:
                link.send([number, await getattr(node, method)(*arguments), ""])
            except Exception as error:
                link.send([number, None, f"{type(error).__name__}: {error}"])

        link = Link(
            incoming,
            outgoing,
            heard=lambda call: asyncio.run_coroutine_threadsafe(answer(*call), loop),
            ended=lambda _: loop.call_soon_threadsafe(over.set),
        )
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            loop.add_signal_handler(number, over.set)
        link.start()
        link.watch(patience)
        await over.wait()
        link.close()  # first: the jobs that we end have not failed
        await node.close()
        node.remove()  # a container or a Slurm job takes the watchdog with it
        os._exit(0)  # a thread still waits on the input

    asyncio.run(until_ended())
