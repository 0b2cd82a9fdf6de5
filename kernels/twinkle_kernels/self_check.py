"""Compares a back end with the reference on an op's sample call."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from twinkle_kernels.dispatch import REFERENCE, force_in_this_thread, has_op, why_unavailable
from twinkle_kernels.samples import SAMPLES, Inputs

# These tell a wrong kernel from a right one. The fp32 bound leaves room for a user who has turned TF32 on.
TOLERANCE = {torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def check_op(op: str, backend: str, device: torch.device | str, dtype: torch.dtype) -> float:
    """The largest relative error of any output or gradient against the fp32 reference on the CPU.

    It is infinite for a NaN or a wrong shape. Whatever the back end raises is passed on.
    """
    device = torch.empty(0, device=device).device
    if op not in SAMPLES:
        raise ValueError(f"there is no sample call of {op!r}; choose from {', '.join(SAMPLES)}")
    if reason := why_unavailable(backend, device, dtype):
        raise ValueError(f"the {backend} back end is unavailable: {reason}")
    if not has_op(backend, op):
        raise ValueError(f"the {backend} back end has no {op}")
    # A new thread starts without the caller's grad mode, autocast, saved-tensor hooks and dispatch modes.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_largest_error, op, backend, device, dtype).result()


def why_wrong(op: str, backend: str, device: torch.device | str, dtype: torch.dtype) -> str | None:
    """One line on how the back end fails `check_op`, or None if it passes."""
    try:
        error = check_op(op, backend, device, dtype)
    except Exception as failure:
        return f"raised {type(failure).__name__}: {' '.join(str(failure).split())[-300:]}"
    allowed = TOLERANCE.get(dtype, 0.0)
    return None if error <= allowed else f"differs from the reference by {error:.2g} (allowed: {allowed:.2g})"


def _largest_error(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> float:
    current = contextlib.nullcontext() if device.index is None else torch.get_device_module(device).device(device)
    # The caller may be the device's own autograd thread, which cannot run this backward pass while it waits.
    with current, torch.autograd.set_multithreading_enabled(False):
        actual = _results(op, backend, Inputs(device, dtype, dtype))
        exact_dtype = torch.float32 if dtype.is_floating_point else dtype
        expected = _results(op, REFERENCE, Inputs(torch.device("cpu"), exact_dtype, dtype))
    return max(_relative_error(*pair) for pair in zip(actual, expected, strict=True))


def _results(op: str, backend: str, inputs: Inputs) -> list[Tensor]:
    force_in_this_thread(backend)
    outputs = list(SAMPLES[op](inputs))
    roots = [out for out in outputs if out.requires_grad]
    if roots:
        grads = [inputs.random(*out.shape, grad=False).to(out.dtype) for out in roots]
        outputs += torch.autograd.grad(roots, inputs.leaves, grads)
    return [result.detach().cpu().double() for result in outputs]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return math.inf
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
