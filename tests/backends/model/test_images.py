"""Image classifiers, against plain transformers and torch."""

import copy
import shutil
from pathlib import Path
from statistics import fmean

import numpy
import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from mpconsole.backends.formats import quantize
from mpconsole.backends.model.convolutions import route_convolution
from mpconsole.backends.model.loading import inspect
from mpconsole.backends.model.matrices import Matrix, Wiring
from mpconsole.backends.model.measuring import result_lines
from mpconsole.backends.model.shards import read_shard
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Inspect, Measure, Round, Score, WriteCheckpoint
from mpconsole.core.precision.inventory import Weight
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support import tiny_models
from support.plain_models import values_of

HIGH, LOW = "accurate", "accurate:w=bfp4"
both = pytest.mark.parametrize("kind", ["vit", "resnet"])


def cast_as_a_port_does(network):
    """Batch norms go into the convolutions before them, and blocks run along outputs."""
    for module in list(network.modules()):
        if hasattr(module, "normalization"):
            module.convolution = nn.utils.fuse_conv_bn_eval(
                module.convolution, module.normalization
            )
            module.normalization = nn.Identity()
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            outputs_last = module.weight.data.movedim(0, -1)
            outputs_last.copy_(quantize(outputs_last, "bfp4"))
    return network


@both
def test_equals_plain_transformers_with_rounded_weights(emulator, tiny, kind):
    setup = replace(tiny(kind), windows=20, kv_cache="bfloat8_b")
    got = emulator.handle(Measure(setup, dict.fromkeys(emulator.model(setup).matrices, LOW)))

    network = transformers.AutoModelForImageClassification.from_pretrained(setup.model).eval()
    pixels = emulator.splits(setup).measured[:20].tokens
    with torch.no_grad():
        expected = network(pixels).logits.log_softmax(-1)
        rounded = cast_as_a_port_does(copy.deepcopy(network))(pixels).logits.log_softmax(-1)
    agrees = 100.0 * (expected.argmax(-1) == rounded.argmax(-1))
    assert got.top1 == tuple(agrees.tolist())
    assert f"TOP1 — min={agrees.mean():.2f}%  p5={agrees.mean():.2f}%" in result_lines(got)
    kl = (expected.exp() * (expected - rounded)).sum(-1).mean().item()
    assert fmean(got.kl) == pytest.approx(kl, rel=5e-3)
    pcc = numpy.mean([numpy.corrcoef(*rows)[0, 1] for rows in zip(expected, rounded, strict=True)])
    assert 1 - fmean(got.pcc) == pytest.approx(1 - pcc, rel=5e-3)
    assert (got.pooled, got.notes) == (True, ())
    unrounded = emulator.handle(Measure(setup, {}))
    assert (fmean(unrounded.top1), fmean(unrounded.kl), fmean(unrounded.pcc)) == (100, 0, 1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)},
        {"kernel_size": (2, 3), "padding": "same"},
        {"kernel_size": 4, "stride": 4, "padding": "valid", "bias": False},
    ],
)
def test_a_convolution_as_a_matmul_is_torchs(options, tmp_path):
    module, images = nn.Conv2d(3, 5, **options).requires_grad_(False), torch.randn(2, 3, 9, 11)
    expected = module(images)
    weight = Weight("weight", "", tuple(module.weight.shape))
    save_file(module.state_dict(), tmp_path / "file")
    matrix = Matrix(weight, read_shard(tmp_path / "file")["weight"], Wiring(images.device))
    route_convolution(module, matrix, torch.arange(1.0, 6))
    torch.testing.assert_close(module(images), expected)


@both
def test_scores_predict_the_added_kl(emulator, tiny, kind):
    setup = replace(tiny(kind), score_windows=32, convolutions=True)
    weights = emulator.model(setup).inventory.weights
    scores = emulator.handle(Score(setup, HIGH, LOW, middle=("accurate:w=bfp8",)))
    for label, level in ((LOW, scores.scores), ("accurate:w=bfp8", scores.middle[0])):
        predicted = sum(level[weight.name] * weight.elements for weight in weights)
        measured = fmean(emulator.handle(Measure(setup, dict.fromkeys(level, label))).kl)
        assert 1 / 2 < predicted / measured < 2
    matmuls = emulator.handle(Score(replace(setup, convolutions=False), HIGH, LOW)).scores
    assert matmuls == {w.name: scores.scores[w.name] for w in weights if not w.convolution}


@both
def test_skipping_layers_changes_nothing(emulator, tiny, kind):
    setup = tiny(kind)
    model = emulator.model(setup)
    late = {weight.name: "LoFi:w=bfp4" for weight in model.inventory.weights if weight.layer == 1}
    emulator.handle(Measure(setup, {}))
    ran = set()
    with model.wired(tap=lambda matrix, *_: ran.add(matrix.weight.layer)):
        warm = emulator.handle(Measure(setup, late))
    assert ran == {None, 1}
    assert warm == Emulator().handle(Measure(setup, late))
    assert fmean(warm.kl) > 0


def test_only_ttnn_reaches_convolutions(tiny):
    inventory = inspect(Inspect(tiny("vit"), True)).inventory
    patches, *_, head = inventory.weights
    assert (inventory.task, patches.convolution, head.role) == ("image", True, "head")
    assert [len(shared) for shared in inventory.shared_inputs] == [3, 3]
    on_ttnn, on_xla = (Plan.all_high(inventory, load_target(n)) for n in ("ttnn", "tt-xla"))
    assert (on_ttnn.weights, on_ttnn.warnings) == (list(inventory.weights), ())
    assert on_ttnn.labels.keys() - on_xla.labels.keys() == {patches.name}
    assert on_xla.inventory.parameters == inventory.parameters
    assert "cannot set the format of convolutions" in on_xla.warnings[0]


def test_grouped_convolutions_run_unrounded(emulator, tiny, tmp_path):
    sizes = {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "image_size": 32}
    setup = replace(
        tiny("vit"), model=str(tiny_models.save_classifier(tmp_path, "convnext", sizes))
    )
    model = emulator.model(setup)
    assert sum(other.name.endswith("dwconv.weight") for other in model.inventory.unlowerable) == 2
    assert fmean(emulator.handle(Measure(setup, dict.fromkeys(model.matrices, LOW))).kl) > 0


def test_a_rounded_checkpoint_is_what_was_measured(emulator, tiny, tmp_path):
    setup = replace(tiny("vit"), convolutions=True, score_windows=4)
    names = tuple(emulator.model(setup).matrices)
    rounding = emulator.handle(Round(setup, HIGH, LOW, names))
    emulator.handle(WriteCheckpoint(setup, rounding.folder, names, str(tmp_path / "out")))
    low = dict.fromkeys(names, LOW)
    emulator.handle(Measure(setup, low, rounded=rounding.folder))
    written = Emulator()
    written.handle(Measure(again := replace(setup, model=str(tmp_path / "out")), low))
    for name, matrix in written.model(again).matrices.items():
        assert torch.equal(values_of(matrix), values_of(emulator.model(setup).matrices[name]))


def test_pcc_of_a_few_classes_is_called_weak(emulator, tiny):
    (note,) = emulator.handle(Measure(tiny("vit", num_labels=2), {})).notes
    assert "has 2 classes" in note


@pytest.fixture
def own(tiny, tmp_path):
    shutil.copytree(tiny("vit").corpus, tmp_path / "images")
    return replace(tiny("vit"), corpus=str(tmp_path / "images"), calibration_windows=256)


def test_no_image_is_in_two_splits_whatever_its_name_or_mode(emulator, own, tmp_path):
    folder = Path(own.corpus)
    shutil.copytree(folder, tmp_path / "copies")
    (tmp_path / "copies").rename(folder / "copies")
    (folder / "._0.png").write_text("what macOS leaves")
    (folder / "labels.txt").write_text("not an image")
    Image.new("CMYK", (9, 3), (9, 200, 0, 0)).save(folder / "print.JPG")
    Image.new("L", (1, 1), 64).save(folder / "grey.png")
    Image.new("I;16", (5, 5), 64 << 8).save(folder / "the same grey.png")
    splits = emulator.splits(own)
    sizes = [len(splits.measured), len(splits.calibration)]
    assert sizes == [16 + 17, 17]
    assert str(splits.intake).endswith(
        ": 50 images; skipped 1 hidden name, 1 file (not an image), 49 images (a copy of another)"
    )
    pixels = torch.cat([splits.measured.tokens, splits.calibration.tokens])
    assert len(pixels.unique(dim=0)) == 50
    assert not torch.equal(emulator.splits(replace(own, seed=1)).measured[:8].tokens, pixels[:8])


def refusal(setup):
    with pytest.raises(InputError) as raised:
        inspect(Inspect(setup, True))
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_corpus_that_will_not_do_gets_one_line(own, tiny, tmp_path):
    (tmp_path / "empty").mkdir()
    for corpus in ("", tiny("llama").corpus):
        assert "give --corpus a folder" in refusal(replace(own, corpus=corpus))
    assert "a folder with no images" in refusal(replace(own, corpus=str(tmp_path / "empty")))
    assert "has 48 different images, and 72 are needed" in refusal(replace(own, windows=32))
    assert "needs a causal model" in refusal(replace(own, protocol="tt-xla"))
    assert "only images, and the model reads text" in refusal(
        replace(tiny("llama"), corpus=own.corpus)
    )
    broken = Path(own.corpus, "7.png")
    for content in (broken.read_bytes()[:200], b"<html>"):
        broken.write_bytes(content)
        assert f"cannot read the image {broken}" in refusal(own)
