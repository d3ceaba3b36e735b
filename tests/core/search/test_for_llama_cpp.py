"""The whole way for llama.cpp, through the commands, with its real programs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

from mpconsole.core.measure.llama_cpp import find_programs
from support import tiny_models
from support.commands import document, mpconsole, refusal
from support.gguf_files import convert_gpt2, save_wide, tensors_of, types_of
from support.hosts import launcher

FEW = ("--windows", 8, "--score-windows", 4)
OLD = b"my own file"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("models") / "tiny é", tie_word_embeddings=True)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def test_a_rounded_search_fits_its_file_and_llama_cpp_confirms_it(model, llama_cpp_on_path):
    (file := Path("my model.gguf").absolute()).write_bytes(OLD)
    search = ("search", "--model", model, "--target", "llama.cpp", "--fit", "520kB", *FEW)
    plain = document(*search, "--output", "plain.gguf", "--no-confirm")
    run = document(*search, "--round", "--effort", "quick", "--output", file)
    assert run["checkpoint"] == str(file)
    assert 515_000 < file.stat().st_size == run["model_bytes"] <= 520_000
    assert run["kl"] < 0.8 * plain["kl"]
    assert run["confirmation"]["kl"] == pytest.approx(run["kl"], rel=0.1)
    assert plain["confirmation"] is None
    (replaced,) = (warning for warning in run["warnings"] if "was replaced" in warning)
    assert Path(replaced.partition("the old one is ")[2]).read_bytes() == OLD
    assert not list(Path().glob(".*"))
    command = shlex.join(["llama-cli", "-m", str(file)])
    assert command in mpconsole("show", "last").stdout
    assert command in Path(run["report"]).read_text()
    card = Path("my model.card.md").read_text()
    assert "llama-cli -m 'my model.gguf'" in card and f"| KL | {run['kl']:.4f} (" in card
    output_of("llama-completion", "-m", file, "-p", "one", "-n", 4, "-no-cnv")

    mpconsole("export", run["run"], "--to", "again.gguf")
    assert Path("again.gguf").read_bytes() == file.read_bytes()
    mpconsole("export", run["run"], "--format", "gguf", "--trial", 1, "--to", "first.gguf")
    assert set(types_of("first.gguf").values()) == {"q8_0", "f32"}
    assert "| `q8_0` |" in Path("first.card.md").read_text()

    # llama-quantize gives the same types from our list of them, and we read that list back.
    mpconsole("export", run["run"], "--to", "types.txt")
    evaluate = ("eval", "--model", model, "--no-confirm", *FEW)
    whole = ("--target", "llama.cpp", "--rules", "*=HiFi4+fp32", "--output", "bf16.gguf")
    assert document(*evaluate, *whole)["checkpoint"] == str(Path("bf16.gguf").absolute())
    assert "| `bf16` |" in Path("bf16.card.md").read_text()
    output_of(
        "llama-quantize", "--tensor-type-file", "types.txt", "bf16.gguf", "stock.gguf", "Q8_0"
    )
    assert types_of("stock.gguf") == types_of(file)
    assert document(*evaluate, "--config", "types.txt")["model_bytes"] == run["model_bytes"]


def test_trials_in_the_runtime_on_another_host(model, llama_cpp, private_home):
    far = ("--launcher", launcher(private_home), "--python", sys.executable)
    goal = ("--require", "kl<=0.02", "--maximize", "tokens_per_second", "--max-trials", 3)
    run = document("search", "--model", model, "--runtime", llama_cpp, *goal, *FEW, *far)
    assert (run["target"], run["emulated"], run["estimated"]) == ("llama.cpp", False, [])
    assert run["intervals"]["kl"][0] < run["kl"] <= 0.02
    assert all(trial["figures"]["tokens_per_second"] > 0 for trial in run["history"])
    assert Path(run["checkpoint"]).stat().st_size == run["model_bytes"]
    shown = mpconsole("show", "last").stdout
    assert "in llama.cpp" in shown
    assert "emulated" not in shown + Path(run["report"]).read_text()
    logs = "".join(log.read_text() for log in private_home.glob("runs/*/logs/*"))
    assert "Same top p" in logs
    assert '"avg_ts"' in logs


def test_a_search_for_speed_takes_the_fast_type_and_not_the_small_ones(model, llama_cpp, tmp_path):
    (tmp_path / "llama-perplexity").symlink_to(llama_cpp / "llama-perplexity")
    stand_in = Path(tiny_models.__file__).with_name("slow_type_bench.py")
    (bench := tmp_path / "llama-bench").write_text(f"#!{sys.executable}\n{stand_in.read_text()}")
    bench.chmod(0o755)
    goal = ("--require", "kl<=5", "--maximize", "tokens_per_second")
    levels = ("--levels", "q8_0,q5_0,iq4_nl,q4_0,q2_k")
    run = document("search", "--model", model, "--runtime", tmp_path, *goal, *levels, *FEW)
    assert set(types_of(run["checkpoint"]).values()) == {"q4_0", "f32"}
    speeds = [trial["figures"]["tokens_per_second"] for trial in run["history"]]
    assert max(speeds) == pytest.approx(2 * speeds[0])
    stages = re.findall(r"[:,] ([a-z ]+) [\d:]+(?=,|$)", run["outlook"].rpartition("about")[2])
    assert stages == ["timing each type", "fitting scales", "scoring", "trials", "last checks"]


def test_the_runtime_and_the_emulator_agree_on_an_eval(model, llama_cpp_on_path):
    evaluate = ("eval", "--model", model, "--rules", "*.ffn_down=q5_0;*=q3_k", *FEW)
    emulated = document(*evaluate)
    real = document(
        *evaluate, "--runtime", "llama.cpp", "--require", "ttft_ms<=1e6", "--no-confirm"
    )
    assert real["kl"] == emulated["confirmation"]["kl"]
    assert real["kl"] == pytest.approx(emulated["kl"], rel=0.1)
    assert real["top1_mean"] == pytest.approx(emulated["top1_mean"], abs=3)
    assert 0 < real["figures"]["ttft_ms"] < 1e6


def test_a_file_that_llama_cpp_runs_otherwise_fails_the_run(tmp_path, llama_cpp_on_path):
    gpt2 = tiny_models.save_gpt2(tmp_path / "gpt2", n_embd=64, n_layer=2)
    converted = convert_gpt2(gpt2, tmp_path / "converted.gguf")
    epsilon = gguf.GGUFReader(converted, "r+").fields["gpt2.attention.layer_norm_epsilon"]
    epsilon.parts[epsilon.data[0]][0] = 1.0
    Path("out.gguf").write_bytes(OLD)
    search = ("search", "--model", gpt2, "--gguf", converted, "--fit", "150kB", *FEW)
    run = document(*search, "--output", "out.gguf", code=1)
    assert run["status"] == "failed"
    assert "where the emulator gives" in run["reason"]
    assert run["checkpoint"] is None
    assert Path("out.gguf").read_bytes() == OLD
    assert "an input (--gguf)" in refusal(*search, "--output", converted)


def test_your_own_test_gets_each_trials_file(model):
    script = Path("size.py")
    script.write_text("import os, sys\nprint('held', os.path.getsize(sys.argv[1]) / 1e4)")
    command = (
        "--command",
        f"{sys.executable} size.py {{checkpoint}}",
        "--figure",
        r"acc=held (\S+)",
    )
    goal = ("--require", "acc>=60", "--levels", "q4_0,Q8_0", "--max-trials", 4)
    run = document("search", "--model", model, "--target", "llama.cpp", *command, *goal, *FEW)
    assert [level["name"] for level in run["levels"]] == ["q8_0", "q4_0"]
    assert all(
        1e4 * each["accuracy"] == pytest.approx(each["model_bytes"]) for each in run["history"]
    )
    assert Path(run["checkpoint"]).stat().st_size == run["model_bytes"]


@pytest.mark.skipif(find_programs() is not None, reason="llama.cpp is on PATH")
def test_without_the_programs_a_result_says_so_and_doctor_tells_how_to_get_them(model):
    run = document("eval", "--model", model, "--rules", "blk.0.*=q4_0", *FEW)
    assert run["confirmation"] is None
    assert any("has not confirmed" in warning for warning in run["warnings"])
    assert "conda-forge llama.cpp" in mpconsole("doctor").stdout
    assert "conda-forge llama.cpp" in refusal("eval", "--model", model, "--runtime", "llama.cpp")


def test_bad_input_gets_one_line(model):
    search = ("search", "--model", model, "--target", "llama.cpp")
    evaluate = ("eval", "--model", model)
    cases = {
        (*search, "--levels", "q8_0,bfp4"): "llama.cpp has no bfp4 weights",
        (*search, "--levels", "q4_k_m,q8_0"): "q4_k",
        (*search, "--fit", "100kB"): "lowest level that its width allows",
        (*search, "--gguf", "absent.gguf"): "--gguf: no such file",
        (*search, "--runtime", "."): "has no llama-perplexity",
        (*search, "--command", "true"): "--command with {checkpoint}",
        (*search, "--checkpoint", "folder"): "use --output",
        (*search, "--output", "/dev/null"): "needs a place on a disk",
        (*search, "--shards", 2): "leave out --shards",
        ("search", "--model", model, "--target", "vllm", "--runtime", "llama.cpp"): "not for vllm",
        (*evaluate, "--rules", "*=q4_k"): "blk.0.ffn_down",
        (*evaluate, "--rules", "*=q4_0", "--kv-cache", "q8_0"): "leave out --kv-cache",
    }
    for arguments, reason in cases.items():
        assert reason in refusal(*arguments)


@pytest.mark.hub
def test_a_real_model_chats_in_llama_cpp_with_the_kl_that_was_emulated(llama_cpp_on_path):
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    run = document("search", "--model", name, "--target", "llama.cpp", "--fit", "100MB", *FEW)
    file = Path(run["checkpoint"])
    assert 99e6 < file.stat().st_size <= 100e6
    assert run["confirmation"]["kl"] == pytest.approx(run["kl"], rel=0.15)
    assert tensors_of(file)["token_embd.weight"].shape == (49152, 576)
    question = "What is the capital of France?"
    tokens = json.loads(output_of("llama-tokenize", "-m", file, "-p", question, "--ids"))
    assert tokens == AutoTokenizer.from_pretrained(name).encode(question)
    chat = ("-p", question, "--single-turn", "--temp", 0, "-n", 16)
    assert "Paris" in output_of("llama-cli", "-m", file, *chat)


@pytest.mark.parametrize(("windows", "first_lost"), [(8, 7), (3, 1)])
def test_a_trial_whose_last_lines_were_lost_is_run_again(
    model, llama_cpp, tmp_path, windows, first_lost
):
    (programs := tmp_path / "build" / "bin").mkdir(parents=True)
    (programs / "llama-bench").symlink_to(llama_cpp / "llama-bench")
    real = f'{shlex.quote(str(llama_cpp / "llama-perplexity"))} "$@"'
    cut = f'mkdir "$0.once" && {{ {real} 2>&1 | sed "/^ *{first_lost} /,\\$d"; exit; }}'
    (programs / "llama-perplexity").write_text(f"#!/bin/sh\n{cut}\n{real}\n")
    (programs / "llama-perplexity").chmod(0o755)
    evaluate = ("eval", "--model", model, "--rules", "*=q4_0", "--retries", 0, "--windows", windows)
    assert document(*evaluate, "--runtime", tmp_path)["windows"] == windows
    assert (programs / "llama-perplexity.once").exists()


def test_a_result_is_confirmed_whatever_its_windows_and_claims_only_its_own_file(
    model, llama_cpp_on_path
):
    search = ("search", "--model", model, "--output", "a.gguf", *FEW)
    run = document(*search, "--fit", "700kB", "--window-tokens", 97, "--levels", "q6_k,q4_k")
    assert run["target"] == "llama.cpp"
    assert run["confirmation"]["kl"] == pytest.approx(run["confirmation"]["emulated_kl"], rel=0.1)
    assert any("fits the width of blk.0.ffn_down" in warning for warning in run["warnings"])
    Path("a.gguf").write_bytes(OLD)
    assert "llama-cli" not in mpconsole("show", "last").stdout


def test_windows_beyond_a_sliding_window_are_refused_at_the_start(tmp_path):
    model = save_wide(tmp_path / "sliding", "mistral", sliding_window=48)
    assert "--window-tokens 48" in refusal("search", "--model", model, "--target", "llama.cpp")
