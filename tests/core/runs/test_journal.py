import json
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpconsole.core.devices.processes import ProcessId
from mpconsole.core.runs.journal import Created, JournalReader, JournalWriter, Trial, Warned
from mpconsole.core.runs.secrets import masked
from mpconsole.core.runs.upgrade import FORMAT

RECORDS = [
    Created(version=FORMAT, spec={"kind": "jobs"}, creator=ProcessId.own()),
    *(Trial(label="é\n\u2028", point=[n], outcome="measured", result=n / 3) for n in range(3)),
]


def write(path, records):
    with closing(JournalWriter(path)) as journal:
        return [journal.append(record) for record in records]


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.floats(0, 1))
def test_a_journal_cut_at_any_byte_keeps_its_whole_lines_and_goes_on(share):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal")
        write(path, RECORDS)
        kept = path.read_bytes()[: round(share * path.stat().st_size)]
        path.write_bytes(kept)
        reader, whole = JournalReader(path), kept.count(b"\n")
        assert list(reader.read_new()) == RECORDS[:whole]
        write(path, RECORDS[whole:])
        assert list(reader.read_new()) == RECORDS[whole:]


def test_a_damaged_line_costs_only_itself(tmp_path):
    write(path := tmp_path / "journal", RECORDS)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:2], b"\x00\xff\x00\n", lines[3]]))
    *before, warning, last = JournalReader(path).read_new()
    assert (before, last) == (RECORDS[:2], RECORDS[3])
    assert warning.text == "line 3 of the journal is damaged: skipped"


def test_masking_leaves_numbers_and_escapes_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("ODD_SECRET", "0.123456789")
    monkeypatch.setenv("DB_PASSWORD", "n0t\\th1s")
    trial = Trial(
        label="0.123456789", point="x\nhf_" + "a" * 30, outcome="measured", result=0.123456789
    )
    written, warned = write(tmp_path / "journal", [trial, Warned(text="n0t\\th1s, \n0t\th1s")])
    assert (written.label, written.point, written.result) == ("***", "x\n***", 0.123456789)
    assert warned.text == "***, \n0t\th1s"
    assert all(map(json.loads, (tmp_path / "journal").read_text().splitlines()))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("prog --hf-token abcd1234efgh -v", "prog --hf-token *** -v"),
        ("WANDB_API_KEY=abcd1234efgh prog", "WANDB_API_KEY=*** prog"),
        ("https://ann:hunter2@host/x", "https://ann:***@host/x"),
        ("prog --max-token 100000000 --token {token_count}", None),
        ("--tokenizer models/tokenizer ray://head:10001", None),
        ("task-" + "a" * 40, None),
    ],
)
def test_secrets_in_commands(text, shown):
    assert masked(text) == (shown or text)


def test_a_process_is_known_by_more_than_its_pid():
    own = ProcessId.own()
    assert own.alive()
    assert not ProcessId(own.host, own.boot, own.pid, own.started - 1).alive()
    assert not ProcessId(own.host, "an earlier boot", own.pid, own.started).alive()
    assert ProcessId("elsewhere", "", 1 << 30, 0.0).alive()
