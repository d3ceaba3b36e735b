"""A pretend CUDA device for a CPU build of PyTorch, in a process of its own.

Its tensors say `cuda:0`, hold real values, and obey CUDA's rules on mixing devices. It counts
launches and syncs. It cannot see missing kernels, events, or how long anything takes.
"""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_TORCH = "2.13."  # the shim overrides functions of this release


def why_unavailable():
    if not shutil.which("g++"):
        return "the pretend CUDA device needs g++"
    if not (version("torch").startswith(_TORCH) and version("torch").endswith("+cpu")):
        return f"the pretend CUDA device needs a CPU build of torch {_TORCH}x"
    return ""


def pretend_process(folder):
    """An executor whose one process can enter `device.pretend_cuda`. It builds in `folder`."""
    torch, shim = Path(find_spec("torch").origin).parent, Path(folder, "shim.so")
    build = ["g++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_name("shim.cpp")]
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    subprocess.run([*build, "-o", shim, f"-I{torch}/include", *libraries], check=True)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (str(shim),))


def _start(shim):
    """Before anything imports torch or Triton."""
    ctypes.CDLL(shim, ctypes.RTLD_GLOBAL)
    os.environ["TRITON_INTERPRET"] = "1"
