"""`--task-options`: what we must know of lm-eval's options, and what goes to it as it is."""

import argparse
import ast
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.documents import parse_json
from mpconsole.core.search.spec import EvalSpec


@dataclass(frozen=True)
class Backend:
    """One of lm-eval's ways to run a model."""

    tokenizer_argument: str = "tokenizer"
    is_engine: bool = False  # a serving engine, as opposed to transformers


# Those that load the model which `pretrained` names. One that asks a server would ask the same
# model on both sides, and so pass any checkpoint.
BACKENDS = {
    **dict.fromkeys(["hf", "hf-auto", "huggingface", "hf-multimodal", "ipex"], Backend()),
    **dict.fromkeys(["vllm", "vllm-vlm"], Backend(is_engine=True)),
    "sglang": Backend("tokenizer_path", is_engine=True),
}

_REFUSED_OPTIONS = {
    ("--tasks", "-t"): "our own --tasks names them",
    ("--output_path", "-o"): "we choose where lm-eval writes",
    ("--use_cache", "-c"): "it would give one model the other's answers",
    ("--predict_only", "-x"): "it leaves no scores to compare",
    ("--config", "-C"): "give that file's settings as options, so that we can see them",
}
_OUR_MODEL_ARGUMENTS = (
    "pretrained",
    "revision",
    "subfolder",
    "gguf_file",
    "tokenizer",
    "tokenizer_path",
)
# A comma starts a new argument only before `name=`, so a value may be a list or a mapping.
_NEXT_ARGUMENT = re.compile(r",+(?=\s*\w+=|$)")


@dataclass(frozen=True)
class TaskOptions:
    backend_name: str
    model_arguments: dict[str, Any]
    include_path: str | None
    others: tuple[str, ...]

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.backend_name]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def read_options(spec: EvalSpec) -> TaskOptions:
    with located("--task-options"):
        try:
            words = shlex.split(spec.task_options or "")
        except ValueError as error:
            raise InputError(str(error).lower()) from None
        if words and not words[0].startswith("-"):
            raise InputError(f"{words[0]!r} is not an option, as --limit is in '--limit 500'")
        known, others = _parser().parse_known_args(words)
        for (flag, _), reason in _REFUSED_OPTIONS.items():
            if getattr(known, flag.removeprefix("--")) is not None:
                raise InputError(f"leave out {flag}: {reason}")
        if known.model not in BACKENDS:
            raise InputError(
                f"--model {known.model} is no backend that we can give the checkpoint to: "
                f"choose from {', '.join(BACKENDS)}"
            )
        arguments = _model_arguments(known.model_args)
        if ours := [name for name in arguments if name in _OUR_MODEL_ARGUMENTS]:
            raise InputError(f"leave out {ours[0]}=: our --model and --checkpoint decide it")
    return TaskOptions(known.model, arguments, known.include_path, tuple(others))


def _parser() -> _Parser:
    """Like lm-eval's own, it takes `--name=value`, and any start of a name that is unique."""
    parser = _Parser(add_help=False)
    parser.add_argument("--model", "-M", "-m", default="hf")
    parser.add_argument("--model_args", "-a", nargs="+", action="extend", default=[])
    parser.add_argument("--include_path")
    for flags in _REFUSED_OPTIONS:
        parser.add_argument(*flags, nargs="*")
    return parser


def _model_arguments(words: list[str]) -> dict[str, Any]:
    """From words that are each a JSON object, or `name=value,name=value`."""
    arguments: dict[str, Any] = {}
    for word in words:
        if word.lstrip().startswith("{"):
            arguments |= parse_json(word, "--model_args")
            continue
        for item in filter(None, _NEXT_ARGUMENT.split(word)):
            name, equals, text = item.partition("=")
            if not equals:
                raise InputError(f"--model_args takes NAME=VALUE, not {item!r}")
            arguments[name.strip()] = _value(text.strip())
    return arguments


def _value(text: str) -> Any:
    if text.lower() in ("true", "false", "none"):
        text = text.capitalize()
    with suppress(InputError):
        return parse_json(text, "--model_args")
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
