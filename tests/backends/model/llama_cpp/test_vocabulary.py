"""llama.cpp must cut a text into the tokens that the model's own tokenizer does."""

import json
import subprocess

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from mpconsole.core.errors import InputError
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.precision.gguf import known
from support.gguf_files import save_wide, small_setup, start_of, write

SIZE = 1500
SPECIAL = ["<unk>", "<s>", "</s>"]
TEXTS = [(CONFIGS / "text" / f"{name}.txt").read_text() for name in ("code", "languages", "maths")]
SAMPLE = "".join(text[:3000] for text in TEXTS) + "I'LL pay 1234567.89€,  ok?\n\n\t🙂 camelCaseHTTP"


def splitting(steps, **byte_level):
    named = {"digits": pre_tokenizers.Digits(individual_digits=True), "words": None}
    made = [
        named[step] if step in named else pre_tokenizers.Split(Regex(step), "isolated")
        for step in steps
    ]
    settings = {"add_prefix_space": False, "use_regex": "words" in steps} | byte_level
    return pre_tokenizers.Sequence([*filter(None, made), pre_tokenizers.ByteLevel(**settings)])


def byte_level(pre_tokenizer, **settings):
    tokenizer = Tokenizer(models.BPE(**settings))
    tokenizer.pre_tokenizer = pre_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=SPECIAL, initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def sentencepiece(*, legacy):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    first = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=SIZE, special_tokens=first, limit_alphabet=90)
    trained.train_from_iterator(TEXTS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def model_with(tokenizer, folder, **special):
    save_wide(folder, vocab_size=SIZE + 4, hidden_size=64)
    special = {"unk_token": "<unk>", "eos_token": "</s>"} | special
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    wrapped.add_tokens(["<think>"])
    wrapped.save_pretrained(folder)
    return small_setup(folder), wrapped


def llama_cpps_tokens(programs, emulator, setup, text, folder):
    file = write(emulator, setup, start_of(emulator, setup), folder)
    (folder / "text").write_text(text)
    words = [programs / "llama-tokenize", "-m", file, "-f", folder / "text", "--ids", "--no-escape"]
    done = subprocess.run(words, capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", known().pre_tokenizers)
def test_byte_level_tokenizers(name, emulator, tmp_path, llama_cpp):
    each = known().pre_tokenizers[name]
    trained = byte_level(splitting(each.steps), ignore_merges=each.whole_words)
    setup, tokenizer = model_with(trained, tmp_path / "model")
    text = f"{SAMPLE}<think>so</s>"
    assert llama_cpps_tokens(llama_cpp, emulator, setup, text, tmp_path) == tokenizer.encode(text)


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_tokenizers(legacy, emulator, tmp_path, llama_cpp):
    setup, tokenizer = model_with(sentencepiece(legacy=legacy), tmp_path / "model", bos_token="<s>")
    tokens = llama_cpps_tokens(llama_cpp, emulator, setup, SAMPLE, tmp_path)
    assert tokens == tokenizer.encode(SAMPLE)
    assert tokens[0] == tokenizer.bos_token_id


def lower_casing():
    tokenizer = byte_level(splitting(["words"]))
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def splitting_at_spaces():
    tokenizer = sentencepiece(legacy=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


@pytest.mark.parametrize(
    "make",
    [
        lambda: byte_level(splitting([r"\p{N}{1,2}", "words"])),
        lambda: byte_level(splitting(["words"], add_prefix_space=True)),
        lambda: byte_level(splitting(["words"]), ignore_merges=True),
        lower_casing,
        splitting_at_spaces,
    ],
)
def test_any_other_is_refused_with_the_converters_name(make, emulator, tmp_path):
    setup, _ = model_with(make(), tmp_path / "model")
    with pytest.raises(InputError, match=r"tokenizer.*convert_hf_to_gguf\.py.*--gguf"):
        start_of(emulator, setup)
