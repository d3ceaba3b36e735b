"""An nvdlfw_inspect config narrowed to a plan's layers, and the call that starts its logging."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_yaml, to_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import user_path
from mpconsole.core.files.writing import check_writable, write_atomically
from mpconsole.core.precision.exports.layer_plan import (
    DEFAULT_PREFIX,
    FORMATS,
    LayerPlan,
    layer_regex,
)
from mpconsole.core.quantities import Ranges

NVFP4_FEATURE = "LogNvfp4TensorStats"
_LOGGER = "mpconsole.core.layers"  # the public name


class StatsConfig(msgspec.Struct, frozen=True):
    sections: dict[str, dict[str, Any]]
    warnings: tuple[str, ...]

    @property
    def text(self) -> str:
        return "".join(f"# {warning}\n" for warning in self.warnings) + to_yaml(self.sections)


def stats_config(
    plan: LayerPlan,
    config_file: str | Path | None = None,
    *,
    prefix: str = DEFAULT_PREFIX,
    nvfp4_stats: bool | None = None,
) -> StatsConfig:
    """A rewritten copy of `config_file`, or of our own.

    `nvfp4_stats` says whether Transformer Engine can log NVFP4; by default the installed one tells.
    """
    path = user_path(config_file) if config_file else CONFIGS / "layer-stats.yaml"
    sections = {
        name: dict(convert(section, dict[str, Any], f"{path}, {name}"))
        for name, section in convert(read_yaml(path), dict[str, Any], path).items()
    }
    names = {name: f"example_{name}_tensor_stat_collection" for name in FORMATS}
    if not sections.keys() & names.values():
        raise InputError(f"{path} is not a stats config: it has no section {names['fp8']}")
    warnings = []
    for name, section_name in names.items():
        layers = plan.layers(name)
        unlogged = f"{name} layers ({Ranges.of(layers)}) are not logged"
        if (section := sections.get(section_name)) is None:
            warnings += [f"{path.name} has no section {section_name}, so {unlogged}"] * bool(layers)
            continue
        selectors = convert(section.get("layers") or {}, dict[str, Any], f"{path}, {section_name}")
        # Exact names would win over the pattern.
        kept = {key: value for key, value in selectors.items() if key != "exact_layer_names"}
        section["layers"] = kept | {"layer_name_regex_pattern": layer_regex(layers, prefix)}
        section.setdefault("enabled", True)
        if name == "fp4" and not (_logs_nvfp4() if nvfp4_stats is None else nvfp4_stats):
            section["enabled"] = False
            warnings += [f"no Transformer Engine with {NVFP4_FEATURE}, so {unlogged}"] * bool(
                layers
            )
    return StatsConfig(sections, tuple(warnings))


def start_stats_logging(
    plan: LayerPlan,
    log_dir: str | Path,
    config_file: str | Path | None = None,
    *,
    rank: int = 0,
    prefix: str = DEFAULT_PREFIX,
    statistics_logger: Any = None,
) -> Path:
    """Start nvdlfw_inspect on this rank, and return `LOG_DIR/rank_N`, where it writes."""
    features = _features_folder()
    if features is None:
        raise InputError("stats logging needs Transformer Engine: install transformer_engine")
    config = stats_config(plan, config_file, prefix=prefix)
    for warning in (*plan.warnings, *config.warnings):
        logging.getLogger(_LOGGER).warning(warning)
    if not any(section.get("enabled") for section in config.sections.values()):
        raise InputError("every section of the stats config is disabled: enable one")
    from nvdlfw_inspect import api

    folder = user_path(log_dir) / f"rank_{rank}"
    rewritten = folder / "rewritten_stats_config.yaml"
    check_writable(rewritten)
    write_atomically(rewritten, config.text)
    api.initialize(
        config_file=str(rewritten),
        feature_dirs=[str(features)],
        log_dir=str(folder),
        statistics_logger=statistics_logger,
        default_logging_enabled=True,
    )
    return folder


def _features_folder() -> Path | None:
    """Found without importing Transformer Engine, which needs CUDA to load."""
    spec = importlib.util.find_spec("transformer_engine")
    return Path(spec.origin).parent / "debug" / "features" if spec and spec.origin else None


def _logs_nvfp4() -> bool:
    folder = _features_folder()
    sources = folder.glob("*.py") if folder else ()
    return any(f"class {NVFP4_FEATURE}".encode() in source.read_bytes() for source in sources)
