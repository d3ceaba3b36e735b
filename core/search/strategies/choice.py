"""Which strategy a spec asks for."""

from mpconsole.core.search.ladder import Ladder
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.strategies.base import SearchStrategy
from mpconsole.core.search.strategies.bisect import Bisect
from mpconsole.core.search.strategies.guided import Guided
from mpconsole.core.search.strategies.share import FixedShare

_STRATEGIES: dict[str, type[SearchStrategy]] = {"guided": Guided, "bisect": Bisect}


def strategy_for(ladder: Ladder, spec: SearchSpec) -> SearchStrategy:
    chosen = FixedShare if spec.share is not None else _STRATEGIES[spec.strategy]
    return chosen(ladder, spec)
