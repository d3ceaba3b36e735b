"""What the emulator's worker is asked, what it answers, and what its answers leave out."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.targets import Target
from mpconsole.core.runs.intake import Intake

WORKER = "mpconsole.backends.model"

# A close decision may measure so many times `Setup.windows`. Its bound narrows only with the square
# root of that, so more would buy little for the time and the text that they take.
WINDOWS_FACTOR = 5

Count = Annotated[int, msgspec.Meta(ge=1)]
Index = Annotated[int, msgspec.Meta(ge=0)]
BlockAxis = Literal["output", "input"]
Products = Literal["exact", "device"]
Effort = Literal["quick", "normal", "thorough"]

# What the measured split is: many windows, or the one that tt-xla's accuracy test has.
Protocol = Literal["windows", "tt-xla"]

ByLevel = dict[str, dict[str, float]]  # scores, by format and then by weight
ByBlock = dict[str, dict[str, float]]  # likewise, by the size of a block, as JSON spells a key

# A greedy answer's prompt, and its length. Most 4-bit models part from the original well before.
_PROMPT_TOKENS, _ANSWER_TOKENS = 16, 32

# The labels of the worker's progress that are stages of a run.
SCORING, ROUNDING = "scoring", "rounding"
WRITING_TEXT, ENCODING = "writing text to fit", "fitting scales"
ORIGINAL_WRITES, LOWERED_WRITES = "the original writes", "the lowered model writes"
PASSAGES = "looking for passages"

_MODELLED_FLAGS = ("fp32", "l1acc")


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """The model and the text. A worker stays warm for as long as the model is the same."""

    model: str  # Inventory.model
    revision: str = ""  # Inventory.revision; empty takes what is there
    corpus: str = ""  # an absolute path, or a hub data set's name; empty is the default text
    corpus_field: str = ""  # where its records hold their text; empty finds it by its name
    corpus_revision: str = ""  # its digest when the run began; empty takes what is there
    windows: Count = 32  # that a trial measures first; an image is one
    window_tokens: Count = 128
    scored_tokens: Count = 64  # a window's last; for a masked model, that many masked positions
    calibration_windows: Count = 256  # at most: a short text is shared with the measured split
    score_windows: Count = 16  # how many of the calibration windows scoring reads, at most
    trust_remote_code: bool = False
    seed: int = 0
    protocol: Protocol = "windows"
    products: Products = "device"  # whether trials run at `Target.runs_at`
    memory: int | None = None  # bytes that the worker may take; None is what is free
    # As in Target, with formats by their canonical names.
    block_axis: BlockAxis = "output"
    device_casts: tuple[str, ...] = ()
    kv_cache: str | None = None
    unties_head: bool = False
    convolutions: bool = False
    nvfp4_tiles: bool = False
    packed: bool = False  # Target.serves_packed
    shards: Count = 1  # tensor-parallel; blocks restart at each one's edge
    # For llama.cpp: the converter's file, or empty where we write the metadata ourselves.
    gguf: str | None = None

    @property
    def most_windows(self) -> int:
        """In the measured split, if the text is long enough. It has at least twice `windows`."""
        return WINDOWS_FACTOR * self.windows

    def for_target(self, target: Target) -> "Setup":
        return replace(
            self,
            block_axis=target.block_axis,
            device_casts=_device_casts(target),
            kv_cache=target.kv_cache and number_format(target.kv_cache).name,
            unties_head=target.unties_head,
            convolutions=target.convolutions,
            nvfp4_tiles=target.nvfp4_tiles,
            packed=target.serves_packed,
            gguf=(self.gguf or "") if target.writes_gguf else None,
        )

    def for_results(self) -> "Setup":
        """Less what changes no result."""
        return replace(self, memory=None)

    def for_inspection(self) -> "Setup":
        """Less the arithmetic, so that one inspection serves every target but llama.cpp."""
        plain = replace(self, products="exact", device_casts=(), kv_cache=None, nvfp4_tiles=False)
        return replace(plain, unties_head=False, convolutions=False, packed=False, shards=1)

    def for_text(self) -> "Setup":
        """Less all that no window, and nothing that the unrounded model does, depends on."""
        return replace(self.for_inspection(), block_axis="output", gguf=None)

    def on_default_text(self) -> "Setup":
        return replace(self, corpus="", corpus_field="", corpus_revision="", protocol="windows")

    def for_calibration(self) -> "Setup":
        """Less what only trials depend on. tt-xla's protocol takes the corpus for its own."""
        text = self.on_default_text() if self.protocol == "tt-xla" else self
        return replace(text, products="exact", kv_cache=None)


class Inspect(msgspec.Struct, frozen=True, tag=True):
    """Take the model's inventory, without its weights. Replies with Findings."""

    setup: Setup
    emulate: bool  # also check that the emulator can run this model on this corpus


class Findings(msgspec.Struct, frozen=True):
    inventory: Inventory
    gpu_bytes: int = 0  # the memory of this host's largest GPU
    intake: Intake | None = None  # of the corpus, if it was to be checked
    notes: tuple[str, ...] = ()  # where what is measured is not all that the model's folder holds
    kinds: tuple[str, ...] = ()  # of the default text, what each measured window is from


class Prepare(msgspec.Struct, frozen=True, tag=True):
    """Check the worker's own memory and disk, before any download. Replies with Estimate."""

    setup: Setup
    rounds: bool = False
    effort: Effort = "quick"  # as in Round


class Estimate(msgspec.Struct, frozen=True):
    """Sizes are in bytes."""

    device: str
    resident: bool  # or else its blocks are read from disk for each pass
    memory: int
    download: int
    scratch: int  # of disk, for activations and rounded weights
    trial_seconds: float  # of `Setup.windows` windows, with `Setup.products`
    scoring_seconds: float
    writing_seconds: float = 0.0  # of the text that a rounding lacks
    rounding_seconds: float = 0.0
    encoding_seconds: float = 0.0  # of every weight, in one of llama.cpp's types
    token_seconds: float = 0.0  # to write one more in a few rows
    saving_seconds: float = 0.0  # of a checkpoint
    warnings: tuple[str, ...] = ()


class Download(msgspec.Struct, frozen=True, tag=True):
    """Fetch the files that the model needs. Other requests do so too, within their own timeout."""

    setup: Setup


class Downloaded(msgspec.Struct, frozen=True):
    folder: str
    bytes: int


class Given(msgspec.Struct, frozen=True):
    """Someone's checkpoint of the model."""

    source: str  # an absolute folder or GGUF file, or a hub name
    digest: str = ""  # as in Described


class Describe(msgspec.Struct, frozen=True, tag=True):
    """Open a checkpoint, and refuse one of another model. Replies with Described."""

    setup: Setup
    source: str  # as in Given


class Measure(msgspec.Struct, frozen=True, tag=True):
    """Compare the model at these precisions with the unrounded one. Replies with Measurement."""

    setup: Setup
    # Parameter name to Precision label. It may name Inventory.tied_head. Others stay unrounded.
    precisions: dict[str, str]
    text: Setup | None = None  # of other windows than the setup's own; it still calibrates
    rounded: str | None = None  # Rounding.folder, used for the weights that are at its format
    routers: str | None = None  # their Precision label; None leaves them unrounded
    # The range of the split's windows, which is clipped to what there is.
    start: Index = 0
    stop: Index | None = None  # None is `setup.windows`
    # To score each window's second half, as llama-perplexity does. The calibration stays the same.
    second_half: bool = False
    # Either of these is measured in place of the precisions.
    checkpoint: Given | None = None
    noise_floor: bool = False  # the original, with all that passes between its modules in bf16
    # Other windows than the split's as they come. The range then counts among these.
    picked: tuple[int, ...] = ()
    joined: int = 0  # so many end to end make one long window. Each still gets its own figures
    answers: bool = False  # the original's greedy answer to the start of each

    def of_checkpoint(self, checkpoint: Given) -> "Measure":
        """On the same windows, with that in place of the precisions."""
        return replace(self, precisions={}, routers=None, checkpoint=checkpoint)

    @property
    def is_plain(self) -> bool:
        """Whether it is a trial like those of a search."""
        return not (self.text or self.noise_floor or self.picked or self.joined or self.answers)

    @property
    def scored_tokens(self) -> int:
        return self.setup.window_tokens // 2 if self.second_half else self.setup.scored_tokens


class MeasureAll(msgspec.Struct, frozen=True, tag=True):
    """Several, of one model, for one reading of its weights. Replies with a Measurement each."""

    requests: tuple[Measure, ...]
    label: str = "measuring"  # of its progress

    @property
    def setup(self) -> Setup:
        return self.requests[0].setup


class Measurement(msgspec.Struct, frozen=True):
    """Each figure has a value for each window of the range, averaged over its scored tokens."""

    top1: tuple[float, ...]  # percent
    top5: tuple[float, ...]  # how often the rounded model's choice is among the reference's five
    kl: tuple[float, ...]  # nats, KL(unrounded || rounded)
    pcc: tuple[float, ...]  # Pearson's correlation of the logits with the unrounded model's
    available: int  # how many windows the split has in all
    pooled: bool = False  # for images: each of `top1` is 0 or 100, and only means count
    notes: tuple[str, ...] = ()  # what was asked for, and could not be done to this model
    # Of the text's own next tokens, in nats. Only a causal model has them.
    nll: tuple[float, ...] = ()
    original_nll: tuple[float, ...] = ()
    token_kl: tuple[tuple[float, ...], ...] = ()  # of each scored token
    greedy: tuple[float, ...] = ()  # for `answers`: for how many tokens both write the same
    lost_tokens: int = 0  # at which a checkpoint's logits were not finite

    def picked(self, numbers: Sequence[int]) -> "Measurement":
        columns = {name: getattr(self, name) for name in _COLUMNS}
        own = {name: tuple(its[n] for n in numbers) for name, its in columns.items() if its}
        return replace(self, **own)

    @staticmethod
    def joined(parts: Sequence["Measurement"]) -> "Measurement":
        """Of windows that follow one another."""
        own = {name: tuple(x for part in parts for x in getattr(part, name)) for name in _COLUMNS}
        return replace(parts[-1], **own, lost_tokens=sum(part.lost_tokens for part in parts))


_COLUMNS = ("top1", "top5", "kl", "pcc", "nll", "original_nll", "token_kl", "greedy")


class FindBlame(msgspec.Struct, frozen=True, tag=True):
    """Share out the KL of what a Measure measures, on its windows. Replies with Blame."""

    measure: Measure
    measured: float  # that KL

    @property
    def setup(self) -> Setup:
        return self.measure.setup


class FitLongWindow(msgspec.Struct, frozen=True, tag=True):
    """Find how many windows can be joined within these tokens. Replies with LongWindow."""

    setup: Setup
    tokens: int
    memory: int | None  # the setup's, which this answer depends on


class LongWindow(msgspec.Struct, frozen=True):
    joined: int
    without_limit: int  # that the model and the text allow, whatever the memory

    def is_whole(self) -> bool:
        """If not, another run may find more memory free."""
        return self.joined == self.without_limit


class Score(msgspec.Struct, frozen=True, tag=True):
    """Rate the harm of moving each weight from `high` to `low`. Replies with Scores."""

    setup: Setup
    high: str  # Precision labels
    low: str
    rounded: str | None = None  # Rounding.folder: score the error left after that rounding
    middle: tuple[str, ...] = ()  # the levels between them, scored in the same pass
    kv_caches: tuple[str, ...] = ()  # formats to score the KV cache at


class Scores(msgspec.Struct, frozen=True):
    """Per element, by parameter name, most sensitive first. With `unties_head`, a tied head too.

    With g the gradient of the sampled labels' log-likelihood at a weight's output, and d the
    change in that output from `high` to `low`, a score is

        sum of (sum of g x d)^2 / (2 x scored tokens x the weight's elements)

    The inner sum runs over a window's tokens, for each output. With rounded activations or
    compensated rounding, it runs over a token's outputs instead.

    Some of the windows are picked for being unusual. They count in the weights' proportions, but
    the total is scaled to what the others give.

    So the sum of score x elements over the lowered weights predicts the nats that lowering
    them adds to the mean of Measurement.kl.
    """

    scores: dict[str, float]
    middle: tuple[dict[str, float], ...] = ()  # likewise, from `high` to each of Score.middle
    # By format as asked: the nats that casting the whole KV cache adds against an uncast one.
    # Empty if the model has no cache that we can reach.
    kv_caches: dict[str, float] = {}
    # For llama.cpp, whose `scores` are against the unrounded model: of casting a weight's inputs.
    input_blocks: ByBlock = {}


class Round(msgspec.Struct, frozen=True, tag=True):
    """Round these weights onto `low`'s grid with error compensation. Replies with Rounding."""

    setup: Setup
    high: str
    low: str
    weights: tuple[str, ...]  # a tied head and convolutions among them are left to the plain cast
    reorders_heads: bool = False  # as in Target
    middle: tuple[str, ...] = ()  # as in Score: scored, but not rounded with compensation
    effort: Effort = "quick"  # how much text it is fitted to


class RoundLevels(msgspec.Struct, frozen=True, tag=True):
    """Round each weight to some of llama.cpp's types, from one pass. Replies with Rounding."""

    setup: Setup
    levels: dict[str, tuple[str, ...]]  # by weight
    effort: Effort = "quick"


class Rounding(msgspec.Struct, frozen=True):
    folder: str  # or for RoundLevels, the name under which the cache lists what was rounded
    scores: dict[str, float]  # as in Scores, of the error that is left
    middle: tuple[dict[str, float], ...] = ()  # as in Scores
    digest: str = ""  # of the weights that were asked for
    tokens: int = 0  # that they were fitted to
    by_level: ByLevel = {}  # for RoundLevels, in place of `scores`: against the unrounded model


class WriteCheckpoint(msgspec.Struct, frozen=True, tag=True):
    """Write the model with `lowered` weights taken from `rounded`. Replies with Checkpoint."""

    setup: Setup
    rounded: str
    lowered: tuple[str, ...]  # as in Round.weights
    folder: str


class WriteDecoy(msgspec.Struct, frozen=True, tag=True):
    """Write the model with noise in place of its layers' matrices. Replies with Checkpoint."""

    setup: Setup
    folder: str


class Pack(msgspec.Struct, frozen=True, tag=True):
    """Write what a Measure measures as compressed-tensors' codes. Replies with Checkpoint."""

    measure: Measure
    folder: str
    schemes: dict[str, dict[str, Any]]  # a recipe's config groups, by `scheme_name`
    ignore: tuple[str, ...]

    @property
    def setup(self) -> Setup:
        return self.measure.setup


class WriteGguf(msgspec.Struct, frozen=True, tag=True):
    """Write what a Measure measures as a GGUF file in this folder. Replies with Checkpoint."""

    measure: Measure
    folder: str

    @property
    def setup(self) -> Setup:
        return self.measure.setup


class RunPrograms(msgspec.Struct, frozen=True, tag=True):
    """Have llama.cpp's programs measure that file on a Measure's windows, and print the figures.

    Replies with how many windows the split has in all.
    """

    measure: Measure
    runtime: str  # as in `find_programs`
    times: bool = False  # whether llama-bench times its generation
    times_prompt: bool = False  # and its reading of a prompt too
    if_present: bool = False  # if so, a host without the programs replies with 0

    @property
    def setup(self) -> Setup:
        return self.measure.setup


class TimeTypes(msgspec.Struct, frozen=True, tag=True):
    """Have llama-bench time two blank files in turns, and print the figures."""

    setup: Setup
    runtime: str  # as in `find_programs`
    start: dict[str, str]  # each weight's type in the first file
    other: dict[str, str]
    times_prompt: bool  # in place of generation


class Checkpoint(msgspec.Struct, frozen=True):
    folder: str
    notes: tuple[str, ...] = ()
    digest: str = ""  # of its weights
    bytes: int = 0


class Sample(msgspec.Struct, frozen=True, tag=True):
    """Have the unrounded model and a Measure's write, each its likeliest. Replies with Samples."""

    measure: Measure  # its range of windows is searched for passages
    prompts: tuple[str, ...]
    tokens: Count
    passages: int
    chat: bool = True  # whether a prompt goes through the model's chat template, if it has one

    @property
    def setup(self) -> Setup:
        return self.measure.setup


class Continuations(msgspec.Struct, frozen=True):
    """Of one prompt. Each model's text is `shared`, and then its own."""

    prompt: str
    shared: str
    original: str
    lowered: str
    shared_tokens: int


class Passage(msgspec.Struct, frozen=True):
    """Where in a window the two models' predictions differ most."""

    before: str
    kl: float
    original: tuple[tuple[str, float], ...]  # the likeliest next tokens, with their probabilities
    lowered: tuple[tuple[str, float], ...]


class Samples(msgspec.Struct, frozen=True):
    continuations: tuple[Continuations, ...]
    passages: tuple[Passage, ...]


Request = (
    Inspect
    | Prepare
    | Download
    | Describe
    | FindBlame
    | FitLongWindow
    | Measure
    | MeasureAll
    | Score
    | Round
    | WriteCheckpoint
    | WriteDecoy
    | Pack
    | RoundLevels
    | WriteGguf
    | RunPrograms
    | TimeTypes
    | Sample
)


def answer_lengths(window_tokens: int) -> tuple[int, int]:
    """Of a prompt and of its greedy answer, which together are no longer than a window."""
    prompt = max(1, min(_PROMPT_TOKENS, window_tokens // 3))
    return prompt, max(1, min(_ANSWER_TOKENS, window_tokens - prompt))


def scheme_name(weights: str, activations: str) -> str:
    return f"{weights} {activations}"


def has_exact_products(precision: Precision) -> bool:
    """Whether the multiplier and the sums lose nothing, so that only the dtypes matter."""
    return precision.fidelity == "HiFi4" and precision.fp32


def unmodelled_flags(precisions: Iterable[Precision]) -> list[str]:
    """The flags in use that make no difference to an emulated figure."""
    used = {flag for precision in set(precisions) for flag in precision.flags}
    return sorted(used.difference(_MODELLED_FLAGS))


def runs_at(target: Target) -> Precision | None:
    """The fidelity and flags that the toolchain gives every matmul, whatever a plan says."""
    return target.runs_at if target.fixed_math else None


def math_label(precision: Precision) -> str:
    """`HiFi2+l1acc`, say."""
    return "+".join((precision.fidelity, *precision.flags))


def cast_warnings(target: Target, precisions: Iterable[Precision]) -> list[str]:
    """For any device, about these weights if they are not rounded beforehand."""
    used = {precision.weights for precision in precisions}
    if "bfloat4_b" not in used.intersection(_device_casts(target)):
        return []
    return [
        f"{target.name} casts bfp4 on the device, which truncates and nearly doubles the error:"
        " cast it on the host, or load a checkpoint from `search --round`."
    ]


def _device_casts(target: Target) -> tuple[str, ...]:
    return tuple(number_format(name).name for name in target.device_casts)


def emulation_notes(precisions: Iterable[Precision]) -> list[str]:
    """Sentences to show beside a figure that was emulated at these precisions."""
    used = set(precisions)
    notes = []
    if not all(map(has_exact_products, used)):
        notes.append("Math fidelity and bf16 accumulation are emulated approximately.")
    if flags := unmodelled_flags(used):
        notes.append(f"The emulator does not model {', '.join(flags)}.")
    return notes
