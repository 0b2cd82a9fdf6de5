"""LoRA's three thin products, among wide [T, width], low [T, rank] and basis [rank, width].

A mask zeroes entries of the wide operand and does not rescale the rest. It is the same in all three products, and
depends only on its (probability, seed) and the wide shape.
"""

import torch
from torch import Tensor

type Mask = tuple[float, int] | None


def project(wide: Tensor, basis: Tensor, scale: float, mask: Mask) -> Tensor:
    """Returns `scale * masked(wide) @ basis.T`."""
    return (_masked(wide, mask) @ basis.T).mul_(scale)


def add_expanded(wide: Tensor, low: Tensor, basis: Tensor, mask: Mask) -> None:
    """Adds `masked(low @ basis)` to the contiguous `wide`."""
    if mask is None:
        wide.addmm_(low, basis)
    else:
        wide.addcmul_(low @ basis, _kept(wide, *mask))


def correlate(low: Tensor, wide: Tensor, mask: Mask) -> Tensor:
    """Returns `low.T @ masked(wide)`."""
    return low.T @ _masked(wide, mask)


def _masked(wide: Tensor, mask: Mask) -> Tensor:
    return wide if mask is None else wide * _kept(wide, *mask)


def _kept(wide: Tensor, probability: float, seed: int) -> Tensor:
    generator = torch.Generator(wide.device).manual_seed(seed)
    return wide.new_empty(wide.shape, dtype=torch.bool).bernoulli_(1 - probability, generator=generator)
