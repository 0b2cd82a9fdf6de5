"""The passes over one contiguous tile of raw logits [tokens, columns], whose first column has id `first_id`."""

import torch
from torch import Tensor

from twinkle_kernels.softmax_state import LogitTransform, ScoreGradient, SoftmaxState

CPU_TILE = (512, 2048)
ACCELERATOR_TILE = (4096, 8192)


def tile_shape(hidden: Tensor) -> tuple[int, int]:
    """The most tokens and columns that a tile should have."""
    return CPU_TILE if hidden.is_cpu else ACCELERATOR_TILE


def fold_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, state: SoftmaxState, keep_weights: bool
) -> Tensor:
    """Updates `state`, and returns the fp32 factor per token by which earlier sums shrank.

    With `keep_weights` the tile becomes `exp(z - state.peak) * slope`, and 0 in the label's column.
    """
    columns, has_label = _label_columns(logits, labels, first_id)
    scores = transform.scores(logits)
    slope = transform.slope(scores) if keep_weights else 1.0
    peak, best_column = scores.max(1)
    if state.argmax is not None:
        state.argmax.copy_(torch.where(peak > state.peak, best_column + first_id, state.argmax))
    state.label_score.add_(torch.where(has_label, scores.gather(1, columns), 0).squeeze(1))
    decay = state.raise_peak(torch.maximum(state.peak, peak))

    shifted = scores.sub_(state.peak[:, None])
    if state.moment is None:
        weights = shifted.exp_()
    else:
        weights = shifted.exp()
        state.moment.add_(shifted.mul_(weights).sum(1))
    state.mass.add_(weights.sum(1))
    if keep_weights:
        weights.scatter_(1, columns, torch.where(has_label, 0, weights.gather(1, columns)))
        torch.mul(weights, slope, out=logits)
    return decay


def differentiate_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, gradient: ScoreGradient
) -> None:
    """Replaces the raw logits by their gradient."""
    columns, has_label = _label_columns(logits, labels, first_id)
    scores = transform.scores(logits)
    slope = transform.slope(scores)
    shifted = scores.sub_(gradient.peak[:, None])
    factor = gradient.constant[:, None]
    if gradient.linear is not None:
        factor = torch.addcmul(factor, shifted, gradient.linear[:, None])
    grad = shifted.exp_().mul_(factor)
    grad.scatter_add_(1, columns, torch.where(has_label, gradient.at_label[:, None], 0))
    torch.mul(grad, slope, out=logits)


def accumulate(total: Tensor, part: Tensor, decay: Tensor | None) -> None:
    """Sets the fp32 `total` [rows, width] to `total * decay + part`, with one decay per row. Both are contiguous."""
    if decay is None:
        total.add_(part)
    else:
        torch.addcmul(part, total, decay[:, None], out=total)


def _label_columns(logits: Tensor, labels: Tensor, first_id: int) -> tuple[Tensor, Tensor]:
    columns = labels[:, None] - first_id
    clamped = columns.clamp(0, logits.shape[1] - 1)
    return clamped, clamped == columns
