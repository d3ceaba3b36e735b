"""The settings shared by all runs that measure a model, on the emulator or by the user's test."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.documents import parse_yaml
from mpconsole.core.files.reading import read_bytes
from mpconsole.core.measure.corpus import corpus_source
from mpconsole.core.measure.figures import PLAN_FIGURES
from mpconsole.core.measure.llama_cpp import PERPLEXITY, required_programs
from mpconsole.core.measure.models import model_source
from mpconsole.core.measure.outlines import read_modules
from mpconsole.core.measure.preflight import inspect_model, inspected, preflight
from mpconsole.core.measure.protocol import WINDOWS_FACTOR, Count, Index, Products, Protocol, Setup
from mpconsole.core.measure.text.files import TextFile
from mpconsole.core.measure.text.formats import FORMATS
from mpconsole.core.measure.text.records import named_fields
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.gguf import LLAMA_CPP
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import environment_variable
from mpconsole.core.precision.targets import Target
from mpconsole.core.quantities import size_in_bytes
from mpconsole.core.runs.settings import About, comma_separated
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.streams.figures import FigureRecogniser

CONFIG = "{config}"
CHECKPOINT = "{checkpoint}"
KV_CACHE = "{kv_cache}"

_DEFAULTS = Setup(model="")
_TT_XLA_TEXT = Path("tests/benchmark/reference_outputs/tale-of-two-cities.txt.bz2")
_MODEL = About("A Hugging Face name, or a folder.", "NAME", never_blank=True)


def _corpus_field(value: object, name: str) -> str:
    """A spec file may give a list of names, or a mapping from roles to them."""
    if isinstance(value, dict):
        value = [f"{role}={path}" for role, path in value.items()]
    named_fields(text := comma_separated(value))
    return text


def _corpora(value: object, name: str) -> str | tuple[str, ...] | None:
    """One stays a plain text."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[[^][]*,[^][]*\]\s*", value):  # no file's name
        value = parse_yaml(value, name)
    if not isinstance(value, list | tuple):
        return str(value)
    several = tuple(dict.fromkeys(map(str, value)))
    return several if several[1:] else next(iter(several), None)


class ModelSpec(RunSpec, frozen=True, kw_only=True):
    model: Annotated[str, _MODEL]
    corpus: Annotated[
        str | tuple[str, ...] | None,
        About(
            "Your own text, chats, FASTA or images: a file, a folder, or a hub data set. "
            "Repeat it, and the result must hold on each.",
            "PATH",
            "default text",
            read=_corpora,
            repeats=True,
        ),
    ] = None
    corpus_field: Annotated[
        str | None,
        About(
            "Where the corpus's records hold their text: NAME, a.nested.NAME, or ROLE=NAME,...",
            "NAME",
            "by the usual names",
            example="user=question,assistant=reply.text",
            read=_corpus_field,
        ),
    ] = None
    windows: Annotated[
        Count,
        About(
            "How many windows (stretches of text) a trial measures; "
            f"up to {WINDOWS_FACTOR} times as many for a close decision.",
            "N",
        ),
    ] = _DEFAULTS.windows
    window_tokens: Annotated[Count, About("Tokens in a window.", "N")] = _DEFAULTS.window_tokens
    scored_tokens: Annotated[Count, About("How many of a window's last tokens count.", "N")] = (
        _DEFAULTS.scored_tokens
    )
    score_windows: Annotated[
        Count, About("How many windows rank the weights by sensitivity.", "N")
    ] = _DEFAULTS.score_windows
    seed: Annotated[int, About("Chooses where in the text the windows lie.", "N")] = _DEFAULTS.seed
    memory: Annotated[
        int | None,
        About(
            "The most memory that the emulator may take.",
            "SIZE",
            "what is free",
            example="2GB",
            read=size_in_bytes,
        ),
    ] = None
    trust_remote_code: Annotated[bool, About("Run the code that comes with the model.")] = False
    products: Annotated[Products, About("Multiply as the target's device does, or exactly.")] = (
        _DEFAULTS.products
    )
    protocol: Annotated[
        Protocol, About("Emulate trials on many windows, or on the one of tt-xla's own test.")
    ] = _DEFAULTS.protocol
    shards: Annotated[
        Count, About("Tensor-parallel shards, at whose edges blocks restart.", "N")
    ] = _DEFAULTS.shards
    gguf: Annotated[
        str | None,
        About(
            "For llama.cpp: this model as its converter wrote it, for the metadata.",
            "PATH",
            "ours, for Llama, Mistral and Qwen",
            example="model-bf16.gguf",
        ),
    ] = None

    @property
    def model_name(self) -> str:
        """The last part of the model's name, as default paths use it."""
        return self.path(self.model).name

    @property
    def corpora(self) -> tuple[str, ...]:
        """Trials and calibration read the first. None stands for the default text."""
        if isinstance(self.corpus, str):
            return (self.corpus,) if self.corpus else ()
        return self.corpus or ()

    def further_texts(self, setup: Setup) -> dict[str, Setup]:
        """By its name as it was typed, each corpus after the first."""
        return {name: self._on_corpus(setup, name) for name in self.corpora[1:]}

    def _on_corpus(self, setup: Setup, typed: str) -> Setup:
        source = corpus_source(typed, self.workdir)
        field = self._field_for(source)
        return replace(setup.on_default_text(), corpus=source, corpus_field=field)

    def _field_for(self, source: str) -> str:
        """Among several corpora, a file of plain text has no use for the others' field."""
        path = Path(source)
        if self.corpora[1:] and path.is_file() and TextFile(path).suffix not in FORMATS:
            return ""
        return self.corpus_field or ""

    def setup(self, target: Target, revision: str = "") -> Setup:
        return Setup(
            model=self.model and model_source(self.model, self.workdir),
            revision=revision,
            corpus=(corpus := self._corpus_source()),
            corpus_field=self._field_for(corpus),
            windows=self.windows,
            window_tokens=self.window_tokens,
            scored_tokens=self.scored_tokens,
            score_windows=self.score_windows,
            trust_remote_code=self.trust_remote_code,
            seed=self.seed,
            protocol=self.protocol,
            products=self.products,
            memory=self.memory,
            shards=self.shards,
            gguf=self.gguf and str(self.path(self.gguf)),
        ).for_target(target)

    def emulable_inventory(self, target: Target, *, rounds: bool = False) -> Inventory:
        """The model's inventory, once the emulator is known to cope with model and corpus."""
        self._check_gguf(target)
        setup = self.setup(target).for_inspection()
        inventory = preflight(setup, runs_here=not self.remote, rounds=rounds)
        for text in self.further_texts(setup.for_text()).values():
            inspected(text)
        return inventory

    def check_shards(self, plan: Plan) -> None:
        for weight in plan.weights if plan.target.whole_blocks else ():
            dtype = number_format(plan.precisions[weight.name].weights)
            if dtype.block and (shard := weight.shard("input", self.shards)) % dtype.block:
                raise InputError(
                    f"--shards {self.shards} leaves each {shard} inputs of {weight.module}, and "
                    f"{dtype.short} needs a multiple of {dtype.block}"
                )
        if self.shards > 1 and (refusal := plan.refusal(self.shards)):
            raise InputError(f"with --shards {self.shards}, {refusal}")

    def _check_gguf(self, target: Target) -> None:
        if not target.writes_gguf:
            if self.gguf:
                raise InputError(f"--gguf is for --target {LLAMA_CPP}, and not for {target.name}")
        elif self.gguf and not self.path(self.gguf).is_file():
            raise InputError(f"--gguf: no such file: {self.path(self.gguf)}")
        elif self.shards > 1:
            raise InputError(
                f"{target.name} splits a tensor only between blocks: leave out --shards"
            )
        elif self.protocol != "windows":
            raise InputError(f"--protocol {self.protocol} is not for {target.name}")

    def _corpus_source(self) -> str:
        if self.corpora:
            return corpus_source(self.corpora[0], self.workdir)
        if self.corpus_field:
            raise InputError("--corpus-field is for the records of a --corpus: give that too")
        if self.protocol != "tt-xla":
            return ""
        if not self.path(_TT_XLA_TEXT).is_file():
            raise InputError(
                f"--protocol tt-xla reads {_TT_XLA_TEXT}: "
                "run in a tt-xla checkout, or give that file with --corpus"
            )
        return str(self.path(_TT_XLA_TEXT))


def _own_figures(value: object, name: str) -> dict[str, str]:
    """From a mapping, or from one or more of NAME=REGEX."""
    if isinstance(value, str):
        value = parse_yaml(value, name) if value.lstrip().startswith("{") else [value]
    if isinstance(value, dict):
        value = [f"{figure}={pattern}" for figure, pattern in value.items()]
    patterns: dict[str, str] = {}
    for entry in value if isinstance(value, list | tuple) else [value]:
        figure, equals, pattern = str(entry).partition("=")
        if not (equals and re.fullmatch(r"[^\W\d][\w./-]*", figure := figure.strip())):
            raise InputError(f"--figure takes NAME=REGEX, as in 'fps=FPS: (\\S+)', not {entry!r}")
        if figure in patterns:
            raise InputError(f"--figure gives {figure} twice; keep one")
        if figure in PLAN_FIGURES:
            raise InputError(f"--figure {figure}: we work that one out, so choose another name")
        patterns[figure] = pattern
    return patterns


class TrialSpec(ModelSpec, frozen=True, kw_only=True):
    """With the user's own test, the model need not be one that we can load."""

    model: Annotated[str, _MODEL] = ""
    modules: Annotated[
        str | None,
        About(
            "In place of --model: module names, one a line.",
            "PATH",
            example="modules.txt",
        ),
    ] = None
    test: Annotated[
        str | None,
        About(
            "Your pytest test, on a real device.",
            "TEST",
            example="tests/benchmark/test_llms.py::test_llama",
        ),
    ] = None
    command: Annotated[
        str | None,
        About(
            "Any command that prints figures; {config} is the file.",
            "COMMAND",
            example="python measure.py {config}",
        ),
    ] = None
    runtime: Annotated[
        str | None,
        About(
            "llama.cpp's own programs, from PATH or from a folder.",
            "llama.cpp|FOLDER",
            example=LLAMA_CPP,
        ),
    ] = None
    figure: Annotated[
        dict[str, str],
        About(
            "Read a figure of your own from the output.",
            "NAME=REGEX",
            example="fps=FPS: (\\S+)",
            read=_own_figures,
        ),
    ] = msgspec.field(default_factory=dict)
    env_prefix: Annotated[
        str | None, About("Each trial gets its policy as PREFIX_PRECISION.", "PREFIX")
    ] = None
    linger: Annotated[
        float,
        msgspec.Meta(ge=0),
        About("How long your test may take to exit after its result.", "SECONDS"),
    ] = 30.0
    devices_per_trial: Annotated[
        Count, About("How many of the --devices each trial takes.", "N")
    ] = 1
    confirm: Annotated[
        bool, About("Measure the result again, to learn your test's noise, or in llama.cpp.")
    ] = True
    long_tokens: Annotated[
        Index, About("Check the result on a window of so many tokens too; 0 for none.", "N")
    ] = 2048
    evidence: Annotated[
        bool, About("Give the result's figures by text and by position, beside bf16's own noise.")
    ] = True
    trust: Annotated[
        tuple[Literal["config", "baseline", "reference"], ...],
        About(
            "Believe that the test loads our config, a baseline that looks broken, or that its "
            "reference is not made from our checkpoint.",
            "config|baseline|reference",
            "none",
        ),
    ] = ()

    @property
    def model_name(self) -> str:
        return self.path(self.modules).stem if self.modules else super().model_name

    @property
    def has_own_test(self) -> bool:
        return self.test is not None or self.command is not None

    @property
    def runs_users_python(self) -> bool:
        return self.has_own_test or self.remote

    @property
    def emulated(self) -> bool:
        return not self.has_own_test and self.runtime is None

    @property
    def device_name(self) -> str:
        return self.test or self.command or self.runtime or "emulator"

    @property
    def names_llama_cpp(self) -> bool:
        """Whether it has a setting that only that target takes."""
        output = getattr(self, "output", None) or ""
        return bool(self.gguf or self.runtime or output.lower().endswith(".gguf"))

    @property
    def is_for_llama_cpp(self) -> bool:
        """As far as its settings tell, without reading any file."""
        return self.names_llama_cpp or getattr(self, "target", None) == LLAMA_CPP

    def programs(self) -> str:
        """The runtime as `find_programs` takes it."""
        if self.runtime in (None, LLAMA_CPP):
            return LLAMA_CPP
        return str(self.path(self.runtime or ""))

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if not self.is_for_llama_cpp:
            yield from ("gguf", "runtime")
        if not self.has_own_test:
            yield from ("figure", "env_prefix", "linger", "devices_per_trial", "trust")
            yield from () if self.is_for_llama_cpp else ("confirm",)
        if not self.runs_users_python:
            yield "python"
        if not self.emulated:
            yield from ("products", "protocol", "long_tokens", "evidence")
        if self.modules:
            yield from set(ModelSpec.__struct_fields__) - {*RunSpec.__struct_fields__, "model"}

    def has_private_config(self, target: Target) -> bool:
        """Whether the user's test is told each trial's config, and so needs no shared file."""
        if target.writes_gguf:  # the file that it is given is the whole model
            return True
        by_variable = bool(target.config_variable or (self.modules and self.env_prefix))
        return by_variable or CONFIG in (self.command or "")

    def can_set_cache(self, target: Target) -> bool:
        """Whether a trial can be told the KV cache's format."""
        if target.writes_gguf:
            return False
        return (
            self.emulated or target.export == "tt-transformers" or KV_CACHE in (self.command or "")
        )

    def inventory(self) -> Inventory:
        """Of a model that the emulator need not run."""
        if self.modules:
            return read_modules(self.path(self.modules))
        return inspect_model(self.model, self.trust_remote_code, self.workdir)

    def check_model(self) -> None:
        if bool(self.model.strip()) == bool(self.modules):
            raise InputError("give one of --model and --modules")
        if self.modules and self.corpus:
            raise InputError("--corpus is for the emulator, which needs a --model")
        if self.corpora[1:] and not (self.emulated and self.protocol == "windows"):
            raise InputError("only the emulator's windows can be of several --corpus: give one")
        if self.modules and self.is_for_llama_cpp:
            raise InputError("a GGUF file is made from a --model, and --modules has no weights")
        if self.modules and self.emulated:
            raise InputError(
                "the emulator needs a --model: with --modules, add --test or --command"
            )

    def check_device(self, target: Target) -> None:
        if self.test is not None and self.command is not None:
            raise InputError("--test and --command both name the device's trial: give one")
        self._check_runtime(target)
        if self.test is not None:
            self._check_test(self.test)
        if self.command is not None:
            words = self.words(self.command)
            script = words[1] if len(words) > 1 and Path(words[0]).name.startswith("python") else ""
            if script.endswith(".py") and not self.remote and not self.path(script).is_file():
                raise InputError(f"the command's script {self.path(script)} does not exist")
        with located("--figure"):
            FigureRecogniser(self.figure)
        if self.figure and not self.has_own_test:
            raise InputError("--figure reads your own test's output: add --test or --command")
        if self.env_prefix:
            environment_variable(self.env_prefix)
        if self.modules and target.export != "ttnn":
            raise InputError(f"--modules gives a ttnn policy, which {target.name} does not load")
        if self.devices_per_trial > 1 and not self.has_own_test:
            raise InputError(
                "the emulator takes one device: --devices-per-trial is for your own test"
            )
        if self.devices_per_trial > 1 and self.devices is None and not self.remote:
            raise InputError("--devices-per-trial needs --devices: without, a trial has every card")
        if self.remote and not (self.emulated or self.has_private_config(target)):
            raise InputError(
                f"other hosts do not share your config file: use {CONFIG} in --command"
            )

    def _check_runtime(self, target: Target) -> None:
        if self.runtime is not None and self.has_own_test:
            raise InputError("--runtime and your own test both name the device's trial: give one")
        if target.writes_gguf and self.has_own_test and CHECKPOINT not in (self.command or ""):
            raise InputError(
                f"your test must be told each trial's GGUF file: "
                f"use a --command with {CHECKPOINT}, or --runtime {LLAMA_CPP}"
            )
        if self.runtime is None:
            return
        if not target.writes_gguf:
            raise InputError(f"--runtime is for --target {LLAMA_CPP}, and not for {target.name}")
        if self.scored_tokens != self.window_tokens // 2:
            raise InputError(
                f"{PERPLEXITY} scores the second half of a window: "
                f"give --scored-tokens {self.window_tokens // 2}"
            )
        if not self.remote:
            required_programs(self.programs(), self.env.get("PATH"))

    def _check_test(self, test: str) -> None:
        """Without pytest: collecting a device's tests may open the device."""
        file, *names = test.partition("[")[0].split("::")
        path = self.path(file)
        if not file or not path.exists():
            raise InputError(f"no such test: {path} does not exist")
        source = read_bytes(path) if path.is_file() else b""
        named = not names or re.search(rb"\b%b\b" % re.escape(names[-1].encode()), source)
        made_on_import = re.search(rb"import \*|globals\(\)|setattr\(", source)
        if not (named or made_on_import):
            raise InputError(f"no such test: {path} has no {names[-1]}")
