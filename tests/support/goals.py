"""Stand-in devices for any goal, driven in memory, with the best config that each allows.

A device has its own true damage and time for each group and level. Where a search has scores,
they are those damages seen through a random error, so the answers do not follow from them.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

from mpconsole.core.measure.reading import Fault, Reading
from mpconsole.core.precision.inventory import Inventory, Weight
from mpconsole.core.precision.levels import parse_levels
from mpconsole.core.precision.targets import load_target
from mpconsole.core.search.ladder import build_ladder
from mpconsole.core.search.space import starting_plan
from support.inventories import decoder
from support.searching import Search


@dataclass
class Problem:
    """`damage` and `cost` are [group, level]. A config passes if its damage is at most 1."""

    start: object
    ladder: object
    settings: dict
    damage: np.ndarray
    cost: np.ndarray
    fixed_cost: float
    figures: object  # from a config's damage and cost

    def levels(self, point):
        plan = self.ladder.plan(self.start, point)
        return [plan.level_of(group.weights[0]) for group in self.start.groups]

    def truth(self, point):
        at = range(len(self.damage)), self.levels(point)
        return float(self.damage[at].sum()), self.fixed_cost + float(self.cost[at].sum())

    def least_cost(self, budget=1.0):
        """An exact knapsack: it keeps every sum of damage and cost that no other beats."""
        sums = np.array([[0.0, self.fixed_cost]])
        for choices in np.stack([self.damage, self.cost], axis=-1):
            sums = (sums[:, None] + choices).reshape(-1, 2)
            sums = sums[sums[:, 0] <= budget]
            sums = sums[np.lexsort(sums.T[::-1])]
            sums = sums[
                sums[:, 1] < np.append(np.inf, np.minimum.accumulate(sums[:, 1])[:-1]) - 1e-12
            ]
        return sums[-1, 1]

    def reading(self, point, call):
        figures = dict(self.figures(*self.truth(point)))
        rejected = figures.pop("rejected", "")
        return Reading(figures=figures, fault=Fault("rejected", rejected) if rejected else None)

    def solve(self, width=1, **settings):
        """With the checks that a real device gets."""
        return Search(self.ladder, self.reading, width, command="test", **self.settings | settings)


def top1(damage, power=0.5, step=0.01):
    """96.88 with no damage, and 87.5 with a damage of 1."""
    fallen = ((0.05 + damage) ** power - 0.05**power) / (1.05**power - 0.05**power)
    return round(max(step * math.floor((96.875 - 9.375 * fallen) / step + 1e-9), 0), 2)


def _llm(draw, layers, levels):
    target = load_target("tt-xla")
    start = starting_plan(
        target, decoder(layers), None, levels and parse_levels(levels, target)
    ).plan
    roles = {group.label: draw.lognormvariate(0, 0.5) for group in start.groups}
    damage = [roles[g.label] * g.elements * draw.lognormvariate(0, 0.9) for g in start.groups]
    return start, np.array(damage) / sum(damage)


def _scores(draw, start, damage, error):
    pairs = zip(start.groups, damage, strict=True)
    each = {group: own * draw.lognormvariate(0, error) / group.elements for group, own in pairs}
    return {name: score for group, score in each.items() for name in group.names}


def three_levels(seed, layers=24, error=0.4, power=0.5, step=0.01, scored="every level"):
    """A few groups suffer even at bfp8, so that all-bfp8 misses the threshold."""
    draw = random.Random(seed)
    start, low = _llm(draw, layers, "bf16,bfp8,bfp4")
    low *= draw.uniform(2, 8)
    middle = low * [draw.lognormvariate(math.log(1 / 60), 0.4) for _ in low]
    known = middle.copy(), low.copy()
    for group in draw.sample(range(len(low)), 4):
        middle[group] = draw.uniform(0.3, 0.9)
        low[group] = middle[group] * draw.uniform(5, 20)
    seen = [_scores(draw, start, d, error) for d in (known if scored == "blind" else (middle, low))]
    ladder = build_ladder(start, start.groups, seen[1], middle=seen[:1] * (scored != "one level"))
    sizes = np.outer([group.elements for group in start.groups], [2, 8.5 / 8, 4.5 / 8])
    damage = np.stack([0 * low, middle, low], axis=1)

    def figures(damage, cost):
        return {"top1_p5": top1(damage, power, step)}

    return Problem(start, ladder, {"threshold": 87.5}, damage, sizes, 0.0, figures)


def idle_attention(seed, layers=24, error=0.4, noise=0.01, step=0.01, harm=1.0, uneven=0.0):
    """Lowering attention buys no speed, and does `harm` times the usual damage. Lowering an MLP
    buys time in step with its bytes, give or take a factor of e**uneven."""
    draw = random.Random(seed)
    start, low = _llm(draw, layers, ())
    low *= [1 if "mlp" in group.name else harm for group in start.groups]
    low *= draw.uniform(2, 6) / low.sum()
    ladder = build_ladder(start, start.groups, _scores(draw, start, low, error))
    mlp = np.array([group.elements * ("mlp" in group.name) for group in start.groups])
    mlp = mlp * np.random.default_rng(seed).lognormal(0, uneven, len(mlp))
    times = np.outer(mlp / mlp.sum(), [0.7, 0.7 * 4.5 / 8.5])
    settings = {"threshold": 87.5, "maximize": "tokens_per_second"}

    def figures(damage, time):
        speed = 40 / time * draw.gauss(1, noise)
        return {"top1_p5": top1(damage, step=step), "tokens_per_second": speed}

    return Problem(start, ladder, settings, np.stack([0 * low, low], axis=1), times, 0.3, figures)


def module_names(count):
    parts = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    return [f"blocks.{index // 4}.{parts[index % 4]}" for index in range(count)]


def sensitive_modules(seed, count, sensitive, background=0.5, noise=0.01):
    """A port with three fidelities and no scores. Some sensitive modules suffer even at HiFi2."""
    draw, target = random.Random(seed), load_target("ttnn")
    weights = tuple(Weight(name, name, (32, 32)) for name in module_names(count))
    inventory = Inventory("port", "0", "unknown", 0, weights, sized=False)
    start = starting_plan(target, inventory, None, parse_levels("HiFi4,HiFi2,LoFi", target)).plan
    low = np.array([draw.lognormvariate(0, 0.7) for _ in weights])
    damage = np.outer(low * background / low.sum(), [0, 0.05, 1])
    for module in draw.sample(range(count), sensitive):
        damage[module, 2] = draw.uniform(1.2, 6)
        damage[module, 1] = damage[module, 2] * draw.choice([0.02, 0.1, 0.5])
    work = np.array([(3, 1, 4, 4)[i % 4] * draw.lognormvariate(0, 0.3) for i in range(count)])
    times = np.outer(0.8 * work / work.sum(), [1, 0.5, 0.25])
    settings = {"require": ("pcc>=0.99",), "maximize": "tokens_per_second"}

    def figures(damage, time):
        speed = 100 / time * draw.gauss(1, noise)
        return {"pcc": round(0.9995 - 0.0095 * damage, 6), "tokens_per_second": speed}

    return Problem(
        start, build_ladder(start, start.groups, None), settings, damage, times, 0.2, figures
    )
