"""Losses. Each is a few lines over the log-probabilities of a micro-batch's labels."""

from collections.abc import Callable, Mapping
from typing import Any

from twinkle_mcore.data_format import IGNORE_INDEX, LossOutput
from twinkle_mcore.runtime.checks import one_of


class Loss:
    """Subclass it and define `__call__(inputs, outputs, **keywords)` on padded [batch, length] tensors.

    Return `{"loss": total, "num_tokens": count}`, or a mean over the samples with a count of 0.
    """

    require_logits = False
    require_entropy = False
    ignore_index = IGNORE_INDEX
    __call__: Callable[..., LossOutput]
    # Only for an MoE's auxiliary loss: from an array of samples' label counts, what each adds to the loss's count.
    sample_weights: Callable[[Any], Any]


class CrossEntropyLoss(Loss):
    """With `dft`, each token is weighted by its own detached probability (dynamic fine-tuning)."""

    def __init__(self, reduction: str = "mean", dft: bool = False, ignore_index: int = IGNORE_INDEX) -> None:
        one_of("reduction", reduction, ("mean", "sum"))
        self.reduction, self.dft, self.ignore_index = reduction, dft, ignore_index

    def sample_weights(self, label_counts: Any) -> Any:
        return label_counts

    def __call__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> LossOutput:
        labels, logps = inputs["labels"], outputs["logps"]
        labelled = (labels != self.ignore_index) & (labels != IGNORE_INDEX)
        per_token = -logps * logps.detach().exp() if self.dft else -logps
        total, count = per_token.where(labelled, 0).sum(), labelled.sum()
        if self.reduction == "sum":
            return {"loss": total, "num_tokens": count}
        return {"loss": total / count.clamp(min=1), "num_tokens": 0, "weight": count}


LOSSES = {"CrossEntropyLoss": CrossEntropyLoss}
