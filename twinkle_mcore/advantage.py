"""From rewards to advantages. Each consecutive run of `num_generations` rewards belongs to one prompt."""

from typing import Any

import torch
from torch import Tensor

from twinkle_mcore.runtime.arrays import as_array
from twinkle_mcore.runtime.checks import one_of, positive_int

_EPSILON = 1e-8


class Advantage:
    def __call__(self, rewards: Any, num_generations: int = 1, scale: str = "group") -> Tensor:
        """A flat fp32 tensor. `scale` divides by the rewards' deviation in the 'group', in the 'batch', or 'none'."""
        one_of("scale", scale, ("group", "batch", "none"))
        groups = _grouped(rewards, num_generations)
        advantages = self.centred(groups, scale)
        if scale == "batch":
            advantages = advantages / (_deviation(groups.view(1, -1)) + _EPSILON)
        elif scale == "group" and num_generations > 1:
            advantages = advantages / (_deviation(groups) + _EPSILON)
        return advantages.flatten().to(rewards.device if isinstance(rewards, Tensor) else "cpu", torch.float32)

    def centred(self, groups: Tensor, scale: str) -> Tensor:
        """The [groups, generations] rewards less their baseline."""
        raise NotImplementedError


class GRPOAdvantage(Advantage):
    """The baseline is the group's mean. With one generation it is the batch's, or nothing for `scale='group'`."""

    def centred(self, groups: Tensor, scale: str) -> Tensor:
        if groups.shape[1] > 1:
            return _less_mean(groups)
        return groups if scale == "group" else _less_mean(groups.view(1, -1))


class RLOOAdvantage(Advantage):
    """The baseline is the mean of the group's other members."""

    def centred(self, groups: Tensor, scale: str) -> Tensor:
        if (size := groups.shape[1]) < 2:
            raise ValueError("RLOOAdvantage needs num_generations of at least 2.")
        return _less_mean(groups) * size / (size - 1)


def in_varied_groups(rewards: Any, num_generations: int) -> list[int]:
    """The indices of the samples whose group's rewards are not all equal. The others have no advantage."""
    groups = _grouped(rewards, num_generations)
    return (groups != groups[:, :1]).any(1).repeat_interleave(num_generations).nonzero()[:, 0].tolist()


def _grouped(rewards: Any, num_generations: int) -> Tensor:
    values = as_array(rewards)
    if values.ndim not in (1, 2) or values.dtype.kind not in "biuf":
        raise ValueError("`rewards` must hold a number, or a row of numbers to be summed, for each sample.")
    totals = torch.tensor(values, dtype=torch.float64)
    totals = totals.sum(1) if totals.ndim == 2 else totals
    if not totals.isfinite().all():
        raise ValueError(f"The reward of sample {int((~totals.isfinite()).nonzero()[0])} is not finite.")
    if len(totals) % positive_int("num_generations", num_generations):
        raise ValueError(f"{len(totals)} rewards do not divide into groups of num_generations={num_generations}.")
    return totals.view(-1, num_generations)


def _less_mean(rows: Tensor) -> Tensor:
    rows = rows - rows[:, :1]  # equal rewards then give exactly 0, and no rounding error is scaled up
    return rows - rows.mean(1, keepdim=True)


def _deviation(rows: Tensor) -> Tensor:
    return (_less_mean(rows).square().sum(1, keepdim=True) / max(rows.shape[1] - 1, 1)).sqrt()
