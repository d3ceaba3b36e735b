"""What an export may be told beyond the plan."""

import msgspec

from mpconsole.core.precision.exports.layer_plan import DEFAULT_PREFIX


class ExportOptions(msgspec.Struct, frozen=True):
    globs: bool = True  # False writes every name in full
    env_prefix: str = ""  # of PREFIX_PRECISION; by default the model's name up to its first dash
    stats_prefix: str = DEFAULT_PREFIX
    stats_config: str = ""  # the nvdlfw_inspect config to rewrite; by default our own
