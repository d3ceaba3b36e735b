"""Do the median times of `mpconsole bench` agree with torch.utils.benchmark's, within 10 %?

The two take turns, and each figure is the median of its rounds, so drift counts against neither.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.benchmark import Timer

ALLOWED_PERCENT = 10


def ours(cases, runs, folder):
    listed = [{"m": side, "k": side, "n": side, "dtype": dtype} for dtype, side in cases]
    for case, count in zip(listed, runs, strict=True):
        case["num_runs"] = count
        case["in_dtype_str"] = case["out_dtype_str"] = case.pop("dtype")
    entry = {"benchmark_name": "gemm_simple_with_dtype", "benchmark_params": listed}
    sweep = folder / "sweep.yaml"
    sweep.write_text(json.dumps({"benchmarks": [entry | {"warmup_tries": 10}]}))
    command = [Path(sys.executable).with_name("mpconsole"), "bench", "--config", sweep, "--json"]
    env = os.environ | {"MPCONSOLE_HOME": str(folder / "home")}
    printed = subprocess.run(command, env=env, capture_output=True, check=True).stdout
    return [row["step_time_ms_p50"] for row in json.loads(printed)["benchmarks"][0]["results"]]


def theirs(cases, seconds):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    medians = []
    for dtype, side in cases:
        a, b = (torch.randn(side, side, device=device).to(getattr(torch, dtype)) for _ in "ab")
        names = {"torch": torch, "a": a, "b": b}
        timer = Timer("torch.mm(a, b.t())", globals=names, num_threads=torch.get_num_threads())
        medians.append(timer.blocked_autorange(min_run_time=seconds).median * 1e3)
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[256, 512, 1024])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    options = parser.parse_args()
    cases = [(dtype, side) for dtype in options.dtypes for side in options.sides]
    # Both sides measure for as long: a shorter look would catch more lucky moments.
    runs = [max(5, round(1e3 * options.seconds / ms)) for ms in theirs(cases, options.seconds)]
    with tempfile.TemporaryDirectory() as folder:
        rounds = [
            (ours(cases, runs, Path(folder)), theirs(cases, options.seconds))
            for _ in range(options.rounds)
        ]
    print("| dtype | m = k = n | mpconsole, ms | torch.utils.benchmark, ms | difference |")
    print("| --- | ---: | ---: | ---: | ---: |")
    differences = []
    for index, (dtype, side) in enumerate(cases):
        mine, torchs = (statistics.median(each[who][index] for each in rounds) for who in (0, 1))
        differences.append((mine / torchs - 1) * 100)
        print(f"| {dtype} | {side} | {mine:.3f} | {torchs:.3f} | {differences[-1]:+.1f} % |")
    worst = max(map(abs, differences))
    print(f"\nLargest difference: {worst:.1f} %, with {torch.get_num_threads()} threads.")
    sys.exit(worst > ALLOWED_PERCENT)


if __name__ == "__main__":
    main()
