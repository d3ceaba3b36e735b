"""What comparisons of whole commands share: a work folder, and timed commands."""

import argparse
import contextlib
import ctypes
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from unittest import mock

import psutil

from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.journal import JournalReader
from mpconsole.core.runs.state import RunState

MPCONSOLE = str(Path(sys.executable).with_name("mpconsole"))
PR_SET_CHILD_SUBREAPER = 36
SAMPLE_SECONDS = 0.2
SHORTEST_WAIT = 5  # seconds: a time left that goes from 1 to 2 has not misled anyone


@dataclass(frozen=True)
class Finished:
    document: dict
    seconds: float
    peak_bytes: int
    peak_anonymous: int = 0  # less mapped files, which the kernel can take back
    cpu_seconds: float = 0.0


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    made.add_argument(
        "--work", type=Path, required=True, help="keeps the old method's scores and our cache"
    )
    return made


def work_folder(options):
    folder = options.work.absolute() / Path(options.model).name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def timed(command, **options):
    """Run to the end. Memory is the sum of resident sets over all that the command starts."""
    # A run's process detaches itself; this keeps it among our descendants.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    started, peaks, cpu_seconds = time.perf_counter(), (0, 0), {}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, **options)
        while process.returncode is None:
            peaks = tuple(map(max, peaks, _sample(cpu_seconds)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLE_SECONDS)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read().decode()[-2000:]}")
        document = json.loads(output.read() or "{}")
        return Finished(document, seconds, *peaks, sum(cpu_seconds.values()))


def mpconsole(home, *arguments, tree=None):
    """A timed command with its own home, which is also its working folder.

    `tree` is a checkout of another commit, whose code is to run.
    """
    home.mkdir(parents=True, exist_ok=True)
    command = [MPCONSOLE, *map(str, arguments), "--json"]
    env = {"MPCONSOLE_HOME": str(home)} | ({"PYTHONPATH": str(tree / ".dev")} if tree else {})
    return timed(command, cwd=home, env=os.environ | env)


def time_left_figures(run):
    """How a run's time left, as its journal gave it each second, compares with the truth."""
    folder = RunFolder(Path(run.document["folder"]))
    records, state, told = list(JournalReader(folder.journal).read_new()), RunState(folder), []
    for record, following in pairwise(records):
        state.apply(record)
        for now in range(math.ceil(record.at), math.ceil(following.at)):
            with mock.patch("time.time", return_value=now):
                if state.schedule and (progress := state.progress) and progress.time_left:
                    told.append((progress.seconds_left, records[-1].at - now))
    if not told:
        return "no time left was shown"
    lefts = [max(left, SHORTEST_WAIT) for left, _ in told]
    least = accumulate(lefts, min)
    growth = max(left / before for left, before in zip(lefts, least, strict=True))
    first, truth = told[0]
    return f"first told {first:.0f} s of {truth:.0f}, and grew by {growth - 1:.0%} at most"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def _sample(cpu_seconds):
    """Notes each live process's time so far, and gives their resident and anonymous bytes."""
    total = mapped = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total, mapped = total + memory.rss, mapped + memory.shared
            if memory.rss:  # else it is an earlier command's, and has ended
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
    return total, total - mapped
