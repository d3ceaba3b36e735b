"""What a benchmark run is asked with."""

from typing import Annotated

import msgspec

from mpconsole.core.runs.spec import RunSpec


class BenchSpec(RunSpec, frozen=True, kw_only=True, tag="bench"):
    config: str  # a sweep file, or the name of a sweep that ships
    output_path: str | None = None
    cases: str | None = None  # only these, such as `3,7-9`
    ranks: Annotated[int, msgspec.Meta(ge=1)] | None = None  # for benchmarks over all devices
