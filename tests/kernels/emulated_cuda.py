"""Runs the `cuda` back end on CPU tensors, by compiling csrc/cuda against the headers in cuda_on_host."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from tests.kernels.doubles import available_on_any_device
from twinkle_kernels import use_backend
from twinkle_kernels.backends.cuda import native

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "csrc/cuda/library.cu"


@functools.cache
def _host_library():
    # A misaligned vector traps, as it would on a GPU. The fortified longjmp refuses to change stacks.
    flags = "-std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    headers = Path(__file__).with_name("cuda_on_host")
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("CXX", "c++"), *flags.split(), f"-I{headers}", "-xc++", SOURCE]
        subprocess.run([*command, "-o", f"{folder}/host.so"], check=True)
        return ctypes.CDLL(f"{folder}/host.so")


@contextlib.contextmanager
def emulated_cuda():
    with available_on_any_device("cuda") as patch, use_backend("cuda"):
        patch.setattr(native, "_library", _host_library)
        patch.setattr(native, "_current_queue", lambda device: contextlib.nullcontext(native.Queue()))
        yield
