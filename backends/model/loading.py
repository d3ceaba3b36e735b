"""From a setup to a model in memory, through transformers.

What would not work or fit is refused before any weight is downloaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from mpconsole.backends.model import headers, hub
from mpconsole.backends.model.classifier import Classifier
from mpconsole.backends.model.images import cut_image_splits
from mpconsole.backends.model.inventory import take_inventory
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.windows import Splits, cut_splits
from mpconsole.backends.serving import progress
from mpconsole.core.devices.host import host_bytes
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.measure.models import CONFIG, IMAGE_CLASSIFIER, IMAGE_PROCESSOR, LANGUAGE_MODEL
from mpconsole.core.measure.preflight import check_fits
from mpconsole.core.measure.protocol import Findings, Inspect, Setup
from mpconsole.core.precision.inventory import Inventory, Objective

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "image": "AutoModelForImageClassification",
}


def inspect(question: Inspect) -> Findings:
    """Without the model's weights."""
    setup = question.setup
    folder = hub.fetch_description(setup)
    if not question.emulate:
        return Findings(_any_inventory(setup, folder))
    config = load_config(setup, folder)
    inventory = inventory_of(setup, folder, config)
    check_emulable(setup, config, inventory)
    hub.missing_weights(setup.model, folder)
    load_splits(setup, folder, config)
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return Findings(inventory, max((gpu.total_memory for gpu in gpus), default=0))


def _any_inventory(setup: Setup, folder: Path) -> Inventory:
    """Of the built model where it can be: transformers may rename what a checkpoint holds."""
    revision = hub.revision_of(setup.model, folder)
    try:
        config = load_config(setup, folder)
        if _objective(config):
            return inventory_of(setup, folder, config)
        if not hasattr(transformers, (config.architectures or [""])[0]):
            raise InputError(f"transformers has no class for {setup.model}")
        with _explained(f"cannot build {setup.model}"), torch.device("meta"):
            network = getattr(transformers, config.architectures[0])(config)
            network.to(config.dtype or torch.float32).tie_weights()
        return take_inventory(network, setup.model, revision, "unknown")
    except InputError as unbuilt:
        if not (tensors := headers.read_headers(setup.model, folder)):
            raise
        return headers.inventory_of(tensors, setup.model, revision, str(unbuilt))


def inventory_of(setup: Setup, folder: Path, config: Any) -> Inventory:
    task = task_of(config, setup.model)
    network = empty_network(setup, config)
    return take_inventory(network, setup.model, hub.revision_of(setup.model, folder), task)


def load_model(setup: Setup) -> LoadedModel:
    """On the first visible GPU, or else on the CPU."""
    folder = hub.fetch_description(setup)
    config = load_config(setup, folder)
    inventory = inventory_of(setup, folder, config)
    check_emulable(setup, config, inventory)
    if torch.cuda.is_available():
        device = torch.device("cuda")
        check_fits(inventory, torch.cuda.mem_get_info()[0], on_gpu=True)
    else:
        device = torch.device("cpu")
        free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
        check_fits(inventory, min(free, host_bytes()))
    hub.fetch_model(setup)
    progress("loading", 0, 1)
    # A fresh config: building the empty network wrote a default dtype into the first.
    network = load_network(setup, folder, load_config(setup, folder))
    kind = Classifier if inventory.task == "image" else LanguageModel
    model = kind(network, inventory, folder, device)
    progress("loading", 1, 1)
    return model


def load_config(setup: Setup, folder: Path) -> Any:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{setup.model} has no {CONFIG}, so transformers cannot load it")
    stored = convert(read_json(folder / CONFIG), dict[str, Any], folder / CONFIG)
    is_built_in = str(stored.get("model_type")) in transformers.CONFIG_MAPPING
    if "auto_map" in stored and not is_built_in and not setup.trust_remote_code:
        raise InputError(
            f"{setup.model} comes with its own Python code: read it, then pass --trust-remote-code"
        )
    with _explained(f"cannot read the config of {setup.model}"):
        return transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=setup.trust_remote_code
        )


def load_splits(setup: Setup, folder: Path, config: Any) -> Splits:
    task = task_of(config, setup.model)
    if task != "image":
        return cut_splits(setup, load_tokenizer(setup, folder), task)
    if not (folder / IMAGE_PROCESSOR).is_file():
        raise InputError(f"{setup.model} has no {IMAGE_PROCESSOR}: save one in the same folder")
    with _explained(f"cannot load the image processor of {setup.model}"):
        # Pillow's, so that the pixels do not depend on whether torchvision is installed.
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, use_fast=False, trust_remote_code=setup.trust_remote_code
        )
    return cut_image_splits(setup, processor)


def load_tokenizer(setup: Setup, folder: Path) -> Any:
    with _explained(f"cannot load the tokenizer of {setup.model}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=setup.trust_remote_code
        )
    # With no vocabulary file, transformers makes an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{setup.model} has no tokenizer: save one in the same folder")
    return tokenizer


def task_of(config: Any, model: str) -> Objective:
    if task := _objective(config):
        return task
    raise InputError(
        f"cannot emulate {model}, a {' '.join(config.architectures or [config.model_type])}: give "
        "a causal or masked language model or an image classifier, or measure with your own test"
    )


def _objective(config: Any) -> Objective | None:
    classes = " ".join(config.architectures or ())
    if IMAGE_CLASSIFIER.search(classes):
        return "image"
    if getattr(config, "is_encoder_decoder", False) or (
        classes and not LANGUAGE_MODEL.search(classes)
    ):
        return None
    if "CausalLM" in classes or getattr(config, "is_decoder", False):
        return "causal"
    is_masked = "MaskedLM" in classes or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return "masked" if is_masked else "causal"


def empty_network(setup: Setup, config: Any) -> Any:
    """The network with shapes and no values."""
    with _explained(f"cannot build {setup.model}"), torch.device("meta"):
        network = _auto_class(setup, config).from_config(
            config, trust_remote_code=setup.trust_remote_code
        )
        network.tie_weights()  # transformers 5.0 leaves this out on the meta device
    return network


def load_network(setup: Setup, folder: Path, config: Any, dtype: Any = "auto") -> Any:
    """By default in the checkpoint's dtype, in which transformers maps it from disk."""
    with _explained(f"cannot load {setup.model}"):
        network, info = _auto_class(setup, config).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=setup.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"the checkpoint of {setup.model} lacks {missing[0]}")
    return network.eval().requires_grad_(False)


def check_emulable(setup: Setup, config: Any, inventory: Inventory) -> None:
    is_image = inventory.task == "image"
    if is_image and config.num_labels < 2:
        raise InputError(f"cannot emulate {setup.model}: it has no classes to choose among")
    if is_image and getattr(config, "num_channels", 3) != 3:
        raise InputError(f"cannot emulate {setup.model}: it does not read RGB images")
    if not (is_image or inventory.tied_head or any(w.role == "head" for w in inventory.weights)):
        raise InputError(f"cannot emulate {setup.model}: its head is not a linear layer")
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{setup.model} is quantised already: give the model that it was made from"
        )
    # Older versions share keys only through the cache, so without one they run another model.
    shares_keys = getattr(config.get_text_config(), "num_kv_shared_layers", 0)
    if shares_keys and tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 6):
        raise InputError(f"{setup.model} shares keys between layers: it needs transformers 5.6")
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < longest < setup.window_tokens and not is_image:
        raise InputError(
            f"{setup.model} reads at most {longest} tokens, not windows of {setup.window_tokens}"
        )


def _auto_class(setup: Setup, config: Any) -> Any:
    return getattr(transformers, _AUTO_CLASSES[task_of(config, setup.model)])


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a bad file surfaces as any of a dozen libraries' errors
        cause = " ".join(str(error).split()).partition(". ")[0] or type(error).__name__
        raise InputError(f"{failure}: {cause[:300]}") from None
