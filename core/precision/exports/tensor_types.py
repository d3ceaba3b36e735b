"""The `--tensor-type-file` of llama-quantize: entries of PATTERN=TYPE, with white space between.

A pattern is a regular expression that is looked for in a tensor's name, and the first that is found
decides. The file can hold no comments.
"""

import re
from pathlib import Path

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.formats import GGUF_TYPE, number_format
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.targets import Target

_ENTRY = re.compile(r"([^\s=;]+)=(\w+)")
_ONLY_IN_PATTERNS = re.compile(r"[\\^$|]")


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    """It names every tensor, so llama-quantize's own preset decides none."""
    assert plan.inventory.gguf
    entries = {
        tensor: number_format(plan.precisions[weight.name].weights).short
        for weight in plan.weights
        for tensor in plan.inventory.gguf.by_weight[weight.name]
    }
    lines = (f"^{re.escape(tensor)}$={dtype}\n" for tensor, dtype in entries.items())
    return [ExportFile(to, "".join(lines))]


def is_tensor_types(text: str) -> bool:
    """A policy's rule text looks much the same, but its globs have a `*` that follows no dot."""
    entries = [_ENTRY.fullmatch(word) for word in text.split()]
    if not all(entry and not re.search(r"(?<![.\])d])\*", entry[1]) for entry in entries):
        return False
    return any(entry and _is_type(entry[2]) for entry in entries)


def has_patterns(text: str) -> bool:
    """Whether it is a list of types that cannot be a policy's rule text as well."""
    return is_tensor_types(text) and bool(_ONLY_IN_PATTERNS.search(text))


def _is_type(name: str) -> bool:
    return bool(GGUF_TYPE.fullmatch(name)) or name.lower() in ("bf16", "f16", "f32")


def read(text: str, path: Path, inventory: Inventory, target: Target) -> Plan:
    plan, entries = Plan.all_high(inventory, target), []
    assert plan.inventory.gguf
    for word in text.split():
        pattern, _, dtype = word.partition("=")
        with located(f"{path}, {word}"):
            precision = target.high.replace(weights=dtype)
            if misfit := target.format_misfit(precision):
                raise InputError(misfit)
            try:
                entries.append((re.compile(pattern.lower()), precision))  # as llama-quantize does
            except re.error as error:
                raise InputError(f"that is no regular expression: {error}") from None
    precisions, unnamed = {}, []
    for weight in plan.weights:
        found = {
            next((own for pattern, own in entries if pattern.search(tensor)), None)
            for tensor in plan.inventory.gguf.by_weight[weight.name]
        }
        if len(found) > 1:
            raise InputError(f"{path}: {weight.module} is one matrix to us, so give both one type")
        if named := found.pop():
            precisions[weight.name] = named
        else:
            unnamed.append(weight.module)
    if not precisions:
        raise InputError(f"{path} names no tensor of {inventory.name}; one is {unnamed[0]}")
    if unnamed:
        plan = plan.warning(
            f"{path} gives {some_of(unnamed)} no type, so that is {target.high.short} here, "
            "where llama-quantize would take its preset's"
        )
    return plan.setting(precisions)
