import torch
from torch import Tensor


def drop(x: Tensor, probability: float, seed: int) -> Tensor:
    """Returns x [T, width] with entries zeroed and the rest not rescaled. Strides and dtype do not change the mask."""
    return x * _keep_mask(x, probability, seed)


def add_dropped(total: Tensor, x: Tensor, probability: float, seed: int) -> None:
    """Adds `drop(x, probability, seed)` to the contiguous `total`."""
    total.addcmul_(x, _keep_mask(x, probability, seed))


def _keep_mask(x: Tensor, probability: float, seed: int) -> Tensor:
    generator = torch.Generator(x.device).manual_seed(seed)
    return torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - probability, generator=generator)
