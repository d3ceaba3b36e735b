"""Starting and ending a process with torch in it, which is much of a small model's wait."""

import gc
import importlib
import os
import sys
from typing import Any, NoReturn, cast

# transformers imports these wherever they are installed, for work that the emulator never does:
# quantised checkpoints, object detection, assisted generation, images and sound.
_UNUSED = ("torchao", "scipy", "sklearn", "torchvision", "torchaudio")


def import_libraries() -> None:
    """Call before anything else imports transformers. A model's own code can still import all."""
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


def exit_at_once() -> NoReturn:
    """Skips the libraries' teardown, which is slow, and which reports frozen objects as leaks."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
