"""The worker's requests, where the target is llama.cpp."""

from pathlib import Path

import torch

from mpconsole.backends.formats.gguf_grids import SUPER_BLOCK
from mpconsole.backends.model import loading
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.llama_cpp import programs
from mpconsole.backends.model.llama_cpp.converted import converted_layout
from mpconsole.backends.model.llama_cpp.encodings import Encodings, RoundedLevels
from mpconsole.backends.model.llama_cpp.families import own_layout
from mpconsole.backends.model.llama_cpp.layout import Layout
from mpconsole.backends.model.llama_cpp.levels import round_levels, score_levels
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.windows import Splits
from mpconsole.core.files import cache
from mpconsole.core.measure import protocol
from mpconsole.core.measure.llama_cpp import GGUF_NAME, find_programs, required_programs
from mpconsole.core.measure.protocol import Measure, Setup
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.gguf import SMALLEST_BLOCK


def layout_of(model: LoadedModel, setup: Setup) -> Layout:
    assert isinstance(model, LanguageModel)
    tokenizer = loading.load_tokenizer(setup, model.folder)
    if setup.gguf:
        return converted_layout(Path(setup.gguf), model, tokenizer)
    return own_layout(model.network, model.inventory, tokenizer, model.folder)


class GgufRequests:
    def __init__(self, runner: Runner, splits: Splits, setup: Setup) -> None:
        self._runner, self._splits = runner, splits
        self._layout = layout_of(runner.model, setup)
        self._held = self._layout.summary()
        self._encodings = Encodings(runner, splits.calibration, setup, self._held)

    def config(self, request: Measure) -> Config:
        precisions = {name: Precision.parse(label) for name, label in request.precisions.items()}
        rounded = RoundedLevels.load(request.rounded) if request.rounded else None
        return self._encodings.config(precisions, rounded)

    def score(self, request: protocol.Score) -> protocol.Scores:
        dtype = Precision.parse(request.low).weights
        levels = dict.fromkeys(self._held.by_weight, (dtype,))
        blocks = (SMALLEST_BLOCK, SUPER_BLOCK) if request.setup.products == "device" else ()
        calibration = self._splits.calibration
        scores, inputs = score_levels(
            self._runner, calibration, self._encodings, levels, None, blocks
        )
        return protocol.Scores(scores[dtype], input_blocks=inputs)

    def round(self, request: protocol.RoundLevels) -> protocol.Rounding:
        return round_levels(self._runner, self._splits, self._encodings, request)

    def write(self, request: protocol.WriteGguf) -> protocol.Checkpoint:
        file, measure = Path(request.folder, GGUF_NAME), request.measure
        size = self._layout.write(file, self._runner.model, self.config(measure))
        digest = cache.digest(measure.precisions, measure.rounded)[:12]
        return protocol.Checkpoint(request.folder, digest=digest, bytes=size)

    def run_programs(self, request: protocol.RunPrograms) -> int:
        runner, measure, setup = self._runner, request.measure, request.setup
        find = find_programs if request.if_present else required_programs
        if not (folder := find(request.runtime)):
            return 0
        file = runner.scratch / GGUF_NAME
        windows = self._splits.measured[measure.start : measure.stop].second_halves()
        try:
            self._layout.write(file, runner.model, self.config(measure))
            reference = (
                programs.reference_file(runner, windows, setup.windows) if len(windows) else None
            )
            self._free_the_card()
            if reference:
                programs.compare(folder, file, reference, setup.window_tokens)
            if request.times:
                programs.bench(folder, file, times_prompt=request.times_prompt)
        finally:
            file.unlink(missing_ok=True)
        return len(self._splits.measured)

    def time_types(self, request: protocol.TimeTypes) -> None:
        runner, folder = self._runner, required_programs(request.runtime)
        start, other = runner.scratch / "start.gguf", runner.scratch / GGUF_NAME
        self._free_the_card()
        try:
            self._layout.write_blank(start, runner.model, request.start)
            self._layout.write_blank(other, runner.model, request.other)
            programs.bench_in_turns(folder, start, other, times_prompt=request.times_prompt)
        finally:
            start.unlink(missing_ok=True)
            other.unlink(missing_ok=True)

    def _free_the_card(self) -> None:
        """The programs may need its memory."""
        if self._runner.model.device.type == "cuda":
            self._runner.model.drop()
            torch.cuda.empty_cache()
