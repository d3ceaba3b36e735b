"""Kernel Tuner's own strategies, in its simulation mode, on one recorded shape.

    ENV/bin/python kernel_tuner_peer.py RECORDING.json MEASUREMENTS SEEDS STRATEGY...

Prints, for each strategy and seed, the times of the distinct configs that it tried, in order.
"""

import json
import random
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from kernel_tuner import tune_kernel

OVERHEADS = ("compile_time", "benchmark_time", "verification_time", "strategy_time")


def cache_of(configs, times, values):
    entries = {
        ",".join(map(str, config.values())): {
            **config,
            **dict.fromkeys(OVERHEADS, 0),
            **({"time": ms} if ms else {"__error__": "RuntimeFailedConfig"}),
        }
        for config, ms in zip(configs, times, strict=True)
    }
    names = {"device_name": "recorded", "kernel_name": "kernel", "objective": "time"}
    space = {"problem_size": 1, "tune_params_keys": list(values), "tune_params": values}
    return {**names, **space, "cache": entries}


def main(recording, count, seeds, *strategies):
    configs, times = json.loads(Path(recording).read_text())
    values = {name: sorted({config[name] for config in configs}) for name in configs[0]}
    recorded = {tuple(c.values()): ms for c, ms in zip(configs, times, strict=True)}

    def is_recorded(*config):
        """It passes a config as a dict, or as its values."""
        return (tuple(config[0].values()) if isinstance(config[0], dict) else config) in recorded

    found = {strategy: [] for strategy in strategies}
    with tempfile.NamedTemporaryFile(suffix=".json") as cache, redirect_stdout(sys.stderr):
        Path(cache.name).write_text(json.dumps(cache_of(configs, times, values)))
        for strategy in strategies:
            for seed in range(int(seeds)):
                random.seed(seed)
                np.random.seed(seed)
                results, _ = tune_kernel(
                    *("kernel", "__global__ void kernel() {}", 1, [], values),
                    restrictions=is_recorded,
                    strategy=strategy,
                    strategy_options={"max_fevals": int(count)},
                    cache=cache.name,
                    simulation_mode=True,
                    quiet=True,
                )
                tried = dict.fromkeys(tuple(result[n] for n in values) for result in results)
                found[strategy].append([recorded[c] for c in tried if c in recorded])
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
