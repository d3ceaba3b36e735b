"""Tiny random models, saved with a tokenizer as `save_pretrained` does. No network is used.

Each `save_*(folder, **config)` returns the folder. Text is tokenised a byte at a time.
"""

import json
import random
from pathlib import Path

VOCABULARY = 260
AMINO_ACIDS = "LAGVSERTIDPKQNFYMHWC"

# Weights this large give peaked predictions, which rounding then visibly changes.
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {key: value for key, value in DECODER.items() if key != "num_key_value_heads"}

_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [1, 1, 2]}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
ARCHITECTURES = json.loads((Path(__file__).parents[1] / "cases/architectures.json").read_text())
ARCHITECTURES["qwen25_vl"] = {
    "model_type": "qwen2_5_vl",
    "class": "AutoModelForImageTextToText",
    "dtype": "bfloat16",
    "config": {
        "text_config": DECODER | {"rope_parameters": _ROPE},
        "vision_config": _TOWER | {"out_hidden_size": 32},
    },
}


def save_llama(folder, **config):
    """Seven nn.Linear a layer, in bf16, with a tied head."""
    return save_model(folder, "llama", DECODER | {"tie_word_embeddings": True} | config)


def save_gpt2(folder, **config):
    """Four Conv1D a layer, in fp32, with a tied head."""
    sizes = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 256}
    shared = ("vocab_size", "initializer_range", "bos_token_id", "eos_token_id")
    settings = sizes | {key: DECODER[key] for key in shared} | config
    return save_model(folder, "gpt2", settings, dtype="float32")


def save_mixtral(folder, **config):
    """Fused experts as [experts, out, in], a router, and an untied head."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    return save_model(folder, "mixtral", DECODER | experts | config)


def save_gpt_oss(folder, **config):
    """Fused experts as [experts, in, out] with biases, and an untied head."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    rope = {"head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
    return save_model(folder, "gpt_oss", DECODER | experts | rope | config)


def save_bert(folder, **config):
    """A masked model of text."""
    return save_model(folder, "bert", ENCODER | config, masked=True, dtype="float32")


def save_esm(folder, **config):
    """A masked model of proteins, with ESM-2's tokenizer."""
    from transformers import EsmTokenizer

    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *AMINO_ACIDS, *"XBUZO.-", "<null_1>", "<mask>"]
    esm = {"vocab_size": len(tokens), "pad_token_id": 1, "mask_token_id": len(tokens) - 1}
    esm |= {"position_embedding_type": "rotary", "token_dropout": True}
    folder = _save_network(folder, "esm", ENCODER | esm | config, masked=True, dtype="float32")
    (folder / "vocab.txt").write_text("\n".join(tokens))
    EsmTokenizer(str(folder / "vocab.txt")).save_pretrained(folder)
    return folder


def save_vit(folder, **config):
    """A convolution for the patches, then six nn.Linear a layer."""
    sizes = {"image_size": 32, "patch_size": 8, "hidden_size": 32, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.15}
    return save_classifier(folder, "vit", sizes | config)


def save_resnet(folder, **config):
    """Two stages of convolutions, each with a batch norm."""
    sizes = {"embedding_size": 16, "hidden_sizes": [64, 64], "depths": [1, 1]}
    return save_classifier(folder, "resnet", sizes | config)


def save_classifier(folder, model_type, settings):
    """Of 32 x 32 images, into 20 classes."""
    import torch
    from transformers import AutoConfig, AutoModelForImageClassification

    config = AutoConfig.for_model(model_type, **{"num_labels": 20} | settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = AutoModelForImageClassification.from_config(config)
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # they start as the identity
                module.weight.data.uniform_(-1.5, 1.5)[0] = 0
                module.running_var.uniform_(0.5, 2)
            if getattr(module, "bias", None) is not None:
                module.bias.data.normal_(std=0.05)
    network.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return Path(folder)


def save_images(folder, count=48, seed=0):
    """Coarse patterns of colour, in several sizes."""
    from PIL import Image

    chance = random.Random(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image = Image.frombytes("RGB", (3, 3), chance.randbytes(27))
        image.resize((40, 30 + number)).save(Path(folder, f"{number}.png"))
    return Path(folder)


def save_text(path, words=4000, seed=0):
    """Random words, about five tokens each."""
    chance = random.Random(seed)
    made = ("".join(chance.choices("etaoinshrdlu", k=chance.randint(1, 7))) for _ in range(words))
    Path(path).write_text(" ".join(made))
    return Path(path)


def save_fasta(path, sequences=100, length=140, seed=0):
    chance = random.Random(seed)
    made = ("".join(chance.choices(AMINO_ACIDS, k=length)) for _ in range(sequences))
    Path(path).write_text("".join(f">p{n}\n{s[:60]}\n{s[60:]}\n" for n, s in enumerate(made)))
    return Path(path)


def save_model(folder, model_type, settings, masked=False, dtype="bfloat16"):
    """Any architecture that transformers knows, with these config settings."""
    folder = _save_network(folder, model_type, settings, masked, dtype)
    byte_tokenizer(masked).save_pretrained(folder)
    return folder


def save_architecture(folder, name, **changes):
    """One of ARCHITECTURES."""
    import torch
    import transformers

    case = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(case["model_type"], **case["config"] | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto = getattr(transformers, case["class"])
        auto.from_config(config, dtype=getattr(torch, case["dtype"])).save_pretrained(folder)
    byte_tokenizer(masked=False).save_pretrained(folder)
    return Path(folder)


def _save_network(folder, model_type, settings, masked, dtype):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

    config = AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = (AutoModelForMaskedLM if masked else AutoModelForCausalLM).from_config(config)
        for name, parameter in network.named_parameters():
            if name.endswith("bias"):  # they start at zero, which would hide a dropped bias
                torch.nn.init.normal_(parameter, std=0.05)
    network.to(getattr(torch, dtype)).save_pretrained(folder)
    return Path(folder)


def byte_tokenizer(masked):
    from tokenizers import processors

    from mpconsole.backends.self_test import model

    tokenizer = model.byte_tokenizer()
    if masked:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
        )
    return tokenizer
