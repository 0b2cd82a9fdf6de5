# Triton takes a kernel's annotations as types to compile for.
# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl
from torch import Tensor

from twinkle_kernels.backends.triton.blocks import ELEMENTWISE, block_indices, launch, load_fp32, matrix

_SILU, _GELU, _GELU_TANH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_CODES = {"silu": _SILU.value, "gelu": _GELU.value, "gelu_tanh": _GELU_TANH.value}


@triton.jit
def _opening(gate, kind):
    """Each activation is `gate * opening(gate)`. Returns the opening and its derivative."""
    if kind == _GELU:
        opening = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif kind == _GELU_TANH:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        opening = 1 / (1 + tl.exp(-1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)))
        slope = opening * (1 - opening) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        opening = 1 / (1 + tl.exp(-gate))
        slope = opening * (1 - opening)
    return opening, slope


@triton.jit(do_not_specialize=["rows", "kind"])
def _forward_kernel(x, x_stride, out, rows, width, kind, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = block_indices(rows, width, ROWS, COLUMNS)
    x += row * x_stride + column
    gate, up = load_fp32(x, inside), load_fp32(x + width, inside)
    opening, _ = _opening(gate, kind)
    tl.store(out + row * width + column, gate * opening * up, inside)


@triton.jit(do_not_specialize=["rows", "kind"])
def _backward_kernel(
    x, x_stride, grad, grad_stride, grad_x, rows, width, kind, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, inside = block_indices(rows, width, ROWS, COLUMNS)
    x += row * x_stride + column
    gate, up = load_fp32(x, inside), load_fp32(x + width, inside)
    incoming = load_fp32(grad + row * grad_stride + column, inside)
    opening, slope = _opening(gate, kind)
    grad_x += row * width * 2 + column
    tl.store(grad_x, incoming * up * (opening + gate * slope), inside)
    tl.store(grad_x + width, incoming * gate * opening, inside)


def forward(x: Tensor, kind: str) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    _launch(_forward_kernel, x, kind, out)
    return out


def backward(grad: Tensor, x: Tensor, kind: str) -> Tensor:
    grad_x = x.new_empty(x.shape)
    _launch(_backward_kernel, x, kind, *matrix(grad), grad_x)
    return grad_x


def _launch(kernel: object, x: Tensor, kind: str, *operands: object) -> None:
    rows, width = x.shape[:-1].numel(), x.shape[-1] // 2
    launch(kernel, (ELEMENTWISE.count(rows, width),), ELEMENTWISE, *matrix(x), *operands, rows, width, _CODES[kind])
