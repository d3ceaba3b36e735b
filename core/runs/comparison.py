"""What a kind of run gives so that its runs can be set side by side."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.settings import result_settings
from mpconsole.core.runs.spec import RunSpec


@dataclass(frozen=True)
class Quantity:
    """A number that a run ended with."""

    label: str
    value: float
    format: Callable[[float], str] = "{:,.0f}".format  # with its unit
    margin: float | None = None  # half of its 95 % interval
    heading: str = ""  # in a summary table, which leaves out those with none

    @property
    def text(self) -> str:
        margin = f" ±{self.format(self.margin).split()[0]}" if self.margin else ""
        return self.format(self.value) + margin

    def change_from(self, first: "Quantity | None") -> str:
        if first is None or self.format(first.value) == self.format(self.value):
            return ""
        size = self.format(abs(self.value - first.value)).replace("%", "points")
        return f"{'+' if self.value > first.value else '-'}{size}"


@dataclass(frozen=True)
class Line:
    """One thing in each of the runs."""

    label: str
    texts: Sequence[str]
    changes: Sequence[str] = ()  # against the first run
    values: Sequence[object] = ()  # for a script
    changes_matter_most: bool = False  # as verdicts do

    @property
    def differs(self) -> bool:
        return len(set(self.texts)) > 1

    def cell(self, run: int) -> str:
        change = self.changes[run] if self.changes else ""
        text = self.texts[run] or "-"
        return f"{text} ({change})" if change else text

    def brief(self, run: int) -> str:
        """For a column that is too narrow for the cell."""
        if self.changes_matter_most and self.changes[run]:
            return self.changes[run]
        return self.texts[run]


@dataclass(frozen=True)
class Curves:
    x: str
    y: str
    points: Sequence[Sequence[tuple[float, float]]]  # of each run
    logarithmic: bool = False  # in y


@dataclass(frozen=True)
class Comparison:
    parts: Mapping[str, Sequence[Line]] = field(default_factory=dict)  # by heading
    curves: Curves | None = None


def quantity_lines(outcomes: Sequence[Iterable[Quantity]]) -> list[Line]:
    by_label = [{quantity.label: quantity for quantity in outcome} for outcome in outcomes]
    lines = []
    for label in dict.fromkeys(label for outcome in by_label for label in outcome):
        found = [outcome.get(label) for outcome in by_label]
        texts = [each.text if each else "" for each in found]
        changes = [each.change_from(found[0]) if each else "" for each in found]
        lines.append(Line(label, texts, changes, [each and each.value for each in found]))
    return lines


def setting_lines(specs: Sequence[RunSpec]) -> list[Line]:
    """Of the settings that differ, but for where files went, which changes no result."""
    lines = []
    for setting in result_settings(type(specs[0])):
        values = [getattr(spec, setting.name) for spec in specs]
        if any(value != values[0] for value in values):
            texts = [BY_FORM.mask(setting.text(value)) or "not set" for value in values]
            label = setting.flag if setting.about.option else setting.name
            lines.append(Line(label, texts, values=BY_FORM.mask_data(values)))
    return lines


def time_curves(item: str, times: Sequence[Sequence[float | None]], unit: str) -> Curves:
    """`times` has each run's for each item. They are laid out from the first run's fastest."""
    ordered = sorted((each for each in times if all(each)), key=lambda each: each[0] or 0)
    runs = zip(*ordered, strict=True)
    points = [[(place, time or 0) for place, time in enumerate(run, 1)] for run in runs]
    return Curves(f"{item}, from the fastest", unit, points, logarithmic=True)
