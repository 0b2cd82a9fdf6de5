"""When Megatron may have apex add a weight's gradient straight into its fp32 buffer."""

import functools
import importlib
from collections.abc import Iterator

import torch
from torch import Tensor

from twinkle_mcore.layers.libraries import is_trusted, sample

_EXTENSION = "fused_weight_gradient_mlp_cuda"
_TOLERANCE = 3e-3  # Leaves room for TF32.


def accumulates_in_place(weight: Tensor) -> bool:
    """The answer holds for as long as the weight is trained.

    It must: once told that the buffer has a gradient, Megatron's DDP ignores `weight.grad` until the next zeroing.
    """
    # Only that DDP sets the flag. Under FSDP the buffer is a shard, which a whole gradient does not fit.
    in_ddp_buffer = weight.requires_grad and hasattr(weight, "grad_added_to_main_grad")
    return in_ddp_buffer and apex_accumulates(weight.device, weight.dtype)


@functools.cache
def apex_accumulates(device: torch.device, dtype: torch.dtype) -> bool:
    def trial(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        extension = importlib.import_module(_EXTENSION)
        x, grad, earlier = sample("x", 67, 80).to(dtype), sample("grad", 67, 48).to(dtype), sample("sum", 48, 80)
        total = earlier.to(device, copy=True)
        extension.wgrad_gemm_accum_fp32(x.to(device), grad.to(device), total)
        yield total, earlier.double() + grad.double().T @ x.double()

    return is_trusted("apex's weight-gradient accumulation", _EXTENSION, trial, device, _TOLERANCE)
