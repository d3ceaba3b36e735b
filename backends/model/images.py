"""A folder of images as a model's pixels, dealt into splits that share no image."""

import hashlib
import random
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from mpconsole.backends.model.windows import Splits, Windows, deal, windows_needed, windows_wanted
from mpconsole.core.errors import InputError
from mpconsole.core.measure.corpus import read_corpus
from mpconsole.core.measure.protocol import Setup


def cut_image_splits(setup: Setup, processor: Any) -> Splits:
    """A window is one image. Only those that are dealt out are opened."""
    if setup.protocol == "tt-xla":
        raise InputError(f"--protocol tt-xla needs a causal model, and {setup.model} reads images")
    files = list(read_corpus(setup.corpus).images)
    if not files:
        raise InputError(f"{setup.model} classifies images: give --corpus a folder of them")
    random.Random(setup.seed).shuffle(files)
    different: dict[bytes, Tensor] = {}  # a copy under another name must not reach two splits
    for file in files:
        pixels = _pixels(Path(file), processor)
        if pixels.shape != next(iter(different.values()), pixels).shape:
            raise InputError(f"{setup.model} does not bring images to one size: resize {file}")
        different[hashlib.sha256(pixels.numpy().tobytes()).digest()] = pixels
        if len(different) == windows_wanted(setup):
            break
    if len(different) < (needed := windows_needed(setup)):
        raise InputError(
            f"{setup.corpus} has {len(different)} different images, and {needed} are needed for "
            f"--windows {setup.windows}: add images, or lower --windows"
        )
    scored = torch.ones(len(different), 1, dtype=torch.bool)
    return deal(Windows(torch.stack(list(different.values())), scored), setup)


def _pixels(file: Path, processor: Any) -> Tensor:
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow would clip these to white
            image = image.point(lambda value: value / 256)
        image = image.convert("RGB")
        # Said outright, or an image three pixels high would be taken for its channels.
        batch = processor(images=image, return_tensors="pt", input_data_format="channels_last")
    except Exception as error:  # each format's decoder has errors of its own
        cause = " ".join(str(error).split()).partition(" '")[0][:80] or type(error).__name__
        raise InputError(f"cannot read the image {file} ({cause}): replace or remove it") from None
    pixels: Tensor = batch["pixel_values"][0].float()
    return pixels
