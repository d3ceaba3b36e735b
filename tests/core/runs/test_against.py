"""Which run `--against` takes for its yardstick."""

import pytest
from msgspec.structs import replace

from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.errors import InputError
from mpconsole.core.runs.against import differing_settings, find_yardstick, without_stamps
from mpconsole.core.search.spec import EvalSpec
from support.stored_runs import stored_run


@pytest.fixture
def nightly(tmp_path):
    (tmp_path / "int4").mkdir()
    return EvalSpec(workdir=str(tmp_path), model="a/b", checkpoint="int4", against="previous")


def test_previous_is_the_last_good_run_of_the_same_spec(nightly):
    assert find_yardstick(nightly) is None
    stored_run(nightly)
    good = stored_run(replace(nightly, against=None, timeout=5.0, memory=10**9, blame=False))
    for status in ("unmet", "failed", "cancelled"):
        stored_run(nightly, status)
    for change in ({"checkpoint": "int8"}, {"model": "a/c"}, {"seed": 1}, {"env": {"A": "1"}}):
        stored_run(replace(nightly, **change))
    stored_run(BenchSpec(config="quick"))
    stored_run(nightly).folder.journal.write_text("damaged\n")

    assert find_yardstick(nightly).id == good.id


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("out/2027-01-03/w4a16", "out/2027-01-04/w4a16", True),
        ("out/2026/12/31/m.gguf", "out/2027/01/01/m.gguf", True),
        ("m_20270103T031500Z", "m_20270104T031207Z", True),
        ("m-20270103-0315", "m-20270104-0316", True),
        ("m-1798182037", "m-1798268437", True),
        ("ci/3fa9c01/m", "ci/b77e2d4/m", True),
        ("ci/build-99/checkpoint-500", "ci/build-100/checkpoint-1000", True),
        ("out/2027-01-04/w4a16", "out/2027-01-04/w8a16", False),
        ("m-2027-01-04-Q4_0.gguf", "m-2027-01-04-Q5_0.gguf", False),
        ("m-g32", "m-g128", False),
        ("Qwen3-4B-2507", "Qwen3-8B-2507", False),
        ("nightly-4bit", "nightly-8bit", False),
        ("fp8-e4m3", "fp8-e5m2", False),
    ],
)
def test_dates_commits_and_build_numbers_do_not_tell_specs_apart(nightly, one, other, alike):
    assert (without_stamps(one) == without_stamps(other)) is alike
    specs = (replace(nightly, checkpoint=path) for path in (one, other))
    assert differing_settings(*specs) == ([] if alike else ["--checkpoint"])


def test_a_path_counts_by_where_it_leads(nightly, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    moved = replace(nightly, workdir=str(elsewhere))
    assert differing_settings(nightly, moved) == ["--checkpoint"]
    assert differing_settings(nightly, replace(moved, checkpoint="../int4")) == []
    tested = (replace(spec, checkpoint=None, command="make test") for spec in (nightly, moved))
    assert differing_settings(*tested) == ["its folder"]
    elsewhere.rmdir()  # as a CI job's is
    assert differing_settings(nightly, moved) == []


def test_a_name_means_its_last_good_run_and_an_id_that_very_run(nightly):
    good, bad = (stored_run(nightly, status, name="int4") for status in ("done", "unmet"))
    found = [find_yardstick(replace(nightly, against=each)).id for each in ("int4", bad.id, "last")]
    assert found == [good.id, bad.id, bad.id]


@pytest.mark.parametrize(
    ("reference", "cause"),
    [("1", "of kind bench"), ("2", "still queued"), ("9", "no run '9'"), (" ", "is empty")],
)
def test_a_run_that_cannot_be_a_yardstick_is_refused(nightly, reference, cause):
    stored_run(BenchSpec(config="quick"))
    queued = stored_run(nightly, None)
    try:
        with pytest.raises(InputError, match=f"^--against.*{cause}"):
            find_yardstick(replace(nightly, against=reference))
    finally:
        queued.folder.journal.unlink()  # it has no runner that could be cancelled
