"""What a pass over a long window really holds, against what the budget allows for it."""

import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile

from mpconsole.backends.model.attention import FusedAttention
from mpconsole.backends.model.windows import Batch
from mpconsole.core.measure import memory
from support.tiny_models import save_architecture

LENGTH = 768


def peak_bytes(work):
    """Of the tensors that it makes, by the allocator's own count."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        work()
    events = profiled.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return torch.tensor([change for _, change in changes]).cumsum(0).max().item()


@pytest.mark.parametrize(
    "name", ["llama", "gemma2", "gemma3_vl", "gpt_oss", "deepseek_v3", "falcon", "mamba2"]
)
def test_a_backward_pass_of_a_layer_takes_no_more_than_is_allowed_for_it(
    emulator, tiny, tmp_path, name
):
    model = emulator.model(replace(tiny("llama"), model=str(save_architecture(tmp_path, name))))
    tokens = torch.randint(4, 260, (1, LENGTH))
    batch, layer = Batch(tokens, torch.ones_like(tokens, dtype=torch.bool)), range(1)

    def differentiate():
        with model.adding_to_inputs(torch.zeros((), requires_grad=True)):
            output = model.run(batch, layer)
        (output[0] if isinstance(output, tuple) else output).sum().backward()

    weights = [matrix.weight for matrix in model.matrices_of(layer)]
    allowed = memory.layers_graph_bytes(model.inventory, weights, 1, LENGTH, LENGTH)
    assert allowed / 5 < peak_bytes(differentiate) <= allowed


@pytest.mark.parametrize(("key_heads", "value_width"), [(2, 16), (4, 8)])
def test_fused_attention_gives_the_same_and_holds_no_scores(key_heads, value_width):
    shapes = [(1, 4, LENGTH, 16), (1, key_heads, LENGTH, 16), (1, key_heads, LENGTH, value_width)]
    states, options = list(map(torch.randn, shapes)), {"is_causal": True, "enable_gqa": True}

    def attend():
        with FusedAttention():
            return scaled_dot_product_attention(*states, **options)

    torch.testing.assert_close(attend(), scaled_dot_product_attention(*states, **options))
    assert peak_bytes(attend) < 4 * LENGTH**2 * torch.float32.itemsize
