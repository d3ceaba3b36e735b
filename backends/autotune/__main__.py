"""The warm tuning worker's entry point."""

import importlib.util
import sys

from mpconsole.backends.autotune.device import open_device
from mpconsole.backends.serving import serve, serve_typed
from mpconsole.core.autotune.protocol import Describe, TimeKernel
from mpconsole.core.errors import InputError


def _refuse(request: object) -> None:
    raise InputError(f"tuning needs Triton, which {sys.executable} lacks: pip install triton")


def main() -> None:
    if importlib.util.find_spec("triton") is None:
        serve(_refuse, (InputError,))
        return
    device = open_device()
    from mpconsole.backends.autotune.worker import KernelTimer  # only now may Triton be imported

    serve_typed(KernelTimer(device).handle, Describe | TimeKernel, InputError)


if __name__ == "__main__":
    main()
