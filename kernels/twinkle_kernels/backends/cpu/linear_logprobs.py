import torch
from torch import Tensor

from twinkle_kernels.backends.cpu.native import launch
from twinkle_kernels.softmax_state import LogitTransform, ScoreGradient, SoftmaxState

# Small enough to stay in cache; tall, because each matmul repacks its slice of the weight.
TILE = (1024, 2048)


def tile_shape(hidden: Tensor) -> tuple[int, int]:
    return TILE


def fold_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, state: SoftmaxState, keep_weights: bool
) -> Tensor:
    decay = torch.empty_like(state.peak)
    launch("fold_tile", logits, labels, first_id, *transform, *state, keep_weights, decay)
    return decay


def differentiate_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, gradient: ScoreGradient
) -> None:
    launch("differentiate_tile", logits, labels, first_id, *transform, *gradient)


def accumulate(total: Tensor, part: Tensor, decay: Tensor | None) -> None:
    launch("accumulate", total, part, decay)
