"""The time of each command, of the console's way to it, of the Python API, and of each pass.

    python tests/benchmarks/speed.py TEXT --work FOLDER [--sizes small large] [--only commands ...]

TEXT is the corpus. Each size starts from an empty cache, and its commands run in the order of a
user's day, so a later one may find what an earlier one left. Run it on an idle host.

A pass's share of the peak is the time that its products would take at the best rate of one large
product, over the time that it took. That rate is measured before and after each pass.
"""

import argparse
import contextlib
import gc
import io
import os
import shutil
import subprocess
import sys
import time
import timeit
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from console_speed import Terminal
from msgspec.structs import replace
from parse_speed import CHATTER, STREAMS
from side_by_side import MPCONSOLE, mpconsole, print_heading, print_row, time_left_figures

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.stats_logs import stats_line

PEAK_SIDE = 2048
SWEPT_WINDOWS = 32


@dataclass(frozen=True)
class Size:
    model: str
    scale: int  # of the inputs that are no model
    sweep: tuple[str, ...]


SIZES = {
    "small": Size("distilbert/distilgpt2", 1, ("--cases", "0-3")),
    "large": Size("HuggingFaceTB/SmolLM2-360M-Instruct", 100, ()),
}


def write_inputs(home, scale):
    block = CHATTER * 1000 + (STREAMS / "top1-tt-xla.log").read_bytes()
    (home / "device.log").write_bytes(block * 10 * scale)
    steps = ((layer, step) for step in range(100 * scale) for layer in range(24))
    lines = (stats_line(layer, "gradient_underflows%", step, layer / 9) for layer, step in steps)
    (home / "stats.log").write_text("".join(lines))
    shapes = ((m, block) for m in range(1, 10 * scale + 1) for block in (16, 32, 64, 128))
    rows = (f"{m},{block},{1 + m / block + block / 50}" for m, block in shapes)
    (home / "timings.csv").write_text("\n".join(["m,BLOCK_M,ms", *rows]))


def commands(size, home, text):
    write_inputs(home, size.scale)
    model = "--model", size.model, "--corpus", text
    day = {
        "score": ("score", *model, "--output", "scores.json"),
        "search": ("search", *model, "--name", "search"),
        "rerun, with another goal": ("rerun", "search", "--set", "share=10%"),
        "export": ("export", "search", "--to", "config.json"),
        "export, a report": ("export", "search", "--format", "report", "--to", "report.html"),
        "eval": ("eval", *model, "--config", "config.json", "--name", "eval"),
        "sample": ("sample", "search"),
        "show": ("show", "search"),
        "compare": ("compare", "search", 3),
        "policy show": ("policy", "show", "config.json", "--model", size.model),
        "tune": ("tune", "--replay", "timings.csv", "--name", "tune"),
        "bench": ("bench", "--config", "quick", *size.sweep, "--name", "bench"),
        "parse": ("parse", "device.log"),
        "stats": ("stats", "stats.log"),
        "layers": ("layers", "--num-layers", 10 * size.scale, "--fp8"),
        "runs": ("runs",),
        "targets": ("targets",),
        "doctor": ("doctor",),
        "cache": ("cache",),
    }
    for name, arguments in day.items():
        run = mpconsole(home, *arguments)
        starts_a_run = arguments[0] in ("score", "search", "eval", "sample")
        yield name, run.seconds, time_left_figures(run) if starts_a_run else ""


def console(size, home, text):
    """Its runs are those of the commands, so only the way to them can differ. A rerun shows that,
    as nearly all of its work is cached."""
    with contextlib.chdir(home):
        for name in ("search", "eval", "tune"):
            run = mpconsole(home, "rerun", name)
            with Terminal([MPCONSOLE], (160, 48)) as terminal:
                terminal.until("mpconsole")
                terminal.press("4").until("done")
                terminal.drain(1)
                opened = terminal.press("\r").until(f"Run {run.document['run']} ")
                terminal.drain(1)
                done = terminal.press("r").until(f"Run {int(run.document['run']) + 1} done")
            yield f"{name}: open its run", opened / 1000, ""
            yield f"{name}: rerun", done / 1000, f"the command takes {run.seconds:.2f} s"


def api(size, home, text):
    import torch

    from mpconsole.backends.formats import matmul, quantize
    from mpconsole.core.layers import resolve_layers
    from mpconsole.core.policies import Policy

    side, layers = 256 if size.scale == 1 else 4096, 10 * size.scale
    x, w = torch.randn(side // 16, side), torch.randn(side, side)
    names = [f"layers.{layer}.mlp.up_proj" for layer in range(layers)]

    def resolve():
        policy = Policy("*.mlp.*=LoFi:w=bfp4", default="balanced")
        return [policy.resolve(name) for name in names]

    calls = {
        "Policy.resolve, of each module": resolve,
        "resolve_layers": lambda: resolve_layers(layers, fp8_enabled=True),
        "quantize to bfp4": lambda: quantize(w, "bfp4"),
        "quantize to nvfp4": lambda: quantize(w, "nvfp4"),
        "matmul, with float32 sums": lambda: matmul(x, w, "HiFi2+fp32:w=bfp8"),
        "matmul, with bf16 sums step by step": lambda: matmul(x, w, "HiFi2+l1acc:w=bfp8"),
    }
    for name, call in calls.items():
        yield name, min(timeit.repeat(call, number=1, repeat=3)), ""
    code = [sys.executable, "-c", "import mpconsole.core.policies, mpconsole.core.layers"]
    yield "importing the first two", timeit.timeit(lambda: subprocess.run(code), number=1), ""


def passes(size, home, text):
    import torch

    from mpconsole.backends.formats.products import has_bfloat16, multiply
    from mpconsole.backends.model.worker import Emulator
    from mpconsole.core.measure import memory, protocol
    from mpconsole.core.measure.emulator import EmulatorClient
    from mpconsole.core.measure.preflight import preflight
    from mpconsole.core.precision.plan import Plan
    from mpconsole.core.precision.targets import load_target

    def rate(dtype):
        values = torch.randn(PEAK_SIDE, PEAK_SIDE, dtype=dtype)
        return PEAK_SIDE**3 / min(timeit.repeat(lambda: multiply(values, values), number=1))

    def rates():
        full = rate(torch.float32)
        return full, rate(torch.bfloat16) if has_bfloat16(torch.device("cpu")) else full

    os.environ["MPCONSOLE_HOME"] = str(home / "passes")
    target, inventory = load_target("tt-xla"), preflight(protocol.Setup(model=size.model))
    setup = protocol.Setup(model=size.model, revision=inventory.revision, corpus=str(text))
    setup = replace(setup, calibration_windows=SWEPT_WINDOWS).for_target(target)
    client = EmulatorClient(SimpleNamespace(state=SimpleNamespace(values={})), setup)
    start, levels = Plan.all_high(inventory, target), (target.high.label, target.low.label)
    trial = client.measure_request(start.all_at(target.low))
    exact = replace(trial, precisions=dict.fromkeys(trial.precisions, "accurate:w=bfp8"))
    names = tuple(weight.name for weight in inventory.weights)

    # Multiply-adds for a window. Only a scored token goes through the head.
    head = next(w.elements for w in memory.matmuls(inventory) if w.role == "head")
    body = setup.window_tokens * (memory.active_elements(inventory) - head)
    heads, every_head = setup.scored_tokens * head, setup.window_tokens * head
    sums = setup.window_tokens * sum(map(memory.curvature_elements, inventory.weights))
    first, scoring = setup.windows, setup.score_windows * (4 * body + 4 * heads)
    work = {  # the request, and its multiply-adds in float32 and in bf16
        "a trial, with its reference": (
            client.measure_request(start),
            first * (body + heads),
            first * (body + heads),
        ),
        "a trial": (trial, first * heads, first * (body + heads)),
        "a trial, with exact products": (exact, first * (body + 2 * heads), 0),
        "scoring": (protocol.Score(client.setup, *levels), 0, scoring),
        f"rounding on {SWEPT_WINDOWS} windows, and its scores": (
            protocol.Round(client.setup, *levels, names),
            0,
            SWEPT_WINDOWS * (2 * (body + every_head) + sums) + scoring,
        ),
    }
    emulator = Emulator()
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        emulator.runner(client.setup)
    for name, (request, in_float32, in_bfloat16) in work.items():
        before, started = rates(), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            emulator.handle(request)
        seconds = time.perf_counter() - started
        full, halved = map(max, before, rates())
        share = (in_float32 / full + in_bfloat16 / halved) / seconds
        peaks = f"{2 * full / 1e9:.0f} and {2 * halved / 1e9:.0f} GFLOP/s"
        yield name, seconds, f"{share:.0%} of the peak ({peaks})"
    emulator.close()


def main():
    parts = {part.__name__: part for part in (commands, console, api, passes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=lambda text: Path(text).absolute())
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.sizes if "commands" in options.only else ():
        shutil.rmtree(options.work / name, ignore_errors=True)
    print_heading("through", "size", "what", "seconds", "")
    for part in options.only:
        if part == "passes":
            from mpconsole.backends.model.__main__ import import_libraries

            import_libraries()  # with the worker's own settings
        for name in options.sizes:
            (home := options.work / name).mkdir(parents=True, exist_ok=True)
            shutil.rmtree(home / "passes", ignore_errors=True)
            os.environ.update(MPCONSOLE_HOME=str(home), XDG_CONFIG_HOME=str(home))
            for what, seconds, remark in parts[part](SIZES[name], home, options.text):
                print_row(part, name, what, f"{seconds:.3g}", remark)
    gc.unfreeze()  # or Triton reports what the worker froze as leaks


if __name__ == "__main__":
    main()
