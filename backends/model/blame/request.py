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
from mpconsole.backends.model.given.opening import Opened, in_slices
from mpconsole.backends.model.matrices import Cast, Matrix, Setting
from mpconsole.backends.model.measuring import Trial, first_reference, measure
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.core.measure.blame import Blame, Part, cache_name
from mpconsole.core.measure.protocol import FindBlame

_RESTORED = 3  # parts, beside those that are broken
_RESTORED_ON = 8  # windows. Both sides read the same ones, so few are enough
_MOST_TOLD_APART = 6  # broken parts. More than that have one cause, and share its KL equally
_LARGE_SHARE = 0.25  # of the KL. So large an error is far from linear, and its measurement counts
_VECTOR_ERROR = 0.25  # relative. No format rounds a norm or a bias so coarsely
_CAST_ERROR = 0.5  # relative. Activations in 4 bits are about 0.1 to 0.2 off
_ROTATED = "Its weights are rotated, so no matrix can be compared with the original's, or blamed."


def find_blame(runner: Runner, trial: Trial, request: FindBlame, opened: Opened | None) -> Blame:
    """Broken parts are restored first, since they would drown all the others."""
    model, config = runner.model, trial.config
    windows, reference = first_reference(runner, trial)
    if opened and opened.is_rotated:
        return Blame(parts=(), measured=request.measured, windows=len(windows), notes=(_ROTATED,))
    model.apply(Config())
    unfolded = unfold(model, config) if opened else Unfolded()
    for names in _inseparable(model, config):
        unfolded.join(*names)
    apart = sorted(config.parameters.keys() - set().union(*unfolded.groups))
    broken = {name: fault for name in apart if (fault := _vector_fault(model, config, name))}
    if opened:
        found = faults(unfolded.fits, opened.described.formats)
        broken |= {matrix.weight.name: fault for matrix, fault in found.items()}
    exact = {matrix for matrix in config.settings if not _may_err(matrix, config, unfolded)}
    while True:  # a wrong scale of activations shows only in the pass, which is then made again
        parts = _parts(model, config, unfolded.groups, broken, exact)
        mended = restoring(config, [part for part in parts if part.broken])
        settings = {matrix: its for matrix, its in mended.settings.items() if matrix not in exact}
        watched = [name for name in apart if name in mended.parameters]
        lossy = replace(mended, settings=settings)
        estimates = estimate_parts(runner, windows, reference, lossy, unfolded.folded, watched)
        misscaled = _cast_faults(estimates.cast_errors)
        if misscaled.keys() <= broken.keys():
            break
        broken |= misscaled
    parts = _worst_first([_estimated(part, estimates.kl) for part in parts])
    if request.measured:
        parts = _worst_first(_checked(runner, trial, parts, request.measured))
    return Blame(parts=tuple(parts), measured=request.measured, windows=len(windows))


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
    groups: Sequence[set[str]],
    broken: Mapping[str, str],
    exact: Collection[Matrix],
) -> list[Part]:
    """With no KL yet. A broken member of a group comes first, and has a 1."""
    formats = {matrix.weight.name: _format(its) for matrix, its in config.settings.items()}
    layers = {name: model.layer_of(name) for name in (*formats, *config.parameters)}
    if config.kv_cache:
        layers |= {cache_name(layer): layer for layer in range(len(model.layers))}
    grouped, unchanged = set().union(*groups), {matrix.weight.name for matrix in exact}
    parts = []
    for names in (*groups, *({name} for name in layers if name not in grouped)):
        present = sorted(names & layers.keys())
        members = sorted(present, key=lambda name: (name not in broken, name not in formats))
        if not names <= unchanged:
            first = members[0]
            parts.append(
                Part(
                    members={name: float(name in broken) for name in members},
                    layer=layers[first],
                    format=formats.get(first, ""),
                    broken=broken.get(first, ""),
                )
            )
    return parts


def _estimated(part: Part, estimates: Mapping[str, float]) -> Part:
    """An error that happens to offset the others is not to blame."""
    if part.broken:
        return part
    members = {name: estimates.get(name, 0.0) for name in part.members}
    members = {name: max(kl, 0.0) if math.isfinite(kl) else 0.0 for name, kl in members.items()}
    ordered = sorted(members.items(), key=lambda member: -member[1])
    return msgspec.structs.replace(part, members=dict(ordered))


def _checked(runner: Runner, trial: Trial, parts: Sequence[Part], measured: float) -> list[Part]:
    broken, sound = [p for p in parts if p.broken], [p for p in parts if not p.broken]
    mended, worst = restoring(trial.config, broken), sound[:_RESTORED]
    told_apart = broken if 1 < len(broken) <= _MOST_TOLD_APART else []
    configs = [
        *([trial.config] if broken else []),
        mended,
        *(restoring(mended, [part]) for part in worst),
        *(restoring(trial.config, [p for p in broken if p is not part]) for part in told_apart),
    ]
    stop = min(trial.wanted.stop, trial.wanted.start + _RESTORED_ON)
    request = msgspec.structs.replace(trial.request, stop=stop)
    trials = [Trial(request, config, trial.split, keeps=False) for config in configs]
    kls = [fmean(each.kl) for each in measure(runner, trials, "restoring")]
    # The windows are fewer, so each KL counts as its share of the whole.
    kls = [measured * kl / (kls[0] or 1) for kl in kls]
    as_mended, *others = kls[1:] if broken else kls
    checked = []
    for part, kl in zip(worst, others, strict=False):
        fall = as_mended - kl
        is_large = max(part.kl, fall) > _LARGE_SHARE * as_mended
        counted = _scaled(part, fall) if is_large else part
        checked.append(msgspec.structs.replace(counted, restored=fall))
    alone = [max(kl - as_mended, 0.0) for kl in others[len(worst) :]]
    shares = alone if any(alone) else [1.0] * len(broken)
    for part, share in zip(broken, shares, strict=True):
        fall = (measured - as_mended) * share / sum(shares)
        checked.append(_scaled(msgspec.structs.replace(part, restored=fall), fall))
    return [*checked, *sound[_RESTORED:]]


def _scaled(part: Part, kl: float) -> Part:
    """Its members keep their proportions."""
    shares = part.members if part.kl else dict.fromkeys(part.members, 1.0)
    unit = max(kl, 0.0) / sum(shares.values())
    return msgspec.structs.replace(part, members={name: unit * own for name, own in shares.items()})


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
    pairs = in_slices(config.parameters[name].values, model.network.get_parameter(name))
    norms = [(torch.dist(theirs, original), original.norm()) for theirs, original in pairs]
    apart, size = torch.tensor(norms).norm(dim=0)
    if not apart.isfinite():
        return "some values are not finite"
    error = float(apart / size)
    if error > _VECTOR_ERROR:
        return f"its values are {error:.0%} off, more than rounding explains"
    return ""


def _cast_faults(errors: Mapping[str, float]) -> dict[str, str]:
    found = {}
    for name, error in errors.items():
        if not math.isfinite(error):
            found[name] = "the scale of its activations makes them not finite"
        elif error > _CAST_ERROR:
            found[name] = f"a wrong scale of its activations, which are cast {error:.0%} off"
    return found


def _format(setting: Setting) -> str:
    if setting.precision:
        return setting.precision.short
    return setting.cast.dtype if setting.cast else ""


def _worst_first(parts: Sequence[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: (not part.broken, -part.kl))
