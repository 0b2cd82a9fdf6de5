"""The start-up check that an optional library must pass before the trainer relies on it."""

import importlib.util
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from twinkle_kernels.backends.cuda_support import why_not_cuda
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.seeds import seeded_generator

# Runs a small input on a device, and gives each of the library's results with the plain path's.
type Trial = Callable[[torch.device], Iterable[tuple[Tensor, Tensor]]]


def why_absent(module: str, device: torch.device) -> str | None:
    return why_not_cuda(device) if importlib.util.find_spec(module) else f"{module} is not installed"


def sample(name: str, *shape: int) -> Tensor:
    """The same values on every machine. No global generator is touched."""
    return torch.randn(shape, generator=seeded_generator(0, name), dtype=torch.float32, device="cpu")


def why_wrong(trial: Trial, device: torch.device, tolerance: float) -> str | None:
    try:
        pairs = [(actual.detach().cpu().double(), exact.detach().cpu().double()) for actual, exact in trial(device)]
        error = float(torch.stack([(actual - exact).norm() / exact.norm() for actual, exact in pairs]).max())
    except Exception as failure:  # a broken build can raise anything
        return f"it raised {type(failure).__name__}: {' '.join(str(failure).split())}"
    return None if error <= tolerance else f"it differs from the plain path by {error:.2g} (allowed: {tolerance:.2g})"


def is_trusted(feature: str, module: str, trial: Trial, device: torch.device, tolerance: float) -> bool:
    """Whether to use a library by default. Once it is installed and the device is its own, the log says which."""
    if why_absent(module, device):
        return False
    if reason := why_wrong(trial, device, tolerance):
        get_logger().warning("Not using %s: %s.", feature, reason)
        return False
    get_logger().info("Using %s, which matched the plain path at start-up.", feature)
    return True
