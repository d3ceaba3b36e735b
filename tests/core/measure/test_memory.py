"""How the emulator spends its memory, for models of real shapes."""

import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure import memory
from mpconsole.core.measure.protocol import Setup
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
