"""What real children see of the cards, and what `doctor` says meanwhile."""

import subprocess
import sys

import pytest

from support.commands import document, mpconsole, refusal
from support.engine import finished, gate, lines, spec_file, start, values
from support.vendor_tools import NVIDIA, ROCM, install_tool, install_tt_smi


def test_each_child_sees_its_own_card_and_doctor_names_the_holder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tool(tmp_path / "bin", "nvidia-smi", NVIDIA))
    script = f"echo >> began; {gate('go')}; echo result $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"
    state = start(script, script, devices="cuda", env={"CUDA_VISIBLE_DEVICES": "1,2"})
    lines(tmp_path / "began", 2)

    report = document("doctor")
    holders = [device["holder"] and device["holder"]["run"] for device in report["devices"][:3]]
    assert holders == [None, state.id, state.id]
    sections = {"host", "devices", "versions", "llama_cpp", "disk", "terminal", "problems"}
    assert set(report) == sections
    assert (report["terminal"]["interactive"], report["disk"]["free"] > 0) == (False, True)
    _, busy, held, *_ = mpconsole("doctor").stdout.splitlines()
    assert busy.split()[-8:] == ["97", "%", "42.9", "GB", "of", "85.5", "GB", "nobody"]
    assert f"run {state.id} of " in held

    (tmp_path / "go").touch()
    state = finished(state)
    assert values(state) == ["1 PCI_BUS_ID", "2 PCI_BUS_ID"]
    assert {trial.hardware for trial in state.trials} == {"NVIDIA H100 80GB HBM3", "NVIDIA GB10"}


def test_an_amd_card_is_pinned_by_its_uuid(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tool(tmp_path / "bin", "rocm-smi", ROCM))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    script = "echo result $HIP_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES $MPCONSOLE_DEVICE"
    assert values(finished(start(script, devices="rocm:3"))) == ["0 GPU-0000000000abc003 3"]


@pytest.mark.parametrize("reset", ["tt-smi -r {device}", "tt-smi -r"])
@pytest.mark.parametrize("devices", ["all", None])
def test_a_job_on_several_cards_gets_and_resets_just_those(tmp_path, monkeypatch, reset, devices):
    monkeypatch.setenv("PATH", install_tt_smi(tmp_path / "bin"))
    monkeypatch.setenv("TT_VISIBLE_DEVICES", "2,3")
    step = {"script": "echo result $TT_VISIBLE_DEVICES; exit 1", "slots": 2 if devices else 1}
    state = finished(start(step, devices=devices, reset_command=reset))
    visible = "0000:c1:00.0,0000:c2:00.0" if devices else "2,3"
    assert (values(state), state.trials[0].device) == ([visible], "tt:2,tt:3")
    assert lines(tmp_path / "was-reset") == ["0000:c1:00.0 0000:c2:00.0"]


def test_jobs_of_two_cards_share_four_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tt_smi(tmp_path / "bin"))
    meet = "echo >> met; until [ $(wc -l < met) -ge 2 ]; do sleep 0.05; done"
    step = {"script": f"{meet}; echo result $MPCONSOLE_DEVICE", "slots": 2}
    assert values(finished(start(step, step, devices="tt"))) == ["0,1", "2,3"]


def test_the_cpu_hides_the_gpus():
    script = 'echo result "[${CUDA_VISIBLE_DEVICES-unset}]" $MPCONSOLE_DEVICE'
    assert values(finished(start(script, script, devices="cpu*2"))) == ["[] 0", "[] 1"]


def test_a_mistyped_device_makes_no_run(tmp_path):
    spec = spec_file(tmp_path / "spec.yaml", "true", devices="cdua:0")
    assert "cannot read the device 'cdua:0'" in refusal("run", spec)
    assert document("runs") == []


def test_doctor_names_folders_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with monkeypatch.context() as patch:
        for variable in ("MPCONSOLE_HOME", "MPCONSOLE_LOCKS"):
            patch.setenv(variable, str(tmp_path / "file" / "folder"))
        *_, home, locks = document("doctor")["problems"]
    assert home.endswith("file is not a folder; MPCONSOLE_HOME names another folder")
    assert "MPCONSOLE_LOCKS" in locks


def test_doctor_loads_no_heavy_library():
    code = (
        "import sys; from mpconsole.tui.cli.doctor import doctor;"
        "doctor.main(['--json'], standalone_mode=False);"
        "assert not {'torch', 'transformers', 'triton', 'ray', 'textual'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
