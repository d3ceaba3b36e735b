"""Tiny models that llama.cpp's types fit, and their GGUF files read by the `gguf` package."""

import gguf
import numpy as np
import torch

from mpconsole.backends.model.llama_cpp.families import tensor_names
from mpconsole.core.measure import protocol
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support import tiny_models

TARGET = load_target("llama.cpp")
TYPES = [level.weights for level in TARGET.levels]
# K types fit every matrix but ffn_down.
WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 2}
WIDE |= {"initializer_range": 0.08}


def save_wide(folder, model_type="llama", **config):
    return tiny_models.save_model(folder, model_type, tiny_models.DECODER | WIDE | config)


def small_setup(folder, converted=""):
    corpus = tiny_models.save_text(folder.with_name(f"{folder.name}.txt"))
    sizes = {"windows": 8, "window_tokens": 32, "scored_tokens": 16, "calibration_windows": 64}
    setup = protocol.Setup(model=str(folder), corpus=str(corpus), gguf=str(converted), **sizes)
    return setup.for_target(TARGET)


def start_of(emulator, setup):
    return Plan.all_high(emulator.handle(protocol.Inspect(setup, emulate=True)).inventory, TARGET)


def mixed(start):
    """Each level in turn, or the nearest above it that a matrix's width allows."""
    for place, group in enumerate(start.groups):
        start = start.at_level(place % len(TYPES), [group])
    return start


def at(start, dtype):
    return start.all_at(Precision.parse(dtype))


def write(emulator, setup, plan, folder, rounded=None):
    measure = protocol.Measure(setup, plan.labels, rounded=rounded)
    emulator.handle(protocol.WriteGguf(measure, str(folder)))
    return folder / "model.gguf"


def metadata_of(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


def types_of(file):
    return {each.name: each.tensor_type.name.lower() for each in gguf.GGUFReader(file).tensors}


def tensors_of(file):
    return {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        for each in gguf.GGUFReader(file).tensors
    }


def rewrite(file, copy, tensors=lambda tensors: None, metadata=(), **writing):
    """A copy with changes. `tensors` may edit each one's [type, data], by their names. A key of
    `metadata` whose value is None is taken out."""
    reader = gguf.GGUFReader(file)
    held = {each.name: [each.tensor_type, each.data.copy()] for each in reader.tensors}
    tensors(held)
    fields = {key: (field.contents(), field.types) for key, field in reader.fields.items()}
    for key, value in dict(metadata).items():
        fields[key] = value, [gguf.GGUFValueType.get_type(value)] if value is not None else []
    writer = gguf.GGUFWriter(copy, fields.pop("general.architecture")[0], **writing)
    for key, (value, types) in fields.items():
        if types and not key.startswith("GGUF."):
            writer.add_key_value(key, value, *types)
    for name, (kind, data) in held.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    _finish(writer)
    return copy


def convert(folder, file, architecture, change=lambda tensors: None):
    """In float32, under the gguf package's names, with no more metadata than a reader needs.
    `change` may edit the tensors, which go by the checkpoint's key where there is no such name."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    vocabulary = AutoTokenizer.from_pretrained(folder).get_vocab()
    names = tensor_names(architecture, network.config.num_hidden_layers)
    tensors = {
        names.get_name(key, (".weight", ".bias")) or key: values.detach()
        for key, values in network.named_parameters()
    }
    change(tensors)
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    for name, values in tensors.items():
        writer.add_tensor(name, values.contiguous().numpy())
    _finish(writer)
    return file


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_gpt2(folder, file, change=lambda tensors: None):
    """GPT-2 as llama.cpp holds it. `change` may edit the tensors, by their names."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(folder)
    config, vocabulary = network.config, AutoTokenizer.from_pretrained(folder).get_vocab()
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer), {}
    for key, parameter in network.named_parameters():
        name, values = names.get_name(key, (".weight", ".bias")), parameter.detach().numpy()
        is_matrix = values.ndim == 2 and name != "position_embd.weight"
        values = values.T if is_matrix and name.startswith("blk") else values
        tensors[name] = values.astype(np.float16 if is_matrix else np.float32)
    change(tensors)
    writer = gguf.GGUFWriter(file, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(["no merge"])
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    _finish(writer)
    return file
