"""tt-xla's weight dtype config for one model."""

from glob import escape
from pathlib import Path

from mpconsole.core.files.exports import ExportFile
from mpconsole.core.models.inventory import Inventory
from mpconsole.core.policies import tt_xla
from mpconsole.core.policies.globs import matcher
from mpconsole.core.targets.exports.options import ExportOptions
from mpconsole.core.targets.plan import Plan
from mpconsole.core.targets.shortening import shortest_globs
from mpconsole.core.targets.target import Target


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    default = tt_xla.spelling(plan.target.high.weights)
    names: dict[str, list[str]] = {}
    for name, precision in plan.precisions.items():
        dtype = tt_xla.spelling(precision.weights)
        # The default misses fused experts, so they are always named.
        if dtype != default or not name.endswith(tt_xla.WEIGHT):
            names.setdefault(dtype, []).append(name)
    universe = _parameters(plan.inventory)
    overrides = {
        glob: dtype
        for dtype, members in names.items()
        for glob in (shortest_globs(members, universe) if options.globs else map(escape, members))
    }
    return [ExportFile(to, tt_xla.TtXlaConfig(default, overrides).text)]


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    config = tt_xla.parse_config(document, path)
    precisions = {
        weight.name: tt_xla.precision_of(config.dtype(weight.name)) for weight in inventory.weights
    }
    parameters = _parameters(inventory)
    warnings = [
        f"{path}: {glob!r} matches no parameter of {inventory.name}"
        for glob in config.overrides
        if not any(map(matcher(glob), parameters))
    ]
    plan = Plan(inventory, target, precisions, (*config.warnings, *warnings))
    return plan.raising_head(tt_xla.precision_of(config.default))


def _parameters(inventory: Inventory) -> list[str]:
    return [w.name for w in inventory.weights] + [other.name for other in inventory.unlowerable]
