"""The parts of a URL that let its holder in: a password, a signature, or a webhook's path."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

_SLASH = r"(?:\\?/)"  # some writers of JSON escape it
_END = r"""\s"'<>`"""
_SEGMENT = r"[\w@.:~%+=-]"

_CREDENTIALS = tuple(
    map(
        re.compile,
        (
            # A password may hold a bare slash or @, and the user may be an e-mail address.
            rf""":{_SLASH}{{2}}[^\s"'/:]{{0,200}}:(?!x-oauth-basic@)([^\s"'/]{{1,500}})@""",
            rf""":{_SLASH}{{2}}[^\s"'/:@[]{{0,200}}:(?!\d*[/,]|[${{]|x-oauth-basic@)([^\s"'@]{{1,500}})@""",
            rf"""(?:https?|wss?|nats|rediss?):{_SLASH}{{2}}(?!git@)([^\s"'/:@]{{1,500}})"""
            r"(?::(?:x-oauth-basic)?)?@",
            r"""\w:([^\s"':/]{1,500})@(?:tcp|unix)\(""",  # the DSN of Go's MySQL driver
            r"""jdbc:oracle:\w+:\w+/([^\s"'@]{1,500})@""",
        ),
    )
)
_PARAMETER = re.compile(
    r"(?i)(?:[?&]|&amp;|\\u0026)"
    r"(?:[\w.-]*(?:signature|sig|hmac|secret|password)|key|code|jwt|token|pwd|pass|auth)"
    rf"=([^{_END}&#\\]+)"
    # In a connection string, as of ODBC or Azure.
    rf"|;\s*(?:pwd|password|(?:account|sharedaccess)key)=([^{_END};]+)"
)
_HOST = rf"{_SLASH}{{2}}[\w.:-]{{1,200}}"
_PATH = rf"{_SEGMENT}+(?:{_SLASH}{_SEGMENT}+)*"
_SOURCE = rf"(?:blob|tree|raw|resolve){_SLASH}"  # a repository's files, which may be in hooks/
# What follows these is the secret, if it looks drawn at random: a manual's page does not.
_WEBHOOK = re.compile(
    rf"(?i)(?:{_SLASH}{{2}}(?:hooks\.[\w.-]+|[\w.-]*webhook[\w.-]*|hc-ping\.com)(?::\d+)?"
    rf"(?:{_SLASH}(?:services|workflows|triggers|webhookb2))?+{_SLASH}"
    rf"|{_HOST}(?:{_SLASH}(?!{_SOURCE}){_SEGMENT}+){{0,6}}?{_SLASH}"
    rf"(?:(?:incoming-?|web)?hooks?|with{_SLASH}key){_SLASH}"
    rf"|api\.telegram\.org{_SLASH}bot|events\.pagerduty\.com{_SLASH}integration{_SLASH}"
    rf"|anaconda\.org{_SLASH}t{_SLASH})"
    rf"({_PATH})"
)
_WEBHOOK_HINT = re.compile("hook|hc-ping|ifttt|telegram|pagerduty|anaconda")
_RANDOM = re.compile(r"(?=[\w-]*(?:\d|[a-z][A-Z]))[\w-]{8,}|[A-Za-z]{16,}")
# With fewer characters, such a parameter is as likely to be an ordinary one: `?code=404`.
_SHORTEST_VAGUE = 8
_VAGUE = ("key", "code", "sig", "token", "auth", "pass")


def url_spans(text: str) -> Iterator[tuple[int, int]]:
    """In no order, and they may overlap."""
    for form in _CREDENTIALS if "@" in text else ():
        yield from (found.span(1) for found in form.finditer(text))
    for found in _PARAMETER.finditer(text) if "=" in text else ():
        group = found.lastindex or 0
        name = text[found.start() + 1 : found.start(group) - 1].lower()
        if name not in _VAGUE or len(found[group]) >= _SHORTEST_VAGUE:
            yield found.span(group)
    for found in _WEBHOOK.finditer(text) if _WEBHOOK_HINT.search(text.lower()) else ():
        if _RANDOM.search(found[1]):
            yield found.span(1)


def secret_pieces(text: str) -> Iterator[str]:
    """The secrets of the URLs in a text, in each form in which a program may print them alone."""
    for start, end in url_spans(text):
        secret = text[start:end]
        # Alone before the host, it may be a token, but is more often just the name of a user.
        if text[:start].endswith("//") and not _RANDOM.search(secret):
            continue
        yield from (secret, unquote(secret))
        if "/" in secret:
            yield from _RANDOM.findall(secret)


def path_pieces(secret: str) -> Iterator[str]:
    """Likewise, if a secret is a URL as a whole."""
    if url := re.fullmatch(r"https?://[^/\s]+/(\S+)", secret):
        yield from _RANDOM.findall(url[1])
