"""A node at the far end of `ssh` or a launcher: starting it, calling it, and why it has ended."""

import base64
import io
import itertools
import os
import shlex
import subprocess
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from mpconsole.core.devices.processes import CHILD_MARKER, RUN_MARKER, describe_exit, end_all
from mpconsole.core.devices.remote import bootstrap, transfer
from mpconsole.core.devices.remote.hosts import Route
from mpconsole.core.devices.remote.lease import STOP_SECONDS, Lost, NodeError, pending
from mpconsole.core.devices.remote.link import Link
from mpconsole.core.quantities import number
from mpconsole.core.streams.lines import printable

_PATIENCE = "MPCONSOLE_LINK_TIMEOUT"
_EXIT_SECONDS = 2.0
_NEW_ENOUGH = "import sys; sys.exit(sys.version_info < (3, 9))"
# The folder that a login starts in may have a `random.py`.
_WITHOUT_CWD = "import sys; sys.path[:] = filter(None, sys.path)"
_NEEDS_A_PERSON = ("Host key verification failed", "Permission denied")


def patience() -> float:
    """The seconds for which a link may be silent."""
    return max(1.0, number(os.environ.get(_PATIENCE) or 60, _PATIENCE))


class Connection:
    """Calls may be made at once. They wait until the node is there, however long it queues."""

    def __init__(self, route: Route, workdir: str = "") -> None:
        self.ended: Future[str] = pending()  # with the cause
        self._route, self._patience = route, patience()
        self._said: deque[str] = deque(maxlen=1)
        self._calls: dict[int, Future[Any]] = {}
        self._unsent: list[object] | None = []  # None once the node is there
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        env = route.environment(os.environ)
        env.pop(RUN_MARKER, None)
        # With no terminal and no askpass, neither ssh nor a jump host's can prompt.
        env["SSH_ASKPASS_REQUIRE"] = "never"
        try:
            self.process = subprocess.Popen(
                route.command(),
                cwd=workdir or None,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise Lost(f"cannot start {route.command()[0]}: {error.strerror}") from None
        assert self.process.stdin
        self._errors = threading.Thread(target=self._read_errors, daemon=True)
        self._errors.start()
        output = cast(io.BufferedIOBase, self.process.stdout)
        self._link = Link(output, self.process.stdin, self._heard, self._end, self._note)
        self._link.send_line(_script(route).encode())
        self._link.start()
        if not route.may_queue:
            self._link.watch(self._patience)

    @property
    def last_words(self) -> str:
        """Of ssh or the launcher, such as why it queues."""
        return "".join(self._said)

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        future: Future[Any] = pending()
        with self._lock:
            if self.ended.done():
                future.set_exception(Lost(self.ended.result()))
                return future
            self._calls[call := next(self._numbers)] = future
            send = self._link.send if self._unsent is None else self._unsent.append
            send([call, method, *arguments])
        return future

    def close(self) -> None:
        """Blocks until the node has ended its jobs, if it can be told to."""
        answers = self._unsent is None and not self.ended.done()
        self._end("closed")
        self._link.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS * answers)
        if self.process.poll() is None:  # a queued job is withdrawn on SIGTERM
            end_all([self.process.pid], CHILD_MARKER, f"link-{self.process.pid}")
            self.process.poll()

    def _heard(self, message: Any) -> None:
        if message is None:
            self._greeted()
            return
        call, answer, error = message
        with self._lock:
            future = self._calls.pop(call, None)
        if future and error:
            future.set_exception(NodeError(printable(error)))
        elif future:
            future.set_result(answer)

    def _greeted(self) -> None:
        if self._unsent is None:
            self._end("it starts several copies of its command, where one is needed: add -n 1")
            return
        code = base64.b64encode(transfer.packed_code())
        with self._lock:
            self._link.send_line(b"%f %b" % (self._patience, code))
            for call in self._unsent:
                self._link.send(call)
            self._unsent = None
        self._said.clear()
        if self._route.may_queue:
            self._link.watch(self._patience)

    def _end(self, cause: str) -> None:
        cause = cause or self._cause()
        with self._lock:
            if self.ended.done():
                return
            self.ended.set_result(cause)
            calls, self._calls = self._calls, {}
        for future in calls.values():
            future.set_exception(Lost(cause))

    def _cause(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        self._errors.join(_EXIT_SECONDS)
        said, code = self.last_words, self.process.returncode
        if self._route.host.ssh and any(sign in said for sign in _NEEDS_A_PERSON):
            return f"{said.rstrip('.')}; `ssh {self._route.host.ssh}` must work with no prompt"
        if said or code:
            return said or describe_exit(code)
        if self._unsent is None:
            return "the link was closed"
        return "it ended at once: a launcher must pass its input on, as `docker exec -i` does"

    def _read_errors(self) -> None:
        for line in self.process.stderr or ():
            self._note(line)

    def _note(self, line: bytes) -> None:
        text = printable(line.decode(errors="replace")).strip()[:300]
        # Behind a jump host, ssh gives the cause first, and then this.
        if text and not (self._said and text.startswith(("Connection closed", "kex_exchange"))):
            self._said.append(text)


def _script(route: Route) -> str:
    """One compound command, so the shell has read all of it when Python takes the input over."""
    source = shlex.quote(f"{_WITHOUT_CWD}\n{Path(bootstrap.__file__).read_text()}")
    pythons = " ".join(
        "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
        for path in route.pythons
    )
    absent = shlex.quote(f"no Python 3.9 or newer is there: tried {', '.join(route.pythons)}")
    script = f"""for python in {pythons}; do
        "$python" -c '{_NEW_ENOUGH}' </dev/null >/dev/null 2>&1 && exec "$python" -c {source}
    done; echo {absent} >&2; exit 127"""
    if setup := route.host.setup:
        script = f"{{\n{setup}\n}} </dev/null >&2 || exit\n{script}"
        script = f"exec bash -c {shlex.quote(script)}"
    return f"{{ {script}; }}"
