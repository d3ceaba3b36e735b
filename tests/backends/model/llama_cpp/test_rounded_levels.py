"""Several levels from one pass, with the embedding, a tied head and experts among them."""

import statistics

import pytest
from msgspec.structs import replace

from mpconsole.backends.model.llama_cpp import levels as rounding
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.files import cache
from mpconsole.core.measure import memory, protocol
from mpconsole.core.precision.formats import Precision
from support.gguf_files import at, save_wide, small_setup, start_of, write

EMBEDDING = "model.embed_tokens.weight"
MODELS = {
    "tied": {"tie_word_embeddings": True},
    "experts": {"model_type": "mixtral", "num_local_experts": 4},
}


@pytest.fixture(scope="module", params=MODELS)
def setup(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return small_setup(save_wide(folder, intermediate_size=256, **MODELS[request.param]))


def rounded(emulator, setup, start, *dtypes):
    levels = dict.fromkeys(start.precisions, dtypes)
    return emulator.handle(protocol.RoundLevels(setup, levels))


def kl(emulator, setup, plan, rounding=None):
    measure = protocol.Measure(setup, plan.labels, rounded=rounding and rounding.folder, stop=40)
    return statistics.fmean(emulator.handle(measure).kl)


def test_one_pass_lessens_the_loss_of_every_level_as_its_scores_foretell(
    emulator, setup, monkeypatch
):
    passes, sweep = [], rounding.sweep
    monkeypatch.setattr(rounding, "sweep", lambda *given: passes.append(sweep(*given)))
    start, dtypes = start_of(emulator, setup), ("q4_k", "iq4_nl", "q3_k")
    result = rounded(emulator, setup, start, *dtypes)
    assert rounded(emulator, setup, start, *dtypes) == result
    assert len(passes) == 1
    for dtype in dtypes:
        measured = kl(emulator, setup, at(start, dtype), result)
        assert measured < 0.85 * kl(emulator, setup, at(start, dtype))
        foretold = sum(result.by_level[dtype][w.name] * w.elements for w in start.weights)
        assert 1 / 3 < foretold / measured < 1.5  # no score sees a router change its mind


def test_the_embedding_is_scored_and_rounded(emulator, setup):
    start = start_of(emulator, setup)
    plan = start.setting({EMBEDDING: Precision.parse("q4_0")})
    base, plain = kl(emulator, setup, start), kl(emulator, setup, plan)
    scores = emulator.handle(protocol.Score(setup, "q8_0", "q4_0")).scores
    assert scores.keys() == start.precisions.keys()
    assert 0.4 < scores[EMBEDDING] * start.weights[0].elements / (plain - base) < 1.5
    result = emulator.handle(protocol.RoundLevels(setup, {EMBEDDING: ("q4_0",)}))
    assert kl(emulator, setup, plan, result) < plain


def test_a_search_gets_only_the_levels_that_it_asked_for(emulator, setup):
    start = start_of(emulator, setup)
    narrow = rounded(emulator, setup, start, "q4_0")
    before = kl(emulator, setup, at(start, "q5_0"), narrow)
    rounded(emulator, setup, start, "q5_0")
    assert kl(Emulator(), setup, at(start, "q5_0"), narrow) == before
    assert before == kl(emulator, setup, at(start, "q5_0"))


def test_with_the_least_memory_it_streams_to_much_the_same_result(emulator, setup):
    start = start_of(emulator, setup)
    whole = kl(emulator, setup, at(start, "q3_k"), rounded(emulator, setup, start, "q3_k"))
    inventory = emulator.model(setup).inventory
    emulator.close()
    cache.clear()
    least = replace(setup, memory=memory.least_memory(inventory, setup, rounds=True))
    result = rounded(emulator, least, start, "q3_k")
    assert not emulator.runner(least, rounds=True).budget.resident
    assert kl(emulator, least, at(start, "q3_k"), result) == pytest.approx(whole, rel=0.25)


def test_a_damaged_encoding_is_made_again(emulator, setup, tmp_path):
    start = start_of(emulator, setup)
    before = write(emulator, setup, start, tmp_path).read_bytes()
    (stored,) = cache.entry("rounding", "").parent.glob(f"q8_0-*/{EMBEDDING}.safetensors")
    stored.write_bytes(stored.read_bytes()[:-4] + b"oops")
    assert write(Emulator(), setup, start, tmp_path).read_bytes() == before
