"""The blame as a few lines, tables, a chart and a part of `--json`."""

from collections.abc import Iterator
from typing import Any

from mpconsole.core.measure.blame import Blame, Part
from mpconsole.core.quantities import plural, three_digits
from mpconsole.core.runs.exhibits import Bars, Table

_PRINTED_PARTS, _LISTED_PARTS, _NAMED_BROKEN = 5, 30, 3


def blame_lines(blame: Blame | None) -> Iterator[str]:
    if not (blame and blame.parts and blame.total):
        return
    for part in blame.broken[:_NAMED_BROKEN]:
        yield f"{part.label} is broken: {part.broken}"
    if more := len(blame.broken[_NAMED_BROKEN:]):
        yield f"so {'are' if more > 1 else 'is'} {more} more {plural('part', more)}"
    worst = max(blame.parts, key=lambda part: part.kl)
    is_rounding = blame.measured and blame.adds_up and not worst.broken
    kind = ", an ordinary rounding error" if is_rounding else ""
    yield f"{worst.label} is most to blame, with {blame.share_text(worst.kl)} of the KL{kind}"
    if blame.measured and not blame.adds_up:
        yield (
            f"the parts add up to {blame.total / blame.measured:.0%} of the KL, so the blame is "
            "unsure: a gradient misses jumps, such as a token that goes to another expert"
        )


def blame_tables(blame: Blame | None) -> list[Table]:
    if not (blame and blame.parts and blame.total):
        return []
    is_checked = blame.measured is not None
    headings = ["part", "KL", "share", *(["restored", "format"] if is_checked else [])]
    listed = blame.parts[: max(_LISTED_PARTS, len(blame.broken))]
    note = "Each part's KL is estimated from one backward pass, in nats a token."
    if is_checked:
        note += (
            f" All {len(blame.parts)} add up to {three_digits(blame.total)}, where "
            f"{three_digits(blame.measured or 0)} was measured. "
            '"Restored" is the KL that went when the original was put back.'
        )
    layers = [
        ["outside" if layer is None else str(layer), three_digits(kl), blame.share_text(kl)]
        for layer, kl in blame.by_layer.items()
    ]
    rows = [_part_row(part, blame)[: len(headings)] for part in listed]
    return [
        Table(f"{blame.title}: the worst parts", headings, rows, note, _PRINTED_PARTS),
        Table(f"{blame.title} by layer", ["layer", "KL", "share"], layers, brief=0),
    ]


def blame_chart(blame: Blame | None) -> Bars | None:
    if not (blame and blame.total):
        return None
    layers = sorted(blame.by_layer.items(), key=lambda item: (item[0] is None, item[0]))
    values = [("outside" if layer is None else f"layer {layer}", kl) for layer, kl in layers]
    return Bars("Each layer's part of the KL, emulated", "nats a token", values)


def blame_document(blame: Blame | None) -> dict[str, Any]:
    parts = [
        {
            "name": part.name,
            "kl": part.kl,
            "layer": part.layer,
            "format": part.format or None,
            "restored": part.restored,
            "broken": part.broken or None,
            "members": part.members,
        }
        for part in (blame.parts if blame else ())
    ]
    layers = blame.by_layer.items() if blame else ()
    return {
        "blame": parts,
        "blame_by_layer": [{"layer": layer, "kl": kl} for layer, kl in layers],
    }


def _part_row(part: Part, blame: Blame) -> list[str]:
    restored = "" if part.restored is None else three_digits(part.restored)
    format = f"{part.format} BROKEN".strip() if part.broken else part.format
    return [part.label, three_digits(part.kl), blame.share_text(part.kl), restored, format]
