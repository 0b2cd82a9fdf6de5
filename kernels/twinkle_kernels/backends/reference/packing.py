"""Values have any strides and one last dimension for a row's content. Results are new and contiguous."""

import torch
import torch.nn.functional as F
from torch import Tensor


def boundaries(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def positions(boundaries: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's position and segment; 0 and -1 past the last boundary."""
    bounds, token = boundaries.long(), torch.arange(tokens, device=boundaries.device)
    segments = torch.searchsorted(bounds, token, right=True) - 1
    is_filler = token >= bounds[-1]
    return (token - bounds[segments]).masked_fill_(is_filler, 0), segments.masked_fill_(is_filler, -1)


def pack(padded: Tensor, boundaries: Tensor, tokens: int) -> Tensor:
    """Maps [B, longest, width] to [tokens, width]."""
    position, segment = positions(boundaries, tokens)
    return gather(padded.flatten(0, 1), segment * padded.shape[1] + position)


def pad(packed: Tensor, boundaries: Tensor, longest: int, fill: float = 0) -> Tensor:
    """Maps [tokens, width] to [B, longest, width]."""
    rows = boundaries[:-1, None] + torch.arange(longest, device=packed.device)
    rows.masked_fill_(rows >= boundaries[1:, None], -1)
    return _gather_or_fill(packed, rows.flatten(), fill).view(*rows.shape, packed.shape[1])


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, with 0 for a negative row."""
    return _gather_or_fill(x, rows, 0)


def scatter(x: Tensor, rows: Tensor, count: int) -> Tensor:
    """Sums x into [count, width] in fp32, leaving out the negative rows."""
    sums = x.new_zeros(count + 1, x.shape[1], dtype=torch.float32)
    return sums.index_add_(0, rows.masked_fill(rows < 0, count), x.float())[:count].to(x.dtype)


def _gather_or_fill(x: Tensor, rows: Tensor, fill: float) -> Tensor:
    if len(x) == 0:
        return x.new_full((len(rows), x.shape[1]), fill)
    return x.index_select(0, rows.clamp(min=0)).masked_fill_(rows[:, None] < 0, fill)
