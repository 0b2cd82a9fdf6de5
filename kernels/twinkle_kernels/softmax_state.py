"""What `linear_logprobs` and its back ends exchange about the softmax over the vocabulary."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


def _slice_fields(fields: tuple[Tensor | None, ...], rows: slice) -> list[Any]:
    return [None if field is None else field[rows] for field in fields]


class LogitTransform(NamedTuple):
    """Maps a raw logit x to the score `softcap * tanh(x / softcap) / temperature`."""

    temperature: float
    softcap: float | None

    def scores(self, logits: Tensor) -> Tensor:
        """A new fp32 tensor."""
        scores = logits.to(torch.float32, copy=True)
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores if self.temperature == 1 else scores.div_(self.temperature)

    def slope(self, scores: Tensor) -> Tensor | float:
        """The derivative of the score by the raw logit."""
        if self.softcap is None:
            return 1 / self.temperature
        return (1 - (scores * (self.temperature / self.softcap)).square_()) / self.temperature


class SoftmaxState(NamedTuple):
    """Contiguous per-token statistics of the scores z seen so far."""

    peak: Tensor  # max z
    mass: Tensor  # sum of exp(z - peak)
    label_score: Tensor  # 0 until the label's column has been seen
    moment: Tensor | None  # sum of exp(z - peak) * (z - peak), for the entropy
    argmax: Tensor | None  # int64

    @classmethod
    def empty(cls, tokens: int, device: torch.device, entropy: bool, argmax: bool) -> Self:
        def zeros(dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(tokens, dtype=dtype, device=device)

        # A finite lowest peak keeps `peak - new peak` from producing inf * 0.
        peak = zeros().fill_(torch.finfo(torch.float32).min)
        return cls(peak, zeros(), zeros(), zeros() if entropy else None, zeros(torch.int64) if argmax else None)

    def rows(self, rows: slice) -> "SoftmaxState":
        return type(self)(*_slice_fields(self, rows))

    def raise_peak(self, peak: Tensor) -> Tensor:
        """Restates the sums against a higher peak, and returns the factor by which they shrank."""
        shift = self.peak - peak
        decay = shift.exp()
        self.mass.mul_(decay)
        if self.moment is not None:
            self.moment.mul_(decay).addcmul_(self.mass, shift)
        self.peak.copy_(peak)
        return decay


class ScoreGradient(NamedTuple):
    """Contiguous fp32 per-token terms of the scores' gradient.

    With s = z - peak, it is `exp(s) * (constant + linear * s)`, plus `at_label` in the label's column.
    """

    peak: Tensor
    constant: Tensor
    linear: Tensor | None
    at_label: Tensor

    def rows(self, rows: slice) -> "ScoreGradient":
        return type(self)(*_slice_fields(self, rows))
