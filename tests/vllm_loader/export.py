"""The second step of `make vllm`, in the project's environment: a packed checkpoint for each case.

usage: export.py FOLDER [GLOB...]

FOLDER/CASE/ gets the checkpoint, and `measured.pt`, which says what vLLM should make of it.
"""

import shlex
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import fmean

import msgspec
import torch
import transformers
from cases import chosen_cases
from tiny import auto_class, save_tiny

from mpconsole.backends.model.worker import Emulator
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Measure, Pack, Round, Setup, scheme_name
from mpconsole.core.measure.trial_checkpoint import Loading
from mpconsole.core.precision.exports import vllm
from mpconsole.core.precision.levels import parse_levels
from mpconsole.core.precision.loaders import loader_warnings, serve_command
from mpconsole.core.precision.targets import load_target
from mpconsole.core.search.space import starting_plan
from support.tiny_models import save_text

TARGET = load_target("vllm")
SIZES = {"windows": 8, "window_tokens": 32, "scored_tokens": 24, "calibration_windows": 8}


def planned(inventory, case):
    """Neighbouring groups get different levels, so that a merge that we miss has two formats."""
    levels = parse_levels(case.levels, TARGET) if case.levels else ()
    start = starting_plan(TARGET, inventory, levels=levels).plan
    groups = start.groups
    if case.mixed:
        by_layer = sorted(groups, key=lambda group: group.layer or 0)
        firsts = {group.layer: place for place, group in reversed(list(enumerate(by_layer)))}
        groups = [g for n, g in enumerate(by_layer) if (n - firsts[g.layer] + (g.layer or 0)) % 2]
    plan = start.at_level(1, groups)
    if refusal := plan.refusal(case.shards):
        raise InputError(refusal)
    return plan


def export(emulator, case, folder, corpus):
    source = folder.parent / ".sources" / case.source
    if not source.exists():
        save_tiny(source, case)
    setup = Setup(model=str(source), corpus=str(corpus), score_windows=2, **SIZES)
    setup = setup.for_target(TARGET)
    model = emulator.model(setup)
    plan, rounded = planned(model.inventory, case), None
    if case.rounds:
        names = tuple(weight.name for weight in plan.weights)
        rounded = emulator.handle(Round(setup, *(p.label for p in plan.levels), names)).folder
    by_dtypes, ignore = vllm.schemes(plan)
    schemes = {scheme_name(*key): msgspec.to_builtins(each) for key, each in by_dtypes.items()}
    measure = Measure(setup, plan.labels, rounded=rounded)
    emulator.handle(Pack(measure, str(folder / "checkpoint"), schemes, tuple(ignore)))
    if case.by_name:
        for name, content in Loading({}, str(source), folder / "checkpoint").inputs.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    kl = fmean(emulator.handle(measure).kl)
    windows = emulator.splits(setup).measured[: setup.windows]
    reference = predictions(source, windows, torch.float32)
    return {
        "source": str(source),
        "options": shlex.split(serve_command(plan, "folder"))[3:],
        "tokens": windows.tokens,
        "scored": windows.scored,
        "reference": reference,
        "kl": kl,
        "matrices": list(lowered_matrices(model, plan)),
        "transformers": misread_by_transformers(folder, plan, windows, reference, kl),
    }


def lowered_matrices(model, plan):
    """With the values that have just been measured."""
    for weight in plan.weights:
        matrix, dtypes = model.matrices[weight.name], plan.precisions[weight.name].dtypes
        if dtypes[0] != "bfloat16":
            for expert in range(weight.experts):
                ((_, values),) = matrix.slices(expert, matrix.setting.cast, rows=matrix.outputs)
                yield weight.module, dtypes[1], values.clone()


def predictions(folder, windows, dtype):
    auto = auto_class(transformers.AutoConfig.from_pretrained(folder))
    network = auto.from_pretrained(folder, dtype=dtype)
    logits = network(input_ids=windows.tokens, use_cache=False).logits
    return logits[windows.scored].float().log_softmax(-1)


def misread_by_transformers(folder, plan, windows, reference, kl):
    """How transformers gets it wrong in silence, if it does and the run does not warn of it."""
    if any(warning.startswith("transformers") for warning in loader_warnings(plan)):
        return None
    try:
        got = predictions(folder / "checkpoint", windows, torch.bfloat16)
    except Exception:  # a refusal misleads nobody
        return None
    theirs = (reference.exp() * (reference - got)).sum(-1).mean().item()
    return None if theirs < 1.5 * kl + 0.005 else f"transformers has KL {theirs:.4f}, not {kl:.4f}"


@torch.no_grad()
def main(root, *globs):
    root = Path(root).resolve()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    emulator, corpus = Emulator(), save_text(root / "corpus.txt", words=1000)
    for case in chosen_cases(root, globs):
        folder = root / case.name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            with (
                (folder / "export.log").open("w") as log,
                redirect_stdout(log),
                redirect_stderr(log),
            ):
                measured = export(emulator, case, folder, corpus)
        except InputError as error:
            measured = {"refused": str(error)}
        except Exception as error:
            measured = {"crashed": repr(error)}
        torch.save(measured, folder / "measured.pt")
    emulator.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
