"""Number formats, and one matmul's precision: `FIDELITY[+flag...][:w=DTYPE][:a=DTYPE]`."""

import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

import msgspec

from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS

FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
FLAGS = ("fp32", "approx", "l1acc", "fullsync")
PRESETS = {"accurate": "HiFi4+fp32", "balanced": "HiFi2+fp32", "fast": "LoFi:w=bfp8"}

GGUF_TYPE = re.compile(r"[it]?q\d\w*", re.IGNORECASE)  # the form of llama.cpp's names

_PLAIN_DTYPE = "bfloat16"
_FIDELITY_BY_LOWER = {fidelity.lower(): fidelity for fidelity in FIDELITIES}
_OPTIONS = {
    "w": "weights",
    "weights": "weights",
    "a": "activations",
    "act": "activations",
    "activations": "activations",
}
_INTEGER_NAME = re.compile(r"int([2-8])(_asym)?(?:_g([1-9][0-9]{0,5})|_(row|tensor|static))?")
_USUAL_GROUP = 128
_SCALE_BITS = 16
_GAUSSIAN_STEP = 1.7  # about the error of a cast to integers, times their number of values


class NumberFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    bits: float
    error: float
    short: str
    about: str
    block: int = 0
    aliases: tuple[str, ...] = ()
    ttnn: bool = False
    tt_xla: str = ""
    weights_only: bool = False
    calibrated: bool = False
    gguf: bool = False

    @property
    def spellings(self) -> tuple[str, ...]:
        names = (self.name, self.short, self.tt_xla, *self.aliases)
        return tuple(dict.fromkeys(name for name in names if name))

    def bytes_of(self, elements: int) -> float:
        return elements * self.bits / 8


class IntegerFormat(NamedTuple):
    """What a name of the form `intBITS[_asym][_gSIZE|_row|_tensor|_static]` says."""

    bits: int
    symmetric: bool
    scope: str  # of one scale: a group, a row, the tensor, or `static` for one from calibration
    group: int = 0

    @staticmethod
    def parse(name: str) -> "IntegerFormat | None":
        if not (match := _INTEGER_NAME.fullmatch(name)):
            return None
        bits, asymmetric, group, scope = match.groups()
        size = 0 if scope else int(group or _USUAL_GROUP)
        return IntegerFormat(int(bits), not asymmetric, scope or "group", size)

    @property
    def name(self) -> str:
        stem = f"int{self.bits}" if self.symmetric else f"int{self.bits}_asym"
        if self.scope != "group":
            return f"{stem}_{self.scope}"
        return stem if self.group == _USUAL_GROUP else f"{stem}_g{self.group}"


@cache
def number_formats() -> tuple[NumberFormat, ...]:
    """Those that are listed. `number_format` also knows every `IntegerFormat`."""
    path = CONFIGS / "formats.yaml"
    entries = read_yaml(path).items()
    return tuple(convert({"name": name, **entry}, NumberFormat, path) for name, entry in entries)


def number_format(name: str) -> NumberFormat:
    spelling = name.strip().lower()
    if listed := _by_spelling().get(spelling):
        return listed
    if integers := IntegerFormat.parse(spelling):
        return _unlisted(integers)
    if GGUF_TYPE.fullmatch(spelling):
        written = ", ".join(entry.short for entry in number_formats() if entry.gguf)
        raise InputError(f"of llama.cpp's types we write {written}, and not {name.strip()}")
    raise unknown("dtype", name, _by_spelling())


@cache
def _unlisted(integers: IntegerFormat) -> NumberFormat:
    shared_bits = _SCALE_BITS if integers.symmetric else _SCALE_BITS + integers.bits
    return NumberFormat(
        integers.name,
        bits=integers.bits + (shared_bits / integers.group if integers.group else 0),
        error=_GAUSSIAN_STEP / 2**integers.bits,
        short=integers.name,
        about=f"integers of {integers.bits} bits",
        block=integers.group,
        weights_only=integers.scope == "group",
        calibrated=integers.scope == "static",
    )


@cache
def _by_spelling() -> dict[str, NumberFormat]:
    return {spelling: entry for entry in number_formats() for spelling in entry.spellings}


class Precision(msgspec.Struct, frozen=True, cache_hash=True):
    """Math fidelity, kernel flags and two dtypes. Any spelling is stored as the canonical one."""

    fidelity: str
    fp32: bool = False
    approx: bool = False
    l1acc: bool = False
    fullsync: bool = False
    weights: str = _PLAIN_DTYPE
    activations: str = _PLAIN_DTYPE

    def __post_init__(self) -> None:
        if self.fidelity.lower() not in _FIDELITY_BY_LOWER:
            raise unknown("fidelity", self.fidelity, FIDELITIES)
        store = msgspec.structs.force_setattr
        store(self, "fidelity", _FIDELITY_BY_LOWER[self.fidelity.lower()])
        store(self, "weights", number_format(self.weights).name)
        store(self, "activations", number_format(self.activations).name)

    @staticmethod
    def parse(text: "str | Precision") -> "Precision":
        """A preset, or a fidelity with flags and options. A preset may take both too."""
        return text if isinstance(text, Precision) else _parse(text)

    def replace(self, **changes: Any) -> "Precision":
        return Precision(**msgspec.structs.asdict(self) | changes)

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(flag for flag in FLAGS if getattr(self, flag))

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.weights, self.activations

    @property
    def label(self) -> str:
        """The canonical text, which parses back to this value."""
        return f"{'+'.join((self.fidelity, *self.flags))}:w={self.weights}:a={self.activations}"

    @property
    def short(self) -> str:
        """The text that a person would type. It parses back too."""
        if number_format(self.weights).gguf and self == _exact(self.weights):
            return self.weights
        text = "+".join((self.fidelity, *self.flags))
        for key, dtype in (("w", self.weights), ("a", self.activations)):
            if dtype != _PLAIN_DTYPE:
                text += f":{key}={number_format(dtype).short}"
        return text

    def __str__(self) -> str:
        return self.label

    def weight_dtype(self) -> Any:
        """The weights' `ttnn.DataType`."""
        return _ttnn_dtype(self.weights)

    def activation_dtype(self) -> Any:
        """The activations' `ttnn.DataType`."""
        return _ttnn_dtype(self.activations)

    def kernel_config(self) -> Any:
        """A cached `ttnn.WormholeComputeKernelConfig`, with every field set."""
        return _ttnn_kernel_config(self.fidelity, self.fp32, self.approx, self.l1acc, self.fullsync)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Precision:
    head, *options = (part.strip() for part in text.split(":"))
    name, *flags = (part.strip() for part in head.split("+"))
    changes: dict[str, str | bool] = {}
    for flag in flags:
        if flag.lower() not in FLAGS:
            raise unknown("flag", flag, FLAGS)
        changes[flag.lower()] = True
    for option in filter(None, options):
        key, equals, dtype = (part.strip() for part in option.partition("="))
        if not equals:
            raise InputError(f"option {option!r} needs a key and a dtype, as in w=bfp8 or a=bf16")
        if key.lower() not in _OPTIONS:
            raise unknown("option", key, _OPTIONS)
        field, canonical = _OPTIONS[key.lower()], number_format(dtype).name
        if changes.setdefault(field, canonical) != canonical:
            raise InputError(f"{text.strip()!r} gives the {field} two dtypes; keep one")
    return _base(name).replace(**changes)


def _base(name: str) -> Precision:
    if name.lower() in PRESETS:
        return _parse(PRESETS[name.lower()])
    if name.lower() in _FIDELITY_BY_LOWER:
        return Precision(name)
    if not name:
        raise InputError("a precision starts with a fidelity or preset, as in LoFi:w=bfp4")
    try:
        dtype = number_format(name.rpartition("=")[2])
    except InputError:
        if GGUF_TYPE.fullmatch(name):
            raise
        raise unknown("fidelity or preset", name, (*FIDELITIES, *PRESETS)) from None
    # llama.cpp has nothing else to set, and whoever asks for bf16 alone wants nothing lost.
    if "=" not in name and (dtype.gguf or dtype.name == _PLAIN_DTYPE):
        return _exact(dtype.name)
    raise InputError(
        f"{name!r} is not a fidelity or preset: put one first, as in HiFi2+fp32:w={dtype.short}"
    )


def _exact(weights: str) -> Precision:
    return Precision("HiFi4", fp32=True, weights=weights)


def _ttnn_dtype(name: str) -> Any:
    if not number_format(name).ttnn:
        known = ", ".join(entry.name for entry in number_formats() if entry.ttnn)
        raise InputError(f"ttnn has no dtype {name}: choose from {known}")
    import ttnn

    return getattr(ttnn, name)


@cache
def _ttnn_kernel_config(
    fidelity: str, fp32: bool, approx: bool, l1acc: bool, fullsync: bool
) -> Any:
    import ttnn

    # No field is left to ttnn: its default fidelity is Invalid, which a matmul may run as LoFi.
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=getattr(ttnn.MathFidelity, fidelity),
        math_approx_mode=approx,
        fp32_dest_acc_en=fp32,
        packer_l1_acc=l1acc,
        dst_full_sync_en=fullsync,
    )
