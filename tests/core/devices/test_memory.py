"""Memory limits in made-up cgroup trees, as Slurm, systemd and containers lay them out."""

from types import SimpleNamespace

import pytest

from mpconsole.core.devices import memory

GB = 10**9
V2 = "30 24 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "40 36 0:36 {root} {mount} rw,relatime - cgroup cgroup rw,memory\n"
OTHER = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"


@pytest.fixture
def limits(tmp_path, monkeypatch):
    host = SimpleNamespace(total=500 * GB, available=400 * GB)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)

    def within(cgroup, mount, files, root="/"):
        (tmp_path / "cgroup").write_text(cgroup + "\n")
        (tmp_path / "mountinfo").write_text(OTHER + mount.format(root=root, mount=tmp_path / "fs"))
        for name, text in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{text}\n")
        return memory.host_bytes() / GB, memory.usable_host_memory(share=1) / GB

    return within


def test_a_slurm_jobs_limit_is_above_the_processs_own_cgroup(limits):
    files = {
        "slurm/job_7/memory.max": 16 * GB,
        "slurm/job_7/memory.stat": f"anon {3 * GB}\nfile {9 * GB}\nshmem {GB}\nanon_thp {GB}",
        "slurm/job_7/step_0/task_0/memory.max": "max",
        "slurm/job_8/memory.max": GB,
    }
    assert limits("0::/slurm/job_7/step_0/task_0", V2, files) == (16, 12)


def test_a_wider_limit_that_others_have_filled_leaves_less(limits):
    files = {
        "user.slice/memory.max": 64 * GB,
        "user.slice/memory.stat": f"anon {62 * GB}",
        "user.slice/mine.scope/memory.max": "max",
        "user.slice/mine.scope/memory.high": 8 * GB,
    }
    assert limits("0::/user.slice/mine.scope", V2, files) == (8, 2)


def test_version_1(limits):
    files = {
        "memory.limit_in_bytes": 9223372036854771712,
        "slurm/job_7/memory.limit_in_bytes": 4 * GB,
        "slurm/job_7/memory.stat": f"rss 5\ntotal_rss {GB}\ntotal_rss_huge {GB}",
    }
    assert limits("5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0\n0::/", V1, files) == (4, 3)


@pytest.mark.parametrize(
    ("cgroup", "root"), [("/", "/"), ("/docker/abc", "/docker/abc"), ("/", "/docker/abc")]
)
def test_a_container_has_its_own_cgroup_mounted_as_the_root(limits, cgroup, root):
    assert limits(f"0::{cgroup}", V2, {"memory.max": 2 * GB}, root) == (2, 2)


def test_no_limit(limits):
    assert limits("0::/", V2, {}) == (500, 400)
