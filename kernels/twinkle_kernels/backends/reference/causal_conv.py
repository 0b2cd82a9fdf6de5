import torch
import torch.nn.functional as F
from torch import Tensor


def convolve(rows: Tensor, taps: Tensor, sources: Tensor, activate: bool, grad: Tensor | None) -> Tensor:
    """For each token, the sum over j of `taps[j] * rows[sources[token, j]]`. taps [taps, channels] is dense fp32.

    A source of -1 is a row of zeros. With `activate`, returns the sums' SiLU or, given its `grad`, the sums' gradient.
    """
    padded = F.pad(rows, (0, 0, 0, 1))
    sums = padded[sources[:, 0]] * taps[0]
    for tap in range(1, len(taps)):
        sums.addcmul_(padded[sources[:, tap]], taps[tap])
    if activate:
        sums = F.silu(sums) if grad is None else torch.ops.aten.silu_backward(grad.float(), sums)
    return sums.to(rows.dtype)


def correlate(grad_sums: Tensor, rows: Tensor, sources: Tensor) -> Tensor:
    """The taps' gradient, in fp32."""
    padded, grad_sums = F.pad(rows, (0, 0, 0, 1)), grad_sums.float()
    return torch.stack([(grad_sums * padded[read]).sum(0) for read in sources.T])
