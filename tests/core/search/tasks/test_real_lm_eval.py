"""`eval --tasks` with lm-eval itself, on local tasks that a tiny model is made to get right."""

import importlib.util
import json
import random
import shutil
import string
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import tiny_models
from support.checkout import SMALL_OPTIONS
from support.commands import document

ROOT = Path(__file__).parents[4]
DOCUMENTS = 40
FILES = {
    "_base": "dataset_path: json\ndataset_kwargs: {data_files: {test: mine/data.jsonl}}\n"
    "test_split: test\n",
    "both.yaml": "group: both\ntask: [choose, say]\n",
    "choose.yaml": """
include: _base
task: choose
output_type: multiple_choice
doc_to_text: !function prompts.prompt
target_delimiter: ""
doc_to_choice: choices
doc_to_target: 2
metric_list: [{metric: acc}]
""",
    "say.yaml": """
include: _base
task: say
output_type: generate_until
doc_to_text: prompt
doc_to_target: answer
generation_kwargs: {until: ["."], max_gen_toks: 2, do_sample: false}
filter_list:
  - {name: first, filter: [{function: take_first}]}
  - {name: letters, filter: [{function: regex, regex_pattern: "([a-z]+)"}, {function: take_first}]}
metric_list: [{metric: exact_match}]
""",
    "text.yaml": """
include: _base
task: text
output_type: loglikelihood
doc_to_text: prompt
doc_to_target: answer
metric_list: [{metric: perplexity}]
""",
    "prompts.py": "def prompt(document):\n    return document['prompt']\n",
}


@pytest.fixture
def python():
    if importlib.util.find_spec("lm_eval"):
        return sys.executable
    if not (ROOT / ".venv-lm-eval/.installed").exists():
        pytest.skip("lm-eval is neither installed here nor in .venv-lm-eval: run `make lm-eval`")
    return ROOT / ".venv-lm-eval/bin/python"


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_model_and_tasks(folder):
    """The model says only letters, and each right answer is what it says."""
    model = tiny_models.save_llama(folder / "Tiny", tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(model)
    is_letter = torch.zeros(tiny_models.VOCABULARY, 1)
    is_letter[tokenizer.convert_tokens_to_ids(list(string.ascii_lowercase))] = 4
    edit_weights(model, lambda tensors: tensors["lm_head.weight"].mul_(is_letter))
    network, chance, lines = AutoModelForCausalLM.from_pretrained(model), random.Random(0), []
    for _ in range(DOCUMENTS):
        prompt = "".join(chance.choices(string.ascii_lowercase, k=8))
        said = network.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=2)
        answer = tokenizer.decode(said[0, -2:])
        choices = chance.sample(sorted(set(string.ascii_lowercase) - {answer[0]}), 3)
        choices.insert(2, answer[0])
        lines.append(json.dumps({"prompt": prompt, "answer": answer, "choices": choices}))
    (folder / "mine").mkdir()
    for name, text in (FILES | {"data.jsonl": "\n".join(lines)}).items():
        (folder / "mine" / name).write_text(text)
    return model


def test_an_unchanged_checkpoint_passes_and_a_spoilt_one_is_caught(python, tmp_path):
    folder = tmp_path / "models, and tasks"
    model = save_model_and_tasks(folder)
    shutil.copytree(model, folder / "same")
    spoilt = shutil.copytree(model, folder / "spoilt")
    edit_weights(spoilt, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(-8))

    def evaluate(checkpoint, code):
        arguments = ["--model", model, "--checkpoint", checkpoint, "--tasks", "./mine"]
        arguments += ["--python", python, "--no-blame", "--no-evidence", *SMALL_OPTIONS]
        arguments += ["--env", f"HF_HOME={tmp_path / 'hf'}", "--env", "HF_HUB_OFFLINE=1"]
        return document("eval", *arguments, cwd=folder, code=code)["tasks"]

    same = evaluate("same", code=0)
    assert [(each["task"], each["metric"], each["filter"]) for each in same["scores"]] == [
        ("both", "acc", "none"),
        ("both", "exact_match", "first"),
        ("both", "exact_match", "letters"),
        ("text", "perplexity", "none"),
    ]
    for score in same["scores"]:
        assert (score["documents"], score["lost"], score["won"]) == (DOCUMENTS, 0, 0)
    assert all(score["original"] > 0.9 for score in same["scores"])

    worse = evaluate("spoilt", code=3)
    assert {score["verdict"] for score in worse["scores"]} == {"worse"}
    assert (same["original_cached"], worse["original_cached"]) == (False, True)
