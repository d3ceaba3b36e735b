"""lm-eval as jobs of a run: its commands, the cache, a resume, and its failures."""

import asyncio
import json

import pytest

from mpconsole.core.errors import RunError
from mpconsole.core.search.tasks import harness, task_document, task_misses, task_tables
from support.engine import alive


def models(calls):
    return [call["arguments"]["pretrained"].rpartition("/")[2] for call in calls]


def test_a_worse_checkpoint_is_a_miss(desk):
    desk.behave(Small={"right": 20})
    state = desk.run(tasks="arc_easy:5,piqa:30", env={"FROM_ENV": "1"})
    assert task_misses(state) == [
        "arc_easy acc is worse by 25 points, where it may lose 5 (10 documents lost, 0 won)"
    ]
    assert state.warnings == ["too few documents to rule out a loss on piqa acc"]
    (table,) = task_tables(state)
    assert table.rows[0][:2] == ["arc_easy acc", "worse"]
    assert table.rows[0][3:8] == ["75.0 → 50.0", "10", "0", "40", "5"]
    shown = json.loads(json.dumps(task_document(state), allow_nan=False))["tasks"]
    assert [score["verdict"] for score in shown["scores"]] == ["worse", "too_few"]
    assert "lm-eval on the original: loglikelihood" in state.stages

    checkpoint, original = desk.calls()
    common = {"tokenizer": desk.inventory.model, "dtype": "bfloat16", "trust_remote_code": False}
    assert checkpoint["arguments"] == common | {"pretrained": str(desk.folder / "Small")}
    assert original["arguments"] == common | {"pretrained": desk.inventory.model}
    assert (original["backend"], original["env"]) == ("hf", "1")


def test_the_users_options_join_ours_and_never_quantise_the_original(desk):
    options = "--model vllm --model_args dtype=float16,kv_cache_dtype=fp8 --limit 40"
    desk.run(task_options=options, trust_remote_code=True)
    checkpoint, original = desk.calls()
    assert checkpoint["arguments"]["kv_cache_dtype"] == "fp8"
    assert "kv_cache_dtype" not in original["arguments"]
    for call in (checkpoint, original):
        assert (call["backend"], call["others"][-2:]) == ("vllm", ["--limit", "40"])
        assert call["arguments"]["dtype"] == "float16" and call["arguments"]["trust_remote_code"]


def test_a_gguf_file_is_named_as_transformers_takes_it(desk):
    desk.run(checkpoint="files/a,b.gguf")
    arguments = desk.calls()[0]["arguments"]
    assert arguments["pretrained"] == str(desk.folder / "files")
    assert arguments["gguf_file"] == "a,b.gguf"


def test_the_original_is_run_again_only_when_something_it_depends_on_changes(desk):
    desk.write("mine/a.yaml", "include: ../base\ntask: a\n")
    desk.write("base", "process_results: !function scoring.score\n")
    desk.write("scoring.py", "import helpers.words\n")
    desk.write("helpers/words.py", "open('synonyms.txt')\n")
    desk.write("synonyms.txt", "big large\n")

    def is_cached(**settings):
        state = desk.run(**{"tasks": "mine/a.yaml"} | settings)
        cached = task_document(state)["tasks"]["original_cached"]
        assert ("Tiny" in models(desk.calls())) != cached
        return cached

    assert not is_cached()
    desk.write("mine/notes.txt", "No task reads this.")
    assert is_cached(checkpoint="Other", tasks="mine/a.yaml:3")
    desk.write("synonyms.txt", "big huge\n")
    assert not is_cached()
    assert not is_cached(task_options="--num_fewshot 2")
    assert not is_cached(env={"A": "1"})
    desk.install("0.4.14")
    assert not is_cached()
    desk.behave(Small={"documents": 50}, Tiny={"documents": 50})  # as when a data set has grown
    assert not is_cached()


async def test_a_failure_gives_its_cause_and_a_resume_keeps_the_finished_side(desk):
    desk.behave(Tiny={"raises": "no accelerate"})
    started = desk.new_run()
    with pytest.raises(RunError) as caught:
        await desk.drive(*started)
    assert str(caught.value) == "lm-eval on the original failed: ImportError: no accelerate"
    assert models(desk.calls()) == ["Small", "Tiny"]
    desk.behave()
    assert task_tables(await desk.drive(*started))
    assert models(desk.calls()) == ["Tiny"]


async def test_sides_that_saw_other_documents_are_both_run_again(desk):
    desk.behave(Small={"documents": 39})
    started = desk.new_run()
    with pytest.raises(RunError, match="did not ask both models the same in arc_easy"):
        await desk.drive(*started)
    desk.behave()
    await desk.drive(*started)
    assert models(desk.calls()) == ["Small", "Tiny"] * 2


def test_scales_that_transformers_left_unread_give_no_verdict(desk):
    row = "model.layers.{0, 1, 2}.mlp.up_proj.weight_scale      | UNEXPECTED |  | "
    desk.behave(Small={"says": row})
    with pytest.raises(RunError, match="left its weight_scale tensors unread"):
        desk.run()


def test_only_a_long_silence_is_a_hang(desk, monkeypatch):
    monkeypatch.setattr(harness, "_SILENCE_POLL_SECONDS", 0.05)
    desk.behave(Small={"sleeps": 0.3})
    assert task_tables(desk.run(timeout=0.01))
    monkeypatch.setattr(harness, "_LEAST_SILENT_SECONDS", 0.0)
    desk.behave(Small={"sleeps": 600})
    with pytest.raises(RunError, match="printed nothing"):
        desk.run(timeout=0.2)


async def test_a_cancel_ends_lm_eval(desk):
    desk.behave(Small={"sleeps": 600})
    spec, writer = desk.new_run()
    driving = asyncio.ensure_future(desk.drive(spec, writer))
    while not (driving.done() or any("loglikelihood" in each for each in writer.state.stages)):
        await asyncio.sleep(0.05)
    driving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await driving
    assert not alive(desk.calls()[0]["pid"])
