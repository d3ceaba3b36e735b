"""The warm tuning worker's entry point."""

from typing import Any

import msgspec

from mpconsole.backends.autotune.device import open_device
from mpconsole.backends.serving import serve
from mpconsole.core.autotune.protocol import Describe, TimeKernel
from mpconsole.core.errors import InputError


def main() -> None:
    device = open_device()
    from mpconsole.backends.autotune.worker import KernelTimer  # only now may Triton be imported

    worker = KernelTimer(device)

    def handle(message: Any) -> object:
        request: Describe | TimeKernel = msgspec.convert(message, Describe | TimeKernel)
        if isinstance(request, Describe):
            return msgspec.to_builtins(worker.describe(request))
        return msgspec.to_builtins(worker.measure(request))

    serve(handle, bad_input=(InputError,))


if __name__ == "__main__":
    main()
