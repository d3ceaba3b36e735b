"""A config's figures by text and by position, beside the noise floor. A stored format."""

from typing import Literal

import msgspec

from mpconsole.core.measure.validation import Interval

# In the order that they are shown. A slice has those that can be measured on it.
SLICE_FIGURES = ("perplexity", "kl", "kl_p99", "top1_mean", "greedy_tokens")
PERPLEXITY_RATIO = "perplexity_ratio"  # to the original's, window by window; wherever perplexity is


class Slice(msgspec.Struct, frozen=True, kw_only=True):
    by: Literal["corpus", "kind", "position"]
    name: str  # `the default text`, `code`, `1024-2047`
    windows: int
    figures: dict[str, Interval]
    floor: dict[str, float] = {}  # the same figures of the original, when it runs in bf16
    original_perplexity: float | None = None
    short_kl: float | None = None  # by position: of the same tokens, in their own short windows
