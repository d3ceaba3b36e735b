"""Whether a program's configs compute the same thing.

Nothing says what a program's kernel should give. So its own configs must agree with each other,
and a config that we added must agree with them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import msgspec

from mpconsole.core.autotune.plan import ConfigTiming
from mpconsole.core.points import Point, label, sort_key, varying_names

_MOST_WITNESSES = 8
_MOST_SURVEYED = 32  # own configs, once two have disagreed: each may need compiling
_MOST_GROUPS = 6
_MOST_NAMED = 4  # configs of a group


class Output(msgspec.Struct, frozen=True):
    """Of one run of a config, on the launch's first values."""

    failure: str = ""
    written: int = 0  # values that the reference changed
    unseen: bool = False  # it may also write to memory that is no argument's
    differences: dict[str, tuple[int, int]] = {}  # by argument: how many values, of how many


class Runner(Protocol):
    def adopt(self, config: int) -> Output:
        """Runs it, and makes it the reference."""

    def compare(self, config: int) -> Output: ...


class Dispute(Exception):
    """The program's own configs disagree, so none can be trusted."""

    def __init__(self, account: str, timings: Sequence[ConfigTiming], majority: int) -> None:
        super().__init__(account)
        self.timings = tuple(timings)
        self.majority = majority  # a config of the largest group, for the program to go on with


class Agreement:
    """Of one key. Configs are known by their positions, and the program's own come first."""

    def __init__(self, configs: Sequence[Point], own: int, runner: Runner) -> None:
        self.agreed: list[int] = []  # the first is the reference
        self._configs, self._own, self._runner = configs, own, runner
        self.written = 0  # values that the reference changed; with none, nothing can be compared
        self._unseen = False

    def next_witness(self, working: Iterable[int]) -> int | None:
        """An own config to check even if it is never timed.

        Configs go wrong by being too small or too large, and several may go wrong alike. So each
        field's least and greatest values must have been seen to agree.
        """
        own = {number: self._configs[number] for number in working if number < self._own}
        failed = self._own - len(own)
        if not own or (self.agreed and len(self.agreed) + failed >= _MOST_WITNESSES):
            return None
        unseen = {
            (name, extreme((config.get(name) for config in own.values()), key=sort_key))
            for name in varying_names(list(own.values()))
            for extreme in (min, max)
        }

        def shown_by(number: int) -> set[tuple[str, object]]:
            return {(name, value) for name, value in unseen if own[number].get(name) == value}

        for number in own.keys() & self.agreed:
            unseen -= shown_by(number)
        if self.agreed and not unseen:
            return None
        return max(own, key=lambda number: len(shown_by(number)))

    def objection(self, number: int) -> ConfigTiming | None:
        """Why this config may not win. Raises Dispute if it is an own one that disagrees."""
        if number in self.agreed:
            return None
        is_own = number < self._own
        if not (is_own or self.written):
            own_configs = "change none of its tensors" if self.agreed else "all failed"
            return self._failed(number, f"cannot be checked: the program's configs {own_configs}")
        if self._unseen and not is_own:
            cause = "cannot be checked: the kernel stores to addresses, and not only to its tensors"
            return self._failed(number, cause)
        output = self._runner.compare(number) if self.agreed else self._runner.adopt(number)
        if output.failure:
            return self._failed(number, output.failure)
        if output.differences and is_own:
            raise self._dispute(number, output)
        if output.differences:
            name, (wrong, size) = next(iter(output.differences.items()))
            failure = f"wrong result: {wrong:,} of the {size:,} values of {name} differ"
            failure += " from those of the program's own configs"
            return ConfigTiming(self._configs[number], None, failure, cause="wrong")
        if not self.agreed:
            self.written, self._unseen = output.written, output.unseen
        self.agreed.append(number)
        return None

    def _failed(self, number: int, failure: str) -> ConfigTiming:
        return ConfigTiming(self._configs[number], None, failure)

    def _dispute(self, dissenter: int, output: Output) -> Dispute:
        arguments = dict.fromkeys(output.differences)
        groups = sorted(self._groups(dissenter, arguments), key=len, reverse=True)
        fields = varying_names(list(self._configs[: self._own]))
        names = {
            number: label({field: self._configs[number].get(field) for field in fields})
            for group in groups
            for number in group
        }
        what = " and ".join(arguments)
        marks = " ".join(f"--scratch {name}" for name in what.split(" and "))
        account = (
            f"its own configs disagree on {what}: "
            f"{'; '.join(_described(group, names) for group in groups)}. "
            f"Remove the wrong ones or, for scratch space, give {marks}"
        )
        timings = [
            self._failed(number, f"disputed {what}: {_described(group, names)}")
            for group in groups
            for number in group
        ]
        return Dispute(account, timings, groups[0][0])

    def _groups(self, dissenter: int, arguments: dict[str, None]) -> list[list[int]]:
        """Own configs that agree with each other. `arguments` gains all that they differ in."""

        def join(group: list[int], others: Iterable[int]) -> list[int]:
            """Gives those that do not belong."""
            left: list[int] = []
            for number in others:
                output = self._runner.compare(number)
                arguments.update(dict.fromkeys(output.differences))
                if not output.failure:
                    (left if output.differences else group).append(number)
            return left

        groups = [[number for number in self.agreed if number < self._own]]
        unseen = [n for n in range(self._own) if n not in self.agreed and n != dissenter]
        left = [dissenter, *join(groups[0], unseen[:_MOST_SURVEYED])]
        while left and len(groups) < _MOST_GROUPS:
            first, *left = left
            groups.append([first])
            if left and not self._runner.adopt(first).failure:
                left = join(groups[-1], left)
        return [sorted(group) for group in groups]


def _described(group: Sequence[int], names: Mapping[int, str]) -> str:
    if len(group) == 1:
        return f"{names[group[0]]} stands alone"
    shown = [names[number] for number in group[:_MOST_NAMED]]
    if len(group) > _MOST_NAMED:
        shown.append(f"{len(group) - _MOST_NAMED} more")
    return f"{', '.join(shown[:-1])} and {shown[-1]} agree"
