"""The policy being edited: where it came from, and the way back from each change."""

from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.home import user_folder
from mpconsole.core.files.reading import user_path
from mpconsole.core.files.writing import check_writable, write_atomically
from mpconsole.core.precision.exports.convert import render
from mpconsole.core.precision.exports.policy_file import load_policy, policy_text
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import Policy, Rule

UNSAVED = "unsaved"


class Draft:
    """The methods that take a position give a new policy; `change` makes it the current one."""

    def __init__(self, source: str, default: Precision, base: str = "") -> None:
        self.source = source
        self.policy = self._stored = load_policy(source, default, base)
        self.history: list[Policy] = []

    @property
    def edited(self) -> bool:
        return self.policy != self._stored

    @property
    def name(self) -> str:
        name = source_name(self.source)
        return f"{name} (edited)" if self.edited and name != UNSAVED else name

    @property
    def text(self) -> str:
        """What a search form holds: the source while that is still true, or else the rules."""
        return self.policy.text if self.edited else self.source

    def change(self, policy: Policy) -> None:
        if policy != self.policy:
            self.history.append(self.policy)
            self.policy = policy

    def undo(self) -> None:
        self.policy = self.history.pop()

    def save(self, typed: str, plan: Plan | None) -> Path:
        """A tt-xla config is made from `plan`, and is only an export unless it is the source."""
        path = destination(typed)
        is_config = path.suffix.lower() == ".json"
        if is_config and plan:  # so that no glob reaches a router or a norm
            text = render(plan, "tt-xla", path)[0].text
        else:
            text = policy_text(self.policy, path.suffix)
        check_writable(path)
        write_atomically(path, text)
        if not is_config or typed == self.source:
            self.source, self._stored = typed, self.policy
        return path

    def text_at(self, position: int) -> str:
        rules = self.policy.rules
        return rules[position].text if position < len(rules) else self.policy.default.short

    def inserting(self, position: int, text: str) -> Policy:
        return self._splicing(position, position, Rule.parse(text))

    def rewriting(self, position: int, text: str) -> Policy:
        if position < len(self.policy.rules):
            return self._splicing(position, position + 1, Rule.parse(text))
        return Policy(self.policy.rules, Precision.parse(text), about=self.policy.about)

    def deleting(self, position: int) -> Policy:
        return self._splicing(position, position + 1)

    def swapping(self, position: int) -> Policy:
        """With the rule at `position` and the next one exchanged."""
        rules = self.policy.rules
        return self._splicing(position, position + 2, rules[position + 1], rules[position])

    def _splicing(self, start: int, end: int, *new: Rule) -> Policy:
        rules = self.policy.rules
        spliced = (*rules[:start], *new, *rules[end:])
        return Policy(spliced, self.policy.default, about=self.policy.about)


def source_name(source: str) -> str:
    is_text = not source or bool(set(source) & set("=*;"))
    return UNSAVED if is_text else Path(source).name


def destination(typed: str) -> Path:
    """A bare name goes to the user's own policies."""
    if not typed:
        raise InputError("give a name, or a path that ends in .yaml, .json, .txt or .env")
    return user_path(typed) if set(typed) & set("./") else user_folder("policies") / f"{typed}.yaml"
