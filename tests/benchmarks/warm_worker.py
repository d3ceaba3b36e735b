"""The cost of a shape in the warm worker, beside one process a shape under Triton's autotuner.

    python tests/benchmarks/warm_worker.py [--shapes 120] [--processes 8]

Both sides go through `mpconsole tune`, and try every one of the same configs on the same kernel.
Each run is timed whole, start-up included. With no GPU the kernel is interpreted, so the figures
show the cost around the kernel, and leave out compiling and a GPU's own timing loops.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from side_by_side import mpconsole

IN_FEATURES, INDEX_SIZE = 64, 32
FIXED = {
    "BLOCK_SIZE_M": 128,
    "BLOCK_SIZE_N": 64,
    "GROUP_SIZE_M": 8,
    "num_warps": 4,
    "num_stages": 3,
}
DEPTHS = (32, 64, 128, 256)

SCRIPT = f"""
import sys
from mpconsole.backends.autotune.device import open_device

device = open_device()
import triton
from mpconsole.backends.autotune.gather import COL

fixed = {FIXED}
options = {{name: fixed.pop(name) for name in ("num_warps", "num_stages")}}
configs = [triton.Config(fixed | {{"BLOCK_SIZE_K": depth}}, **options) for depth in {DEPTHS}]
timer = lambda launch, quantiles: [device.time_ms(launch)] * 3
tuned = triton.autotune(configs, key=["m"], do_bench=timer)(COL.function)
shape = dict(in_features={IN_FEATURES}, hidden={4 * IN_FEATURES}, index_size={INDEX_SIZE})
case = COL.case(shape | {{"batch": int(sys.argv[1])}}, device.name)
tuned[case.grid](*case.args)
"""


def tune(folder, *options):
    return mpconsole(Path(folder), "tune", *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", type=int, default=120, help="for the warm worker")
    parser.add_argument("--processes", type=int, default=8, help="shapes for the other side")
    arguments = parser.parse_args()
    fields = [f"{name}={value}" for name, value in FIXED.items()]
    fields.append(f"BLOCK_SIZE_K={','.join(map(str, DEPTHS))}")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(SCRIPT)
        warm = tune(
            folder,
            *("--in-features", str(IN_FEATURES), "--mode", "col", "--strategy", "exhaustive"),
            *("--grid", f"batch=1..{arguments.shapes} index_size={INDEX_SIZE}"),
            *("--candidates", " ".join(fields)),
        )
        command = shlex.join([sys.executable, "script.py"]) + " {m}"
        cold = tune(folder, "--command", command, "--grid", f"m=1..{arguments.processes}")

    print(f"| method ({warm.document['timing']}) | shapes | configs a shape | total | a shape |")
    print("| --- | ---: | ---: | ---: | ---: |")
    costs = []
    for method, done in {"one process a shape": cold, "warm worker": warm}.items():
        run, seconds = done.document, done.seconds
        shapes = len(run["table"])
        costs.append(seconds / shapes)
        each = run["measurements"] / shapes
        print(f"| {method} | {shapes} | {each:g} | {seconds:.1f} s | {costs[-1]:.3f} s |")
    print(f"\nA shape costs {costs[0] / costs[1]:.1f} times less in the warm worker.")


if __name__ == "__main__":
    main()
