import csv
import json
import runpy
import shutil
from types import SimpleNamespace

import pytest
import triton
from msgspec.structs import replace

from mpconsole.core.autotune.plan import ConfigTiming, KernelKey, Origin, TableRow, Task
from mpconsole.core.autotune.table import TunedTable, format_of, nearest_winners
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
    tasks = [Task(r.kernel, r.shape, module=r.module) for r in rows]
    return TunedTable(format, path, tasks, origin, force=force)


def write(format, path, rows, origin=A100, force=False, retuned=False, run="1"):
    files = table(format, path, rows, origin, force).extended(rows, run, retuned=retuned)
    for file in files:
        write_atomically(file.path, file.text)
    return files


def warps_held(format, path, batches, origin=A100):
    held = table(format, path, [row(batch) for batch in batches], origin, True).held_rows()
    return {batches[task]: rows[0].config["num_warps"] for task, rows in held.items()}


def test_polar_gets_a_file_a_kernel_with_just_the_keys_that_it_reads(tmp_path):
    files = write("polar", tmp_path, [row(8), row(8, kernel="other")])
    names = sorted(
        path.name for path in [*tmp_path.glob("best_configs_*"), *tmp_path.glob("*.json")]
    )
    assert set(names) == {"best_configs_gather_64.json", "best_configs_other_64.json"}
    options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}
    assert json.loads(files[0].text) == {"(8, 64, 256, 12)": TILES | options}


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


def test_the_python_module_launches_every_option_that_this_triton_has(tmp_path):
    options = dict.fromkeys(triton.Config({}).all_kwargs(), 2)
    write("python", tmp_path / "t.py", [row(1, **options)])
    config = runpy.run_path(str(tmp_path / "t.py"))["lookup"](batch=1)
    assert config.all_kwargs() == TILES | options


def test_the_python_module_gives_an_added_config_only_to_its_own_shape(tmp_path):
    key = KernelKey("source", "H100", {}, own=ConfigTiming(row(1, 2).config, 1.0))
    write("python", tmp_path / "t.py", [replace(row(1, 8), kernel_key=key)])
    write("python", tmp_path / "t.py", [row(64, 4)])
    lookup, shape = runpy.run_path(str(tmp_path / "t.py"))["lookup"], row(1).shape
    assert [lookup(**shape | {"batch": n}).num_warps for n in (1, 2, 50)] == [8, 2, 4]


def test_the_python_module_calls_each_configs_own_hook(tmp_path):
    def zero(args):
        called.append(("zero", args["out"], args["B"]))

    def fill(args):
        called.append(("fill", args["out"], args["B"]))

    called = []
    configs = [{"B": 1}, {"B": 2, "pre_hook": "zero"}, {"B": 64, "pre_hook": "fill"}]
    rows = [TableRow(kernel="k", shape={"n": n}, config=c) for n, c in enumerate(configs, 1)]
    write("python", tmp_path / "t.py", rows)
    module = runpy.run_path(str(tmp_path / "t.py"))
    tuner = object.__new__(triton.runtime.Autotuner)
    tuner.configs = [
        triton.Config({"B": b}, pre_hook=h) for b, h in enumerate([None, zero, fill], 1)
    ]
    tuner.arg_names, tuner.fn = ["out"], SimpleNamespace(run=lambda out, B, **_: called.append(B))
    for n in (1, 2, 3):
        module["untuned"](tuner)[(1,)]("x", **module["lookup"](n=n).all_kwargs())
    assert called == [1, ("zero", "x", 2), 2, ("fill", "x", 64), 64]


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


@pytest.mark.parametrize(
    ("format", "old", "new", "cause"),
    [
        ("csv", "num_warps", "Num Warps", None),
        ("csv", "BLOCK_SIZE_M", "Block Size M", "'Block Size M' as the kernel does"),
        ("csv", ",16,32,", ",16 rows,32,", "BLOCK_SIZE_M is '16 rows'"),
        ("csv", "gather,1,", "gather,1.0,", None),
        ("json", '"gather"', '"gather\u00a0"', None),
        ("csv", "gather,1,", 'gather,"1,024",', "batch is '1,024'"),
        ("csv", "gather,1,", "Gather,1,", "spell it in one way"),
        ("json", '"batch": 1,', '"batch": "1",', "batch is '1'"),
        ("vllm", '"num_warps": 2', '"num_warps": "2"', "num_warps is '2'"),
        ("vllm", '"1":', '"1 024":', "has the key"),
    ],
)
def test_a_respelt_table_reads_the_same_or_is_refused(tmp_path, format, old, new, cause):
    write(format, path := tmp_path / FILES[format], [row(1, 2), row(2, 8)])
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
    if cause:
        with pytest.raises(InputError, match=cause):
            warps_held(format, path, [1, 2])
    else:
        write(format, path, [row(1, 4)], retuned=True)
        assert warps_held(format, path, [1, 2]) == {1: 4, 2: 8}


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    path = tmp_path / "t.json"
    square = [TableRow(kernel="k", shape={"m": m, "n": m}, config={"B": 1}) for m in (1, 2)]
    for format, rows, cause in [
        ("vllm", square, "set by m, n"),
        ("polar", square, "keyed by batch"),
        ("polar", [row(1), row(1, kernel="other")], "holds one kernel"),
        ("vllm", [row(1, 2, key="(1,)"), row(1, 4, key="(2,)")], "several winners"),
        ("polar", [row(1, waves_per_eu=2)], "no place for waves_per_eu"),
        ("polar", [row(1, ir_override="k.ttgir")], "no place for ir_override"),
        ("polar", [row(1, pre_hook="clear")], "pre_hook clear"),
        ("vllm", [row(1, pre_hook="clear")], "pre_hook clear"),
        ("csv", [row(1, MODE="256")], "MODE='256'"),
        ("json", [row(1, 2), row(1, 4)], "two autotuners"),
        *((format, [replace(row(1, T="fp32"), opaque=("T",))], "T=fp32") for format in FILES),
    ]:
        with pytest.raises(InputError, match=cause):
            write(format, path, rows)


@pytest.mark.parametrize("format", ["json", "csv", "python"])
def test_our_own_formats_give_back_the_whole_config(tmp_path, format):
    whole = row(1, pre_hook="clear", maxnreg=128, ir_override="k.ttgir", TILE=(1, 2), num_ctas=2)
    write(format, path := tmp_path / FILES[format], [whole])
    assert table(format, path, [whole]).held_rows()[0][0].config == whole.config


@every_format
def test_an_entry_of_another_digest_is_replaced_and_one_of_none_stays(tmp_path, format):
    path = tmp_path / FILES[format]
    write(format, path, [row(1, 2)])
    write(format, path, [replace(row(n, 2), digest="old") for n in (2, 3)], run="2")
    file, _ = write(format, path, [replace(row(n, 8), digest="new") for n in (1, 2)], run="3")
    assert warps_held(format, path, [1, 2, 3]) == {1: 2, 2: 8, 3: 2}
    assert "1 entries for other shapes are from before the kernel changed" in file.notes[0]
    held = table(format, path, [row(n) for n in (1, 2, 3)]).held_rows()
    assert [rows[0].digest for rows in held.values()] == ["", "new", "old"]


@every_format
def test_kernels_of_one_name_keep_their_own_winners(tmp_path, format):
    rows = [replace(row(1, 2), module="first"), replace(row(1, 8), module="second")]
    path = tmp_path if format == "polar" else tmp_path / FILES[format]
    write(format, path, rows)
    held = table(format, path, rows).held_rows()
    assert [[row.config["num_warps"] for row in rows] for rows in held.values()] == [[2], [8]]


def test_a_lookup_that_could_mean_two_winners_is_refused(tmp_path):
    rows = [replace(row(1, 2), module="a"), replace(row(1, 8), module="b")]
    rows += [row(1, 2, "other", "(1,)"), row(1, 4, "other", "(2,)")]
    write("python", tmp_path / "t.py", rows)
    lookup = runpy.run_path(str(tmp_path / "t.py"))["lookup"]
    assert (lookup("b.gather").num_warps, lookup("other", (2,)).num_warps) == (8, 4)
    with pytest.raises(KeyError, match=r"a\.gather, b\.gather"):
        lookup("gather")
    with pytest.raises(KeyError, match="name one of these keys"):
        lookup("other", batch=1)


@pytest.mark.parametrize("format", ["json", "csv", "python"])
def test_an_entry_that_names_no_module_is_not_doubled(tmp_path, format):
    write(format, path := tmp_path / FILES[format], [row(1, 2)])
    again = [replace(row(1, 8), module="first")]
    for retuned, warps in ((False, 2), (True, 8)):
        write(format, path, again, retuned=retuned, run="2")
        (held,) = table(format, path, again).held_rows()[0]
        assert held.config["num_warps"] == warps


@pytest.mark.parametrize(
    ("card", "name", "is_read"),
    [
        ("NVIDIA H200", "E=8,N=64,device_name=NVIDIA_H200_down", True),
        ("NVIDIA H200 NVL", "E=8,N=64,device_name=NVIDIA_H200,block_shape=[128, 128]_down", True),
        ("NVIDIA H200 NVL", "E=8,N=64,device_name=NVIDIA_H200_NVL", True),
        ("NVIDIA H200 NVL", "N=64,K=64,device_name=NVIDIA_H200,dtype=fp8_w8a8", False),
        ("NVIDIA H200", "E=8,N=64,device_name=NVIDIA_H200_NVL", False),
        ("NVIDIA GH200 480GB", "E=8,N=64,device_name=NVIDIA_H200", False),
        ("NVIDIA H20", "E=8,N=64,device_name=NVIDIA_H20-3e_down", False),
        ("AMD Instinct MI300X VF", "E=8,N=64,device_name=AMD_Instinct_MI300X", True),
        ("AMD Instinct MI250X/MI250", "E=8,N=64,device_name=AMD_Instinct_MI250X_MI250", True),
        ("NVIDIA B200", "lora_shrink,K=64,R=8,S=1,device=NVIDIA_H200", False),
    ],
)
def test_a_tables_name_is_read_as_the_servers_read_it(tmp_path, card, name, is_read):
    path = tmp_path / f"{name}.json"
    if is_read:
        write("vllm", path, [row(1)], Origin(device=card))
        assert list(json.loads(path.read_text())) == ["1"]
    else:
        with pytest.raises(InputError, match=card):
            write("vllm", path, [row(1)], Origin(device=card))


def test_null_and_nested_entries_stay_and_a_new_one_takes_their_form(tmp_path):
    before = {"triton_version": "3.8.0", "1": {"fc1": {"B": 1}, "fc2": {"B": 2}}, "2": None}
    (path := tmp_path / "t.json").write_text(json.dumps(before))
    (nested,), (null,) = table("vllm", path, [row(1), row(2)]).held_rows().values()
    assert (nested.config, null.config) == ({"fc1.B": 1, "fc2.B": 2}, None)
    (hints,) = nearest_winners(path, [Task("", row(2).shape)])
    assert [hint.config for hint in hints] == [{"B": 1}, {"B": 2}]

    write("vllm", path, [row(1), row(2), row(4)])
    config = TILES | {"num_warps": 4, "num_stages": 3}
    assert json.loads(path.read_text()) == before | {"4": {"fc1": config, "fc2": config}}
    (copy, _) = write("vllm", tmp_path / "copy.json", [nested])
    assert json.loads(copy.text) == {"1": before["1"]}
