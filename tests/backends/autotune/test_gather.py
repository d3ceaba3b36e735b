import json
import subprocess
import sys

import pytest

from mpconsole.backends.autotune.kernel import Case
from mpconsole.backends.autotune.precompile import Precompiler
from mpconsole.core.autotune.gather import MODULE
from mpconsole.core.autotune.protocol import Architecture, TimeKernel
from support.commands import document, refusal

# Triton decides on the interpreter as it is imported, so this takes a process of its own.
RAGGED = """
from mpconsole.backends.autotune.device import Interpreter

Interpreter()
import itertools, torch, triton
from mpconsole.backends.autotune import gather

torch.manual_seed(0)
shapes, tiles = [(1, 17, 1), (53, 70, 37)], [(16, 16, 16, 3), (32, 64, 32, 8)]
for (m, width, picked), tile in itertools.product(shapes, tiles):
    config = dict(zip(["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"], tile))
    b, index = torch.randn(100, width + 3).half()[:, :width], torch.randperm(100)[:picked].int()
    for kernel, k, n in [(gather.COL, width, picked), (gather.ROW, picked, width)]:
        a, bias = torch.randn(m, k).half(), torch.randn(100).half()
        if kernel is gather.COL:
            expected = torch.relu(a.double() @ b.double()[index].T + bias[index])
        else:
            expected = a.double() @ b.double()[index] + bias[:n]
        padded = torch.full((m + 2, n + 2), torch.nan).half()
        out = padded[1:-1, 1:-1]
        blocks = (triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]),)
        strides = a.stride(0), b.stride(0), out.stride(0)
        kernel.function[blocks](a, b, bias, index, out, m, n, k, *strides, **config)
        torch.testing.assert_close(out.double(), expected, rtol=2e-3, atol=2e-3)
        assert (~padded.isnan()).sum() == m * n, "it wrote outside its output"
        print("matches")
"""


def test_both_kernels_match_pytorch_on_ragged_shapes():
    done = subprocess.run([sys.executable, "-c", RAGGED], capture_output=True, text=True)
    assert done.stdout.count("matches") == 8, done.stderr


def test_both_kernels_compile_for_sm80_and_sm90(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    shape = {"batch": 48, "in_features": 4096, "hidden": 16384, "index_size": 819}
    tile = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8}
    compiler, case = Precompiler(), Case(args=(), grid=(1,), output=None, expected=None)
    for name in ("matmul_gather_kernel_col", "matmul_gather_kernel_row"):
        for arch in (80, 90):
            request = TimeKernel(f"{MODULE}:{name}", shape, tile, 60)
            compiled = compiler.compile(request, case, Architecture("cuda", arch, 32, 100_000))
            assert (compiled.error, compiled.crash) == ("", "")
            assert compiled.shared > 0
        targets = [
            path.read_text().split(".target ")[1][:5] for path in tmp_path.rglob(f"{name}.ptx")
        ]
        assert sorted(targets) == ["sm_80", "sm_90"]
        assert len(list(tmp_path.rglob(f"{name}.cubin"))) == 2


@pytest.fixture
def interpreted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.mark.usefixtures("interpreted")
def test_interpreted_times_are_labelled_and_reach_a_table_only_by_force(tmp_path):
    grid = ("--grid", "batch=3 percent=10,30", "--candidates", "BLOCK_SIZE_M=16 BLOCK_SIZE_K=64")
    run = document("tune", "--in-features", "40", *grid, "--table", "gemm")
    assert (run["timing"], run["measurements"]) == ("interpreted", 8)
    assert [(row["kernel"][-3:], row["shape"]["index_size"]) for row in run["table"]] == [
        ("col", 16),
        ("col", 48),
        ("row", 16),
        ("row", 48),
    ]
    assert all(set(row["speedups"]) == {"dense", "indexed"} for row in run["table"])
    assert "only with --force" in run["warnings"][0]
    assert "--force" in refusal("export", run["run"])
    assert not list(tmp_path.iterdir())

    document("export", run["run"], "--force")
    table = tmp_path / "configs/gemm/best_configs_matmul_gather_kernel_row_40.json"
    assert list(json.loads(table.read_text())) == ["(3, 40, 160, 16)", "(3, 40, 160, 48)"]
