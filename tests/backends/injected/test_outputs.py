"""Here a config is a function that does to the tensors what its kernel would."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from mpconsole.backends.injected import outputs
from mpconsole.backends.injected.autotuner import tensors_in
from mpconsole.backends.injected.pointers import PointerUses, pointer_uses


def stores(tl, x, out):
    tl.store(out, tl.load(x))


def updates(tl, x, out):
    tl.store(out, tl.load(out) + tl.load(x))


def multiplies(tl, x, out):
    tl.store(out, tl.dot(tl.load(x), tl.load(x)))


def accumulates(tl, x, out):
    tl.atomic_add(out, tl.load(x))


def attends(tl, x, out):
    scores = tl.dot(tl.load(x), tl.load(x))
    tl.store(out, tl.exp(scores - tl.max(scores)))


def differences(reference, other, source=stores, scratch=(), added=False, **arguments):
    tensors = dict(pair for item in arguments.items() for pair in tensors_in(*item))
    launch = SimpleNamespace(
        tuner=source,
        module="layers.norm",
        kernel="forward",
        tensors=tensors,
        zeroed=[],
        traits=[],
        run_once=lambda config: config.run(*tensors.values()),
    )
    check = outputs.Outputs(launch, scratch)
    check.adopt(SimpleNamespace(run=reference, pre_hook=None, kwargs={}))
    config = SimpleNamespace(run=other, pre_hook=None, kwargs={})
    return check.compare(config, added=added)["differences"]


def copy(x, out):
    out.copy_(x)


def copy_half(x, out):
    out[:4] = x[:4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool])
def test_a_result_left_in_the_output_hides_no_unwritten_value_and_is_put_back(dtype):
    x, out = torch.arange(8).to(dtype), torch.arange(8).to(dtype)
    assert differences(copy, copy_half, x=x, out=out) == {"out": (4, 8)}
    assert out.equal(x)


def test_a_result_left_in_a_column_hides_no_unwritten_value():
    table = torch.arange(24.0).view(8, 3)
    x = table[:, 1].clone()
    assert differences(copy, copy_half, x=x, out=table[:, 1]) == {"out": (4, 8)}
    assert table.flatten().equal(torch.arange(24.0))


@pytest.mark.parametrize("fill", [0, -100, -1e9, torch.inf])
def test_what_the_program_filled_its_output_with_need_not_be_written(fill):
    x = torch.tensor([1.0] * 4 + [fill] * 4)
    assert differences(copy, copy_half, x=x, out=torch.full((8,), float(fill))) == {}


def test_unwritten_garbage_does_not_widen_the_tolerance():
    def wrong(x, out):
        out[:4] = 0

    out = torch.full((8,), 1e30)
    assert differences(copy_half, wrong, updates, x=torch.ones(8), out=out) == {"out": (4, 8)}


def test_a_small_update_in_place_must_not_be_missed():
    def update(count):
        return lambda x, out: out[:count].add_(x[:count])

    tensors = {"x": torch.full((8,), 1e-4), "out": torch.ones(8)}
    assert differences(update(8), update(8), updates, **tensors) == {}
    assert differences(update(8), update(6), updates, **tensors) == {"out": (2, 8)}


@pytest.mark.parametrize(
    ("dtype", "factor", "added", "agrees"),
    [
        (torch.float32, 1.001, False, False),
        (torch.float32, 1.0001, True, True),
        (torch.float16, 1.005, True, True),
        (torch.float16, 1.015, False, False),
        (torch.bfloat16, 1.03, False, True),
        (torch.float8_e4m3fn, 1.1, False, True),
        (torch.float8_e4m3fn, 1.5, False, False),
        (torch.complex64, 1.5, False, False),
    ],
)
def test_the_tolerance_goes_by_the_dtype(dtype, factor, added, agrees):
    tensors = {"x": torch.full((8,), 1e-1), "out": torch.zeros(8).to(dtype)}
    found = differences(copy, lambda x, out: out.copy_(x * factor), added=added, **tensors)
    assert (not found) == agrees


@pytest.mark.parametrize(("added", "agrees"), [(False, True), (True, False)])
def test_a_float32_product_may_be_made_in_tf32(added, agrees):
    tensors = {"x": torch.ones(8), "out": torch.zeros(8)}
    found = differences(copy, lambda x, out: out.copy_(x * 1.005), multiplies, (), added, **tensors)
    assert (not found) == agrees


def test_split_k_may_round_each_atomic_addition_but_not_lose_one():
    def adds(parts):
        return lambda x, out: [out.add_(part.to(out.dtype)) for part in parts(x)]

    torch.manual_seed(0)
    tensors = {"x": torch.randn(16, 1 << 18), "out": torch.zeros(1 << 18, dtype=torch.bfloat16)}
    whole = adds(lambda x: [x.sum(0)])
    assert not differences(whole, adds(list), accumulates, **tensors)
    assert differences(whole, adds(lambda x: x[1:]), accumulates, **tensors)


def test_fp8_attention_may_round_its_weights_but_not_lose_keys():
    torch.manual_seed(0)
    weights, values = torch.rand(64, 256), torch.randn(256, 64).to(torch.float8_e4m3fn)

    def attend(scale, keys=256):
        rounded = (weights * scale).to(values.dtype).float() / scale
        return lambda x, out: out.copy_(rounded[:, :keys] @ x.float()[:keys])

    tensors = {"x": values, "out": torch.zeros(64, 64).half()}
    assert not differences(attend(1), attend(0.7), attends, **tensors)
    assert differences(attend(1), attend(1, keys=224), attends, **tensors)


def test_sums_that_cancel_agree_whatever_crumbs_are_left():
    def sums(block, columns=1024):
        return lambda x, out: out.copy_(x[:, :columns].view(8, -1, block).sum(1).sum(1))

    torch.manual_seed(0)
    rows = torch.nn.functional.layer_norm(torch.randn(8, 1024), (1024,))
    assert not differences(sums(4), sums(256), x=rows, out=torch.zeros(8))
    assert differences(sums(4), sums(4, 1020), x=rows, out=torch.zeros(8))
    assert differences(sums(4), sums(4, 1020), x=torch.rand(8, 1024) / 1e12, out=torch.zeros(8))


def test_a_large_input_is_not_copied(monkeypatch):
    monkeypatch.setattr(outputs, "_LARGE", 16)
    made, buffer = [], outputs._Buffer
    monkeypatch.setattr(outputs, "_Buffer", lambda *given: made.extend(given[0]) or buffer(*given))
    assert differences(copy, copy_half, x=torch.ones(8), out=torch.zeros(8)) == {"out": (4, 8)}
    assert made == ["out"]


def test_nans_and_infinities_must_be_in_the_same_places():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0])
    assert differences(copy, copy, x=x, out=torch.zeros(4)) == {}
    flipped = differences(copy, lambda x, out: out.copy_(x.flip(0)), x=x, out=torch.zeros(4))
    assert flipped == {"out": (4, 4)}


@pytest.mark.parametrize(
    ("dtype", "count", "agrees"),
    [(torch.int8, 1, True), (torch.int8, 50, False), (torch.int64, 1, False)],
)
def test_only_a_few_quantised_values_may_be_one_step_off(dtype, count, agrees):
    def off(x, out):
        out.copy_(x)[:count] += 1

    found = differences(copy, off, x=torch.full((200,), 9.0), out=torch.zeros(200, dtype=dtype))
    assert (not found) == agrees


def test_a_write_past_the_end_of_a_view_is_seen_and_undone():
    whole = torch.zeros(16)

    def spills(x, out):
        whole[4:14] = 1

    assert differences(copy, spills, x=torch.ones(8), out=whole[4:12]) == {"out": (2, 8)}
    assert not whole.any()


def test_tensors_in_tuples_and_descriptors_are_compared_unless_marked_as_scratch():
    def fills(value):
        return lambda *tensors: [tensor.fill_(value) for tensor in tensors[1:]]

    with torch.inference_mode():
        repeated = torch.ones(1).expand(1 << 40)
    arguments = {"x": (repeated, torch.zeros(2)), "out": SimpleNamespace(base=torch.zeros(3))}
    for scratch, names in [
        ([], {"x[1]", "out"}),
        (["x", "backward.out"], {"out"}),
        (["norm.forward.out"], {"x[1]"}),
    ]:
        assert differences(fills(1), fills(2), scratch=scratch, **arguments).keys() == names


def test_all_but_one_copy_of_a_large_tensor_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(outputs, "_PIECE", 100)
    x, out, made = torch.ones(1000), torch.zeros(1000), []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not operation._schema.returns[0].alias_info:
                made.append(result.nbytes)
            return result

    with Allocations():
        assert differences(copy, copy_half, x=x, out=out) == {"out": (996, 1000)}
    assert [size for size in made if size > 800] == [4000, 4000, 1000]  # the last is a mask


def test_only_an_argument_that_is_surely_never_read_may_be_poisoned():
    uses = PointerUses("""
def kernel(a, index, plain, block, described, summed, helped, either, other):
    rows = tl.load(index + tl.arange(0, 8))
    place = plain + rows[:, None]
    place += 8
    tl.store(place, tl.load(a).to(plain.dtype.element_ty))
    tile = tl.advance(tl.make_block_ptr(base=block, shape=(8,)), (8,))
    tl.store(tile, 0)
    described.store([0], 0)
    tl.atomic_add(summed, 1)
    tl.store(helped, helper(helped + 1))
    chosen = either if rows else other
    tl.store(either, tl.load(chosen))
""")
    assert uses.only_stored == {"plain", "block", "described"}
    assert uses.loaded == {"a", "index", "summed", "either", "other"}
    assert uses.only_loaded == {"a", "index", "other"}


@triton.jit
def _move(source, target, steps: tl.constexpr):
    tl.store(target, tl.load(source))


@triton.jit
def _onward(pointer, steps: tl.constexpr):
    return _onward(pointer + 1, steps - 1) if steps else pointer


def test_a_pointer_is_followed_into_helpers():
    def kernel(x, out, both, passed_on):
        _move(x + 1, steps=0, target=out + 1)
        _move(both, both, 0)
        tl.store(passed_on, tl.load(_onward(passed_on, 2)))

    uses = pointer_uses(kernel)
    assert (uses.only_stored, uses.only_loaded) == ({"out"}, {"x"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_a_warm_ups_inputs_hide_no_wrong_config_of_ours(dtype, fill):
    def largest(count):
        return lambda x, out: out.copy_(x[:, :count].float().amax(1))

    x, out = torch.full((16, 64), fill).to(dtype), torch.zeros(16)
    assert "out" in differences(largest(64), largest(2), added=True, x=x, out=out)
    assert not differences(largest(64), largest(128), added=True, x=x, out=out)
    assert not differences(largest(64), largest(2), x=x, out=out)
    assert (x.float() == fill).all() and not out.any()


@pytest.mark.parametrize(
    ("body", "elsewhere"),
    [
        ("c = tl.load(x).to(tl.pointer_type(tl.float16)); tl.store(c + 1, 0)", True),
        ("at = tl.load(x); tl.atomic_add(tl.cast(at, tl.pointer_type(tl.int32)), 1)", True),
        ("w = tl.load(x).to(tl.pointer_type(tl.float16)); tl.store(out, tl.load(w + 1))", False),
        ("tl.store((out + 4).to(tl.pointer_type(tl.int32)), tl.load(x))", False),
    ],
)
def test_a_store_through_a_table_of_addresses_is_known(body, elsewhere):
    assert PointerUses(f"def kernel(x, out): {body}").may_store_elsewhere == elsewhere
