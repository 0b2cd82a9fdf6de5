"""Picks the back end that runs an op."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import pkgutil
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch

from twinkle_kernels import backends

REFERENCE = "reference"
_CAPTURING = "cannot be checked while a CUDA graph is being captured; call the op once beforehand"
_logger = logging.getLogger("twinkle_kernels")


class Verdict(NamedTuple):
    """Why a back end does or does not run an op."""

    backend: str
    chosen: bool
    reason: str


class _ThisThread(threading.local):
    forced: str | None = None


_forced: str | None = os.environ.get("TWINKLE_KERNELS_BACKEND") or None
_this_thread = _ThisThread()
_picked: dict[tuple[str, torch.device, torch.dtype, str | None], ModuleType] = {}
_checked: dict[tuple[str, str, torch.device, torch.dtype], str | None] = {}


def pick_backend(op: str, tensor: torch.Tensor) -> ModuleType:
    """Returns the module `backends/<back end>/<op>.py` that should run `op` on `tensor`."""
    key = (op, tensor.device, tensor.dtype, _this_thread.forced or _forced)
    if (module := _picked.get(key)) is None:
        verdicts = _verdicts(*key)
        module = importlib.import_module(_module_name(next(v.backend for v in verdicts if v.chosen), op))
        if not any(verdict.reason == _CAPTURING for verdict in verdicts):
            _picked[key] = module
    return module


def explain(op: str, device: torch.device | str, dtype: torch.dtype) -> list[Verdict]:
    """One verdict for each back end that has `op`, best first. Runs any start-up check that the choice needs."""
    if not has_op(REFERENCE, op):
        raise ValueError(f"unknown op {op!r}")
    # A tensor's device has an index, so "cuda" shares its checks with the calls that follow.
    return _verdicts(op, torch.empty(0, device=device).device, dtype, _forced)


def available_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Names of the back ends that can run on this device and dtype, best first."""
    return [name for name in _packages() if why_unavailable(name, device, dtype) is None]


def why_unavailable(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    _check_known(backend)
    package = _packages()[backend]
    if hasattr(package, "unavailable"):
        return package.unavailable(device, dtype)
    return None if package.supports(device, dtype) else f"does not support {dtype} on {device.type}"


def has_op(backend: str, op: str) -> bool:
    return importlib.util.find_spec(_module_name(backend, op)) is not None


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Forces one back end in the whole process, unchecked; ops and dtypes that it lacks take the reference."""
    global _forced
    _check_known(name)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def force_in_this_thread(name: str) -> None:
    """Overrides `use_backend` for the rest of the calling thread's life."""
    _this_thread.forced = name


def forget_choices() -> None:
    """Makes the next calls find, check and pick the back ends afresh."""
    _picked.clear()
    _packages.cache_clear()
    _checked.clear()


def _module_name(backend: str, op: str) -> str:
    return f"{backends.__name__}.{backend}.{op}"


@functools.cache
def _packages() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg]
    packages = {name: importlib.import_module(f"{backends.__name__}.{name}") for name in names}
    return dict(sorted(packages.items(), key=lambda item: -item[1].PRIORITY))


def _check_known(name: str | None) -> None:
    if name is not None and name not in _packages():
        raise ValueError(f"unknown kernel back end {name!r}; choose from {', '.join(_packages())}")


def _verdicts(op: str, device: torch.device, dtype: torch.dtype, forced: str | None) -> list[Verdict]:
    _check_known(forced)
    verdicts, chosen = [], None
    for name in _packages():
        if not has_op(name, op):
            continue
        if reason := why_unavailable(name, device, dtype):
            verdict = Verdict(name, False, reason)
        elif chosen:
            verdict = Verdict(name, False, f"{chosen} comes first")
        else:
            verdict = _judge(name, op, device, dtype, forced)
        chosen = name if verdict.chosen else chosen
        verdicts.append(verdict)
    return verdicts


def _judge(name: str, op: str, device: torch.device, dtype: torch.dtype, forced: str | None) -> Verdict:
    package = _packages()[name]
    if name == forced:
        return Verdict(name, True, "forced")
    if name == REFERENCE:
        return Verdict(name, True, "no other back end was chosen")
    if forced is not None:
        return Verdict(name, False, f"{forced} is forced")
    if device.type in getattr(package, "ONLY_IF_FORCED_ON", ()):
        return Verdict(name, False, f"runs on {device.type} only when forced")
    if not getattr(package, "CHECK_FIRST", False):
        return Verdict(name, True, "the best available")
    if (name, op, device, dtype) not in _checked and _is_capturing(device):
        _logger.warning("%s does not use the %s back end, which %s", op, name, _CAPTURING)
        return Verdict(name, False, _CAPTURING)
    failure = _start_up_failure(name, op, device, dtype)
    return Verdict(name, failure is None, failure or "matched the reference at start-up")


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _start_up_failure(name: str, op: str, device: torch.device, dtype: torch.dtype) -> str | None:
    from twinkle_kernels.self_check import why_wrong  # It imports the ops, which import this module.

    key = (name, op, device, dtype)
    if key not in _checked:
        failure = _checked[key] = why_wrong(op, name, device, dtype)
        if failure is not None:
            _logger.warning("%s on %s in %s does not use the %s back end, which %s", op, device, dtype, name, failure)
    return _checked[key]
