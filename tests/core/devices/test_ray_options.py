"""What `--ray` does that needs no cluster."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mpconsole.core.devices.jobs import SCRATCH, Job
from mpconsole.core.devices.remote.ray_options import (
    check_cluster,
    choose_resource,
    ray_address,
    read_demand,
)
from mpconsole.core.errors import InputError
from support.commands import wait_for

BOOTSTRAP = "mpconsole.core.devices.remote.bootstrap"
CPU_NODE = {"CPU": 8.0, "memory": 1e9, "node:10.0.0.1": 1.0}


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("head", "head:6379"),
        (" Head:7000 ", "head:7000"),
        ("ray://head", "ray://head:10001"),
        ("[::1]:6380", "[::1]:6380"),
        ("AUTO", "auto"),
    ],
)
def test_addresses(typed, address):
    assert ray_address(typed) == address


@pytest.mark.parametrize("typed", ["", "http://head:8265", "head:port", "head:99999"])
def test_what_is_no_address(typed):
    with pytest.raises(InputError, match="HOST:PORT"):
        ray_address(typed)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install ray"):
        check_cluster("auto")


@pytest.mark.parametrize(
    ("typed", "node", "slot", "most"),
    [
        (None, {}, ("CPU", 1), None),
        (None, {"GPU": 8, "TPU": 4}, ("GPU", 1), None),
        ("all", {"TPU": 8}, ("TPU", 4), None),
        ("tpu", {"TPU": 1}, ("TPU", 1), None),
        ("tpu=1*3", {"TPU": 4}, ("TPU", 1), 3),
        ("cpu,cpu", {"GPU": 8}, ("CPU", 1), 2),
        ("cuda*4", {"GPU": 8}, ("GPU", 1), 4),
        ("tt", {"TTNPU": 2}, ("TTNPU", 1), None),
        ("N300", {"n300": 2}, ("n300", 1), None),
    ],
)
def test_slots_follow_a_resource(typed, node, slot, most):
    demand = read_demand(typed)
    chosen = choose_resource(demand, [CPU_NODE, node])
    assert ((chosen.resource, chosen.units), demand.most) == (slot, most)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [("0,1", "names a resource"), ("fpga", "choose from CPU$"), ("cpu=9", "the most is 8")],
)
def test_resources_that_cannot_be_had(typed, cause):
    with pytest.raises(InputError, match=cause):
        choose_resource(read_demand(typed), [CPU_NODE])


def test_only_whole_paths_are_rewritten():
    argv = ("/a/é/k.py:name", "--in=/a/é", "/a/é2", "/mnt/a/é", f"{SCRATCH}/out")
    job = Job(label="", argv=argv, request={"paths": ["/a/é/b"]})
    moved = job.rewritten({"/a/é": '/n"ew', "/a/é/b": "/own", SCRATCH: "/s"})
    assert moved.argv == ('/n"ew/k.py:name', '--in=/n"ew', "/a/é2", "/mnt/a/é", "/s/out")
    assert moved.request == {"paths": ["/own"]}


def test_a_slot_that_is_killed_before_its_code_arrives_leaves_no_folder(tmp_path):
    script = f"import {BOOTSTRAP} as b; print(b._watched_folder(), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as actor:
        folder = Path(actor.stdout.readline().strip())
        assert folder.parent == tmp_path
        assert folder.is_dir()
        actor.kill()
    wait_for(lambda: not folder.exists())
