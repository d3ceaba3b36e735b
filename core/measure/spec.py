"""The settings shared by all runs that may use the emulator."""

from pathlib import Path
from typing import Annotated

from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import model_source
from mpconsole.core.measure.preflight import preflight
from mpconsole.core.measure.protocol import Count, Products, Protocol, Setup
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.targets import Target
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import RunSpec

_DEFAULTS = Setup(model="")
_TT_XLA_TEXT = Path("tests/benchmark/reference_outputs/tale-of-two-cities.txt.bz2")


class ModelSpec(RunSpec, frozen=True, kw_only=True):
    model: Annotated[str, About("A Hugging Face name, or a folder.", "NAME")]
    corpus: Annotated[
        str | None,
        About("Your own text, JSONL or FASTA for the emulator.", "PATH", "default text"),
    ] = None
    windows: Annotated[Count, About("Windows of text to measure.", "N")] = _DEFAULTS.windows
    window_tokens: Annotated[Count, About("Tokens in a window.", "N")] = _DEFAULTS.window_tokens
    scored_tokens: Annotated[Count, About("Those of them that count.", "N")] = (
        _DEFAULTS.scored_tokens
    )
    score_windows: Annotated[Count, About("Windows that scoring reads.", "N")] = (
        _DEFAULTS.score_windows
    )
    seed: Annotated[int, About("Chooses the windows.", "N")] = _DEFAULTS.seed
    trust_remote_code: Annotated[bool, About("Run the code that comes with the model.")] = False
    products: Annotated[
        Products, About("Emulate trials with exact products, or slowly with the device's.")
    ] = _DEFAULTS.products
    protocol: Annotated[
        Protocol, About("Emulate trials on many windows, or on the one of tt-xla's own test.")
    ] = _DEFAULTS.protocol

    @property
    def model_name(self) -> str:
        """The last part of the model's name, as default paths use it."""
        return self.path(self.model).name

    @property
    def measured_windows(self) -> int:
        """Those of an emulated trial. The hold-out always has `windows`."""
        return 1 if self.protocol == "tt-xla" else self.windows

    def setup(self, target: Target, revision: str = "") -> Setup:
        return Setup(
            model=model_source(self.model, self.workdir),
            revision=revision,
            corpus=self._corpus_path(),
            windows=self.windows,
            window_tokens=self.window_tokens,
            scored_tokens=self.scored_tokens,
            score_windows=self.score_windows,
            trust_remote_code=self.trust_remote_code,
            seed=self.seed,
            protocol=self.protocol,
            products=self.products,
        ).for_target(target)

    def emulable_inventory(self, target: Target) -> Inventory:
        """The model's inventory, once the emulator is known to cope with model and corpus."""
        return preflight(self.setup(target).for_inspection(), runs_here=not self.remote)

    def _corpus_path(self) -> str:
        if self.corpus:
            return str(self.path(self.corpus))
        if self.protocol != "tt-xla":
            return ""
        if not self.path(_TT_XLA_TEXT).is_file():
            raise InputError(
                f"--protocol tt-xla reads {_TT_XLA_TEXT}: "
                "run in a tt-xla checkout, or give that file with --corpus"
            )
        return str(self.path(_TT_XLA_TEXT))
