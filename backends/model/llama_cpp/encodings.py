"""Each weight's bytes in each of llama.cpp's types, kept in the cache.

The emulator decodes these bytes and a GGUF file is made of them, so a file holds what was measured.
A weight that no rounding has covered is encoded when it is first needed, with its scales fitted to
how large each of its inputs tends to be.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from mpconsole.backends.formats.gguf_blocks import encode
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.matrices import Cast, Matrix, Setting, runs
from mpconsole.backends.model.model import Config
from mpconsole.backends.model.ranges import watch_inputs
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.serving import progress
from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.memory import SLICE_ELEMENTS
from mpconsole.core.measure.preflight import check_space, setup_key
from mpconsole.core.measure.protocol import ENCODING, Setup
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import GgufTensors

_WINDOWS = 64  # a mean square for each input needs little text
_DAMPING = 0.05  # of a typical input's importance, for inputs that the text left idle


class RoundedLevels(msgspec.Struct, frozen=True):
    """What one search had rounded. Its stores may hold more, from other searches."""

    key: str
    levels: dict[str, tuple[str, ...]]  # by weight
    digest: str  # of their bytes

    def save(self) -> str:
        cache.store("rounded-levels", name := cache.digest(self), self)
        return name

    @staticmethod
    def load(name: str) -> "RoundedLevels":
        if not (found := cache.load("rounded-levels", name, RoundedLevels)):
            raise RunError("the rounded weights are not in this host's cache: run the search again")
        return found


def store_of(dtype: str, key: str) -> RoundedWeights:
    return RoundedWeights(cache.entry("rounding", f"{dtype}-{key}", ""))


class Encodings:
    def __init__(
        self, runner: Runner, calibration: Windows, setup: Setup, held: GgufTensors
    ) -> None:
        assert isinstance(runner.model, LanguageModel)
        self.model, self.setup = runner.model, setup
        embedding = self.model.embedding
        self.matrices: dict[str, Matrix] = {embedding.weight.name: embedding, **self.model.matmuls}
        # Where a file has no tensor for the head, llama.cpp multiplies by the embedding.
        head = self.model.inventory.tied_head
        self.ties_head = head is not None and head.name not in held.by_weight
        self._runner, self._windows = runner, calibration[:_WINDOWS]
        self._key = cache.digest("fitted", setup_key(setup.for_text()), self.ties_head)
        self._intact: set[tuple[Matrix, str]] = set()

    def config(self, precisions: Mapping[str, Precision], rounded: RoundedLevels | None) -> Config:
        model = self.model
        model.check_names(precisions.keys() - self.matrices.keys())
        named = [(self.matrices[name], own) for name, own in precisions.items()]
        settings = dict(zip(dict(named), self.settings(named, rounded), strict=True))
        if self.ties_head and model.embedding in settings:
            settings[model.head] = settings[model.embedding]
        return Config(settings)

    def settings(
        self, wanted: Iterable[tuple[Matrix, Precision]], rounded: RoundedLevels | None
    ) -> list[Setting]:
        settings, unrounded = [], []
        for matrix, precision in wanted:
            name, dtype = matrix.weight.name, precision.weights
            if not number_format(dtype).gguf:
                settings.append(matrix.setting_for(precision, self.setup))
                continue
            if rounded and dtype in rounded.levels.get(name, ()):
                store = store_of(dtype, rounded.key)
            else:
                store = store_of(dtype, self._key)
                unrounded.append((matrix, store))
            cast = Cast(dtype, "input", "host", store, encoded=name)
            block = number_format(dtype).block if self.setup.products == "device" else 0
            settings.append(Setting(precision, cast, input_block=block))
        self._encode(unrounded)
        return settings

    def _encode(self, wanted: list[tuple[Matrix, RoundedWeights]]) -> None:
        unchecked = [(m, store) for m, store in wanted if (m, store.format) not in self._intact]
        if missing := [(m, store) for m, store in unchecked if not store.intact(m.weight)]:
            sizes = (number_format(s.format).bytes_of(m.weight.elements) for m, s in missing)
            check_space(missing[0][1].folder, int(sum(sizes)), "encoding")
        for done, (matrix, store) in enumerate(missing):
            for expert, importance in enumerate(self._importance_of(matrix)):
                source = matrix.source(expert)
                slices = runs(slice(0, matrix.outputs), max(1, SLICE_ELEMENTS // matrix.inputs))
                rows = (source[part].to(self.model.device) for part in slices)
                encoded = torch.cat([encode(each, store.format, importance) for each in rows])
                store.save(matrix.weight.name, encoded, expert)
            progress(ENCODING, done + 1, len(missing))
        self._intact |= {(matrix, store.format) for matrix, store in unchecked}

    def _importance_of(self, matrix: Matrix) -> Tensor:
        """[experts, inputs]. An embedding has no inputs, unless it is the head as well."""
        if matrix is self.model.embedding and self.ties_head:
            matrix = self.model.head
        squares = self._mean_squares.get(matrix.weight.name)
        if squares is None or not squares.any():
            return torch.ones(matrix.weight.experts, matrix.inputs)
        squares = squares + squares.mean(0) * _DAMPING  # for an expert that few tokens reached
        return squares / squares[squares > 0].median() + _DAMPING

    @cached_property
    def _mean_squares(self) -> dict[str, Tensor]:
        """Of each matrix's inputs, by expert.

        A few tokens have inputs that are thousands of times the others'. So that those do not
        decide everything, a token counts as its length, and not as the square of that.
        """
        if stored := cache.load("input-squares", self._key, bytes):
            return safetensors.torch.load(stored)
        sums: dict[Matrix, dict[int, Tensor | float]] = defaultdict(lambda: defaultdict(float))

        def note(matrix: Matrix, expert: int, inputs: Tensor, *_: object) -> None:
            squares = inputs.float().square()
            lengths = squares.sum(1, keepdim=True).sqrt_().clamp_(min=torch.finfo().tiny)
            sums[matrix][expert] += squares.div_(lengths).sum(0)

        with self.model.halved():
            watch_inputs(self._runner, self._windows, self._key, note)
        found = {}
        for name, matrix in self.model.matmuls.items():
            found[name] = torch.zeros(matrix.weight.experts, matrix.inputs)
            for expert, total in sums[matrix].items():
                found[name][expert] = total
        cache.store("input-squares", self._key, safetensors.torch.save(found))
        return found
