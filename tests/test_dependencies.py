"""The private names that we use of other packages. Raise an upper bound only when these pass."""

import inspect
import tomllib
from pathlib import Path

import pytest
import torch
from textual.app import App
from textual.content import Content
from textual.drivers.linux_driver import LinuxDriver
from textual.widget import Widget
from transformers import MixtralConfig
from transformers.integrations import moe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from mpconsole.backends.model.experts import expert_projections

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("package", ["textual", "torch", "transformers"])
def test_the_range_is_bounded(package):
    (requirement,) = (line for line in PROJECT["dependencies"] if line.startswith(package))
    assert ",<" in requirement


def test_triton_is_left_to_torch():
    assert not [line for line in PROJECT["dependencies"] if "triton" in line]


def test_textual():
    assert isinstance(App._background_screens, property)
    assert callable(LinuxDriver._get_terminal_size)
    widget = Widget()
    widget._border_subtitle = Content("note")
    assert widget.border_subtitle == "note"


def test_torch():
    assert torch.cpu._is_avx512_bf16_supported() in (True, False)
    assert callable(torch._scaled_mm) and callable(torch.cuda._sleep)
    assert callable(torch.Tensor._make_wrapper_subclass)
    assert torch.ops.aten.add_.Tensor._schema.is_mutable
    assert torch.zeros(1).add_(1)._version == 1
    if torch.backends.mkldnn.is_available():
        assert torch.ops.mkldnn._is_mkldnn_bf16_supported() in (True, False)
        assert torch.ops.mkldnn._is_mkldnn_fp16_supported() in (True, False)


def test_transformers():
    experts = MixtralExperts(MixtralConfig(hidden_size=4, intermediate_size=2))
    assert expert_projections(experts) == ("gate_up_proj", "down_proj")
    assert experts._apply_gate(torch.ones(3, 4)).shape == (3, 2)
    source = inspect.getsource(moe)  # older versions have neither
    assert ("has_post_expert_norm" in source) == ("_apply_post_expert_norm(" in source)
