"""A linear layer's three matmuls in FP8, through Transformer Engine.

Each operand is scaled by its own largest value. Nothing is kept between calls, so recompute, resuming and several
adapters need no history of scales, and FSDP can free a weight between the two passes.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_mcore.layers.libraries import sample, why_absent, why_wrong

FP8_ALIGNMENT = 16  # Of every axis: each is the one summed over in one of the three matmuls.
# Gradients get the format with the wider range.
_VALUES, _GRADIENTS = "kFloat8E4M3", "kFloat8E5M2"
_TOLERANCE = 0.1  # With two mantissa bits in a gradient, rounding alone gives about 0.06.


@functools.cache
def _library() -> Any:
    import transformer_engine.pytorch.cpp_extensions

    return transformer_engine.pytorch


@functools.cache
def _quantizer(number_format: str, device: torch.device, columnwise: bool) -> Any:
    dtype = getattr(_library().cpp_extensions.DType, number_format)
    quantizer = _library().Float8CurrentScalingQuantizer(dtype, device, rowwise=True, columnwise=columnwise)
    quantizer.internal = True  # Plain storage, without the cost of a tensor subclass.
    return quantizer


def _quantized(values: Tensor, number_format: str, *, columnwise: bool) -> Any:
    """`columnwise` prepares for a matmul that sums over the rows. Zero rows change neither the scale nor a sum."""
    if missing := -len(values) % FP8_ALIGNMENT:
        values = F.pad(values, (0, 0, 0, missing))
    return _quantizer(number_format, values.device, columnwise)(values.contiguous())


class _Fp8Linear(torch.autograd.Function):
    """`general_gemm` is column-major, as cuBLAS is: "TN" gives B @ A.T, "NN" gives B @ A, and "NT" gives B.T @ A."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        operands = (_quantized(values, _VALUES, columnwise=False) for values in (weight, x))
        return _library().cpp_extensions.general_gemm(*operands, out_dtype=x.dtype, layout="TN")[0][: len(x)]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        fp8_grad = _quantized(grad, _GRADIENTS, columnwise=x is not None)

        def times_grad(values: Tensor, layout: str) -> Tensor:
            operand = _quantized(values, _VALUES, columnwise=True)
            return _library().cpp_extensions.general_gemm(
                operand, fp8_grad, out_dtype=grad.dtype, layout=layout, use_split_accumulator=True, grad=True
            )[0]

        grad_x = None if weight is None else times_grad(weight, "NN")[: len(grad)]
        return grad_x, None if x is None else times_grad(x, "NT")


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for any number of tokens. The weight's sides are multiples of `FP8_ALIGNMENT`."""
    return _Fp8Linear.apply(x, weight)


def why_no_fp8(device: torch.device) -> str | None:
    if reason := why_absent("transformer_engine", device):
        return reason
    try:
        supported, reason = _library().is_fp8_available(return_reason=True)
    except Exception as failure:  # a broken build can raise anything
        return f"transformer_engine does not load ({' '.join(str(failure).split())})"
    return why_wrong(_trial, device, _TOLERANCE) if supported else str(reason).rstrip(".")


def _trial(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    x, weight, grad = sample("x", 67, 80), sample("weight", 48, 80), sample("grad", 67, 48)
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [values.to(device, torch.bfloat16).requires_grad_() for values in (x, weight)]
        out = fp8_linear(*leaves)
        actual = (out, *torch.autograd.grad(out, leaves, grad.to(out)))
    return zip(actual, (x @ weight.T, grad @ weight, grad.T @ x), strict=True)
