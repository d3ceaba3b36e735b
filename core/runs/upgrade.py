"""Turns what earlier releases stored into today's format, as it is read.

No other module knows of an old format. Migrations work on raw JSON and YAML data, since today's
structs may not fit it, and they change no file.

| format | written by                    | its files say |
| 1      | the first release (27d6659)   | 1             |
| 2      | the second release (b2248d0)  | 1             |
| 3      | today                         | 3             |

The second release could resume a run of the first, so one journal may mix formats 1 and 2. Every
migration therefore gets both, and must leave alone what it does not recognise.

To add one, write a function and list it in `_SPEC_MIGRATIONS` or `_RECORD_MIGRATIONS`.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.runs.secrets import CARRIERS, MASK, stored_settings

FORMAT = 3  # of journals and of spec files

Data = dict[str, Any]

_STATISTICS = ("min", "p5", "median", "mean", "max")
_EVAL_POINTS = {"config": {"step": 1}, "baseline": {"step": 0, "role": "baseline"}}


@dataclass
class OldRun:
    """What a migration may know of the run, beside the record that it is given."""

    folder: Path
    spec: Data = field(default_factory=dict)  # as the old release stored it, with its `kind`
    earlier: list[Data] = field(default_factory=list)  # the records before this one, likewise
    lost_name: str | None = None  # see `_restore_masked_settings`

    @property
    def trials(self) -> list[Data]:
        """The earlier ones, with the failures that a resume has since tried again."""
        return [record for record in self.earlier if record["record"] == "trial"]

    def fact(self, name: str) -> Any:
        """What the run had last noted under this name, or None."""
        for record in reversed(self.earlier):
            if record["record"] == "note" and record["name"] == name:
                return record["value"]
        return None


def upgraded_spec(spec: Data) -> Data:
    """Today's settings for those of an old spec file or journal."""
    for migration in _SPEC_MIGRATIONS.get(spec["kind"], ()):
        spec = migration(spec)
    return spec


def upgraded_records(record: Data, run: OldRun) -> list[Data]:
    """Today's records for the next one of an old journal."""
    if record["record"] == "created":
        run.spec = _restore_masked_settings(record["spec"], run)
        return [record | {"spec": upgraded_spec(run.spec)}]

    record = _restore_masked_fact(record, run)
    records = [record]
    for migration in _RECORD_MIGRATIONS.get(run.spec["kind"], ()):
        records = [new for old in records for new in migration(old, run)]
    run.earlier.append(record)
    return records


def old_ledger(run_folder: Path) -> Path:
    """Format 1 listed a run's borrowed files in the run's own folder."""
    return run_folder / "borrowed.json"


def upgraded_loans(loans: dict[str, Data], copies: Path) -> dict[str, Data]:
    """Format 1 had a borrowed file's content only among the run's copies, and not in its ledger."""
    upgraded = {}
    for path, loan in loans.items():
        content = loan.get("content")
        if content is None and loan["original"] is not None:
            content = base64.b64encode((copies / loan["original"]).read_bytes()).decode()
        upgraded[path] = loan | {"content": content}
    return upgraded


def _restore_masked_settings(spec: Data, run: OldRun) -> Data:
    """Format 1 masked a secret even where it was part of a path or a model's name.

    The spec file has those settings whole. If every mask hid the same text, the run remembers it,
    so that its facts can be restored too.
    """
    masked = [name for name in spec if name not in CARRIERS and MASK in str(spec[name])]
    if not masked:
        return spec
    stored = stored_settings(run.folder)
    whole = {name: stored[name] for name in masked if stored.get(name, spec[name]) != spec[name]}
    hidden: set[str] = set()
    for name, value in whole.items():
        pattern = "(.+)".join(map(re.escape, str(spec[name]).split(MASK)))
        if found := re.fullmatch(pattern, str(value)):
            hidden.update(found.groups())
    if len(hidden) == 1:
        run.lost_name = hidden.pop()
    return spec | whole


def _restore_masked_fact(record: Data, run: OldRun) -> Data:
    if record["record"] != "note" or run.lost_name is None:
        return record
    escaped_name = msgspec.json.encode(run.lost_name)[1:-1]
    value = msgspec.json.encode(record["value"]).replace(MASK.encode(), escaped_name)
    return record | {"value": msgspec.json.decode(value)}


def _follow_new_defaults(spec: Data) -> Data:
    """A stored spec lists every setting, so these two defaults look like choices.

    Kept, they would let a resume or a rerun end with a result that does not hold.
    """
    old_defaults = {"products": "exact", "confirm": False}
    return {
        name: value
        for name, value in spec.items()
        if name not in old_defaults or value != old_defaults[name]
    }


def _check_outputs(spec: Data) -> Data:
    """Likewise this default, which would let a wrong config win."""
    return {
        name: value for name, value in spec.items() if (name, value) != ("check_outputs", False)
    }


def _one_reading(record: Data, run: OldRun) -> list[Data]:
    """A reading had figures in several fields, and a failure's cause only in its prose."""
    if record["record"] != "trial":
        return [record]
    if record["outcome"] == "measured":
        return [record | {"result": _reading(record["result"], run)}]
    if record["detail"].startswith("it ran out of memory"):
        fault = {"cause": "out_of_memory", "detail": record["detail"]}
        return [record | {"result": {"fault": fault}}]
    return [record]


def _reading(old: Data, run: OldRun) -> Data:
    figures = old["figures"] | old.get("unrounded", {})
    if "model_bytes" not in old:  # format 1, whose TOP1 figures were named by their statistics
        figures = {f"top1_{n}" if n in _STATISTICS else n: value for n, value in figures.items()}
        if run.spec.get("pattern"):
            figures = {"accuracy": old["accuracy"]}
    if old.get("kl") is not None:
        figures["kl"] = old["kl"]
    reading = {"figures": figures, "config": old["config"], "applied": old.get("applied", False)}
    if old.get("rejected"):
        reading["fault"] = {"cause": "rejected", "detail": old["rejected"]}
    if run.spec.get("test") or run.spec.get("command"):
        reading["source"] = run.fact("rounding") or ""
    return reading


def _eval_points(record: Data, run: OldRun) -> list[Data]:
    """An eval named its two points, which are now steps of a ladder."""
    if isinstance(point := record.get("point"), str):
        return [record | {"point": _EVAL_POINTS[point]}]
    return [record]


def _emulated_eval_trials(record: Data, run: OldRun) -> list[Data]:
    """An emulated eval made no trials, and kept its measurements as facts."""
    if record["record"] != "note":
        return [record]

    def trial(label: str, reading: Data) -> Data:
        point = _EVAL_POINTS[label]
        made = {"label": label, "point": point, "outcome": "measured", "result": reading}
        return {"record": "trial", "at": record["at"], **made}

    name, value = record["name"], record["value"]
    if name == "evaluation":
        return [trial("config", {"figures": _measured_figures(value["measurement"])})]
    if name == "baseline":
        return [trial("baseline", _reading(value, run))]
    if name == "as_device":
        figures = _measured_figures(value["measurement"])
        top1 = {each: round(figures[each], 2) for each in ("top1_p5", "top1_mean")}
        fact = {"math": value["math"], "accuracy": top1["top1_p5"], **top1, "kl": figures["kl"]}
        return [record | {"value": fact}]
    return [record]


def _measured_figures(measurement: Data) -> Data:
    figures = {
        f"{rank}_{name}": measurement[rank][name]
        for rank in ("top1", "top5")
        for name in _STATISTICS
    }
    others = {name: measurement.get(name) for name in ("kl", "pcc")}
    return figures | {name: value for name, value in others.items() if value is not None}


# By kind of run, in the order in which they apply. None may change the data that it is given.

# Each returns the spec. A person may have written it: then any setting but `kind` may be missing,
# and a value may be text or a list.
_SPEC_MIGRATIONS: dict[str, tuple[Callable[[Data], Data], ...]] = {
    "search": (_follow_new_defaults,),
    "eval": (_follow_new_defaults,),
    "score": (_follow_new_defaults,),
    "tune": (_check_outputs,),
}

# Each returns the records that take one's place: none, itself, or several. A new one needs an `at`.
# They get every record but `created`, whose spec takes the migrations above.
_RECORD_MIGRATIONS: dict[str, tuple[Callable[[Data, OldRun], list[Data]], ...]] = {
    "search": (_one_reading,),
    "eval": (_one_reading, _eval_points, _emulated_eval_trials),
}
