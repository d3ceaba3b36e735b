"""metrics_report.jsonl for XLML dashboards. Entries and runs share the file, so it only grows."""

import json
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from mpconsole.core.bench.results import CaseResult
from mpconsole.core.bench.tables import cell_text


def report_line(result: CaseResult, stem: str) -> str:
    measurement, trial = result.measurement, result.trial
    dimensions = measurement.metadata | {
        "testsuite": "microbenchmark",
        "test_name": result.case.entry.name,
        "test_id": f"{stem}/{result.case.number}",
        "test_start_timestamp": _timestamp(trial.at - trial.seconds),
        "test_end_timestamp": _timestamp(trial.at),
    }
    metrics = {name: value for name, value in measurement.metrics.items() if value is not None}
    texts = {name: cell_text(value) for name, value in dimensions.items()}
    return json.dumps({"metrics": metrics, "dimensions": texts}) + "\n"


def append_line(path: Path, line: str) -> None:
    """One write, so that the lines of two runs never mix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        size = file.seek(0, os.SEEK_END)
        unfinished = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * unfinished + line.encode())


def catch_up(path: Path, lines: Iterable[str]) -> None:
    """After a resume: add those of `lines` that the killed runner did not, or not in full."""
    missing = {line.encode(): line for line in lines}
    if missing and path.exists():
        with path.open("rb+") as file:
            last = b""
            for last in file:
                missing.pop(last, None)
            if last and any(line.startswith(last) for line in missing):
                file.truncate(file.tell() - len(last))
    for line in missing.values():
        append_line(path, line)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
