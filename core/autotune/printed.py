"""The tunings of a program that was only observed: what it printed, and Triton's cache files."""

import math
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.points import Point, Value, value_of
from mpconsole.core.streams.autotuning import NoWinner, TriedConfig, Tuning, Winner, concluded

_SUFFIX = ".autotune.json"
_NAME_LENGTH = 150  # Triton cuts a kernel's name to this
# How values print that are not plain data: dtypes, functions, enums, containers and infinities.
_OPAQUE = re.compile(
    r"(b?f|fp|u?int)\d+(e\w+)?|(torch|triton|[A-Z]\w*)\.[\w.]+|\w*[<(\[{].*|-?inf|nan"
)


def _one_per_key(tunings: list[Tuning]) -> list[Tuning]:
    """Each rank tunes for itself: keep one. Before 3.4 no key is printed, so they are numbered."""
    seen: dict[tuple[str, str], Tuning] = {}
    counts: Counter[tuple[str, str, str | None]] = Counter()
    lists: dict[tuple[str, str], list[list[Point]]] = {}
    for tuning in tunings:
        counts[own := (tuning.kernel, tuning.key, tuning.rank)] += 1
        number = counts[own]
        if tuning.key and tuning.ms is None:
            # Triton tunes a key once, so this is another process, or another module's kernel.
            known = lists.setdefault((tuning.kernel, tuning.key), [])
            if (configs := [tried.config for tried in tuning.candidates]) not in known:
                known.append(configs)
            number = known.index(configs) + 1
        key = f"{tuning.key} #{number}".strip() if number > 1 else tuning.key
        seen.setdefault((tuning.kernel, key), replace(tuning, key=key))
    return list(seen.values())


def opaque_fields(winner: Tuning) -> tuple[str, ...]:
    """Triton prints `tl.float32` as it does "fp32". It gives times only for plain configs."""
    if winner.ms is not None or winner.config is None:
        return ()

    def looks_opaque(value: Value) -> bool:
        if isinstance(value, tuple):
            return any(map(looks_opaque, value))
        return isinstance(value, str) and bool(_OPAQUE.fullmatch(value))

    return tuple(name for name, value in winner.config.items() if looks_opaque(value))


def forget_tunings(cache: Path) -> None:
    for file in _cache_files(cache):
        file.unlink(missing_ok=True)


class _Cached(msgspec.Struct, frozen=True):
    key: list[Any]
    configs_timings: list[tuple[dict[str, Any], list[float] | float]]


def _cache_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob(f"*{_SUFFIX}"))


def printed_tunings(events: list[Tuning], folder: Path) -> list[Winner | NoWinner]:
    tunings = _one_per_key(events)
    cached: list[tuple[str, _Cached]] = []
    for file in _cache_files(folder) if tunings else ():
        with suppress(InputError):  # a torn file costs the timings, and not the winner
            cached.append(
                (file.name.removesuffix(_SUFFIX), convert(read_json(file), _Cached, file))
            )
    timed = []
    for tuning in tunings:
        own = [entry for kernel, entry in cached if kernel == tuning.kernel[:_NAME_LENGTH]]
        key = re.sub(r"(?<=\)) #\d+$", "", tuning.key)
        for entry in filter(partial(_has_its_configs, tuning), own):
            if _words(entry.key) == _words(key) or (not key and len(own) == 1):
                tuning = _timed(tuning, entry)
        timed.append(concluded(tuning, tuning.config or {}))
    return timed


def _has_its_configs(tuning: Tuning, cached: _Cached) -> bool:
    """Kernels of one name may share a key too."""
    configs = [_config(fields) for fields, _ in cached.configs_timings]
    printed = [tried.config for tried in tuning.candidates] or [tuning.config or {}]
    return all(any(_agree(one, config) for config in configs) for one in printed)


def _timed(tuning: Tuning, cached: _Cached) -> Tuning:
    """The stream knows why a candidate failed, and how this version spells a config."""
    printed = [*tuning.candidates, *([TriedConfig(tuning.config)] if tuning.config else [])]
    candidates = []
    for fields, times in cached.configs_timings:
        config = _config(fields)
        same = next((c for c in printed if _agree(c.config, config)), TriedConfig(config))
        median = times if isinstance(times, float) else next(iter(times), math.inf)
        if 0 < median < math.inf:
            candidates.append(TriedConfig(same.config, median))
        else:
            candidates.append(TriedConfig(same.config, failure=same.failure or "failed"))
    return msgspec.structs.replace(tuning, candidates=tuple(candidates))


def _config(fields: dict[str, Any]) -> Point:
    tuned = fields.get("kwargs")
    flat = (tuned if isinstance(tuned, dict) else {}) | fields
    return {name: value_of(str(flat[name])) for name in flat if name not in ("kwargs", "pre_hook")}


def _agree(printed: Point, cached: Point) -> bool:
    return all(printed.get(name) == cached.get(name) for name in printed.keys() | cached.keys())


def _words(key: object) -> list[str]:
    """A key is printed as a tuple, and stored as a list."""
    return re.findall(r"[\w.+-]+", str(key))
