import pytest
import torch

from mpconsole.backends.autotune import Case, checking
from mpconsole.backends.autotune.checking import CheckedCase


def mismatch(expected, kernel):
    output = expected.clone()  # as the last candidate left it
    checked = CheckedCase(Case(args=(), grid=(1,), output=output, expected=expected), [])
    checked.prepare()
    kernel(output)
    return checked.mismatch()


def test_zeros_do_not_pass_for_small_values():
    softmax = torch.full((4096,), 1 / 4096, dtype=torch.float16)
    assert "4,096 of 4,096" in mismatch(softmax, torch.Tensor.zero_)
    assert not mismatch(softmax, lambda output: output.copy_(softmax * 1.005))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.complex64, torch.float8_e5m2])
def test_a_kernel_that_writes_nothing_fails(dtype):
    expected = torch.arange(4).to(dtype)
    assert "4 of 4" in mismatch(expected, lambda output: None)
    assert not mismatch(expected, lambda output: output.copy_(expected))


def test_large_integers_are_compared_exactly():
    assert mismatch(torch.tensor([2**60]), lambda output: output.fill_(2**60 + 1))


def test_every_piece_of_a_strided_output_is_compared(monkeypatch):
    monkeypatch.setattr(checking, "_PIECE", 7)
    expected = torch.rand(9, 1, 13).transpose(0, 2)
    said = mismatch(expected, lambda output: output[:-1].copy_(expected[:-1]))
    assert said.endswith("9 of 117 values differ from PyTorch's, 9 of them unwritten or NaN")


def test_an_output_cannot_be_its_own_expectation():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="one tensor"):
        CheckedCase(Case(args=(), grid=(1,), output=x, expected=x), [])
