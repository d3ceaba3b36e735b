"""Each part's share of the KL, and broken parts told from rounded ones."""

from statistics import fmean

import pytest
import torch
from msgspec.structs import replace

from mpconsole.core.measure.memory import least_memory
from mpconsole.core.measure.protocol import Describe, FindBlame, Given, Measure
from support.quantised_checkpoints import as_fp8, save_quantised
from support.spoiling import fold_scales, save_changed, save_gptq
from support.tiny_models import DECODER, save_model

DOWN = "model.layers.1.mlp.down_proj"
BFP8 = "HiFi4+fp32:w=bfp8:a=bf16"


@pytest.fixture
def setup(tiny):
    """Weights this small leave the model near enough to linear, as a trained one is."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.08}
    return replace(tiny("llama", **sizes), windows=16)


def blame_of(emulator, setup, folder=None, precisions=None):
    given = folder and Given(str(folder), emulator.handle(Describe(setup, str(folder))).digest)
    request = Measure(setup, precisions or {}, checkpoint=given)
    return emulator.handle(FindBlame(request, fmean(emulator.handle(request).kl)))


def test_a_sound_checkpoints_parts_add_up_and_none_is_broken(setup, emulator, tmp_path):
    blame = blame_of(emulator, setup, save_gptq(setup.model, tmp_path / "q", reordered=True))
    assert len(blame.parts) == 21 and not blame.broken
    assert blame.total == pytest.approx(blame.measured, rel=0.25)
    assert sum(blame.by_layer.values()) == pytest.approx(blame.total)
    assert [part.restored is not None for part in blame.parts[:4]] == [True, True, True, False]


def test_it_is_the_same_a_block_at_a_time(setup, emulator, tmp_path):
    folder = save_gptq(setup.model, tmp_path / "q")
    whole = blame_of(emulator, setup, folder).by_weight
    tight = replace(setup, memory=least_memory(emulator.model(setup).inventory, setup))
    assert blame_of(emulator, tight, folder).by_weight == pytest.approx(whole, rel=0.1)


def test_a_configs_one_low_matrix_takes_the_blame(setup, emulator):
    precisions = dict.fromkeys(emulator.model(setup).matrices, BFP8)
    precisions[f"{DOWN}.weight"] = "HiFi4+fp32:w=bfp4:a=bf16"
    worst = (blame := blame_of(emulator, setup, precisions=precisions)).parts[0]
    assert (worst.name, worst.layer, worst.broken) == (f"{DOWN}.weight", 1, "")
    assert worst.kl == pytest.approx(blame.measured, rel=0.25)
    assert worst.restored == pytest.approx(worst.kl, rel=0.25)


def test_a_cast_kv_cache_is_blamed_layer_by_layer(setup, emulator):
    blame = blame_of(emulator, replace(setup, kv_cache="bfloat4_b"))
    assert {part.name for part in blame.parts} == {f"layers.{n} KV cache" for n in range(3)}
    assert blame.total == pytest.approx(blame.measured, rel=0.25)
    assert blame.parts[0].restored > 0


def test_experts_and_routers_are_blamed(tiny, emulator, tmp_path):
    def spoil(tensors):
        for key in (
            key for key in tensors if key.endswith("layers.1.block_sparse_moe.experts.2.w2.weight")
        ):
            tensors[key] *= 4
        next(each for key, each in tensors.items() if key.endswith("gate.weight")).mul_(1.01)

    setup = tiny("mixtral")
    blame = blame_of(emulator, setup, save_changed(setup.model, tmp_path / "q", spoil))
    experts, router = blame.parts
    assert "layers.1" in experts.name and experts.broken.startswith("expert 2: a wrong scale")
    assert router.name.endswith("layers.0.mlp.gate.weight") and not router.broken


def _shuffled(tensor):
    return tensor.copy_(tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape))


@pytest.mark.parametrize(
    ("key", "spoil", "why"),
    [
        (f"{DOWN}.scales", lambda t: t.mul_(8), "times the original"),
        (f"{DOWN}.scales", lambda t: t.mul_(0.5), "a wrong scale: 0.5"),
        (f"{DOWN}.scales", lambda t: t.zero_(), "all its values are zero"),
        (f"{DOWN}.scales", lambda t: t[:, 5].mul_(16), "a wrong scale in row 5"),
        (f"{DOWN}.scales", lambda t: t[2, 5].mul_(100), "row 5"),
        (f"{DOWN}.scales", lambda t: t[0, 0].fill_(torch.nan), "not finite"),
        (f"{DOWN}.qweight", _shuffled, "more than rounding explains"),
        ("model.layers.2.input_layernorm.weight", lambda t: t.mul_(3), "200% off"),
        ("model.norm.weight", lambda t: t.mul_(2), "100% off"),
        ("model.embed_tokens.weight", lambda t: t.mul_(2), "a wrong scale: 2"),
    ],
)
def test_a_spoilt_tensor_is_named_first_and_called_broken(
    setup, emulator, tmp_path, key, spoil, why
):
    folder = save_gptq(setup.model, tmp_path / "q", reordered=True)
    blame = blame_of(emulator, setup, save_changed(folder, folder, lambda t: spoil(t[key])))
    assert blame.broken == [worst := blame.parts[0]]
    assert f"{key.rpartition('.')[0]}.weight" in worst.members and why in worst.broken
    assert blame.total == pytest.approx(blame.measured, rel=0.25)


def test_folded_scales_are_blamed_as_groups(setup, emulator, tmp_path):
    folded = save_changed(setup.model, tmp_path / "folded", fold_scales)
    folder = save_gptq(folded, tmp_path / "q")
    blame = blame_of(emulator, setup, folder)
    assert sorted(len(part.members) for part in blame.parts) == [4, 4, 4, 5, 5, 5]
    assert not blame.broken
    assert blame.total == pytest.approx(blame.measured, rel=0.25)
    assert blame.parts[0].restored == pytest.approx(blame.parts[0].kl, rel=0.5)

    save_changed(folder, folder, lambda tensors: tensors[f"{DOWN}.scales"].mul_(4))
    blame = blame_of(emulator, setup, folder)
    assert blame.broken == [blame.parts[0]]
    assert blame.parts[0].name.startswith(f"{DOWN}.weight + ")


def save_fp8(source, folder):
    """With fixed scales for the activations and the KV cache, as Model Optimizer writes it."""

    def store(_, weight):
        stored, values = as_fp8(weight)
        return stored | {"input_scale": torch.tensor(0.05)}, values

    described = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    save_quantised(source, folder, store, quantization_config=described)
    return folder


def test_the_noise_of_activations_counts_and_their_wrong_scale_is_named(setup, emulator, tmp_path):
    blame = blame_of(emulator, setup, folder := save_fp8(setup.model, tmp_path / "q"))
    assert blame.total == pytest.approx(blame.measured, rel=0.15) and not blame.broken
    assert "layers.0 KV cache" in blame.by_weight

    save_changed(folder, folder, lambda tensors: tensors[f"{DOWN}.input_scale"].div_(1000))
    worst = (blame := blame_of(emulator, setup, folder)).parts[0]
    assert (blame.broken, worst.name) == ([worst], f"{DOWN}.weight")
    assert worst.broken.startswith("a wrong scale of its activations")


def test_two_broken_matrices_are_told_apart(setup, emulator, tmp_path):
    def spoil(tensors):
        tensors[f"{DOWN}.scales"] *= 4
        tensors["model.layers.2.self_attn.q_proj.scales"] *= 1.5

    folder = save_gptq(setup.model, tmp_path / "q")
    worse, other = blame_of(emulator, setup, save_changed(folder, folder, spoil)).broken
    assert worse.name == f"{DOWN}.weight" and worse.kl > 5 * other.kl > 0


def test_a_broken_matrix_comes_first_though_it_does_little_harm(setup, emulator, tmp_path):
    def spoil(tensors):
        tensors["model.layers.2.self_attn.q_proj.scales"] *= 1.1

    folder = save_gptq(setup.model, tmp_path / "q")
    first, second, *_ = blame_of(emulator, setup, save_changed(folder, folder, spoil)).parts
    assert first.broken and "layers.2.self_attn.q_proj" in first.name and first.kl < second.kl


@pytest.mark.parametrize("module", [DOWN, DOWN.replace("down", "up")])
@pytest.mark.parametrize("spoil", [lambda t: t.zero_(), lambda t: t[:, :4].mul_(16)])
def test_a_ruined_matrix_does_not_make_its_folded_neighbour_look_broken(
    setup, emulator, tmp_path, module, spoil
):
    folder = save_gptq(save_changed(setup.model, tmp_path / "folded", fold_scales), tmp_path / "q")
    save_changed(folder, folder, lambda tensors: spoil(tensors[f"{module}.scales"]))
    (broken,) = blame_of(emulator, setup, folder).broken
    assert broken.name.startswith(f"{module}.weight + ") and len(broken.members) == 4


@pytest.mark.parametrize("offset", [1, 0])
def test_a_fold_counts_only_as_the_norm_really_works(setup, emulator, tmp_path, offset):
    """Gemma's norms multiply by one more than their weights."""

    def fold(tensors):
        factors = torch.linspace(0.5, 2, 32)
        norm = tensors["model.layers.1.input_layernorm.weight"]
        norm.copy_((norm + offset) / factors - offset)
        for each in "qkv":
            tensors[f"model.layers.1.self_attn.{each}_proj.weight"] *= factors

    model = save_model(tmp_path / "gemma", "gemma2", DECODER | {"head_dim": 8})
    save_changed(model, model, lambda t: t["model.layers.1.input_layernorm.weight"].fill_(0.5))
    folder = save_changed(model, tmp_path / "q", fold)
    blame = blame_of(emulator, replace(setup, model=str(model)), folder)
    assert bool(blame.broken) == (offset == 0) == (blame.measured > 1e-3)


def test_huge_weights_do_not_make_a_fold_look_broken(setup, emulator, tmp_path):
    """Real models have a few, and AWQ scales their columns up most."""

    def with_huge_weights(tensors):
        tensors[f"{DOWN}.weight"][7, 3] = 20

    def folded(tensors):
        fold_scales(tensors)
        tensors[f"{DOWN}.weight"][:, 3] *= 10
        tensors[f"{DOWN.replace('down', 'up')}.weight"][3] /= 10

    model = save_changed(setup.model, tmp_path / "model", with_huge_weights)
    folder = save_changed(model, tmp_path / "folded", folded)
    assert not blame_of(emulator, replace(setup, model=str(model)), folder).broken


def test_a_wrong_scale_of_one_group_is_told_from_a_grid_that_has_no_zero(setup, emulator, tmp_path):
    """Beside a huge value, llama.cpp's IQ types lift all small ones to their lowest level."""
    key = f"{DOWN}.weight"

    def with_a_huge_value(tensors):
        tensors[key][5, :13] = torch.tensor([6.0, *[0.25, -0.25] * 6])

    def lifted(tensors):
        tensors[key][5, 1:13] *= 4

    model = save_changed(setup.model, tmp_path / "model", with_a_huge_value)
    setup = replace(setup, model=str(model))
    assert not blame_of(emulator, setup, save_changed(model, tmp_path / "lifted", lifted)).broken
    spoilt = save_changed(model, tmp_path / "spoilt", lambda t: t[key][9, :16].mul_(30))
    assert "row 9" in blame_of(emulator, setup, spoilt).broken[0].broken
