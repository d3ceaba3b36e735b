"""The blame on real checkpoints: whether it adds up, names a spoilt matrix, and what it costs.

    python tests/benchmarks/blame.py sums --work FOLDER CHECKPOINT...
    python tests/benchmarks/blame.py spoilt --work FOLDER CHECKPOINT...
    python tests/benchmarks/blame.py cost --work FOLDER CHECKPOINT

`spoilt` takes the checkpoints and the kinds of damage in turn, and draws each matrix at random.
"""

import contextlib
import io
import os
import random
import re
import shutil
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import gguf
import side_by_side
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from side_by_side import print_heading, print_row

from mpconsole.backends.model.blame.request import restoring
from mpconsole.backends.model.measuring import Trial, measure
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure.protocol import Describe, FindBlame, Given, Measure, Setup

SCALES_FIRST = ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "IQ4_NL")  # their blocks start with a scale
DAMAGE = {
    "scales x 4": lambda scales, codes: scales.mul_(4),
    "scales / 4": lambda scales, codes: scales.div_(4),
    "scales zeroed": lambda scales, codes: scales.zero_(),
    "an eighth of the scales x 16": lambda scales, codes: scales[: max(1, len(scales) // 8)].mul_(
        16
    ),
    "codes shuffled": lambda scales, codes: codes.copy_(codes[torch.randperm(len(codes))]),
    "scales negated": lambda scales, codes: scales.neg_(),
    "one scale x 1000": lambda scales, codes: scales[len(scales) // 2, :1].mul_(1000),
}


class Bench:
    def __init__(self, model):
        self.emulator, self.setup = Emulator(), Setup(model=model)

    def ask(self, request):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return self.emulator.handle(request)

    def opened(self, path):
        digest = self.ask(Describe(self.setup, str(path))).digest
        return Measure(self.setup, {}, checkpoint=Given(str(path), digest))

    def blame(self, request, kls):
        count = self.setup.score_windows
        return self.ask(FindBlame(replace(request, stop=count), fmean(kls[:count])))


def sums(bench, checkpoints, work):
    print_heading(
        "checkpoint", "KL", "on the blame's windows", "sum of the blame", "broken", "worst"
    )
    for path in checkpoints:
        kls = bench.ask(request := bench.opened(path)).kl
        blame = bench.blame(request, kls)
        figures = (f"{each:.4f}" for each in (fmean(kls), blame.measured, blame.total))
        worst = f"{blame.parts[0].label}, {blame.parts[0].kl:.4f}"
        print_row(path.name, *figures, len(blame.broken), worst)


def spoilt(bench, checkpoints, work, count=20):
    draw, first, named = random.Random(0), 0, 0
    torch.manual_seed(0)
    print_heading("checkpoint", "matrix", "damage", "KL", "sum", "its rank by KL", "called broken")
    for path, damage in islice(zip(cycle(checkpoints), cycle(DAMAGE)), count):
        copy = work / f"spoilt{path.suffix}"
        module = (spoil_gguf if path.is_file() else spoil_folder)(path, copy, DAMAGE[damage], draw)
        request = replace(bench.opened(copy), stop=bench.setup.score_windows)
        blame = bench.blame(request, bench.ask(request).kl)
        part = next(each for each in blame.parts if f"{module}.weight" in each.members)
        rank = 1 + sum(other.kl > part.kl for other in blame.parts)
        first += rank == 1
        named += blame.parts[0] == part
        others = f", and {len(blame.broken) - 1} more" if blame.broken[1:] else ""
        figures = f"{blame.measured:.3f}", f"{blame.total:.3f}"
        print_row(path.name, module, damage, *figures, rank, (part.broken or "no") + others)
    print(f"\nNamed first in the verdict: {named} of {count}. First by its KL: {first}.")


def spoil_folder(source, copy, damage, draw):
    shutil.rmtree(copy, ignore_errors=True)
    file = Path(shutil.copytree(source, copy), "model.safetensors")
    tensors = load_file(file)
    key = draw.choice(sorted(key for key in tensors if key.endswith((".weight_scale", ".scales"))))
    module = key.rpartition(".")[0]
    codes = next(
        tensors[k] for k in (f"{module}.weight_packed", f"{module}.qweight") if k in tensors
    )
    damage(tensors[key], codes)
    save_file(tensors, temporary := copy / "new", {"format": "pt"})
    temporary.replace(file)
    return module


def spoil_gguf(source, copy, damage, draw):
    copy.unlink(missing_ok=True)
    held = gguf.GGUFReader(shutil.copy(source, copy), "r+").tensors
    in_layers = (each for each in held if each.name.startswith("blk."))
    tensor = draw.choice([each for each in in_layers if each.tensor_type.name in SCALES_FIRST])
    size = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
    blocks = torch.from_numpy(tensor.data).view(-1, size)
    damage(blocks.view(torch.float16)[:, :1], blocks[:, 2:])
    tensor.data.flush()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1 + int(tensor.name.split(".")[1]))
    ours = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.[a-z]+_proj")
    wanted = tensor.name.removesuffix(".weight")
    return next(k for k, (_, name) in names.mapping.items() if name == wanted and ours.fullmatch(k))


def cost(bench, checkpoints, work):
    (path,), seconds = checkpoints, {}
    bench.ask(Measure(replace(bench.setup, windows=1), {}))  # loads the model, and checks it
    bench.emulator.splits(bench.setup)

    @contextlib.contextmanager
    def timing(step):
        started = time.perf_counter()
        yield
        seconds[step] = time.perf_counter() - started

    with timing("opening the checkpoint"):
        request = bench.opened(path)
    with timing(plain := "one plain trial, with its reference"):
        kls = bench.ask(request).kl
    with timing("a long window, with its reference"):
        bench.ask(replace(request, picked=tuple(range(16)), joined=16, stop=1))
    with timing("the blame, with three parts restored"):
        blame = bench.blame(request, kls)
    seconds["all four: a verdict with blame"] = sum(seconds.values())
    with timing("restoring each layer in turn, on the blame's windows"), torch.no_grad():
        restore_each_layer(bench, request, blame)
    print_heading("in a warm worker", "seconds", "plain trials")
    for step, own in seconds.items():
        print_row(step, f"{own:.1f}", f"{own / seconds[plain]:.2f}")

    print_heading("whole command, from an empty cache", "seconds", "times the first")
    asked = "eval", "--model", bench.setup.model, "--checkpoint", path, "--require", "kl<=1"
    bare, times = ["--no-evidence", "--no-blame", "--long-tokens", "0"], []
    for number, options in enumerate((bare, bare[:1], [])):
        shutil.rmtree(home := work / f"home{number}", ignore_errors=True)
        times.append(side_by_side.mpconsole(home, *asked, *options).seconds)
        print_row(" ".join(options) or "default", f"{times[-1]:.1f}", f"{times[-1] / times[0]:.2f}")


def restore_each_layer(bench, request, blame):
    """All in one pass, in which they share the layers that they have in common."""
    emulator, request = bench.emulator, replace(request, stop=blame.windows)
    config, split = emulator._config(request), emulator.splits(bench.setup).measured
    layers = ([part for part in blame.parts if part.layer == layer] for layer in blame.by_layer)
    trials = [Trial(request, restoring(config, own), split, keeps=False) for own in layers]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        measure(emulator.runner(bench.setup), trials)


if __name__ == "__main__":
    parser = side_by_side.parser(__doc__)
    parser.add_argument("what", choices=("sums", "spoilt", "cost"))
    parser.add_argument("checkpoints", nargs="+", type=Path)
    options = parser.parse_args()
    work = side_by_side.work_folder(options) / options.what
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    os.environ["MPCONSOLE_HOME"] = str(work / "home")
    run = {"sums": sums, "spoilt": spoilt, "cost": cost}[options.what]
    run(Bench(options.model), [path.absolute() for path in options.checkpoints], work)
