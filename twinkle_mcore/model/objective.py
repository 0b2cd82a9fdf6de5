"""The form that an adapter's loss takes in one call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from twinkle_mcore.data_format import LossOutput
from twinkle_mcore.loss import GKDLoss, Loss
from twinkle_mcore.loss.alignment import Layout
from twinkle_mcore.loss.preference import PreferenceLoss
from twinkle_mcore.runtime.messages import gather_values


class NoLoss(Loss):
    """For a pass that only scores, as the one that gives a loss its reference or its old log-probs."""

    def sample_weights(self, label_counts: Any) -> Any:
        return 0 * label_counts

    def __call__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> LossOutput:
        return {"loss": outputs["logps"].new_zeros(()), "num_tokens": 0}


def needs_keywords(loss: Callable[..., Any]) -> bool:
    try:
        inspect.signature(loss).bind(None, None)
    except TypeError:
        return True
    return getattr(loss, "require_keywords", False)


def teacher_of(loss: Callable[..., Any]) -> Any:
    return loss.teacher if isinstance(loss, GKDLoss) else None


def in_call(loss: Callable[..., Any], layouts: Sequence[Layout], data_ranks: dist.ProcessGroup) -> Any:
    """Collective for a loss with two terms, which needs the counts of the whole call."""
    if not (isinstance(loss, PreferenceLoss) and loss.nll_weight):
        return loss
    counts = gather_values([layout.labels for layout in layouts], data_ranks)
    return loss.in_call(np.array([count for own in counts for count in own]))
