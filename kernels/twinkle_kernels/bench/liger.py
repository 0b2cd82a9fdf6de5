"""Liger-Kernel's ops on our layouts. They may overwrite their arguments, as they do in a model."""

import importlib
import os
from types import ModuleType

from torch import Tensor

from twinkle_kernels.bench.worker import CannotRunHere

# Its default chunk of logits is the size of the hidden states. A larger one trades memory for speed.
_WIDE_CHUNK = 8


def _module(name: str, tensor: Tensor) -> ModuleType:
    if tensor.is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise CannotRunHere("needs a GPU")
    return importlib.import_module(f"liger_kernel.{name}")


def cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, *, reduction: str, wide: bool = False) -> Tensor:
    """With "sum" the gradient is formed in the forward pass; with "none" the backward pass recomputes the logits."""
    options = {"chunk_mem_const": _WIDE_CHUNK} if wide else {}
    functional = _module("transformers.functional", hidden)
    return functional.liger_fused_linear_cross_entropy(hidden, weight, labels, reduction=reduction, **options)


def scaled_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Its per-token op for RL: CuTe on Hopper and Blackwell, which needs nvidia-cutlass-dsl, and PyTorch elsewhere."""
    return _module("ops", hidden).LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, labels)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _module("transformers.functional", x).liger_fused_add_rms_norm(x, residual, weight, eps)


def swiglu(x: Tensor) -> Tensor:
    return _module("ops", x).LigerFusedGateUpSiLUMulFunction.apply(x)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    heads_first = (x[None].transpose(1, 2) for x in (q, k))
    rotated = _module("transformers.functional", q).liger_rope(*heads_first, cos[None], sin[None])
    return tuple(x.transpose(1, 2).squeeze(0) for x in rotated)
