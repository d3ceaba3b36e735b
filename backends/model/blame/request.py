"""The `FindBlame` request: estimate every part, and then check the worst by restoring them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import msgspec
import torch

from mpconsole.backends.model import deferred
from mpconsole.backends.model.blame.effects import bias_name, estimate_parts
from mpconsole.backends.model.blame.fits import faults
from mpconsole.backends.model.blame.folds import Unfolded, unfold
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.given.opening import Opened, whole
from mpconsole.backends.model.matrices import Cast, Matrix, Setting
from mpconsole.backends.model.measuring import Trial, measure
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.core.measure.blame import Blame, Part, cache_name
from mpconsole.core.measure.protocol import FindBlame

_RESTORED = 3  # parts, beside those that are broken
_RESTORED_ON = 8  # windows. Both sides read the same ones, so few are enough
_OWN_SHARE = 0.1  # of the KL. Below it, the estimate is steadier than the measurement
_VECTOR_ERROR = 0.25  # relative. No format rounds a norm or a bias so coarsely
_ROTATED = "Its weights are rotated, so no matrix can be compared with the original's, or blamed."


def find_blame(runner: Runner, trial: Trial, request: FindBlame, opened: Opened | None) -> Blame:
    model, config = runner.model, trial.config
    windows = trial.split[trial.wanted.start : trial.wanted.stop]
    if opened and opened.is_rotated:
        return Blame(parts=(), measured=request.measured, windows=len(windows), notes=(_ROTATED,))
    model.apply(Config())
    unfolded = unfold(model, config) if opened else Unfolded()
    for names in _inseparable(model, config):
        unfolded.join(*names)
    apart = sorted(config.parameters.keys() - set().union(*unfolded.groups))
    changed = {m: its for m, its in config.settings.items() if _may_err(m, config, unfolded)}
    lossy, seed = replace(config, settings=changed), request.setup.seed
    estimates = estimate_parts(runner, windows, lossy, unfolded.folded, apart, seed)
    estimates = {matrix.weight.name: 0.0 for matrix in config.settings} | estimates
    broken = {name: fault for name in apart if (fault := _vector_fault(model, config, name))}
    if opened:
        found = faults(unfolded.fits, opened.described.formats)
        broken |= {matrix.weight.name: fault for matrix, fault in found.items()}
    parts = _parts(model, config, dict.fromkeys(apart, 0.0) | estimates, unfolded.groups, broken)
    checked = _checked(runner, trial, parts, request.measured) if request.measured else parts
    return Blame(
        parts=tuple(_worst_first(checked)), measured=request.measured, windows=len(windows)
    )


def _inseparable(model: LoadedModel, config: Config) -> Iterator[tuple[str, str]]:
    """A matrix and its bias; and an embedding and a head that are one tensor."""
    casts = {matrix.weight.name: setting.cast for matrix, setting in config.settings.items()}
    for matrix in config.settings:
        if bias_name(matrix) in config.parameters:
            yield matrix.weight.name, bias_name(matrix)
    tied = [each.name for each in (model.inventory.embedding, model.inventory.tied_head) if each]
    stored = [_stored_under(cast) for cast in map(casts.get, tied) if cast]
    if len(stored) == 2 and stored[0] == stored[1]:
        yield tied[0], tied[1]


def _stored_under(cast: Cast) -> object:
    if cast.given:
        tensors = deferred.sources(cast.given.values.recipe)
        return {(piece.file, piece.offset) for tensor in tensors for piece in tensor.on_disk}
    return cast.encoded


def _may_err(matrix: Matrix, config: Config, unfolded: Unfolded) -> bool:
    """Most checkpoints keep the head as it was, and it would take a fifth of the time."""
    cast = config.settings[matrix].cast
    if not (cast and cast.given) or cast.given.input_cast or bias_name(matrix) in config.parameters:
        return True
    return any(fit.errors.any() for fit in unfolded.fits[matrix])


def _parts(
    model: LoadedModel,
    config: Config,
    estimates: Mapping[str, float],
    groups: Sequence[set[str]],
    broken: Mapping[str, str],
) -> list[Part]:
    layers = {cache_name(layer): layer for layer in range(len(model.layers))}
    formats = {m.weight.name: _format(its) for m, its in config.settings.items()}
    grouped = set().union(*groups)
    parts = []
    for names in (*groups, *({name} for name in estimates if name not in grouped)):
        present = (name for name in names if name in estimates or name in config.parameters)
        # Noise can take a small estimate below zero, and a NaN in the weights makes it one.
        own = {name: estimates.get(name, 0.0) for name in sorted(present)}
        own = {name: math.inf if math.isnan(kl) else max(kl, 0.0) for name, kl in own.items()}
        members = dict(sorted(own.items(), key=lambda item: -item[1]))
        first, fault = next(iter(members)), next(filter(None, map(broken.get, members)), "")
        layer = layers.get(first, model.layer_of(first))
        if fault or members[first]:
            parts.append(
                Part(members=members, layer=layer, format=formats.get(first, ""), broken=fault)
            )
    return _worst_first(parts)


def _checked(runner: Runner, trial: Trial, parts: Sequence[Part], measured: float) -> list[Part]:
    """The estimate holds only for small errors. Larger ones are restored first, all together."""
    gross = [part for part in parts if part.broken or part.kl > measured]
    small = [part for part in parts if part not in gross]
    mended = restoring(trial.config, gross)
    configs = [trial.config, mended, *(restoring(mended, [part]) for part in small[:_RESTORED])]
    stop = min(trial.wanted.stop, trial.wanted.start + _RESTORED_ON)
    request = msgspec.structs.replace(trial.request, stop=stop)
    trials = [Trial(request, config, trial.split, keeps=False) for config in configs]
    as_given, as_mended, *others = (fmean(each.kl) for each in measure(runner, trials, "restoring"))
    # The windows are fewer, so each fall counts as its share of the whole.
    unit = measured / as_given if as_given else 0.0
    restored = [
        msgspec.structs.replace(part, restored=unit * (as_mended - kl))
        for part, kl in zip(small, others, strict=False)
    ]
    fall = unit * (as_given - as_mended)
    return [*_sharing(gross, fall, measured), *restored, *small[_RESTORED:]]


def _sharing(parts: Sequence[Part], fall: float, measured: float) -> list[Part]:
    """With the fall in KL that restoring them all brought, in proportion to their estimates."""
    estimates = {name: kl for part in parts for name, kl in part.members.items()}
    total = sum(estimates.values())
    if math.isinf(total):
        estimates = {name: float(math.isinf(kl)) for name, kl in estimates.items()}
    elif not total:
        estimates = dict.fromkeys(estimates, 1.0)
    shares = {name: kl / sum(estimates.values()) for name, kl in estimates.items()}
    if total > measured or fall > _OWN_SHARE * measured:
        total = max(fall, 0.0)
    return [
        msgspec.structs.replace(
            part,
            members={name: total * shares[name] for name in part.members},
            restored=fall * sum(map(shares.__getitem__, part.members)),
        )
        for part in parts
    ]


def restoring(config: Config, parts: Collection[Part]) -> Config:
    names = {name for part in parts for name in part.members}
    kv_cache = config.kv_cache
    if kv_cache:
        layers = (
            part.layer
            for part in parts
            if part.layer is not None and part.name == cache_name(part.layer)
        )
        kv_cache = replace(kv_cache, spared=(*kv_cache.spared, *layers))
    return replace(
        config,
        settings={m: its for m, its in config.settings.items() if m.weight.name not in names},
        parameters={name: its for name, its in config.parameters.items() if name not in names},
        kv_cache=kv_cache,
    )


def _vector_fault(model: LoadedModel, config: Config, name: str) -> str:
    theirs, original = (
        whole(config.parameters[name].values),
        whole(model.network.get_parameter(name)),
    )
    if not theirs.isfinite().all():
        return "some values are not finite"
    error = float(torch.dist(theirs, original) / original.norm())
    if error > _VECTOR_ERROR:
        return f"its values are {error:.0%} off, more than rounding explains"
    return ""


def _format(setting: Setting) -> str:
    if setting.precision:
        return setting.precision.short
    return setting.cast.dtype if setting.cast else ""


def _worst_first(parts: Sequence[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: -part.kl)
