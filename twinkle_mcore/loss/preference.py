"""Preference losses, on batches that alternate chosen and rejected samples."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twinkle_mcore.data_format import IGNORE_INDEX, PAIR_SIDES, LossOutput
from twinkle_mcore.loss.alignment import Layout, PerSample, numbers_by_label, on_grid
from twinkle_mcore.loss.base import Loss
from twinkle_mcore.runtime.arrays import is_sequence
from twinkle_mcore.runtime.checks import non_negative, one_of, positive

_REFERENCE_KEYWORDS = ("ref_outputs", "ref_logps", "ref_chosen_logps", "ref_rejected_logps")


def reference_in(keywords: Mapping[str, Any], sample_count: int) -> tuple[str, Any] | None:
    """The reference's log-probs with an entry for each sample, and the name to blame them on."""
    match [name for name in _REFERENCE_KEYWORDS if keywords.get(name) is not None]:
        case []:
            return None
        case ["ref_logps"]:
            return "ref_logps", keywords["ref_logps"]
        case ["ref_outputs"]:
            if not isinstance(keywords["ref_outputs"], Mapping) or "logps" not in keywords["ref_outputs"]:
                raise ValueError("`ref_outputs` must be a result of forward_only, which has `logps`.")
            return "ref_outputs", keywords["ref_outputs"]["logps"]
        case ["ref_chosen_logps", "ref_rejected_logps"] as names:
            for name in names:
                if not is_sequence(keywords[name]) or 2 * len(keywords[name]) != sample_count:
                    raise ValueError(f"`{name}` needs an entry for each of this rank's {sample_count // 2} pairs.")
            pairs = zip(*(keywords[name] for name in names), strict=True)
            return " or ".join(names), [entry for pair in pairs for entry in pair]
        case names:
            raise ValueError(
                "Give one of `ref_outputs`, `ref_logps`, or `ref_chosen_logps` with `ref_rejected_logps`, "
                f"not {' and '.join(names)}."
            )


def check_pairs(sample_count: int) -> None:
    if sample_count % 2:
        raise ValueError(f"Samples must alternate chosen and rejected, but there are {sample_count}, an odd number.")


class PreferenceLoss(Loss):
    """A mean over the pairs, plus `nll_weight` times the chosen samples' cross entropy per token."""

    samples_per_unit = 2
    nll_weight = 0.0
    beta: float
    rewards_are_means = False  # over a sample's labels, and not sums
    _whole_call: tuple[int, int] | None = None  # its pairs, and its chosen samples' labels

    def in_call(self, label_counts: np.ndarray) -> Self:
        """The loss for a call whose samples, over all ranks, have these numbers of labels.

        Its two terms have different counts, so it divides both itself, and the whole call counts as 1.
        """
        bound, chosen = copy.copy(self), label_counts[0::2]
        bound._whole_call = max(int(np.count_nonzero(chosen)), 1), max(int(chosen.sum()), 1)
        return bound

    def sample_weights(self, label_counts: Any) -> Any:
        return (label_counts > 0) / (2 * self._whole_call[0] if self._whole_call else 2)

    def read_keywords(self, keywords: Mapping[str, Any], layouts: Sequence[Layout]) -> Mapping[str, Any]:
        check_pairs(len(layouts))
        self.refuse_packed_rows(layouts)
        for index, layout in enumerate(layouts):
            if not layout.labels and layouts[index ^ 1].labels:
                raise ValueError(
                    f"Sample {index} of `inputs`, the {PAIR_SIDES[index % 2]} one of its pair, has no label "
                    "while the other has. Was its answer truncated?"
                )
        return keywords

    def __call__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> LossOutput:
        return self._over_pairs(inputs, outputs["logps"], outputs["logps"])

    def pair_losses(self, sums: Tensor, means: Tensor) -> Tensor:
        """From [2, pairs] tensors: the chosen and the rejected samples' scores, summed and averaged over labels."""
        raise NotImplementedError

    def _over_pairs(self, inputs: Mapping[str, Any], logps: Tensor, scores: Tensor) -> LossOutput:
        labelled = self.labelled(inputs)
        check_pairs(len(labelled))
        counts = labelled.sum(1).view(-1, 2).T
        sums, whole = scores.where(labelled, 0).sum(1).view(-1, 2).T, (counts > 0).all(0)
        total, pairs = self.pair_losses(sums, sums / counts.clamp(min=1)).where(whole, 0).sum(), whole.sum()
        if not self.nll_weight:
            return {"loss": total, "num_tokens": pairs}
        chosen = labelled[0::2] & whole[:, None]
        all_pairs, all_chosen = self._whole_call or (pairs.clamp(min=1), chosen.sum().clamp(min=1))
        nll = -logps[0::2].where(chosen, 0).sum() / all_chosen
        return {"loss": total / all_pairs + self.nll_weight * nll, "num_tokens": pairs / all_pairs}


class DPOLoss(PreferenceLoss):
    """Direct preference optimization, and its hinge, IPO and paired KTO forms."""

    def __init__(
        self,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        loss_type: str = "sigmoid",
        reference_free: bool = False,
        sft_weight: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        one_of("loss_type", loss_type, ("sigmoid", "hinge", "ipo", "kto_pair"))
        one_of("reference_free", reference_free, (False, True))
        self.beta, self.label_smoothing = positive("beta", beta), non_negative("label_smoothing", label_smoothing, 0.5)
        if label_smoothing and loss_type != "sigmoid":
            raise ValueError(f"label_smoothing has no meaning with loss_type={loss_type!r}.")
        self.loss_type, self.reference_free, self.require_keywords = loss_type, reference_free, not reference_free
        self.nll_weight, self.ignore_index = non_negative("sft_weight", sft_weight), ignore_index

    def read_keywords(self, keywords: Mapping[str, Any], layouts: Sequence[Layout]) -> Mapping[str, Any]:
        super().read_keywords(keywords, layouts)
        others = {name: value for name, value in keywords.items() if name not in _REFERENCE_KEYWORDS}
        if (reference := self._reference(keywords, len(layouts))) is None:
            return others
        return others | {"ref_logps": PerSample.padded(numbers_by_label(*reference, layouts, totals=True), layouts)}

    def _reference(self, keywords: Mapping[str, Any], sample_count: int) -> tuple[str, Any] | None:
        reference = reference_in(keywords, sample_count)
        if reference and self.reference_free:
            raise ValueError(f"With reference_free=True, DPOLoss takes no `{reference[0]}`.")
        if not (reference or self.reference_free):
            raise ValueError(
                "DPOLoss needs `ref_outputs`, `ref_logps`, or `ref_chosen_logps` with `ref_rejected_logps`. "
                "Under LoRA, pass ref_outputs=model.forward_only(inputs=batch, disable_lora=True)."
            )
        return reference

    def __call__(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        *,
        ref_outputs: Mapping[str, Any] | None = None,
        ref_logps: Any = None,
        ref_chosen_logps: Any = None,
        ref_rejected_logps: Any = None,
    ) -> LossOutput:
        given = (ref_outputs, ref_logps, ref_chosen_logps, ref_rejected_logps)
        scores = logps = outputs["logps"]
        if reference := self._reference(dict(zip(_REFERENCE_KEYWORDS, given, strict=True)), len(logps)):
            scores = logps - on_grid(*reference, inputs, self.ignore_index, totals=True)
        return self._over_pairs(inputs, logps, scores)

    def pair_losses(self, sums: Tensor, means: Tensor) -> Tensor:
        chosen, rejected = self.beta * sums
        margin, smoothing = chosen - rejected, self.label_smoothing
        match self.loss_type:
            case "hinge":
                return F.relu(1 - margin)
            case "ipo":
                return (means[0] - means[1] - 1 / (2 * self.beta)) ** 2
            case "kto_pair":
                return 1 - torch.sigmoid(chosen) + torch.sigmoid(rejected)
        return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


class SimPOLoss(PreferenceLoss):
    """The chosen sample's mean log-prob should lead by a margin."""

    rewards_are_means = True

    def __init__(self, beta: float = 2.5, gamma: float = 0.5, ignore_index: int = IGNORE_INDEX) -> None:
        self.beta, self.gamma, self.ignore_index = positive("beta", beta), non_negative("gamma", gamma), ignore_index

    def pair_losses(self, sums: Tensor, means: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * (means[0] - means[1]) - self.gamma)


class CPOLoss(PreferenceLoss):
    """DPO with cross entropy on the chosen samples in place of a reference."""

    def __init__(self, beta: float = 0.1, bc_coef: float = 1.0, ignore_index: int = IGNORE_INDEX) -> None:
        self.beta, self.nll_weight = positive("beta", beta), non_negative("bc_coef", bc_coef)
        self.ignore_index = ignore_index

    def pair_losses(self, sums: Tensor, means: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * (sums[0] - sums[1]))


class ORPOLoss(PreferenceLoss):
    """Cross entropy on the chosen samples, and a penalty on the odds ratio."""

    nll_weight = 1.0
    rewards_are_means = True

    def __init__(self, lambda_orpo: float = 0.1, ignore_index: int = IGNORE_INDEX) -> None:
        self.beta, self.ignore_index = non_negative("lambda_orpo", lambda_orpo), ignore_index

    def pair_losses(self, sums: Tensor, means: Tensor) -> Tensor:
        # A probability that has rounded to 1 would have infinite odds.
        log_odds = means - torch.log(-means.clamp(max=-torch.finfo(torch.float32).eps).expm1())
        return -self.beta * F.logsigmoid(log_odds[0] - log_odds[1])
