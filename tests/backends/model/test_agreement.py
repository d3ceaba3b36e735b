"""A model's own code runs, or the emulator is found to differ from it before any trial."""

from statistics import fmean

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaForCausalLM

from mpconsole.backends.formats import quantize
from mpconsole.backends.model import agreement, deferred, model
from mpconsole.backends.model.activations import Activations
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.errors import InputError
from mpconsole.core.measure import memory
from mpconsole.core.measure.protocol import Measure, Score
from mpconsole.core.precision.inventory import NOT_EMULATED
from support.checkpoints import everything, rewrite
from support.plain_models import assert_agrees, plain_network
from support.tiny_models import save_architecture, save_llama

HIGH, LOW = "accurate:w=bfp8", "accurate:w=bfp4"
UP = "model.layers.1.mlp.up_proj"


class Scaled(nn.Linear):
    def forward(self, inputs):
        return 3 * functional.linear(inputs.tanh(), self.weight.to(inputs.dtype), self.bias)


class Transposed(nn.Linear):
    def forward(self, inputs):
        return 2 * (inputs @ self.weight.T) + inputs[..., :1]


class Normalised(nn.Linear):
    def forward(self, inputs):
        return functional.linear(inputs, functional.normalize(self.weight))


class Grouped(nn.Linear):
    def forward(self, inputs):
        halves = self.weight.view(2, -1, self.in_features).mT
        rows = torch.stack([inputs, -inputs]).flatten(1, -2)
        return torch.bmm(rows, halves).transpose(0, 1).reshape(*inputs.shape[:-1], -1)


@pytest.fixture
def altered(tiny, monkeypatch):
    """The setup of a llama whose module at this path is altered as it is built."""

    def setup(path, alter):
        def built(network, config):
            build(network, config)
            alter(network.get_submodule(path))

        build = LlamaForCausalLM.__init__
        own = tiny("llama", tie_word_embeddings=False)
        monkeypatch.setattr(LlamaForCausalLM, "__init__", built)
        return replace(own, score_windows=4)

    return setup


def becoming(kind):
    return lambda module: setattr(module, "__class__", kind)


@pytest.mark.parametrize("path", [UP, "lm_head"])
@pytest.mark.parametrize("kind", [Scaled, Transposed])
def test_a_linear_modules_own_code_runs_around_a_lowered_product(emulator, altered, kind, path):
    setup, name = altered(path, becoming(kind)), f"{path}.weight"
    original, lowered = plain_network(setup, "causal"), plain_network(setup, "causal")
    weight = lowered.get_parameter(name)
    weight.data = quantize(weight.data.T, "bfp4").T
    measured = emulator.handle(Measure(setup, {name: LOW}))
    assert_agrees(measured, original, lowered, emulator.splits(setup).measured)
    predicted = emulator.handle(Score(setup, HIGH, LOW)).scores[name] * weight.numel()
    assert 0.5 < predicted / fmean(measured.kl) < 2


@pytest.mark.parametrize("kind", [Normalised, Grouped])
def test_one_that_does_more_with_its_weight_runs_and_is_not_lowered(emulator, altered, kind):
    setup = altered(UP, becoming(kind))
    kept = {other.name: other.reason for other in emulator.model(setup).inventory.unlowerable}
    assert kept[f"{UP}.weight"] == NOT_EMULATED
    scores = emulator.handle(Score(setup, HIGH, LOW)).scores
    assert scores.keys() == emulator.model(setup).matrices.keys()


def test_such_a_head_is_refused_by_name(emulator, altered):
    with pytest.raises(InputError, match="its head, lm_head, is a Normalised"):
        emulator.model(altered("lm_head", becoming(Normalised)))


@pytest.mark.parametrize(
    "budget", [memory.Budget(True, *[1 << 30] * 3), memory.Budget(False, 0, 0)]
)
@pytest.mark.parametrize(
    ("path", "where"), [(UP, f"at {UP}, a Linear"), ("lm_head", "in or after")]
)
def test_code_that_the_emulator_misses_is_named_before_any_trial(
    emulator, altered, monkeypatch, budget, path, where
):
    def doubled(module):
        module.forward = lambda inputs: 2 * functional.linear(inputs, module.weight)

    monkeypatch.setattr(memory, "budget", lambda *_, **__: budget)
    setup = altered(path, doubled)
    for request in (Measure(setup, {}), Score(setup, HIGH, LOW)):
        with pytest.raises(InputError, match=f"off those of its own forward .* part {where}"):
            emulator.handle(request)


def test_experts_are_held_to_their_own_code(emulator, tiny, monkeypatch):
    def unweighted(module, products):
        forward = ours(module, products)
        return lambda hidden, chosen, weights: forward(hidden, chosen, torch.ones_like(weights))

    ours = model.expert_forward
    monkeypatch.setattr(model, "expert_forward", unweighted)
    with pytest.raises(InputError, match=r"part at model\.layers\.0\.mlp\.experts"):
        emulator.runner(tiny("mixtral"))


def test_layers_that_are_run_apart_are_held_to_one_whole_pass(emulator, tiny, monkeypatch):
    setup, stored = tiny("llama"), Activations.__getitem__
    monkeypatch.setattr(memory, "budget", lambda *_, **__: memory.Budget(False, 0, 0))
    monkeypatch.setattr(Activations, "__getitem__", lambda *given: stored(*given) + 1)
    with pytest.raises(InputError, match="when its layers run one at a time"):
        emulator.runner(setup)


def test_a_tie_in_one_window_is_no_alarm_and_the_check_is_kept(tiny, monkeypatch):
    def one_window_off(*given):
        logits = own_logits(*given)
        logits[:3] += torch.randn_like(logits[:3])
        return logits

    own_logits = agreement._own_logits
    monkeypatch.setattr(agreement, "_own_logits", one_window_off)
    Emulator().runner(tiny("llama"))
    monkeypatch.delattr(agreement, "_own_network")
    assert fmean(Emulator().handle(Measure(tiny("llama"), {})).kl) == 0


def test_weights_that_are_not_finite_are_refused(emulator, tiny, tmp_path):
    tensors = everything(save_llama(tmp_path))
    tensors[f"{UP}.weight"][0, 0] = torch.nan
    rewrite(tmp_path, tensors)
    with pytest.raises(InputError, match="not finite, with nothing lowered"):
        emulator.runner(replace(tiny("llama"), model=str(tmp_path)))


@pytest.mark.parametrize("name", ["opt", "falcon", "gpt_oss", "llama4"])
def test_the_models_own_pass_reads_no_large_matrix_whole(
    emulator, tiny, tmp_path, monkeypatch, name
):
    setup, sizes = replace(tiny("llama"), model=str(save_architecture(tmp_path, name))), []
    emulator.model(setup)
    read = deferred.Deferred.read
    monkeypatch.setattr(deferred, "SLICE_ELEMENTS", 2000)
    monkeypatch.setattr(deferred.Deferred, "read", lambda d: sizes.append(d.numel()) or read(d))
    emulator.runner(setup)
    assert max(sizes, default=0) <= 2000
