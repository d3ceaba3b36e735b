"""A device for tests: `python stand_in.py CONFIG [CHECKPOINT]`, or imported by a pytest test.

It loses one token of 64 for each weight that the config lowers. Each call adds a line to
`calls.jsonl` in the working folder, and `mishaps.json` there says what goes wrong on which call:
`3`, `3+` from then on, `*` on all, or `>8` when more weights than that are lowered, `<8` fewer.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

BASELINE_TOKENS = 62


def _now(when, call, lowered):
    if when[0] in "<>":
        return lowered < int(when[1:]) if when[0] == "<" else lowered > int(when[1:])
    return when in ("*", str(call)) or (when.endswith("+") and call >= int(when[:-1]))


def trial(config, checkpoint=None):
    lowered = [name for name, dtype in json.loads(Path(config).read_text()).items() if "4" in dtype]
    with Path("calls.jsonl").open("a+") as calls:
        files = sorted(path.name for path in Path(checkpoint).iterdir()) if checkpoint else None
        record = {"lowered": lowered, "pid": os.getpid(), "files": files}
        print(json.dumps(record), file=calls)
        calls.seek(0)
        call = len(calls.readlines())
    mishaps = json.loads(Path("mishaps.json").read_text()) if Path("mishaps.json").exists() else {}
    mishap = next((what for when, what in mishaps.items() if _now(when, call, len(lowered))), None)

    source = "explicit dict" if mishap == "ignore" else config
    if mishap in ("deaf", "deaf, but logs"):
        lowered = []
    if os.environ.get("TTXLA_LOGGER_LEVEL") == "INFO" and mishap != "deaf":
        print(f"Applied {len(lowered) + 1} weight dtype overrides from {source}")
    if str(mishap).startswith("say "):
        print(mishap.removeprefix("say "))
    if mishap == "out of memory":
        sys.exit("RuntimeError: Out of Memory: Not enough space to allocate 1024 B DRAM buffer")
    if mishap in ("skip", "xfail"):
        import pytest

        getattr(pytest, mishap)("this needs a larger card")
    if mishap == "crash":
        os.abort()
    if mishap == "hang":
        subprocess.run(["sleep", "600"], check=False)
    if mishap == "noise":
        sys.stdout.buffer.write(b"\xff\xfe\x00[/dev/tenstorrent/0]" + b"." * 3_000_000 + b"\r")
    accuracy = 100 * max(BASELINE_TOKENS - len(lowered), 0) / 64
    if isinstance(mishap, float):
        accuracy = mishap
    if mishap == "drift":
        accuracy -= 4 * (call - 1)
    if mishap == "pcc":
        print(f"PCC: {0.9999 - 0.0021 * len(lowered):.4f}.")
    elif mishap == "older line":
        print(f"Token accuracy: TOP1={accuracy:.2f}%, TOP5=99.80%")
    elif mishap == "tt-metal":
        print(f"Top1 Accuracy: {accuracy:.2f}%, Top5 Accuracy: 99.80%")
    elif mishap == "own line":
        print(f"agreement so far: 3\nagreement: {accuracy:.2f}")
    elif mishap == "cut short":
        print("  TOP1 - min=1.00%  p5=8")
    elif mishap != "silence":
        print(f"  TOP1 - min=1.00%  p5={accuracy:.2f}%  median=70.31%  mean=67.97%  max=99.00%")
    if mishap == "teardown":
        time.sleep(600)


if __name__ == "__main__":
    trial(*sys.argv[1:])
