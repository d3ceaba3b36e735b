import csv
import json
import runpy
import shutil

import pytest
from msgspec.structs import replace

from mpconsole.core.autotune.plan import Origin, TableRow, Task
from mpconsole.core.autotune.table import TunedTable, format_of
from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import write_atomically

A100, H100 = Origin(device="NVIDIA A100"), Origin(device="NVIDIA H100")
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 8}
FILES = {"polar": "t.json", "vllm": "t.json", "json": "t.json", "python": "t.py", "csv": "t.csv"}
every_format = pytest.mark.parametrize("format", FILES)


def row(batch, warps=4, kernel="gather", key="", **more):
    shape = {"batch": batch, "in_features": 64, "hidden": 256, "index_size": 12}
    config = {**TILES, "num_warps": warps, "num_ctas": 1, "num_stages": 3, "ir_override": None}
    return TableRow(
        kernel=kernel, shape=shape, key=key, status="done", config=config | more, ms=0.5
    )


def table(format, path, rows, origin=A100, force=False):
    return TunedTable(format, path, [Task(r.kernel, r.shape) for r in rows], origin, force=force)


def write(format, path, rows, origin=A100, force=False, retuned=False, run="1"):
    files = table(format, path, rows, origin, force).extended(rows, run, retuned=retuned)
    for file in files:
        write_atomically(file.path, file.text)
    return files


def warps_held(format, path, batches, origin=A100):
    held = table(format, path, [row(batch) for batch in batches], origin, True).held_rows()
    return {batches[task]: rows[0].config["num_warps"] for task, rows in held.items()}


def test_polar_gets_a_file_a_kernel_with_just_the_keys_that_it_reads(tmp_path):
    files = write("polar", tmp_path, [row(8, waves_per_eu=2), row(8, kernel="other")])
    names = sorted(
        path.name for path in [*tmp_path.glob("best_configs_*"), *tmp_path.glob("*.json")]
    )
    assert set(names) == {"best_configs_gather_64.json", "best_configs_other_64.json"}
    options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}
    assert json.loads(files[0].text) == {"(8, 64, 256, 12)": TILES | options}
    assert "no place for waves_per_eu" in files[0].notes[0]


def test_a_shape_that_polar_would_never_look_up_gets_a_warning(tmp_path):
    odd = replace(row(8), shape=row(8).shape | {"hidden": 172})
    assert "hidden is not 4 x in_features" in write("polar", tmp_path, [odd])[0].notes[0]
    assert not write("polar", tmp_path / "usual", [row(8)])[0].notes


def test_vllm_is_keyed_by_tokens_in_order(tmp_path):
    (file, _) = write("vllm", tmp_path / "t.json", [row(16), row(2, waves_per_eu=0)])
    config = TILES | {"num_warps": 4, "num_stages": 3}
    assert list(json.loads(file.text).items()) == [
        ("2", config | {"waves_per_eu": 0}),
        ("16", config),
    ]


def test_vllms_own_tables_are_extended_for_their_own_device_only(tmp_path, shared_data):
    path = tmp_path / "E=8,N=14336,device_name=NVIDIA_H200.json"
    shutil.copyfile(shared_data / "vllm-tables" / path.name, path)
    before = json.loads(path.read_text())
    with pytest.raises(InputError, match=r"NVIDIA H200.*NVIDIA A100"):
        write("vllm", path, [row(3)])
    write("vllm", path, [row(1), row(3)], Origin(device="NVIDIA H200"))
    assert json.loads(path.read_text()) == before | {"3": TILES | {"num_warps": 4, "num_stages": 3}}


def test_the_python_module_looks_up_the_nearest_shape(tmp_path):
    write("python", tmp_path / "t.py", [row(1, 2), row(64, 8, TILE=(1, 2))])
    lookup = runpy.run_path(str(tmp_path / "t.py"))["lookup"]
    assert lookup(batch=7).num_warps == 2
    assert lookup("gather", batch=9, hidden=999).kwargs == TILES | {"TILE": (1, 2)}
    with pytest.raises(KeyError):
        lookup("absent", batch=1)


def test_no_cell_of_a_csv_is_a_formula(tmp_path):
    rows = [TableRow(kernel="=k()", shape={"key": "@a"}, status="done", config={"x": "-b"}, ms=1.5)]
    write("csv", tmp_path / "t.csv", rows)
    (cells,) = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert (cells["kernel"], cells["shape.key"], cells["x"]) == ("'=k()", "'@a", "'-b")
    assert table("csv", tmp_path / "t.csv", rows).held_rows()[0][0].config == {"x": "-b"}


@every_format
def test_a_table_is_extended_and_only_a_retune_replaces_an_entry(tmp_path, format):
    path = tmp_path / FILES[format]
    write(format, path, [row(1, 2), row(2, 2)])
    assert format_of(path, [row(1).shape]) == format
    (file, _) = write(format, path, [row(2, 8), row(4, 8)], run="2")
    assert warps_held(format, path, [1, 2, 4, 5]) == {1: 2, 2: 2, 4: 8}
    assert "1 of this run's shapes were in it already" in file.notes[0]
    write(format, path, [row(2, 16)], retuned=True, run="3")
    assert warps_held(format, path, [1, 2, 4]) == {1: 2, 2: 16, 4: 8}


@every_format
def test_devices_are_mixed_only_by_force_and_on_record(tmp_path, format):
    path = tmp_path / FILES[format]
    write(format, path, [row(1)])
    for other in (H100, Origin("interpreted", "cpu")):
        with pytest.raises(InputError, match="--force"):
            write(format, path, [row(2)], other)
    _, about = write(format, path, [row(2)], H100, force=True, run="2")
    sources = [(s["origin"]["device"], len(s["entries"])) for s in json.loads(about.text)]
    assert sources == [("NVIDIA A100", 1), ("NVIDIA H100", 1)]


def test_entries_of_no_known_device_are_pointed_out(tmp_path):
    path = tmp_path / "t.json"
    path.write_text('{"triton_version": "3.4.0", "1": {"num_warps": 2}}')
    (file, _) = write("vllm", path, [row(2)])
    assert "one device" in file.notes[0]
    assert list(json.loads(file.text)) == ["triton_version", "1", "2"]


@every_format
@pytest.mark.parametrize("content", ['{"name": "my settings"}', "print('mine')", "a,ms\n1,2\n"])
def test_a_file_that_is_no_such_table_is_left_alone(tmp_path, format, content):
    (path := tmp_path / FILES[format]).write_text(content)
    with pytest.raises(InputError, match=path.name):
        write(format, path, [row(1)])


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    path = tmp_path / "t.json"
    square = [TableRow(kernel="k", shape={"m": m, "n": m}, config={"B": 1}) for m in (1, 2)]
    for format, rows, cause in [
        ("vllm", square, "set by m, n"),
        ("polar", square, "keyed by batch"),
        ("polar", [row(1), row(1, kernel="other")], "holds one kernel"),
        ("vllm", [row(1, 2, key="(1,)"), row(1, 4, key="(2,)")], "several winners"),
    ]:
        with pytest.raises(InputError, match=cause):
            write(format, path, rows)
