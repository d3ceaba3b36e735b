"""A ttnn port for tests, with no ttnn: it reads its policy as a real one does, and prints figures.

`SENSITIVE` modules suffer at LoFi. With `STRICT` in the environment it asserts a PCC of its own.
"""

import os
from fnmatch import fnmatchcase

MODULES = [f"blocks.{block}.{part}" for block in range(3) for part in ("attn", "mlp")]
SENSITIVE = ("blocks.1.mlp",)
PHASES = {"LoFi": 1, "HiFi2": 2, "HiFi4": 4}


def fidelities(text):
    rules = [rule.split("=", 1) for rule in text.split(";")]
    chosen = {m: next(own for glob, own in rules if fnmatchcase(m, glob)) for m in MODULES}
    return {module: precision.partition("+")[0] for module, precision in chosen.items()}


def run():
    chosen = fidelities(os.environ["PORT_PRECISION"])
    lowest = [module for module, fidelity in chosen.items() if fidelity == "LoFi"]
    pcc = 0.9999 - sum(0.03 if module in SENSITIVE else 0.001 for module in lowest)
    time = sum(PHASES[fidelity] for fidelity in chosen.values())
    print(f"output PCC: {pcc:.5f}")
    print(f"latency {1000 + 100 * time:,}.0 us, error {1e4 * (1 - pcc) - 50:.1f}")
    print(f"| Avg. samples per second: {1000 / time}")
    assert pcc >= float(os.environ.get("STRICT", 0))


if __name__ == "__main__":
    run()
