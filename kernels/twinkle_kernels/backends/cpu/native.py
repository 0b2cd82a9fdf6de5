"""Calls into the extension, on the best instruction set that this CPU has."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from twinkle_kernels import _cpu

_KERNELS = _cpu.supported_kernels()
INSTRUCTION_SETS = tuple(_KERNELS)


def _kernels_for(name: str) -> _cpu.Kernels:
    if name not in _KERNELS:
        raise ValueError(f"this CPU cannot run the {name!r} kernels; choose from {', '.join(INSTRUCTION_SETS)}")
    return _KERNELS[name]


_active = _kernels_for(os.environ.get("TWINKLE_KERNELS_CPU_ISA") or INSTRUCTION_SETS[0])


@contextlib.contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    global _active
    previous, _active = _active, _kernels_for(name)
    try:
        yield
    finally:
        _active = previous


def launch(kernel: str, *args: object) -> None:
    """Runs a kernel of csrc/cpu/kernels.h on torch's threads."""
    getattr(_active, kernel)(torch.get_num_threads(), *args)


def dense_rows(x: Tensor | None) -> Tensor | None:
    """The kernels take any strides but the last dimension's, which must be 1."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()
