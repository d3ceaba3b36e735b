"""Keeps tokens out of what a run records and exports."""

import json
import os
import re

MASK = "***"

_WORDS = r"(?:TOKEN|SECRET|PASSWORD|PASSWD|API[_-]?KEY|ACCESS[_-]KEY)"
_SECRET_NAME = re.compile(rf"(^|_){_WORDS}($|_)(?!(\w*_)?(PATH|FILE|DIR|ID|IDS|LIMIT)$)", re.I)
_SHAPES = (
    r"(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})",
    r"sk-(?<![A-Za-z0-9]sk-)[A-Za-z0-9_-]{32,}",
)
# Secrets known by what stands before them: `--token x`, `HF_TOKEN=x`, `https://user:x@host`.
_AFTER_A_NAME = re.compile(
    rf"""(--(?:[\w-]{{0,40}}-)?{_WORDS}[= ]|{_WORDS}=)(?![\d{{$])[^\s"'\\,;&]{{8,}}"""
    r"""|(://[^\s"'/:@\\]{1,100}:)[^\s"'/@\\]{1,200}(?=@)""",
    re.I,
)
_SHORTEST_SECRET = 8  # shorter values would match ordinary words
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def secret_pattern() -> re.Pattern[bytes]:
    """Matches well-known token shapes, and the secrets in this process's environment."""
    values = [
        re.escape(spelling)
        for name, value in os.environ.items()
        if is_secret_name(name) and _could_be_secret(value)
        for spelling in (value, json.dumps(value, ensure_ascii=False)[1:-1])
    ]
    longest_first = sorted(set(values), key=len, reverse=True)
    return re.compile("|".join([*longest_first, *_SHAPES]).encode(errors="surrogateescape"))


def masked(text: str, pattern: re.Pattern[bytes] | None = None) -> str:
    plain = _AFTER_A_NAME.sub(lambda found: (found[1] or found[2]) + MASK, text)
    hidden = (pattern or secret_pattern()).sub(MASK.encode(), plain.encode(errors="replace"))
    return hidden.decode()


def masked_json(line: bytes, pattern: re.Pattern[bytes]) -> bytes:
    """Only strings are touched, so the line stays valid."""
    text = line.decode()
    if not (pattern.search(line) or _AFTER_A_NAME.search(text)):
        return line

    def mask(string: re.Match[str]) -> str:
        return json.dumps(masked(json.loads(string[0]), pattern), ensure_ascii=False)

    return _JSON_STRING.sub(mask, text).encode()


def _could_be_secret(value: str) -> bool:
    word = value.isalpha() and len(value) < 12
    return len(value) >= _SHORTEST_SECRET and not (word or value.isdecimal())
