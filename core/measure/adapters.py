"""Adapters, such as LoRA's, in a model's folder.

transformers applies one that lies beside the weights, vLLM does not, and some trainers have merged
it into them already. So nothing says which model such a folder stands for. No loader applies one in
a subfolder.
"""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from mpconsole.core.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
# As peft, MLX, torchtune and diffusers name them.
ADAPTER_FILES = (
    ADAPTER_CONFIG,
    "adapter_model.*",
    "adapter*.safetensors",
    "adapter_*.pt",
    "*lora_weights.*",
    "lora.safetensors",
)
# Under any other name, a file is known by its keys, which each of these formats has at its start.
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".gguf", ".lora")
_ADAPTER_KEY = re.compile(rb"\.lora_(A|B|[ab]\b|down\.|up\.|embedding_)")
_START_BYTES = 1 << 16
# Some models have such keys themselves, and loading one tells whether they are its own.
_OWN_FILES = ("model.", "model-", "pytorch_model", "consolidated")
HOW_TO_MERGE = "merge it into its base model (peft's `merge_and_unload`), and give the result"


def check_no_adapter(model: str, folder: Path) -> None:
    if found := _adapter_files(folder):
        raise InputError(
            f"{model} holds an adapter ({found[0]}), which would not be measured: {HOW_TO_MERGE}; "
            "if it is merged already, give a folder without its files"
        )


def adapter_notes(model: str, folder: Path) -> tuple[str, ...]:
    """About those in subfolders."""
    inside = []
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if (here := Path(parent)) != folder and any(is_adapter(here / name) for name in files):
            inside.append(str(here.relative_to(folder)))
    if not inside:
        return ()
    listed = inside[0] if len(inside) == 1 else f"{inside[0]} and {len(inside) - 1} more"
    name = Path(model).name
    return (f"{name} is measured without the adapter in {listed}, and no checkpoint gets it.",)


def is_adapter(file: Path) -> bool:
    if not file.is_file():
        return False
    if any(fnmatchcase(file.name, glob) for glob in ADAPTER_FILES):
        return True
    if file.suffix not in _TENSOR_SUFFIXES:
        return False
    try:
        with file.open("rb") as opened:
            return bool(_ADAPTER_KEY.search(opened.read(_START_BYTES)))
    except OSError:  # nor can a loader read it, then
        return False


def _adapter_files(folder: Path) -> list[str]:
    others = (path for path in folder.glob("*") if not path.name.startswith(_OWN_FILES))
    return sorted(path.name for path in others if is_adapter(path))
