import pytest

from mpconsole.core.autotune.gather import Gather
from mpconsole.core.autotune.grid import points_of, read_grids
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.errors import InputError
from mpconsole.core.runs.spec import build_spec


def points(*items):
    return points_of(read_grids(items, "--grid", TuneSpec().path))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2, 4,2,", [1, 2, 4]),
        ("1..4", [1, 2, 3, 4]),
        ("16..70:16", [16, 32, 48, 64]),
        ("16..256*4,1000", [16, 64, 256, 1000]),
        ("1e6,2_000,0.5,-1", [1_000_000, 2000, 0.5, -1]),
        ("fp16,007,$(id),../x", ["fp16", "007", "$(id)", "../x"]),
    ],
)
def test_lists_and_ranges(text, values):
    found = [point["m"] for point in points(f"m={text}")]
    assert list(map(repr, found)) == list(map(repr, values))


def test_axes_multiply_however_they_are_given():
    expected = [{"m": 1, "n": 3}, {"m": 1, "n": 4}, {"m": 2, "n": 3}, {"m": 2, "n": 4}]
    assert points("m=1,2", "n=3,4") == points("m=1,2 n=3..4") == expected
    assert points(*build_spec(TuneSpec, {"grid": {"m": [1, 2], "n": "3..4"}}).grid) == expected


def test_a_file_joins_its_sub_grids(tmp_path):
    path = tmp_path / "my grid.yaml"
    path.write_text("- {m: 1..2, n: 1e3}\r\n- {m: [2, 8], n: 1000}\r\n", encoding="utf-16")
    assert [(p["m"], p["n"]) for p in points(str(path))] == [(1, 1000), (2, 1000), (8, 1000)]
    assert points(str(path), "m=5") == [{"m": 5, "n": 1000}]


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (["m"], "takes NAME=1,2,4"),
        (["m="], "has no values"),
        (["m=1", "m=2"], "sets m twice"),
        (["m=8..1"], "never gets"),
        (["m=0..8*2"], "never gets"),
        (["m=1..x"], "is no range"),
        (["m=1..1e12"], "more than 100,000 values"),
        (["m=1..1000", "n=1..1000"], "1,000,000 points"),
        (["a b=1"], "takes NAME=1,2,4"),
        (["absent.yaml"], "cannot read"),
    ],
)
def test_a_bad_grid_is_refused(items, cause):
    with pytest.raises(InputError, match=cause):
        points(*items)


def test_the_built_in_grid_has_240_shapes_a_kernel():
    tasks = Gather(TuneSpec(in_features=4096)).tasks()
    assert len(tasks) == 480
    assert {task.kernel for task in tasks} == {f"matmul_gather_kernel_{m}" for m in ("row", "col")}
    assert tasks[0].shape == {"batch": 1, "in_features": 4096, "hidden": 16384, "index_size": 819}
    assert tasks[-1].shape == {
        "batch": 512,
        "in_features": 4096,
        "hidden": 16384,
        "index_size": 16384,
    }


def test_the_built_in_grid_and_candidates_can_be_narrowed():
    spec = TuneSpec(
        in_features=8, mode="row", grid=("batch=3", "percent=50%"), candidates=("num_warps=1",)
    )
    (task,) = Gather(spec).tasks()
    assert (task.kernel, task.shape["index_size"]) == ("matmul_gather_kernel_row", 16)
    assert {config["num_warps"] for config in Gather(spec).candidates()} == {1}
    with pytest.raises(InputError, match="1 to 32 rows"):
        Gather(TuneSpec(in_features=8, grid=("index_size=33",))).tasks()


def test_truth_values_are_not_text():
    assert points("DOUBLE=false,TRUE,False") == [{"DOUBLE": False}, {"DOUBLE": True}]
