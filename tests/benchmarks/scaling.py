"""How runs scale: speed-up over slots, and the engine's own cost per case.

Real runs, with stand-in devices that sleep or answer at once. Times are the journal's, from the
first job's launch to the run's end, so a runner's start-up is left out.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.files.home import home
from mpconsole.core.runs import control
from support.engine import jobs_kind, start
from support.sweeps import entry, write_sweep

SLEEPER = """
import time

def nap(n, seconds, trace_dir):
    time.sleep(seconds)
    return {}

def nap_calculate_metrics(n):
    return {"n": n}, {"naps": 1}
"""


def commands(seconds, cases, devices):
    return start(
        f"{f'sleep {seconds}; ' * bool(seconds)}echo result 1", repeat=cases, devices=devices
    )


def sweep(seconds, cases, devices):
    folder = Path(tempfile.mkdtemp(dir=home()))
    (folder / "sleeper.py").write_text(SLEEPER)
    axes = {"n": {"start": 1, "end": cases, "increase_by": 1}, "seconds": seconds}
    path = write_sweep(folder, entry("sleeper.nap", axes, csv_path="out", xlml_metrics_dir="out"))
    return control.start(BenchSpec(config=str(path), workdir=str(folder), devices=devices))


KINDS_OF_JOB = {"a process a case": commands, "`bench`, in a warm worker": sweep}


def timed(begin, seconds, cases, slots):
    """Seconds for a run, and the bytes of its journal."""
    state = begin(seconds, cases, f"cpu*{slots}")
    for _ in control.follow(state):
        pass
    if state.status != "done" or sum(trial.measured for trial in state.trials) != cases:
        sys.exit(f"the run was {state.status}: {state.reason or state.failures}")
    return state.updated - state.jobs[1].at, state.folder.journal.stat().st_size


def speed_up(cases, seconds, widths):
    print(f"{cases} cases that sleep for {seconds} s\n")
    print("| job | slots | seconds | speed-up | of linear |\n| --- | --- | --- | --- | --- |")
    for name, begin in KINDS_OF_JOB.items():
        times = {slots: timed(begin, seconds, cases, slots)[0] for slots in sorted({1, *widths})}
        for slots, took in times.items():
            gain = times[1] / took
            print(f"| {name} | {slots} | {took:.2f} | {gain:.2f} | {gain / slots:.0%} |")


def cost_per_case(counts):
    print("\nCases that do nothing, on one slot\n")
    print("| job | cases | ms a case | journal bytes a case |\n| --- | --- | --- | --- |")
    for name, begin in KINDS_OF_JOB.items():
        for cases in counts:
            took, size = timed(begin, 0, cases, 1)
            print(f"| {name} | {cases:,} | {1000 * took / cases:.2f} | {size / cases:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=16, help="for the speed-up")
    parser.add_argument("--sleep", type=float, default=1.5, help="seconds a case")
    parser.add_argument("--slots", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10000], help="for the cost")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MPCONSOLE_HOME": folder, "MPCONSOLE_LOCKS": f"{folder}/locks"}
        with jobs_kind():
            speed_up(options.cases, options.sleep, options.slots)
            cost_per_case(options.counts)


if __name__ == "__main__":
    main()
