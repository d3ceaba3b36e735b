"""transformers' view of a model's folder: its config, tokenizer and network."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.measure.models import CONFIG, LANGUAGE_MODEL
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.inventory import Inventory, Objective

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_AUTO_CLASSES = {"causal": "AutoModelForCausalLM", "masked": "AutoModelForMaskedLM"}


def load_config(setup: Setup, folder: Path) -> Any:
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
    classes = " ".join(config.architectures or ())
    if getattr(config, "is_encoder_decoder", False) or (
        classes and not LANGUAGE_MODEL.search(classes)
    ):
        raise InputError(
            f"{model} is a {classes or config.model_type}: give a causal or masked language model"
        )
    if "CausalLM" in classes or getattr(config, "is_decoder", False):
        return "causal"
    is_masked = "MaskedLM" in classes or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return "masked" if is_masked else "causal"


def empty_network(setup: Setup, config: Any) -> Any:
    """The network with shapes and no values."""
    with _explained(f"cannot build {setup.model}"), torch.device("meta"):
        return _auto_class(setup, config).from_config(
            config, trust_remote_code=setup.trust_remote_code
        )


def load_network(setup: Setup, folder: Path, config: Any) -> Any:
    """The network in the checkpoint's dtype, in which transformers maps it from disk."""
    with _explained(f"cannot load {setup.model}"):
        network, loading = _auto_class(setup, config).from_pretrained(
            folder,
            config=config,
            dtype="auto",
            use_safetensors=True,
            trust_remote_code=setup.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"the checkpoint of {setup.model} lacks {missing[0]}")
    return network.eval().requires_grad_(False)


def check_emulable(setup: Setup, config: Any, inventory: Inventory) -> None:
    if not inventory.tied_head and all(weight.role != "head" for weight in inventory.weights):
        raise InputError(f"cannot emulate {setup.model}: its head is not a linear layer")
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{setup.model} is quantised already: give the model that it was made from"
        )
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < longest < setup.window_tokens:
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
