"""What an export may be told beyond the plan."""

import msgspec


class ExportOptions(msgspec.Struct, frozen=True):
    globs: bool = True  # False writes every name in full
    env_prefix: str = ""  # of PREFIX_PRECISION; by default the model's name up to its first dash
    stats_prefix: str = ""  # by default that of the model's recipe
    stats_config: str = ""  # the nvdlfw_inspect config to rewrite; by default our own
    may_be_empty: bool = False  # whether a recipe may quantise nothing, as a baseline's does
