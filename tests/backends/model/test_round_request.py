import shutil
from types import SimpleNamespace

import pytest
import torch

from mpconsole.backends.formats.products import cast_weights
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.core.errors import InputError, RunError
from support.rounding import TinyRounding


@pytest.mark.parametrize(
    ("architecture", "dtype", "axis"),
    [
        ("llama", "bfp4", "output"),
        ("llama", "mxfp4", "input"),
        ("gpt2", "bfp4", "output"),
        ("mixtral", "bfp4", "input"),
        ("gpt_oss", "bfp4", "output"),
        ("bert", "bfp4", "output"),
        ("esm", "mxfp4", "input"),
    ],
)
def test_rounding_survives_the_cast_and_lowers_hold_out_kl(tmp_path, architecture, dtype, axis):
    tiny = TinyRounding(tmp_path, architecture, dtype, axis)
    plain = tiny.kl()
    rounding = tiny.round()
    for name, matrix in tiny.model.matrices.items():
        for expert in range(matrix.weight.experts):
            assert tiny.store.load(name, expert).shape == matrix.weight.shape[-2:]
            values = matrix.as_matrix(tiny.store.load(name, expert))
            assert torch.equal(cast_weights(values, dtype, axis), values)
    compensated = tiny.kl(rounding.folder)
    predicted = sum(rounding.scores[n] * m.weight.elements for n, m in tiny.model.matrices.items())
    assert compensated < 0.9 * plain
    # Scores cannot foresee a router that picks another expert, so they may fall short.
    assert compensated / 6 < predicted < compensated * 2
    assert tiny.kl() == plain


@pytest.mark.parametrize("reorders_heads", [False, True])
def test_queries_can_be_made_to_survive_the_interleaving_of_each_head(tmp_path, reorders_heads):
    tiny = TinyRounding(tmp_path, num_hidden_layers=1, head_dim=32)
    name = "model.layers.0.self_attn.q_proj.weight"
    tiny.round((name,), reorders_heads=reorders_heads)
    queries = tiny.store.load(name)
    interleaved = queries.unflatten(0, (4, 2, 16)).transpose(1, 2).flatten(0, 2)
    assert torch.equal(cast_weights(queries, "bfp4", "output"), queries)
    assert torch.equal(cast_weights(interleaved, "bfp4", "output"), interleaved) == reorders_heads


@pytest.fixture
def tiny(tmp_path):
    return TinyRounding(tmp_path, num_hidden_layers=1)


def stamps(store):
    return {path.name: path.stat().st_ino for path in store.folder.iterdir()}


def test_an_interrupted_rounding_resumes_to_the_same_weights(tiny, monkeypatch):
    tiny.round()
    whole = {name: tiny.store.checksum(tiny.weight(name)) for name in tiny.names}
    shutil.rmtree(tiny.store.folder)
    save = RoundedWeights.save

    def save_three(store, *arguments):
        if store.folder.exists() and len(stamps(store)) == 3:
            raise KeyboardInterrupt
        save(store, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RoundedWeights, "save", save_three)
        tiny.round()
    finished = stamps(tiny.store)
    tiny.round()
    assert finished.items() < stamps(tiny.store).items()
    assert {name: tiny.store.checksum(tiny.weight(name)) for name in tiny.names} == whole


def test_a_repeat_does_no_work(tiny, capsys):
    first = tiny.round()
    capsys.readouterr()
    assert tiny.round() == first
    assert "[progress]" not in capsys.readouterr().out


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-2] + b"\x01\x7f"])
def test_a_damaged_weight_is_never_used_and_is_made_again(tiny, damage):
    tiny.round()
    name = tiny.names[0]
    good = tiny.store.load(name).clone()
    path = tiny.store.folder / f"{name}.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RunError, match="damaged"):
        tiny.store.load(name)
    tiny.round()
    assert torch.equal(tiny.store.load(name), good)


def test_only_the_named_weights_are_rounded(tiny):
    tiny.round(tiny.names[:2])
    assert [name for name in tiny.names if tiny.weight(name) in tiny.store] == list(tiny.names[:2])
    with pytest.raises(InputError, match="unknown weight 'nothing'"):
        tiny.round(("nothing",))


def test_a_full_disk_is_refused_before_any_work(tiny, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(InputError, match="rounding needs"):
        tiny.round()
    assert "rounding" not in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["fp8_tensor", "fp8_row", "fp8_block", "nvfp4"])
def test_formats_with_floating_scales_are_refused(tiny, dtype):
    tiny.low = f"HiFi4:w={dtype}"
    with pytest.raises(InputError, match="would work out new scales"):
        tiny.round()
