"""What the report of a `score` says beyond its summary."""

from mpconsole.core.measure.provenance import model_version
from mpconsole.core.runs.exhibits import Description
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts


def describe_score(state: RunState) -> Description:
    if not ((stored := facts.PLAN.of(state)) and (ranking := facts.BLAME.of(state))):
        return Description()  # an earlier release kept neither
    verdict = ""
    if ranking.parts and ranking.total:
        worst = ranking.parts[0]
        verdict = (
            f"Of {len(ranking.parts)} weights, {worst.label} would lose most at a lower precision, "
            f"with {ranking.share_text(worst.kl)} of the estimated loss. "
            "This is an emulated ranking, and no config was measured."
        )
    return Description(verdict, versions=[model_version(stored.plan().inventory)])
