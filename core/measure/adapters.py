"""Adapters, such as LoRA's, in a model's folder.

transformers applies one that lies beside the weights, vLLM does not, and some trainers have merged
it into them already. So nothing says which model such a folder stands for. No loader applies one in
a subfolder.
"""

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
HOW_TO_MERGE = "merge it into its base model (peft's `merge_and_unload`), and give the result"


def check_no_adapter(model: str, folder: Path) -> None:
    if found := _adapter_files(folder):
        raise InputError(
            f"{model} holds an adapter ({found[0]}), which would not be measured: {HOW_TO_MERGE}; "
            "if it is merged already, give a folder without its files"
        )


def adapter_notes(model: str, folder: Path) -> tuple[str, ...]:
    """About those in subfolders."""
    holders = {path.parent for glob in ADAPTER_FILES for path in folder.glob(f"*/**/{glob}")}
    inside = sorted(str(holder.relative_to(folder)) for holder in holders)
    if not inside:
        return ()
    listed = inside[0] if len(inside) == 1 else f"{inside[0]} and {len(inside) - 1} more"
    name = Path(model).name
    return (f"{name} is measured without the adapter in {listed}, and no checkpoint gets it.",)


def _adapter_files(folder: Path) -> list[str]:
    names = sorted(path.name for path in folder.glob("*") if path.is_file())
    return [name for name in names if any(fnmatchcase(name, glob) for glob in ADAPTER_FILES)]
