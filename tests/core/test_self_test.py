from mpconsole.core.self_test import SelfTest
from support.commands import document
from support.vendor_tools import NVIDIA, hide_real_cards, install_tool


def test_every_path_passes_on_the_cpu_and_leaves_no_run():
    report = document("doctor", "--self-test", "--devices", "cpu")
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["passed"], report["card"]) == (True, None)
    assert {check["passed"] for check in checks.values()} == {True}
    assert {"streaming", "rounding", "steered program", "all_reduce bfloat16"} <= checks.keys()
    assert checks["gather kernels"]["figures"].endswith("interpreted")
    assert document("runs") == []


def test_a_card_that_torch_cannot_use_fails(tmp_path, monkeypatch):
    hide_real_cards(monkeypatch, tmp_path / "path")
    monkeypatch.setenv("PATH", install_tool(tmp_path / "bin", "nvidia-smi", NVIDIA))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aaaa1111-0000")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # so that it is put back
    (only,) = SelfTest(tmp_path, None).checks()
    assert not only.passed and "cannot use this host's NVIDIA H100" in only.figures
