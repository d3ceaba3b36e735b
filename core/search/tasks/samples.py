"""What lm-eval wrote for one model, cut down to each document's scores."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from mpconsole.core.errors import RunError
from mpconsole.core.files import cache

# How a task's score follows from the mean of its documents' values.
Scale = Literal["mean", "percent", "perplexity", "bits"]

_HASHES = ("doc_hash", "prompt_hash", "target_hash")
_LARGEST_EXPONENT = 700  # a float ends near e to the 709th
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in the description of a function


class Metric(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    filter: str
    reported: float | None  # lm-eval's own score; None if that is no finite number
    higher_is_better: bool | None
    scales: list[Scale]  # those that give the reported score. BLEU, say, has none
    # By document: the sum of its values, and their weight, such as its words or its repeats.
    values: dict[str, tuple[float, float]]


class Task(msgspec.Struct, frozen=True):
    documents: dict[str, int]  # lm-eval's number for each, by a digest of it and its prompt
    config: str  # a digest of the task as lm-eval built it, with its functions' source
    metrics: list[Metric]


class Samples(msgspec.Struct, frozen=True):
    tasks: dict[str, Task]
    groups: dict[str, list[str]]  # their direct members

    def leaves(self, name: str) -> list[str]:
        if name in self.tasks:
            return [name]
        members = self.groups.get(name, [])
        return list(dict.fromkeys(leaf for member in members for leaf in self.leaves(member)))

    def outermost(self) -> list[str]:
        """The groups and tasks that are part of no group."""
        members = {member for listed in self.groups.values() for member in listed}
        return [name for name in (*self.groups, *self.tasks) if name not in members]

    def questions(self) -> str:
        """A digest of all that was asked, and of how it was scored."""
        asked = {name: (task.documents, task.config) for name, task in self.tasks.items()}
        return cache.digest(asked, self.groups)


def score(scale: Scale, mean: float) -> float:
    match scale:
        case "mean":
            return mean
        case "percent":
            return 100 * mean
        case "perplexity":
            return math.exp(min(-mean, _LARGEST_EXPONENT))
        case "bits":
            return -mean / math.log(2)


def read_samples(folder: Path) -> Samples | None:
    """From lm-eval's --output_path. None if it wrote no results there."""
    if not (summary_file := next(folder.rglob("results_*.json"), None)):
        return None
    date = summary_file.stem.removeprefix("results_")
    try:
        summary = json.loads(summary_file.read_bytes())  # which may hold NaN
        tasks = {
            name: _task(name, summary, summary_file.with_name(f"samples_{name}_{date}.jsonl"))
            for name in summary["configs"]
        }
        groups = summary.get("group_subtasks", {})
    except (OSError, ValueError, KeyError) as error:
        raise RunError(f"cannot read the samples that lm-eval logged: {error!r}") from None
    return Samples(tasks, {name: members for name, members in groups.items() if members})


def _task(name: str, summary: dict[str, Any], file: Path) -> Task:
    documents: dict[str, int] = {}
    logged: dict[tuple[str, str], list[tuple[str, Any]]] = defaultdict(list)
    with file.open("rb") as lines:
        for sample in map(json.loads, lines):
            document = cache.digest([sample[key] for key in _HASHES])
            documents.setdefault(document, sample["doc_id"])
            for metric in sample["metrics"]:
                logged[metric, sample["filter"]].append((document, sample[metric]))
    # lm-eval only logs a failure to write its samples, and exits well.
    if not documents:
        raise ValueError(f"{name} has none")
    metrics = []
    for (metric, filter_name), items in logged.items():
        reported = _finite(summary["results"][name].get(f"{metric},{filter_name}"))
        values = _summed(items)
        metrics.append(
            Metric(
                name=metric,
                filter=filter_name,
                reported=reported,
                higher_is_better=_direction(summary["higher_is_better"].get(name, {}).get(metric)),
                scales=list(_scales(values.values(), reported)),
                values=values,
            )
        )
    # The metadata holds the model's arguments, which differ between the sides.
    config = {key: value for key, value in summary["configs"][name].items() if key != "metadata"}
    return Task(documents, cache.digest(_ADDRESS.sub("", json.dumps(config))), metrics)


def _summed(items: list[tuple[str, Any]]) -> dict[str, tuple[float, float]]:
    """A document that comes twice gets the same answer twice, so it is one of twice the weight."""
    sums: dict[str, tuple[float, float]] = {}
    for document, value in items:
        if weighted := _weighted(value):
            total, weight = sums.get(document, (0.0, 0.0))
            sums[document] = total + weighted[0], weight + weighted[1]
    return sums


def _weighted(value: object) -> tuple[float, float] | None:
    if (number := _finite(value)) is not None:
        return number, 1
    match value:
        case [float(log_likelihood), int(length)] if math.isfinite(log_likelihood):
            return log_likelihood, length
        case [_, *_] if all(isinstance(each, bool) for each in value):  # a document's several tests
            return value.count(True), len(value)
    return None


def _scales(values: Collection[tuple[float, float]], reported: float | None) -> Iterator[Scale]:
    """By trying each, since a task may aggregate with any function of its own."""
    weight = sum(weight for _, weight in values)
    if reported is None or not weight:
        return
    mean = math.fsum(total for total, _ in values) / weight
    scales: tuple[Scale, ...] = ("mean", "percent", "perplexity", "bits")
    for scale in scales:
        if math.isclose(score(scale, mean), reported, rel_tol=1e-6, abs_tol=1e-12):
            yield scale


def _finite(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _direction(value: object) -> bool | None:
    return value if isinstance(value, bool) else None
