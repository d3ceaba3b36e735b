"""The first step of `make vllm`, in vLLM's environment: lists the model types that both know.

usage: known.py FOLDER
"""

import sys
from pathlib import Path

import pretend_card  # noqa: F401
from cases import MODEL_TYPES
from transformers.models.auto import modeling_auto
from vllm import ModelRegistry


def main(folder):
    served = set(ModelRegistry.get_supported_archs())
    classes = [
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    ]
    both = sorted({model_type for model_type, name in classes if name in served})
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, MODEL_TYPES).write_text("\n".join(both))


if __name__ == "__main__":
    main(*sys.argv[1:])
