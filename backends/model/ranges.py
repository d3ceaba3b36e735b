"""The range of each matmul's inputs in the unrounded model, from which fixed scales are taken."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from torch import Tensor

from mpconsole.backends.formats.served import Range
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import Config
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.serving import progress
from mpconsole.core.files import cache
from mpconsole.core.measure.preflight import setup_key
from mpconsole.core.measure.protocol import Setup

_WINDOWS = 64


def input_ranges(runner: Runner, corpus: Windows, setup: Setup) -> dict[str, Range]:
    """By matrix. Each includes zero."""
    key = setup_key(setup.for_text())
    if known := cache.load("input-ranges", key, dict[str, Range]):
        return known
    model = runner.model
    ranges: dict[Hashable, Range] = defaultdict(lambda: (0.0, 0.0))

    def note(matrix: Matrix, _expert: int, inputs: Tensor, *_: object) -> None:
        if inputs.numel():
            low, high = ranges[_input(matrix)]
            ranges[_input(matrix)] = min(low, inputs.amin().item()), max(high, inputs.amax().item())

    watch_inputs(runner, corpus[:_WINDOWS], key, note)
    found = {name: ranges[_input(matrix)] for name, matrix in model.matmuls.items()}
    cache.store("input-ranges", key, found)
    return found


def watch_inputs(runner: Runner, windows: Windows, key: str, note: Callable[..., None]) -> None:
    """Takes the unrounded model through the windows, and calls `note` as a tap is called."""
    model, store = runner.model, runner.outputs
    batches, blocks = runner.batches(windows), runner.blocks(len, len(model.stages))
    model.apply(Config())
    for done, block in enumerate(runner.visit(blocks)):
        runner.hold_block(block)
        for number, batch in enumerate(batches):
            progress("calibrating", done * len(batches) + number, len(blocks) * len(batches))
            before = store.pop(f"{key}-{number}") if done else None
            with model.wired(tap=note), model.autocast():
                output = model.run(batch, block, before)
            if block is not blocks[-1]:
                store[f"{key}-{number}"] = output
            elif model.head:  # it runs apart, so no tap sees its inputs
                note(model.head, 0, output)
    progress("calibrating", 1, 1)


def _input(matrix: Matrix) -> Hashable:
    """vLLM gives one scale to merged modules, and to all of a layer's experts."""
    weight = matrix.weight
    return (weight.layer, weight.role == "down") if weight.expert else matrix.merged[0]
