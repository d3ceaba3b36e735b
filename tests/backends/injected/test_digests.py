import importlib
import os
import sys
from types import SimpleNamespace

import pytest

from mpconsole.backends.injected.digests import Reading, settings_read_by

FILES = {
    "digested_helpers": """
import dataclasses, functools, triton, triton.language as tl

SIZES = [1, 2]
UNREAD = 5


@triton.jit
def inner(x):
    return x * 2


@triton.jit
def outer(x):
    return inner(x) + 1


@functools.cache
def width():
    return sum(size for size in SIZES)


@dataclasses.dataclass
class Model:
    heads: int = 8

    def depth(self):
        return self.heads * 64
""",
    "digested_late": "def fill():\n    return 0.5\n",
    "digested": """
import os, torch, triton, triton.language as tl
import digested_helpers as helpers
from digested_helpers import Model

ACC = tl.constexpr(tl.float32)
DTYPES = {"in": torch.float16}
LENGTHS = torch.tensor([3, 4])
NOISE = torch.rand(4)
MODEL = Model(heads=16)
ACTIVATION = torch.relu
STEP = 4


def make(scale):
    @triton.autotune([triton.Config({"BLOCK": 16})], key=[])
    @triton.heuristics({"EVEN": lambda args: args["BLOCK"] % 2 == 0})
    @triton.jit(do_not_specialize=["x"])
    def kernel(x, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(x, helpers.outer(tl.load(x)).to(ACC) * scale)

    return kernel


kernel = make(3)


def case(shape, step=STEP):
    from digested_late import fill

    dtypes = [DTYPES[name] for name in shape]
    layout = os.environ.get("DIGESTED_LAYOUT")
    return dtypes, helpers.width(), LENGTHS, NOISE, MODEL.depth(), ACTIVATION, fill(), layout
""",
}


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # Before Triton 3.4, an autotuner asks a GPU for its timer as soon as it is made.
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    driver = SimpleNamespace(active=SimpleNamespace(get_benchmarker=lambda: None))
    monkeypatch.setattr("triton.runtime.autotuner.driver", driver, raising=False)

    def after_edit(old="", new=""):
        assert any(old in text for text in FILES.values())
        (folder := tmp_path / str(len([*tmp_path.iterdir()]))).mkdir()
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        try:
            module = importlib.import_module("digested")
            return Reading(module.kernel, module.case).digest
        finally:
            for name in FILES:
                sys.modules.pop(name, None)

    return after_edit


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tl.float32", "tl.float16"),
        ("torch.float16", "torch.bfloat16"),
        ("[1, 2]", "[1, 3]"),
        ("[3, 4]", "[4, 3]"),
        ("x * 2", "x * 4"),
        ("make(3)", "make(4)"),
        ("heads=16", "heads=32"),
        ("* 64", "* 128"),
        ("torch.relu", "torch.tanh"),
        ("STEP = 4", "STEP = 8"),
        ("% 2 == 0", "% 4 == 0"),
        ('do_not_specialize=["x"]', "noinline=True"),
        ("0.5", "0.25"),
    ],
)
def test_all_that_is_read_counts(digest, old, new):
    assert digest(old, new) != digest()


@pytest.mark.parametrize(
    ("old", "new"),
    [("UNREAD = 5", "UNREAD = 6"), ('"BLOCK": 16', '"BLOCK": 32'), ("ACC =", "# A remark.\nACC =")],
)
def test_nothing_else_does(digest, old, new):
    assert digest(old, new) == digest()


def test_a_variable_counts_if_the_code_names_it(digest, monkeypatch):
    before = digest()
    monkeypatch.setenv("DIGESTED_OTHER", "1")
    assert digest() == before
    monkeypatch.setenv("DIGESTED_LAYOUT", "rows")
    assert digest() != before


def _setting(name):
    return os.environ.get(name)


_VARIABLE = "DIGESTED_SPLITS"


@pytest.mark.parametrize(
    "function",
    [
        lambda: _setting("DIGESTED_SPLITS"),
        lambda: os.environ.get(_VARIABLE),
        lambda: [os.getenv(name) for name in ("DIGESTED_HEADS", "DIGESTED_SPLITS")],
    ],
)
def test_a_variable_counts_however_its_name_gets_there(function, monkeypatch):
    monkeypatch.setenv(_VARIABLE, "2")
    before = Reading(function).digest
    monkeypatch.setenv(_VARIABLE, "4")
    assert Reading(function).digest != before


def test_a_grid_reads_self_right_after_another_local():
    """Python 3.13 makes one step of the two."""

    class Layer:
        splits, heads = 4, 8

        def grid(self, meta):
            block = meta["BLOCK"]
            return max(block, self.splits), min(meta, self.heads)

    assert settings_read_by(Layer().grid) == [4, 8]


def test_a_grid_is_known_by_the_values_that_it_reads_and_by_no_others():
    class Layer:
        splits, calls = 4, 0

        def grid(self, meta):
            self.calls += 1
            return (self.splits,)

    layer, rows, sizes = Layer(), 100, {"heads": [8, 2], "unread": 3}

    def grid(meta, depth=5):
        sizes["unread"] += 1
        return rows // meta["BLOCK"], sizes["heads"][1] * depth, layer.splits

    assert settings_read_by(grid) == [5, 100, 2, 4]
    assert settings_read_by(layer.grid) == [4]
