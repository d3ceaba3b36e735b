"""A run on the user's own text, from the command to the report."""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure import emulator
from mpconsole.core.measure.protocol import Measure, Measurement, Setup
from mpconsole.core.runs.intake import Intake
from support.checkout import SMALL_OPTIONS
from support.commands import document, mpconsole


def test_every_run_says_what_it_read(checkout):
    records = ({"doc": {"body": f"part {n * 7919 % 1000:03} of it"}} for n in range(200))
    log = "".join(json.dumps(record) + "\n" for record in records) + '{"doc": {"bo'
    (checkout.folder / "logs").mkdir()
    (checkout.folder / "logs/a.jsonl.gz").write_bytes(gzip.compress(log.encode()))
    options = (*SMALL_OPTIONS, "--corpus", "logs", "--share", 1)
    assert "it has doc.body: name those to read with --corpus-field" in checkout.refusal(*options)

    run = checkout.search(*options, "--corpus-field", "doc.body")
    read = run["corpus"]
    assert (read["records"], read["tokens"]) == (200, 200 * 16 - 2)
    assert read["skipped"] == {"cut last line": 1}
    said = "200 records, 3,198 tokens, from doc.body; skipped 1 cut last line"
    assert said in Path(run["report"]).read_text()
    assert said in mpconsole("show", run["run"]).stdout

    cached = document("rerun", run["run"])
    assert (cached["reused_trials"], cached["corpus"]) == (cached["trials"], read)


def test_a_run_is_not_resumed_on_other_windows(monkeypatch):
    before, now = (Intake(name="log", files=1, records=1, digest=digest) for digest in "ab")
    monkeypatch.setattr(emulator, "inspected", lambda _: SimpleNamespace(intake=now))
    state = SimpleNamespace(values={}, trials=["one"], fact=lambda *_: before)
    client = emulator.EmulatorClient(SimpleNamespace(state=state), Setup(model="m", revision="r"))
    with pytest.raises(InputError, match="log has changed since this run began"):
        client.recall(Measure(client.setup, {}), Measurement)
