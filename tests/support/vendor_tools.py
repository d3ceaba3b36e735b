"""Stand-ins for the vendors' tools, with made-up values in the real tools' formats."""

import json
import os
import re
import sys
from pathlib import Path

from mpconsole.core.devices.vendors import device_config

NVIDIA = """\
0, GPU-aaaa1111-0000, NVIDIA H100 80GB HBM3, 97, 40960, 81559
1, GPU-bbbb2222-0000, NVIDIA H100 80GB HBM3, 0, 1, 81559
2, GPU-cccc3333-0000, NVIDIA GB10, [N/A], [N/A], [N/A]
"""

ROCM = "WARNING: AMD GPU device(s) is/are in a low-power state\n\n" + json.dumps(
    {
        f"card{index}": {
            "GPU use (%)": str(10 * index),
            "VRAM Total Memory (B)": "206141652992",
            "VRAM Total Used Memory (B)": "297771008",
            "Unique ID": hex(0xABC000 + index),
            "PCI Bus": f"0000:{index}C:00.0",
            "Card series": "AMD Instinct MI300X",
        }
        for index in range(4)
    }
    | {"system": {"Driver version": "6.8.5"}}
)

AMD_CARDS = [
    {
        "gpu": 0,
        "usage": {"gfx_activity": {"value": 42, "unit": "%"}, "vcn_activity": ["N/A"]},
        "mem_usage": {
            "total_vram": {"value": 16368, "unit": "MB"},
            "used_vram": {"value": 100, "unit": "MB"},
        },
    },
    {"gpu": 1, "usage": "N/A", "mem_usage": {"total_vram": "16368 MB", "used_vram": "N/A"}},
]

TENSTORRENT = "Gathering Information ━━━━━━ 100% 0:00:00\n" + json.dumps(
    {
        "host_info": {"OS": "Linux"},
        "device_info": [
            {"board_info": {"bus_id": "0000:ca:00.0", "board_type": "n150 L"}},
            {"board_info": {"bus_id": "0000:31:00.0", "board_type": "n300 L"}},
            {"board_info": {"bus_id": "N/A", "board_type": "n300 R"}},
        ],
    },
    indent=4,
)


# As the real one, it sees only the cards that TT_VISIBLE_DEVICES leaves, and counts within those.
_TT_SMI = """
import json, os, sys
cards = ["0000:01:00.0", "0000:41:00.0", "0000:c1:00.0", "0000:c2:00.0"]
if (listed := os.environ.get("TT_VISIBLE_DEVICES")) is not None:
    cards = [card for n, card in enumerate(cards) if {str(n), card} & set(listed.split(","))]
if sys.argv[1] == "-s":
    boards = [{"board_info": {"bus_id": card, "board_type": "n150 L"}} for card in cards]
    print(json.dumps({"device_info": boards}))
else:
    places = map(int, sys.argv[2].split(",")) if sys.argv[2:] else range(len(cards))
    print(*(cards[n] for n in places if n < len(cards)), file=open("was-reset", "a"))
"""


def install_tt_smi(folder):
    """Four cards. A reset adds their addresses to the file `was-reset`."""
    path = install_tool(folder, "tt-smi")
    (folder / "tt-smi").write_text(f"#!{sys.executable} -S{_TT_SMI}")
    return path


def install_tool(folder, name, output="", then="exit 0"):
    """Write a tool that prints `output`, and return a PATH that leads to it first."""
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.out").write_text(output)
    (folder / name).write_text(f'#!/bin/sh\ncat "$0.out"\n{then}\n')
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def hide_real_cards(monkeypatch, links):
    """Take this host's own tools off the PATH, so that tests see the same devices anywhere."""
    tools = {tool.program for vendor in device_config().vendors.values() for tool in vendor.tools}
    folders = [Path(folder) for folder in os.environ["PATH"].split(os.pathsep)]
    for place, folder in enumerate(folders):
        if any((folder / tool).exists() for tool in tools):
            folders[place] = links / str(place)
            folders[place].mkdir(parents=True)
            for program in folder.iterdir():
                if program.name not in tools:
                    (folders[place] / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    for name in [name for name in os.environ if re.search("_VISIBLE_DEVICES$|^SLURM_", name)]:
        monkeypatch.delenv(name)
