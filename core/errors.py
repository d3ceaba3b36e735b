"""The two errors that reach a person, each as one line."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user gave is wrong. Commands exit with 2."""


class RunError(RuntimeError):
    """The input was fine, but the work could not be finished. Commands exit with 1."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put the place in front of any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name outside a fixed set, with the nearest name or else all of them."""
    names = list(known)
    by_lower = {known_name.lower(): known_name for known_name in names}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return InputError(f"unknown {what} {name!r}: did you mean {by_lower[nearest[0]]!r}?")
    return InputError(f"unknown {what} {name!r}: choose from {', '.join(names) or 'none'}")
