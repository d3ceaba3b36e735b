"""`eval --checkpoint` from the command line, and the checks beyond a trial's own windows."""

import shlex

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure.blame import Blame, Part
from mpconsole.core.measure.blame_report import blame_lines
from mpconsole.core.measure.checkpoints import checkpoint_source
from mpconsole.core.runs import control
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.spec import build_spec
from mpconsole.core.search.culprits import raising_search
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.spec import EvalSpec
from support import tiny_models
from support.checkout import SMALL_OPTIONS
from support.commands import document, mpconsole
from support.spoiling import save_changed, save_gptq

UP = "model.layers.2.mlp.up_proj"


def evaluate(model, *arguments, **options):
    return document("eval", "--model", model, *SMALL_OPTIONS, *arguments, **options)


def test_a_sound_checkpoint_gets_a_verdict_its_blame_and_the_evidence(checkout, tmp_path):
    model = checkout.inventory.model
    folder = save_gptq(model, tmp_path / "their model")
    required = ["perplexity<=1.5x", "kl_p99<=5", "greedy_tokens>=0.1"]
    run = evaluate(model, "--checkpoint", folder, "--require", ",".join(required))
    assert (run["status"], run["method"], run["checkpoint"]) == ("done", "GPTQ", str(folder))
    assert run["model_bytes"] == (folder / "model.safetensors").stat().st_size
    assert run["figures"]["kl_p99"] > run["kl"] > 0
    assert run["figures"]["perplexity"] != run["baseline_figures"]["perplexity"]
    assert run["baseline_figures"]["greedy_tokens"] > run["figures"]["greedy_tokens"]
    kls = [part["kl"] for part in run["blame"]]
    assert len(kls) > 15 and kls == sorted(kls, reverse=True)
    assert not any(part["broken"] for part in run["blame"])

    whole, *others = run["evidence"]
    assert whole["figures"]["kl"]["value"] == run["kl"]
    assert [each["by"] for each in others][-3:] == ["position"] * 3
    assert {"code", "fiction"} <= {each["name"] for each in others if each["by"] == "kind"}
    for each in run["evidence"]:
        kl = each["figures"]["kl"]
        assert each["floor"]["kl"] < kl["value"] and kl["low"] <= kl["value"] <= kl["high"]
        assert ("greedy_tokens" in each["figures"]) == (each["by"] != "position")

    shown = mpconsole("show", run["run"]).stdout
    assert "PASS: GPTQ" in shown and "bf16 itself" in shown and "Blame by layer" in shown
    search = raising_search(EvalResults(control.open_run(run["run"])))
    assert f"{search.pin[0]}.weight" == run["blame"][0]["name"]
    assert kind_named("search").check(search).require == tuple(required)


def test_a_scale_that_is_not_a_number_fails_and_is_named(checkout, tmp_path):
    folder = save_gptq(checkout.inventory.model, tmp_path / "q")
    save_changed(folder, folder, lambda tensors: tensors[f"{UP}.scales"][0, 3].fill_(float("nan")))
    run = evaluate(checkout.inventory.model, "--checkpoint", folder, "--no-evidence", code=3)
    assert "its logits are not finite" in run["reason"]
    worst = run["blame"][0]
    assert (worst["name"], worst["broken"]) == (f"{UP}.weight", "some values are not finite")


def test_what_passes_in_short_windows_and_fails_far_out_is_a_miss(tmp_path):
    def spoil_far_positions(tensors):
        tensors["transformer.wpe.weight"][128:] *= -1

    model = tiny_models.save_gpt2(tmp_path / "model")
    folder = save_changed(model, tmp_path / "theirs", spoil_far_positions)
    asked = "--checkpoint", folder, "--require", "kl<=0.01", "--no-blame"
    run = evaluate(model, *asked, code=3)
    assert run["kl"] < 1e-6 and run["reason"].startswith("far out, at tokens 128 to 256, KL is")
    assert run["misses"] == [run["reason"]]
    near, _, far = (each for each in run["evidence"] if each["by"] == "position")
    assert near["figures"]["kl"]["value"] < 1e-6 < 0.01 < far["figures"]["kl"]["low"]
    assert evaluate(model, *asked, "--long-tokens", 0, "--no-evidence")["status"] == "done"


def test_a_search_steps_back_until_its_winner_holds_on_every_corpus(checkout, tmp_path):
    """A model is surer of itself on one text than on another, so the two lose differently."""
    texts = [tiny_models.save_text(tmp_path / "words.txt"), tmp_path / "digits.txt"]
    texts[1].write_text(" ".join(str(number**3) for number in range(2000)))
    model, corpora = checkout.inventory.model, [f"--corpus={text}" for text in texts]
    low = evaluate(model, "--rules", "*=LoFi:w=bfp4", *corpora, "--no-blame", "--long-tokens", 0)
    kls = {each["name"]: each["figures"]["kl"]["value"] for each in low["evidence"]}
    easy, hard = sorted(kls, key=kls.get)
    assert {easy, hard} == set(map(str, texts))
    assert shlex.split(low["command"]).count("--corpus") == 2

    bound = kls[easy] / 2
    asked = "--corpus", easy, "--corpus", hard, "--require", f"kl<={bound:.4f}", "--long-tokens", 0
    run = document("search", "--model", model, *SMALL_OPTIONS, *asked, cwd=tmp_path)
    rejected = [each for each in run["history"] if each.get("cause") == "missed_elsewhere"]
    assert rejected and all(each["detail"].startswith(f"on {hard}, KL is") for each in rejected)
    assert 0 < run["lowered_share"] < min(each["lowered_share"] for each in rejected)
    assert [each["figures"]["kl"]["value"] < bound for each in run["evidence"]] == [True, True]


def test_score_shows_its_ranking(checkout):
    model = checkout.inventory.model
    done = mpconsole("score", "--model", model, *SMALL_OPTIONS, cwd=checkout.folder)
    worst = document("show", "last")["blame"][0]
    first_row = done.stdout.partition("Sensitivity: the worst parts")[2].splitlines()[2]
    assert f"model.{first_row.split()[0]}.weight" == worst["name"] and worst["kl"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"checkpoint": "theirs", "rules": "fast"}, "both say what to measure"),
        ({"checkpoint": "theirs", "command": "true"}, "only the emulator measures a --checkpoint"),
        ({"checkpoint": "theirs", "target": "vllm"}, "leave out --target"),
        ({"checkpoint": "theirs", "model": ""}, "give that as --model"),
        ({"checkpoint": "theirs", "model": "theirs"}, "is the --model itself"),
        ({"checkpoint": "absent"}, "no such file or folder"),
        ({"checkpoint": "theirs/config.json"}, "is no GGUF file"),
        ({"config": "theirs"}, "give it as --checkpoint"),
        ({"config": "a.gguf"}, "give it as --checkpoint"),
        ({"corpus": ["a.txt", "b.txt"], "command": "true"}, "several --corpus"),
    ],
)
def test_a_slip_is_refused_before_a_run_exists(tmp_path, settings, message):
    (folder := tmp_path / "theirs").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_text("{}")
    spec = build_spec(EvalSpec, {"model": "owner/name", "workdir": str(tmp_path)} | settings)
    with pytest.raises(InputError, match=message):
        kind_named("eval").check(spec)


def test_a_folder_of_one_gguf_model_stands_for_it(tmp_path):
    for part in (1, 2):
        (tmp_path / f"a-0000{part}-of-00002.gguf").write_bytes(b"GGUF")
    assert checkpoint_source(str(tmp_path)) == str(tmp_path / "a-00001-of-00002.gguf")
    (tmp_path / "b.gguf").write_bytes(b"GGUF")
    with pytest.raises(InputError, match="holds 2 GGUF files"):
        checkpoint_source(str(tmp_path))


def test_a_list_of_corpora_is_told_from_a_name_with_brackets():
    def corpora(typed):
        return build_spec(EvalSpec, {"corpus": typed}).corpora

    assert corpora("[a.txt, b.txt]") == corpora(["a.txt", "b.txt", "a.txt"]) == ("a.txt", "b.txt")
    assert corpora("[v2] notes, old [final]") == ("[v2] notes, old [final]",)


def test_a_blame_that_does_not_add_up_says_so():
    parts = (Part(members={"model.layers.0.mlp.up_proj.weight": 0.1}),)
    share, doubt = blame_lines(Blame(parts=parts, measured=1.0))
    assert share.endswith("with 10.0 % of the KL") and "add up to 10% of the KL" in doubt
