"""How the emulator spends its memory, for models of real shapes."""

import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure import memory
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.inventory import Footprint
from support.inventories import decoder, mixtral

SETUP = Setup(model="")


def test_the_least_memory_follows_the_width_and_not_the_depth():
    shallow, deep = (memory.least_memory(decoder(n, width=4096), SETUP) for n in (4, 80))
    assert shallow == deep < memory.least_memory(decoder(4, width=8192), SETUP)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("gigabytes", [4, 6, 12, 30, 100])
def test_a_budget_stays_within_what_is_allowed(gigabytes, rounds):
    model, allowed = decoder(32, width=4096), gigabytes * 10**9
    spent = memory.budget(model, SETUP, allowed, rounds=rounds)
    assert memory.peak_memory(model, SETUP, spent, rounds=rounds) <= allowed
    assert spent.resident == (gigabytes >= 30)


def test_experts_that_do_not_fit_are_read_for_larger_batches():
    model = mixtral(4)
    huge = [replace(w, shape=(128, 5760, 2880)) if w.fused else w for w in model.weights]
    model = replace(model, weights=tuple(huge), routed_share=4 / 128)
    spent = memory.budget(model, SETUP, 6 * 10**9)
    assert spent.weights < 4 * huge[4].elements
    assert spent.batch_factor > 1
    assert memory.peak_memory(model, SETUP, spent, rounds=False) <= 6 * 10**9


def test_too_little_is_refused_with_the_least():
    with pytest.raises(InputError, match=r"at least 1\.\d GB .* has 900 MB: raise --memory"):
        memory.budget(decoder(width=4096), replace(SETUP, memory=1), 900_000_000)


def test_scores_for_each_pair_of_tokens_refuse_long_windows_at_once():
    eager = replace(decoder(width=512), footprint=Footprint(pair=16 * 8))
    long = replace(SETUP, window_tokens=8192, memory=1)
    memory.check_memory(decoder(width=512), long, 3 * 10**9, rounds=False)
    assert memory.least_memory(eager, long) > 16 * 8 * 8192**2
    with pytest.raises(InputError, match="use windows shorter than 8,192 tokens, or raise"):
        memory.check_memory(eager, long, 3 * 10**9, rounds=False)


def test_what_reaches_the_head_counts_for_every_scored_token():
    setup = replace(SETUP, window_tokens=4096, scored_tokens=4096, windows=64)
    assert memory.least_memory(decoder(width=1024), setup) > 4 * 64 * 4096 * 1024 * 4


def test_a_model_is_resident_only_if_its_kv_cache_fits_too():
    model, setup = decoder(4, width=512), replace(SETUP, window_tokens=8192)
    assert memory.budget(model, setup, 4 * 10**9).resident
    assert not memory.budget(replace(model, kv_elements=1 << 17), setup, 4 * 10**9).resident


def test_layers_that_run_as_one_block_all_count():
    model = decoder(width=4096)
    joined = replace(model, footprint=Footprint(joined=3))
    layer = memory.graph_bytes(model, [w for w in model.weights if w.layer == 0], 256)
    assert memory.least_memory(joined, SETUP) - memory.least_memory(model, SETUP) == 2 * layer
