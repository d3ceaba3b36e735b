"""Layer plans for BioNeMo and Transformer Engine. Public; imports neither torch nor Textual."""

from mpconsole.core.errors import InputError
from mpconsole.core.layers.hydra import hydra_overrides
from mpconsole.core.layers.inspecting import start_stats_logging, stats_config
from mpconsole.core.layers.plan import LayerPlan, layer_regex, resolve_layers

__all__ = [
    "InputError",
    "LayerPlan",
    "hydra_overrides",
    "layer_regex",
    "resolve_layers",
    "start_stats_logging",
    "stats_config",
]
