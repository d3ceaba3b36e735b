"""The variables that a `.env` file sets, as a shell that sourced it would have them."""

import re
from dataclasses import dataclass

from mpconsole.core.errors import InputError

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\;])++"""
_TOKEN = re.compile(
    rf"(?P<gap>[^\S\n]+|\\\n|#[^\n]*)|(?P<end>\n)|(?P<word>;|{_WORD})|(?P<unclosed>.)", re.DOTALL
)
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)
_EXPANSION = r"\$\{(?P<braced>\w+)\}|\$(?P<bare>[A-Za-z_]\w*)|(?P<other>\$[^\s;]|`)"
_UNQUOTED = re.compile(
    rf"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)|{_EXPANSION}""",
    re.DOTALL,
)
_QUOTED = re.compile(rf"""\\(?P<escaped>[$`"\\\n])|{_EXPANSION}""")
_DECLARATIONS = frozenset(("export", "declare", "readonly", "typeset", "set"))
_DEPTH = {"if": 1, "case": 1, "do": 1, "{": 1, "fi": -1, "esac": -1, "done": -1, "}": -1}


@dataclass(frozen=True)
class Variable:
    value: str
    doubt: str = ""  # why only a shell could tell the value, or would not give what was meant


class _UnknownError(Exception):
    """A value that depends on more than the file."""


def shell_variables(text: str) -> dict[str, Variable]:
    """Nothing is run. Commands other than assignments and `unset` are passed over."""
    variables: dict[str, Variable] = {}
    depth = 0
    for line, words in _lines(text):
        steps = [_DEPTH.get(word, 0) for word in words]
        is_conditional = depth > 0 or any(steps) or "&&" in words or "||" in words
        depth += sum(steps)
        if is_conditional:
            _assign(line, words, variables, f"only a shell can tell whether line {line} is run")
        elif words[0] == "unset":
            variables = {name: each for name, each in variables.items() if name not in words}
        elif words[0] in _DECLARATIONS or _ASSIGNMENT.match(words[0]):
            _assign(line, words, variables, "")
    return variables


def _lines(text: str) -> list[tuple[int, list[str]]]:
    """The number on which each starts, with its words as they are written. A `;` is one."""
    lines: list[tuple[int, list[str]]] = [(1, [])]
    number = 1
    for token in _TOKEN.finditer(text):
        if token["unclosed"]:
            raise InputError(f"line {number} opens a quote that it never closes")
        number += token[0].count("\n")
        if token["word"]:
            lines[-1][1].append(token["word"])
        elif token["end"]:
            lines.append((number, []))
    return [(number, words) for number, words in lines if words]


def _assign(line: int, words: list[str], variables: dict[str, Variable], doubt: str) -> None:
    for place, word in enumerate(words):
        if not (found := _ASSIGNMENT.fullmatch(word)):
            continue
        name, written = found["name"], found["value"]
        if found["appends"]:
            written = f"${{{name}}}{written}"
        if _is_cut(written, words[place + 1 :]):
            cut = f"on line {line}, a shell would cut the value short: put it in quotes"
            variables[name] = Variable(written, cut)
            continue
        try:
            variables[name] = Variable(_expanded(_UNQUOTED, written, variables), doubt)
        except _UnknownError as unknown:
            cause = f"line {line} has {unknown}, which only a shell can work out: write it out"
            variables[name] = Variable(written, cause)


def _is_cut(value: str, rest: list[str]) -> bool:
    """Whether the word after a value looks like more of it, and not like a command."""
    following = next((word for word in rest if word != ";"), None)
    if following is None or following in _DECLARATIONS or following in _DEPTH:
        return False
    if "=" in following:
        return not (_ASSIGNMENT.match(following) and following.partition("=")[0].isupper())
    return not value.endswith(("'", '"'))


def _expanded(pattern: re.Pattern[str], text: str, variables: dict[str, Variable]) -> str:
    def meaning(found: re.Match[str]) -> str:
        part = found[found.lastgroup or 0]
        match found.lastgroup:
            case "single":
                return part
            case "double":
                return _expanded(_QUOTED, part, variables)
            case "escaped":
                return "" if part == "\n" else part
            case "braced" | "bare" if part in variables and not variables[part].doubt:
                return variables[part].value
        raise _UnknownError(found[0])

    return pattern.sub(meaning, text)
