"""A short depthwise causal convolution and SiLU over a packed token stream."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.backends.varlen import send_to
from twinkle_kernels.dispatch import pick_backend
from twinkle_kernels.ops.checks import check_rows, check_tensor
from twinkle_kernels.ops.packing import gather_valid_rows
from twinkle_kernels.segments import SegmentTree


class _Wiring(NamedTuple):
    """Rows are the stream's, then those of the initial states. -1 stands for a row of zeros."""

    sources: Tensor  # [tokens, taps]: the row that each tap of each token reads
    readers: Tensor  # [tokens, taps]: the token that reads this row with each tap, from the usual distance
    jumps: Tensor  # [3, reads]: the token, tap and row of each read from an ancestor that lies further back
    last_rows: Tensor  # [segments * (taps - 1)]


def _wire(tree: SegmentTree, taps: int, has_initial: bool, device: torch.device) -> _Wiring:
    tokens, kept = tree.token_count, taps - 1
    ends = np.cumsum(tree.lengths, dtype=np.int64) - 1
    previous = np.arange(tokens + len(tree) * kept + 1) - 1
    previous[-1] = -1
    for segment, (start, parent) in enumerate(zip(tree.starts, tree.parents, strict=True)):
        initial_end = tokens + (segment + 1) * kept - 1 if has_initial else -1
        previous[start] = initial_end if parent is None else ends[parent]
    sources = np.repeat(np.arange(tokens)[:, None], taps, 1)
    for tap in reversed(range(kept)):
        sources[:, tap] = previous[sources[:, tap + 1]]

    token, tap_of = np.nonzero((sources >= 0) & (sources < tokens))
    row = sources[token, tap_of]
    usual = token - row == kept - tap_of
    readers = np.full_like(sources, -1)
    readers[row[usual], tap_of[usual]] = token[usual]
    tables = sources, readers, np.stack([token[~usual], tap_of[~usual], row[~usual]]), sources[ends, 1:].flatten()
    return _Wiring(*(send_to(torch.from_numpy(table), device) for table in tables))


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, wiring: _Wiring) -> Tensor:
        ctx.backend, ctx.wiring, ctx.weight_dtype = pick_backend("causal_conv", rows), wiring, weight.dtype
        taps = weight.new_empty(weight.T.shape, dtype=torch.float32).copy_(weight.T)
        ctx.save_for_backward(rows, taps)
        return ctx.backend.convolve(rows, taps, wiring.sources, True, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (rows, taps), backend, wiring = ctx.saved_tensors, ctx.backend, ctx.wiring
        grad_sums = backend.convolve(rows, taps, wiring.sources, True, grad)
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_rows = backend.convolve(grad_sums, taps, wiring.readers, False, None)
            if wiring.jumps.numel():
                token, tap, row = wiring.jumps
                grad_rows.index_put_((row,), (grad_sums[token] * taps[tap]).to(rows.dtype), accumulate=True)
            if len(rows) > len(grad_rows):
                grad_rows = torch.cat([grad_rows, torch.zeros_like(rows[len(grad_rows) :])])
        if ctx.needs_input_grad[1]:
            grad_weight = backend.correlate(grad_sums, rows, wiring.sources).T.to(ctx.weight_dtype)
        return grad_rows, grad_weight, None


@torch.compiler.disable  # Traced, a tree's lengths would be constants.
def _convolve(
    x: Tensor, weight: Tensor, tree: SegmentTree, initial: Tensor | None, keep_final: bool
) -> tuple[Tensor, Tensor | None]:
    check_tensor("x", x, (tree.token_count, "channels"), x.device)
    check_tensor("weight", weight, (x.shape[1], "taps"), x.device)
    check_rows("x", x)
    check_rows("weight", weight)
    channels, taps = weight.shape
    state_shape = (len(tree), taps - 1, channels)
    if initial is not None:
        check_tensor("initial", initial, state_shape, x.device, x.dtype)
        x = torch.cat([x, initial.detach().flatten(0, 1)])
    wiring = tree.derived(_wire, taps, initial is not None, x.device)
    final = gather_valid_rows(x.detach(), wiring.last_rows).view(state_shape) if keep_final else None
    return _CausalConv.apply(x, weight, wiring), final


def causal_conv(x: Tensor, weight: Tensor, tree: SegmentTree) -> Tensor:
    """SiLU of the convolution of x [tokens, channels] with weight [channels, taps], whose last tap is the token's own.

    A segment's first tokens read the last ones of its ancestors, and zeros before those.
    """
    return _convolve(x, weight, tree, None, False)[0]


def causal_conv_with_states(
    x: Tensor, weight: Tensor, tree: SegmentTree, initial: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Also returns each segment's last inputs, [segments, taps - 1, channels], oldest first.

    A segment without a parent reads its entry of `initial` in place of zeros. The states carry no gradient.
    """
    return _convolve(x, weight, tree, initial, True)
