"""A tiny model behind an emulator in this process, with the requests that rounding tests make."""

from pathlib import Path
from statistics import fmean

import torch

from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure.protocol import Measure, Round, Setup, WriteCheckpoint
from support import tiny_models

HIGH = "HiFi4+fp32"
SIZES = {"windows": 16, "window_tokens": 32, "scored_tokens": 8, "calibration_windows": 64}


class TinyRounding:
    def __init__(self, folder, architecture="llama", dtype="bfp4", axis="output", **config):
        self.source = getattr(tiny_models, f"save_{architecture}")(folder / "model", **config)
        save_corpus = tiny_models.save_fasta if architecture == "esm" else tiny_models.save_text
        corpus = save_corpus(folder / ("corpus.fasta" if architecture == "esm" else "corpus.txt"))
        self.setup = Setup(
            model=str(self.source), corpus=str(corpus), block_axis=axis, score_windows=8, **SIZES
        )
        self.low = f"{HIGH}:w={dtype}"
        self.emulator = Emulator()
        self.model = self.emulator.model(self.setup)
        self.names = tuple(self.model.matrices)

    def weight(self, name):
        return self.model.matrices[name].weight

    def rounded(self, name):
        """In the parameter's shape."""
        weight = self.weight(name)
        experts = [self.store.load(name, expert) for expert in range(weight.experts)]
        return torch.stack(experts).view(weight.shape)

    def round(self, names=None, **options):
        request = Round(self.setup, HIGH, self.low, names or self.names, **options)
        self.rounding = self.emulator.handle(request)
        self.store = RoundedWeights(Path(self.rounding.folder))
        return self.rounding

    def kl(self, rounded=None):
        precisions = dict.fromkeys(self.names, self.low)
        return fmean(self.emulator.handle(Measure(self.setup, precisions, rounded=rounded)).kl)

    def write(self, lowered, folder):
        request = WriteCheckpoint(self.setup, self.rounding.folder, tuple(lowered), str(folder))
        return self.emulator.handle(request)
