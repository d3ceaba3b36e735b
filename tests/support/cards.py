"""Simulated cards: laws by which accuracy falls with damage, and kinds of noise on a reading.

Only the first law is one that the priors hold. Each kind of noise has mean 0 and deviation 1.
"""

import math
import random

from support.searching import in_tokens

BASELINE = 96.9

LAWS = {
    "square root": lambda damage: 33 * (math.sqrt(0.01 + damage) - 0.1) / (math.sqrt(1.01) - 0.1),
    "S-curve": lambda damage: 35 * damage**2.5 / (damage**2.5 + 0.3**2.5),
    "terraces": lambda damage: 45 * damage + 1.1 * math.sin(40 * damage),
    "logarithm": lambda damage: 7 * math.log1p(40 * damage),
}

NOISES = {
    "Gaussian": lambda draw: draw.gauss(0, 1),
    "heavy-tailed": lambda draw: draw.gauss(0, 1) / math.sqrt(draw.gammavariate(1.5, 2)),
    "skewed low": lambda draw: 1 - draw.expovariate(1),
    "uniform": lambda draw: draw.uniform(-math.sqrt(3), math.sqrt(3)),
}


def true_accuracy(truth, law, roughness=0.0, seed=0):
    """With `roughness`, each config has luck of its own, which stays however often it is read."""

    def accuracy(point):
        luck = random.Random(f"{seed} {point.rungs}").gauss(0, roughness) if point.rungs else 0
        return BASELINE - LAWS[law](sum(truth[index] for index in point.rungs)) + luck

    return accuracy


def noisy(accuracy, deviation, seed, noise="Gaussian", stepped=False):
    """A device for a Search. A `stepped` one scores 64 tokens."""
    draw = random.Random(f"noise {seed}")

    def device(point, call):
        reading = min(accuracy(point) + deviation * NOISES[noise](draw), 99.99)
        return in_tokens(reading) if stepped else round(reading, 2)

    return device
