"""Users' own benchmarks, under an interpreter of their own."""

import importlib.util
import json
import shutil
import sys
import venv
from pathlib import Path

import pytest

import support
from mpconsole.backends.bench.user_function import xla_output
from support.commands import document
from support.sweeps import entry, read_table, write_sweep

MODULE = """
import importlib.util, os, pathlib

def plain(n, dtype, num_runs, trace_dir):
    dump = os.environ["XLA_FLAGS"].partition("--xla_dump_to=")[2].strip("'")
    if n == 1:
        pathlib.Path(dump, "module_0.jit_f.after_optimizations.txt").write_text("hlo")
    pathlib.Path(trace_dir, "trace.txt").write_text(str(n))
    seen = {"flags": os.environ["XLA_FLAGS"].split()[0], "trace": trace_dir, "runs": num_runs}
    seen["has_mpconsole"] = bool(importlib.util.find_spec("mpconsole"))
    return {"seen": seen, "ici_average_time_ms_list": [1.0, 3.0], "not_asked_for": 0}

def plain_calculate_metrics(n, dtype, seen, ici_average_time_ms_list, xla_output):
    metadata = {"inner": seen, "xla_output": xla_output, "formula": "=1+1", "status": "mine"}
    return metadata, {"ici_average_time_ms_list": ici_average_time_ms_list, "odd": float("nan")}

def warmed(trace_dir, warmup_tries):
    return {"warmups": warmup_tries, "trace": trace_dir}

def careless(trace_dir):
    return 5
"""


def test_in_an_environment_without_mpconsole(tmp_path, private_home):
    venv.create(tmp_path / "env", symlinks=True)
    folder = tmp_path / "my sweeps é"
    folder.mkdir()
    (folder / "timing.py").write_text(MODULE)  # named as one of the worker's neighbours is
    names = private_home / "config" / "mpconsole" / "benchmarks.yaml"
    names.parent.mkdir(parents=True)
    names.write_text("mine: timing.plain")
    folders = dict.fromkeys(("csv_path", "trace_dir", "xla_dump_dir", "xlml_metrics_dir"), "out")
    sweep = write_sweep(
        folder,
        entry("mine", {"n": [1, 2], "dtype": "float8"}, num_runs=3, warmup_tries=2, **folders),
        entry("timing.warmed", {}, warmup_tries=2),
        entry("timing.careless", {}),
        entry("absent.function", {}),
    )
    options = ("--python", "env/bin/python", "--env", "XLA_FLAGS=--mine", "--retries", 0)

    run = document("bench", "--config", sweep, *options, cwd=tmp_path, code=1)

    first, second = read_table(out := tmp_path / "out")
    assert (first["has_mpconsole"], first["dtype"], first["runs"]) == ("False", "float8", "3")
    assert (first["flags"], first["formula"]) == ("'--mine", "'=1+1")
    assert (first["status"], first["mpconsole_status"]) == ("mine", "measured")
    assert first["ici_average_time_ms_list"] == "[1.0, 3.0]"
    assert first["ici_average_time_ms_p50"] == "2.0"
    dump = Path(json.loads(first["xla_output"])["after_optimizations_path"])
    assert (dump.read_text(), dump.is_relative_to(out), second["xla_output"]) == ("hlo", True, "")
    assert second["trace"] == str(out / "benchmark_1")
    assert (out / "benchmark_1" / "trace.txt").read_text() == "2"
    for line in (out / "metrics_report.jsonl").read_text().splitlines():
        report = json.loads(line, parse_constant=pytest.fail)
        assert all(isinstance(value, str) for value in report["dimensions"].values())
    (warmed,), (careless,), (absent,) = (entry["results"] for entry in run["benchmarks"][1:])
    assert (warmed["warmups"], warmed["trace"]) == (2, None)
    assert "careless must return a dict" in careless["reason"]
    assert "No module named 'absent'" in absent["reason"]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_a_jax_benchmark(tmp_path):
    shutil.copy(Path(next(iter(support.__path__)), "jax_matmul.py"), tmp_path)
    case = {"size": 32, "dtype": ["bfloat16", "float32"]}
    sweep = write_sweep(tmp_path, entry("jax_matmul.matmul", case, num_runs=2, warmup_tries=1))
    options = ("--python", sys.executable, "--env", "JAX_PLATFORMS=cpu", "--output_path", "out")

    document("bench", "--config", sweep, *options, cwd=tmp_path)

    rows = read_table(out := tmp_path / "out" / "jax_matmul.matmul")
    assert [(row["dtype"], row["itemsize"]) for row in rows] == [
        ("bfloat16", "2"),
        ("float32", "4"),
    ]
    for row, element in zip(rows, ("bf16[32,32]", "f32[32,32]"), strict=True):
        facts = json.loads(row["xla_output"])
        assert Path(facts["after_optimizations_path"]).is_relative_to(out / "hlo_graphs")
        assert (facts["hlo_input_shape"], facts["hlo_output_shape"]) == (
            f"{element}, {element}",
            element,
        )
        assert list((out / "trace" / f"benchmark_{row['case']}").rglob("*.xplane.pb"))


GATHER = """
import json
import jax, numpy as np
from jax.sharding import Mesh, PartitionSpec as P

def all_gather_benchmark(axis, trace_dir):
    assert trace_dir
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    def f(x):
        return jax.lax.all_gather(x, axis, tiled=True)
    jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))(np.ones(3))
    return {}

def all_gather_benchmark_calculate_metrics(xla_output):
    facts = json.loads(xla_output)
    return facts | {"quoted": json.dumps(facts["hlo_output_shape"])}, {}
"""


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_a_mapped_collective_learns_its_groups_though_no_dump_is_kept(tmp_path):
    (tmp_path / "Ironwood" / "src").mkdir(parents=True)
    (tmp_path / "Ironwood" / "src" / "benchmark_collectives.py").write_text(GATHER)
    sweep = write_sweep(tmp_path, entry("all_gather", {"axis": ["x", "y"]}, csv_path="out"))
    env = ("--env", "JAX_PLATFORMS=cpu", "--env", "JAX_NUM_CPU_DEVICES=4")

    document("bench", "--config", sweep, "--map", "ironwood", *env, cwd=tmp_path)

    assert [(r["hlo_replica_groups"], r["quoted"]) for r in read_table(tmp_path / "out")] == [
        ("{{0,2},{1,3}}", "f32[6]"),
        ("{{0,1},{2,3}}", "f32[6]"),
    ]


@pytest.mark.parametrize(
    ("written", "groups", "first"),
    [
        ("{{0,2},{1,3}}", "{{0,2},{1,3}}", [0, 2]),
        ("[2,2]<=[4]", "{{0,1},{2,3}}", [0, 1]),
        ("[2,4]<=[2,2,2]T(1,0,2)", "{{0,1,4,5},{2,3,6,7}}", [0, 1, 4, 5]),
        ("{}", None, None),
    ],
)
def test_a_tpus_dump(tmp_path, written, groups, first):
    (tmp_path / "module_0007.jit_f.cl_1.after_optimizations.txt").write_text(
        "HloModule jit_f, entry_computation_layout={(bf16[4,8]{1,0:T(8,128)(2,1)})->"
        f"bf16[8,8]{{1,0:T(8,128)(2,1)}}}}, num_partitions=4\nreplica_groups={written}, a"
    )
    (tmp_path / "module_0009.jit_ones.cl_1.after_optimizations.txt").write_text("")
    _, *facts = json.loads(xla_output(tmp_path)).values()
    assert facts == ["bf16[4,8]", "bf16[8,8]", groups, first]
