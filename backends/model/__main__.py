import io
import sys

import msgspec

from mpconsole.backends.model.startup import exit_at_once, import_libraries
from mpconsole.backends.serving import serve
from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import Request


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the result lines have a dash, in any locale
    import_libraries()
    from mpconsole.backends.model.worker import Emulator

    emulator = Emulator()

    def handle(request: object) -> object:
        return msgspec.to_builtins(emulator.handle(msgspec.convert(request, Request)))

    serve(handle, bad_input=(InputError,))
    exit_at_once()


if __name__ == "__main__":
    main()
