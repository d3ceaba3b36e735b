"""A job that prints without end costs neither its time limit nor the runner's memory."""

import asyncio

from mpconsole.core.devices.jobs import Exit, Job
from mpconsole.core.runs import attempt
from mpconsole.core.streams.accuracy import Top1, Top5
from mpconsole.core.streams.autotuning import Winner
from mpconsole.core.streams.events import KeptEvents
from support.engine import finished, start, values


class Printer:
    """A lease whose job prints all at once, and then ends or hangs."""

    def __init__(self, text, hangs):
        self.text, self.hangs = text, hangs

    async def execute(self, job, log, scratch):
        log.write_text(self.text)
        await asyncio.sleep(600 if self.hangs else 0)
        return Exit(code=0)


def top1(figure):
    return f"TOP1 p5={figure}%\n"


async def attempted(tmp_path, text, timeout, hangs=False):
    report, seen = attempt.Report(tmp_path / "log", tmp_path), []
    job, watch = Job(label="", argv=(), timeout=timeout), attempt.Watch(on_event=seen.append)
    await attempt.attempt(Printer(text, hangs), job, report, watch)
    return report, len(seen)


async def test_a_flood_keeps_the_last_figure_and_that_they_differed(tmp_path):
    text = "TOP5 p5=99%\n" + top1(90) * 5000 + top1(10) + top1(90) * 5000
    report, seen = await attempted(tmp_path, text, 600)
    assert (report.ok, seen, report.all(Top5)) == (True, 10_002, [Top5(p5=99)])
    assert (report.all(Top1)[-1], {event.p5 for event in report.all(Top1)}) == (
        Top1(p5=90),
        {10, 90},
    )
    assert len(report.events) < 1200


async def test_once_time_is_up_only_the_end_of_a_log_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "_READING_SECONDS", 0)
    monkeypatch.setattr(attempt, "CHUNK_BYTES", 1000)
    for hangs in (True, False):
        report, seen = await attempted(tmp_path, top1(90) * 1_000_000 + top1(42), 0.01, hangs)
        assert (report.failure()[0], report.all(Top1)[-1]) == ("timed_out", Top1(p5=42))
        assert seen < 500_000


def test_every_tuning_of_a_long_script_is_kept():
    kept, winners = KeptEvents(), [Winner("gemm", str(key)) for key in range(20_000)]
    for winner in winners:
        kept.add(winner)
    assert (kept.in_order(), kept.thinned) == (winners, set())


def test_a_flood_of_progress_lines_does_not_fill_the_journal():
    state = finished(start("seq -f '[progress] stage %g 1/1' 20000; echo result 1"))
    assert values(state) == ["1"]
    assert 0 < len(state.stages) < 2000
