"""Names and numbers in tables and timings, which a spreadsheet or a person may have respelt."""

import math
import re

from mpconsole.core.errors import InputError
from mpconsole.core.points import Point, Value

CONFIG_NAME = re.compile(
    r"(block|tile|group|split|unroll).*|b[mnk]|(num_)?(warps|stages|ctas)|maxnreg|waves_per_eu"
    r"|matrix_instr_nonkdim|kpack",
    re.IGNORECASE,
)
_OPTION_IN_WORDS = re.compile(r"num (warps|stages|ctas)|waves per eu", re.IGNORECASE)
# Also one whose thousands are set apart. But 007 is a name, and a tile may be 64,128.
_NUMBER_AS_TEXT = re.compile(r"\s*(0|[1-9]\d*|[1-9]([,\s]\d{3})+)(\.\d+)?\s*")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,\s]\d{3})+")
WITH_A_UNIT = re.compile(r"[\d.,]+\s+[^\W\d]+")


def field_name(heading: str) -> str:
    """`Num Warps` is `num_warps`. A kernel's own fields keep their case."""
    words = " ".join(heading.split())
    if not re.fullmatch(r"[\w ]+", words):
        return heading
    return (words.lower() if _OPTION_IN_WORDS.fullmatch(words) else words).replace(" ", "_")


def clean_shape(shape: Point, where: str) -> Point:
    for name, value in shape.items():
        if isinstance(value, str) and _IN_THOUSANDS.fullmatch(value):
            raise _misspelt(name, value, where)
    return {field_name(name): _size(name, value, where) for name, value in shape.items()}


def clean_config(config: Point, where: str) -> Point:
    """Only the usual sizes must be numbers: Intel's `grf_mode` is the text "256"."""
    named = {field_name(name): value for name, value in config.items()}
    for name, value in named.items():
        if CONFIG_NAME.fullmatch(name) and WITH_A_UNIT.fullmatch(str(value)):
            raise _misspelt(name, value, where)
    return {
        name: _size(name, value, where) if CONFIG_NAME.fullmatch(name) else value
        for name, value in named.items()
    }


def _size(name: str, value: Value, where: str) -> Value:
    is_text = isinstance(value, str) and _NUMBER_AS_TEXT.fullmatch(value)
    if is_text or (isinstance(value, float) and not math.isfinite(value)):
        raise _misspelt(name, value, where)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _misspelt(name: str, value: Value, where: str) -> InputError:
    return InputError(f"{where}: {name} is {value!r}: write a plain number")
