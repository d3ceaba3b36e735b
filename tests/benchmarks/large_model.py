"""Memory and time of a search on a model that does not fit, from an empty cache.

    python tests/benchmarks/large_model.py --work FOLDER --model NAME --memory 2.5GB 20GB
    python tests/benchmarks/large_model.py --work FOLDER --memory 6GB FEW
    python tests/benchmarks/large_model.py --work FOLDER --memory 1.2GB FEW --width 512 \\
        --vocabulary 8192 --layers 4 32 --round --effort quick --corpus SHORT.txt

FEW is --windows 2 --score-windows 2 --share 0.5.
Other options go to the search. Without --model it writes a random Llama, a layer at a time. The
default shape is Llama-3.1-8B's, which takes 16 GB of disk. Memory is the peak of anonymous memory,
summed over all our processes.
"""

import argparse
import json
import shutil
import sys
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file
from side_by_side import mpconsole, print_heading, print_row, time_left_figures
from transformers import LlamaConfig, LlamaForCausalLM

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.tiny_models import byte_tokenizer

HEAD = 128


def write_model(folder, width, layers, vocabulary):
    heads = width // HEAD
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in shapes}
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def values(shape):
        empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return (empty.uniform_(-0.02, 0.02) if len(shape) == 2 else empty.fill_(1)).cpu()

    folder.mkdir(parents=True, exist_ok=True)
    for file in dict.fromkeys(files.values()):
        save_file({n: values(shapes[n]) for n in shapes if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    byte_tokenizer(masked=False).save_pretrained(folder)
    config.save_pretrained(folder)  # last, since it marks the folder as whole


def models(options):
    if options.model:
        yield options.model
        return
    for layers in options.layers:
        folder = options.work.absolute() / f"llama-{options.width}x{layers}"
        if not (folder / "config.json").exists():
            write_model(folder, options.width, layers, options.vocabulary)
        yield folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--work", type=Path, required=True, help="keeps the models and the runs")
    parser.add_argument("--model")
    parser.add_argument("--memory", nargs="+", required=True)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, nargs="+", default=[32])
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--sample", type=int, help="also time a `sample` of so many tokens")
    options, others = parser.parse_known_args()
    print_heading("model", "--memory", "seconds", "trials", "peak GB", "lowered", "KL", "expected")
    for model, memory in product(models(options), options.memory):
        home = options.work.absolute() / f"home-{Path(model).name}-{memory}"
        shutil.rmtree(home, ignore_errors=True)
        run = mpconsole(home, "search", "--model", model, "--memory", memory, *others)
        found = run.document
        costs = f"{run.seconds:.0f}", found["trials"], f"{run.peak_anonymous / 1e9:.2f}"
        result = f"{found['lowered_share']:.1%}", f"{found['figures']['kl']:.5f}"
        print_row(Path(model).name, memory, *costs, *result, time_left_figures(run))
        if options.sample:
            run = mpconsole(home, "sample", "last", "--tokens", options.sample, "--passages", 0)
            costs = f"{run.seconds:.0f}", "", f"{run.peak_anonymous / 1e9:.2f}"
            print_row("its sample", memory, *costs, "", "", time_left_figures(run))


if __name__ == "__main__":
    main()
