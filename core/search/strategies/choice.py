"""The strategy that suits a goal and what is known of the model."""

from mpconsole.core.search.ladder import Ladder
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.strategies.adaptive import AdaptiveSearch
from mpconsole.core.search.strategies.base import SearchStrategy
from mpconsole.core.search.strategies.bisect import Bisect
from mpconsole.core.search.strategies.fixed import FixedSize
from mpconsole.core.search.strategies.guided import GuidedSearch


def strategy_for(ladder: Ladder, spec: SearchSpec) -> SearchStrategy:
    goal = spec.goal
    foreseen = ladder.scored and not goal.timed  # the ladder's order is then the best guess
    if not goal.objective.cost:
        fixed = foreseen and len(goal.requirements) == 1 and goal.is_absolute
        return (FixedSize if fixed else AdaptiveSearch)(ladder, spec)
    one_curve = goal.has_curve and len(goal.requirements) == 1
    no_baseline = spec.skip_baselines and goal.is_absolute  # which an adaptive search needs
    if (
        spec.strategy == "guided"
        and foreseen
        and one_curve
        and (ladder.has_two_levels or no_baseline)
    ):
        return GuidedSearch(ladder, spec)
    if spec.strategy == "bisect" or (foreseen and no_baseline):
        return Bisect(ladder, spec)
    return AdaptiveSearch(ladder, spec)
