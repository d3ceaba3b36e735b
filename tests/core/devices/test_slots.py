"""Finding cards with stand-ins for the vendors' tools, and reading `--devices`."""

import json
import os
from pathlib import Path

import msgspec
import pytest

from mpconsole.core.devices import cards, locks, machine
from mpconsole.core.devices.host import host_status, with_holders
from mpconsole.core.devices.slots import slots_for
from mpconsole.core.devices.vendors import device_config
from mpconsole.core.errors import InputError
from support.commands import wait_for
from support.engine import alive
from support.vendor_tools import (
    AMD_CARDS,
    NVIDIA,
    ROCM,
    TENSTORRENT,
    install_tool,
    install_tt_smi,
)

MIB = 1 << 20


@pytest.fixture(autouse=True)
def tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(machine, "glob", lambda pattern: [])
    monkeypatch.setenv("MPCONSOLE_TOOL_TIMEOUT", "120")
    return lambda *arguments, **options: install_tool(tmp_path / "bin", *arguments, **options)


def names(devices, **env):
    return [slot.name for slot in slots_for(devices, env).slots]


def rows():
    return [(d.name, d.model, d.load, d.memory_used, d.memory_total) for d in host_status().devices]


def test_nvidia_cards(tool):
    tool("nvidia-smi", NVIDIA)
    assert rows() == [
        ("cuda:0", "NVIDIA H100 80GB HBM3", 97, 40960 * MIB, 81559 * MIB),
        ("cuda:1", "NVIDIA H100 80GB HBM3", 0, MIB, 81559 * MIB),
        ("cuda:2", "NVIDIA GB10", None, None, None),
    ]


def test_amd_cards_by_rocm_smi(tool):
    tool("rocm-smi", ROCM)
    assert rows()[3:] == [("rocm:3", "AMD Instinct MI300X", 30, 297771008, 206141652992)]


@pytest.mark.parametrize("document", [AMD_CARDS, {"gpu_data": AMD_CARDS}])
def test_amd_cards_by_amd_smi_where_rocm_smi_fails(tool, document):
    tool("rocm-smi", then="exit 1")
    tool("amd-smi", json.dumps(document, indent=4))
    assert rows() == [
        ("rocm:0", "AMD GPU", 42, 100 * MIB, 16368 * MIB),
        ("rocm:1", "AMD GPU", None, None, 16368 * MIB),
    ]
    assert host_status().problems == []


def test_tenstorrent_cards_are_numbered_by_bus_and_asked_for_once(tool):
    tool("tt-smi", TENSTORRENT)
    expected = [("tt:0", "n300 L", None, None, None), ("tt:1", "n150 L", None, None, None)]
    assert rows() == expected
    tool("tt-smi", then="exit 1")
    assert rows() == expected
    assert names("/dev/tenstorrent/1") == names("TT:1") == names("1") == ["tt:1"]
    assert names("all", TT_VISIBLE_DEVICES="0000:ca:00.0") == ["tt:1"]


@pytest.mark.parametrize("listed", ["2,3", "3,2,3", "0000:c", "c1:00.0,3"])
def test_tt_smi_is_not_filtered_twice_and_locks_name_the_hosts_cards(tmp_path, monkeypatch, listed):
    install_tt_smi(tmp_path / "bin")
    monkeypatch.setenv("TT_VISIBLE_DEVICES", listed)
    found = slots_for("all", os.environ)
    assert [(slot.id, *slot.locks) for slot in found.slots] == [
        ("0000:c1:00.0", "tt:2"),
        ("0000:c2:00.0", "tt:3"),
    ]
    assert list(slots_for(None, os.environ).slots[0].locks) == ["tt:2", "tt:3"]
    assert found.warnings == []


def test_no_tool_is_told_which_cards_are_hidden(tool, monkeypatch):
    tool("rocm-smi", ROCM, then='[ -z "$ROCR_VISIBLE_DEVICES$HIP_VISIBLE_DEVICES" ]')
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert names("all", **os.environ) == ["rocm:3"]


@pytest.mark.parametrize(
    ("addresses", "pinned_as"),
    [(("0000:c1:00.0", "0000:01:00.0"), "0000:c1:00.0"), (("0000:01:00.0", "0000:c1:00.0"), "1")],
)
def test_a_tenstorrent_card_goes_by_number_only_where_every_runtime_agrees(
    tmp_path, monkeypatch, addresses, pinned_as
):
    for node, address in enumerate(addresses):
        (tmp_path / str(node)).symlink_to(tmp_path / address)
    vendors = device_config().vendors
    linked = msgspec.structs.replace(vendors["tt"], node_address=f"{tmp_path}/{{node}}")
    monkeypatch.setitem(vendors, "tt", linked)
    monkeypatch.setattr(machine, "glob", lambda pattern: ["0", "1"] if pattern else [])
    (slot,) = slots_for("all", {"TT_VISIBLE_DEVICES": "0000:c1:00.0"}).slots
    assert (slot.name, slot.id, slot.number) == ("tt:1", pinned_as, "1")


def test_tenstorrent_cards_without_their_tool(monkeypatch):
    monkeypatch.setattr(
        machine, "glob", lambda pattern: ["3", "6"] if "tenstorrent" in pattern else []
    )
    assert names("all") == ["tt:0", "tt:1"]


@pytest.mark.parametrize(
    ("typed", "numbers"),
    [
        *((typed, [0, 1, 2]) for typed in ("all", "ALL", "gpu", "cuda", "cuda:*", "0-2", "0..2")),
        *((typed, [0, 1]) for typed in ("0,1", " 0, 1 ", "0 1", "[0, 1]", "0;1,", "cuda:0,1")),
        *((typed, [1]) for typed in ("1", "cuda:1", "CUDA1", "gpu:1", "nvidia:1", "'cuda:1'")),
        ("cuda:1 - 2", [1, 2]),
        ("2,0", [2, 0]),
    ],
)
def test_spellings(tool, typed, numbers):
    tool("nvidia-smi", NVIDIA)
    assert names(typed) == [f"cuda:{number}" for number in numbers]


@pytest.mark.parametrize("typed", ["cpu*3", "cpu,cpu,cpu", "CPUx3", "3*cpu"])
def test_cpu_slots(typed):
    assert names(typed) == ["cpu:0", "cpu:1", "cpu:2"]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("3", "no device 3 on this host: choose from cuda:0, cuda:1, cuda:2, cpu"),
        ("tt:0", "no device tt:0"),
        ("cdua:0", "cannot read the device 'cdua:0'"),
        ("-1", "cannot read the device"),
        ("0,0", "names cuda:0 twice"),
        ("0,cpu", "mixes the CPU with cards"),
        (" , ", "names no device"),
        *((typed, "from 1 to 1024") for typed in ("2-0", "0-999999999", "cpu*0", "cpu*99999")),
    ],
)
def test_refusals(tool, typed, cause):
    tool("nvidia-smi", NVIDIA)
    with pytest.raises(InputError, match=cause):
        names(typed)


def test_no_choice_is_one_unpinned_slot_that_locks_each_card_it_sees(tool):
    assert names(None) == names("all") == ["cpu"]
    tool("nvidia-smi", NVIDIA)
    (slot,) = slots_for(None, {"CUDA_VISIBLE_DEVICES": "1,2"}).slots
    assert (slot.name, slot.pins) == ("cuda:1,cuda:2", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert slots_for(None, {}).slots[0].pins == {}
    assert list(slot.locks) == ["GPU-bbbb2222-0000", "GPU-cccc3333-0000"]
    assert slot.hardware == "NVIDIA GB10 + NVIDIA H100 80GB HBM3"


def test_cards_that_the_environment_hides_stay_hidden(tool):
    tool("nvidia-smi", NVIDIA)
    assert names("all", CUDA_VISIBLE_DEVICES="2, 1") == ["cuda:2", "cuda:1"]
    assert names("all", CUDA_VISIBLE_DEVICES="GPU-bbbb") == ["cuda:1"]
    assert names("all", CUDA_VISIBLE_DEVICES="0,-1,1") == ["cuda:0"]
    assert names("all", CUDA_VISIBLE_DEVICES="") == ["cpu"]
    slices = slots_for("all", {"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}).slots
    assert [(slot.id, *slot.locks) for slot in slices] == [("MIG-a",) * 2, ("MIG-b",) * 2]
    with pytest.raises(InputError, match=r"cuda:0 is hidden by CUDA_VISIBLE_DEVICES=2: .* cuda:2"):
        names("0", CUDA_VISIBLE_DEVICES="2")


def test_hip_counts_within_rocr(tool):
    tool("rocm-smi", ROCM)
    assert names("all", ROCR_VISIBLE_DEVICES="2,3", HIP_VISIBLE_DEVICES="1") == ["rocm:3"]


def test_amd_cards_are_named_by_uuid_and_locked_by_address(tool):
    tool("rocm-smi", ROCM)
    (slot,) = slots_for("all", {"ROCR_VISIBLE_DEVICES": "GPU-0000000000abc002"}).slots
    assert (slot.name, *slot.locks) == ("rocm:2", "0000:2c:00.0")
    tool("rocm-smi", then="exit 1")
    static = [
        {"gpu": 1, "asic": {"asic_serial": "0xCE5D239FE548AF74"}, "bus": {"bdf": "0000:03:00.0"}}
    ]
    script = f"[ $1 = static ] && echo '{json.dumps(static)}' || echo '{json.dumps(AMD_CARDS)}'"
    tool("amd-smi", then=script)
    (slot,) = slots_for("all", {"ROCR_VISIBLE_DEVICES": "GPU-ce5d239fe548af74"}).slots
    assert (slot.name, *slot.locks) == ("rocm:1", "0000:03:00.0")


def amd_driver(folder, monkeypatch, gpus):
    """The driver's nodes: a CPU, and then each GPU's bus and unique id."""
    cpu = "cpu_cores_count 64\nsimd_count 0\nlocation_id 0\n"
    gpu = "simd_count 1216\nlocation_id {}\ndomain 0\nunique_id {}\n"
    # From 8, so that the nodes' order is not that of their names.
    for node, text in enumerate([cpu, *(gpu.format(bus << 8, uid) for bus, uid in gpus)], 8):
        (folder / str(node)).mkdir()
        (folder / str(node) / "properties").write_text(text)
    files = list(map(str, folder.glob("*/properties")))
    monkeypatch.setattr(machine, "glob", lambda pattern: files if "properties" in pattern else [])


def test_amd_numbers_are_read_and_given_in_the_runtimes_order(tool, tmp_path, monkeypatch):
    tool("rocm-smi", ROCM)
    amd_driver(tmp_path, monkeypatch, [(0x2C, 0), (0x3C, 0), (0x0C, 0), (0x1C, 0)])
    assert names("all", ROCR_VISIBLE_DEVICES="0") == ["rocm:2"]
    (slot,) = slots_for("rocm:1", {}).slots
    assert (slot.id, slot.number, *slot.locks) == ("3", "1", "0000:1c:00.0")


def test_an_amd_card_is_pinned_by_the_uuid_that_its_runtime_knows(tool, tmp_path, monkeypatch):
    tool("rocm-smi", ROCM)
    amd_driver(tmp_path, monkeypatch, [(0x3C, 0xF3), (0x1C, 0xF1)])
    assert [(slot.name, slot.id) for slot in slots_for("all", {}).slots] == [
        ("rocm:3", "GPU-00000000000000f3"),
        ("rocm:1", "GPU-00000000000000f1"),
    ]
    with pytest.raises(InputError, match="rocm:0 is hidden by the kernel"):
        names("0")


def test_partitions_that_share_a_uuid_are_not_pinned_by_it(tool, tmp_path, monkeypatch):
    tool("rocm-smi", ROCM)
    amd_driver(tmp_path, monkeypatch, [(0x1C, 7), (0x0C, 7)])
    assert [slot.id for slot in slots_for("0,1", {}).slots] == ["1", "0"]


def test_an_nvidia_card_that_the_user_names_by_uuid_is_pinned_by_it(tool):
    tool("nvidia-smi", NVIDIA)
    (slot,) = slots_for("all", {"CUDA_VISIBLE_DEVICES": "GPU-bbbb,1"}).slots
    assert (slot.id, slot.number) == ("GPU-bbbb2222-0000", "1")


def test_a_tpu_is_known_by_its_chip_and_googles_other_devices_are_not(tmp_path, monkeypatch):
    config = device_config()
    signs = msgspec.structs.replace(config.tpu, bus=str(tmp_path))
    monkeypatch.setattr(cards, "device_config", lambda: msgspec.structs.replace(config, tpu=signs))
    for chip, found in (("0x0042", False), ("0x006f", True)):
        (tmp_path / chip).mkdir()
        (tmp_path / chip / "vendor").write_text("0x1ae0\n")
        (tmp_path / chip / "device").write_text(f"{chip}\n")
        assert cards.has_tpu({"PJRT_DEVICE": "TT"}) == found


def test_a_number_that_two_vendors_have_is_refused(tool):
    tool("nvidia-smi", NVIDIA)
    tool("tt-smi", TENSTORRENT)
    assert names("tt") == ["tt:0", "tt:1"]
    with pytest.raises(InputError, match="spans cuda and tt"):
        names("0")


def test_numbers_are_stand_ins_only_where_nothing_hints_at_a_card(tool):
    found = slots_for("0,1", {})
    assert [slot.name for slot in found.slots] == ["stand-in:0", "stand-in:1"]
    assert found.warnings == ["this host has no cards: devices 0,1 are stand-ins"]
    for typed in ("cuda:0", "gpu", "gpu:0"):
        with pytest.raises(InputError, match="on this host"):
            names(typed)
    tool("nvidia-smi", "NVIDIA-SMI has failed to reach the driver\n", then="exit 9")
    with pytest.raises(InputError, match=r"nvidia-smi failed \(exit code 9\): NVIDIA-SMI has"):
        names("0,1")


@pytest.mark.parametrize("output", ["", "\x00\x1b[2Jnonsense", '{"device_info": 7}', "[{", "[[]]"])
@pytest.mark.parametrize("name", ["nvidia-smi", "amd-smi", "tt-smi"])
def test_a_tool_that_talks_nonsense_is_a_problem_and_no_crash(tool, name, output):
    tool(name, output)
    found = host_status()
    assert [device.name for device in found.devices] == ["cpu"]
    assert found.problems[0].startswith(name)
    assert found.problems[0].isprintable()


def test_a_hanging_tool_is_ended_and_its_last_answer_still_locks_the_cards(tool, monkeypatch):
    tool("nvidia-smi", NVIDIA)
    assert len(names("all")) == 3
    monkeypatch.setenv("MPCONSOLE_TOOL_TIMEOUT", "2")
    tool("nvidia-smi", then="trap '' TERM; sleep 600 & echo $! > pid; wait")
    found = slots_for(None, {})
    assert found.warnings == ["nvidia-smi gave no answer in 2 s"]
    assert len(found.slots[0].locks) == 3
    wait_for(lambda: not alive(Path("pid").read_text()))


def test_holders_are_refreshed_without_the_tool(tool):
    tool("nvidia-smi", NVIDIA)
    devices = host_status().devices
    tool("nvidia-smi", then="exit 1")
    locks.try_lock(["GPU-bbbb2222-0000", "cpu", "stand-in:7"], locks.Holder("ann", "3"))
    held = [(d.name, str(d.holder)) for d in with_holders(with_holders(devices)) if d.holder]
    assert held == [(name, "run 3 of ann") for name in ("cuda:1", "cpu", "stand-in:7")]
