"""Stands in for `python -m lm_eval` where only the plumbing is tested: it starts at once.

In the working folder, `calls.jsonl` gets each call, and `behaviour.json` says by the name of a
model's folder how it does: `{"Tiny": {"right": 30, "documents": 40}}`.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path


def write_output(folder, tasks, groups=None, higher_is_better=None):
    """Files like lm-eval's. `tasks` gives each one's samples, and then its totals by their keys."""
    folder = Path(folder, "model")
    folder.mkdir(parents=True)
    directions = {"acc": True} | (higher_is_better or {})
    summary = {
        "results": {name: totals for name, (_, totals) in tasks.items()},
        "group_subtasks": groups or {},
        "configs": {name: {"task": name, "metadata": {"at": str(folder)}} for name in tasks},
        "higher_is_better": dict.fromkeys(tasks, directions),
    }
    (folder / "results_2026-01-01T00-00.json").write_text(json.dumps(summary))
    for name, (samples, _) in tasks.items():
        lines = (json.dumps(each) + "\n" for each in samples)
        (folder / f"samples_{name}_2026-01-01T00-00.jsonl").write_text("".join(lines))


def sample(number, filter="none", **metrics):
    hashes = {"doc_hash": str(number), "prompt_hash": "p", "target_hash": "t"}
    return {"doc_id": number, "filter": filter, "metrics": list(metrics), **hashes, **metrics}


def accuracy(answers):
    samples = [sample(number, acc=float(right)) for number, right in enumerate(answers)]
    return samples, {"acc,none": sum(answers) / len(answers)}


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "model_args", "tasks", "output_path", "include_path"):
        parser.add_argument(f"--{name}")
    known, others = parser.parse_known_args()
    arguments = json.loads(known.model_args)
    call = {"backend": known.model, "arguments": arguments, "others": others, "pid": os.getpid()}
    with Path("calls.jsonl").open("a") as calls:
        print(json.dumps(call | {"env": os.environ.get("FROM_ENV")}), file=calls)
    behaviour = json.loads(Path("behaviour.json").read_text())
    does = behaviour.get(Path(arguments["pretrained"]).name, {})
    print(does.get("says", ""))
    print("Running loglikelihood requests:  50%|#    | 80/160 [00:01<00:01, 80it/s]", end="\r")
    time.sleep(does.get("sleeps", 0))
    if "raises" in does:
        raise ImportError(does["raises"])
    answers = [number < does.get("right", 30) for number in range(does.get("documents", 40))]
    write_output(known.output_path, dict.fromkeys(known.tasks.split(","), accuracy(answers)))
    print("|  Tasks |Version|Filter|", file=sys.stdout)


if __name__ == "__main__":
    main()
