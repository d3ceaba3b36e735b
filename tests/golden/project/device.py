"""The device of the golden runs: `python device.py CONFIG`.

It loses one token of 64 for each weight in bfp4. Each call adds a line to `calls`, and
`mishaps.json` says what goes wrong on which call.
"""

import json
import sys
import time
from pathlib import Path

dtypes = list(json.loads(Path(sys.argv[1]).read_text()).values())
in_bfp4, in_bfp8 = dtypes.count("bfp_bf4"), dtypes.count("bfp_bf8")

with Path("calls").open("a+") as calls:
    print(in_bfp4, file=calls)
    calls.seek(0)
    call = len(calls.readlines())
mishaps = Path("mishaps.json")
mishap = json.loads(mishaps.read_text()).get(str(call)) if mishaps.exists() else None

print(f"Applied {len(dtypes)} weight dtype overrides from {sys.argv[1]}", flush=True)
if mishap == "hang":
    time.sleep(600)
if mishap == "out of memory":
    sys.exit("RuntimeError: Out of Memory: Not enough space to allocate 1024 B DRAM buffer")
accuracy = 0.0 if mishap == "lie" else 100 * (62 - in_bfp4) / 64
print(f"  TOP1 - min=1.00%  p5={accuracy:.2f}%  median=97.31%  mean=97.97%  max=99.00%")
print(f"Avg. samples per second: {40 + in_bfp8 / 2 + in_bfp4:.1f}")
print(f"PCC: {0.9999 - 0.0021 * in_bfp4:.4f}")
assert mishap != "assertion", "the outputs differ"
