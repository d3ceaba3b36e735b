"""A result's figures by text and by position, as tables and a line."""

from collections.abc import Iterator, Sequence

from mpconsole.core.measure.breakdown import PERPLEXITY_RATIO, SLICE_FIGURES, Slice
from mpconsole.core.measure.figures import GREEDY, PERPLEXITY
from mpconsole.core.measure.protocol import answer_lengths
from mpconsole.core.measure.validation import Interval
from mpconsole.core.quantities import three_digits
from mpconsole.core.runs.exhibits import Table
from mpconsole.core.search.results import Results

_HEADINGS = dict(
    zip(SLICE_FIGURES, ("perplexity x", "KL", "KL p99", "TOP1 %", "greedy"), strict=True)
)


def evidence_lines(breakdown: Sequence[Slice]) -> Iterator[str]:
    if breakdown and (original := breakdown[0].original_perplexity):
        own = three_digits(breakdown[0].figures[PERPLEXITY].value)
        yield f"perplexity is {own}, where the original's is {three_digits(original)}"
    far = next((each for each in reversed(breakdown) if each.by == "position"), None)
    if far and far.short_kl:
        times = far.figures["kl"].value / far.short_kl
        yield f"at tokens {far.name}, KL is {times:.2f} times that in short windows"


def evidence_tables(results: Results, *, brief: bool = True) -> list[Table]:
    """With `brief`, a command prints only each corpus's rows."""
    if not (slices := results.breakdown):
        return []
    names = [name for name in SLICE_FIGURES if name in slices[0].figures]
    headings = [_HEADINGS[name] for name in names]
    ordered = sorted(slices, key=lambda each: each.by != "corpus")
    rows, floors = [], []
    for each in ordered:
        figures = each.figures | {PERPLEXITY: each.figures.get(PERPLEXITY_RATIO)}
        cells = (_with_margin(name, figures.get(name), each.windows) for name in names)
        rows.append([_label(each), str(each.windows), *cells])
        floors.append([_label(each), *_floor_cells(each, names)])
        if each.by == "corpus":
            rows.append(["  bf16 itself", "", *_floor_cells(each, names)])
    note = (
        "Each figure is from n windows, and has half of its 95 % interval. Perplexity is over the "
        "original's, KL is in nats a token, and TOP1 is how often the top token is the original's. "
        '"bf16 itself" is the original run in bf16, which is the noise floor.'
    )
    if GREEDY in names:
        most = answer_lengths(results.spec.window_tokens)[1]
        note += (
            f' "Greedy" is for how many tokens, of {most}, a greedy answer stays the original\'s.'
        )
    corpora = 2 * sum(each.by == "corpus" for each in slices)
    return [
        Table(
            "Evidence, emulated", ["text", "n", *headings], rows, note, corpora if brief else None
        ),
        *([_perplexities(ordered)] if PERPLEXITY in names else []),
        Table("The noise floor: bf16 itself, emulated", ["text", *headings], floors, brief=0),
    ]


def _perplexities(slices: Sequence[Slice]) -> Table:
    rows = []
    for each in slices:
        own = each.figures[PERPLEXITY]
        cells = list(
            map(three_digits, (each.original_perplexity or 0, own.value, own.low, own.high))
        )
        rows.append([_label(each), *cells[:2], " to ".join(cells[2:]) if each.windows > 1 else ""])
    note = "These intervals are wide, as windows differ. The ratio in the evidence is far surer."
    return Table("Perplexity, emulated", ["text", "original", "this", "95 %"], rows, note, brief=0)


def _label(each: Slice) -> str:
    if each.by == "corpus":
        return each.name.removeprefix("the ")
    return f"at {each.name}" if each.by == "position" else each.name


def _floor_cells(each: Slice, names: Sequence[str]) -> list[str]:
    floor = each.floor | {PERPLEXITY: each.floor.get(PERPLEXITY_RATIO, 1.0)}
    return [three_digits(floor[name]) if name in floor else "" for name in names]


def _with_margin(name: str, figure: Interval | None, windows: int) -> str:
    if figure is None:
        return ""
    like = max(figure.value, 10) if name == GREEDY else figure.value  # a tenth of a token will do
    value, margin = (three_digits(x, like) for x in (figure.value, (figure.high - figure.low) / 2))
    return f"{value}±{margin}" if windows > 1 else value  # one window says nothing of the others
