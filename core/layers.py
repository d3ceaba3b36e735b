"""Layer plans for BioNeMo and Transformer Engine. Public; imports neither torch nor Textual."""

from mpconsole.core.errors import InputError
from mpconsole.core.precision.exports.layer_plan import (
    LayerPlan,
    hydra_overrides,
    layer_regex,
    resolve_layers,
)
from mpconsole.core.precision.exports.layer_stats import start_stats_logging, stats_config

__all__ = [
    "InputError",
    "LayerPlan",
    "hydra_overrides",
    "layer_regex",
    "resolve_layers",
    "start_stats_logging",
    "stats_config",
]
