"""The worker's side of a warm job.

It imports the standard library alone, so a worker under the user's own interpreter can load it by
path. Standard input is a socket to the runner: one JSON line in, one JSON line out.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

_STDIN, _STDOUT, _STDERR = 0, 1, 2

_log = Path(os.devnull)


def serve(handle: Callable[[Any], object], bad_input: "tuple[type[Exception], ...]" = ()) -> None:
    """Answer each request with `handle(request)`, as JSON, until the runner hangs up.

    What is printed meanwhile goes to that job's log. An exception of a `bad_input` type is the
    user's to fix, and is not retried. After any other, the runner starts a fresh worker.
    """
    global _log
    channel = os.dup(_STDIN)
    _redirect(os.devnull, os.O_RDONLY, _STDIN)
    with os.fdopen(channel, "rb") as requests, os.fdopen(os.dup(channel), "wb") as replies:
        for line in requests:
            message = json.loads(line)
            _log = Path(message["log"])
            _redirect(message["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, _STDOUT, _STDERR)
            try:
                answer = json.dumps({"reply": handle(message["request"])})
            except bad_input as error:
                answer = json.dumps({"error": str(error), "bad_input": True})
            except Exception as error:
                traceback.print_exc()
                answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
            sys.stdout.flush()
            sys.stderr.flush()
            replies.write(answer.encode() + b"\n")
            replies.flush()


def serve_typed(
    handle: Callable[[Any], object], request_type: Any, *bad_input: "type[Exception]"
) -> None:
    """`serve` for our own workers, whose requests and replies are structs."""
    import msgspec

    def converted(request: object) -> object:
        return msgspec.to_builtins(handle(msgspec.convert(request, request_type)))

    serve(converted, bad_input)


def own_log() -> Path:
    """That of the job in hand."""
    return _log


def progress(label: str, done: int, total: int) -> None:
    """Move the run's progress bar. In a log's view, each step overwrites the one before."""
    print(f"\r[progress] {label} {done}/{total}", end="\r" if done < total else "\n", flush=True)


def _redirect(path: str, flags: int, *targets: int) -> None:
    opened = os.open(path, flags, 0o600)
    for target in targets:
        os.dup2(opened, target)
    os.close(opened)
