"""An emulated config's figures on text that no score has seen, as `--json` gives them."""

import msgspec


class Interval(msgspec.Struct, frozen=True):
    """A figure with its 95 % confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


class Validation(msgspec.Struct, frozen=True):
    accuracy: float  # the goal's figure
    top1_mean: Interval
    top1_p5: Interval
    kl: float
    windows: int
    general_kl: float | None = None  # on the default text, after rounding on the user's own
    kl_interval: tuple[float, float] | None = None

    @property
    def kl_text(self) -> str:
        interval = " ({:.4f} to {:.4f})".format(*self.kl_interval) if self.kl_interval else ""
        return f"{self.kl:.4f}{interval}"


class AsDevice(msgspec.Struct, frozen=True):
    """Its figures with the products that the toolchain really runs."""

    math: str  # fidelity and flags
    accuracy: float  # the goal's figure
    top1_p5: float
    top1_mean: float
    kl: float
    baseline: float | None = None


class Confirmation(msgspec.Struct, frozen=True):
    """Its figures in llama.cpp, beside the emulator's on the same tokens."""

    kl: float
    emulated_kl: float
    top1_mean: float
    emulated_top1_mean: float
    windows: int
    products: str  # "device" or "exact": those of the emulator that are nearer to this build's
    agrees: bool

    def __str__(self) -> str:
        said = f"llama.cpp gives KL {self.kl:.4f} on {self.windows} windows"
        exact = " with exact products, as this build has them" if self.products == "exact" else ""
        return f"{said}, and the emulator {self.emulated_kl:.4f}{exact}"
