"""A result's figures by text and by position, as tables and a line."""

from collections.abc import Iterator, Mapping, Sequence

from mpconsole.core.measure.breakdown import SLICE_FIGURES, Slice
from mpconsole.core.measure.figures import GREEDY
from mpconsole.core.measure.protocol import answer_lengths
from mpconsole.core.measure.validation import Interval
from mpconsole.core.quantities import three_digits
from mpconsole.core.runs.exhibits import Table
from mpconsole.core.search.results import Results

_HEADINGS = dict(
    zip(SLICE_FIGURES, ("perplexity", "KL", "KL p99", "TOP1 %", "greedy"), strict=True)
)


def far_out_lines(breakdown: Sequence[Slice]) -> Iterator[str]:
    far = next((each for each in reversed(breakdown) if each.by == "position"), None)
    if far and far.short_kl:
        times = far.figures["kl"].value / far.short_kl
        yield f"at tokens {far.name}, KL is {times:.2f} times that in short windows"


def evidence_tables(results: Results, *, brief: bool = True) -> list[Table]:
    """With `brief`, a command prints only each corpus's rows."""
    if not (slices := results.breakdown):
        return []
    names = [name for name in SLICE_FIGURES if name in slices[0].figures]
    headings = ["text", "windows", *(_HEADINGS[name] for name in names)]
    ordered = sorted(slices, key=lambda each: each.by != "corpus")
    rows, floors = [], []
    for each in ordered:
        figures = (_with_margin(each.figures.get(name)) for name in names)
        rows.append([_label(each), str(each.windows), *figures])
        floors.append([_label(each), *_floor_cells(each.floor, names)])
        if each.by == "corpus":
            rows.append(["  bf16 itself", "", *_floor_cells(each.floor, names)])
    note = (
        "Each figure has half of its 95 % interval. KL is in nats a token, and TOP1 is how often "
        'the top token is the original\'s. "bf16 itself" is the original run in bf16, '
        "which is the noise floor."
    )
    if GREEDY in names:
        most = answer_lengths(results.spec.window_tokens)[1]
        note += (
            f' "Greedy" is for how many tokens, of {most}, a greedy answer stays the original\'s.'
        )
    corpora = 2 * sum(each.by == "corpus" for each in slices)
    return [
        Table("Evidence, emulated", headings, rows, note, corpora if brief else None),
        Table("The noise floor: bf16 itself, emulated", ["text", *headings[2:]], floors, brief=0),
    ]


def _label(each: Slice) -> str:
    if each.by == "corpus":
        return each.name.removeprefix("the ")
    return f"at {each.name}" if each.by == "position" else each.name


def _floor_cells(floor: Mapping[str, float], names: Sequence[str]) -> list[str]:
    return [three_digits(floor[name]) if name in floor else "" for name in names]


def _with_margin(figure: Interval | None) -> str:
    if figure is None:
        return ""
    margin = (figure.high - figure.low) / 2
    return f"{three_digits(figure.value)} ±{three_digits(margin, like=figure.value)}"
