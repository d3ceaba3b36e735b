"""Emulated evals with made-up windows, written straight into the home."""

import random

from mpconsole.core.measure.reading import Reading, Windows
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs.intake import Intake
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.gate import GIVEN
from mpconsole.core.search.spec import EvalSpec
from support.inventories import decoder
from support.stored_runs import stored_run

MODEL = decoder()
TEXT = Intake(name="the default text", files=1, records=1, digest="a")


def emulated(kl=1.0, count=32, model=MODEL, status="done", settings=None, **more):
    """A stored eval whose windows have `kl` times the usual KL."""
    draw = random.Random(0)
    kls = tuple(kl * draw.lognormvariate(-3, 0.3) for _ in range(count))
    windows = Windows((87.5,) * count, (), kls, (), available=160, step=100 / 64)
    reading = Reading(figures=windows.figures(), windows=windows)
    plan = Plan.all_high(model, load_target("tt-xla"))
    return stored_run(
        EvalSpec(model=model.model, **{"against": "1", **(settings or {})}),
        status,
        trials=[Trial(label="config", point=GIVEN, outcome="measured", result=reading)],
        **{"plan": StoredPlan.of(plan), "intake": TEXT, **more},
    )
