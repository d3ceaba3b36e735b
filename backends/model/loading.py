"""From a setup to a model in memory, through transformers.

What would not work or fit is refused before any weight is downloaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from mpconsole.backends.model import fitting, headers, hub
from mpconsole.backends.model.classifier import Classifier
from mpconsole.backends.model.deferred import Deferred
from mpconsole.backends.model.footprint import footprint
from mpconsole.backends.model.images import cut_image_splits
from mpconsole.backends.model.inventory import take_inventory
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.quantised.config import quantisation_of
from mpconsole.backends.model.shards import Stored
from mpconsole.backends.model.sources import (
    is_left_over,
    read_checkpoint,
    source_notes,
    stored_tensors,
)
from mpconsole.backends.model.vocabulary import check_tokenizer, tokenizer_notes
from mpconsole.backends.model.windows import Splits, cut_splits
from mpconsole.backends.serving import progress
from mpconsole.core.devices.memory import host_bytes
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.measure.adapters import adapter_notes, check_no_adapter
from mpconsole.core.measure.memory import least_memory
from mpconsole.core.measure.models import (
    AUTO_CLASSES,
    CONFIG,
    IMAGE_CLASSIFIER,
    IMAGE_PROCESSOR,
    LANGUAGE_MODEL,
    SHARD_INDEX,
    SINGLE_FILE,
)
from mpconsole.core.measure.preflight import software_key
from mpconsole.core.measure.protocol import Findings, Inspect, Setup
from mpconsole.core.precision.exports.recipe_file import QUANTISATION
from mpconsole.core.precision.inventory import Footprint, Inventory, Objective

_FOOTPRINTS = "footprints"
_PORTABLE_ATTENTION = (None, "eager", "sdpa")
_PLAIN_OUTPUTS = {
    "return_dict": True,
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def inspect(question: Inspect) -> Findings:
    """Downloads none of the model's weights."""
    setup = question.setup
    folder = hub.fetch_description(setup)
    if question.emulate or not (folder / CONFIG).is_file():
        check_no_adapter(setup.model, folder)
    if not question.emulate:
        return Findings(_any_inventory(setup, folder))
    config = load_config(setup, folder)
    inventory = emulable_inventory(setup, folder, config)
    notes = [*adapter_notes(setup.model, folder)]
    if not hub.missing_weights(setup.model, folder):
        load_network(setup, folder, config, torch.float32)  # which refuses tensors that do not fit
        notes += tensor_notes(setup, folder)
    if inventory.task != "image":
        tokenizer = load_tokenizer(setup, folder)
        notes += tokenizer_notes(inventory.name, tokenizer, empty_network(setup, config))
    splits = load_splits(setup, folder, config)
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpu_bytes = max((gpu.total_memory for gpu in gpus), default=0)
    return Findings(inventory, gpu_bytes, splits.intake, tuple(notes), splits.kinds)


def tensor_notes(setup: Setup, folder: Path) -> list[str]:
    """Where what is measured is not simply what the files say."""
    name, (_, corrections) = Path(setup.model).name, _by_tensors(setup, folder)
    return [*source_notes(name, folder), *fitting.correction_notes(name, corrections)]


def _any_inventory(setup: Setup, folder: Path) -> Inventory:
    """Of the built model where it can be: transformers may rename what a checkpoint holds."""
    revision = hub.revision_of(setup.model, folder)
    try:
        config = load_config(setup, folder)
        if objective_of(config):
            return inventory_of(setup, folder, config)
        if not hasattr(transformers, (config.architectures or [""])[0]):
            raise InputError(f"transformers has no class for {setup.model}")
        with explained(f"cannot build {setup.model}"), torch.device("meta"):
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


def emulable_inventory(setup: Setup, folder: Path, config: Any) -> Inventory:
    inventory = inventory_of(setup, folder, config)
    check_emulable(setup, folder, config, inventory)
    # Finding the footprint takes a part of that memory, and such a model is refused without it.
    is_too_large = least_memory(inventory, Setup(model=setup.model)) > host_bytes()
    if inventory.task == "image" or is_too_large:
        return inventory
    key = cache.digest(setup.model, inventory.revision, setup.trust_remote_code, software_key())
    if (found := cache.load(_FOOTPRINTS, key, Footprint)) is None:
        cache.store(_FOOTPRINTS, key, found := footprint(empty_network(setup, config)))
    return replace(inventory, footprint=found)


def load_model(setup: Setup, device: torch.device) -> LoadedModel:
    """No matrix is read yet."""
    folder = hub.fetch_description(setup)
    check_no_adapter(setup.model, folder)
    config = load_config(setup, folder)
    inventory = emulable_inventory(setup, folder, config)
    if hub.missing_weights(setup.model, folder):
        hub.fetch_model(setup)
        config = load_config(setup, folder)  # which its tensors may now correct
        inventory = emulable_inventory(setup, folder, config)
    progress("loading", 0, 1)
    network = load_network(setup, folder, config, torch.float32)
    place(network, device)
    kind = Classifier if inventory.task == "image" else LanguageModel
    with explained(f"cannot emulate {setup.model}"):
        model = kind(network, inventory, folder, device)
    edges = pairwise([0, *model.cuts, len(model.layers)])
    joined = max(1, *(stop - start for start, stop in edges))  # the config only suggests it
    model.inventory = replace(inventory, footprint=replace(inventory.footprint, joined=joined))
    model.corrections = _by_tensors(setup, folder)[1]
    progress("loading", 1, 1)
    return model


def load_config(setup: Setup, folder: Path) -> Any:
    """As the checkpoint's tensors correct it, once they are on this host."""
    config = _stated_config(setup, folder)
    dtype, corrections = _by_tensors(setup, folder)
    for each in (config, config.get_text_config()):
        each.update(corrections | {"dtype": dtype or each.dtype})
    return config


def _by_tensors(setup: Setup, folder: Path) -> tuple[torch.dtype | None, dict[str, Any]]:
    """The model's dtype, and the corrections to its config."""
    named = Setup(model=setup.model, trust_remote_code=setup.trust_remote_code)
    with suppress(InputError):  # what cannot be read or built is refused where it is needed
        return _read_from_tensors(named, folder, hub.revision_of(setup.model, folder))
    return None, {}


@lru_cache(maxsize=1)  # it may compare a whole head with the embedding
def _read_from_tensors(
    setup: Setup, folder: Path, _revision: str
) -> tuple[torch.dtype | None, dict[str, Any]]:
    config = _stated_config(setup, folder)
    dtype = fitting.stored_dtype(stored_tensors(folder).values())
    if objective_of(config) not in ("causal", "masked"):
        return dtype, {}
    with explained(f"cannot find the embedding of {setup.model}"):
        return dtype, fitting.corrections(empty_network(setup, config), read_checkpoint(folder))


def _stated_config(setup: Setup, folder: Path) -> Any:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{setup.model} has no {CONFIG}, so transformers cannot load it")
    stored = convert(read_json(folder / CONFIG), dict[str, Any], folder / CONFIG)
    is_built_in = str(stored.get("model_type")) in transformers.CONFIG_MAPPING
    if "auto_map" in stored and not is_built_in and not setup.trust_remote_code:
        raise InputError(
            f"{setup.model} comes with its own Python code: read it, then pass --trust-remote-code"
        )
    with explained(f"cannot read the config of {setup.model}"):
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=setup.trust_remote_code
        )
    for each in (config, config.get_text_config()):  # we dequantise as we read
        vars(each).pop(QUANTISATION, None)
    _as_for_inference(config)
    return config


def _as_for_inference(config: Any) -> None:
    """A trainer leaves its own choice of kernels and outputs in a config. None changes a logit."""
    for setting, value in _PLAIN_OUTPUTS.items():
        if hasattr(config, setting):
            setattr(config, setting, value)
    if config._attn_implementation not in _PORTABLE_ATTENTION:
        config._attn_implementation = None
    for part in vars(config).values():
        if isinstance(part, transformers.PretrainedConfig):
            _as_for_inference(part)


def load_splits(setup: Setup, folder: Path, config: Any) -> Splits:
    task = task_of(config, setup.model)
    if task != "image":
        tokenizer = load_tokenizer(setup, folder)
        splits = cut_splits(setup, tokenizer, task)
        windows = splits.measured.tokens, splits.calibration.tokens
        check_tokenizer(setup.model, tokenizer, empty_network(setup, config), windows)
        return splits
    if not (folder / IMAGE_PROCESSOR).is_file():
        raise InputError(f"{setup.model} has no {IMAGE_PROCESSOR}: save one in the same folder")
    with explained(f"cannot load the image processor of {setup.model}"):
        # Pillow's, so that the pixels do not depend on whether torchvision is installed.
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, use_fast=False, trust_remote_code=setup.trust_remote_code
        )
    return cut_image_splits(setup, processor)


def load_tokenizer(setup: Setup, folder: Path) -> Any:
    revision = hub.revision_of(setup.model, folder)
    with explained(f"cannot load the tokenizer of {setup.model}"):
        tokenizer = _read_tokenizer(folder, setup.trust_remote_code, revision)
    # With no vocabulary file, transformers makes an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{setup.model} has no tokenizer: save one in the same folder")
    return tokenizer


@lru_cache(maxsize=1)
def _read_tokenizer(folder: Path, trust_remote_code: bool, _revision: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def task_of(config: Any, model: str) -> Objective:
    if task := objective_of(config):
        return task
    raise InputError(
        f"cannot emulate {model}, a {' '.join(config.architectures or [config.model_type])}: give "
        "a causal or masked language model or an image classifier, or measure with your own test"
    )


def objective_of(config: Any) -> Objective | None:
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
    with explained(f"cannot build {setup.model}"), torch.device("meta"):
        network = _auto_class(setup, config).from_config(
            config, trust_remote_code=setup.trust_remote_code
        )
        network.tie_weights()  # transformers 5.0 leaves this out on the meta device
    return network


def load_network(setup: Setup, folder: Path, config: Any, dtype: torch.dtype) -> Any:
    """All but its vectors are `Deferred`."""
    return fill_network(setup.model, empty_network(setup, config), read_checkpoint(folder), dtype)


def fill_network(name: str, empty: Any, stored: dict[str, Stored], dtype: torch.dtype) -> Any:
    """A network like the `empty` one, with the tensors of the checkpoint of that name."""
    tensors = {
        key: Deferred(one, one.shape, one.torch_dtype, "cpu")
        if one.shape[1:]
        else one.read().clone()
        for key, one in fitting.without_spare_biases(empty, stored).items()
    }
    # A model's own override would want a path.
    load = vars(transformers.PreTrainedModel)["from_pretrained"].__get__(None, type(empty))
    with explained(f"cannot load {name}"), fitting.LeavingGaps():
        network, report = load(
            None,
            config=empty.config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported
        )
    fitting.check_fit(name, network, report)
    return network.eval().requires_grad_(False)


def place(network: Any, device: torch.device, *, read: bool = False) -> None:
    """Move it to `device`. Its deferred parameters stay so, unless they are to be `read`."""
    moved: dict[int, Any] = {}
    everything = [
        (module, name, tensor)
        for module in network.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    ]
    for module, name, tensor in everything:
        is_parameter = name in module._parameters
        if id(tensor) not in moved:
            new = tensor.detach().to(device)
            if isinstance(new, Deferred) and (read or not is_parameter):
                new = new.read() if is_parameter else new.read().clone()
            moved[id(tensor)] = torch.nn.Parameter(new, False) if is_parameter else new
        setattr(module, name, moved[id(tensor)])


def check_emulable(setup: Setup, folder: Path, config: Any, inventory: Inventory) -> None:
    is_image = inventory.task == "image"
    if is_image and config.num_labels < 2:
        raise InputError(f"cannot emulate {setup.model}: it has no classes to choose among")
    if is_image and getattr(config, "num_channels", 3) != 3:
        raise InputError(f"cannot emulate {setup.model}: it does not read RGB images")
    if not (is_image or inventory.tied_head or any(w.role == "head" for w in inventory.weights)):
        raise InputError(f"cannot emulate {setup.model}: {_foreign_head(setup, config)}")
    named = getattr(config, "transformers_weights", None)
    if named not in (None, SINGLE_FILE, SHARD_INDEX):
        raise InputError(
            f"the {CONFIG} of {setup.model} has transformers load {named}, which other loaders "
            f"do not: rename that {SINGLE_FILE} or {SHARD_INDEX}, and take out transformers_weights"
        )
    if (quantisation := quantisation_of(folder)) and not is_left_over(quantisation, folder):
        quantisation.check(setup.model)
    # Older versions share keys only through the cache, so without one they run another model.
    shares_keys = getattr(config.get_text_config(), "num_kv_shared_layers", 0)
    if shares_keys and tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 6):
        raise InputError(f"{setup.model} shares keys between layers: it needs transformers 5.6")
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < longest < setup.window_tokens and not is_image:
        raise InputError(
            f"{setup.model} reads at most {longest} tokens, not windows of {setup.window_tokens}"
        )


def _foreign_head(setup: Setup, config: Any) -> str:
    network = empty_network(setup, config)
    for path, module in network.named_modules():
        if module is network.get_output_embeddings():
            return f"its head, {path}, is a {type(module).__name__} and no plain linear layer"
    return "its head is not a linear layer"


def _auto_class(setup: Setup, config: Any) -> Any:
    """A vision-language model is built whole where transformers cannot build its text half."""
    task, kind = task_of(config, setup.model), type(config)
    has_half = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if (
        task == "causal"
        and not has_half
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return getattr(transformers, AUTO_CLASSES[task])


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turns what a library or a model's own code raises into one line."""
    try:
        yield
    except (InputError, RunError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a bad file surfaces as any of a dozen libraries' errors
        cause = " ".join(str(error).split()).partition(". ")[0] or type(error).__name__
        raise InputError(f"{failure}: {cause[:300]}") from None
