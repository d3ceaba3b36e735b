"""A goal: requirements on figures, and one figure to optimise."""

import dataclasses
import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from msgspec.structs import replace

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import parse_yaml
from mpconsole.core.measure.figures import (
    EMULATED_FIGURES,
    GREEDY,
    PATTERN,
    PLAN_FIGURES,
    PRINTED_FIGURES,
    RUNTIME_FIGURES,
    SHARE,
    SIZE,
    SPEED,
    Figure,
    figure_named,
    known_figure,
)
from mpconsole.core.measure.spec import TrialSpec
from mpconsole.core.quantities import fraction, number, size_in_bytes
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import field_name
from mpconsole.core.streams.accuracy import STATISTICS

DEFAULT_RELATIVE = 0.9
SHARE_SLACK = 1e-9  # sums of shares are not exact

Values = Mapping[str, float]  # a config's figures, by name

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_REQUIREMENT = re.compile(r"\s*([^<>=]+?)\s*([<>]=?)\s*([^<>=]+?)\s*")
_SPELLINGS = {
    **{name: f"top1_{name}" for name in STATISTICS},
    "top1": "top1_mean",
    "top5": "top5_mean",
    "samples_per_second": SPEED,
    "speed": SPEED,
    "ttft": "ttft_ms",
    "bytes": SIZE,
    "size": SIZE,
    "greedy": GREEDY,
}


def figure_name(typed: str, own: Collection[str] = ()) -> str:
    """The user's own figures come before our spellings."""
    name = field_name(typed).replace(" ", "_")
    return next((each for each in own if field_name(each) == name), _SPELLINGS.get(name, name))


@dataclass(frozen=True)
class Requirement:
    figure: Figure  # with the direction that the requirement gives it
    operator: str
    value: float
    relative: bool = False  # to the baseline

    @staticmethod
    def parse(text: str, own: Collection[str] = ()) -> "Requirement":
        found = _REQUIREMENT.fullmatch(text.replace("≥", ">=").replace("≤", "<="))
        if not found:
            raise InputError(
                f"--require takes NAME>=VALUE or NAME<=VALUE, not {text!r}; "
                "in a shell, put it in quotes: 'pcc>=0.99'"
            )
        name, sign, typed = found.groups()
        figure = replace(figure_named(figure_name(name, own), own), higher=sign[0] == ">")
        with located(f"--require {text.strip()}"):
            if typed[-1] in "xX×":
                return Requirement(figure, sign, number(typed[:-1], "the factor"), relative=True)
            return Requirement(figure, sign, _bound(typed, figure))

    def bound(self, baseline: Values | None) -> float | None:
        """None while the baseline that it depends on is to come."""
        if not self.relative:
            return self.value
        if baseline is None or self.figure.name not in baseline:
            return None
        start = self.figure.printed(baseline[self.figure.name])
        return float(f"{start * self.factor(start):.14g}")  # 0.9 x 0.99 is 0.891

    def factor(self, start: float) -> float:
        """On the baseline's figure. 0.9x is a tenth less, even of a negative one."""
        return self.value if start >= 0 else 2 - self.value

    def holds(self, values: Values, baseline: Values | None) -> bool:
        """At face value, with no thought of noise."""
        value = values.get(self.figure.name)
        return value is not None and self.allows(value, self.bound(baseline))

    def allows(self, value: float, bound: float | None) -> bool:
        if bound is None:
            return False
        value = self.figure.printed(value)
        if self.operator == ">=" and self.figure.percent and value == self.figure.printed(bound):
            return True  # 90.62 may be 90.625
        slack = SHARE_SLACK if self.figure.name == SHARE else 0
        return bool(_OPERATORS[self.operator](value + slack, bound))

    def miss(self, values: Values, baseline: Values | None) -> str:
        """A sentence on figures for which it does not hold."""
        if self.figure.name not in values or self.bound(baseline) is None:
            return f"there is no {self.figure.label} for {self}"
        value = self.figure.text(values[self.figure.name])
        return f"{self.figure.label} is {value}, which misses {self.text(baseline)}"

    def text(self, baseline: Values | None) -> str:
        """With the bound that a relative one comes to."""
        bound = self.bound(baseline)
        if not self.relative or bound is None:
            return str(self)
        return f"{self} ({self.figure.text(bound)})"

    def shortfall(self, values: Values, baseline: Values | None) -> float:
        """As a share of the bound."""
        value, bound = values.get(self.figure.name), self.bound(baseline)
        if value is None or bound is None:
            return math.inf
        return max(self.figure.sign * (bound - value), 0) / (abs(bound) or 1)

    def stricter(self, steps: int) -> "Requirement":
        """A step is 1 % of the baseline, a point, 0.001 of PCC, or else 5 % of the bound."""
        top = self.figure.top
        step = (
            0.01
            if self.relative
            else {100: 1.0, 1: 0.001}.get(int(top or 0), 0.05 * abs(self.value))
        )
        value = float(f"{self.value + self.figure.sign * steps * step:.6g}")
        return dataclasses.replace(self, value=value if self.relative else min(value, top or value))

    def __str__(self) -> str:
        sized = self.figure.name == SIZE and not self.relative
        value = self.figure.text(self.value) if sized else f"{self.value:.10g}"
        suffix = "x" if self.relative else ""
        return f"{self.figure.name}{self.operator}{value}{suffix}"


def _bound(typed: str, figure: Figure) -> float:
    if figure.name == SIZE:
        return size_in_bytes(typed, "the size")
    if typed.endswith("%") and (figure.top == 1 or figure.name == SHARE):
        return fraction(typed, "the value")
    return number(typed.removesuffix("%"), "the value")


def _requirements(value: object, name: str) -> list[str]:
    if isinstance(value, str):
        value = parse_yaml(value, name) if value.lstrip().startswith("[") else [value]
    entries = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        pairs = entry.items() if isinstance(entry, dict) else [(entry, "")]
        for figure, bound in pairs:
            if bound != "" and not str(bound).lstrip().startswith(tuple("<>≥≤")):
                raise InputError(f"require {figure}: {bound} has no direction: write '>={bound}'")
            entries.append(f"{figure}{bound}")
    # A comma that starts no name is in a number, which is then refused.
    parts = (part for entry in entries for part in re.split(r"[,;]\s*(?=[^\W\d])", entry))
    texts = [part.strip() for part in parts]
    for text in texts:
        Requirement.parse(text)
    return texts


Requirements = Annotated[
    tuple[str, ...],
    About(
        "A bound on a figure; 0.9x is of the baseline.",
        "'NAME>=VALUE'",
        example="pcc>=0.99",
        read=_requirements,
    ),
]


@dataclass(frozen=True)
class Goal:
    requirements: tuple[Requirement, ...]
    objective: Figure
    figure: Figure  # the accuracy that is shown for each trial

    @staticmethod
    def of_search(
        *,
        metric: str,
        threshold: float | None,
        relative: float | None,
        share: float | None,
        fit: int | None,
        require: Sequence[str],
        maximize: str | None,
        minimize: str | None,
        own: Collection[str],
    ) -> "Goal":
        """`threshold`, `relative`, `share` and `fit` are spellings of requirements."""
        usual = figure_named(figure_name(metric), own)
        required = []
        if threshold is not None:
            required.append(Requirement(usual, ">=", threshold))
        if relative is not None:
            required.append(Requirement(usual, ">=", relative, relative=True))
        if share is not None:
            required.append(Requirement(figure_named(SHARE), ">=", share))
        if fit is not None:
            required.append(Requirement(figure_named(SIZE), "<=", fit))
        required += [Requirement.parse(text, own) for text in require]
        kept = [each.figure for each in required if not each.figure.cost]
        accuracy = kept[0] if kept else usual

        if typed := maximize or minimize:
            name = figure_name(typed, own)
            objective = replace(figure_named(name, own), higher=bool(maximize))
            if not known_figure(name):  # it is then whatever the requirements are not
                objective = replace(objective, cost=bool(kept) or not required)
        elif share is not None or fit is not None:
            objective = accuracy
        else:
            objective = figure_named(SIZE)

        if not objective.cost:
            return Goal(tuple(required), objective, objective)
        if not kept:
            required.insert(0, Requirement(usual, ">=", DEFAULT_RELATIVE, relative=True))
        return Goal(tuple(required), objective, accuracy)

    @staticmethod
    def of_gate(require: Sequence[str], own: Collection[str], usual: str = "top1_p5") -> "Goal":
        required = tuple(Requirement.parse(text, own) for text in require)
        kept = [each.figure for each in required if not each.figure.cost]
        return Goal(required, figure_named(SIZE), kept[0] if kept else figure_named(usual))

    @cached_property
    def accuracy(self) -> list[Requirement]:
        return [each for each in self.requirements if not each.figure.cost]

    @cached_property
    def costs(self) -> list[Requirement]:
        return [each for each in self.requirements if each.figure.cost]

    @cached_property
    def figures(self) -> list[Figure]:
        """All that it names, each once, and `figure` first."""
        named: dict[str, Figure] = {}
        for figure in (self.figure, self.objective, *(each.figure for each in self.requirements)):
            named.setdefault(figure.name, figure)
        return list(named.values())

    @property
    def needed(self) -> tuple[str, ...]:
        """What each trial must give. A gate may ask for no accuracy, and take what it gets."""
        asked = {self.objective.name, *(each.figure.name for each in self.requirements)}
        names = (figure.name for figure in self.figures if figure.name in asked)
        return tuple(name for name in names if name not in PLAN_FIGURES)

    @property
    def timed(self) -> list[Figure]:
        """The costs that only a trial can tell."""
        return [each for each in self.figures if each.cost and each.name not in PLAN_FIGURES]

    @property
    def is_absolute(self) -> bool:
        """Whether it can be met without a baseline."""
        return not any(each.relative for each in self.requirements)

    @property
    def leading(self) -> Requirement | None:
        """The first requirement on `figure`."""
        return next((each for each in self.accuracy if each.figure == self.figure), None)

    def threshold(self, baseline: Values | None) -> float | None:
        return self.leading.bound(baseline) if self.leading else None


def check_percentages(typed: Sequence[str], own: Collection[str]) -> None:
    """Beside `pcc>=0.99`, `top1_p5>=0.9` is an easy slip, and one that anything passes."""
    for text in typed:
        each = Requirement.parse(text, own)
        if (
            each.figure.percent
            and 0 < each.value <= 1
            and not (each.relative or text.endswith("%"))
        ):
            raise InputError(
                f"{each}: {each.figure.label} is in percent, so write {100 * each.value:g}, "
                f"or {each.value:g}x for a share of the baseline"
            )


def check_figures(
    spec: TrialSpec, requirements: Sequence[Requirement], *others: Figure, by_pattern: bool = False
) -> None:
    """Refuse a figure that no trial could give."""
    given: tuple[str, ...] = EMULATED_FIGURES if spec.emulated else RUNTIME_FIGURES
    if spec.has_own_test:
        given = (*PRINTED_FIGURES, *spec.figure)
    known = [*given, *PLAN_FIGURES, PATTERN] if by_pattern else [*given, *PLAN_FIGURES]
    figures = (*others, *(each.figure for each in requirements))
    real = "--runtime llama.cpp" if spec.is_for_llama_cpp else "--test or --command"
    for name in (figure.name for figure in figures):
        if spec.runtime and name in PRINTED_FIGURES and name not in known:
            raise InputError(f"llama.cpp's programs give no {name}, only {', '.join(given)}")
        if name in EMULATED_FIGURES and name not in (*known, *PRINTED_FIGURES):
            own = ": read your test's with --figure" if spec.has_own_test else ""
            raise InputError(f"only the emulator measures {name}{own}")
        if name in PRINTED_FIGURES and name not in known:
            raise InputError(f"the emulator has no {name}: add {real}")
        if name not in known:
            own = f" (--figure {name}=REGEX reads your own)" if spec.has_own_test else ""
            raise InputError(f"{unknown('figure', name, known)}{own}")
    for each in requirements:
        figure = each.figure
        if figure.name == SPEED and spec.emulated and not each.relative:
            raise InputError(
                f"{each}: the emulator only estimates speed, so bound it by the baseline's, "
                f"as in 1.2x, or add {real}"
            )
        ours = figure.name not in spec.figure and not each.relative
        if ours and figure.top is not None and each.value > figure.top:
            raise InputError(f"{each}: {figure.label} is at most {figure.top:g}")
        if figure.name == SIZE and spec.modules:
            raise InputError("a list of --modules does not say their sizes: give --model")
