"""ttnn's objects for a precision. ttnn is imported on first use, by model code alone."""

from functools import cache
from typing import Any

from mpconsole.core.errors import InputError
from mpconsole.core.policies.dtypes import number_format, number_formats


def dtype(name: str) -> Any:
    if not number_format(name).ttnn:
        known = ", ".join(entry.name for entry in number_formats() if entry.ttnn)
        raise InputError(f"ttnn has no dtype {name}: choose from {known}")
    import ttnn

    return getattr(ttnn, name)


@cache
def kernel_config(fidelity: str, fp32: bool, approx: bool, l1acc: bool, fullsync: bool) -> Any:
    import ttnn

    # No field is left to ttnn: its default fidelity is Invalid, which a matmul may run as LoFi.
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=getattr(ttnn.MathFidelity, fidelity),
        math_approx_mode=approx,
        fp32_dest_acc_en=fp32,
        packer_l1_acc=l1acc,
        dst_full_sync_en=fullsync,
    )
