"""Real searches that need no torch: a made-up model, its scores, and a stand-in device."""

import json
import sys
from pathlib import Path

import msgspec

from mpconsole.core.files import cache
from mpconsole.core.measure import preflight as inspection
from mpconsole.core.measure.models import local_revision
from mpconsole.core.runs import control
from mpconsole.core.search.spec import SearchSpec
from support.inventories import decoder

# It waits while a file named `hold` exists, and crashes while one named `crash` does.
DEVICE = r"""
import json, os, sys, time
dtypes = list(json.load(open(sys.argv[1])).values())
lowered = dtypes.count("bfp_bf4")
print(f"opening [/dev/tenstorrent/0] \x1b]2;hijacked\x07\x1b[2Jwith {lowered} lowered")
while lowered and os.path.exists("hold"):
    time.sleep(0.05)
if os.path.exists("crash"):
    print("the card is warm")
    sys.exit("RuntimeError: [bold]the card hung")
top1 = 95 - 0.02 * lowered**2 + (dtypes[0] == "bf16") * (4 - 0.1 * dtypes.count("bfp_bf8"))
print(f"TOP1 — min={top1:.2f}%  p5={top1:.2f}%  median={top1:.2f}%  mean={top1:.2f}%  max=99.00%")
"""


def stand_in_search(folder, layers=6, **settings):
    folder = Path(folder)
    model = folder / "Tiny"
    if not model.exists():
        model.mkdir()
        (model / "config.json").write_text("{}")
        revision = local_revision(str(model))
        inventory = msgspec.structs.replace(decoder(layers), model=str(model), revision=revision)
        cache.store(
            "inventories", inspection._inventory_key(str(model), revision, False), inventory
        )
        scores = {weight.name: 1 / place for place, weight in enumerate(inventory.weights, 1)}
        (folder / "scores.json").write_text(json.dumps(scores))
        (folder / "device.py").write_text(DEVICE, encoding="utf-8")
    command = f"{sys.executable} -S -Xutf8 device.py {{config}}"
    given = {"model": "./Tiny", "scores": "scores.json", "command": command, "retries": 0}
    return SearchSpec(workdir=str(folder), **(given | settings))


def ended(state):
    for _ in control.follow(state):
        pass
    return state
