"""Calls into the C library, on torch's current stream."""

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from twinkle_kernels.backends.cuda import LIBRARY

_FLOAT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ARRAY_NUMBERS = ("type", "element_size", "outer", "rows", "width", "outer_stride", "row_stride", "stride")


class Array(ctypes.Structure):
    """This and `Queue` mirror csrc/cuda/common.cuh."""

    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in _ARRAY_NUMBERS))


class Queue(ctypes.Structure):
    _fields_ = (("device", ctypes.c_int64), ("stream", ctypes.c_void_p))


def launch(kernel: str, first: Tensor, *others: Tensor | int | float | None) -> None:
    """Runs a function of csrc/cuda/library.cu. An int is passed as an Index and a float as a double."""
    library = _library()
    with _current_queue(first.device) as queue:
        error = getattr(library, f"twinkle_{kernel}")(queue, *map(_to_c, (first, *others)))
    if error:
        library.twinkle_error_text.restype = ctypes.c_char_p
        raise RuntimeError(f"the CUDA kernel {kernel} did not start: {library.twinkle_error_text(error).decode()}")


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(LIBRARY)
    assert spec is not None
    return ctypes.CDLL(spec.origin)


@contextlib.contextmanager
def _current_queue(device: torch.device) -> Iterator[Queue]:
    with torch.cuda.device(device):
        yield Queue(device.index, torch.cuda.current_stream(device).cuda_stream)


def _to_c(value: Tensor | int | float | None) -> Any:
    if value is None:
        return Array()
    if isinstance(value, Tensor):
        missing = 3 - value.dim()
        shape, strides = (*[1] * missing, *value.shape), (*[0] * missing, *value.stride())
        element_type = _FLOAT_TYPES.get(value.dtype, len(_FLOAT_TYPES))
        return Array(value.data_ptr(), element_type, value.element_size(), *shape, *strides)
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)
