"""The few settings that steer a search's choice of trials."""

from dataclasses import dataclass

from mpconsole.core.measure.protocol import Effort


@dataclass(frozen=True, kw_only=True)
class Options:
    given: bool = False  # whether the config is given, as in an eval, and not to be found
    bisects: bool = False
    effort: Effort = "normal"
    max_configs: int | None = None
    skip_baselines: bool = False
    windows: int = 32  # in the emulator's first trial of a config
    scored_tokens: int = 64
    confirm: bool = True
    in_runtime: bool = False  # whether trials have windows, and times that are real and so noisy
    gauges_noise: bool = False  # whether the result is to be set beside another run's
    retries: int = 1
    trust: tuple[str, ...] = ()
