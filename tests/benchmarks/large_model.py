"""Memory and time on a model that does not fit: a random Llama, written to disk a layer at a time.

    python tests/benchmarks/large_model.py --work FOLDER --memory 6GB
    python tests/benchmarks/large_model.py --work FOLDER --memory 1.4GB --width 1024 \\
        --vocabulary 8192 --layers 4 8 16 32 --round

The default shape is Llama-3.1-8B's, which takes 16 GB of disk. Memory is the peak of anonymous
memory, summed over all our processes. The model is random, so only the costs mean anything.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from side_by_side import mpconsole, print_heading, print_row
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="keeps the models")
    parser.add_argument("--memory", required=True)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, nargs="+", default=[32])
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--round", action="store_true")
    options, others = parser.parse_known_args()
    work = options.work.absolute()
    print_heading("layers", "GB on disk", "seconds", "trials", "peak GB", "expected")
    for layers in options.layers:
        model = work / f"llama-{options.width}x{layers}"
        if not (model / "config.json").exists():
            write_model(model, options.width, layers, options.vocabulary)
        shutil.rmtree(work / "home", ignore_errors=True)
        few = ("--windows", options.windows, "--score-windows", options.windows)
        search = ("search", "--model", model, "--memory", options.memory, *few, *others)
        run = mpconsole(work / "home", *search, *["--round"] * options.round)
        size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
        costs = f"{run.seconds:.0f}", run.document["trials"], f"{run.peak_anonymous / 1e9:.2f}"
        print_row(layers, f"{size / 1e9:.1f}", *costs, run.document["outlook"])


if __name__ == "__main__":
    main()
