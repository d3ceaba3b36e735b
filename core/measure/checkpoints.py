"""What is known of a checkpoint that `eval` is given. These are stored formats."""

import msgspec


class StoredAs(msgspec.Struct, frozen=True, array_like=True):
    """How a checkpoint holds one matrix."""

    weights: str  # by our name for the format if we have one: `int4_g128`, `q4_k`, `bf16`
    bits: float  # for each element, with the scales
    activations: str = ""  # the format that its inputs are cast to, if any

    @property
    def is_quantised(self) -> bool:
        return self.bits < 16

    def __str__(self) -> str:
        return f"{self.weights}/{self.activations}" if self.activations else self.weights


class Described(msgspec.Struct, frozen=True, kw_only=True):
    path: str  # an absolute folder or GGUF file
    digest: str  # changes whenever its files do
    method: str
    bytes: int
    formats: dict[str, StoredAs]  # by the original's parameter names
    kv_cache: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_gguf(self) -> bool:
        return self.method == "GGUF"
