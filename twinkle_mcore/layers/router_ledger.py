"""What a micro-batch's routing adds up to: the load on each expert, and the auxiliary loss."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _WithSideLoss(torch.autograd.Function):
    """Passes `values` on, and when their gradient comes back, starts that of `scale * loss` too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), ctx.scale), None


@dataclass(eq=False)
class RouterLedger:
    """One micro-batch's expert loads and auxiliary losses by layer. A recomputed layer writes the same entry again.

    A sample's loss in a layer is `experts x sum over e of f[e] p[e]`, where f is how often its tokens chose expert e
    and p is their mean probability for it.
    """

    segments: Tensor  # of each token that this rank routes
    uses: Tensor  # by segment: 1, or 0 for filler
    weights: Tensor | None  # by segment: its weight in the loss over its squared length; None for no loss
    gradient_scale: float
    loads: dict[int, Tensor] = field(default_factory=dict)
    losses: dict[int, Tensor] = field(default_factory=dict)

    def record(self, layer: int, chosen: Tensor, probs: Tensor, scores: Tensor, sharers: dist.ProcessGroup) -> Tensor:
        """`sharers` hold a sample's tokens between them. Returns `probs`, which then carry the loss's gradient."""
        experts = scores.shape[1]
        places = (self.segments[:, None] * experts + chosen).flatten()
        counts = scores.new_zeros(len(self.uses) * experts).index_add_(0, places, scores.new_ones(len(places)))
        counts = counts.view(-1, experts)
        self.loads[layer] = self.uses @ counts
        if self.weights is None:
            return probs
        if sharers.size() > 1:
            dist.all_reduce(counts, group=sharers)
        loss = experts * (scores * (counts * self.weights[:, None])[self.segments]).sum()
        self.losses[layer] = loss.detach()
        return _WithSideLoss.apply(probs, loss, self.gradient_scale) if loss.requires_grad else probs
