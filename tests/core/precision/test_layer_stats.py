"""nvdlfw-inspect is the real one. Transformer Engine needs CUDA, so its features are stand-ins."""

import importlib.util
import logging

import pytest
import yaml

from mpconsole.core.layers import (
    InputError,
    layer_regex,
    resolve_layers,
    start_stats_logging,
    stats_config,
)
from mpconsole.core.streams.stats_log import read_stats

FP8, FP4 = (f"example_{name}_tensor_stat_collection" for name in ("fp8", "fp4"))
PLAN = resolve_layers(12, fp8_enabled=True, fp4_enabled=True, fp8_layers=[1, 10], fp4_layers=[2])
NAMESPACE = """
from nvdlfw_inspect.base import BaseNamespaceAPI
from nvdlfw_inspect.registry import Registry

@Registry.register_namespace_api(namespace="transformer_engine")
class TransformerEngineAPI(BaseNamespaceAPI):
    input_assertions_hook = output_assertions_hook = routing_condition = None
    is_multiple_feature_invocation_allowed = None
"""
FEATURE = '\n@Registry.register_feature(namespace="transformer_engine")\nclass {}: pass\n'


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Installs a Transformer Engine that has the named features."""
    api = pytest.importorskip("nvdlfw_inspect.api")

    def install(*features):
        folder = tmp_path / "transformer_engine" / "debug" / "features"
        folder.mkdir(parents=True)
        (folder.parents[1] / "__init__.py").touch()
        (folder / "stand_ins.py").write_text(NAMESPACE + "".join(map(FEATURE.format, features)))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    if api.DEBUG_MANAGER:
        api.end_debug()


def features_by_layer():
    from nvdlfw_inspect.config_manager import ConfigManager

    names = {n: f"model.model.encoder.layers.{n}.self_attention.proj" for n in range(1, 13)}
    configs = {n: ConfigManager.get_config_for_layer(name) for n, name in names.items()}
    return {n: next(iter(config["transformer_engine"])) for n, config in configs.items() if config}


@pytest.mark.parametrize("template", [None, "fp8_debugging_stats", "fp4_debugging_stats"])
def test_nvdlfw_inspect_loads_the_config(engine, tmp_path, request, template):
    engine("LogFp8TensorStats", "LogNvfp4TensorStats", "LogTensorStats")
    path = template and request.getfixturevalue("shared_data") / "te-configs" / f"{template}.yaml"
    assert start_stats_logging(PLAN, tmp_path / "logs", path, rank=3) == tmp_path / "logs/rank_3"
    expected = {1: "LogFp8TensorStats", 10: "LogFp8TensorStats"}
    if template != "fp8_debugging_stats":
        expected[2] = "LogNvfp4TensorStats"
    assert features_by_layer() == expected


def test_an_older_engine_logs_fp8_alone_and_we_read_its_log(engine, tmp_path, caplog):
    engine("LogFp8TensorStats")
    from nvdlfw_inspect.logging import MetricLogger

    with caplog.at_level(logging.WARNING):
        start_stats_logging(PLAN, tmp_path / "logs")
    assert "fp4 layers (2) are not logged" in caplog.text
    assert set(features_by_layer()) == {1, 10}
    MetricLogger.log_scalar("model.layers.1.fc1_weight_underflows%", 2.5, 7)
    (row,) = read_stats(tmp_path / "logs").rows()
    assert (row.layer, row.series["underflows%"].points) == ("model.layers.1.fc1", [(7, 2.5)])


def test_the_users_file_is_copied_not_changed(tmp_path):
    text = f"{FP8}: &both {{enabled: true, layers: {{exact_layer_names: [x]}}}}\n{FP4}: *both\n"
    (tmp_path / "stats.yaml").write_text(text)
    config = stats_config(PLAN, tmp_path / "stats.yaml", prefix="m.layers", nvfp4_stats=False)
    patterns = [{"layer_name_regex_pattern": layer_regex(n, "m.layers")} for n in ([1, 10], [2])]
    assert yaml.safe_load(config.text) == {
        FP8: {"enabled": True, "layers": patterns[0]},
        FP4: {"enabled": False, "layers": patterns[1]},
    }
    assert (tmp_path / "stats.yaml").read_text() == text


@pytest.mark.parametrize("text", ["", "[]", "other: {}", f"{FP8}: 3", f"{FP8}: {{layers: [1]}}"])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "stats.yaml").write_text(text)
    with pytest.raises(InputError, match=r"stats\.yaml"):
        stats_config(PLAN, tmp_path / "stats.yaml")


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine"), reason="it is installed")
def test_without_transformer_engine_nothing_is_made(tmp_path):
    with pytest.raises(InputError, match="install transformer_engine"):
        start_stats_logging(PLAN, tmp_path / "logs")
    assert not (tmp_path / "logs").exists()
