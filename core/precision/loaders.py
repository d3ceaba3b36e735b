"""How to load a plan's packed checkpoint so that it runs as measured, and what reads it wrongly."""

import shlex
from functools import cache

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.precision.inventory import Weight
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.vllm_modules import Entry


class Misreading(Entry, frozen=True, kw_only=True):
    """An entry of configs/loaders.yaml."""

    loader: str
    fault: str
    advice: str
    weights: tuple[str, ...] = ()
    activations: tuple[str, ...] = ()
    experts: bool | None = None
    stored_as: tuple[str, ...] = ()
    option: tuple[str, ...] = ()

    def affects(self, plan: Plan) -> bool:
        if not self.applies_to(plan.inventory):
            return False
        if self.stored_as and plan.inventory.dtype not in self.stored_as:
            return False
        return any(
            self._fits(weight, *plan.precisions[weight.name].dtypes) for weight in plan.weights
        )

    def _fits(self, weight: Weight, weights: str, activations: str) -> bool:
        return (
            self.experts in (None, weight.expert)
            and (weights in self.weights if self.weights else weights != "bfloat16")
            and (not self.activations or activations in self.activations)
        )


@cache
def misreadings() -> tuple[Misreading, ...]:
    path = CONFIGS / "loaders.yaml"
    return convert(read_yaml(path), tuple[Misreading, ...], path)


def loader_warnings(plan: Plan) -> list[str]:
    return [f"{m.loader} {m.fault}: {m.advice}" for m in misreadings() if m.affects(plan)]


def serve_command(plan: Plan, folder: str, shards: int = 1) -> str:
    words = ["vllm", "serve", folder]
    if shards > 1:
        words += ["--tensor-parallel-size", str(shards)]
    for misreading in misreadings():
        if misreading.affects(plan):
            words += misreading.option
    return shlex.join(words)
