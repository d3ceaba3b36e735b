"""A plan as a journal keeps it: whole, so that it outlives its model and its target's file."""

import msgspec

from mpconsole.core.models.inventory import Inventory
from mpconsole.core.policies.precision import Precision
from mpconsole.core.targets.plan import Plan
from mpconsole.core.targets.target import Target


class StoredPlan(msgspec.Struct, frozen=True):
    inventory: Inventory
    target: Target
    labels: dict[str, str]

    @staticmethod
    def of(plan: Plan) -> "StoredPlan":
        return StoredPlan(plan.inventory, plan.target, plan.labels)

    def plan(self) -> Plan:
        precisions = {name: Precision.parse(label) for name, label in self.labels.items()}
        tied = self.inventory.tied_head
        head = precisions.pop(tied.name, self.target.rest) if tied else self.target.rest
        return Plan(self.inventory, self.target, precisions).raising_head(head)
