"""ttnn itself builds our kernel configs. Its wheel needs Python 3.10 or 3.12, and no card."""

import importlib.util
import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from mpconsole.core.precision.formats import FIDELITIES, FLAGS

ROOT = Path(__file__).parents[3]
MODEL_CODE = """
import json, sys
import ttnn
from mpconsole.core.policies import Policy

policy = Policy().with_environment("DEMO")
fields = ("fp32_dest_acc_en", "math_approx_mode", "packer_l1_acc", "dst_full_sync_en")
found = {}
for module in sys.argv[2:]:
    precision = policy.resolve(module)
    config = precision.kernel_config()
    assert isinstance(config, ttnn.WormholeComputeKernelConfig)
    assert config is precision.kernel_config()
    dtypes = precision.weight_dtype(), precision.activation_dtype()
    found[module] = [config.math_fidelity.name, *(getattr(config, f) for f in fields)]
    found[module] += [dtype.name for dtype in dtypes]
with open(sys.argv[1], "w") as file:
    json.dump(found, file)
"""


def test_every_fidelity_and_flag_reaches_the_kernel_config(tmp_path):
    python = sys.executable if importlib.util.find_spec("ttnn") else ROOT / ".venv-ttnn/bin/python"
    if not Path(python).exists():
        pytest.skip("ttnn is neither installed here nor in .venv-ttnn; `make ttnn` makes that")
    dtypes = {"bfp4": "BFLOAT4_B", "bfp8": "BFLOAT8_B", "bf16": "BFLOAT16", "fp32": "FLOAT32"}
    rules, expected = [], {}
    for fidelity, weights in zip(FIDELITIES, dtypes, strict=True):
        for switches in product([False, True], repeat=len(FLAGS)):
            flags = [flag for flag, on in zip(FLAGS, switches, strict=True) if on]
            module = f"m{len(rules)}"
            rules.append(f"{module}={'+'.join([fidelity, *flags])}:w={weights}:a=bfp8")
            expected[module] = [fidelity, *switches, dtypes[weights], "BFLOAT8_B"]
    variables = {"PYTHONPATH": str(ROOT / ".dev"), "DEMO_PRECISION": ";".join(rules)}
    subprocess.run(
        [python, "-c", MODEL_CODE, "found.json", *expected],
        env=os.environ | variables | {"HOME": str(tmp_path)},
        cwd=tmp_path,
        check=True,
        timeout=900,
    )
    assert json.loads((tmp_path / "found.json").read_text()) == expected
