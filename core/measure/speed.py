"""The emulator's speed, which is an estimate from the plan alone."""

from mpconsole.core.measure.protocol import runs_at
from mpconsole.core.precision.levels import at_math, seconds
from mpconsole.core.precision.plan import Plan


def estimated_speed(plan: Plan) -> float:
    """Steps a second on a nominal card, counting nothing but the matmuls."""
    inventory, math = plan.inventory, runs_at(plan.target)
    matmuls = [(weight, plan.precisions[weight.name]) for weight in inventory.weights]
    matmuls += [(inventory.tied_head, plan.head)] if inventory.tied_head else []
    return 1 / sum(seconds(at_math(own, math), weight.elements) for weight, own in matmuls)
