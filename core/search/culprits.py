"""The search that keeps an eval's culprits higher."""

from collections import Counter
from typing import Any

from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.measure.spec import ModelSpec
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import LLAMA_CPP
from mpconsole.core.precision.levels import level_names
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs.spec import build_spec
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.spec import SearchSpec

_CULPRITS = 3
_WEIGHTS_ONLY = ("int4", "int4_g64", "int4_g32")  # vLLM's, from the largest group


def raising_search(results: EvalResults) -> SearchSpec | None:
    """For the eval's own requirements, or else for the KL that is left without the culprits.

    A broken part is no culprit: to quantise it again mends it.
    """
    blame, gate, spec = results.blame, results.gate, results.spec
    if not (blame and gate and results.best):
        return None
    modules = {weight.name: weight.module for weight in gate.plan.inventory.weights}
    sound = [part for part in blame.parts if not part.broken]
    worst = sorted(
        ((kl, name) for part in sound for name, kl in part.members.items() if name in modules),
        reverse=True,
    )[:_CULPRITS]
    left = sum(part.kl for part in sound) - sum(kl for kl, _ in worst)
    if not worst or left <= 0:
        return None
    kept = [str(each) for each in results.goal.accuracy]
    values = {name: getattr(spec, name) for name in ModelSpec.__struct_fields__}
    values |= {
        "python": spec.python if spec.remote else None,
        "long_tokens": spec.long_tokens,
        "pin": [modules[name] for _, name in worst],
        "require": kept or [f"kl<={left * results.best.figures['kl'] / blame.total:.2g}"],
    }
    if gate.checkpoint:
        return build_spec(SearchSpec, values | _like_checkpoint(gate.checkpoint, gate.plan))
    levels = ",".join(level_names(gate.plan.chosen_levels)) if gate.plan.chosen_levels else None
    if gate.plan.target.writes_gguf:
        levels = None
    target = spec.target or gate.plan.target.name
    return build_spec(SearchSpec, values | {"target": target, "levels": spec.levels or levels})


def _like_checkpoint(checkpoint: Described, original: Plan) -> dict[str, Any]:
    """The toolchain that runs it, and the nearest format that we can write."""
    if checkpoint.is_gguf:
        return {"target": LLAMA_CPP, "round": True}
    lowered = Counter(each for each in checkpoint.formats.values() if each.is_quantised)
    if not lowered:
        return {"target": "vllm"}
    ((stored, _),) = lowered.most_common(1)
    if stored.weights in load_target("vllm").weights:
        dtype = stored.weights
    elif stored.bits >= 8:
        dtype = "fp8_row"
    else:
        widths = {weight.sides[0] for weight in original.weights}
        fitting = (
            name for name in _WEIGHTS_ONLY if not any(w % number_format(name).block for w in widths)
        )
        dtype = next(fitting, _WEIGHTS_ONLY[-1])
    return {"target": "vllm", "levels": f"bf16,{dtype}", "round": True}
