"""Reading and editing the files of a saved model."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file


def configure(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, tensors, **config):
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    configure(folder, **config)


def everything(folder):
    files = Path(folder).glob("model*.safetensors")
    return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}
