"""Where llama.cpp's programs are, and how to get them."""

import os
import shutil
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.precision.gguf import LLAMA_CPP

PERPLEXITY, BENCH = "llama-perplexity", "llama-bench"
GGUF_NAME = "model.gguf"  # in a folder that the worker writes
PERPLEXITY_BATCH = 512  # tokens; it holds the logits of a whole batch at once
HOW_TO_GET = "`conda install -c conda-forge llama.cpp`, `brew install llama.cpp`, or build it"

# Where the programs lie in a release, in an environment, and in a checkout that has been built.
_WITHIN = (".", "bin", "build/bin")


def find_programs(runtime: str = LLAMA_CPP, path: str | None = None) -> Path | None:
    """The folder that has both. `runtime` is `llama.cpp` for those on PATH, or else a folder."""
    if runtime == LLAMA_CPP:
        folders = [
            Path(each).absolute() for each in os.get_exec_path({"PATH": path} if path else None)
        ]
    else:
        folders = [Path(runtime, within) for within in _WITHIN]
    for folder in folders:
        if all(shutil.which(folder / program) for program in (PERPLEXITY, BENCH)):
            return folder
    return None


def required_programs(runtime: str, path: str | None = None) -> Path:
    if folder := find_programs(runtime, path):
        return folder
    if runtime != LLAMA_CPP:
        raise InputError(
            f"--runtime is {LLAMA_CPP} or its folder, and {runtime} has no {PERPLEXITY} and {BENCH}"
        )
    raise InputError(
        f"{PERPLEXITY} and {BENCH} are not on PATH: give their folder as --runtime, "
        f"or get them with {HOW_TO_GET}"
    )
