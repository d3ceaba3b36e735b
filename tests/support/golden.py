"""The runs that releases stored, in tests/golden/runs."""

import json
import shutil
import socket
from pathlib import Path

GOLDEN = Path(__file__).parents[1] / "golden"
RUNS = sorted(path.name for path in (GOLDEN / "runs").iterdir())


def expected_of(name):
    return json.loads((GOLDEN / "runs" / name / "expected.json").read_text())


def install(name, home, project="/project"):
    """Put a golden run into this home, as if it had run here before a reboot. Returns its id."""
    run = expected_of(name)["document"]["run"]
    folder = shutil.copytree(GOLDEN / "runs" / name, home / "runs" / run)
    for path in (folder / "spec.yaml", folder / "journal.jsonl"):
        text = path.read_text().replace("/project", str(project)).replace("/state/", f"{home}/")
        path.write_text(text.replace('"host":"host"', f'"host":"{socket.gethostname()}"'))
    return run
