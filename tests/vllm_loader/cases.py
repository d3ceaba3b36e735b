"""What `make vllm` exports and loads: each architecture in a mix of formats, and each format."""

import json
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

_HERE = Path(__file__).parent
TABLE = yaml.safe_load((_HERE / "architectures.yaml").read_text())
MODEL_TYPES = "model-types.txt"

_WEIGHTS_ALONE = ("int4", "int4_g64", "int4_g32")
_WITH_ACTIVATIONS = ("fp8_tensor", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4")


@dataclass(frozen=True)
class Case:
    name: str
    source: str  # cases that share this share their model
    model_type: str = ""  # without one, the source is an entry of tests/cases/architectures.json
    changes: dict = field(default_factory=dict)  # to the shrunk config
    levels: str = ""  # two; by default the target's own
    mixed: bool = False  # or else every group goes to the second level
    rounds: bool = False
    shards: int = 1
    by_name: bool = False  # whether vLLM is given the source, as in a trial of a --round search


def chosen_cases(folder, globs):
    """`folder` has the model types that known.py has listed."""
    left_out = " ".join(TABLE["left_out"].values()).split()
    model_types = Path(folder, MODEL_TYPES).read_text().split()
    cases = (case for case in _all_cases(model_types) if case.name not in left_out)
    return [case for case in cases if any(fnmatchcase(case.name, glob) for glob in globs or "*")]


def _all_cases(model_types):
    for model_type in model_types:
        changes = TABLE["changes"].get(model_type, {})
        yield Case(model_type, model_type, model_type, changes, mixed=True)
        if model_type in TABLE["stacked_experts"]:
            yield Case(f"{model_type}-fp8", model_type, model_type, changes, "bf16,fp8_row")
    for name in json.loads((_HERE.parent / "cases/architectures.json").read_text()):
        changes = TABLE["changes"].get(f"shrunk-{name}", {})
        yield Case(f"shrunk-{name}", f"shrunk-{name}", changes=changes, mixed=True)
    formats = [f"w={dtype}" for dtype in _WEIGHTS_ALONE + _WITH_ACTIVATIONS]
    formats += [f"w={dtype}:a={dtype}" for dtype in _WITH_ACTIVATIONS]
    for model_type, changes in TABLE["in_every_format"].items():
        model = f"wide-{model_type}", model_type, changes
        for dtypes in formats:
            yield Case(f"{model_type}-{dtypes}", *model, f"bf16,accurate:{dtypes}")
        mix = "accurate:w=fp8_row:a=fp8_row,accurate:w=mxfp4"
        yield Case(f"{model_type}-fp8-and-mxfp4", *model, mix, mixed=True)
        yield Case(f"{model_type}-rounded", *model, "bf16,accurate:w=nvfp4", rounds=True)
        yield Case(f"{model_type}-by-name", *model, by_name=True)
        for dtypes in ("w=int4", "w=nvfp4:a=nvfp4", "w=fp8_block:a=fp8_block"):
            name, levels = f"{model_type}-{dtypes}-in-2-shards", f"bf16,accurate:{dtypes}"
            yield Case(name, *model, levels, shards=2)
