"""`--round` beside its peers: every block weight in one format, from the same calibration text.

    python tests/benchmarks/rounding_peers.py NOVEL --work FOLDER \\
        --llm-compressor ENV/bin/python --auto-round ENV/bin/python

Weights alone are quantised, and plain transformers measures them in float32, on the novel and on
Python's help topics. Our time is that of a whole search with its trials, but with no evidence, and
less the writing of the calibration text.
A row that is in the work folder is not run again.
"""

import json
import math
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import plain_model
import side_by_side
import torch
from side_by_side import print_heading, print_row, time_left_figures

from mpconsole.backends.model.calibration import fitted_windows
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure.preflight import preflight
from mpconsole.core.measure.protocol import Setup

PEERS = Path(__file__).with_name("peers.py")
NO_CHECKS = "--no-evidence", "--long-tokens", 0  # which no peer makes
# The widths of SmolLM2-135M and 360M are no multiples of 128.
FORMATS = {
    "nvfp4": ("--target", "vllm-nvfp4-weights"),
    "int4_g64": ("--target", "vllm-int4", "--levels", "bf16,int4_g64"),
    "bfp4": ("--target", "tt-xla", "--skip-baselines"),
}


def calibration_text(model, effort, work):
    """Leaves it in the cache that our own runs use."""
    os.environ["MPCONSOLE_HOME"] = str(work / "home")
    emulator, started = Emulator(), time.perf_counter()
    setup = Setup(model=model, revision=preflight(Setup(model=model)).revision)
    with torch.no_grad(), redirect_stdout(sys.stderr):
        runner = emulator.runner(setup, rounds=True)
        tokens = fitted_windows(runner, emulator.splits(setup), setup, effort).tokens
    emulator.close()
    torch.save(tokens, file := work / f"tokens-{effort}.pt")
    print(f"{tokens.numel():,} calibration tokens, in {time.perf_counter() - started:.0f} s\n")
    return file


def main():
    parser = side_by_side.parser(__doc__)
    parser.add_argument("novel", type=Path)
    parser.add_argument("--llm-compressor", help="the Python of its environment")
    parser.add_argument("--auto-round", help="likewise")
    parser.add_argument("--auto-round-light", help="likewise, for its quicker recipe")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--windows", type=int, default=48, help="measured in each text")
    options = parser.parse_args()
    model, work = options.model, side_by_side.work_folder(options)
    tokens = calibration_text(model, options.effort, work)
    corpora = options.novel, plain_model.help_topics(work)
    splits = [plain_model.splits(model, text, windows=options.windows) for text in corpora]
    texts = [split.measured[: options.windows].tokens for split in splits]
    references = [list(plain_model.log_probabilities(plain_model.load(model), t)) for t in texts]

    def ours(name):
        goal = "--share", 1, "--round", "--effort", options.effort, *NO_CHECKS
        run = side_by_side.mpconsole(
            work / "home", "search", "--model", model, *FORMATS[name], *goal
        )
        print(f"{name}: {time_left_figures(run)}", file=sys.stderr)
        return run, plain_model.matrix_values(run.document["checkpoint"])

    def theirs(name, peer, python):
        arguments = PEERS, peer, name, model, tokens, (saved := work / f"{name}-{peer}.pt")
        run = side_by_side.timed([python, *map(str, arguments)], cwd=work)
        return run, torch.load(saved)

    def measured(name, run, values):
        network, cells = plain_model.load(model), []
        for key, module in plain_model.matrices(network).items():
            module.weight.copy_(values[key])
            if name == "bfp4":
                assert torch.equal(plain_model.cast(module, name), module.weight)
        for reference, text in zip(references, texts, strict=True):
            kl = plain_model.window_kl(reference, network, text)
            cells.append(f"{kl.mean():.4f} ± {kl.std() / math.sqrt(len(kl)):.4f}")
        return [*cells, f"{run.cpu_seconds:.0f}", f"{run.peak_bytes / 2**30:.1f}"]

    print_heading("format", "method", "KL on the novel", "on help topics", "CPU s", "peak GiB")
    real = {
        "llm-compressor": options.llm_compressor,
        "auto-round": options.auto_round,
        "auto-round-light": options.auto_round_light,
    }
    for name in options.formats:
        peers = {"gptq": sys.executable} if name == "bfp4" else real
        for method, python in {"mpconsole": sys.executable, **peers}.items():
            row = work / f"{name}-{method}-{options.effort}-{options.windows}.json"
            if python and not row.exists():
                done = ours(name) if method == "mpconsole" else theirs(name, method, python)
                row.write_text(json.dumps(measured(name, *done)))
            if row.exists():
                print_row(name, method, *json.loads(row.read_text()))


if __name__ == "__main__":
    main()
