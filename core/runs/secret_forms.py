"""Where a text holds a secret, going by its form alone: a token's shape, or what stands before."""

import re
import string
from collections.abc import Iterator

from mpconsole.core.runs.secret_urls import url_spans

Span = tuple[int, int]

# These end the name of a secret, whatever stands before them.
_SURE = ("secret", "password", "passwd", "passphrase", "apikey", "credential", "credentials")
# These do too, unless the name is about a language model's tokens or a table's keys...
_LIKELY = ("key", "pass", "pwd", "pat", "auth")
_ORDINARY = re.compile(
    r"max|min|num|n|per|first|last|next|new|start|end|stop|special|eos|bos|pad|unk|sep|cls|mask"
    r"|image|sort|cache|text|label|input|output|metric|dict|forward|backward|single|multi"
)
# ...and with one of these in it, there is no doubt.
_OF_ACCESS = re.compile(
    r"api|access|auth|secret|private|bearer|refresh|license|account|subscription|db"
    r"|hf|hub|gh|github|wandb"
)
# These end the name of a variable that says where a secret is, or how it is used.
_ABOUT_A_SECRET = ("path", "file", "dir", "id", "ids", "limit", "credentials")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_LONGEST_NAME = 80
_NAME_END = re.compile(
    r"(?:token|secret|pass|pwd|key|auth|credential|hook|pat(?![a-z]))[\w-]*", re.I
)
_VALUE = r"""(?:(?P<quote>\\?["'])(?P<quoted>.+?)(?<!\\)(?P=quote)|["']?(?P<bare>[^\s"']+))"""
_AFTER_A_FLAG = re.compile(rf"""(?:=|["'],\s*(?!["']--)|(?:[^\S\n]|\\\n)+(?!--|-\w\b)){_VALUE}""")
_AFTER_A_NAME = re.compile(rf"""(?:=(?!=)| = |\\?["']: *|: +){_VALUE}""")
_NO_VALUE = re.compile(r"(?i:true|false|none|null|yes|no|on|off)|\*+|\$[A-Z_]\w*|\$?[{(\[].*")
_QUANTITY = re.compile(r"\d{1,5}|\d+[.,][\d.,]*[a-z/%]*")

_FORMS = tuple(
    map(
        re.compile,
        (
            r"(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,})",
            r"(sk-(?<![A-Za-z0-9]sk-)[A-Za-z0-9_-]{32,})",
            r"""(?i)authorization\\?["']?[:=] *\\?["']?(?:(?:bearer|basic|token|apikey) +)?+"""
            r"""([^\s"'\\]+)""",
            r"(?i)\bbearer +(?=[a-z]*[\d._-]\w)([\w.~+/=-]+)",
            r"""\bCookie: *([^\n"'\\]+)""",
            r"""\bcurl\b[^\n]{0,500}? (?:-u *|--user[= ])["']?[^\s:"']*:([^\s"']+)""",
            r"\b(xox[abeprs]-[\w-]{10,}|AIza[\w-]{35}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)",
        ),
    )
)
_ANY_HINT = re.compile(
    r"token|secret|pass|pwd|key|auth|cred|pat|bearer|cookie|hook|curl|hf_|gh._|sk-|xox|aiza|eyj"
)


def _may_name_a_secret(name: str) -> bool:
    """Of a variable or an option."""
    *before, last = _words(name) or [""]
    if last.endswith(_SURE) or (last != "pwd" and last.endswith(("pwd", "accesskey"))):
        return last != "oldpwd"
    if "no" in before or (any(map(_ORDINARY.fullmatch, before)) and not _of_access(before)):
        return False
    shouted = name.isupper() and bool(before)
    flag = name.startswith("--") and (bool(before) or last != "pass")
    return last.endswith("token") or (last in _LIKELY and (shouted or flag or _of_access(before)))


def is_secret(name: str, value: str) -> bool:
    """Whether this setting is one. `BLOCK_KEY=64` and `next token: the` are not."""
    if not value or _NO_VALUE.fullmatch(value):
        return False
    if _is_webhook(name, value):
        return True
    if not _may_name_a_secret(name):
        return False
    *before, last = _words(name)
    if last not in ("token", *_LIKELY) or _of_access(before) or name == "--token":
        return True
    in_prose = name in ("token", "Token")
    return not _QUANTITY.fullmatch(value) and (is_distinctive(value) or not in_prose)


def is_surely_secret(variable: str, value: str) -> bool:
    """Whether a variable is one beyond doubt, which `COMPILE_PASS=fold` is not.

    Its name may go on after the word that tells, as in `DB_PASSWORD_PROD`.
    """
    words = _words(variable)
    if not words or words[-1] in _ABOUT_A_SECRET:
        return False
    if _is_webhook(variable, value):
        return True
    for place, word in enumerate(words):
        tells = word.endswith(_SURE) or word == "token"
        if tells or (word == "key" and _of_access(words[:place])):
            name_so_far = "_".join(words[: place + 1]).upper()
            if is_secret(name_so_far, value) or is_distinctive(value):
                return True
    return False


def is_distinctive(value: str) -> bool:
    """Too long or too odd to stand in a text by chance."""
    word = value.isalpha() and len(value) < 12
    return len(value) >= 8 and not (word or (value.isdecimal() and len(value) < 12))


def secret_spans(text: str) -> Iterator[Span]:
    """In no order, and they may overlap."""
    yield from (span for span in url_spans(text) if not _NO_VALUE.fullmatch(text[slice(*span)]))
    if not _ANY_HINT.search(text.lower()):
        return
    for form in _FORMS:
        for found in form.finditer(text):
            if not _NO_VALUE.fullmatch(found[1]):
                yield found.span(1)
    for end in _NAME_END.finditer(text):
        if span := _named_value(text, end):
            yield span


def _named_value(text: str, end: re.Match[str]) -> Span | None:
    before = text[max(0, end.start() - _LONGEST_NAME) : end.start()]
    lead = before.rstrip(_NAME_CHARACTERS)
    name = before[len(lead) :] + end[0]
    found = (_AFTER_A_FLAG if name.startswith("-") else _AFTER_A_NAME).match(text, end.end())
    if not found or lead.endswith("/"):  # a folder such as runs/token=128
        return None
    group = "quoted" if found["quote"] else "bare"
    value = found[group]
    if group == "bare":
        value = value.partition("&")[0] if lead.endswith(("?", "&")) else value.rstrip(",;)}\\")
    start = found.start(group)
    return (start, start + len(value)) if is_secret(name, value) else None


def _is_webhook(name: str, value: str) -> bool:
    """Whoever has its address can post to it, however that address looks."""
    return "hook" in name.lower() and bool(re.match(r"https?://[^/\s]+/[^\s*]", value))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _of_access(words: list[str]) -> bool:
    return any(map(_OF_ACCESS.fullmatch, words))
