"""`eval --checkpoint` on folders of safetensors, beside their own runtime on the same windows.

    python tests/benchmarks/checkpoint_runtimes.py CHECKPOINT... --python PYTHON --work FOLDER

PYTHON has transformers and whatever that loads the checkpoints with, such as compressed-tensors or
auto-round. Each runs in its own dtype, with its KV cache on. Both KLs are against the original in
float32. The runtime's also holds the rounding of its own dtype, which the emulator leaves out, so
the first row gives that alone: the original in its own dtype.
"""

import os
import subprocess
from pathlib import Path

import side_by_side
import torch
from side_by_side import print_heading, print_row

from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure.protocol import Setup

IN_RUNTIME = """
import sys, torch, transformers
original, checkpoint, dtype, windows = sys.argv[1:]
load = transformers.AutoModelForCausalLM.from_pretrained
networks = load(original, dtype=torch.float32), load(checkpoint, dtype=dtype, device_map="cpu")
kls = []
with torch.no_grad():
    for tokens, scored in zip(*(each.split(4) for each in torch.load(windows))):
        expected, got = (
            network(tokens, use_cache=True).logits[scored].float().log_softmax(-1)
            for network in networks
        )
        kls.append((expected.exp() * (expected - got)).sum(-1))
print(torch.cat(kls).mean().item())
"""


def emulated(setup, checkpoint, home):
    words = ["--model", setup.model, "--checkpoint", checkpoint, "--windows", setup.windows]
    words += ["--no-blame", "--no-evidence", "--long-tokens", 0]
    return side_by_side.mpconsole(home, "eval", *words).document


def in_runtime(options, original, checkpoint, windows, work):
    torch.save((windows.tokens.clone(), windows.scored.clone()), file := work / "windows.pt")
    command = [options.python, "-I", "-c", IN_RUNTIME, original, checkpoint, options.dtype, file]
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(said.splitlines()[-1])


def main():
    parser = side_by_side.parser(__doc__)
    parser.add_argument("checkpoints", nargs="+", type=lambda text: Path(text).absolute())
    parser.add_argument("--python", required=True)
    parser.add_argument("--dtype", default="auto", help="of the runtime, if not the checkpoint's")
    parser.add_argument("--windows", type=int, default=32)
    options = parser.parse_args()
    work = side_by_side.work_folder(options)
    os.environ["MPCONSOLE_HOME"] = str(home := work / "home")
    setup, emulator = Setup(model=options.model, windows=options.windows), Emulator()
    original, measured = emulator.model(setup).folder, emulator.splits(setup).measured
    emulator.close()
    print_heading("checkpoint", "windows", "emulated KL", "its runtime's", "difference")
    floor = in_runtime(options, original, original, measured[: setup.windows], work)
    print_row("the original", setup.windows, 0, f"{floor:.5f}", "")
    for checkpoint in options.checkpoints:
        ours = emulated(setup, checkpoint, home)
        real = in_runtime(options, original, checkpoint, measured[: ours["windows"]], work)
        difference = f"{ours['kl'] / real - 1:+.1%}"
        print_row(checkpoint.name, ours["windows"], f"{ours['kl']:.5f}", f"{real:.5f}", difference)


if __name__ == "__main__":
    main()
