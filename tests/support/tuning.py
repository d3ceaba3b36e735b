"""Made-up timings, and a script that prints what a Triton script would."""

import itertools
import math
import random
import shlex
import sys

from mpconsole.core.autotune.timings_file import TimingsFile

_SCRIPT = """\
import json, os, pathlib, sys, time
m = int(sys.argv[1])
with open("calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
if os.path.exists(f"crash-{m}"):
    sys.exit("RuntimeError: CUDA error: an illegal memory access")
if os.path.exists(f"silent-{m}"):
    sys.exit()
while os.path.exists(f"hang-{m}"):
    time.sleep(0.05)
assert os.environ["TRITON_PRINT_AUTOTUNING"] == os.environ["TRITON_CACHE_AUTOTUNING"] == "1"
cached = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "HASH", "gemm.autotune.json")
if cached.exists():
    sys.exit()
options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}
blocks = {16: m * 0.5, 32: 2.0, 256: float("inf")}
spelled = {b: ", ".join(f"{k}: {v}" for k, v in {"BLOCK": b, **options}.items()) for b in blocks}
for block in blocks:
    print(f"Autotuning kernel gemm with config {spelled[block]}")
print("Autotuning failed with out of resource: shared memory")
options["pre_hook"] = None
timings = [[{"kwargs": {"BLOCK": b}, **options}, [ms] * 3] for b, ms in blocks.items()]
cached.parent.mkdir(parents=True, exist_ok=True)
cached.write_text(json.dumps({"key": [m, "torch.float16"], "configs_timings": timings}))
print(f"Triton autotuning for function gemm,\\nwith key as ({m}, 'torch.float16'),")
print(f"finished after 0.10s,\\nbest config selected: {spelled[min(blocks, key=blocks.get)]};")
"""


def script_command(folder):
    """BLOCK=16 takes m / 2 ms, 32 takes 2 and 256 fails. Files such as `crash-4` spoil a shape."""
    (folder / "script.py").write_text(_SCRIPT)
    return shlex.join([sys.executable, "-S", "script.py"]) + " {m}"


def made_up_recording(sizes=(64, 256, 1024, 4096), tiles=(16, 32, 64, 128, 256), seed=0):
    """A matmul on 80 cores: whole waves of tiles, a cost for loads, and a limit on memory."""
    noise = random.Random(seed)
    shapes = [{"rows": m, "cols": n} for m, n in itertools.product(sizes, repeat=2)]
    configs = [
        {"tile_rows": m, "tile_cols": n, "depth": depth}
        for m, n, depth in itertools.product(tiles, tiles, (1, 2, 4))
    ]

    def ms(shape, config):
        m, n, depth = config.values()
        if (m + n) * depth > 1000:
            return None
        waves = math.ceil(math.ceil(shape["rows"] / m) * math.ceil(shape["cols"] / n) / 80)
        return waves * (m * n + 200 * (m + n) / depth + 2000) * noise.uniform(1, 1.01) / 1e6

    timings = [{number: ms(shape, c) for number, c in enumerate(configs)} for shape in shapes]
    return TimingsFile(shapes, configs, timings)


def write_recording(path, recording):
    lines = [[*recording.shapes[0], *recording.configs[0], "ms"]]
    for shape, timings in zip(recording.shapes, recording.timings, strict=True):
        for config, ms in timings.items():
            lines.append([*shape.values(), *recording.configs[config].values(), ms or "inf"])
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path
