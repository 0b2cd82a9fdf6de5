import torch
from torch import Tensor

from twinkle_kernels.backends.reference import rope as reference

_WIDTH_LIMIT, _HEADS_LIMIT = 896, 1000


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    tokens, rotated, heads = len(x), 2 * cos.shape[1], x.shape[1:-1].numel()
    if not (tokens and 0 < rotated < _WIDTH_LIMIT and 0 < heads < _HEADS_LIMIT):
        return reference.rotate(x, cos, sin, direction)
    # The layout BSND, with tables 1S1D as wide as the input and in its dtype.
    cos, sin = (table.to(x.dtype).repeat(1, 2).view(1, tokens, 1, rotated) for table in (cos, sin * direction))
    out = torch.ops.npu.npu_rotary_mul(x[..., :rotated].reshape(1, tokens, heads, rotated), cos, sin)
    out = out.view(*x.shape[:-1], rotated)
    return out if rotated == x.shape[-1] else torch.cat([out, x[..., rotated:]], -1).contiguous()
