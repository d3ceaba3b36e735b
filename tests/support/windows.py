"""An emulator for searches in memory, which looks each window's figures up in a table."""

import numpy as np

from mpconsole.core.measure.reading import Reading, Windows
from mpconsole.core.search.evidence import window_looks
from support.searching import TOKEN

COLUMNS = ("top1", "top5", "kl", "pcc")


def windows_of(table, chosen, available=None):
    """`table` has every window's values for each of COLUMNS."""
    columns = (tuple(np.asarray(table[name])[chosen].tolist()) for name in COLUMNS)
    return Windows(*columns, available=available or len(chosen), step=TOKEN)


def true_figures(table):
    """On all of a table's windows."""
    return windows_of(table, np.arange(len(table["top1"]))).figures()


class TabledEmulator:
    """Its text is a sample of the tables' windows. It has a table for each step of a ladder."""

    def __init__(self, tables, seed, windows=32, available=10_000):
        self._tables, self._looks = tables, window_looks(windows, available)
        self._text = np.random.default_rng(seed).integers(
            len(tables[0]["top1"]), size=self._looks[-1]
        )
        self._calls = {}

    def __call__(self, point, call):
        look = self._calls[point.step] = self._calls.get(point.step, -1) + 1
        chosen = self._text[: self._looks[look]]
        windows = windows_of(self._tables[point.step], chosen, len(self._text))
        return Reading(figures=windows.figures(), windows=windows)

    @property
    def windows_measured(self):
        """With those of the unrounded model, which each window needs once."""
        counts = [self._looks[look] for look in self._calls.values()]
        return sum(counts) + max(counts)


def made_up_tables(ladder, truth, seed, windows=2000, nats=0.25):
    """Tokens flip at a rate that grows with the root of the damage, and differs by window."""
    random = np.random.default_rng(seed)
    proneness = random.lognormal(0, 0.3, windows)
    tables = []
    for damage in np.append(0, np.cumsum(truth)):
        kl = (0.004 + nats * damage) * proneness**2
        top1 = TOKEN * (64 - random.binomial(64, np.minimum(0.6 * np.sqrt(kl), 1)))
        tables.append({"top1": top1, "top5": np.full(windows, 100.0), "kl": kl, "pcc": 1 - kl / 9})
    assert len(tables) == len(ladder) + 1
    return tables
