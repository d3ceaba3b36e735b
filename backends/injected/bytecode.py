"""What a function's code says: its text, its strings, and the names that it loads."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")


@functools.lru_cache(maxsize=1024)
def code_text(code: CodeType) -> str:
    """Without its decorators, which may hold a list of configs."""
    try:
        if code.co_name != "<lambda>":
            return re.sub(r"(?ms)\A.*?^\s*(?=def )", "", inspect.getsource(code), count=1)
        lambdas = _lambdas("".join(inspect.findsource(code)[0]))
        if own := [ast.unparse(node) for node in lambdas if node.lineno == code.co_firstlineno]:
            return " ".join(own)
    except (OSError, SyntaxError):
        pass
    # There is no source for code that was typed at a prompt, or made by `exec`.
    return repr(
        [(step.opname, step.argval) for inner in codes_in(code) for step in _plain_steps(inner)]
    )


@functools.cache
def _lambdas(source: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]


def words_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, (tuple, frozenset)):
        for item in constant:
            yield from words_in(item)


def _plain_steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in instructions(code) if not inspect.iscode(step.argval)]


def instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Its own, and that of the functions, lambdas and comprehensions inside it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from codes_in(inner)


@functools.lru_cache(maxsize=1024)
def loaded_paths(code: CodeType) -> list[list[Any]]:
    """Each name that it loads, with the attributes and the constant subscripts that follow."""
    paths: list[list[Any]] = []
    for steps in map(instructions, codes_in(code)):
        path: list[Any] = []
        for before, step, after in zip([None, *steps], steps, [*steps[1:], None]):
            if step.opname in _NAME_LOADS:
                paths.append(path := [step.argval])
            elif _loads_self(step):
                paths.append(path := ["self"])
            elif step.opname in _ATTRIBUTE_LOADS:
                path.append(step.argval)
            elif step.opname in _CONSTANT_LOADS and _is_subscript(after):
                path.append((step.argval,))
            elif not (_is_subscript(step) and before and before.opname in _CONSTANT_LOADS):
                path = []
    return paths


def _loads_self(step: dis.Instruction) -> bool:
    """From Python 3.13, one step may store or load another local first."""
    last = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
    return "LOAD_FAST" in step.opname and last == ("self",)


def _is_subscript(step: dis.Instruction | None) -> bool:
    return step is not None and (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]")
