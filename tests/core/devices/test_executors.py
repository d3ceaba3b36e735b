"""One contract for every executor, then what only a cluster does.

Each has three slots. Over ssh and the launcher, they are on a Python without our dependencies. The
cluster's are GPUs: one on its head, and two on a node that has neither our code nor the test's
private folder.
"""

import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from mpconsole.core.devices import locks
from mpconsole.core.devices.jobs import SCRATCH
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.runs import control
from support.cluster import ADDRESS, ray_cluster
from support.commands import document, refusal, wait_for
from support.engine import (
    HANG,
    JOBS_KIND,
    alive,
    by_point,
    finished,
    gate,
    kill_runner,
    lines,
    spec_file,
    until,
    values,
)
from support.hosts import bare_python, launcher, name_hosts
from support.vendor_tools import NVIDIA, install_tool, install_tt_smi

# A child, a grandchild that ignores SIGTERM, and a daemon that has left both group and parent.
FAMILY = f"""echo $$ >> pids
sh -c 'trap "" TERM; echo $$ >> pids; {HANG}' &
(setsid sh -c 'echo $$ >> pids; {HANG}' &)
"""


@dataclass
class Place:
    settings: dict
    one_slot: dict
    inside: tuple = ()

    def start(self, *steps, **settings):
        spec = spec_file(Path("spec.yaml"), *steps, **self.settings | settings)
        return control.open_run(document("run", spec, "--detach", inside=self.inside)["run"])


@pytest.fixture(scope="module")
def head_folder():
    """What is in here, the far node lacks."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def nodes(head_folder, tmp_path_factory):
    code = [CONFIGS.parent / name for name in ("core", "backends", "configs")]
    install_tool(tools := tmp_path_factory.mktemp("bin"), "nvidia-smi", NVIDIA)
    env = {"PATH": install_tt_smi(tools), "TT_VISIBLE_DEVICES": "2,3"}
    resources = {"TPU": 4, "fpga": 2, "TTNPU": 2}
    far = {"resources": resources, "lacking": [*code, JOBS_KIND, head_folder]}
    with ray_cluster() as cluster:
        cluster.add_node("head", gpus=1)
        yield cluster, lambda: cluster.add_node("far", gpus=2, env=env, **far)


@pytest.fixture
def cluster(nodes):
    cluster, add_far_node = nodes
    if "far" not in cluster.nodes:
        add_far_node()
    return cluster


@pytest.fixture
def ray(cluster):
    return Place({"ray": ADDRESS}, {"devices": "gpu*1"}, cluster.inside)


@pytest.fixture
def local():
    return Place({"devices": "0-2"}, {"devices": "0"})


@pytest.fixture
def ssh(ssh_config):
    python = bare_python()
    name_hosts(a={"devices": 0, "python": python}, b={"devices": [0, 1], "python": python})
    return Place({"hosts": "a,b"}, {"hosts": "a"})


@pytest.fixture
def launched(private_home):
    name_hosts(box={"launcher": launcher(private_home), "python": bare_python(), "devices": "0-2"})
    return Place({"hosts": "box"}, {"devices": "0"})


@pytest.fixture(params=["local", "ssh", "launched", "ray"])
def place(request):
    return request.getfixturevalue(request.param)


def test_outcomes_files_and_warm_workers(place, tmp_path):
    flood = r"head -c 9000000 /dev/zero | tr '\0' .; printf '\377\033[2J\r\nresult late\n'"
    files = f"cd {SCRATCH}; mkdir out; head -c 9000000 /dev/zero > out/big; : > out/empty"
    steps = {
        "input": {"script": f"echo result $(cat {SCRATCH}/a/b) $WORD", "inputs": {"a/b": "é"}},
        "files": f"{files}; echo result written",
        "flood": flood,
        "no terminal": "cat; [ -t 1 ] || echo result $PYTHONUNBUFFERED",
        "crash": "echo 'RuntimeError: hung card'; echo bye; exit 3",
        "signal": "kill -9 $$",
        "silent": "true",
        "hang": {"script": HANG, "timeout": 1},
        "teardown": f"echo > {SCRATCH}/kept; echo result early; {HANG}",
        "too wide": {"script": "true", "slots": 4},
        "cold": {"request": {"say": "first", "progress": [2, 2]}},
        "refused": {"request": {"refuse": "no such model"}},
        "warm": {"request": {"say": "second"}},
        "raised": {"request": {"raise": "illegal address"}},
        "died": {"request": {"exit": 7}},
        "stuck": {"request": {"sleep": 600}, "timeout": 1},
        "fresh": {"request": {}},
    }
    state = finished(place.start(*steps.values(), env={"WORD": "w"}, linger=1, **place.one_slot))
    trials = dict(zip(steps, by_point(state), strict=True))
    results = {name: trial.result for name, trial in trials.items() if trial.measured}

    assert {name: results[name] for name in ("input", "files", "flood", "teardown")} == {
        "input": {"value": "é w", "files": {"a/b": 2}},
        "files": {"value": "written", "files": {"out/big": 9_000_000, "out/empty": 0}},
        "flood": {"value": "late", "files": {}},
        "teardown": {"value": "early", "files": {"kept": 1}},
    }
    assert results["no terminal"]["value"] == "1"
    failures = {name: (t.outcome, t.detail) for name, t in trials.items() if not t.measured}
    assert failures.pop("hang")[0] == failures.pop("stuck")[0] == "timed_out"
    assert failures == {
        "crash": ("crashed", "exit code 3: RuntimeError: hung card"),
        "signal": ("crashed", "killed by signal 9 (Killed)"),
        "silent": ("no_result", "it printed no result"),
        "too wide": ("no_result", "it needs 4 devices on one host, and has 1"),
        "refused": ("crashed", "no such model"),
        "raised": ("crashed", "RuntimeError: illegal address"),
        "died": ("crashed", "exit code 7"),
    }
    cold, warm, fresh = (results[name]["value"]["pid"] for name in ("cold", "warm", "fresh"))
    assert cold == warm != fresh
    assert state.folder.log(trials["warm"].job).read_text() == "second\n"
    assert state.folder.log(trials["flood"].job).stat().st_size == 9_000_019
    assert state.stages["counting"].done == 2
    assert not alive(fresh)


def test_slots_work_at_once_are_never_shared_and_come_together(place, tmp_path):
    claim = 'for id in $(echo $CUDA_VISIBLE_DEVICES | tr , " "); do mkdir on$NODE$id || exit; done'
    release = claim.replace("mkdir", "rmdir")
    meet = "echo >> met; until [ $(wc -l < met) -ge 3 ]; do sleep 0.05; done"
    script = f"{claim}; {meet}; {release}; echo result $NODE $CUDA_VISIBLE_DEVICES"
    state = finished(place.start(*[script] * 3, {"script": script, "slots": 2}, script))
    *first, wide, last = values(state)
    assert len(set(first)) == len({trial.device for trial in by_point(state)[:3]}) == 3
    assert len(wide.split(",")) == 2
    assert last is not None


def test_output_is_live_and_a_timeout_or_a_cancel_ends_the_whole_family(place, tmp_path):
    stuck = f"{FAMILY} until [ $(wc -l < pids) -ge 3 ]; do sleep 0.05; done; echo result 1; {HANG}"
    state = place.start(stuck, f"echo alive; {FAMILY} {HANG}", linger=0.1, **place.one_slot)
    pids = lines(tmp_path / "pids", 6)
    assert list(map(alive, pids)) == [False] * 3 + [True] * 3
    until(state, lambda: state.running and state.latest_log.read_text() == "alive\n")
    control.cancel(state)
    assert state.status == "cancelled"
    assert not any(map(alive, pids))


def test_a_killed_runner_leaves_nothing_and_resume_repeats_nothing(place, tmp_path):
    counted = "echo $0 >> ran; echo result $0"
    state = place.start(counted, f"[ -e go ] || {{ {FAMILY} {HANG}; }}; {counted}")
    pids = lines(tmp_path / "pids", 3)
    until(state, lambda: state.trials)
    kill_runner(state)
    if "devices" in place.settings:  # other hosts see to it themselves
        control.refresh(state)
    wait_for(lambda: not any(map(alive, pids)))
    (tmp_path / "go").touch()
    assert document("resume", state.id, inside=place.inside)["status"] == "done"
    assert lines(tmp_path / "ran") == ["0", "1"]


def test_what_a_node_lacks_travels_to_it(ray, head_folder, monkeypatch):
    work = head_folder / "project"
    (work / "model").mkdir(parents=True)
    (work / "model" / "weights").write_bytes(os.urandom(9_000_000))
    (work / "model" / ".env").write_text("stays at home")
    (work / "elsewhere").mkdir()
    (work / "elsewhere" / "more").write_text("four")
    (work / "model" / "linked").symlink_to(work / "elsewhere")
    (work / "tool").write_text("#!/bin/sh\nfind $1 -type f | xargs cat | wc -c\n")
    (work / "tool").chmod(0o755)
    monkeypatch.chdir(work)
    (head_folder / "env").symlink_to(sys.prefix)
    ray.inside = (*ray.inside, str(head_folder / "env" / "bin" / "python"))
    script = f"echo result $NODE $(./tool {work}/model) $MPCONSOLE_DEVICE $PJRT_DEVICE"
    attached = {"script": script, "attachments": [str(work / "tool"), str(work / "model")]}
    state = finished(ray.start(attached, {"request": {}}, devices="tpu"))
    said, reply = values(state)
    assert said == "far 9000004 0,1,2,3 TPU"
    assert reply["serving"].endswith("/code/mpconsole/backends/serving.py")
    assert reply["python"].startswith(sys.prefix)
    slot_folder = Path(reply["serving"].partition("/code/")[0])
    wait_for(lambda: not slot_folder.exists())


def test_a_named_resource_gives_numbered_slots_and_other_runs_queue(ray, tmp_path):
    script = f"echo >> began; {gate('go')}; echo result $MPCONSOLE_DEVICE"
    first = ray.start(script, script, devices="FPGA")
    lines(tmp_path / "began", 2)
    second = ray.start(script, devices="fpga")
    until(second, lambda: second.reason)
    assert (second.status, second.reason) == ("queued", "waiting for 1 fpga on the Ray cluster")
    os.kill(second.owner.pid, signal.SIGTERM)
    assert finished(second).status == "cancelled"
    (tmp_path / "go").touch()
    assert sorted(values(finished(first))) == ["0", "1"]


def test_a_node_waits_for_a_card_that_a_run_without_ray_holds(ray, cluster, monkeypatch):
    monkeypatch.setenv("MPCONSOLE_LOCKS", cluster.locks)
    (held,) = locks.try_lock(["GPU-bbbb2222-0000"], locks.Holder("ann", "7")).values()
    try:
        state = ray.start({"script": "echo result 1", "slots": 2})
        until(state, lambda: state.reason.endswith("gpu:0,1, held by run 7 of ann"))
    finally:
        os.close(held)
    (trial,) = finished(state).trials
    assert (trial.measured, trial.hardware) == (True, "NVIDIA H100 80GB HBM3")


def test_a_node_pins_locks_and_resets_all_the_cards_of_a_job(ray, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("MPCONSOLE_LOCKS", cluster.locks)
    script = f"echo >> began; {gate('go')}; echo result $TT_VISIBLE_DEVICES; exit 1"
    step = {"script": script, "slots": 2}
    state = ray.start(step, devices="tt", reset_command="tt-smi -r {device}")
    lines(tmp_path / "began", 1)
    held = [bool(locks.holder_of(f"tt:{number}")) for number in range(4)]
    (tmp_path / "go").touch()
    assert (values(finished(state)), held) == (["2,3"], [False, False, True, True])
    assert lines(tmp_path / "was-reset") == ["0000:c1:00.0 0000:c2:00.0"]


def test_an_unreachable_cluster_is_one_line(ray, tmp_path):
    spec = spec_file(tmp_path / "spec.yaml", "true", ray="127.0.0.1:9")
    line = refusal("run", spec, inside=ray.inside)
    assert "no Ray cluster at 127.0.0.1:9 (Connection refused)" in line
    assert document("runs") == []


def test_a_lost_nodes_trials_run_elsewhere_and_give_the_local_table(cluster, tmp_path):
    (tmp_path / "kernel.sh").write_text(
        f"""[ "$NODE" = far ] && {{ echo $1 >> stranded; {HANG}; }}
        {gate("go")}
        echo "Triton autotuning for function kernel finished after 0.1s;" \\
            "best config selected: BLOCK: $(($1 * 16)), num_warps: 4;"
        """
    )
    tune = ("tune", "--command", "sh kernel.sh {m}", "--grid", "m=1..6", "--retries", 0)
    run = document(*tune, "--ray", ADDRESS, "--detach", inside=cluster.inside)["run"]
    lines(tmp_path / "stranded", 2)
    cluster.kill_node("far")
    (tmp_path / "go").touch()
    state = finished(control.open_run(run))

    assert list(state.failures.values()) == ["its host was lost"] * 2
    assert [(trial.measured, trial.attempts) for trial in state.trials] == [(True, 1)] * 6
    table = document("show", run)["table"]
    assert [row["config"]["BLOCK"] for row in table] == [16, 32, 48, 64, 80, 96]
    assert table == document(*tune, "--devices", "cpu*3")["table"]
