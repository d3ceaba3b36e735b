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
    corpus = read_corpus(setup.corpus)
    files, tally = list(corpus.images), corpus.new_tally()
    if corpus.is_folder and not files:
        raise InputError(
            f"{corpus.name} is a folder with no images: give a classifier JPEG, PNG or the like"
        )
    if not corpus.is_folder:
        raise InputError(f"{setup.model} classifies images: give --corpus a folder of them")
    tally.unit, tally.files = "image", len(files)
    tally.skipped["file (not an image)"] = len(corpus.paths) - len(files)
    random.Random(setup.seed).shuffle(files)
    different: dict[bytes, Tensor] = {}  # a copy under another name must not reach two splits
    opened = 0
    for file in files:
        pixels = _pixels(file, processor)
        opened += 1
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
    tally.skipped["image (a copy of another)"] = opened - len(different)
    tally.records = len(files) - (opened - len(different))
    windows = Windows(torch.stack(list(different.values())), scored)
    return deal(windows, setup, tally.intake(corpus.name))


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
