"""Numbers as people type them: `90%`, `1e6`, `2_000`."""

import math

from mpconsole.core.errors import InputError


def number(value: object, name: str) -> float:
    try:
        parsed = float(str(value))
    except ValueError:
        parsed = math.nan
    if not math.isfinite(parsed):
        raise InputError(f"{name} must be a number, not {value!r}")
    return parsed


def whole_number(value: object, name: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    parsed = number(value, name)
    if not parsed.is_integer():
        raise InputError(f"{name} must be a whole number, not {value!r}")
    return int(parsed)


def percentage(value: object, name: str) -> float:
    """`90` or `90%`, as 90."""
    parsed = number(str(value).strip().removesuffix("%"), name)
    if not 0 <= parsed <= 100:
        raise InputError(f"{name} must be a percentage from 0 to 100, not {parsed:g}")
    return parsed


def fraction(value: object, name: str) -> float:
    """`0.9` or `90%`, as 0.9."""
    if str(value).strip().endswith("%"):
        return percentage(value, name) / 100
    parsed = number(value, name)
    if not 0 <= parsed <= 1:
        raise InputError(f"{name} must be from 0 to 1, or a percentage with %, not {parsed:g}")
    return parsed
