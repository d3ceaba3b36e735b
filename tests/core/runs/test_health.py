"""A hung device stops a sweep. Points that fail for their own reasons do not."""

import pytest

from mpconsole.core.runs import control
from support.commands import document
from support.engine import lines
from support.sweeps import calls, own_sweep

# The card hangs for good at launch HANGS_AT. The shapes in FAILING fail whatever the card does.
SCRIPT = """
echo $1 >> launches
[ $(wc -l < launches) = "$HANGS_AT" ] && touch hung
[ -e hung ] && { echo "RuntimeError: no answer at 0x7f$$"; exit 1; }
case " $FAILING " in *" $1 "*) echo "$CAUSE"; exit 1;; esac
echo "Triton autotuning for function k finished after 0.1s; best config selected: BLOCK: 16;"
"""


@pytest.fixture
def tune(tmp_path):
    (tmp_path / "k.sh").write_text(SCRIPT)

    def run(*options, code=1, **variables):
        env = [word for name, value in variables.items() for word in ("--env", f"{name}={value}")]
        command = ("--command", "sh k.sh {m}", "--grid", "m=1..60")
        return document("tune", *command, *env, *options, code=code)

    return run


@pytest.mark.parametrize(("hangs_at", "launches"), [(1, 3 * 2 + 4), (5, 4 + 3 * 2 + 2)])
def test_a_hung_card_stops_a_tuning_and_a_resume_ends_it(tune, tmp_path, hangs_at, launches):
    stopped = tune(HANGS_AT=hangs_at)
    assert all(part in stopped["reason"] for part in ("no answer", "resume 1", "--reset-command"))
    assert len(lines(tmp_path / "launches")) == launches
    (tmp_path / "hung").unlink()
    resumed = document("resume", 1)
    assert (len(resumed["table"]), resumed["failed"]) == (60, [])


@pytest.mark.parametrize(
    ("failing", "cause", "most_checks"),
    [
        (range(3, 61), "RuntimeError: too large", 4),
        (range(1, 41), "RuntimeError: too small", 4),
        (range(1, 60), "TypeError: unsupported dtype", 0),
    ],
)
def test_many_shapes_may_fail_on_a_healthy_card(tune, tmp_path, failing, cause, most_checks):
    run = tune("--retries", 0, FAILING=" ".join(map(str, failing)), CAUSE=cause)
    assert (len(run["failed"]), len(run["table"])) == (len(failing), 60 - len(failing))
    assert len(lines(tmp_path / "launches")) <= 60 + most_checks


def test_the_check_can_be_switched_off(tune):
    assert len(tune("--retries", 0, "--check-after", 0, HANGS_AT=1)["failed"]) == 60


def test_a_reset_that_works_keeps_the_run_going(tune):
    assert len(tune("--reset-command", "rm hung", code=0, HANGS_AT=5)["table"]) == 60


def test_a_sweep_stops_once_a_case_that_passed_fails_too(tmp_path):
    sweep = own_sweep(tmp_path, range(1, 21))
    (tmp_path / "hold-3").touch()
    document("bench", "--config", sweep, "--retries", 0, "--detach")
    lines(tmp_path / "calls", 3)
    marks = [tmp_path / f"fail-{n}" for n in range(1, 21)]
    for mark in marks:
        mark.touch()
    (tmp_path / "hold-3").unlink()
    assert "so does own.step n=2, which passed before" in document("attach", 1, code=1)["reason"]
    assert calls(tmp_path) == [1, 2, 3, 4, 5, 2, 1]
    for mark in marks:
        mark.unlink()
    document("resume", 1)
    assert [trial.point for trial in control.open_run("1").trials] == list(range(20))
