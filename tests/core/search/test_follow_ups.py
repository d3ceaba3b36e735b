"""`export --format compressed-tensors` and `sample`, after a search or an eval."""

import json
from pathlib import Path

import pytest

from mpconsole.core.measure.protocol import Continuations, Passage, Samples
from mpconsole.core.search.sampling import sample_lines
from support.checkout import COMMAND, SMALL_OPTIONS
from support.commands import document, refusal
from support.console import console
from support.hosts import launcher
from support.namespaces import namespace


def shards(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}


@pytest.fixture
def original_card(checkout):
    """Other tests share the model, so it has its card only for a while."""
    card = Path(checkout.inventory.model, "README.md")
    card.write_text("---\nlicense: mit\n---\nThe original's own card.\n")
    yield card.read_text()
    card.unlink()


async def test_a_rounded_search_for_vllm_is_packed_and_sampled(
    checkout, original_card, monkeypatch
):
    pytest.importorskip("compressed_tensors")
    monkeypatch.chdir(checkout.folder)
    search = checkout.search(*SMALL_OPTIONS, "--target", "vllm", "--round", "--share", 0.5)
    card = Path(search["checkpoint"], "README.md")
    assert "license: mit" in card.read_text() and "Rounding: compensated" in card.read_text()
    assert card.with_name("README.original.md").read_text() == original_card
    card.write_text("Edited, to be published.")
    assert document("show", 1)["checkpoint"] == search["checkpoint"]
    described = json.loads(Path(search["checkpoint"], "config.json").read_text())
    assert described["quantization_config"]["format"] == "mixed-precision"
    assert "vllm serve" in Path(search["report"]).read_text()
    low, high = search["holdout"]["kl_interval"]
    assert low < search["holdout"]["kl"] < high

    packed = document("export", "last", "--format", "compressed-tensors", "--to", "packed")
    assert packed["files"] == [str(checkout.folder / "packed")]
    assert shards("packed") == shards(search["checkpoint"])
    assert (packed["holdout"]["kl"], packed["warnings"]) == (search["holdout"]["kl"], [])
    packed_card = Path("packed/README.md").read_text()
    assert f"| KL | {search['holdout']['kl']:.4f} ({low:.4f} to {high:.4f}) |" in packed_card
    assert "vllm serve ." in packed_card and str(checkout.folder.parent) not in packed_card
    assert "did not write" in refusal(
        "export", 1, "--format", "compressed-tensors", "--to", "tests"
    )
    assert "name a search or an eval" in refusal("sample", packed["run"])

    sample = document("sample", 1, "--prompt", "Once", "--tokens", 20, "--passages", 1)
    assert sample["command"] == "mpconsole sample 1 --prompt Once --tokens 20 --passages 1"
    (text,) = sample["samples"]
    assert text["original"] and text["lowered"]
    assert sample["passages"][0]["kl"] > search["holdout"]["kl"]

    async with console(size=(80, 24)) as driven:
        await driven.press("T")
        assert "─┬─lowered" in await driven.shows("> Why does ice float on water?")


def test_a_checkpoint_comes_home_from_a_host_that_shares_no_folder(checkout, private_home):
    with namespace("-m", "true"):
        far = ("--launcher", launcher(private_home, hiding=[checkout.folder]))
    search = checkout.search(*SMALL_OPTIONS, "--round", "--share", 0.5, *far)
    assert Path(search["checkpoint"]).is_relative_to(checkout.folder)
    index = json.loads(Path(search["checkpoint"], "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == set(shards(search["checkpoint"]))


def test_only_a_plan_for_vllm_is_packed(checkout):
    checkout.search("--command", COMMAND, "--share", 0.5)
    assert "target=vllm" in refusal("export", 1, "--format", "compressed-tensors")
    assert "no trial 9" in refusal("sample", 1, "--trial", 9)
    assert "--prompt is empty" in refusal("sample", 1, "--prompt", " ")


def test_texts_stand_side_by_side_with_their_first_difference_marked():
    texts = Continuations("Count.", "One, two, ", "three, four.\nEnd: here", "ten.", 4)
    passage = Passage("It was\nthe", 1.5, ((" best", 0.9),), ((" end", 0.25),))
    assert list(sample_lines(Samples((texts,), (passage,)), 40))[2:] == [
        "> Count.",
        " original ──────────┬─lowered ──────────",
        " One, two, ▶three,  │ One, two, ▶ten.",
        " four.              │",
        " End: here          │",
        "",
        "passage 1, KL 1.50 at ▶",
        "> …It was the▶",
        " original ──────────┬─lowered ──────────",
        "  90% ' best'       │  25% ' end'",
    ]
