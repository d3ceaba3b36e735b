"""A device for tests: `python stand_in.py CONFIG [CHECKPOINT]`, or imported by a pytest test.

It loses one token of 64 for each weight that the config lowers. Each call adds a line to
`calls.jsonl` in the working folder, and `mishaps.json` there says what goes wrong on which call.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

BASELINE_TOKENS = 62


def trial(config, checkpoint=None):
    lowered = [name for name, dtype in json.loads(Path(config).read_text()).items() if "4" in dtype]
    with Path("calls.jsonl").open("a+") as calls:
        files = sorted(path.name for path in Path(checkpoint).iterdir()) if checkpoint else None
        print(json.dumps({"lowered": lowered, "pid": os.getpid(), "files": files}), file=calls)
        calls.seek(0)
        call = len(calls.readlines())
    mishaps = json.loads(Path("mishaps.json").read_text()) if Path("mishaps.json").exists() else {}
    mishap = mishaps.get(str(call), mishaps.get("*"))

    source = "explicit dict" if mishap == "ignore" else config
    print(f"Applied {len(lowered) + 1} weight dtype overrides from {source}")
    if mishap == "crash":
        os.abort()
    if mishap == "hang":
        subprocess.run(["sleep", "600"], check=False)
    if mishap == "noise":
        sys.stdout.buffer.write(b"\xff\xfe\x00[/dev/tenstorrent/0]" + b"." * 3_000_000 + b"\r")
    accuracy = 100 * max(BASELINE_TOKENS - len(lowered), 0) / 64
    if mishap == "tt-metal":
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
