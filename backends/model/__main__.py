"""The worker's entry point. Importing torch and ending it are much of a small model's wait."""

import gc
import importlib
import io
import os
import signal
import sys
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, cast

from mpconsole.backends.model import hub
from mpconsole.backends.model.allocator import keep_freed_memory, return_freed_memory
from mpconsole.backends.serving import serve_typed
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Inspect, Request

if TYPE_CHECKING:
    from mpconsole.backends.model.worker import Emulator

# transformers imports these wherever they are installed, for work that the emulator never does:
# quantised checkpoints, object detection, assisted generation, images and sound.
_UNUSED = ("torchao", "scipy", "sklearn", "torchvision", "torchaudio")


def import_libraries() -> None:
    """Call before anything else imports transformers. A model's own code can still import all."""
    # Large tensors come and go all the time, and huge pages spare them most of their faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    keep_freed_memory()
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(cast(Any, dict.fromkeys(hidden)))  # None marks a module as absent
    gc.disable()  # imports make many objects that last, and no garbage
    try:
        importlib.import_module("transformers.modeling_utils")
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


@cache
def _emulator() -> "Emulator":
    import_libraries()
    from mpconsole.backends.model.worker import Emulator

    return Emulator()


def _handle(request: Request) -> object:
    if isinstance(request, Inspect):
        hub.fetch_description(request.setup)  # a mistyped name need not wait for the imports
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a stopped pass leaves its files for a resume
    try:
        return _emulator().handle(request)
    finally:
        return_freed_memory()
        signal.signal(signal.SIGTERM, _end)


def _end(*_: object) -> NoReturn:
    if _emulator.cache_info().currsize:
        _emulator().close()
    os._exit(0)  # the libraries' teardown is slow, and reports frozen objects as leaks


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the result lines have a dash, in any locale
    serve_typed(_handle, Request, InputError)
    _end()
