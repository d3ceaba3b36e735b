"""Every config on every shape."""

from itertools import islice

from mpconsole.core.autotune.strategies.strategy import LOOKAHEAD, Proposal, Strategy


class Exhaustive(Strategy):
    @property
    def budget(self) -> int:
        return sum(len(configs) for configs in self.space.offered)

    def _choose(self) -> Proposal | None:
        for shape in self._open:
            if shape not in self._in_flight:
                config, *following = islice(self._untried[shape], LOOKAHEAD)
                return Proposal(shape, config, tuple(following))
        return None
