"""Which cards a run takes inside a Slurm job, on a node that shows it all three."""

import os

import pytest

from mpconsole.core.devices.slots import slots_for
from mpconsole.core.errors import InputError
from support.engine import finished, start, values
from support.vendor_tools import NVIDIA, ROCM, install_tool, install_tt_smi

JOB = {"SLURM_JOB_ID": "41"}


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tool(tmp_path / "bin", "nvidia-smi", NVIDIA))


@pytest.mark.parametrize(
    ("env", "taken"),
    [
        ({}, "cpu"),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, "cpu"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "cuda:1"),
        ({"SLURM_JOB_GPUS": "0,2"}, "cuda:0,cuda:2"),
        ({"SLURM_JOB_GPUS": "0,2", "SLURM_STEP_GPUS": "2"}, "cuda:2"),
        ({"SLURM_STEP_GPUS": "2", "CUDA_VISIBLE_DEVICES": "0,1,2"}, "cuda:2"),
        ({"SLURM_STEP_GPUS": "2", "CUDA_VISIBLE_DEVICES": "0"}, "cpu"),
        ({"SLURM_STEP_GPUS": "4,5,6", "CUDA_VISIBLE_DEVICES": "0,1,2"}, "cuda:0,cuda:1,cuda:2"),
        ({"SLURM_STEP_GPUS": "1", "CUDA_VISIBLE_DEVICES": "MIG-a"}, "cuda:0"),
        ({"SLURM_GPUS_ON_NODE": "3"}, "cuda:0,cuda:1,cuda:2"),
        ({"SLURM_GPUS_ON_NODE": "1"}, "cpu"),
        ({"SLURM_CPUS_ON_NODE": str(os.cpu_count())}, "cuda:0,cuda:1,cuda:2"),
        ({"SLURM_CPUS_ON_NODE": str(os.cpu_count() - 1)}, "cpu"),
    ],
)
def test_a_job_takes_only_what_it_was_given(nvidia, env, taken):
    assert slots_for(None, JOB | env).slots[0].name == taken
    assert ",".join(slot.name for slot in slots_for("all", JOB | env).slots) == taken


def test_another_jobs_card_is_refused_by_name(nvidia):
    with pytest.raises(InputError, match=r"cuda:0 is hidden by Slurm.* job 41.*--gres.* cuda:1"):
        slots_for("0", JOB | {"SLURM_JOB_GPUS": "1"})
    assert "Slurm gave this job no card" in slots_for("all", JOB).warnings[0]


def test_a_test_that_opens_every_card_finds_only_the_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tool(tmp_path / "bin", "rocm-smi", ROCM))
    pins = slots_for(None, JOB | {"SLURM_JOB_GPUS": "1,3"}).slots[0].pins
    assert pins["ROCR_VISIBLE_DEVICES"] == "GPU-0000000000abc001,GPU-0000000000abc003"
    assert pins["HIP_VISIBLE_DEVICES"] == "0,1"
    monkeypatch.setenv("PATH", install_tt_smi(tmp_path / "bin"))
    pins = slots_for(None, JOB).slots[0].pins
    assert (pins["ROCR_VISIBLE_DEVICES"], pins["TT_VISIBLE_DEVICES"]) == ("", "")


@pytest.mark.parametrize(("given", "seen"), [("", "[]"), ("SLURM_STEP_GPUS=2", "[2]")])
def test_the_cards_of_the_shell_that_calls_srun_are_not_the_jobs(
    nvidia, tmp_path, monkeypatch, given, seen
):
    install_tool(tmp_path / "bin", "srun", then=f'exec env SLURM_JOB_ID=41 {given} "$@"')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    state = finished(start('echo result "[${CUDA_VISIBLE_DEVICES-all}]"', launcher="srun"))
    assert values(state) == [seen]
