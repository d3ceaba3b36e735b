"""A search or an eval as the engine's strategy: a sampler's configs, checked and settled."""

from collections.abc import Callable, Iterable, Sequence

from mpconsole.core.errors import RunError
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.checks import Action, Advice, Checks, Measure, Refuse
from mpconsole.core.search.evidence import Evidence
from mpconsole.core.search.goal import Goal
from mpconsole.core.search.ladder import BASELINE, Ladder, LadderPoint
from mpconsole.core.search.model.posterior import Posterior
from mpconsole.core.search.options import Options
from mpconsole.core.search.samplers.bisection import Bisection
from mpconsole.core.search.samplers.expected_gain import AnyConfig, UpTheLadder
from mpconsole.core.search.samplers.fixed import Fixed, point_that_fits
from mpconsole.core.search.samplers.sampler import Sampler
from mpconsole.core.search.study import Config, Row, Study
from mpconsole.core.search.verdicts import Verdict, Verdicts

_MOST_DISPROVED = 5  # by then, no reading of the device is worth having
# Readings from which `--against` learns a device's noise. More would buy little, since two nights
# differ by more than any number of repeats can average away.
_NOISY_READINGS = 5
_STEADY_READINGS = 3  # if they all agree exactly


class SearchStrategy:
    """`ask` raises to end the run."""

    def __init__(
        self,
        ladder: Ladder,
        goal: Goal,
        options: Options,
        advice: Advice | None,
        warn: Callable[[str], None],
        *,
        void: Iterable[float] = (),
        earlier_jobs: int = 0,
        inherited: int = 0,
    ) -> None:
        """Without `advice` nothing is checked, as suits the emulator, which repeats itself.

        `earlier_jobs` is as in Study. The first `inherited` trials are another run's, and cost this
        one nothing.
        """
        self._ladder, self._goal, self._options = ladder, goal, options
        self._advice, self._warn = advice, warn
        self._earlier_jobs, self._inherited = earlier_jobs, inherited
        self.void = set(void)
        self.posterior = None if options.given else Posterior(ladder, goal)
        self._sampler = _choose_sampler(ladder, goal, options, self.posterior)
        self._learns = isinstance(self._sampler, UpTheLadder | AnyConfig)
        self._trials: list[Trial] = []
        self._pending: set[LadderPoint] = set()
        self.repeating = False  # a repeat runs alone, so that "since" has one meaning
        self._disproved = 0
        self._take_stock()

    def tell(self, point: LadderPoint, trial: Trial) -> None:
        self._trials.append(trial)
        self._pending.discard(point)
        self.repeating = False
        self._take_stock()

    def ask(self) -> LadderPoint | None:
        if self.repeating:
            return None
        while True:
            action = self._checks.after_a_trial() if self._checks else None
            if action is None and (point := self._new_point()):
                self._pending.add(point)
                return point
            if self._pending:
                return None
            action = action or self._last_steps()
            if action is None:
                for warning in self._checks.warnings() if self._checks else ():
                    self._warn(warning)
                return None
            if isinstance(action, Measure):
                self.repeating = True
                return action.point
            self._make_void(action.rows)
            if isinstance(action, Refuse):
                raise RunError(action.why)
            if action.why:
                self._count_disproof(action.why)

    @property
    def leader(self) -> Config | None:
        """The best config so far that may yet pass. Failing that, an unsettled baseline."""
        baseline = self.study.baseline
        if leader := self._sampler.leader(self.verdicts):
            return leader
        return baseline if baseline and self.verdicts.of(baseline) is Verdict.OPEN else None

    @property
    def winner(self) -> Config | None:
        leader = self.leader
        return leader if leader and self.verdicts.of(leader) is Verdict.PASS else None

    def trials_left(self) -> int:
        """A guess, for the progress bar."""
        if not (self._pending or self.repeating):
            return 0
        usual = self._sampler.expected_trials()
        usual = min(usual, self._options.max_configs or usual)
        return max(usual - len(self.study.configs), 0) + 1

    def _take_stock(self) -> None:
        self.study = Study(self._goal, self._ladder, self._trials, self.void, self._earlier_jobs)
        evidence = Evidence(self.study, self._options)
        if self.posterior:
            self.posterior.update(self.study, evidence)
        self.verdicts = Verdicts(self.study, evidence, self.posterior if self._learns else None)
        self._checks = (
            Checks(self.study, evidence, self._options, self._advice) if self._advice else None
        )

    def _new_point(self) -> LadderPoint | None:
        """The baseline comes first, and the search stops there if even that is not accurate."""
        study, options = self.study, self._options
        spent = sum(config.rows[0].number > self._inherited for config in study.configs)
        if options.max_configs and spent + len(self._pending) >= options.max_configs:
            return None
        if study.baseline is None:
            if not self._may_skip_baseline:
                return None if self._pending or study.config(BASELINE) else BASELINE
        elif not options.given and all(map(self.verdicts.is_inaccurate, study.measured)):
            return None
        point = self._sampler.propose(self.verdicts, self._pending)
        if point or self._pending or options.given or study.config(BASELINE) or study.too_large:
            return point
        return BASELINE if self.leader is None else None  # only a config that passed is exported

    @property
    def _may_skip_baseline(self) -> bool:
        wishes = self._options.skip_baselines or self._options.given
        return wishes and self._goal.is_absolute and not isinstance(self._sampler, AnyConfig)

    def _last_steps(self) -> Action | None:
        """When no new config is worth a trial: settle the leader's verdict, and check the end."""
        leader = self.leader
        if leader and self.verdicts.of(leader) is Verdict.OPEN:
            return Measure(self.verdicts.next_to_settle(leader))
        if leader and self._needs_repeat(leader):
            return Measure(leader.point)
        if self._checks is None:
            options = self._options
            repeats_times = options.in_runtime and options.confirm and self._goal.timed
            return (
                Measure(leader.point) if repeats_times and leader and not leader.rows[1:] else None
            )
        surprised = bool(self._learns and self.posterior and self.posterior.was_surprised())
        return self._checks.at_the_end(leader, surprised=surprised)

    def _needs_repeat(self, config: Config) -> bool:
        """For `--against`. A config that has missed its goal is worth no more trials."""
        is_noisy = self._checks is not None or self._options.in_runtime
        if not (is_noisy and self._options.gauges_noise) or config is not self.winner:
            return False
        is_steady = all(len(set(config.repeats(name))) == 1 for name in config.figures)
        return len(config.measured) < (_STEADY_READINGS if is_steady else _NOISY_READINGS)

    def _make_void(self, rows: Sequence[Row]) -> None:
        self.void.update(row.trial.at for row in rows)
        self._take_stock()

    def _count_disproof(self, why: str) -> None:
        self._disproved += 1
        if self._disproved == _MOST_DISPROVED:
            self._make_void(self.study.standing)
            raise RunError(f"the device is too unsteady to search on: yet again, {why}")
        self._warn(why)


def _choose_sampler(
    ladder: Ladder, goal: Goal, options: Options, posterior: Posterior | None
) -> Sampler:
    """By what is known of the model and asked of it, never by how the goal is spelt."""
    if posterior is None:
        return Fixed(LadderPoint.of(range(min(len(ladder), 1))))
    is_foreseen = ladder.scored and not goal.timed
    if not goal.objective.cost:
        if is_foreseen and len(goal.requirements) == 1 and goal.is_absolute:
            return Fixed(point_that_fits(ladder, goal.requirements[0]))
    elif options.bisects:
        return Bisection(ladder, skip_baselines=options.skip_baselines)
    elif posterior.on_ladder or (is_foreseen and options.skip_baselines and goal.is_absolute):
        return UpTheLadder(posterior, options.effort)
    return AnyConfig(posterior, options.effort, options.max_configs)
