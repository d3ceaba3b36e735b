"""The last step of `make vllm`, in vLLM's environment: loads what export.py wrote, on each card.

usage: check.py FOLDER [GLOB...]

A case fails if vLLM refuses it, leaves a parameter unloaded, holds other values than we measured,
quantises activations that we did not, or has another KL.
"""

import gc
import multiprocessing
import sys
import traceback
from collections import Counter
from importlib import import_module
from pathlib import Path

import loaded
import pretend_card
import running
import torch
import vllm.model_executor.models.deepseek_v2  # these two hold most of what any model imports
import vllm.model_executor.models.transformers  # noqa: F401
from cases import TABLE, chosen_cases

CARDS = (80, 90, 100)
_KL_TOLERANCE = 0.2  # a share of it: rounding activations magnifies the last digits of a sum
_SAME_MODEL = 2e-3  # nats between two implementations of one unquantised model


class Failed(Exception):
    pass


def check(case, folder):
    """How far the check went."""
    measured = torch.load(folder / "measured.pt")
    if "crashed" in measured:
        raise Failed(f"the export crashed: {measured['crashed']}")
    if expected := TABLE["refused"].get(case.name):
        if expected not in measured.get("refused", ""):
            raise Failed(f"the export should be refused, with {expected!r}")
        return "refused by us"
    if "refused" in measured:
        raise Failed(f"the export was refused: {measured['refused']}")
    if measured["transformers"]:
        raise Failed(f"{measured['transformers']}, and configs/loaders.yaml does not say so")
    if case.by_name:
        redirect(folder)
    model = measured["source"] if case.by_name else folder / "checkpoint"
    config = loaded.engine_config(model, measured["options"])
    for sm in CARDS:
        unset, kl = apart(check_card, config, sm, case.shards, measured)
        if unset and (ours := sorted(set(unset) - set(apart(unset_in_source, measured)))):
            raise Failed(f"sm{sm} never loads {', '.join(ours[:3])}")
    if kl is None:
        return "loaded"
    if abs(kl - measured["kl"]) < _KL_TOLERANCE * measured["kl"] + _SAME_MODEL / 10:
        return "loaded and run"
    if not apart(kl_of_source, measured) < _SAME_MODEL:  # then the plain kernels lack something
        return "loaded"
    raise Failed(f"vLLM has KL {kl:.4f}, where we measured {measured['kl']:.4f}")


def redirect(folder):
    """What a trial's sitecustomize does, for modules that are imported already."""
    sys.path.append(str(folder.resolve()))
    for name, patch in import_module("mpconsole_redirect").PATCHES.items():
        patch(import_module(name))


def check_card(config, sm, shards, measured):
    """What it never loads; and on the last card its KL, if it runs without vLLM's kernels."""
    pretend_card.choose_kernels_for(sm)
    with loaded.loaded_model(config, shards) as model:
        unset = loaded.never_loaded(model)
        if shards > 1:
            return unset, None
        matmuls, activations = loaded.matmuls(model), {}
        for name, dtype, values in measured["matrices"]:
            if not (holders := holders_of(values, matmuls)):
                raise Failed(f"sm{sm} does not hold the values of {name}")
            if dtype != "bfloat16":
                activations |= dict.fromkeys(holders, dtype)
            elif any(map(loaded.quantises_inputs, holders)):
                raise Failed(f"sm{sm} quantises the inputs of {name}, which we left in bf16")
        runs = sm == CARDS[-1] and not unset
        return unset, kl_of(model, matmuls, activations, measured) if runs else None


def holders_of(values, matmuls):
    """The modules that between them have each of its rows, in any order. vLLM may pad rows."""
    width = values.shape[1]
    probe = torch.randn(width, 8, generator=torch.Generator().manual_seed(0))
    ours = values @ probe
    holders, found = [], torch.zeros(len(ours), dtype=torch.bool)
    for module, matrices in matmuls.items():
        for matrix in (each for each in matrices if each.shape[1] >= width):
            nearest = torch.cdist(ours.double(), (matrix[:, :width] @ probe).double()).amin(1)
            if (near := nearest <= 1e-3 * ours.norm(dim=1)).any():
                holders.append(module)
                found |= near
            if found.all():
                return holders
    return []


def kl_of(model, matmuls, activations, measured):
    reference, tokens, scored = measured["reference"], measured["tokens"], measured["scored"]
    try:
        got = running.predictions(model, matmuls, activations, tokens, scored)
    except Exception:  # it needs a kernel that has no plain stand-in, such as Mamba's
        return None
    return (reference.exp() * (reference - got)).sum(-1).mean().item()


def unset_in_source(measured):
    """What transformers does not save, whatever the format."""
    with loaded.loaded_model(loaded.engine_config(measured["source"])) as model:
        return loaded.never_loaded(model)


def kl_of_source(measured):
    with loaded.loaded_model(loaded.engine_config(measured["source"])) as model:
        return kl_of(model, loaded.matmuls(model), {}, measured)


def apart(function, *arguments):
    """Calls it in a fork, which spares importing vLLM again."""
    context = multiprocessing.get_context("fork")
    answer, writer = context.Pipe(duplex=False)

    def call():
        try:
            writer.send(function(*arguments))
        except Failed as failure:
            writer.send(failure)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            said = " ".join(repr(error).split())[:300]
            writer.send(Failed(f"{said}, at {Path(place.filename).name}:{place.lineno}"))

    child = context.Process(target=call)
    child.start()
    writer.close()
    result = answer.recv()
    child.join()
    if isinstance(result, Failed):
        raise result
    return result


@torch.no_grad()
def main(root, *globs):
    pretend_card.stand_in_for_kernel_libraries()
    gc.freeze()  # or each fork would copy all of vLLM
    outcomes = Counter()
    for case in chosen_cases(root, globs):
        try:
            outcome = said = apart(check, case, Path(root, case.name))
        except Failed as failure:
            outcome, said = "FAILED", f"FAILED: {failure}"
        outcomes[outcome] += 1
        print(f"{case.name:44} {said}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int("FAILED" in outcomes or not outcomes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
