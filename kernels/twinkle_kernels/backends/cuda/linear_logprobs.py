import torch
from torch import Tensor

from twinkle_kernels.backends.cuda.native import launch
from twinkle_kernels.backends.reference.linear_logprobs import accumulate as accumulate
from twinkle_kernels.softmax_state import LogitTransform, ScoreGradient, SoftmaxState

# The kernels keep no fp32 copy of a tile, so it can be wider than the reference's in less memory.
TILE = (4096, 16384)


def tile_shape(hidden: Tensor) -> tuple[int, int]:
    return TILE


def fold_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, state: SoftmaxState, keep_weights: bool
) -> Tensor:
    decay = torch.empty_like(state.peak)
    launch("fold_tile", logits, labels, first_id, *_as_floats(transform), *state, keep_weights, decay)
    return decay


def differentiate_tile(
    logits: Tensor, labels: Tensor, first_id: int, transform: LogitTransform, gradient: ScoreGradient
) -> None:
    launch("differentiate_tile", logits, labels, first_id, *_as_floats(transform), *gradient)


def _as_floats(transform: LogitTransform) -> tuple[float, float]:
    return float(transform.temperature), float(transform.softcap or 0)
