"""A program with an autotuned Triton kernel, as a user would have it. It checks its own result."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl

_CONFIGS = [
    triton.Config({"BLOCK": block}, num_warps=warps) for block in (256, 1024) for warps in (2, 4)
]


@triton.autotune(_CONFIGS, key=["n"])
@triton.jit
def double(source, target, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < n), places < n)


def main() -> None:
    source = torch.rand(3000, device="cuda" if torch.cuda.is_available() else "cpu")
    target = torch.empty_like(source)
    double[lambda config: (triton.cdiv(len(source), config["BLOCK"]),)](source, target, len(source))
    torch.testing.assert_close(target, 2 * source)


if __name__ == "__main__":
    main()
