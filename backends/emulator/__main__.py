import io
import sys

import msgspec

from mpconsole.backends.emulator.startup import exit_at_once, import_libraries
from mpconsole.backends.serving import serve
from mpconsole.core.emulation.protocol import Request
from mpconsole.core.errors import InputError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the result lines have a dash, in any locale
    import_libraries()
    from mpconsole.backends.emulator.worker import Emulator

    emulator = Emulator()

    def handle(request: object) -> object:
        return msgspec.to_builtins(emulator.handle(msgspec.convert(request, Request)))

    serve(handle, bad_input=(InputError,))
    exit_at_once()


if __name__ == "__main__":
    main()
