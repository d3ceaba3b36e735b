"""A winner's requirements beyond the windows of its trials: far out, and on each further corpus."""

import msgspec
from msgspec.structs import replace

from mpconsole.core.measure.devices import EmulatedDevice
from mpconsole.core.measure.emulator import in_ranges
from mpconsole.core.measure.figures import GREEDY
from mpconsole.core.measure.protocol import Measure, Measurement, Setup
from mpconsole.core.measure.reading import Reading, Windows
from mpconsole.core.measure.texts import Texts
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.evidence import EARLY_RISK, RISK, Evidence, window_looks
from mpconsole.core.search.goal import Goal
from mpconsole.core.search.ladder import BASELINE, Ladder, LadderPoint, Rung
from mpconsole.core.search.options import Options
from mpconsole.core.search.study import Config, Study
from mpconsole.core.search.verdicts import Verdict, Verdicts

_MOST_LONG_WINDOWS = 4
_CONFIG = LadderPoint(1)
_ONE_STEP = Ladder((Rung("config", (), 1.0, 0.0),))


class Elsewhere:
    """Each text has a study of its own, of one config and its baseline, outside the journal."""

    def __init__(self, device: EmulatedDevice, goal: Goal, options: Options, texts: Texts) -> None:
        self._device, self._options, self.texts = device, options, texts
        self._goal = Goal(tuple(goal.accuracy), goal.objective, goal.figure)
        self.stops: dict[str, list[int]] = {}  # by corpus, of the last config that was checked

    async def miss(self, config: Measure, baseline: Measure, available: int) -> str:
        """A sentence, or none if it holds everywhere. `available` is of the trials' windows."""
        if not self._goal.requirements:
            return ""
        requests = {_CONFIG: config} | ({} if self._goal.is_absolute else {BASELINE: baseline})
        if self.texts.joined and (miss := await self._far_out(requests, available)):
            return miss
        for name, text in self.texts.further.items():
            if miss := await self._on_corpus(requests, name, text):
                return f"on {name}, {miss}"
        return ""

    async def _far_out(self, requests: dict[LadderPoint, Measure], available: int) -> str:
        """Only a clear failure counts. More windows are read while one looks likely."""
        texts, emulator = self.texts, self._device.emulator
        far, most = range(texts.joined // 2, texts.joined), available // texts.joined
        parts: dict[LadderPoint, list[Measurement]] = {point: [] for point in requests}
        requirements = [each for each in self._goal.requirements if each.figure.name != GREEDY]
        count = min(_MOST_LONG_WINDOWS, most) if requirements else 0
        for number in range(count):
            asked = (texts.long_window(each, number) for each in requests.values())
            answers = await emulator.measure("a long window", *asked, stage="checking far out")
            for own, answer in zip(parts.values(), answers, strict=True):
                own.append(replace(answer.picked(far), available=available))
            study, config = self._study({p: Measurement.joined(own) for p, own in parts.items()})
            evidence = Evidence(study, self._options)
            missed = [each for each in study.missed(config.values) if each in requirements]
            if not missed:
                break
            risk = RISK / 2 if number == count - 1 else EARLY_RISK
            for each in missed:
                margin = evidence.margin(config, each)
                if margin.value < -margin.allowance(risk):
                    start, stop = (n * emulator.setup.window_tokens for n in (far.start, far.stop))
                    miss = each.miss(config.values, study.baseline_values)
                    return f"far out, at tokens {start:,} to {stop:,}, {miss}"
        return ""

    async def _on_corpus(self, requests: dict[LadderPoint, Measure], name: str, text: Setup) -> str:
        """It must pass as it did on the first, with 95 % confidence."""
        stops = self.stops[name] = [self._options.windows]
        while True:
            measured = {
                point: await self._device.measured(name, in_ranges(replace(each, text=text), stops))
                for point, each in requests.items()
            }
            study, config = self._study(measured)
            verdicts = Verdicts(study, Evidence(study, self._options), None)
            looks = window_looks(self._options.windows, measured[_CONFIG].available)
            if verdicts.of(config) is Verdict.PASS:
                return ""
            if verdicts.of(config) is Verdict.FAIL or len(stops) == len(looks):
                return next(iter(study.misses(config)), None) or _unproven(verdicts, config)
            stops.append(looks[len(stops)])

    def _study(self, measured: dict[LadderPoint, Measurement]) -> tuple[Study, Config]:
        trials = [self._trial(point, measurement) for point, measurement in measured.items()]
        study = Study(self._goal, _ONE_STEP, trials)
        config = study.config(_CONFIG)
        assert config
        return study, config

    def _trial(self, point: LadderPoint, measurement: Measurement) -> Trial:
        windows = Windows.joined([measurement], self._options.scored_tokens)
        reading = msgspec.to_builtins(Reading(figures=windows.figures(), windows=windows))
        return Trial(label="", point=msgspec.to_builtins(point), outcome="measured", result=reading)


def _unproven(verdicts: Verdicts, config: Config) -> str:
    requirements = verdicts.study.goal.requirements
    doubted = next(each for each in requirements if verdicts.on(config, each) is not Verdict.PASS)
    return verdicts.study.too_near(config, doubted)
