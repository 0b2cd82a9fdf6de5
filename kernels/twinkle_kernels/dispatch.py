"""Picks the back end that runs an op."""

import contextlib
import functools
import importlib
import importlib.util
import os
import pkgutil
from collections.abc import Iterator
from types import ModuleType

import torch

from twinkle_kernels import backends

_REFERENCE = "reference"
_forced: str | None = os.environ.get("TWINKLE_KERNELS_BACKEND") or None


def pick_backend(op: str, tensor: torch.Tensor) -> ModuleType:
    """Returns the module `backends/<back end>/<op>.py` that should run `op` on `tensor`."""
    return _pick(op, tensor.device, tensor.dtype, _forced)


def available_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Names of the back ends that can run on this device and dtype, best first."""
    return [name for name, package in _packages().items() if package.supports(device, dtype)]


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Forces one back end in the whole process; ops and dtypes that it lacks take the reference."""
    global _forced
    _check_known(name)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


@functools.cache
def _packages() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg]
    packages = {name: importlib.import_module(f"{backends.__name__}.{name}") for name in names}
    return dict(sorted(packages.items(), key=lambda item: -item[1].PRIORITY))


def _check_known(name: str | None) -> None:
    if name is not None and name not in _packages():
        raise ValueError(f"unknown kernel back end {name!r}; choose from {', '.join(_packages())}")


@functools.cache
def _pick(op: str, device: torch.device, dtype: torch.dtype, forced: str | None) -> ModuleType:
    _check_known(forced)
    for name in available_backends(device, dtype):
        module = f"{backends.__name__}.{name}.{op}"
        if forced in (None, name) and importlib.util.find_spec(module):
            return importlib.import_module(module)
    return importlib.import_module(f"{backends.__name__}.{_REFERENCE}.{op}")
