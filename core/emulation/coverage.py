"""What the emulator makes of a precision, and what it leaves out."""

from collections.abc import Iterable

from mpconsole.core.policies.precision import Precision

_MODELLED_FLAGS = ("fp32",)


def has_exact_products(precision: Precision) -> bool:
    """Whether the multiplier and the sums lose nothing, so that only the dtypes matter."""
    return precision.fidelity == "HiFi4" and precision.fp32


def unmodelled_flags(precisions: Iterable[Precision]) -> list[str]:
    """The flags in use that make no difference to an emulated figure."""
    used = {flag for precision in set(precisions) for flag in precision.flags}
    return sorted(used.difference(_MODELLED_FLAGS))


def emulation_notes(precisions: Iterable[Precision]) -> list[str]:
    """Sentences to show beside a figure that was emulated at these precisions."""
    used = set(precisions)
    notes = []
    if not all(map(has_exact_products, used)):
        notes.append("Math fidelity and bf16 accumulation are emulated approximately.")
    if flags := unmodelled_flags(used):
        notes.append(f"The emulator does not model {', '.join(flags)}.")
    return notes
