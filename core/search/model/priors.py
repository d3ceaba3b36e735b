"""What the posterior believes before any trial, and where each belief comes from.

They choose which configs are tried. The emulator's verdicts, and a steady device's, never rest on
them. Damage is counted in budgets: 1 is the most that meets the goal. A spread is the standard
deviation of a logarithm. "By hand" means set on the simulated devices in tests/support.
"""

from typing import NamedTuple


class LogNormal(NamedTuple):
    median: float
    spread: float


# How damage is spread over the rungs

# 100 - TOP1 mean over the root of KL, as the emulator gives it for SmolLM2 and GPT-2.
POINTS_PER_ROOT_NAT = 63.0
# Of everything lowered, by whether there are scores. A default goal lets a fifth to a half be
# lowered. A port with no scores is searched for a few culprits, beside which the rest is slight.
USUAL_DAMAGE = {True: 3.0, False: 1.0}
# Of an accuracy, with everything lowered: SmolLM2's TOP1 falls by a third. A goal that allows less
# than the least is on a figure such as PCC, which hardly moves, and of which that says nothing.
USUAL_FALL, LEAST_FALL = 0.3, 0.02
DAMAGE_SPREAD = 1.5  # wide enough for goals that allow all, or next to nothing
DAMAGE_SPREAD_BY_FALL = 1.1
DAMAGE_SPREAD_IN_NATS = 0.8  # the emulator's scores run up to a quarter low, and p5 is no mean
# Of a level's damage about its prior, by whether the scores are in nats. By hand.
LEVEL_SPREAD = {True: 0.7, False: 1.2}
# Of a role's, a layer's and a group's, by whether there are scores. Those from two texts differ by
# about a third.
GROUP_SPREAD = {True: 0.35, False: 0.6}
WIDEST_SCORE_SPREAD = 1.5  # of true damage for the saving; SmolLM2's and GPT-2's is near 1
STEEPNESS_SPREAD = {True: 0.2, False: 0.36}  # of the power that the scores are off by. By hand

# Sensitive groups, which no score foretold. All by hand.

SPIKES = {True: 1.0, False: 3.0}  # how many to expect, by whether there are scores
SPIKE = LogNormal(3.0, 1.6)  # its damage at the last level
SPIKE_RATIO = LogNormal(9.0, 1.4)  # how many times less at each level above

# How a figure falls with damage

POWER = LogNormal(0.85, 0.6)  # TOP1 falls with its square root, and KL and PCC in step with it
FLOOR = LogNormal(0.1, 1.5)  # the baseline's own damage: bfp8's is a tenth of a default budget
CEILING = LogNormal(100.0, 1.8)  # the loss at which a figure levels off, as TOP1 does at 0

# Noise, in losses

LUCK = LogNormal(0.02, 1.3)  # a config's own, as single tokens flip: up to 2 points of 10
LEAST_LUCK = 0.005  # less would trap the particles, each on its own exact fit
LUCK_BEYOND = 0.05  # more for each unit past the threshold, where the curve's shape is a guess
READING_NOISE = LogNormal(0.1, 1.2)  # of a card whose repeats differ: a point of 10
# Real noise has rare large drops, which a few repeats often miss. So each tells less of its size
# than a Gaussian one would: a half where the tails are as heavy as those of Student's t with 7
# degrees of freedom.
WORTH_OF_A_REPEAT = 0.5
WINDOW_CORRELATION = 0.5  # between two configs' errors on the same windows

# Times. All by hand.

USUAL_SAVING = 0.4  # of the time, with everything at the last level
TIMING_NOISES = {0.003: 0.2, 0.01: 0.5, 0.03: 0.25, 0.1: 0.05}  # of one timing, with weights
TIMING_SCATTERS = {0.15: 0.5, 0.4: 0.3, 1.0: 0.2}  # of single groups and layers about their role
IDLE = 0.6  # the chance that some part saves nothing, as where its time goes elsewhere
# Standard deviations of the savings that all rungs share, and those of a part, a role and a level.
SHARED_SAVINGS = (0.5, 0.5, 0.3, 0.3)
DOUBT_OF_TIMED_SAVINGS = 0.25  # what is left of those, once each type has been timed
