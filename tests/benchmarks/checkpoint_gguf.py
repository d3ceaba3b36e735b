"""`eval --checkpoint` on files from llama-quantize, beside llama-perplexity on the same windows.

    python tests/benchmarks/checkpoint_gguf.py --gguf CONVERTED.gguf --work FOLDER

CONVERTED.gguf is the model as llama.cpp's converter wrote it. llama.cpp's programs must be on PATH,
from a build without BLAS, since one with it does not cast its inputs as the emulator does.
Both KLs are against the original model as transformers runs it.
"""

import os
from pathlib import Path

import side_by_side
import torch
from gguf_quality import SHORT, output_of
from side_by_side import print_heading, print_row

from mpconsole.backends.model.llama_cpp import programs
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.streams.llama_cpp import LlamaCppRecogniser


def quantised(converted, work, kind):
    """With an importance matrix from the default text. A file that is there is not made again."""
    matrix, file = work / "imatrix.gguf", work / f"{kind}.gguf"
    if not matrix.exists():
        text = work / "calibration.txt"
        text.write_text("".join(each.read_text() for each in sorted(CONFIGS.glob("text/*.txt"))))
        output_of(
            "llama-imatrix", "-m", converted, "-f", text, "-o", matrix, "-c", SHORT, "--no-ppl"
        )
    if not file.exists():
        output_of("llama-quantize", "--imatrix", matrix, converted, file, kind)
    return file


def emulated(setup, file, home):
    words = ["--model", setup.model, "--checkpoint", file, "--windows", setup.windows]
    words += ["--no-blame", "--no-evidence", "--long-tokens", 0]
    return side_by_side.mpconsole(home, "eval", *words).document


def in_llama_cpp(emulator, setup, file, count):
    """The means over eval's first `count` windows, of which it scores the second halves."""
    windows = emulator.splits(setup).measured[:count]
    assert torch.equal(windows.scored, windows.second_halves().scored)
    reference = programs.reference_file(emulator.runner(setup), windows, setup.windows)
    said = output_of("llama-perplexity", *programs.comparison(file, reference, setup.window_tokens))
    *_, last = (chunk for line in said.splitlines() for chunk in LlamaCppRecogniser().feed(line))
    assert last.number == count, "llama-perplexity lost its last lines as it ended: run it again"
    return last


@torch.no_grad()
def main():
    parser = side_by_side.parser(__doc__)
    parser.add_argument("--gguf", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M", "IQ3_M"])
    parser.add_argument("--windows", type=int, default=64)
    options = parser.parse_args()
    work = side_by_side.work_folder(options)
    os.environ["MPCONSOLE_HOME"] = str(home := work / "home")
    setup, emulator = Setup(model=options.model, windows=options.windows), Emulator()
    print_heading("file", "windows", "emulated KL", "llama-perplexity's", "difference")
    for kind in options.types:
        file = quantised(options.gguf, work, kind)
        ours = emulated(setup, file, home)
        real = in_llama_cpp(emulator, setup, file, ours["windows"]).kl
        difference = f"{ours['kl'] / real - 1:+.1%}"
        print_row(kind, ours["windows"], f"{ours['kl']:.5f}", f"{real:.5f}", difference)
    emulator.close()


if __name__ == "__main__":
    main()
