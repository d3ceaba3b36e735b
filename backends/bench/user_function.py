"""The worker for a user's own benchmark: `python user_function.py MODULE ITS_PATH [DUMP_FOLDER]`.

It runs under the user's interpreter, which need not have mpconsole: the standard library only.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import json
import math
import os
import re
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_SERVING = runpy.run_path(str(Path(__file__).resolve().parent.parent / "serving.py"))


def run_case(module: ModuleType, request: dict[str, Any], dump: str | None) -> dict[str, Any]:
    name, trace_dir = request["function"], request["trace_dir"]
    function = getattr(module, name)
    parameters = dict(request["parameters"])
    if isinstance(request["jax_dtype"], str) and _uses_jax(module):
        parameters["dtype"] = getattr(importlib.import_module("jax.numpy"), request["jax_dtype"])
    if trace_dir:
        Path(trace_dir).mkdir(parents=True, exist_ok=True)
    arguments = {**parameters, "trace_dir": trace_dir}
    if not _takes(function, "warmup_tries"):
        arguments.pop("warmup_tries", None)
    calculate = getattr(module, f"{name}_calculate_metrics", None)
    reads_hlo = calculate and "xla_output" in inspect.signature(calculate).parameters
    # Without the dump, the original's collectives would count no bytes.
    hlo = dump or (_own_dump() if reads_hlo and _uses_jax(module) else None)
    results = function(**arguments)
    if not isinstance(results, Mapping):
        raise TypeError(f"{name} must return a dict, not {type(results).__name__}")
    results = {**results, "xla_output": xla_output(Path(hlo)) if hlo else None}
    if hlo and not dump:
        shutil.rmtree(hlo, ignore_errors=True)
    metadata, metrics = _calculated(module, f"{name}_calculate_metrics", parameters, results)
    return {
        "type": "Reported",
        "metadata": _plain(metadata),
        "metrics": _plain(metrics),
        "folders": {"trace": trace_dir, "dump": dump},
    }


def xla_output(dump: Path) -> str | None:
    """The facts of the benchmark's program: the last named `f`, or else the last collective."""

    def likelihood(path: Path) -> tuple[bool, bool, int]:
        collective = "replica_groups=" in path.read_text(errors="replace")
        return ".jit_f." in path.name, collective, path.stat().st_mtime_ns

    path = max(sorted(dump.glob("*after_optimizations.txt"))[::-1], key=likelihood, default=None)
    if path is None:
        return None
    text = path.read_text(errors="replace")
    layout = re.search(r"entry_computation_layout=\{\((.*?)\)->(.*?)\}(?:, \w+=|$)", text, re.M)
    shapes = [re.sub(r"\{.*?\}", "", shape) for shape in layout.groups()] if layout else [None] * 2
    groups = _replica_groups(text)
    facts = {
        "after_optimizations_path": str(path),
        "hlo_input_shape": shapes[0],
        "hlo_output_shape": shapes[1],
        "hlo_replica_groups": groups and str(groups).translate(str.maketrans("[]", "{}", " ")),
        "hlo_first_replica_group": groups and groups[0],
    }
    return json.dumps(facts, ensure_ascii=False)


def _replica_groups(hlo: str) -> list[list[int]] | None:
    """From `{{0,2},{1,3}}`, or from the same as `[2,2]<=[2,2]T(1,0)`: a count, transposed."""
    if listed := re.search(r"replica_groups=\{(\{[\d,{} ]+\})\}", hlo):
        return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1])]
    if not (iota := re.search(r"replica_groups=\[\d+,(\d+)]<=\[(.*?)](?:T\((.*?)\))?", hlo)):
        return None
    size, sides = int(iota[1]), _numbers(iota[2])
    order = _numbers(iota[3]) if iota[3] else range(len(sides))
    steps = [range(0, math.prod(sides[axis:]), math.prod(sides[axis + 1 :])) for axis in order]
    ranks = [sum(place) for place in itertools.product(*steps)]
    return [ranks[at : at + size] for at in range(0, len(ranks), size)]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


@functools.cache
def _own_dump() -> str:
    """XLA makes it anew after each case."""
    _dump_to(folder := tempfile.mkdtemp(prefix="mpconsole-hlo-"))
    return folder


def _dump_to(folder: str) -> None:
    """XLA reads its flags when it is first used."""
    flag = f"--xla_dump_to='{folder}'" if " " in folder else f"--xla_dump_to={folder}"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}".strip()


def _calculated(
    module: ModuleType, name: str, parameters: dict[str, Any], results: dict[str, Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    calculate = getattr(module, name, None)
    if calculate is None:
        print(f"{module.__name__} has no {name}, so the results stand as the metrics")
        return {"xla_output": results.pop("xla_output")}, results
    passed = parameters.keys() - {"num_runs", "trace_dir"}
    arguments = {
        key: parameters[key] for key in parameters if key in passed and _takes(calculate, key)
    }
    named = inspect.signature(calculate).parameters
    pair = calculate(**{**arguments, **{key: results[key] for key in results if key in named}})
    if not isinstance(pair, (tuple, list)) or [isinstance(p, Mapping) for p in pair] != [True] * 2:
        raise TypeError(f"{name} must return two dicts: the metadata and the metrics")
    return pair[0], pair[1]


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def _uses_jax(module: ModuleType) -> bool:
    """Whether it has imported JAX, or will inside a function."""
    if "jax" in sys.modules:
        return True
    try:
        return bool(re.search(r"^\s*(import|from)\s+jax\b", inspect.getsource(module), re.M))
    except (OSError, TypeError):
        return False


def _plain(value: Any) -> Any:
    """JSON for what benchmarks return: arrays, NumPy scalars and dtypes among it."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def main(module: str, path: str, dump: str | None = None) -> None:
    here = Path(__file__).resolve().parent  # our modules must not stand in for the user's
    sys.path[:] = [str(Path(path).parent), *(p for p in sys.path if Path(p).resolve() != here)]
    if dump:
        Path(dump).mkdir(parents=True, exist_ok=True)
        _dump_to(dump)
    _SERVING["serve"](lambda request: run_case(importlib.import_module(module), request, dump))


if __name__ == "__main__":
    main(*sys.argv[1:])
