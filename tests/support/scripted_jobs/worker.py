"""A warm worker that does as each request says. Its argument is the path of `serving.py`."""

import os
import runpy
import sys
import time

serving = runpy.run_path(sys.argv[1])


def handle(request):
    print(request.get("say", ""))
    time.sleep(request.get("sleep", 0))
    if "progress" in request:
        serving["progress"]("counting", *request["progress"])
    if "exit" in request:
        os._exit(request["exit"])
    if "refuse" in request:
        raise LookupError(request["refuse"])
    if "raise" in request:
        raise RuntimeError(request["raise"])
    return {"pid": os.getpid(), "serving": sys.argv[1], "python": sys.executable, **request}


serving["serve"](handle, bad_input=(LookupError,))
