"""Do the matmul timings of `mpconsole bench` agree with torch.utils.benchmark's, within 10 %?

A shared host's speed drifts by more than that within seconds. So the worker's own workload and
timer take short turns with torch's, in one process, and each pair of turns gives one ratio.
"""

import argparse
import sys
from statistics import median

import torch
from torch.utils.benchmark import Timer

from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.timing import time_workload
from mpconsole.backends.bench.workload import Place
from mpconsole.core.bench.builtin import builtins

ALLOWED_PERCENT = 10


def paired_turns(dtype, side, turns, seconds):
    """Our median and torch's, in milliseconds, for each turn."""
    place = Place(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    case = {"m": side, "k": side, "n": side, "in_dtype_str": dtype, "out_dtype_str": dtype}
    workload = build(builtins()["gemm_simple_with_dtype"].problem(case, devices=1), place)
    a, b = (torch.randn(side, side, device=place.device).to(getattr(torch, dtype)) for _ in "ab")
    names = {"torch": torch, "a": a, "b": b}
    timer = Timer("torch.mm(a, b.t())", globals=names, num_threads=torch.get_num_threads())
    for _ in range(turns):
        theirs = timer.blocked_autorange(min_run_time=seconds).median
        (ours,) = time_workload(workload, place, runs=max(5, round(seconds / theirs)), warmups=3)
        yield median(ours), theirs * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[256, 512, 1024])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--turns", type=int, default=25)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each turn")
    options = parser.parse_args()
    print("| dtype | m = k = n | mpconsole, ms | torch.utils.benchmark, ms | median difference |")
    print("| --- | ---: | ---: | ---: | ---: |")
    differences = []
    for dtype in options.dtypes:
        for side in options.sides:
            pairs = list(paired_turns(dtype, side, options.turns, options.seconds))
            ours, theirs = map(median, zip(*pairs, strict=True))
            differences.append(100 * (median(mine / torchs for mine, torchs in pairs) - 1))
            print(f"| {dtype} | {side} | {ours:.3f} | {theirs:.3f} | {differences[-1]:+.1f} % |")
    worst = max(map(abs, differences))
    print(f"\nLargest difference: {worst:.1f} %, with {torch.get_num_threads()} threads.")
    sys.exit(worst > ALLOWED_PERCENT)


if __name__ == "__main__":
    main()
