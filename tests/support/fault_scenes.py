"""A small run of each kind, for the fault test to disturb.

Each scene fills a folder and gives its spec and a way to read its outcome. Its stand-in device
adds a line to the file `calls` every time that it starts a measurement.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from mpconsole.core.measure.memory import least_memory
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.spec import RunSpec, build_spec, revised
from support.quick_search import stand_in_search
from support.sweeps import entry, read_table, write_sweep

USERS_OWN = '{"default": "bf16"}\n'

_ACCURACY = """
lowered=$(grep -o bfp_bf4 "$1" | wc -l)
echo $lowered >> calls
sleep 0.05
p=$((95 - lowered * lowered / 50)).00%
echo "TOP1 — min=$p  p5=$p  median=$p  mean=$p  max=$p"
"""

_TUNING = """
echo $1 >> calls
sleep 0.05
echo "Triton autotuning for function f finished after 0.1s; best config selected: B: $1;"
"""

_AUTOTUNED = """
import sys, time, triton, triton.language as tl

n, ran = int(sys.argv[1]), {}
with open("calls", "a") as calls:
    print(n, file=calls)

def do_bench(launch, quantiles):
    launch()
    time.sleep(0.1)
    return [1 + abs(ran["B"] - n)] * 3

configs = [triton.Config({"B": size}, pre_hook=ran.update) for size in (16, 32, 64)]

@triton.autotune(configs, key=["n"], do_bench=do_bench)
@triton.jit
def kernel(n, B: tl.constexpr):
    pass

kernel[(1,)](n)
"""

_BENCHMARK = """
import time

def step(n, trace_dir):
    with open("calls", "a") as calls:
        print(n, file=calls)
    time.sleep(0.05)
    return {"ms": n}

def step_calculate_metrics(n, ms):
    return {"n": n}, {"time_ms": ms}
"""


@dataclass
class Scene:
    spec: RunSpec
    outcome: Callable[[dict], object]  # of the run's document and its files
    # What each of the user's files must pass at any moment: it raises if the file is not whole.
    whole: dict[str, Callable[[str], object]] = field(default_factory=dict)
    borrowed: str | None = None  # holds USERS_OWN unless the run is done


def _spec(kind, folder, **values):
    return build_spec(kind_named(kind).spec_type, {"workdir": str(folder), **values})


def _search(folder, config, **settings):
    (folder / "device.sh").write_text(_ACCURACY, encoding="utf-8")
    (folder / "config.json").write_text(USERS_OWN)
    settings |= {"output": "config.json", "results": "report.md", "strategy": "bisect"}
    spec = stand_in_search(folder, command=f"sh device.sh {config}", retries=1, **settings)

    def outcome(document):
        report = (folder / "report.md").read_text(encoding="utf-8")
        return document["lowered_share"], (folder / "config.json").read_text(), bool(report)

    return Scene(spec, outcome, {"config.json": json.loads}, borrowed="config.json")


def search_in_place(folder):
    return _search(folder, "config.json")


def search_in_parallel(folder):
    return _search(folder, "{config}", devices="cpu*2")


def search_over_ssh(folder):
    """Its worker is the link to a host."""
    return _search(folder, "{config}", hosts="a,b", devices="cpu")


def steered(folder):
    (folder / "program.py").write_text(_AUTOTUNED)
    settings = {"command": "{python} program.py {m}", "grid": "m=16,64", "fresh": True}
    return Scene(
        _spec("tune", folder, env={"TRITON_INTERPRET": 1}, **settings),
        lambda document: [(row["config"], row["ms"], row["failures"]) for row in document["table"]],
    )


def tune(folder):
    (folder / "kernel.sh").write_text(_TUNING)
    settings = {"command": "sh kernel.sh {m}", "grid": "m=1..6", "table": "table.json"}
    return Scene(
        _spec("tune", folder, devices="cpu*2", **settings),
        lambda document: (
            document["table"],
            json.loads((folder / "table.json").read_text()),
        ),
        {"table.json": json.loads},
    )


def bench(folder):
    (folder / "own.py").write_text(_BENCHMARK)
    outputs = {"csv_path": "out", "xlml_metrics_dir": "out"}
    write_sweep(folder, entry("own.step", {"n": [1, 2, 3, 4, 5, 6]}, **outputs))

    def outcome(document):
        reports = (folder / "out" / "metrics_report.jsonl").read_text().splitlines()
        return (
            [row["time_ms"] for row in document["benchmarks"][0]["results"]],
            [row["time_ms"] for row in read_table(folder / "out")],
            sorted(json.loads(line)["metrics"]["time_ms"] for line in reports),
        )

    return Scene(_spec("bench", folder, config="sweep.yaml", devices="cpu*2"), outcome)


def _emulated(kind, folder, **settings):
    from support.tiny_models import save_llama, save_text  # only these scenes need torch

    model, corpus = folder.parent / "tiny", folder.parent / "text.txt"
    if not model.exists():
        save_llama(model)
        save_text(corpus)
    return _spec(kind, folder, model=str(model), corpus=str(corpus), windows=2, **settings)


def score(folder):
    return Scene(
        _emulated("score", folder, output="scores.json", score_windows=2),
        lambda document: list(json.loads((folder / "scores.json").read_text())),
        {"scores.json": json.loads},
    )


def streamed(folder):
    """With too little memory for even one block."""
    spec = _emulated("search", folder, share=0.5, score_windows=2, output="config.json")
    target = load_target(spec.target)
    least = least_memory(spec.emulable_inventory(target), spec.setup(target))

    def outcome(document):
        assert "resident" not in document["outlook"]
        return document["figures"], document["holdout"], (folder / "config.json").read_text()

    return Scene(revised(spec, {"memory": least + 1000}), outcome, {"config.json": json.loads})


def evaluate(folder):
    return Scene(_emulated("eval", folder), lambda document: document["top1_mean"])
